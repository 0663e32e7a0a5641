"""The coverage of confidence intervals, and the size and power of significance tests, by seeded simulation."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binomtest, ttest_1samp

from m2fpa_bench.metrics.intervals import SubjectClusters
from m2fpa_bench.metrics.paired import PairedPermutationTest, ProbeOutcomes, apply_westfall_young_correction
from m2fpa_bench.metrics.seed_comparison import compare_means_over_seeds

SIMULATION_COUNT = 1000
# The subject count and the probes per subject, for groups of 2 to 2,000 probes.
GROUP_SIZES = [(2, 1), (3, 2), (6, 1), (2, 20), (5, 4), (10, 2), (10, 200), (36, 4), (67, 28), (200, 10), (2000, 1)]


def create_clusters(subject_count, probes_per_subject) -> SubjectClusters:
    """Return clusters in which each simulation is one group."""
    subjects = np.tile(np.repeat(np.arange(subject_count), probes_per_subject), SIMULATION_COUNT)
    simulation_indices = np.repeat(np.arange(SIMULATION_COUNT), subject_count * probes_per_subject)
    return SubjectClusters(subjects, simulation_indices)


def simulate_hits(rng, subject_count, probes_per_subject, rate, correlation):
    """Draw 100 or 0 for each probe of all simulations, from a beta-binomial model with this intraclass correlation."""
    if probes_per_subject == 1:  # The subject's own rate integrates out, and drawing it is slow.
        subject_rates = rate
    else:
        concentration = 1 / max(correlation, 1e-6) - 1
        subject_rates = rng.beta(rate * concentration, (1 - rate) * concentration, (SIMULATION_COUNT, subject_count, 1))
    is_hit = rng.random((SIMULATION_COUNT, subject_count, probes_per_subject)) < subject_rates
    return 100.0 * is_hit.ravel()


def compute_coverage(estimate, true_percent):
    return ((estimate.low <= true_percent) & (true_percent <= estimate.high)).mean()


@pytest.mark.parametrize(("subject_count", "probes_per_subject"), GROUP_SIZES)
def test_rate_interval_covers_true_rate(subject_count, probes_per_subject):
    rng = np.random.default_rng(0)
    clusters = create_clusters(subject_count, probes_per_subject)
    # With one probe for each subject, every correlation gives the same distribution.
    correlations = (0, 0.2, 0.9) if probes_per_subject > 1 else (0,)
    for rate, correlation in product((0.02, 0.5, 0.9, 0.995), correlations):
        estimate = clusters.estimate_rate(simulate_hits(rng, subject_count, probes_per_subject, rate, correlation))
        assert compute_coverage(estimate, 100 * rate) >= 0.93, (rate, correlation)


def test_rate_interval_is_not_conservative_for_many_subjects():
    hits = simulate_hits(np.random.default_rng(0), 67, 40, rate=0.7, correlation=1 / 6)
    assert compute_coverage(create_clusters(67, 40).estimate_rate(hits), 70) <= 0.98


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_rate_interval_equals_clopper_pearson_for_one_probe_per_subject(hits):
    estimate = SubjectClusters(np.arange(len(hits))).estimate_rate(100.0 * np.array(hits))
    expected = binomtest(sum(hits), len(hits)).proportion_ci()
    assert [estimate.low[0] / 100, estimate.high[0] / 100] == pytest.approx(expected, abs=1e-7)


def test_mean_interval_equals_t_interval_over_subjects():
    values = np.random.default_rng(0).normal(size=(7, 5))
    estimate = SubjectClusters(np.repeat(np.arange(7), 5)).estimate_mean(values.ravel())
    expected = ttest_1samp(values.mean(axis=1), 0).confidence_interval()
    assert [estimate.low[0], estimate.high[0]] == pytest.approx(expected)


@given(st.lists(st.integers(-6, 6), min_size=1, max_size=9), st.sampled_from([100, 0]))
def test_paired_p_value_matches_enumeration_of_signs(differences, step):
    """For a rate, whose step is 100, the test is exact. For any other metric it uses random permutations."""
    permuted_totals = np.array(list(product((-1, 1), repeat=len(differences)))) @ differences
    expected = (abs(permuted_totals) >= abs(sum(differences))).mean()
    values = np.array(differences) * (step or 0.37)
    run_test = PairedPermutationTest(pd.Series(range(len(values))), [])
    (result,) = run_test(ProbeOutcomes(values), ProbeOutcomes(0 * values), [np.zeros(len(values), int)], step)
    assert result.p.item() == pytest.approx(expected, abs=1e-9 if step else 0.03)


@pytest.mark.parametrize(("subject_count", "probes_per_pose"), [(2, 1), (6, 1), (10, 2), (40, 1), (36, 4), (67, 28)])
def test_westfall_young_correction_controls_family_wise_error_rate(subject_count, probes_per_pose):
    pose_count = 6
    row_count = pose_count * subject_count
    rng = np.random.default_rng(0)
    run_test = PairedPermutationTest(pd.Series(np.tile(np.arange(subject_count), pose_count)), [])
    groupings = [np.zeros(row_count, int), np.arange(pose_count).repeat(subject_count)]
    false_positives = []
    for _ in range(200):
        candidate_hits, baseline_hits = rng.binomial(probes_per_pose, rng.beta(3, 1, row_count), (2, row_count))
        results = run_test(ProbeOutcomes(candidate_hits), ProbeOutcomes(baseline_hits), groupings, 0)
        false_positives.append(
            any(apply_westfall_young_correction(result.z, [result.null_max_z], 0.025).any() for result in results)
        )
    assert np.mean(false_positives) <= 0.05


@pytest.mark.parametrize("subject_count", [30, 100, 1000])
@pytest.mark.parametrize(("seed_std", "subject_std"), [(0, 0), (0.3, 0), (0.05, 0.2)])
def test_seed_comparison_has_nominal_size_and_sufficient_power(subject_count, seed_std, subject_std):
    """Each seed has a random effect, and so has each subject under each method. The power is at 3 standard deviations.

    docs/deciding.md quotes the printed rates.
    """
    probes_per_subject = 8
    rng = np.random.default_rng(0)
    probe_counts = np.full(subject_count, probes_per_subject)

    def simulate_method(subject_logits, seed_count):
        logits = subject_logits + rng.normal(0, subject_std, subject_count) + rng.normal(0, seed_std, (seed_count, 1))
        return rng.binomial(probes_per_subject, expit(logits)).astype(float)

    def is_significant(subject_logits, seed_count, true_difference=0):
        candidate = simulate_method(subject_logits, seed_count) + true_difference
        baseline = simulate_method(subject_logits, seed_count)
        _, p_value = compare_means_over_seeds(candidate, baseline, probe_counts, borrows_seed_variance=False)
        return p_value <= 0.05

    false_positives = {3: [], 5: []}
    true_positives = []
    for _ in range(400):
        subject_logits = rng.normal(0.5, 1, subject_count)
        for seed_count, outcomes in false_positives.items():
            outcomes.append(is_significant(subject_logits, seed_count))
        std_over_seeds = simulate_method(subject_logits, 30).mean(axis=1).std(ddof=1)
        true_positives.append(is_significant(subject_logits, 5, true_difference=3 * std_over_seeds))

    false_positive_rates = {seed_count: np.mean(outcomes) for seed_count, outcomes in false_positives.items()}
    power = np.mean(true_positives)
    print(subject_count, false_positive_rates, power)
    assert max(false_positive_rates.values()) <= 0.07
    assert power >= 0.8
