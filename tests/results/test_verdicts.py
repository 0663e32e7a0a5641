"""The verdicts, the margin and the grouping of seeds in `compare`, on simulated results."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from m2fpa_bench.cli import main
from m2fpa_bench.results.compare import compare
from m2fpa_bench.results.record import TrainingRecord
from m2fpa_bench.results.write import write_result
from m2fpa_bench.tasks.identification import Identification
from tests.results.simulated import add_noise, generate_embeddings, score_embeddings, update_settings, update_summary
from tests.support import collapse_whitespace, run_command, run_failing_command

SEEDS = range(3)


class IdentificationWithoutReport(Identification):
    """Writes a result with an empty report, which is much faster. `compare` reads only the record and the tables."""

    def sections(self, view):
        return []


def write_results(directory, results_by_name):
    for name, result in results_by_name.items():
        (directory / name).mkdir()
        write_result(result, IdentificationWithoutReport(), directory / name)
    return directory


@pytest.fixture(scope="module")
def variants(demo_result):
    """The results of a recognizer (`base`), of a `worse` one, and of the first in `half` precision."""
    rng = np.random.default_rng(0)
    embeddings = generate_embeddings(rng, 100)
    return {
        "base": score_embeddings(demo_result, embeddings),
        "worse": score_embeddings(demo_result, add_noise(rng, embeddings, 0.4)),
        "half": score_embeddings(demo_result, embeddings.astype(np.float16).astype(float)),
    }


@pytest.fixture(scope="module")
def variants_directory(variants, tmp_path_factory):
    return write_results(tmp_path_factory.mktemp("variants"), variants)


@pytest.fixture(scope="module")
def regression_process(variants_directory):
    paths = [str(variants_directory / name) for name in ("base", "worse")]
    return CliRunner().invoke(main, ["compare", *paths, "--fail-if-worse", "--recalibrate", "--json"])


def test_gate_fails_worse_result_with_exit_code_3(regression_process):
    output = json.loads(regression_process.stdout)
    assert regression_process.exit_code == 3
    assert output["gate"]["passed"] is False
    assert output["verdicts"][0]["verdict"] == "worse"


def test_json_tests_equal_differences_of_figures(regression_process):
    output = json.loads(regression_process.stdout)
    differences = {test["metric"]: test["value"] for test in output["tests"] if test["pose"] == "all"}
    figures = pd.DataFrame(output["figures"]).pivot(index="metric", columns="result", values="value")
    assert len(differences) == 6
    assert differences == pytest.approx((figures.worse - figures.base)[list(differences)].to_dict())


def test_gate_passes_better_result(variants_directory):
    text = run_command("compare", variants_directory / "worse", variants_directory / "base", "--fail-if-worse")
    assert "The gate passes" in text
    assert "is better than" in collapse_whitespace(text)[:150]
    # A tiny p-value is printed as an upper bound, not as zero.
    assert "0.0000" not in text


def test_gate_requires_two_results(variants_directory):
    assert "at least two" in run_failing_command("compare", variants_directory / "base", "--fail-if-worse")


@pytest.mark.parametrize(("candidate_name", "expected"), [("half", True), ("worse", False)])
def test_margin_passes_only_small_losses(variants, candidate_name, expected):
    assert compare({"a": variants["base"], "b": variants[candidate_name]}, margin=4).gate.passed == expected


def test_margin_fails_with_too_few_subjects(demo_result):
    embeddings = generate_embeddings(np.random.default_rng(0), 10)
    exact = score_embeddings(demo_result, embeddings)
    rounded = score_embeddings(demo_result, embeddings.round(3))
    assert "More people" in compare({"a": exact, "b": rounded}, margin=4).gate.format_text()


def test_margin_passes_identical_scores_of_few_subjects(demo_result):
    result = score_embeddings(demo_result, generate_embeddings(np.random.default_rng(0), 10))
    assert compare({"a": result, "b": result}, margin=0).gate.passed


def test_gate_fails_candidate_with_missing_metric(variants):
    candidate = update_settings(variants["half"], fars=[0.01])
    assert "has no FNMR at FAR 0.001" in compare({"a": variants["base"], "b": candidate}, margin=4).gate.format_text()


def test_margin_over_seeds_tests_more_than_headline_metric(demo_result):
    """Subjects in nearly identical pairs keep their Rank-1, and raise the false matches."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(60, 1, 32)).repeat(5, axis=1) / 32**0.5
    embeddings = add_noise(rng, centers, 0.1)
    lookalikes = add_noise(rng, embeddings[:30, :1], 0.14) + embeddings[30:] - embeddings[30:, :1]
    embeddings_by_method = {"a": embeddings, "b": np.concatenate([embeddings[:30], lookalikes])}
    methods = {
        name: [score_embeddings(demo_result, add_noise(rng, method_embeddings, 0.01)) for _ in SEEDS]
        for name, method_embeddings in embeddings_by_method.items()
    }
    comparison = compare(methods, margin=4)
    assert abs(comparison.differences.value.item()) < 2
    assert not comparison.gate.passed


@pytest.fixture(scope="module")
def threshold_comparisons(variants):
    """A comparison with a current result, and one with the same result without its impostor scores."""
    old_result = replace(variants["worse"], extras={})
    return [compare({"a": variants["base"], "b": candidate}) for candidate in (variants["worse"], old_result)]


def test_threshold_uncertainty_widens_confidence_interval(threshold_comparisons):
    query = "pose == 'all' and metric == 'fnmr@far=0.0001'"
    resampled, fixed = [comparison.tests.query(query).iloc[0] for comparison in threshold_comparisons]
    assert resampled.value == fixed.value
    assert resampled.high - resampled.low > 1.2 * (fixed.high - fixed.low)


def test_old_result_gets_note_on_fixed_thresholds(threshold_comparisons):
    assert [
        "hold them fixed" in collapse_whitespace(comparison.format_text()) for comparison in threshold_comparisons
    ] == [False, True]


@pytest.fixture(scope="module")
def seed_results(demo_result):
    """Three training seeds of the method `base` and three of the better method `mine`, named like `base-seed0`."""
    rng = np.random.default_rng(1)
    embeddings = generate_embeddings(rng, 40)
    results = {}
    for name, strength in (("base", 0.8), ("mine", 0.2)):
        for seed in SEEDS:
            result = score_embeddings(demo_result, add_noise(rng, embeddings, strength))
            training = TrainingRecord(method="recognizer", settings={"strength": strength}, seed=seed, step=9)
            record = result.summary.recognizers[0].model_copy(update={"training": training})
            results[f"{name}-seed{seed}"] = update_summary(result, recognizers=[record])
    return results


@pytest.fixture(scope="module")
def seed_directory(seed_results, tmp_path_factory):
    return write_results(tmp_path_factory.mktemp("seeds"), seed_results)


@pytest.fixture
def in_seed_directory(seed_directory, monkeypatch):
    monkeypatch.chdir(seed_directory)


@pytest.fixture(scope="module")
def seed_comparison(seed_results, seed_directory):
    return compare([seed_directory / name for name in seed_results])


def get_rank1_by_seed(seed_results, method_name):
    return [seed_results[f"{method_name}-seed{seed}"].metric("rank1").value.item() for seed in SEEDS]


def test_seeds_of_one_configuration_form_one_method(seed_comparison):
    (verdict,) = seed_comparison.verdicts
    assert (verdict.result, verdict.seeds, verdict.verdict) == ("mine", (3, 3), "better")


def test_seed_difference_equals_difference_of_means(seed_comparison, seed_results):
    expected = np.mean(get_rank1_by_seed(seed_results, "mine")) - np.mean(get_rank1_by_seed(seed_results, "base"))
    assert seed_comparison.differences.value.tolist() == pytest.approx([expected])


def test_seed_tables_show_mean_and_standard_deviation(seed_comparison, seed_results):
    rates = get_rank1_by_seed(seed_results, "mine")
    assert f"{np.mean(rates):.1f} ± {np.std(rates, ddof=1):.1f}" in seed_comparison.format_text()


@pytest.mark.usefixtures("in_seed_directory")
def test_seeds_of_sole_method_get_no_verdict():
    assert not compare(["base-seed0", "base-seed1"]).verdicts


@pytest.mark.usefixtures("in_seed_directory")
def test_verdict_on_single_seeds_has_caveat():
    assert "these two files, not their methods" in compare(["base-seed0", "mine-seed0"]).verdicts[0].text


@pytest.mark.usefixtures("in_seed_directory")
def test_verdict_on_two_seeds_is_undecided():
    (verdict,) = compare(["a=base-seed0,base-seed1", "b=mine-seed0,mine-seed1"]).verdicts
    assert (verdict.result, verdict.verdict) == ("b", "undecided")
    assert "needs 3" in verdict.text


@pytest.mark.usefixtures("in_seed_directory")
def test_gate_rejects_two_seeds():
    assert "needs 3" in run_failing_command("compare", "base-seed0", "mine-seed0", "mine-seed1", "--fail-if-worse")


@pytest.mark.usefixtures("in_seed_directory")
def test_compare_rejects_result_listed_twice():
    assert "twice" in run_failing_command("compare", "a=base-seed0,base-seed0")


def test_existing_directory_name_is_not_parsed_as_group(seed_directory):
    shutil.copytree(seed_directory / "mine-seed0", Path("x=1,2"))
    assert compare([seed_directory / "base-seed0", "x=1,2"]).verdicts[0].result == "x=1,2"
