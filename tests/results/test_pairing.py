"""Which results `compare` accepts as being of the same photographs and protocol."""

from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from tests.results.simulated import update_data_record
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    GIVEN_LANDMARKS_OPTIONS,
    UNALIGNED_OPTIONS,
    run_command,
    run_failing_command,
    write_random_image,
    write_subjects_csv,
)


def test_compare_rejects_other_gallery_light(prepared, coarse_directory):
    run_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--gallery-light", "left", "--out", "left")
    assert "gallery lights above, left" in run_failing_command("compare", coarse_directory, "left")


def test_compare_rejects_other_probes(coarse_directory, release_copy):
    (release_copy / "0005/White/Normal/left4-1.jpg").unlink()
    run_command("prepare", release_copy, *GIVEN_LANDMARKS_OPTIONS)
    run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS)
    message = run_failing_command("compare", coarse_directory, "results")
    assert "(96 and 95; paths in only one: 0005/White/Normal/left4-1.jpg)" in message


def test_compare_accepts_other_protocol_version_with_same_probes(coarse_result):
    newer = update_data_record(coarse_result, protocol_version=2, protocol_hash="other")
    differences = compare({"old": coarse_result, "new": newer}).differences
    assert not differences.empty
    assert not differences.value.any()


def evaluate_photographs(csv_path, crop_size=64):
    """Prepare and evaluate the images that `csv_path` lists, and return the result's directory."""
    directory = csv_path.parent
    prepared_directory = directory.with_name(f"{directory.name}-set")
    result_directory = directory.with_name(f"{directory.name}-result")
    run_command(
        "prepare", csv_path, "--landmarks", "none", "--parser", "none", "--size", crop_size, "--out", prepared_directory
    )
    run_command("evaluate", prepared_directory, *COARSE_RECOGNIZER_OPTIONS, "--out", result_directory)
    return result_directory


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    return evaluate_photographs(write_subjects_csv(tmp_path_factory.mktemp("pairing") / "original"))


def test_compare_rejects_other_photograph_with_same_name(original_directory, tmp_path):
    csv_path = write_subjects_csv(tmp_path / "other")
    write_random_image(tmp_path / "other/p1-1.png", 77)
    message = run_failing_command("compare", original_directory, evaluate_photographs(csv_path))
    assert "other photographs lie under the same names (p1-1.png)" in message


def test_compare_accepts_renamed_and_resized_photographs(original_directory, tmp_path):
    csv_path = write_subjects_csv(tmp_path / "renamed")
    (tmp_path / "renamed/p0-1.png").rename(tmp_path / "renamed/z.png")
    csv_path.write_text(csv_path.read_text().replace("p0-1", "z"))
    comparison = compare([original_directory, evaluate_photographs(csv_path, crop_size=128)])
    assert "The results were made from different crops of the same images." in comparison.notes


@pytest.fixture(scope="module")
def stranger_directories(tmp_path_factory):
    """Two results with a subject who is not enrolled. One image of that subject differs between them."""
    directory = tmp_path_factory.mktemp("strangers")
    with chdir(directory):
        table = pd.read_csv(write_subjects_csv(Path()))
        table.assign(role=table.role.mask(table.subject == "cy", "stranger")).to_csv("people.csv", index=False)
        for name in ("first", "second"):
            run_command("prepare", "people.csv", *UNALIGNED_OPTIONS)
            run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--faces", "--out", name)
            write_random_image(Path("p2-0.png"), 9)
    return directory / "first", directory / "second"


def test_compare_rejects_other_stranger_with_same_name(stranger_directories):
    assert "other photographs lie under the same names (p2-0.png)" in run_failing_command(
        "compare", *stranger_directories
    )


def test_evaluate_with_strangers_reports_duplicate_photographs(stranger_directories):
    for directory in stranger_directories:
        diagnostics = load(directory).summary.diagnostics
        assert any(diagnostic.has_code(Code.DUPLICATE_PHOTOGRAPHS) for diagnostic in diagnostics)


def test_evaluate_with_strangers_draws_worst_probes(stranger_directories):
    assert (stranger_directories[0] / "worst.jpg").exists()
