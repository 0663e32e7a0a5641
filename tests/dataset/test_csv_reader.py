"""A user's own images that are listed in a CSV."""

import shutil
import unicodedata
from pathlib import Path

import pandas as pd
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import create_diagnostic
from m2fpa_bench.dataset.inspect import inspect
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.dataset.tracks import clear_placeholder_tracks
from m2fpa_bench.results import load
from m2fpa_bench.results.groups import bin_numeric_values
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    UNALIGNED_OPTIONS,
    create_empty_files,
    read_rank1_csv,
    run_command,
    run_failing_command,
    write_random_image,
    write_subjects_csv,
)


@pytest.fixture(scope="module")
def minimal_csv_workspace(image_directory, tmp_path_factory):
    """A directory in which a CSV with only `path` and `subject` was prepared, evaluated and compared."""
    directory = shutil.copytree(image_directory, tmp_path_factory.mktemp("minimal") / "workspace")
    (directory / "faces.csv").write_text("path,subject\na/0.png,a\na/1.png,a\nb/0.png,b\nb/1.png,b\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_command("prepare", "faces.csv", "--landmarks", "none")
        Path("evaluate.txt").write_text(
            run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--model", "demo-frontalizer", "--faces")
        )
        run_command("compare", "results", "--out", "comparison")
    return directory


def test_evaluate_accepts_csv_with_only_path_and_subject(minimal_csv_workspace):
    assert "Poses are estimates" in (minimal_csv_workspace / "evaluate.txt").read_text()
    assert read_rank1_csv(minimal_csv_workspace / "results").query("scoring == 'original'").hits.sum() == 2


def test_report_accepts_csv_with_only_path_and_subject(minimal_csv_workspace, monkeypatch):
    monkeypatch.chdir(minimal_csv_workspace)
    run_command("report")


def test_read_dataset_skips_output_directories(minimal_csv_workspace, monkeypatch):
    monkeypatch.chdir(minimal_csv_workspace)
    run_command("export", "prepared", "--out", "exported")
    samples = read_dataset(".")
    assert set(samples.table.subject) == {"a", "b"}
    (diagnostic,) = [item for item in samples.diagnostics if item.has_code(Code.OUTPUT_DIRECTORIES_SKIPPED)]
    assert {"comparison/", "exported/", "prepared/", "results/"} <= set(diagnostic.parameters["examples"])


def test_evaluate_bins_poses_and_breaks_down_by_extra_column(prepared_spreadsheet):
    assert "Rank-1 (%) by camera" in run_command("evaluate", prepared_spreadsheet, *COARSE_RECOGNIZER_OPTIONS)
    assert load("results").probes[["subject", "pitch", "yaw", "camera", "hit"]].to_numpy().tolist() == [
        ["007", 15, -30, "y", True],
        ["7", 0, 30, "z", True],
    ]


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("a/0.png,a,0,gallery\na/1.png,a,0.52,probe", "radians"),
        ("a/0.png,a,0,gallery\na/1.png,a,left,probe", "line 3: yaw is 'left'"),
        ("a/0.png,a,0,gallery\na/1.png,a,400,probe", "line 3: yaw must lie"),
        ("a/0.png,a,0,gallery\n./a/0.png,a,30,probe", "line 3: a/0.png is listed twice"),
        ("a/0.png,a,0,gallery\na/1.png,,30,probe", "line 3: the subject is empty"),
        ("a/0.png,Ann,0,gallery\na/1.png,ann,30,probe", "letter case"),
        ("a/0.png,a,0,gallery\na/1.png,a,30,spare", "line 3: the role 'spare'"),
        ("x.png,a,0,gallery", "None of the images"),
    ],
)
def test_prepare_rejects_invalid_row(csv_path, rows, expected_message):
    csv_path.write_text(f"path,subject,yaw,role\n{rows}\n")
    assert expected_message in run_failing_command("prepare", csv_path, *UNALIGNED_OPTIONS)


def test_inspect_rejects_subject_in_training_and_test(csv_path):
    csv_path.write_text("path,subject,role\na/0.png,a,gallery\na/1.png,a,train\n")
    assert "both trains on and tests" in run_failing_command("inspect", csv_path)


def test_inspect_lists_missing_files_and_images_without_pose(csv_path):
    csv_path.write_text("path,subject,yaw,pitch\na/0.png,a,0,0\na/1.png,a,,0\nb/0.png,b,0,0\nb/2.png,b,30,0\n")
    output = run_command("inspect", csv_path)
    assert "1 files: b/2.png" in output
    assert "leaves out: a/1.png" in output
    assert "matches the protocol" not in output


def test_export_stays_in_output_directory_despite_parent_paths(tmp_path):
    original_csv_path = write_subjects_csv(tmp_path / "elsewhere", subjects=("../../x", "/tmp/y"))
    (tmp_path / "lists").mkdir()
    Path("lists/faces.csv").write_text(original_csv_path.read_text().replace("\np", "\n../elsewhere/p"))
    existing_paths = set(tmp_path.rglob("*"))
    run_command("prepare", "lists/faces.csv", "--out", "out/prepared", *UNALIGNED_OPTIONS)
    run_command("export", "out/prepared", "--out", "out/crops")
    assert all(path.is_relative_to(tmp_path / "out") for path in set(tmp_path.rglob("*")) - existing_paths)
    assert len(list(Path("out/crops/crops").iterdir())) == len(read_dataset(original_csv_path).table)


def test_prepare_matches_equivalent_unicode_paths_and_subjects():
    disk_paths = [unicodedata.normalize("NFD", "José/é 1.png"), "Jose\u0301/at 9\u202fAM.png", "b/1.png", "b/2.png"]
    for index, path in enumerate(disk_paths):
        write_random_image(Path(path), index // 2, visit=index % 2)
    csv_lines = [
        ",,path,subject,yaw",
        ",,José/é 1.png,Jo Sé,0",
        ",,José/at 9 AM.png,Jo\u00a0Se\u0301\u200b,30",
        ",,b/1.png,b,0",
        ",,b/2.png,b,30",
        ",,path,subject,yaw",
    ]
    Path("set.csv").write_text("\n".join(csv_lines), encoding="utf-8")
    assert "Prepared 4 of 4 images of 2 subjects" in run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)
    assert inspect("set.csv").counts["probes"] == 2


@pytest.mark.parametrize(
    ("column", "value"),
    [("Yaw angle", -60), ("headYaw", -60), ("Yaw (°)", -60), ("gt_yaw", -60), ("yaw [rad]", -1.0472)],
)
def test_read_dataset_finds_yaw_under_other_column_name(csv_path, column, value):
    csv_path.write_text(f"path,subject,{column},yawning\na/0.png,a,0,no\na/1.png,a,{value},yes\n")
    samples = read_dataset(csv_path)
    assert samples.table[["pitch", "yaw"]].to_numpy().round().tolist() == [[0, 0], [0, -60]]
    assert create_diagnostic(Code.ANGLE_ASSUMED_ZERO, angle="pitch") in samples.diagnostics


def test_inspect_rejects_ambiguous_yaw_columns(csv_path):
    csv_path.write_text("path,subject,true_yaw,estimated_yaw\na/0.png,a,0,3\n")
    assert "could each be the yaw" in run_failing_command("inspect", csv_path)


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("Split", ["Train", "train", "TEST", "test"]),
        ("set", ["training", "train", "gallery", "query"]),
        ("split,role", ["train,gallery", "train,", "test,gallery", "test,probe"]),
    ],
)
def test_read_dataset_derives_roles_from_split_column(csv_path, columns, cells):
    rows = zip(("a/0.png,a", "a/1.png,a", "b/0.png,b", "b/1.png,b"), cells, strict=True)
    csv_path.write_text("\n".join([f"path,subject,{columns}", *map(",".join, rows)]))
    assert read_dataset(csv_path).table.role.tolist() == ["train", "train", "gallery", "probe"]


def test_stranger_role_resolves_probe_without_gallery(csv_path):
    csv_path.write_text("path,subject,role\na/0.png,a,gallery\na/1.png,a,probe\nb/0.png,b,probe\n")
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    assert "the role stranger" in run_failing_command("evaluate", *COARSE_RECOGNIZER_OPTIONS)
    csv_path.write_text(csv_path.read_text().replace("b,probe", "b,Stranger"))
    assert "1 strangers: b" in run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    run_command("export", "--out", "out")
    assert ",stranger,b," in Path("out/manifest.csv").read_text()


@pytest.mark.parametrize("placeholder", ["NA", "-", "#N/A", "null", "None", "\u2014", "?", ".", "\\N", "#NULL!"])
def test_read_dataset_treats_placeholder_track_as_blank(placeholder, tmp_path):
    create_empty_files(tmp_path, ["a.png", "b.png", "c.png"])
    rows = ["path,subject,track", f"a.png,ann,{placeholder}", f"b.png,ann,{placeholder}", "c.png,ann,0"]
    Path("people.csv").write_text("\n".join(rows), encoding="utf-8")
    assert read_dataset("people.csv").table.track.tolist() == ["", "", "ann/0"]


def test_clear_placeholder_tracks_keeps_real_tracks():
    paths = ["1.png", "2.png", "3.png", "ann/na/4.png"]
    table = pd.DataFrame({"subject": "ann", "path": paths, "track": ["ann/-", "ann/door", "", "ann/na"]})
    assert clear_placeholder_tracks(table).track.tolist() == ["", "ann/door", "", "ann/na"]


def test_column_binning_reads_three_decimals_after_comma():
    assert bin_numeric_values(pd.Series([f"{value},125" for value in range(20, 60)])).iloc[0] == "20 to 25"
