"""Significance tests between two methods that were each trained with one or more random seeds.

Both methods are evaluated on the same subjects. A method's results are a (seeds, subjects) array that holds the sum of
a metric over each subject's probes (evaluated images), and `probe_counts` is (subjects,), the number of values in each
sum.

The baseline is the reference method, and the candidate is the one that is compared with it.
"""

import numpy as np
from scipy.special import stdtr

from m2fpa_bench.metrics.intervals import Estimate, compute_t_quantile


def _compute_variance_over_subjects(subject_means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the cluster-robust variance of the weighted mean along the last axis. `weights` add up to 1."""
    subject_count = len(weights)
    deviations = subject_means - (subject_means @ weights)[..., None]
    return ((weights * deviations) ** 2).sum(axis=-1) * subject_count / (subject_count - 1)


def _estimate_variance_components(
    candidate_means: np.ndarray, baseline_means: np.ndarray, weights: np.ndarray, borrows_seed_variance: bool
) -> list[tuple[float, int]]:
    """Return the terms of the variance of the difference in means, each with its degrees of freedom.

    There is one term for each method with several seeds, and one for the subjects. Both arrays of means are
    (seeds, subjects), and `weights` is each subject's fraction of the probes.
    """
    components = []
    interaction_variance = 0.0
    for means, other_means in ((candidate_means, baseline_means), (baseline_means, candidate_means)):
        seed_count = len(means)
        if seed_count <= 1:
            continue
        variance_factor = 1 / seed_count
        if borrows_seed_variance and len(other_means) == 1:
            variance_factor += 1  # This adds the variance of the other method's single seed.
        components.append(((means @ weights).var(ddof=1) * variance_factor, seed_count - 1))
        interactions = means - means.mean(axis=0)
        interaction_sum = _compute_variance_over_subjects(interactions, weights).sum()
        interaction_variance += interaction_sum / (seed_count - 1) / seed_count

    subject_differences = candidate_means.mean(axis=0) - baseline_means.mean(axis=0)
    # The seed-by-subject interaction is part of both variances, and must count only once.
    subject_variance = max(0, _compute_variance_over_subjects(subject_differences, weights) - interaction_variance)
    components.append((subject_variance, len(weights) - 1))
    return components


@np.errstate(invalid="ignore", divide="ignore")
def compare_means_over_seeds(
    candidate: np.ndarray, baseline: np.ndarray, probe_counts: np.ndarray, borrows_seed_variance: bool
) -> tuple[Estimate, float]:
    """Run a t test of the difference in means, with seeds and subjects as crossed random effects.

    The degrees of freedom come from the Welch-Satterthwaite equation: (Σ v)² / Σ (v² / df), over the variance terms v.

    Args:
        candidate: (seeds, subjects), each subject's summed values.
        baseline: (seeds, subjects), likewise. The number of seeds may differ.
        probe_counts: (subjects,), the number of values in each sum.
        borrows_seed_variance: If true, a method with one row is one random seed, and is assumed to vary as much as
            the other method's seeds do. If false, it is a fixed model.

    Returns:
        The mean of candidate minus baseline with its 95% confidence interval, and the two-sided p-value.
    """
    weights = probe_counts / probe_counts.sum()
    candidate_means = candidate / probe_counts
    baseline_means = baseline / probe_counts
    difference = (candidate_means.mean(axis=0) - baseline_means.mean(axis=0)) @ weights
    components = _estimate_variance_components(candidate_means, baseline_means, weights, borrows_seed_variance)
    variance = sum(term for term, _ in components)
    if variance:
        degrees_of_freedom = np.divide(variance**2, sum(np.divide(term**2, term_df) for term, term_df in components))
        margin = compute_t_quantile(degrees_of_freedom + 1) * np.sqrt(variance)
        p_value = 2 * stdtr(degrees_of_freedom, -abs(difference) / np.sqrt(variance))
    else:
        # Every subject has the same difference, so the two-sided sign test applies.
        margin = 0
        p_value = 2.0 ** (1 - len(probe_counts)) if difference else 1
    return Estimate(difference, difference - margin, difference + margin), float(np.nan_to_num(p_value, nan=1))


def _compute_outlier_p_value(value: float, sample: np.ndarray) -> float:
    """Return the one-sided p-value that `value` is above the normal population of `sample`, or 1 for one element.

    It is the t test of a prediction interval: t = (value - mean) / (standard deviation * sqrt(1 + 1 / n)).
    """
    sample_size = len(sample)
    if sample_size <= 1:
        return 1.0
    prediction_error = sample.std(ddof=1) * np.sqrt(1 + 1 / sample_size)
    if not prediction_error:
        return 0.0
    return float(stdtr(sample_size - 1, -(value - sample.mean()) / prediction_error))


def compute_worst_seed_p_values(
    candidate: np.ndarray, baseline: np.ndarray, probe_counts: np.ndarray
) -> tuple[float, float]:
    """Test whether the candidate's worst seed is worse than the seeds of the baseline.

    `compare_means_over_seeds` cannot show this, because one failed training run inflates the variance that the mean is
    tested against.

    Args:
        candidate: (seeds, subjects), each subject's summed values, signed so that higher is worse.
        baseline: (seeds, subjects), likewise.
        probe_counts: (subjects,), the number of values in each sum.

    Returns:
        Two one-sided p-values, Bonferroni-corrected for the candidate's seed count. The first is over subjects,
        against the baseline's worst seed. The second is over the baseline's seeds, and is 1 if it has only one.
    """
    candidate_means = candidate.sum(axis=1) / probe_counts.sum()
    baseline_means = baseline.sum(axis=1) / probe_counts.sum()
    if candidate_means.max() <= baseline_means.max():
        return 1.0, 1.0
    worst_candidate = candidate[[candidate_means.argmax()]]
    worst_baseline = baseline[[baseline_means.argmax()]]
    _, two_sided_p_value = compare_means_over_seeds(
        worst_candidate, worst_baseline, probe_counts, borrows_seed_variance=False
    )
    seed_p_value = _compute_outlier_p_value(candidate_means.max(), baseline_means)
    seed_count = len(candidate)
    return min(1.0, seed_count * two_sided_p_value / 2), min(1.0, seed_count * seed_p_value)
