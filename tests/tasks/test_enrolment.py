"""The enrolment task, and galleries with several images of a person, against an independent computation."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.results import load
from tests.support import (
    UNALIGNED_OPTIONS,
    collapse_whitespace,
    prepare_with_embeddings,
    run_command,
    run_failing_command,
)
from tests.tasks.helpers import copy_to_working_directory, enter_temporary_directory, get_diagnostics, normalize_vectors

YAWS = [0, -45, 45, -90, 90]
SUBJECT_COUNT = 12
# The number of views and the template of each scoring.
CONFIGURATIONS = {
    "1-view": (1, "max"),
    "3-views-max": (3, "max"),
    "3-views-mean": (3, "mean"),
    "5-views-max": (5, "max"),
    "5-views-mean": (5, "mean"),
}


def prepare_subjects(gallery_query):
    """Prepare twelve people at five yaws in two scenes, with `mine.npz`. `gallery_query` selects the gallery.

    It returns their unit embeddings as (subjects, scenes, yaws, dimensions).
    """
    rng = np.random.default_rng(0)
    levels = {"subject": range(10, 10 + SUBJECT_COUNT), "scene": ["a", "b"], "yaw": YAWS}
    table = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    table["role"] = np.where(table.eval(gallery_query), "gallery", "probe")
    subject_part = rng.standard_normal((SUBJECT_COUNT, 1, 1, 16))
    pose_part = rng.standard_normal((SUBJECT_COUNT, 1, 5, 16))
    embeddings = subject_part + pose_part + rng.standard_normal((SUBJECT_COUNT, 2, 5, 16))
    prepare_with_embeddings(table, mine=embeddings.reshape(-1, 16) * rng.uniform(1, 9, (len(table), 1)))
    return normalize_vectors(embeddings)


def compute_expected_scores(probes, views, template):
    """Return the genuine scores, and the impostor scores in descending order.

    `probes` and `views` are unit embeddings as (subjects, images, dimensions).
    """
    if template == "mean":
        scores = probes @ normalize_vectors(views.mean(axis=1)).T
    else:
        scores = np.einsum("apd,bvd->apbv", probes, views).max(axis=3)
    is_genuine = np.broadcast_to(np.eye(SUBJECT_COUNT, dtype=bool)[:, None], scores.shape)
    return scores[is_genuine], np.sort(scores[~is_genuine])[::-1]


def get_threshold_at_5_percent(descending_impostor_scores):
    return descending_impostor_scores[len(descending_impostor_scores) // 20]


@pytest.fixture(scope="module")
def enrolment_directory(tmp_path_factory):
    """An enrolment result, with the terminal's text in `output.txt` and the unit embeddings in `unit.npy`."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        np.save("unit.npy", prepare_subjects("scene == 'a' and yaw == 0"))
        Path("output.txt").write_text(
            run_command("evaluate", "--recognizer", "mine.npz", "--task", "enrolment", "--far", 0.05)
        )
    return directory


@pytest.fixture(scope="module")
def result(enrolment_directory):
    return load(enrolment_directory / "results")


@pytest.fixture(scope="module")
def embeddings(enrolment_directory):
    return np.load(enrolment_directory / "unit.npy")


def get_overall_value(result, scoring, metric_name):
    return result.metric(metric_name).set_index("scoring").value[scoring]


def test_enrolment_scores_every_configuration(result):
    assert list(result.probes.scoring.unique()) == list(CONFIGURATIONS)


@pytest.mark.parametrize("scoring", CONFIGURATIONS)
def test_enrolment_matches_direct_computation(result, embeddings, scoring):
    view_count, template = CONFIGURATIONS[scoring]
    genuine, impostors = compute_expected_scores(embeddings[:, 1], embeddings[:, 0, :view_count], template)
    _, single_view_impostors = compute_expected_scores(embeddings[:, 1], embeddings[:, 0, :1], "max")
    threshold = get_threshold_at_5_percent(impostors)
    probes = result.methods["mine", scoring]
    assert np.sort(probes.genuine) == pytest.approx(np.sort(genuine), abs=1e-5)
    assert set(probes.yaw) == set(YAWS)
    assert get_overall_value(result, scoring, "threshold@far=0.05") == pytest.approx(threshold, abs=1e-5)
    assert get_overall_value(result, scoring, "fnmr@far=0.05") == pytest.approx(100 * (genuine <= threshold).mean())
    expected_fmr = 100 * (impostors > get_threshold_at_5_percent(single_view_impostors)).mean()
    assert get_overall_value(result, scoring, "fmr_one_view@far=0.05") == pytest.approx(expected_fmr)


def test_enrolment_report_has_advice_and_pose_pair_map(enrolment_directory):
    assert "with one view a person" in collapse_whitespace((enrolment_directory / "output.txt").read_text())
    assert "gallery-yaw-map" in (enrolment_directory / "results/report.html").read_text()


def test_enrolment_discard_curves_use_single_view(result):
    first_points = result.extras["discard"].drop_duplicates("by")
    assert set(first_points.scoring) == {"1-view"}
    assert first_points.fnmr.to_numpy() == pytest.approx(get_overall_value(result, "1-view", "fnmr@far=0.05"))


def test_pose_pairs_match_direct_computation(result, embeddings):
    gallery_position = YAWS.index(90)
    probes = np.delete(embeddings.reshape(SUBJECT_COUNT, 10, 16), gallery_position, axis=1)
    genuine, impostors = compute_expected_scores(probes, embeddings[:, 0, gallery_position:], "max")
    is_rejected = (genuine <= get_threshold_at_5_percent(impostors)).reshape(SUBJECT_COUNT, 9)
    fnmr_by_yaw = result.extras["pose_pairs"].query("gallery_yaw == 90").set_index("yaw").fnmr
    # Probes 0 and 4 are frontal, and probe 8 is the second scene's at yaw 90.
    assert fnmr_by_yaw[0] == pytest.approx(100 * is_rejected[:, [0, 4]].mean())
    assert fnmr_by_yaw[90] == pytest.approx(100 * is_rejected[:, 8].mean())


def test_threshold_from_rejects_enrolment_result(enrolment_directory):
    copy_to_working_directory(enrolment_directory)
    message = run_failing_command(
        "evaluate", "--recognizer", "mine.npz", "--threshold-from", "results", "--out", "applied"
    )
    assert "each way of enrolling" in message


def test_compare_tests_configurations_against_each_other(enrolment_directory):
    assert "5-views-mean is better than" in collapse_whitespace(run_command("compare", enrolment_directory / "results"))


def test_enrolment_rejects_subjects_with_three_images():
    table = pd.DataFrame({"subject": list("aaabbb"), "yaw": [0, 30, 60] * 2})
    prepare_with_embeddings(table, mine=np.eye(6))
    assert "four good images" in run_failing_command("evaluate", "--recognizer", "mine.npz", "--task", "enrolment")


@pytest.fixture(scope="module")
def five_view_directory(tmp_path_factory):
    """A prepared set whose gallery is the whole first scene, with the unit embeddings in `unit.npy`."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        np.save("unit.npy", prepare_subjects("scene == 'a'"))
    return directory


@pytest.mark.parametrize("template", ["max", "mean"])
def test_identification_applies_template_option(five_view_directory, template):
    embeddings_path = five_view_directory / "mine.npz"
    run_command("evaluate", five_view_directory / "prepared", "--recognizer", embeddings_path, "--template", template)
    unit_embeddings = np.load(five_view_directory / "unit.npy")
    genuine, _ = compute_expected_scores(unit_embeddings[:, 1], unit_embeddings[:, 0], template)
    assert np.sort(load("results").probes.genuine) == pytest.approx(np.sort(genuine), abs=1e-5)


def prepare_with_damaged_gallery(damaged_paths):
    """Prepare three people with two gallery images each. Those of the first are `0.png` and `1.png`."""
    table = pd.DataFrame({"subject": list("aaabbbccc"), "role": ["gallery", "gallery", "probe"] * 3, "yaw": 0})
    prepare_with_embeddings(table, mine=np.eye(9))
    for path in damaged_paths:
        Path(path).write_text("damaged")
    run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)


def test_failed_gallery_image_is_noted_if_subject_has_another():
    prepare_with_damaged_gallery(["0.png"])
    assert "enrolled by their others" in collapse_whitespace(run_command("evaluate", "--recognizer", "mine.npz"))
    (parameters,) = get_diagnostics(load("results"), Code.FAILED_GALLERY_IMAGES)
    assert parameters["examples"] == ["0.png (empty or not an image)"]


def test_failure_of_all_gallery_images_of_subject_is_error():
    prepare_with_damaged_gallery(["0.png", "1.png"])
    message = collapse_whitespace(run_failing_command("evaluate", "--recognizer", "mine.npz"))
    assert "1.png (empty or not an image)" in message
    assert "enrolled by their others" not in message
