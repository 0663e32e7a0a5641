"""The gate's rules, on results that `evaluate` scores from generated embeddings.

`released` is the baseline, and `candidate` is tested against it. A drift shifts all scores and keeps their order.
"""

import json
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.cli import main
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.metrics.angles import ANGLE_ERROR
from m2fpa_bench.metrics.metric import FAILED, Metric
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from m2fpa_bench.results.comparison.collapsed_seeds import find_collapsed_seed
from m2fpa_bench.tasks.common.statistics import create_groupings, create_statistics_table, summarize_metrics
from m2fpa_bench.tasks.verification.scoring import compute_pair_statistics
from tests.results.simulated import (
    add_noise,
    generate_embeddings,
    rename_rows,
    score_embeddings,
    shift_scores,
    update_settings,
)
from tests.support import collapse_whitespace, prepare_with_embeddings

SUBJECT_COUNT = 100
STRANGER_COUNT = 20
YAWS = (0, 15, 30, 45, 75)
GATE_OPTIONS = [{"fail_if_worse": True}, {"margin": 4}]
FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    """A directory with the results `model`, `drifted_strangers` and `enrolment`. 20 subjects are not enrolled."""
    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product([range(SUBJECT_COUNT), YAWS], names=["subject", "yaw"]).to_frame(index=False)
    is_stranger = table.subject >= SUBJECT_COUNT - STRANGER_COUNT
    table = table.assign(pitch=0, role=np.select([is_stranger, table.yaw == 0], ["stranger", "gallery"], "probe"))
    embeddings = rng.normal(size=(SUBJECT_COUNT, 32))[table.subject] + 0.5 * rng.normal(size=(len(table), 32))
    drifted_strangers = embeddings + is_stranger.to_numpy()[:, None] * embeddings[0]
    directory = tmp_path_factory.mktemp("gate")
    with chdir(directory):
        prepare_with_embeddings(table, model=embeddings, drifted_strangers=drifted_strangers)
        for name in ("model", "drifted_strangers"):
            evaluate(out=name, recognizers=[f"model={name}.npz"])
        evaluate(out="enrolment", recognizers=["model.npz"], task="enrolment")
    return directory


@pytest.fixture(scope="module")
def embeddings():
    """The (subjects, yaws, dimension) embeddings of the baseline."""
    return generate_embeddings(np.random.default_rng(0), SUBJECT_COUNT)


@pytest.fixture(scope="module")
def create_result(stored_directory):
    """A function that scores (subjects, yaws, dimension) embeddings as the recognizer `name`."""
    template = load(stored_directory / "model")

    def score_as_recognizer(embeddings, name="mine", **settings):
        return rename_rows(score_embeddings(update_settings(template, **settings), embeddings), recognizer=name)

    return score_as_recognizer


def merge_results(*results):
    records = {result.summary.recognizers[0].name: result.summary.recognizers[0] for result in results}
    return replace(
        results[0],
        summary=results[0].summary.model_copy(update={"recognizers": list(records.values())}),
        probes=pd.concat([result.probes for result in results], ignore_index=True),
        statistics=pd.concat([result.statistics for result in results], ignore_index=True),
        extras={name: pd.concat([result.extras[name] for result in results]) for name in results[0].extras},
    )


def run_comparison(released, candidate, **options):
    return compare({"released": released, "candidate": candidate}, **(options or {"fail_if_worse": True}))


def get_difference(comparison, metric):
    return comparison.tests.set_index(["metric", "pose"]).value[metric, "all"]


@pytest.mark.parametrize("options", [*GATE_OPTIONS, {"fail_if_worse": True, "recalibrate": True}])
@pytest.mark.parametrize("threshold", [0.3, 0.95])
def test_gate_fails_a_changed_threshold(create_result, embeddings, threshold, options):
    released = create_result(embeddings, thresholds=[0.6])
    comparison = run_comparison(released, create_result(embeddings, thresholds=[threshold]), **options)
    assert not comparison.gate.passed
    assert f"Its threshold is {threshold}, and the baseline's is 0.6." in comparison.gate.format_text()
    assert comparison.verdicts[0].text.startswith("mine, candidate, original is worse than mine, original")
    for metric, column, sign in (("fnmr@threshold", "genuine", -1), ("false_match@threshold", "impostor", 1)):
        scores = released.probes[column]
        expected = sign * 100 * ((scores > threshold).mean() - (scores > 0.6).mean())
        assert get_difference(comparison, metric) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("released_thresholds", "candidate_thresholds", "expected"),
    [
        ([], [0.95], False),
        ([0.6, 0.7], [0.6, 0.95], False),
        ([0.6, 0.7, 0.8], [0.6, 0.8], True),
        ([0.6], [0.6001], True),
        ([0.6], [], True),
    ],
)
def test_gate_pairs_lists_of_thresholds(create_result, embeddings, released_thresholds, candidate_thresholds, expected):
    released = create_result(embeddings, thresholds=released_thresholds)
    candidate = create_result(embeddings, thresholds=candidate_thresholds)
    assert run_comparison(released, candidate).gate.passed == expected


def test_gate_fails_saturated_false_matches(create_result, embeddings):
    comparison = run_comparison(
        create_result(embeddings, thresholds=[0.1]), create_result(embeddings, thresholds=[0.0])
    )
    assert get_difference(comparison, "false_match@threshold") == 0
    assert get_difference(comparison, "false_match@threshold+offset") > 20
    assert not comparison.gate.passed


@pytest.mark.parametrize("options", GATE_OPTIONS)
@pytest.mark.parametrize("is_rising", [True, False])
def test_gate_fails_drift_unless_recalibrated(create_result, embeddings, is_rising, options):
    released = create_result(shift_scores(embeddings, 0 if is_rising else 1))
    candidate = create_result(shift_scores(embeddings, 1 if is_rising else 0))
    comparison = run_comparison(released, candidate, **options)
    assert not comparison.gate.passed
    assert "--recalibrate" in comparison.gate.format_text()
    threshold = released.metric("threshold@far=0.001").value.item()
    for metric, column, sign in (("fnmr", "genuine", -1), ("false_match", "impostor", 1)):
        before = 100 * (released.probes[column] > threshold).mean()
        after = 100 * (candidate.probes[column] > threshold).mean()
        assert get_difference(comparison, f"{metric}@baseline_threshold") == pytest.approx(sign * (after - before))
    assert run_comparison(released, candidate, fail_if_worse=True, recalibrate=True).gate.passed


def test_baseline_threshold_needs_a_gate_and_the_same_name(create_result, embeddings):
    released = create_result(embeddings)
    assert run_comparison(released, create_result(shift_scores(embeddings, 1), "other")).gate.passed
    assert compare({"a": released, "b": create_result(shift_scores(embeddings, 1))}).verdicts[0].verdict == "undecided"


def test_new_threshold_for_drifted_scores_needs_recalibrate(create_result, embeddings):
    released = create_result(embeddings, thresholds=[0.6])
    candidate = create_result(shift_scores(embeddings, 1), thresholds=[0.8])
    assert not run_comparison(released, candidate).gate.passed
    assert run_comparison(released, candidate, margin=4, recalibrate=True).gate.passed


@pytest.mark.parametrize("options", GATE_OPTIONS)
def test_gate_fails_drift_of_only_the_strangers(stored_directory, options):
    comparison = run_comparison(stored_directory / "model", stored_directory / "drifted_strangers", **options)
    threshold = load(stored_directory / "model").metric("threshold@far=0.01").value.item()
    before = 100 * (load(stored_directory / "model").extras["strangers"].impostor > threshold).mean()
    after = 100 * (load(stored_directory / "drifted_strangers").extras["strangers"].impostor > threshold).mean()
    assert get_difference(comparison, "fpir@baseline_threshold") == pytest.approx(after - before)
    assert not comparison.gate.passed
    assert "FPIR at the baseline's threshold" in comparison.gate.format_text()


def test_few_strangers_do_not_fail_a_margin(stored_directory):
    released = load(stored_directory / "model")
    candidate = replace(released, probes=released.probes.assign(genuine=released.probes.genuine + 1e-6))
    assert run_comparison(released, candidate, margin=4).gate.passed


def test_gate_fails_drift_in_enrolment(stored_directory):
    released = load(stored_directory / "enrolment")
    drift = 0.2 * (released.probes.scoring == "3-views-mean")
    candidate = replace(released, probes=released.probes.assign(impostor=released.probes.impostor + drift))
    (reason,) = run_comparison(released, candidate).gate.reasons
    assert "3-views-mean is worse" in reason


@pytest.mark.parametrize("format_version", [1, 2])
def test_gate_fails_drift_against_an_older_baseline(create_result, embeddings, format_version):
    """Format 2 has no table `false_matches`. Format 1 has no further tables and no thresholds."""
    released = create_result(embeddings)
    released = replace(released, extras={"histogram": released.extras["histogram"]})
    if format_version == 1:
        statistics = released.statistics[~released.statistics.metric.str.match("threshold|fnmr|fnir|fmr")]
        released = replace(released, statistics=statistics, extras={})
    comparison = run_comparison(released, create_result(shift_scores(embeddings, 1)))
    assert not comparison.gate.passed
    assert comparison.format_text().startswith("The gate fails.")
    assert run_comparison(released, create_result(shift_scores(embeddings, 0))).gate.passed


@pytest.mark.parametrize("format_version", ["1", "2", "3"])
def test_gate_opens_stored_results(format_version):
    shutil.copytree(FORMATS_DIRECTORY / format_version / "results", "copy")
    comparison = run_comparison(FORMATS_DIRECTORY / format_version / "results", "copy", margin=0)
    assert comparison.gate.passed
    assert comparison.tables


def test_gate_fails_drift_in_verification(create_result, embeddings):
    template = create_result(embeddings)
    rng = np.random.default_rng(0)
    pairs = pd.DataFrame({"same": np.arange(8000) % 2 == 0, "fold": np.arange(8000) // 800})
    pairs = pairs.assign(pitch=np.nan, yaw=np.nan, failure="", first="a", second="b", photo="", pixel_hash="")
    scores = rng.normal(0.5 * pairs.same, 0.1)
    method = {"recognizer": "mine", "scoring": "original"}

    def create_pair_result(offset):
        table = pairs.assign(score=scores + offset, hit=(scores > 0.25) == pairs.same)
        statistics, extras = compute_pair_statistics(table, table.index.to_series(), template.summary.settings)
        summary = template.summary.model_copy(update={"task": "verification"})
        return rename_rows(
            replace(template, summary=summary, probes=table, statistics=statistics, extras=extras), **method
        )

    released = create_pair_result(0)
    candidate = create_pair_result(0.1)
    comparison = run_comparison(released, candidate)
    expected = 100 * (scores[~pairs.same] + 0.1 > released.metric("threshold@far=0.01").value.item()).mean() - 1
    assert get_difference(comparison, "false_match@baseline_threshold") == pytest.approx(expected)
    assert not comparison.gate.passed
    assert run_comparison(released, candidate, margin=2, recalibrate=True).gate.passed


@pytest.fixture(scope="module")
def recognizers(create_result, embeddings):
    strengths = {"weak": 0.8, "strong": 0, "medium": 0.4, "strong_v2": 0.001}
    results = {
        name: create_result(add_noise(np.random.default_rng(1), embeddings, sigma), name)
        for name, sigma in strengths.items()
    }
    return results | {f"{name}_copy": rename_rows(results[name], recognizer=f"{name}_copy") for name in strengths}


@pytest.mark.parametrize(
    ("candidate_names", "expected_reason"),
    [
        (["weak"], "no counterpart of strong (original)"),
        (["strong"], "no counterpart of weak (original)"),
        (["medium"], "no counterpart of weak (original), strong (original)"),
        (["weak", "medium"], "medium, original is worse than strong, original"),
        (["weak", "strong_v2"], None),
        (["strong_copy", "weak_copy"], None),
    ],
)
def test_gate_needs_a_counterpart_of_each_recognizer(recognizers, candidate_names, expected_reason):
    released = merge_results(recognizers["weak"], recognizers["strong"])
    gate = run_comparison(released, merge_results(*(recognizers[name] for name in candidate_names))).gate
    assert gate.passed == (expected_reason is None)
    assert gate.passed or expected_reason in gate.format_text()


def test_gate_needs_a_counterpart_of_each_selected_scoring(create_result, embeddings):
    plain = create_result(embeddings)
    frontalized = merge_results(plain, rename_rows(plain, scoring="fused"))
    for scorings in ([], ["fused"]):
        gate = run_comparison(frontalized, plain, fail_if_worse=True, scorings=scorings).gate
        assert "no counterpart of mine (fused)" in gate.format_text()
        assert run_comparison(plain, frontalized, fail_if_worse=True, scorings=scorings).gate.passed
    assert run_comparison(frontalized, plain, fail_if_worse=True, scorings=["original"]).gate.passed


@pytest.fixture(scope="module")
def seeds(create_result, embeddings):
    return [create_result(add_noise(np.random.default_rng(seed), embeddings, 0.2)) for seed in range(5)]


@pytest.mark.parametrize("baseline_count", [1, 3])
@pytest.mark.parametrize("strengths", [(0.7, 1.4, 4), (0.2, 0.2, 4)])
def test_gate_fails_collapsed_seeds(create_result, embeddings, seeds, baseline_count, strengths):
    rng = np.random.default_rng(9)
    candidates = [create_result(add_noise(rng, embeddings, strength)) for strength in strengths]
    comparison = run_comparison(seeds[:baseline_count], candidates, fail_if_worse=True, recalibrate=True)
    assert comparison.verdicts[0].verdict == "worse"
    assert (
        f"in candidate 3, Rank-1 (%) is {candidates[2].metric('rank1').value.item():.1f}"
        in comparison.gate.format_text()
    )


@pytest.mark.parametrize(("threshold", "expected"), [(0.6, True), (0.99, False)])
def test_gate_checks_thresholds_when_one_seed_has_none(create_result, embeddings, threshold, expected):
    seed_embeddings = [add_noise(np.random.default_rng(seed), embeddings, 0.2) for seed in range(3)]
    released = [create_result(values, thresholds=[0.6]) for values in seed_embeddings]
    candidates = [
        create_result(seed_embeddings[0]),
        *(create_result(values, thresholds=[threshold]) for values in seed_embeddings[1:]),
    ]
    assert run_comparison(released, candidates, margin=4).gate.passed == expected


def test_gate_fails_drift_over_seeds(create_result, embeddings, seeds):
    candidates = [
        create_result(shift_scores(add_noise(np.random.default_rng(seed), embeddings, 0.2), 1)) for seed in range(3)
    ]
    assert not run_comparison(seeds[:3], candidates).gate.passed
    assert run_comparison(seeds[:3], candidates, fail_if_worse=True, recalibrate=True).gate.passed


@pytest.mark.parametrize(("indices", "expected"), [((0, 1, 2), True), ((2, 0, 1), True), ((0, 1, 3), False)])
def test_only_identical_seed_groups_pass_a_margin_of_zero(seeds, indices, expected):
    comparison = run_comparison(seeds[:3], [seeds[index] for index in indices], margin=0)
    assert comparison.gate.passed == expected
    assert ("identical" in comparison.verdicts[0].text) == expected


@pytest.mark.parametrize(
    ("metric", "baseline_means", "candidate_means", "expected_index"),
    [
        (RANK1, (99, 100, 100), (63, 20, 2), 2),
        (RANK1, (99, 99.2, 99.1), (99, 88, 99), 1),
        (RANK1, (99, 80, 60), (20, 50, 30), 0),
        (RANK1, (95, 90, 85), (92, 80, 88), None),
        (RANK1, (99, 99, 2), (2, 99, 99), None),
        (Metric("error", "Error", "degrees", False), (5,), (5, 40, 5), 1),
    ],
)
def test_find_collapsed_seed(metric, baseline_means, candidate_means, expected_index):
    rng = np.random.default_rng(0)
    candidate = np.array(candidate_means)[:, None] + rng.normal(size=(len(candidate_means), 100))
    baseline = np.array(baseline_means)[:, None] + rng.normal(size=(len(baseline_means), 100))
    seed = find_collapsed_seed(metric, candidate, baseline, np.ones(100), 0.02, is_headline=True)
    assert (seed and seed.index) == expected_index


@pytest.mark.parametrize("options", GATE_OPTIONS)
@pytest.mark.parametrize("seed_error", [30, np.nan])
def test_gate_fails_a_collapsed_head_pose_seed(create_result, embeddings, seed_error, options):
    template = create_result(embeddings)
    summary = template.summary.model_copy(update={"task": "head-pose"})
    rng = np.random.default_rng(0)

    def create_pose_result(mean_error):
        probes = template.probes[["recognizer", "scoring", "path", "subject", "pitch", "yaw"]]
        probes = probes.assign(error=rng.normal(mean_error, 1, len(probes)))
        probes = probes.assign(failure=np.where(probes.error.isna(), "no answer", ""))
        statistics = create_statistics_table(
            summarize_metrics(create_groupings(probes, probes.subject), [ANGLE_ERROR, FAILED], probes)
        )
        statistics = statistics.assign(recognizer="mine", scoring="original")
        return replace(template, summary=summary, probes=probes, statistics=statistics, extras={})

    released = [create_pose_result(5) for _ in range(3)]
    candidate = [create_pose_result(error) for error in (5, 5, seed_error)]
    comparison = run_comparison(released, candidate, **options)
    assert not comparison.gate.passed
    assert comparison.tables


@given(st.lists(st.lists(st.integers(0, 100), min_size=8, max_size=8), min_size=1, max_size=5))
def test_no_subset_of_the_baselines_seeds_is_collapsed(rows):
    sums = np.array(rows, float)
    assert find_collapsed_seed(RANK1, sums[-2:], sums, np.ones(8), 0.5, is_headline=True) is None


def test_unsupported_operating_points_do_not_decide(create_result, embeddings):
    """400 probes and 100 subjects allow 39 false matches at a FAR of 0.001, and 3 at 0.0001.

    The candidate confuses one pair of subjects, whose scores alone set its threshold at the lower FAR.
    """
    rng = np.random.default_rng(0)
    released = np.concatenate([embeddings[:-1], -embeddings[:1]])
    candidate = np.concatenate([embeddings[:-1], add_noise(rng, embeddings[:1], 0.3)])
    comparison = run_comparison(create_result(released), create_result(candidate, "other"), margin=8)
    tests = comparison.tests.query("pose == 'all'").set_index("metric")
    assert tests.index[~tests.is_supported].tolist() == ["fnmr@far=0.0001", "fnir@fpir=0.01"]
    assert tests.high["fnmr@far=0.0001"] > 8
    assert comparison.gate.passed
    assert "no gate: FNMR at FAR 0.0001, FNIR at FPIR 0.01." in collapse_whitespace(comparison.format_text())


def test_unsupported_operating_points_are_never_marked(create_result, embeddings):
    tests = run_comparison(
        create_result(embeddings), create_result(add_noise(np.random.default_rng(0), embeddings, 1.5))
    ).tests
    overall = tests.query("pose == 'all'").set_index("metric")
    assert overall.p["fnmr@far=0.0001"] < 0.001
    assert overall.differs["fnmr@far=0.001"]
    assert not tests.differs[~tests.is_supported].any()


@pytest.mark.parametrize(
    ("options", "exit_code", "expected_line"),
    [([], 3, "The gate fails."), (["--recalibrate"], 0, "The gate passes: nothing is worse beyond chance.")],
)
def test_verdict_is_the_first_and_the_last_line(stored_directory, options, exit_code, expected_line):
    arguments = [
        "compare",
        str(stored_directory / "model"),
        str(stored_directory / "drifted_strangers"),
        "--fail-if-worse",
        *options,
    ]
    process = CliRunner().invoke(main, arguments)
    lines = process.output.splitlines()
    assert (process.exit_code, lines[0], lines[-1]) == (exit_code, expected_line, expected_line)
    process = CliRunner().invoke(main, [*arguments, "--json"])
    assert (process.exit_code, json.loads(process.stdout)["gate"]["passed"]) == (exit_code, not exit_code)
