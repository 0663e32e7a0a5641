"""The figures of identification against independent computations."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from sklearn.metrics import roc_curve, top_k_accuracy_score
from sklearn.metrics.pairwise import cosine_similarity

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.metrics.error_rates import RocCurve
from m2fpa_bench.metrics.ranks import create_rank_metric
from m2fpa_bench.results import load
from m2fpa_bench.results.result import Result
from m2fpa_bench.tasks.common.operating_points import create_eer_rows, create_tar_rows
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes
from m2fpa_bench.tasks.common.statistics import create_groupings, create_statistics_table, summarize_metrics
from m2fpa_bench.tasks.identification import search
from m2fpa_bench.tasks.identification.error_rates import compute_one_to_one_statistics
from m2fpa_bench.tasks.identification.search import GallerySearch
from tests.support import (
    EVALUATION_SETTINGS,
    collapse_whitespace,
    prepare_with_embeddings,
    run_command,
    run_failing_command,
)
from tests.tasks.helpers import enter_temporary_directory, get_diagnostics


class SimulatedSearch(NamedTuple):
    """The package's `probes` and `statistics`, and scikit-learn's scores as (probes, subjects)."""

    probes: pd.DataFrame
    statistics: pd.DataFrame
    expected_scores: np.ndarray
    true_subjects: np.ndarray


def simulate_search(seed, subject_count, probes_per_subject):
    """Score random people who differ in how noisy their probes are."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(subject_count, 24))
    true_subjects = np.repeat(np.arange(subject_count), probes_per_subject)
    deviations = rng.normal(size=(len(true_subjects), 24)) * rng.uniform(1, 2.5, subject_count)[true_subjects, None]
    probe_embeddings = centers[true_subjects] + deviations
    subject_names = [f"{subject:03d}" for subject in (*range(subject_count), *true_subjects)]
    images = pd.DataFrame({"subject": subject_names, "pitch": 0.0})
    images["yaw"] = rng.choice([-30.0, 30.0, 60.0], len(images))
    embeddings = RowValues(np.vstack([centers, probe_embeddings]).astype(np.float32), np.arange(len(images)))

    gallery = images[:subject_count]
    gallery_search = GallerySearch([GalleryAndProbes(embeddings, embeddings)], gallery, images[subject_count:])
    probes = images[subject_count:].join(gallery_search.rank_probes())
    probe_groupings = create_groupings(probes, probes.subject)
    rank_rows = summarize_metrics(probe_groupings, map(create_rank_metric, EVALUATION_SETTINGS.ranks), probes)
    error_rows, _ = compute_one_to_one_statistics(gallery_search, probes, gallery, probe_groupings, EVALUATION_SETTINGS)
    statistics = create_statistics_table(rank_rows + error_rows)
    return SimulatedSearch(probes, statistics, cosine_similarity(probe_embeddings, centers), true_subjects)


def compute_sklearn_rates(is_genuine, scores, far):
    """Return the EER and the TAR at `far`, in percent."""
    fars, tars, _ = roc_curve(is_genuine, scores, drop_intermediate=False)
    eer = 0
    if tars[fars == 0].max() < 1:
        increasing_fars = fars + 1e-12 * np.arange(len(fars))
        eer = brentq(lambda rate: 1 - rate - np.interp(rate, increasing_fars, tars), 0, 1)
    return 100 * eer, 100 * tars[fars <= far].max()


@pytest.mark.parametrize("seed", range(4))
def test_ranks_tar_and_eer_match_sklearn(seed):
    probes, statistics, scores, true_subjects = simulate_search(seed, subject_count=9, probes_per_subject=30)
    values = statistics.set_index(["group", "metric"]).sort_index().value
    group_masks = {"all": np.ones(len(probes), bool), "0 / ±30": (probes.yaw.abs() == 30).to_numpy()}
    for group, is_member in group_masks.items():
        for rank in (1, 3):
            expected_rate = top_k_accuracy_score(true_subjects[is_member], scores[is_member], k=rank)
            assert values[group, f"rank{rank}"] == pytest.approx(100 * expected_rate)
        is_genuine = true_subjects[is_member, None] == np.arange(9)
        eer, tar = compute_sklearn_rates(is_genuine.ravel(), scores[is_member].ravel(), 0.05)
        assert values[group, "eer"] == pytest.approx(eer, abs=1e-6)
        assert values[group, "tar@far=0.05"] == pytest.approx(tar)


def test_tar_is_blank_without_enough_impostor_pairs():
    statistics = simulate_search(0, subject_count=9, probes_per_subject=30).statistics
    (row,) = statistics.query("by == 'all' and metric == 'tar@far=1e-06'").itertuples()
    assert np.isnan(row.value)
    assert row.note == "needs 1,000,000 impostor pairs; there are 2,160"


def test_blockwise_scores_give_same_statistics_as_cached_scores(monkeypatch):
    cached = simulate_search(1, subject_count=40, probes_per_subject=5).statistics
    monkeypatch.setattr(search, "_MAX_CACHED_SCORE_COUNT", 0)
    monkeypatch.setattr(search, "_MIN_SCORES_PER_BLOCK", 100)
    blockwise = simulate_search(1, subject_count=40, probes_per_subject=5).statistics
    # A threshold's interval, and the safe one, are interpolated between scores that one pass finds to three digits.
    is_interpolated = cached.metric.str.startswith("threshold")
    pd.testing.assert_frame_equal(blockwise[~is_interpolated], cached[~is_interpolated])
    pd.testing.assert_frame_equal(blockwise[is_interpolated], cached[is_interpolated], atol=2e-3)
    is_threshold = cached.metric.str.startswith("threshold@")
    pd.testing.assert_series_equal(blockwise.value[is_threshold], cached.value[is_threshold])


def test_search_uses_best_score_of_several_gallery_images():
    embeddings = RowValues(np.array([(1, 0), (0, 1), (0.7, 0.7), (0.1, 1)], np.float32), np.arange(4))
    images = pd.DataFrame({"subject": ["a", "a", "b", "a"]})
    gallery_search = GallerySearch([GalleryAndProbes(embeddings, embeddings)], images[:3], images[3:])
    assert gallery_search.rank_probes().hit.tolist() == [True]


@pytest.mark.parametrize(
    ("subject_count", "probes_per_subject", "mean_genuine_score"), [(30, 20, 2), (6, 1, 2), (10, 3, 5), (200, 10, 3)]
)
def test_tar_and_eer_intervals_cover_true_values(subject_count, probes_per_subject, mean_genuine_score):
    rng = np.random.default_rng(0)

    def draw_scores(true_subjects):
        subject_means = rng.normal(mean_genuine_score, 0.7, true_subjects.max() + 1)
        genuine_scores = subject_means[true_subjects] + rng.normal(size=len(true_subjects))
        return genuine_scores, rng.normal(size=10 * len(true_subjects))

    population_roc = RocCurve.from_scores(*draw_scores(np.repeat(np.arange(100_000), 2)))
    true_eer = 100 * population_roc.compute_eer()[0]
    true_tar = 100 * population_roc.find_best_tar(0.05 * population_roc.impostor_count)[0]
    subjects = np.repeat(np.arange(subject_count), probes_per_subject)
    grouping = create_groupings(pd.DataFrame({"pitch": np.zeros(len(subjects)), "yaw": 0}), subjects)[0]
    is_covered = []
    for _ in range(150):
        genuine_scores, impostor_scores = draw_scores(subjects)
        rocs = [RocCurve.from_scores(genuine_scores, impostor_scores)]
        eer = create_eer_rows(grouping, genuine_scores, rocs, design_effect=1)
        tar = create_tar_rows(grouping, genuine_scores, rocs, far=0.05, design_effect=1)
        is_covered.append([eer["low"][0] <= true_eer <= eer["high"][0], tar["low"][0] <= true_tar <= tar["high"][0]])
    assert np.mean(is_covered, axis=0).min() >= 0.93
    if subject_count >= 30:  # With fewer subjects, the intervals may be conservative.
        assert np.mean(is_covered) <= 0.99


class TiedEvaluation(NamedTuple):
    """An evaluation of 100 probes, and its scores by direct computation. Arrays of scores without a probe descend."""

    result: Result
    directory: Path
    output: str
    stranger_count: int
    probe_yaws: np.ndarray
    genuine_scores: np.ndarray
    rival_scores: np.ndarray
    impostor_scores: np.ndarray
    unmated_scores: np.ndarray

    def get_metric_values(self, metric_name, by="all"):
        return self.result.metric(metric_name, by).value.tolist()


def sort_finite_descending(scores):
    return np.sort(scores[np.isfinite(scores)])[::-1]


@pytest.fixture(scope="module", params=[0, 60], ids=["without_strangers", "with_strangers"])
def evaluation(request, tmp_path_factory):
    """Embeddings of sixteen signs give many ties, and some probes and strangers have failed."""
    stranger_count = request.param
    rng = np.random.default_rng(stranger_count)
    subjects = np.concatenate([np.arange(12), rng.integers(0, 12, 100), 12 + rng.integers(0, 5, stranger_count)])
    embeddings = rng.choice([-1.0, 1.0], (17, 16))[subjects] * rng.choice([1, -1], (len(subjects), 16), p=[0.87, 0.13])
    embeddings[20:112:30] = np.nan
    embeddings[115::20] = np.nan
    roles = np.repeat(["gallery", "probe", "stranger"], [12, 100, stranger_count])
    yaws = rng.choice([-60, 0, 60], len(subjects))
    with enter_temporary_directory(tmp_path_factory) as directory:
        prepare_with_embeddings(pd.DataFrame({"subject": subjects, "role": roles, "yaw": yaws}), mine=embeddings)
        point_options = ("--far", 0.29, "--far", 0.01, "--far", 1e-4, "--threshold", 0.5)
        output = collapse_whitespace(run_command("evaluate", "--recognizer", "mine.npz", *point_options))

    scores = embeddings @ embeddings[:12].T / 16
    is_genuine = subjects[:, None] == np.arange(12)
    non_genuine_scores = np.where(is_genuine, -np.inf, scores)
    is_probe = roles == "probe"
    is_unmated = roles == "stranger" if stranger_count else is_probe
    return TiedEvaluation(
        load(directory / "results"),
        directory,
        output,
        stranger_count,
        probe_yaws=yaws[is_probe],
        genuine_scores=scores[is_probe][is_genuine[is_probe]],
        rival_scores=non_genuine_scores[is_probe].max(axis=1),
        impostor_scores=sort_finite_descending(non_genuine_scores[is_probe]),
        unmated_scores=sort_finite_descending(non_genuine_scores[is_unmated].max(axis=1)),
    )


def test_thresholds_and_fnmr_match_direct_computation(evaluation):
    impostor_scores = evaluation.impostor_scores
    expected_thresholds = {
        "far=0.29": impostor_scores[29 * len(impostor_scores) // 100],
        "far=0.01": impostor_scores[len(impostor_scores) // 100],
        "threshold=0.5": 0.5,
    }
    for point, threshold in expected_thresholds.items():
        assert evaluation.get_metric_values(f"threshold@{point}") == [threshold]
        is_rejected = ~(evaluation.genuine_scores > threshold)
        expected_fnmr = [100 * is_rejected[abs(evaluation.probe_yaws) == yaw].mean() for yaw in (0, 60)]
        assert evaluation.get_metric_values(f"fnmr@{point}", "yaw") == pytest.approx(expected_fnmr)


def test_fmr_and_fpir_match_direct_computation(evaluation):
    expected_fmr = 100 * (evaluation.impostor_scores > 0.5).mean()
    assert evaluation.get_metric_values("fmr@threshold=0.5") == pytest.approx([expected_fmr])
    expected_fpir = 100 * (evaluation.unmated_scores > 0.5).mean()
    assert evaluation.get_metric_values("fpir@threshold=0.5") == pytest.approx([expected_fpir])


def test_open_set_threshold_and_fnir_match_direct_computation(evaluation):
    threshold = evaluation.unmated_scores[len(evaluation.unmated_scores) // 10]
    assert evaluation.get_metric_values("threshold@fpir=0.1") == [threshold]
    is_identified = (evaluation.genuine_scores > evaluation.rival_scores) & (evaluation.genuine_scores > threshold)
    assert evaluation.get_metric_values("fnir@fpir=0.1") == pytest.approx([100 - 100 * is_identified.mean()])


def test_rates_without_enough_data_are_blank_with_reason(evaluation):
    assert np.isnan(evaluation.get_metric_values("fnir@fpir=0.01")).all()
    assert np.isnan(evaluation.get_metric_values("threshold@far=0.0001")).all()
    assert f"needs 100 searches without a mate; there are {len(evaluation.unmated_scores)}" in evaluation.output


def test_open_set_notes_its_unmated_searches(evaluation):
    stranger_notes = get_diagnostics(evaluation.result, Code.STRANGERS)
    expected_examples = [["12", "13", "14", "15", "16"]] if evaluation.stranger_count else []
    assert [parameters["examples"] for parameters in stranger_notes] == expected_examples
    assert bool(get_diagnostics(evaluation.result, Code.NO_STRANGERS)) == (evaluation.stranger_count == 0)


def test_probe_table_has_failed_probes_and_no_strangers(evaluation):
    assert len(evaluation.result.probes) == 100


def test_threshold_outside_cosine_range_is_rejected(evaluation):
    arguments = (evaluation.directory / "prepared", "--recognizer", evaluation.directory / "mine.npz")
    assert "from -1 to 1" in run_failing_command("evaluate", *arguments, "--threshold", 40)
