"""A paired permutation test of whether two methods differ on the same probes (evaluated images).

Under the null hypothesis the candidate and the baseline are exchangeable, so each subject's summed difference is as
likely to be negative as positive. The test therefore flips the sign of whole subjects at random, which preserves the
correlation among a subject's probes. Every test of the same subjects uses the same flips, so the Westfall-Young
correction can control the family-wise error rate over many metrics and groups.

The baseline is the reference method, and the candidate is the one that is compared with it. A genuine score compares a
probe with its own subject, and an impostor score with another. A false match is an impostor score above the threshold.
A grouping partitions the probes, as by pose, and each of its groups is tested separately.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln

from m2fpa_bench.metrics.intervals import Estimate, compute_t_quantile
from m2fpa_bench.metrics.thresholds import SubjectFalseMatches

PERMUTATION_COUNT = 4000
# Limits the memory of the (permutations, subjects) matrix of signs.
_SUBJECT_CHUNK_SIZE = 2048
# The exact test's cost grows with the sum of the absolute differences, so it is used only up to this sum.
_MAX_EXACT_TOTAL = 20_000
# The permuted sums are float32, and their rounding must not break a tie with the observed sum.
_RELATIVE_TIE_TOLERANCE = 1e-5
_MIN_STANDARD_DEVIATION = 1e-30


@dataclass(frozen=True)
class ProbeOutcomes:
    """One method's values of one metric.

    Attributes:
        values: (probes,), in the metric's unit. NaN is skipped.
        scores: (probes,), the genuine scores, if `values` are 100 where a threshold rejects them and otherwise 0.
        false_matches: Each subject's false matches at a descending grid of thresholds, from which that threshold was
            estimated, or None if it is a fixed number.
    """

    values: np.ndarray
    scores: np.ndarray | None = None
    false_matches: SubjectFalseMatches | None = None

    @property
    def has_fixed_threshold(self) -> bool:
        """Whether the values depend on a threshold whose sampling uncertainty the test cannot include."""
        return self.scores is not None and self.false_matches is None

    def count_scores_between_thresholds(self, group_indices: np.ndarray, group_count: int) -> np.ndarray:
        """Count the genuine scores between adjacent thresholds of `false_matches`, as (thresholds - 1, groups).

        Row i is how many fewer scores are rejected at threshold i + 1 than at the higher threshold i.
        """
        assert self.scores is not None and self.false_matches
        ascending_thresholds = self.false_matches.thresholds[::-1]
        threshold_count = len(ascending_thresholds)
        is_valid = ~np.isnan(self.values)
        valid_scores = self.scores[is_valid].astype(np.float32)
        rejecting_threshold_counts = threshold_count - np.searchsorted(ascending_thresholds, valid_scores)
        bin_indices = rejecting_threshold_counts * group_count + group_indices[is_valid]
        histogram = np.bincount(bin_indices, minlength=(threshold_count + 1) * group_count)
        # The first and the last row hold the scores above and below the whole grid.
        return histogram.reshape(-1, group_count)[1:-1]


class PairedTestResult(NamedTuple):
    """The result for one grouping of the probes. All but `null_max_z` have one element for each group.

    Attributes:
        estimate: The mean of candidate minus baseline, with its 95% confidence interval.
        p: The two-sided p-value, without a correction for multiple comparisons.
        z: The absolute summed difference, divided by its standard deviation under the null hypothesis.
        subject_counts: The number of subjects that have a value on both sides.
        null_max_z: (permutations,), the largest `z` of any group in each permutation.
    """

    estimate: Estimate
    p: np.ndarray
    z: np.ndarray
    subject_counts: np.ndarray
    null_max_z: np.ndarray


def _compute_fair_binomial_probabilities(trial_count: int) -> np.ndarray:
    """Return the probability mass function of Binomial(`trial_count`, 1/2)."""
    successes = np.arange(trial_count + 1)
    log_coefficients = gammaln(trial_count + 1) - gammaln(successes + 1) - gammaln(trial_count - successes + 1)
    return np.exp(log_coefficients - trial_count * np.log(2))


def compute_exact_sign_flip_p_value(differences: np.ndarray) -> float:
    """Return the exact two-sided p-value of the sign-flip (Fisher randomization) test, for integer `differences`.

    The null distribution of the sum of the positive differences is a convolution of one binomial distribution for
    each distinct magnitude.
    """
    magnitudes, multiplicities = np.unique(abs(differences[differences != 0]).astype(int), return_counts=True)
    sum_probabilities = np.ones(1)  # Element s is the probability that the positive differences add up to s.
    for magnitude, multiplicity in zip(magnitudes, multiplicities, strict=True):
        convolved = np.zeros(len(sum_probabilities) + magnitude * multiplicity)
        for positive_count, probability in enumerate(_compute_fair_binomial_probabilities(multiplicity)):
            offset = positive_count * magnitude
            convolved[offset : offset + len(sum_probabilities)] += probability * sum_probabilities
        sum_probabilities = convolved
    positive_sum = differences[differences > 0].sum()
    negative_sum = -differences[differences < 0].sum()
    smaller_sum = int(min(positive_sum, negative_sum))
    return min(1.0, 2 * float(sum_probabilities[: smaller_sum + 1].sum()))


def _sum_with_random_signs(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Sum each (subjects, n) array over its subjects with random signs, giving (permutations, n).

    The seed is fixed, so a subject gets the same signs in all arrays and in all calls.
    """
    rng = np.random.default_rng(0)
    columns = np.column_stack(arrays).astype(np.float32)
    sums = np.zeros((PERMUTATION_COUNT, columns.shape[1]), np.float32)
    for start in range(0, len(columns), _SUBJECT_CHUNK_SIZE):
        chunk = columns[start : start + _SUBJECT_CHUNK_SIZE]
        signs = 2 * rng.integers(2, size=(PERMUTATION_COUNT, len(chunk)), dtype=np.int8) - 1
        sums += signs @ chunk
    split_indices = np.cumsum([array.shape[1] for array in arrays])[:-1]
    return np.split(sums, split_indices, axis=1)


def _create_estimate(totals: np.ndarray, margins: np.ndarray, probe_counts: np.ndarray, step: float) -> Estimate:
    """Convert summed differences and their margins of error to means in the metric's unit."""

    def to_mean(sums: np.ndarray) -> np.ndarray:
        means = sums / probe_counts
        return step * means.clip(-1, 1) if step else means

    return Estimate(to_mean(totals), to_mean(totals - margins), to_mean(totals + margins))


def _test_subject_sums(
    subject_sums: np.ndarray, subject_sizes: np.ndarray, threshold_effects: np.ndarray | None, step: float
) -> PairedTestResult:
    """Run the test for each group.

    Args:
        subject_sums: (subjects, groups), the summed differences. For a rate, they count probes.
        subject_sizes: (subjects, groups), the number of probes in each sum.
        threshold_effects: (permutations, groups), how resampling the thresholds changes each group's total, or None if
            no threshold was estimated.
        step: 100 if the metric is a rate whose values are 100 (a hit) or 0 (a miss), and otherwise 0.
    """
    totals = subject_sums.sum(axis=0)
    probe_counts = subject_sizes.sum(axis=0)
    subject_counts = np.count_nonzero(subject_sizes, axis=0)
    residuals = np.nan_to_num(subject_sums - subject_sizes * totals / probe_counts)
    permuted_totals, permuted_residuals = _sum_with_random_signs([subject_sums, residuals])

    # For a rate, the variance allows for one more differing probe, so that equal outcomes give a width above 0.
    extra_sum_of_squares = 1 if step else 0
    variance = ((residuals**2).sum(axis=0) + extra_sum_of_squares) * subject_counts / (subject_counts - 1)
    if threshold_effects is not None:
        variance_with_thresholds = ((permuted_residuals + threshold_effects) ** 2).mean(axis=0)
        variance_without_thresholds = (permuted_residuals**2).mean(axis=0)
        variance += (variance_with_thresholds - variance_without_thresholds).clip(0)
        permuted_totals = permuted_totals + threshold_effects
    margins = compute_t_quantile(subject_counts) * np.sqrt(variance)

    null_statistics = abs(permuted_totals)
    observed_statistics = abs(totals) * (1 - _RELATIVE_TIE_TOLERANCE)
    p_values = (1 + (null_statistics >= observed_statistics).sum(axis=0)) / (1 + PERMUTATION_COUNT)
    if step and threshold_effects is None:
        for group_index in np.flatnonzero(abs(subject_sums).sum(axis=0) <= _MAX_EXACT_TOTAL):
            p_values[group_index] = compute_exact_sign_flip_p_value(subject_sums[:, group_index])

    null_variance = np.maximum((subject_sums**2).sum(axis=0), (null_statistics**2).mean(axis=0))
    null_deviation = np.sqrt(null_variance).clip(_MIN_STANDARD_DEVIATION)
    return PairedTestResult(
        _create_estimate(totals, margins, probe_counts, step),
        p_values,
        observed_statistics / null_deviation,
        subject_counts,
        (null_statistics / null_deviation).max(axis=1),
    )


class PairedPermutationTest:
    """The sign-flip test for one set of probes. Call it once for each metric.

    If the thresholds were estimated from impostor scores, each flip also removes its subject from the impostors or
    counts it twice. That moves both methods' thresholds, so the p-value and the confidence interval include their
    uncertainty.

    Args:
        subjects: The subject of each probe.
        outcomes: All outcomes that will be tested. Their false matches may name subjects that have no probe.
    """

    def __init__(self, subjects: pd.Series, outcomes: Sequence[ProbeOutcomes]) -> None:
        subject_codes, distinct_subjects = pd.factorize(subjects)
        probe_subjects = np.asarray(distinct_subjects, str)
        impostor_subjects = [outcome.false_matches.subjects for outcome in outcomes if outcome.false_matches]
        self._all_subjects = pd.Index(np.unique(np.concatenate([probe_subjects, *impostor_subjects])))
        self._subject_of_probe = self._all_subjects.get_indexer(probe_subjects)[subject_codes]

    @np.errstate(invalid="ignore", divide="ignore")
    def __call__(
        self, candidate: ProbeOutcomes, baseline: ProbeOutcomes, groupings: Sequence[np.ndarray], step: float
    ) -> list[PairedTestResult]:
        """Test one metric, and return one result for each grouping.

        Args:
            candidate: The outcomes of one method.
            baseline: The outcomes of the other method, for the same probes.
            groupings: Partitions of the probes. Each is a (probes,) array of group indices, counted from 0.
            step: The value of one hit if the metric is a rate of hits and misses (100 in percent), and otherwise 0.
        """
        differences = (candidate.values - baseline.values) / (step or 1)
        is_valid = ~np.isnan(differences)
        differences = np.nan_to_num(differences)
        threshold_shifts = self._resample_thresholds(candidate, baseline)
        results = []
        for group_indices in groupings:
            group_count = int(group_indices.max(initial=0)) + 1
            threshold_effects = None
            if threshold_shifts is not None:
                candidate_shifts, baseline_shifts = threshold_shifts
                candidate_counts = candidate.count_scores_between_thresholds(group_indices, group_count)
                baseline_counts = baseline.count_scores_between_thresholds(group_indices, group_count)
                # A shift times a count is the number of rejections that a lower threshold avoids.
                threshold_effects = baseline_shifts @ baseline_counts - candidate_shifts @ candidate_counts
            subject_sums = self._sum_by_subject(differences, group_indices, group_count)
            subject_sizes = self._sum_by_subject(is_valid, group_indices, group_count)
            results.append(_test_subject_sums(subject_sums, subject_sizes, threshold_effects, step))
        return results

    def _sum_by_subject(self, probe_values: np.ndarray, group_indices: np.ndarray, group_count: int) -> np.ndarray:
        """Return the sums as (subjects, groups)."""
        bin_indices = self._subject_of_probe * group_count + group_indices
        sums = np.bincount(bin_indices, probe_values, len(self._all_subjects) * group_count)
        return sums.reshape(-1, group_count)

    def _align_residuals(self, false_matches: SubjectFalseMatches) -> np.ndarray:
        """Return `false_matches.residuals` in this test's subject order, with zeros for the subjects that it lacks.

        A residual is a subject's false matches minus those expected from its number of comparisons.
        """
        residuals = np.zeros((len(self._all_subjects), len(false_matches.thresholds)))
        residuals[self._all_subjects.get_indexer(false_matches.subjects)] = false_matches.residuals
        return residuals

    def _resample_thresholds(
        self, candidate: ProbeOutcomes, baseline: ProbeOutcomes
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return both sides' threshold shifts in each permutation, or None unless both thresholds were estimated.

        Each is (permutations, thresholds - 1): the fraction of each interval of the grid that the threshold crosses,
        positive downward. The candidate's comes first.
        """
        if not (candidate.false_matches and baseline.false_matches):
            return None
        candidate_total_shifts, baseline_total_shifts = _sum_with_random_signs(
            [self._align_residuals(candidate.false_matches), self._align_residuals(baseline.false_matches)]
        )
        return (
            candidate.false_matches.compute_threshold_shifts(candidate_total_shifts),
            baseline.false_matches.compute_threshold_shifts(baseline_total_shifts),
        )


def apply_westfall_young_correction(
    z: np.ndarray, null_distributions: Sequence[np.ndarray], significance_level: float
) -> np.ndarray:
    """Return which tests of a family are significant, by the single-step max-T method (Westfall and Young, 1993).

    Args:
        z: The statistics to decide on, from `PairedTestResult.z`.
        null_distributions: `PairedTestResult.null_max_z` of every test in the family.
        significance_level: The family-wise error rate: the probability of any significant result if the methods are
            equally good.
    """
    sorted_null_maxima = np.sort(np.max(null_distributions, axis=0))
    adjusted_p_values = (1 + PERMUTATION_COUNT - np.searchsorted(sorted_null_maxima, z)) / (1 + PERMUTATION_COUNT)
    return adjusted_p_values <= significance_level
