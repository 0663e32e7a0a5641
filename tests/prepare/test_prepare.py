"""The `prepare` command: selecting rows, the alignment methods that need no detector, and running it again."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.images import read_image
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    GIVEN_LANDMARKS_OPTIONS,
    UNALIGNED_OPTIONS,
    read_directory_contents,
    run_command,
    run_failing_command,
    write_random_image,
    write_subjects_csv,
)

FORMAT_1_MISSING_MANIFEST_KEYS = ("alignment", "estimator")
FORMAT_1_MISSING_RECORD_KEYS = ("photo", "estimate", "sharpness", "pixel_hash", "miniature", "placement")


def copy_subjects(release_directory, output_directory, subject_names):
    """Copy a synthetic release with only some of its subjects, and return `output_directory`."""

    def list_other_subjects(_, names):
        return [name for name in names if name.isdigit() and name not in subject_names]

    return shutil.copytree(release_directory, output_directory, ignore=list_other_subjects)


@pytest.fixture
def small_release(release, tmp_path):
    """A copy, which a test may change, of one training subject and one test subject."""
    return copy_subjects(release, tmp_path / "faces", ["0001", "0008"])


@pytest.fixture(scope="module")
def two_pitch_release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_pitches") / "faces"
    shot_options = ("--yaw", 45, "--pitch", 15, "--pitch", 0, "--attribute", "Happy", "--light", "left")
    run_command("synth", directory, "--subjects", 2, "--size", 64, *shot_options)
    return directory


def test_split_and_pitch_include_gallery_and_targets(two_pitch_release):
    run_command("prepare", two_pitch_release, *GIVEN_LANDMARKS_OPTIONS, "--split", "test", "--pitch", "+15")
    index = PreparedDataset("prepared").index
    expected_names = ["Happy/left3-10.jpg", "Happy/left4-7.jpg", "Normal/above4-7.jpg"]
    assert [path.split("White/")[1] for path in index.path] == expected_names
    assert index.target.tolist() == [1, 1, 2]
    assert (index.mask_slot >= 0).tolist() == [False, True, True]


def test_unknown_pitch_error_lists_valid_pitches(two_pitch_release):
    assert "valid angles, in degrees, are: 0, +15" in run_failing_command(
        "prepare", two_pitch_release, *GIVEN_LANDMARKS_OPTIONS, "--pitch", 0.26
    )


def test_pitch_accepts_negative_zero(two_pitch_release):
    run_command("prepare", two_pitch_release, *GIVEN_LANDMARKS_OPTIONS, "--pitch", "-0.0")
    assert PreparedDataset("prepared").manifest.pitches == [0]


class TestLargerCropsWithApproximateMasks:
    """One subject at each larger size, compared with its 64-pixel crops and ground-truth masks."""

    @pytest.fixture(scope="class", params=[128, 256, 512])
    @staticmethod
    def directory_and_output(request, release, tmp_path_factory):
        directory = tmp_path_factory.mktemp("sizes")
        data_directory = copy_subjects(release, directory / "faces", ["0008"])
        options = ("--landmarks", "given", "--parser", "landmarks", "--size", request.param)
        return directory / "prepared", run_command("prepare", data_directory, *options, "--out", directory / "prepared")

    @staticmethod
    def select_first_target(directory, reference_directory):
        """Return both prepared sets, each followed by the row index of the same frontal image."""
        dataset = PreparedDataset(directory)
        reference = PreparedDataset(reference_directory)
        row_index = dataset.index.target[0]
        (reference_row_index,) = reference.index.index[reference.index.path == dataset.index.path[row_index]]
        return dataset, row_index, reference, reference_row_index

    @staticmethod
    def reduce_to_64_pixels(image):
        factor = len(image) // 64
        return image.reshape(64, factor, 64, factor, 3).mean(axis=(1, 3))

    def test_summary_says_masks_are_approximate(self, directory_and_output):
        _, output = directory_and_output
        assert "approximate" in output

    def test_crop_matches_reference(self, directory_and_output, prepared):
        dataset, row_index, reference, reference_row_index = self.select_first_target(directory_and_output[0], prepared)
        crop = self.reduce_to_64_pixels(dataset.read_crops([row_index])[0])
        assert abs(crop - reference.read_crops([reference_row_index])[0]).mean() < 3

    def test_mask_overlaps_reference(self, directory_and_output, prepared):
        dataset, row_index, reference, reference_row_index = self.select_first_target(directory_and_output[0], prepared)
        actual_classes = self.reduce_to_64_pixels(dataset.read_masks([row_index])[0]).argmax(axis=2)
        expected_classes = reference.read_masks([reference_row_index])[0].argmax(axis=2)
        assert (actual_classes == expected_classes)[16:56, 18:46].mean() > 0.7

    def test_contact_sheet_is_not_blank(self, directory_and_output):
        directory, _ = directory_and_output
        assert read_image(directory / "contact-sheet.png").std() > 10


def test_aligned112_copies_pixels_exactly(tmp_path):
    image = write_random_image(tmp_path / "a.png", 0, 112)
    Path("images.csv").write_text("path,subject\na.png,a\n")
    run_command("prepare", "images.csv", "--landmarks", "aligned112")
    assert (PreparedDataset("prepared").read_crops([0])[0] == np.pad(image, ((0, 16), (8, 8), (0, 0)))).all()


def test_aligned112_fails_image_of_other_size(tmp_path):
    write_random_image(tmp_path / "a.png", 0, 112)
    write_random_image(tmp_path / "b.png", 0, 100)
    Path("images.csv").write_text("path,subject\na.png,a\nb.png,a\n")
    assert "not 112x112" in run_command("prepare", "images.csv", "--landmarks", "aligned112")


@pytest.fixture
def prepared_csv_path(tmp_path):
    """A CSV file of three subjects, which has been prepared without alignment into `prepared`."""
    csv_path = write_subjects_csv(tmp_path / "in")
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    return csv_path


def read_shard_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path("prepared/shards").glob("*.u8")}


def test_rerun_rebuilds_only_changed_subject(prepared_csv_path):
    times_before = read_shard_modification_times()
    image_path = prepared_csv_path.with_name("p1-1.png")
    original_stat = image_path.stat()
    new_image = write_random_image(image_path, 99)
    os.utime(image_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    run_command("prepare", prepared_csv_path, *UNALIGNED_OPTIONS)
    times_after = read_shard_modification_times()
    assert len(times_after) == 3
    assert len(times_before.items() & times_after.items()) == 2
    assert (PreparedDataset("prepared").read_crops([4])[0] == new_image).all()


def test_rerun_rejects_other_size(prepared_csv_path):
    error = run_failing_command("prepare", prepared_csv_path, "--landmarks", "none", "--parser", "none")
    assert "size is 64 there and 128 now" in error


def test_rerun_rejects_other_source(prepared_csv_path, tmp_path):
    assert "source" in run_failing_command("prepare", write_subjects_csv(tmp_path / "other"), *UNALIGNED_OPTIONS)


def test_prepare_rejects_output_directory_of_user_files(tmp_path):
    assert "did not write" in run_failing_command(
        "prepare", write_subjects_csv(tmp_path / "in"), *UNALIGNED_OPTIONS, "--out", "in"
    )


def test_rerun_backs_up_and_restores_shard_of_missing_subject(small_release, tmp_path):
    run_command("prepare", small_release, *GIVEN_LANDMARKS_OPTIONS)
    Path("prepared/shards/notes.json").write_text("{}")
    original_files = read_directory_contents(Path("prepared/shards"))

    (small_release / "0001").rename(tmp_path / "removed")
    run_command("prepare", small_release, *GIVEN_LANDMARKS_OPTIONS)
    assert PreparedDataset("prepared").index.subject.nunique() == 1
    assert set(original_files.values()) <= set(read_directory_contents(Path("prepared")).values())

    (tmp_path / "removed").rename(small_release / "0001")
    run_command("prepare", small_release, *GIVEN_LANDMARKS_OPTIONS)
    assert read_directory_contents(Path("prepared/shards")) == original_files


def test_given_landmarks_fail_if_missing_or_outside_image(small_release):
    landmarks_path = small_release / "landmarks.csv"
    header, _, second_line, *other_lines = landmarks_path.read_text().splitlines()
    outside_line = second_line.split(",")[0] + ",900" * 10
    landmarks_path.write_text("\n".join([header, outside_line, *other_lines]))
    output = run_command("prepare", small_release, *GIVEN_LANDMARKS_OPTIONS)
    assert "no landmarks given" in output
    assert "landmarks outside the image" in output


def test_given_landmarks_reject_duplicate_line(small_release):
    landmarks_path = small_release / "landmarks.csv"
    header, first_line, *_ = landmarks_path.read_text().splitlines()
    landmarks_path.write_text("\n".join([header, first_line, first_line]))
    assert "line 3" in run_failing_command("prepare", small_release, *GIVEN_LANDMARKS_OPTIONS)


@pytest.mark.parametrize("landmark_order", [[1, 0, 2, 4, 3], [1, 0, 2, 3, 4]], ids=["eyes and mouth", "eyes"])
def test_given_landmarks_may_swap_left_and_right(small_release, prepared, landmark_order):
    table = pd.read_csv(small_release / "landmarks.csv", index_col=0)
    table[:] = table.to_numpy().reshape(-1, 5, 2)[:, landmark_order].reshape(-1, 10)
    table.to_csv(small_release / "landmarks.csv")
    run_command("prepare", small_release, *GIVEN_LANDMARKS_OPTIONS)
    expected_rows = PreparedDataset(prepared).index.query("subject in ['0001', '0008']")
    assert PreparedDataset("prepared").index.crop.tolist() == expected_rows.crop.tolist()


def remove_keys(record, keys):
    return {key: value for key, value in record.items() if key not in keys}


def convert_to_format_1(directory):
    """Rewrite a prepared set's manifest and shard records as the first release wrote them."""
    manifest_path = directory / "prepared.json"
    manifest = remove_keys(json.loads(manifest_path.read_text()), FORMAT_1_MISSING_MANIFEST_KEYS)
    manifest_path.write_text(json.dumps(manifest | {"format": 1}))
    for path in directory.glob("shards/*.json"):
        records = [remove_keys(record, FORMAT_1_MISSING_RECORD_KEYS) for record in json.loads(path.read_text())]
        path.write_text(json.dumps(records))


@pytest.fixture
def format_1_directory(prepared):
    """A set with the first release's alignment, from given landmarks."""
    directory = shutil.copytree(prepared, Path("format_1"))
    convert_to_format_1(directory)
    return directory


def test_rerun_rejects_earlier_alignment_of_detector(weights_directory, find_photograph):
    Path("images.csv").write_text(f"path,subject,yaw\n{find_photograph(1)},a,0\n")
    run_command("prepare", "images.csv", "--parser", "none")
    convert_to_format_1(Path("prepared"))
    original_files = read_directory_contents(Path("prepared"))
    assert "choose another directory" in run_failing_command("prepare", "images.csv", "--parser", "none")
    assert read_directory_contents(Path("prepared")) == original_files


def test_rerun_rejects_earlier_alignment_of_given_landmarks(release, format_1_directory):
    assert "choose another directory" in run_failing_command(
        "prepare", release, *GIVEN_LANDMARKS_OPTIONS, "--out", format_1_directory
    )


def has_repeated_edges_warning(result_directory):
    return any(diagnostic.has_code(Code.REPEATED_EDGES) for diagnostic in load(result_directory).summary.diagnostics)


def test_evaluate_warns_only_about_earlier_alignment(format_1_directory, results):
    run_command("evaluate", format_1_directory, *COARSE_RECOGNIZER_OPTIONS)
    assert has_repeated_edges_warning("results")
    assert not has_repeated_edges_warning(results)


def test_rerun_upgrades_unaligned_set_of_format_1(prepared_csv_path):
    columns = ["crop", "photo", "pixel_hash"]
    expected = PreparedDataset("prepared").index[columns]
    convert_to_format_1(Path("prepared"))
    run_command("prepare", prepared_csv_path, *UNALIGNED_OPTIONS)
    assert PreparedDataset("prepared").index[columns].equals(expected)
