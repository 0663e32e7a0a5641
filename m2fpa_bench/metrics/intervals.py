"""95% confidence intervals for clustered data.

The probes (evaluated images) of one subject are correlated, so each subject is a cluster, and only the clusters are
assumed to be independent. The design effect is the factor by which this inflates a variance, relative to independent
probes (Kish, 1965).

A hit is a probe for which the counted event occurred, and a miss is one for which it did not. A group is a subset of
the probes that gets an estimate of its own, such as those of one pose.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

# The probability outside each end of a two-sided 95% interval.
_TAIL_PROBABILITY = 0.025
# Shrinks the variance ratio of `estimate_rate` toward 1. It weighs as much as two subjects, one with only hits and one
# with only misses.
_PRIOR_SUM_OF_SQUARES = 0.5
# The gamma distribution needs a positive shape.
_MIN_POISSON_COUNT = 1e-3


class Estimate(NamedTuple):
    """Point estimates, `value`, with the `low` and `high` ends of their 95% confidence intervals.

    Each array has one element for each group, and all three have the same unit.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_t_quantile(sample_size: np.ndarray | int) -> np.ndarray:
    """Return the 97.5% quantile of Student's t distribution with `sample_size` - 1 degrees of freedom."""
    return stdtrit(sample_size - 1, 1 - _TAIL_PROBABILITY)


def compute_clopper_pearson_interval(rate: np.ndarray, trial_count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of the exact binomial interval (Clopper and Pearson, 1934), as fractions.

    For k hits in n trials, they are the 2.5% quantile of Beta(k, n - k + 1) and the 97.5% quantile of
    Beta(k + 1, n - k). `rate` is k / n, and `trial_count` need not be an integer.
    """
    hit_count = rate * trial_count
    miss_count = (1 - rate) * trial_count
    low = np.where(rate <= 0, 0, betaincinv(hit_count, miss_count + 1, _TAIL_PROBABILITY))
    high = np.where(rate >= 1, 1, betaincinv(hit_count + 1, miss_count, 1 - _TAIL_PROBABILITY))
    return low, high


def compute_poisson_interval_factors(event_count: Any) -> tuple[Any, Any]:
    """Return the ends of the exact Poisson interval (Garwood, 1936), divided by `event_count`.

    For k events, the ends are the 2.5% quantile of Gamma(k) and the 97.5% quantile of Gamma(k + 1). `event_count` is
    a number or an array, and need not be an integer.
    """
    event_count = np.maximum(event_count, _MIN_POISSON_COUNT)
    low_factor = gammaincinv(event_count, _TAIL_PROBABILITY) / event_count
    high_factor = gammaincinv(event_count + 1, 1 - _TAIL_PROBABILITY) / event_count
    return low_factor, high_factor


def find_most_significant_gap(rates: Estimate, significance_level: float) -> tuple[int, int] | None:
    """Find the two groups whose rates differ most significantly.

    Each difference gets Newcombe's (1998) square-and-add interval, whose lower margin is
    hypot(value[i] - low[i], high[j] - value[j]). A Bonferroni correction widens it, so that `significance_level`
    holds over all pairs of groups.

    Returns:
        The indices of the higher and of the lower group, or None if no difference is statistically significant.
    """
    group_count = len(rates.value)
    with np.errstate(invalid="ignore", divide="ignore"):
        differences = rates.value[:, None] - rates.value
        margins = np.hypot((rates.value - rates.low)[:, None], rates.high - rates.value)
        margin_ratios = np.nan_to_num(differences / margins, posinf=0)
    ordered_pair_count = max(2, group_count * (group_count - 1))
    critical_ratio = ndtri(1 - significance_level / ordered_pair_count) / ndtri(1 - _TAIL_PROBABILITY)
    higher_index, lower_index = np.unravel_index(margin_ratios.argmax(), margin_ratios.shape)
    if margin_ratios[higher_index, lower_index] > critical_ratio:
        return int(higher_index), int(lower_index)
    return None


class SubjectClusters:
    """Estimates with cluster-robust confidence intervals, for each group of probes.

    A cluster is the probes of one subject within one group. Every method takes arrays with one value for each probe,
    skips NaN, and returns one result for each group.

    Args:
        subjects: The subject of each probe.
        group_indices: The group of each probe, counted from 0. By default all probes are in one group.
    """

    def __init__(self, subjects: pd.Series | np.ndarray, group_indices: np.ndarray | None = None) -> None:
        subject_indices, _ = pd.factorize(subjects)
        if group_indices is None:
            group_indices = np.zeros(len(subject_indices), int)
        self._group_count = int(group_indices.max(initial=0)) + 1
        self._cluster_of_probe, cluster_keys = pd.factorize(subject_indices * self._group_count + group_indices)
        self._group_of_cluster = cluster_keys % self._group_count

    def _sum_by_cluster(self, probe_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._cluster_of_probe, np.where(np.isnan(probe_values), 0, probe_values))

    def _count_by_cluster(self, probe_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._cluster_of_probe, ~np.isnan(probe_values))

    def _sum_by_group(self, cluster_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._group_of_cluster, cluster_values, self._group_count)

    def _compute_mean_and_variance(
        self, cluster_sums: np.ndarray, cluster_sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's mean, and the cluster-robust (sandwich) variance of that mean.

        The variance is Σ (cluster sum - cluster size * mean)² / (probe count)², with no small-sample correction.
        """
        probe_counts = self._sum_by_group(cluster_sizes)
        mean = self._sum_by_group(cluster_sums) / probe_counts
        residuals = cluster_sums - cluster_sizes * mean[self._group_of_cluster]
        return mean, self._sum_by_group(residuals**2) / probe_counts**2

    @np.errstate(invalid="ignore", divide="ignore")
    def estimate_rate(self, percent_values: np.ndarray) -> Estimate:
        """Estimate a rate in percent, from values that are 100 for a hit and 0 for a miss.

        The interval is Clopper-Pearson's at an effective sample size (Korn and Graubard, 1998). That size starts at
        one for each subject, and grows as far as the data show that a subject's probes have different outcomes. The
        interval is therefore exact with one probe for each subject, and conservative at 0 and 100%, where the data
        show nothing about the correlation.
        """
        cluster_sums = self._sum_by_cluster(percent_values)
        cluster_sizes = self._count_by_cluster(percent_values)
        probe_counts = self._sum_by_group(cluster_sizes)
        rate, variance = self._compute_mean_and_variance(cluster_sums / 100, cluster_sizes)
        # Kish's formula, which discounts clusters of unequal size.
        effective_subject_counts = probe_counts**2 / self._sum_by_group(cluster_sizes**2)
        observed_sum_of_squares = effective_subject_counts**2 * variance
        # The sum of squares if all probes of each subject had the same outcome.
        max_sum_of_squares = effective_subject_counts * rate * (1 - rate)
        variance_ratio = (observed_sum_of_squares + _PRIOR_SUM_OF_SQUARES) / (
            max_sum_of_squares + _PRIOR_SUM_OF_SQUARES
        )
        effective_sample_sizes = np.minimum(effective_subject_counts / np.minimum(variance_ratio, 1), probe_counts)
        low, high = compute_clopper_pearson_interval(rate, effective_sample_sizes)
        return Estimate(self._sum_by_group(cluster_sums) / probe_counts, 100 * low, 100 * high)

    @np.errstate(invalid="ignore", divide="ignore")
    def estimate_mean(self, values: np.ndarray, step: float = 0) -> Estimate:
        """Estimate a mean, with Student's t interval over subjects. A group of one subject gets NaN for both ends.

        Args:
            values: (probes,), in any unit.
            step: The resolution of discrete values. The variance allows for one more probe that differs by this
                much, so that equal values do not give an interval of width 0.
        """
        cluster_sizes = self._count_by_cluster(values)
        mean, variance = self._compute_mean_and_variance(self._sum_by_cluster(values), cluster_sizes)
        variance = variance + (step / self._sum_by_group(cluster_sizes)) ** 2
        subject_counts = self._sum_by_group(cluster_sizes > 0)
        margin = compute_t_quantile(subject_counts) * np.sqrt(variance * subject_counts / (subject_counts - 1))
        return Estimate(mean, mean - margin, mean + margin)

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_design_effect(self, event_counts: np.ndarray, trial_counts: np.ndarray) -> np.ndarray:
        """Return the design effect of a count of rare events, which is at least 1.

        It is the count's variance over subjects, divided by its Poisson variance, which equals the count.

        Args:
            event_counts: (probes,), such as each probe's false matches.
            trial_counts: (probes,), such as each probe's impostor comparisons, those with other subjects.
        """
        cluster_events = self._sum_by_cluster(event_counts.astype(float))
        cluster_trials = self._sum_by_cluster(trial_counts.astype(float))
        group_events = self._sum_by_group(cluster_events)
        rate = group_events / self._sum_by_group(cluster_trials)
        subject_counts = self._sum_by_group(cluster_trials > 0)
        residuals = cluster_events - cluster_trials * rate[self._group_of_cluster]
        variance = self._sum_by_group(residuals**2) * subject_counts / (subject_counts - 1)
        return np.nan_to_num(variance / group_events, nan=1, posinf=1).clip(1)

    @np.errstate(invalid="ignore", divide="ignore")
    def estimate_rare_event_rate(
        self, event_counts: np.ndarray, trial_counts: np.ndarray, subjects_per_trial: int = 1
    ) -> Estimate:
        """Estimate the rate of a rare event in percent, with a Poisson interval that the design effect widens.

        A group without events gets the upper end for one event.

        Args:
            event_counts: (probes,), such as each probe's false matches.
            trial_counts: (probes,), such as each probe's impostor comparisons.
            subjects_per_trial: 2 if the group's subjects are on both sides of each comparison, which halves the
                effective number of events, and otherwise 1.
        """
        group_events = self._sum_by_group(self._sum_by_cluster(event_counts.astype(float)))
        group_trials = self._sum_by_group(self._sum_by_cluster(trial_counts.astype(float)))
        positive_events = np.maximum(group_events, 1)
        design_effect = subjects_per_trial * self.compute_design_effect(event_counts, trial_counts)
        low_factor, high_factor = compute_poisson_interval_factors(positive_events / design_effect)

        def to_percent(counts: np.ndarray) -> np.ndarray:
            return 100 * np.minimum(counts / group_trials, 1)

        return Estimate(
            to_percent(group_events), to_percent(group_events * low_factor), to_percent(positive_events * high_factor)
        )
