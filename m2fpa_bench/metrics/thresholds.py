"""The sampling uncertainty of a threshold that was set to reach a target false accept rate (FAR).

Such a threshold is an order statistic of the impostor scores, so it would differ on other subjects. Subjects differ in
how often they are falsely matched, and one false match involves two of them, so false matches are counted by subject.
The same holds for the false positive identification rate (FPIR) of a gallery search.

The safe threshold is an upper confidence limit: on new subjects from the same population, its error rate is at most the
target, with 95% confidence.

An impostor score compares two different subjects, and is a false match if it is strictly above the threshold. Every
`rate` is a fraction. A rank is a score's position among the impostor scores, where 1 is the highest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import ceil, sqrt
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import gdtrib

from m2fpa_bench.metrics.error_rates import count_allowed_errors, is_accepted

# The data supports a FAR or an FPIR that allows at least this many false matches.
MIN_FALSE_MATCH_COUNT = 30

# With no error in 3 / rate independent trials, the true error rate is at most `rate`, with 95% confidence.
_RULE_OF_THREE = 3
# The probability outside each end of a two-sided 95% interval.
_TAIL_PROBABILITY = 0.025
# The safe threshold's tail probability. It is far below the promised 5%, because a sample that lacks the subjects with
# the most false matches also underestimates how much subjects differ.
_SAFE_TAIL_PROBABILITY = 0.008

# The grid of `select_threshold_ranks` is dense within this factor of the target rank, and sparse from there to
# rank 1. The margin extends the dense part by this many ranks, which matters for a small target rank.
_DENSE_RANK_FACTOR = 4
_DENSE_RANK_MARGIN = 8
_DENSE_RANK_COUNT = 25
_SPARSE_RANK_COUNT = 6
# Avoids 0 / 0 between two thresholds with equal totals.
_EPSILON = 1e-9


def select_headline_far(fars: Sequence[float], impostor_count: int) -> float | None:
    """Select the FAR that a summary reports.

    Returns:
        The lowest of `fars` at which `impostor_count` pairs allow `MIN_FALSE_MATCH_COUNT` false matches, or else the
        highest at which they allow one, or else None.
    """
    measurable_fars = [far for far in fars if count_allowed_errors(far, impostor_count)]
    supported_fars = [
        far for far in measurable_fars if count_allowed_errors(far, impostor_count) >= MIN_FALSE_MATCH_COUNT
    ]
    return min(supported_fars, default=max(measurable_fars, default=None))


def select_threshold_ranks(rate: float, score_count: int) -> np.ndarray:
    """Select the impostor scores that serve as the candidate thresholds of `SubjectFalseMatches`.

    Returns:
        Ascending ranks among `score_count` scores, where 1 is the highest score. They are the rank of the threshold
        for `rate`, and a geometric grid on both sides of it.
    """
    target_rank = count_allowed_errors(rate, score_count) + 1
    first_dense_rank = max(1, target_rank / _DENSE_RANK_FACTOR)
    last_dense_rank = _DENSE_RANK_FACTOR * target_rank + _DENSE_RANK_MARGIN
    sparse_ranks = np.geomspace(1, first_dense_rank, _SPARSE_RANK_COUNT)
    dense_ranks = np.geomspace(first_dense_rank, last_dense_rank, _DENSE_RANK_COUNT)
    ranks = np.r_[target_rank, sparse_ranks, dense_ranks]
    return np.unique(ranks.round().astype(int).clip(max=score_count))


def compute_required_pair_count(rate: float) -> int:
    """Return how many independent impostor pairs a safe threshold for `rate` needs: 3 / `rate`, the rule of three."""
    return ceil(_RULE_OF_THREE / Fraction(str(rate)))


def compute_required_subject_count(rate: float) -> int:
    """Return how many subjects a safe threshold for `rate` needs.

    However many photographs two subjects have, they may amount to only one independent comparison. The result is
    therefore the smallest n for which n (n - 1) / 2 reaches the required number of pairs.
    """
    return ceil(0.5 + sqrt(0.25 + 2 * compute_required_pair_count(rate)))


@dataclass(frozen=True)
class SubjectFalseMatches:
    """Each subject's false matches at a grid of thresholds around the threshold for a target rate.

    Attributes:
        rate: The target FAR or FPIR, as a fraction.
        thresholds: (thresholds,), in descending order.
        subjects: (subjects,), their names.
        counts: (subjects, thresholds), the impostor scores above each threshold that involve each subject.
        comparison_counts: (subjects,), all impostor scores that involve each subject.
        subjects_per_comparison: 2 if each comparison is counted for both of its subjects, and otherwise 1.
    """

    rate: float
    thresholds: np.ndarray
    subjects: np.ndarray
    counts: np.ndarray
    comparison_counts: np.ndarray
    subjects_per_comparison: int = 1

    @classmethod
    def from_scores(cls, rate: float, scores: np.ndarray, subjects: pd.Series | np.ndarray) -> Self:
        """Count the false matches among impostor `scores`, each of which belongs to one subject in `subjects`."""
        subject_indices, subject_names = pd.factorize(subjects)
        ranks = select_threshold_ranks(rate, len(scores))
        thresholds = np.unique(np.sort(scores)[-ranks].astype(np.float32))[::-1]
        is_above_lowest = is_accepted(scores, thresholds[-1])
        high_scores = scores[is_above_lowest]
        high_score_subjects = subject_indices[is_above_lowest]
        count_columns = [
            np.bincount(high_score_subjects, is_accepted(high_scores, threshold), len(subject_names))
            for threshold in thresholds
        ]
        return cls(
            rate=rate,
            thresholds=thresholds,
            subjects=np.asarray(subject_names, str),
            counts=np.column_stack(count_columns),
            comparison_counts=np.bincount(subject_indices),
        )

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        """Read the rows that `to_table` wrote for one rate. Stored tables count each comparison for both subjects."""
        subject_count = table.subject.nunique()
        return cls(
            rate=table.far.iloc[0],
            thresholds=table.threshold.to_numpy()[::subject_count],
            subjects=table.subject.to_numpy()[:subject_count].astype(str),
            counts=table.false_matches.to_numpy().reshape(-1, subject_count).T,
            comparison_counts=table.pairs.to_numpy()[:subject_count],
            subjects_per_comparison=2,
        )

    def to_table(self) -> pd.DataFrame:
        """Return one row for each threshold and subject, ordered by threshold first.

        The column `far` is `rate`, `false_matches` is `counts`, and `pairs` is `comparison_counts`.
        """
        threshold_count = len(self.thresholds)
        return pd.DataFrame(
            {
                "far": self.rate,
                "threshold": self.thresholds.repeat(len(self.subjects)),
                "subject": np.tile(self.subjects, threshold_count),
                "false_matches": self.counts.T.ravel(),
                "pairs": np.tile(self.comparison_counts, threshold_count),
            }
        )

    @cached_property
    def totals(self) -> np.ndarray:
        """The number of false matches at each threshold. It ascends as the thresholds descend."""
        return self.counts.sum(axis=0) / self.subjects_per_comparison

    @cached_property
    def _allowed_false_match_count(self) -> int:
        return count_allowed_errors(self.rate, int(self.comparison_counts.sum()) // self.subjects_per_comparison)

    @cached_property
    def threshold_index(self) -> int:
        """The index of the lowest threshold that keeps the target rate."""
        return int(np.searchsorted(self.totals, self._allowed_false_match_count, "right")) - 1

    @property
    def threshold(self) -> float:
        """The lowest threshold that keeps the target rate on this sample."""
        return float(self.thresholds[self.threshold_index])

    @cached_property
    def residuals(self) -> np.ndarray:
        """Each subject's false matches minus those expected from its comparison count, as (subjects, thresholds).

        A row is how the totals would shift if that subject were counted once more.
        """
        comparison_fractions = self.comparison_counts / self.comparison_counts.sum()
        return self.counts - np.outer(comparison_fractions, self.counts.sum(axis=0))

    @cached_property
    def design_effect(self) -> float:
        """The variance of the false match count over subjects, divided by that for independent comparisons."""
        subject_count = max(2, len(self.subjects))
        variance = (self.residuals[:, self.threshold_index] ** 2).sum() * subject_count / (subject_count - 1)
        poisson_variance = max(1, self.totals[self.threshold_index])
        return max(self.subjects_per_comparison, float(variance / poisson_variance))

    def _compute_confidence_limit(self, exceedance_probability: float) -> float:
        """Return the threshold whose true error rate exceeds the target with `exceedance_probability`.

        In a sample of n independent scores, n times the true rate above the k-th highest score has a gamma distribution
        of shape k. This solves for k, with all counts divided by the design effect, and then interpolates the
        threshold linearly in log k.
        """
        effective_error_count = (self._allowed_false_match_count + 1) / self.design_effect
        # `gdtrib` inverts the gamma distribution's cumulative distribution function with respect to its shape.
        rank = self.design_effect * gdtrib(1, 1 - exceedance_probability, effective_error_count)
        log_rank = np.log(rank)
        grid_log_ranks = np.log(self.totals + 1)
        # Outside the grid, the threshold is extrapolated with the mean slope of the whole grid.
        mean_slope = (self.thresholds[-1] - self.thresholds[0]) / max(grid_log_ranks[-1], 1)
        distance_outside_grid = min(log_rank, 0) + max(log_rank - grid_log_ranks[-1], 0)
        limit = np.interp(log_rank, grid_log_ranks, self.thresholds) + mean_slope * distance_outside_grid
        return float(np.clip(limit, -1, 1))  # Scores are cosine similarities.

    def compute_threshold_interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval of the threshold. It always contains `threshold`."""
        low = min(self.threshold, self._compute_confidence_limit(1 - _TAIL_PROBABILITY))
        high = max(self.threshold, self._compute_confidence_limit(_TAIL_PROBABILITY))
        return low, high

    def compute_safe_threshold(self) -> float:
        """Return a threshold that keeps the target rate in the whole population, with 95% confidence."""
        return max(self.threshold, self._compute_confidence_limit(_SAFE_TAIL_PROBABILITY))

    def compute_threshold_shifts(self, total_shifts: np.ndarray) -> np.ndarray:
        """Compute how far the threshold moves along the grid when the subjects are resampled.

        Args:
            total_shifts: (resamples, thresholds), each resample's false match totals minus `totals`.

        Returns:
            (resamples, thresholds - 1), the fraction of each interval between adjacent thresholds that the resample's
            threshold crosses, starting from `threshold`. It is positive downward, and negative upward.
        """
        resampled_totals = np.maximum.accumulate(self.totals + total_shifts, axis=1)
        remaining_false_matches = self.totals[self.threshold_index] - resampled_totals[:, :-1]
        fractions_above_resampled = (remaining_false_matches + _EPSILON) / (np.diff(resampled_totals) + _EPSILON)
        is_above_observed = np.arange(len(self.totals) - 1) < self.threshold_index
        return fractions_above_resampled.clip(0, 1) - is_above_observed
