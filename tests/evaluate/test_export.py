"""The crops that `export` writes, and the seeded sample that it shares with `evaluate`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.images import read_image
from m2fpa_bench.dataset.samples import LANDMARK_COLUMNS
from m2fpa_bench.dataset.sampling import sample_per_pose
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.evaluate.support import find_diagnostics, skip_report_rendering
from tests.support import COARSE_RECOGNIZER_OPTIONS, create_coarse_recognizer, run_command, run_failing_command


def test_export_includes_every_target_that_it_names(prepared):
    run_command("export", prepared, "--out", "out")
    manifest = pd.read_csv("out/manifest.csv")
    file_stems = {path.stem for path in Path("out/crops").iterdir()}
    assert file_stems == set(manifest["name"])
    assert set(manifest.target) <= file_stems
    assert manifest.role.value_counts().to_dict() == {"probe": 96, "gallery": 4, "target": 4}


def test_export_backs_up_edited_crop(prepared):
    run_command("export", prepared, "--out", "out")
    crop_path = min(Path("out/crops").iterdir())
    exported_bytes = crop_path.read_bytes()
    crop_path.write_bytes(b"retouched")
    run_command("export", prepared, "--out", "out")
    assert crop_path.read_bytes() == exported_bytes
    assert Path("out/earlier/crops", crop_path.name).read_bytes() == b"retouched"


def test_exported_recognizer_windows_are_rejected_as_frontalized_frames(prepared):
    run_command("export", prepared, "--out", "export", "--crop", "five-point")
    assert read_image(next(Path("export/crops").iterdir())).shape == (112, 112, 3)
    assert "--crop frame" in run_failing_command(
        "evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--model", "export/crops"
    )


def test_training_export_has_masks_and_landmarks(prepared):
    run_command("export", prepared, "--split", "train", "--sample", 1, "--out", "faces")
    manifest = pd.read_csv("faces/manifest.csv").set_index("name")
    prepared_set = PreparedDataset(prepared)
    rows = pd.Index(prepared_set.index.path).get_indexer(manifest.path)
    assert manifest[LANDMARK_COLUMNS].to_numpy() == pytest.approx(
        prepared_set.get_landmarks(rows).reshape(-1, 10), abs=0.01
    )
    for row, target_name in zip(rows, manifest.target, strict=True):
        (expected_mask,) = prepared_set.read_masks([prepared_set.index.target[row]])
        assert (read_image(Path("faces", manifest["mask"][target_name])) == expected_mask).all()


@given(st.integers(1, 9), st.integers(0, 99))
def test_sample_is_nested_balanced_and_independent_of_row_order(count, seed):
    rows = pd.DataFrame(
        [
            (f"{subject}/{number}{yaw}.png", subject, "", 0, yaw)
            for subject in "abc"
            for number in range(3)
            for yaw in (30, np.nan)
        ],
        columns=["path", "subject", "scene", "pitch", "yaw"],
    )
    sample = sample_per_pose(rows.sample(frac=1, random_state=seed), count)
    assert set(sample.index) == set(sample_per_pose(rows, count).index)
    assert set(sample.index) >= set(sample_per_pose(rows, count - 1).index)
    assert len(sample) == 2 * count
    counts_by_subject = sample.fillna(0).groupby(["yaw", "subject"]).size()
    assert counts_by_subject.max() - counts_by_subject.min() <= 1


@pytest.fixture(scope="module")
def sample_directory(prepared, tmp_path_factory):
    """`faces` holds an export of three probes per pose, and `results` their evaluation as frontalized images."""
    directory = tmp_path_factory.mktemp("sample")
    run_command("export", prepared, "--sample", 3, "--out", directory / "faces")
    with pytest.MonkeyPatch.context() as monkeypatch:
        skip_report_rendering(monkeypatch)
        evaluate(
            prepared,
            directory / "results",
            recognizers=[create_coarse_recognizer()],
            model=directory / "faces/crops",
            sample=3,
        )
    return directory


def test_exported_sample_is_the_scored_sample(sample_directory):
    result = load(sample_directory / "results")
    manifest = pd.read_csv(sample_directory / "faces/manifest.csv")
    assert set(result.probes.path) == set(manifest.path[manifest.role == "probe"])
    assert (result.probes.failure == "").all()
    assert set(result.rank1.probes) == set(manifest["sample"]) == {3}


def test_sampled_result_is_labelled_as_subset(sample_directory):
    result = load(sample_directory / "results")
    (departure,) = find_diagnostics(result, Code.PROBE_SAMPLE)
    assert departure.parameters == {"max_count": 3}
    assert "A subset" in result.summary.format_comparability_caveat()
    assert "A subset" in pd.read_csv(sample_directory / "results/rank1.csv").subset[0]


def test_sample_of_all_probes_is_no_subset(prepared):
    assert not find_diagnostics(load(evaluate(prepared, task="head-pose", sample=99)), Code.PROBE_SAMPLE)


def test_compare_rejects_different_samples(prepared):
    evaluate(prepared, "whole", task="head-pose", sample=99)
    evaluate(prepared, "subset", task="head-pose", sample=1)
    assert "cannot be compared" in run_failing_command("compare", "whole", "subset")
