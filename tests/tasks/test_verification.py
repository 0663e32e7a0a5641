"""The verification task, against an independent computation and on real photographs."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from m2fpa_bench.core import weights
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.prepare.align import Aligner
from m2fpa_bench.results import load
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes
from m2fpa_bench.tasks.verification.scoring import compute_pair_statistics, verify_pairs
from tests.support import EVALUATION_SETTINGS, collapse_whitespace, run_command, run_failing_command
from tests.tasks.helpers import enter_temporary_directory, normalize_vectors

# The (pitch, yaw) of each person's photographs, by their number.
POSES_BY_NUMBER = {1: (0, 0), 2: (15, 60), 3: (-30, -45)}


def compute_fold_accuracies(scores, is_genuine):
    """Return each of ten folds' accuracy in percent, at the threshold that is best on the other nine."""
    accuracies = []
    for train, test in KFold(10).split(scores):
        sorted_scores = np.sort(scores[train])
        thresholds = (sorted_scores[1:] + sorted_scores[:-1]) / 2
        correct_counts = ((scores[train] > thresholds[:, None]) == is_genuine[train]).sum(axis=1)
        accuracies.append(100 * ((scores[test] > thresholds[correct_counts.argmax()]) == is_genuine[test]).mean())
    return accuracies


def compute_metric_values(pairs, settings):
    statistics, _ = compute_pair_statistics(pairs, pairs.fold, settings)
    return statistics.set_index("metric").value


@pytest.mark.parametrize("seed", range(3))
def test_pair_statistics_match_direct_computation(seed):
    rng = np.random.default_rng(seed)
    is_genuine = np.tile(np.arange(20) < 10, 10)
    first_vectors = rng.normal(size=(200, 8))
    second_vectors = rng.normal(size=(200, 8)) + is_genuine[:, None] * first_vectors
    vectors = np.vstack([first_vectors, second_vectors]).astype(np.float32)
    embeddings = RowValues(vectors, np.arange(400))
    pairs = pd.DataFrame({"same": is_genuine, "fold": np.arange(200) // 20, "pitch": np.nan, "yaw": np.nan})
    pairs = verify_pairs([GalleryAndProbes(embeddings, embeddings)], np.arange(200), np.arange(200, 400), pairs)
    values = compute_metric_values(pairs, EVALUATION_SETTINGS)

    unit_vectors = normalize_vectors(vectors)
    scores = (unit_vectors[:200] * unit_vectors[200:]).sum(axis=1)
    threshold = np.sort(scores[~is_genuine])[-6]  # Five of the 100 impostor scores lie above it.
    assert values["threshold@far=0.05"] == pytest.approx(threshold, abs=1e-6)
    assert values["fnmr@far=0.05"] == pytest.approx(100 * (scores[is_genuine] <= threshold).mean(), abs=1e-6)
    fold_accuracies = compute_fold_accuracies(scores, is_genuine)
    assert values["accuracy"] == pytest.approx(np.mean(fold_accuracies))
    assert values["standard_error"] == pytest.approx(np.std(fold_accuracies, ddof=1) / 10**0.5)
    assert values["auc"] == pytest.approx(100 * roc_auc_score(is_genuine, scores))


def test_failed_pair_is_error_but_never_false_accept():
    is_genuine = np.tile([True, False], 100)
    scores = np.where(is_genuine, 0.8, np.linspace(0, 0.3, 200))
    scores[:20] = np.nan
    pairs = pd.DataFrame({"same": is_genuine, "fold": np.arange(200) % 10, "score": scores, "hit": ~np.isnan(scores)})
    settings = EVALUATION_SETTINGS.model_copy(update={"thresholds": [0.5]})
    values = compute_metric_values(pairs.assign(pitch=np.nan, yaw=np.nan), settings)
    actual = values[["accuracy", "tar@far=0.05", "fnmr@far=0.05", "fmr@threshold=0.5"]].tolist()
    assert actual == pytest.approx([90, 90, 10, 0])
    assert values["threshold@far=0.05"] == pytest.approx(scores[~is_genuine][-5])


def write_pair_images(find_source_photograph):
    """Write ten people's images to `photos` and `crops` in LFW's layout. Image 3 of person 3 is empty or missing.

    It returns the encoded 112-pixel crops by (subject, number).
    """
    aligner = Aligner("yunet", weights.locate_all_weights({"yunet": None}), 128, "cpu")
    crops = {}
    for subject in range(1, 11):
        Path(f"photos/P{subject}").mkdir(parents=True)
        Path(f"crops/P{subject}").mkdir(parents=True)
        for number, pose in POSES_BY_NUMBER.items():
            source_path = find_source_photograph(subject, *pose)
            crops[subject, number] = encode_image(
                np.ascontiguousarray(aligner(source_path).pixels[:112, 8:120]), ".png"
            )
            name = f"P{subject}/P{subject}_{number:04d}"
            Path(f"photos/{name}.jpg").write_bytes(source_path.read_bytes())
            Path(f"crops/{name}.png").write_bytes(crops[subject, number])
    Path("photos/P3/P3_0003.jpg").write_bytes(b"")
    Path("crops/P3/P3_0003.png").unlink()
    crops[3, 3] = b""
    return crops


def write_pair_lists(crops):
    """Write the same forty pairs as `lists/pairs.txt`, and with their `crops` as insightface's pack `lfw.bin`."""
    lines = ["10\t2"]
    pack_images = []
    is_genuine = []
    for subject in range(1, 11):
        next_subject = subject % 10 + 1
        pairs = ((1, subject, 2), (1, subject, 3), (1, next_subject, 2), (2, next_subject, 3))
        for number, second_subject, second_number in pairs:
            is_genuine.append(second_subject == subject)
            second_image = f"{second_number}" if is_genuine[-1] else f"P{second_subject}\t{second_number}"
            lines.append(f"P{subject}\t{number}\t{second_image}")
            pack_images += [crops[subject, number], crops[second_subject, second_number]]
    Path("lists").mkdir()
    Path("lists/pairs.txt").write_text("\n".join(lines))
    Path("lfw.bin").write_bytes(pickle.dumps((pack_images, is_genuine)))


@pytest.fixture(scope="module")
def pairs_directory(shared_data_directory, find_photograph, tmp_path_factory):
    """The same pairs as `photos`, `crops` and `lfw.bin`, each with `NAME-set`, `NAME-result` and `NAME-output.txt`."""
    options_by_input = {
        "photos": ("--lists", "lists"),
        "crops": ("--lists", "lists", "--landmarks", "aligned112"),
        "lfw.bin": (),
    }
    with enter_temporary_directory(tmp_path_factory) as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_WEIGHTS", str(shared_data_directory / "models"))
        write_pair_lists(write_pair_images(find_photograph))
        recognizer = f"sface={shared_data_directory / 'models/sface_test.onnx'}"
        for name, options in options_by_input.items():
            run_command("prepare", name, "--out", f"{name}-set", *options)
            output = run_command("evaluate", f"{name}-set", "--recognizer", recognizer, "--out", f"{name}-result")
            Path(f"{name}-output.txt").write_text(output)
    return directory


@pytest.mark.slow
def test_verification_agrees_on_photographs_crops_and_pack(pairs_directory):
    expected_hits = load(pairs_directory / "photos-result").probes.hit.tolist()
    assert sum(expected_hits) >= 35
    for name in ("photos", "crops", "lfw.bin"):
        assert load(pairs_directory / f"{name}-result").probes.hit.tolist() == expected_hits
        assert "AUC" in (pairs_directory / f"{name}-output.txt").read_text()


@pytest.mark.slow
def test_pairs_with_unreadable_image_are_errors(pairs_directory):
    failed_pairs = load(pairs_directory / "photos-result").probes.query("failure != ''")
    assert len(failed_pairs) == 2
    assert not failed_pairs.hit.any()


@pytest.mark.slow
def test_pair_poses_are_estimated(pairs_directory):
    assert load(pairs_directory / "photos-result").probes.yaw.abs().median() > 30
    assert "Poses are estimates" in (pairs_directory / "lfw.bin-result/tables.txt").read_text()


@pytest.mark.slow
def test_compare_pairs_photographs_with_their_crops(pairs_directory):
    assert "Paired difference" in run_command(
        "compare", pairs_directory / "photos-result", pairs_directory / "crops-result"
    )


@pytest.mark.slow
def test_report_writes_roc_chart(pairs_directory):
    run_command("report", pairs_directory / "photos-result")
    assert (pairs_directory / "photos-result/paper/roc.pdf").exists()


@pytest.mark.slow
def test_table5_shows_published_figures_and_departures(pairs_directory, sface_options):
    output = collapse_whitespace(
        run_command(
            "reproduce", "table5", pairs_directory / "lfw.bin-set", "--model", "demo-frontalizer", *sface_options
        )
    )
    for phrase in ("CAPG-GAN published 99.37 99.90", "fused", "subjects of synthetic", "Not comparable", "padding"):
        assert phrase in output


@pytest.mark.slow
def test_table5_lists_several_methods_with_one_original_row(pairs_directory, sface_options):
    output = collapse_whitespace(
        run_command("reproduce", "table5", pairs_directory / "lfw.bin-set", *sface_options, "--methods", "warp3d,hpen")
    )
    for phrase in ("warp3d sface fused", "hpen sface generated", "FF-GAN published"):
        assert phrase in output
    assert output.count("sface original") == 1


@pytest.mark.slow
def test_table5_rejects_untrained_method(pairs_directory, sface_options):
    message = run_failing_command(
        "reproduce", "table5", pairs_directory / "lfw.bin-set", *sface_options, "--methods", "tp-gan"
    )
    assert "no finished run of tp-gan" in message


@pytest.mark.slow
def test_training_rejects_list_of_pairs(pairs_directory):
    assert "no train image" in run_failing_command("train", pairs_directory / "photos-set")
