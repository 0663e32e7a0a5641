"""M2FPA's layout. The fixture `release` is a synthetic dataset in it, and `copy` is a copy that a test may change."""

import re
import shutil
from collections import defaultdict
from itertools import product

import pandas as pd
import pytest

from m2fpa_bench.dataset.inspect import inspect
from m2fpa_bench.dataset.pose import Pose, format_signed_angle, list_grid_poses
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.dataset.readers.m2fpa import ATTRIBUTES, LIGHTS, POSE_BY_CAMERA
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import (
    GIVEN_LANDMARKS_OPTIONS,
    collapse_whitespace,
    create_empty_files,
    read_directory_contents,
    run_command,
    run_failing_command,
)

LABEL_COLUMNS = ["subject", "pitch", "yaw", "attribute", "light", "split"]
CAPTURE_CONDITIONS = list(product(ATTRIBUTES, LIGHTS, POSE_BY_CAMERA))
LIST_FILE_VARIANTS = {
    "byte order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "backslashes and tabs": lambda text: text.replace("/", "\\").replace(" ", "\t"),
    "title, blank lines and upper case": lambda text: "Test list\n\n" + text.replace("\n", "\n\n").upper(),
    "other zero padding": lambda text: re.sub(r"^0+", "", text, flags=re.M).replace(" ", " 000"),
    "no subject directory": lambda text: re.sub(r"^\d+/", "", text, flags=re.M),
    "quoted Windows paths": lambda text: re.sub(r"^(\S+) (\d+)", r'"D:\\My data 2019\\\1";0', text, flags=re.M),
}


def read_labels_table(directory, **options):
    return read_dataset(directory, **options).table[LABEL_COLUMNS].sort_values(LABEL_COLUMNS, ignore_index=True)


@pytest.fixture(scope="module")
def expected_labels(release):
    return read_labels_table(release)


@pytest.fixture
def external_lists(release_copy, tmp_path):
    """The directory of list files, moved out of `copy`."""
    return shutil.move(release_copy / "M2FPA_test_protocol", tmp_path / "lists")


def move_into_split_directories(directory):
    """Move subjects 1 to 4 into `Train/` and 5 to 8 into `Test/`, which agrees with the list files."""
    for subject in range(1, 9):
        split_name = "Test" if subject > 4 else "Train"
        shutil.move(directory / f"{subject:04d}", directory / split_name / f"{subject:04d}")


def write_official_lists(list_directory):
    """Write the gallery and probe lists of M2FPA's protocol for 67 test subjects."""
    lines_by_list = defaultdict(list)
    for subject, (attribute, light, camera_name) in product(range(3, 204, 3), CAPTURE_CONDITIONS):
        pose = POSE_BY_CAMERA[camera_name]
        line = f"/data/{subject:04d}/White/{attribute}/{light}{camera_name}.jpg {subject // 3}\n"
        if (attribute, light, camera_name) == ("Normal", "above", "4-7"):
            lines_by_list["gallery0"].append(line)
        elif pose.pitch != 45 and pose != Pose(0, 0):
            lines_by_list[f"probe_{format_signed_angle(pose.pitch)}_{int(abs(pose.yaw))}"].append(line)
    list_directory.mkdir()
    for list_name, list_lines in lines_by_list.items():
        (list_directory / f"{list_name}.txt").write_text("".join(list_lines))


def test_pose_grids_have_62_cameras_and_57_protocol_poses():
    assert len(POSE_BY_CAMERA) == 62
    assert len(list_grid_poses("m2fpa")) == 57


@pytest.mark.parametrize(
    ("camera_name", "expected_pose"),
    [("4-7", (0, 0)), ("6-2", (-30, -67.5)), ("4-1", (0, -90)), ("4-10", (0, 45)), ("1-5", (45, 90))],
)
def test_camera_name_maps_to_pose(camera_name, expected_pose):
    assert POSE_BY_CAMERA[camera_name] == expected_pose


@pytest.mark.slow
def test_inspect_gives_protocol_counts_for_complete_dataset(tmp_path):
    paths = [
        f"{subject:04d}/White/{attribute}/{light}{camera_name}.jpg"
        for subject in range(1, 230)
        for attribute, light, camera_name in CAPTURE_CONDITIONS
    ]
    create_empty_files(tmp_path, paths)
    write_official_lists(tmp_path / "M2FPA_test_protocol")
    inspection = inspect(tmp_path)
    assert inspection.counts == {
        "images": 397544,
        "subjects": 229,
        "training images": 258552,
        "gallery images": 67,
        "probes": 105056,
    }
    assert not inspection.departures
    assert not inspection.missing


@pytest.mark.parametrize("reformat_list", LIST_FILE_VARIANTS.values(), ids=LIST_FILE_VARIANTS)
def test_read_dataset_accepts_reformatted_list_files(release_copy, expected_labels, reformat_list):
    for path in release_copy.glob("*/*.txt"):
        path.write_bytes(reformat_list(path.read_text()).encode())
    pd.testing.assert_frame_equal(read_labels_table(release_copy), expected_labels)


def test_inspect_reports_line_number_of_invalid_list_entry(release_copy):
    with (release_copy / "M2FPA_test_protocol/gallery0.txt").open("a") as file:
        file.write("0001/White/Normal/sideways4-7.jpg 1\n")
    assert "gallery0.txt, line 5" in run_failing_command("inspect", release_copy)


def test_prepare_rejects_dataset_without_split_information(release_copy, external_lists):
    assert "gallery0.txt" in run_failing_command("prepare", release_copy, *GIVEN_LANDMARKS_OPTIONS)


def test_read_dataset_takes_split_from_external_lists(release_copy, external_lists, expected_labels):
    pd.testing.assert_frame_equal(read_labels_table(release_copy, lists=external_lists), expected_labels)


def test_read_dataset_takes_split_from_directories(release_copy, external_lists, expected_labels):
    move_into_split_directories(release_copy)
    pd.testing.assert_frame_equal(read_labels_table(release_copy), expected_labels)


def test_inspect_rejects_conflict_between_lists_and_directories(release_copy, external_lists):
    move_into_split_directories(release_copy)
    shutil.move(release_copy / "Test/0005", release_copy / "Train")
    assert "both training and test: 0005" in run_failing_command("inspect", release_copy, "--lists", external_lists)


def test_prepare_tolerates_irregular_copy_without_modifying_it(release_copy, prepared, tmp_path):
    parent_directory = tmp_path / "mes données 人脸"
    parent_directory.mkdir()
    dataset_directory = shutil.move(release_copy, parent_directory / "M2FPA (1)")
    for index, path in enumerate(sorted(dataset_directory.rglob("*.jpg"))):
        if index % 3:
            renamed_path = path.rename(path.with_suffix(".JPG" if index % 2 else ".jpeg"))
            renamed_path.with_name(f"._{renamed_path.name}").write_bytes(b"\0\5")  # macOS's metadata file.
    for system_file in (".DS_Store", "0001/Thumbs.db"):
        (dataset_directory / system_file).write_bytes(b"x")
    original_files = read_directory_contents(parent_directory)
    run_command("prepare", parent_directory, *GIVEN_LANDMARKS_OPTIONS)
    assert PreparedDataset("prepared").index.crop.tolist() == PreparedDataset(prepared).index.crop.tolist()
    assert read_directory_contents(parent_directory) == original_files


def test_inspect_rejects_duplicate_subject_directory(release_copy):
    shutil.copytree(release_copy / "0001", release_copy / "backup/0001")
    assert "same image" in run_failing_command("inspect", release_copy)


def test_inspect_prints_what_incomplete_copy_lacks(release_copy):
    (release_copy / "0005/White/Normal/above4-7.jpg").unlink()
    output = collapse_whitespace(run_command("inspect", release_copy))
    for expected_text in ("44 poses", "no gallery image: 0005", "5 lights", "synthetic", "96 probes", "-90 0 0 16 0 0"):
        assert expected_text in output


def test_inspect_reports_incomplete_copy_as_departure(release):
    probe_departures = [item for item in inspect(release).diagnostics if item.parameters.get("role") == "probes"]
    assert [(item.code, item.parameters["count"]) for item in probe_departures] == [("too_few_images", 96)]
