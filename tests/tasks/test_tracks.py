"""Tracks: sequences of frames of one person that count as a single probe or gallery image."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    UNALIGNED_OPTIONS,
    collapse_whitespace,
    prepare_with_embeddings,
    run_command,
    run_failing_command,
    write_random_image,
)
from tests.tasks.helpers import copy_to_working_directory, enter_temporary_directory, normalize_vectors

SUBJECT_COUNT = 20
TRACK_COUNT = 2 * SUBJECT_COUNT
FRAMES_PER_TRACK = 4
# The shape is (tracks, subjects).
IS_GENUINE = np.repeat(np.eye(SUBJECT_COUNT, dtype=bool), 2, axis=0)


class TrackEvaluation(NamedTuple):
    """`directory` has `set.csv`, `prepared` and `results`. Expected scores are (tracks, subjects), by strategy."""

    directory: Path
    output: str
    expected_scores: dict[str, np.ndarray]


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    """Twenty people, each with a still image in the gallery and two tracks of four frames as probes."""
    rng = np.random.default_rng(0)
    images = pd.DataFrame({"subject": np.repeat(np.arange(10, 30), 9), "track": ["", *"aaaaBBBB"] * SUBJECT_COUNT})
    is_frame = (images.track != "").to_numpy()
    images["role"] = np.where(is_frame, "probe", "gallery")
    images["yaw"] = [0, 60, -15, 30, 75, 90, 45, -60, 80] * SUBJECT_COUNT
    embeddings = rng.standard_normal((30, 16))[images.subject] + rng.standard_normal((len(images), 16))
    with enter_temporary_directory(tmp_path_factory) as directory:
        prepare_with_embeddings(images, mine=embeddings)
        output = collapse_whitespace(run_command("evaluate", "--recognizer", "mine.npz", "--far", 0.05))

    index = PreparedDataset(directory / "prepared").index.set_index("path")
    sharpness = index.sharpness[[f"{row}.png" for row in images.index]].to_numpy()
    weights = np.cos(np.radians(images.yaw.to_numpy()) / 2) ** 4 * np.sqrt(sharpness)
    frame_weights = weights[is_frame].reshape(TRACK_COUNT, FRAMES_PER_TRACK)
    frame_embeddings = normalize_vectors(embeddings[is_frame]).reshape(TRACK_COUNT, FRAMES_PER_TRACK, -1)
    gallery_embeddings = normalize_vectors(embeddings[~is_frame])
    track_embeddings = {
        "all frames": normalize_vectors(np.einsum("tf,tfd->td", frame_weights, frame_embeddings)),
        "best frame": frame_embeddings[np.arange(TRACK_COUNT), frame_weights.argmax(axis=1)],
    }
    expected_scores = {strategy: vectors @ gallery_embeddings.T for strategy, vectors in track_embeddings.items()}
    return TrackEvaluation(directory, output, expected_scores)


@pytest.fixture(scope="module")
def result(evaluation):
    return load(evaluation.directory / "results")


@pytest.fixture(scope="module")
def pooling_values(result):
    return result.extras["pooling"].set_index(["pooling", "metric"]).value


def test_track_is_one_probe_with_its_most_frontal_pose(result):
    assert result.probes.path.tolist() == [f"{subject}/{track}" for subject in range(10, 30) for track in "ab"]
    assert result.probes.yaw.tolist() == [-15, 45] * SUBJECT_COUNT


def test_track_embedding_is_weighted_mean_of_frames(evaluation, result):
    expected_scores = evaluation.expected_scores["all frames"][IS_GENUINE]
    assert result.probes.genuine.to_numpy() == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize("strategy", ["all frames", "best frame"])
def test_pooling_statistics_match_direct_computation(evaluation, pooling_values, strategy):
    scores = evaluation.expected_scores[strategy]
    impostor_scores = np.sort(scores[~IS_GENUINE])[::-1]
    threshold = impostor_scores[len(impostor_scores) // 20]
    assert pooling_values[strategy, "threshold@far=0.05"] == pytest.approx(threshold, abs=1e-4)
    assert pooling_values[strategy, "fnmr@far=0.05"] == pytest.approx(100 * (scores[IS_GENUINE] <= threshold).mean())


def test_pooling_all_frames_beats_random_frame(pooling_values):
    assert pooling_values["all frames", "fnmr@far=0.05"] < pooling_values["random frame", "fnmr@far=0.05"]


def test_summary_compares_pooling_strategies(evaluation):
    assert "by the best" in evaluation.output


def test_frame_weights_sum_to_one_in_each_track(result):
    assert result.extras["frames"].groupby("track").weight.sum().to_numpy() == pytest.approx(1)


def test_export_sample_keeps_tracks_whole(evaluation):
    run_command("export", evaluation.directory / "prepared", "--sample", 3, "--out", "crops")
    assert pd.read_csv("crops/manifest.csv").groupby("track").size().tolist() == [FRAMES_PER_TRACK] * 6


def test_sampled_and_degraded_evaluation_keeps_tracks_whole(evaluation):
    run_command(
        "evaluate",
        evaluation.directory / "prepared",
        *COARSE_RECOGNIZER_OPTIONS,
        "--sample",
        3,
        "--degrade",
        "blur=0.1",
    )
    sampled_result = load("results")
    clean_probes = sampled_result.clean.probes
    assert len(clean_probes) == 6
    assert sampled_result.under("blur=0.1").probes.genuine.tolist() == pytest.approx(clean_probes.genuine.tolist())
    assert "undecided" in run_command("compare", "a=results", "b=results")


def test_prepare_rejects_track_with_two_roles(evaluation):
    copy_to_working_directory(evaluation.directory)
    table = pd.read_csv("set.csv")
    table.loc[2, "role"] = "gallery"
    table.to_csv("split.csv", index=False)
    assert "line 4" in run_failing_command("prepare", "split.csv", *UNALIGNED_OPTIONS, "--out", "other")


@pytest.fixture(scope="module")
def subdirectory_tracks(tmp_path_factory):
    """`photos` has two subdirectories for each of ann, bob and a stranger. Ann also has a still; one of bob's fails."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        frame_names = ["mon/1", "mon/2", "tue/1", "tue/2"]
        names_by_person = {"ann": [*frame_names, "badge"], "bob": frame_names, "strangers/cy": frame_names}
        for person_index, (person, names) in enumerate(names_by_person.items()):
            for image_index, name in enumerate(names):
                write_random_image(Path("photos", person, f"{name}.png"), 10 * person_index + image_index)
        Path("photos/bob/tue/2.png").write_text("damaged")
        Path("output.txt").write_text(run_command("prepare", "photos", "--tracks", *UNALIGNED_OPTIONS))
    return directory


def test_prepare_requires_tracks_option_for_subdirectories(subdirectory_tracks):
    assert "--tracks" in run_failing_command("prepare", subdirectory_tracks / "photos", *UNALIGNED_OPTIONS)


def test_prepare_reads_subdirectories_as_tracks(subdirectory_tracks):
    assert "frames of 6 tracks" in (subdirectory_tracks / "output.txt").read_text()
    index = PreparedDataset(subdirectory_tracks / "prepared").index
    assert (index[index.track != ""].groupby("track").role.nunique() == 1).all()


def test_prepare_enrolls_still_image_before_track(subdirectory_tracks):
    index = PreparedDataset(subdirectory_tracks / "prepared").index
    assert index.path[index.role == "gallery"].str[:3].tolist() == ["ann", "bob", "bob"]


def test_subdirectory_tracks_become_probes_and_strangers(subdirectory_tracks):
    run_command("evaluate", subdirectory_tracks / "prepared", *COARSE_RECOGNIZER_OPTIONS)
    track_result = load("results")
    assert len(track_result.probes) == 3
    assert track_result.probes.path.tolist()[:2] == ["ann/mon", "ann/tue"]
    assert (track_result.probes.failure == "").all()
    assert track_result.extras["strangers"].path.tolist() == ["strangers/cy/mon", "strangers/cy/tue"]
