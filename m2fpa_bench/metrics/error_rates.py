"""Biometric error rates and ROC curves, from genuine and impostor scores (see ISO/IEC 19795-1).

A genuine score compares two images of one subject, and an impostor score compares two subjects. A threshold accepts
only the scores strictly above it. A probe (an evaluated image) that could not be processed has the genuine score minus
infinity.

- FAR, or FMR: the false accept (false match) rate, the fraction of impostor scores that are accepted.
- FNMR: the false non-match rate, the fraction of genuine scores that are rejected.
- TAR: the true accept rate, 1 - FNMR.
- FPIR and FNIR: the false positive and false negative identification rates, the counterparts of FAR and FNMR for a
  search among all enrolled subjects.
- Operating point: a threshold that is either given, or set to reach a target FAR or FPIR.
- Safe threshold: a higher threshold whose error rate on new subjects is also at most the target, with 95% confidence.
  See `metrics.thresholds`.
"""

from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from typing import Self

import numpy as np

from m2fpa_bench.metrics.metric import Metric

EER = Metric("eer", "EER", "%", higher_is_better=False)
AUC = Metric("auc", "AUC", "%", digits=2)
# Appended to the name of a quantity that is measured at the safe threshold, as in `fnmr_safe`.
SAFE_SUFFIX = "_safe"
_TARGET_LABELS = {"far": "FAR", "fpir": "FPIR", "threshold": "threshold"}


def format_operating_point(target: str, value: float) -> str:
    """Return words such as "at FAR 0.001". `target` is `far`, `fpir` or `threshold`."""
    return f"at {_TARGET_LABELS[target]} {value:g}"


def create_operating_point_metric(name: str, target: str, value: float) -> Metric:
    """Create the metric of one quantity at one operating point, such as `tar@far=0.001`.

    Args:
        name: `tar`, `fnmr`, `fmr`, `fnir`, `fpir` or `threshold`, optionally followed by `SAFE_SUFFIX`.
        target: What defines the operating point: `far`, `fpir` or `threshold`.
        value: The target rate as a fraction, or the threshold.
    """
    key = f"{name}@{target}={value:g}"
    quantity = name.removesuffix(SAFE_SUFFIX)
    label_prefix = "safe " if name.endswith(SAFE_SUFFIX) else ""
    operating_point = format_operating_point(target, value)
    if quantity == "threshold":
        # A computed threshold equals an impostor score, so a copy that was rounded down would accept that impostor.
        label = f"{label_prefix}threshold {operating_point}"
        return Metric(key, label, higher_is_better=None, digits=4, rounds_up=target != "threshold")
    label = f"{label_prefix}{quantity.upper()} {operating_point}"
    return Metric(key, label, "%", higher_is_better=quantity == "tar", digits=3 if quantity == "fmr" else 1)


def count_allowed_errors(rate: float, count: int) -> int:
    """Return floor(`rate` * `count`): how many of `count` comparisons may be errors at this error rate.

    The rate is taken as its exact decimal value, because 0.29 * 100 is less than 29 in floating point.
    """
    return int(Fraction(str(rate)) * count)


def format_insufficient_data_note(rate: float, count: int, item_name: str) -> str:
    """Return why `count` comparisons are too few to measure `rate`, or an empty string if they allow one error.

    `item_name` is the plural noun for what is counted, such as "impostor pairs".
    """
    if count_allowed_errors(rate, count):
        return ""
    required_count = ceil(1 / Fraction(str(rate)))
    return f"needs {required_count:,} {item_name}; there are {count:,}"


def is_accepted(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return whether each score is strictly above `threshold`.

    Scores are float32, so the comparison is too. A threshold that was printed in full then gives the same decisions.
    """
    return scores.astype(np.float32) > np.float32(threshold)


def compute_rejections(genuine_scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return 100 for each rejected score and 0 for each accepted one, so that their mean is the FNMR in percent.

    NaN marks a row that is not a genuine comparison, and stays NaN.
    """
    return np.where(np.isnan(genuine_scores), np.nan, 100.0 * ~is_accepted(genuine_scores, threshold))


def count_scores_at_least(sorted_scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return, for each threshold, how many of the ascending `sorted_scores` are greater than or equal to it."""
    return len(sorted_scores) - np.searchsorted(sorted_scores, thresholds)


def find_corner_scores(genuine_scores: np.ndarray) -> np.ndarray:
    """Return the scores at which the ROC curve turns: the distinct genuine scores, ascending, without failed probes."""
    return np.unique(genuine_scores[genuine_scores > -np.inf])


@dataclass(frozen=True)
class RocCurve:
    """A receiver operating characteristic (ROC) curve, stored as the corners of its step function.

    Attributes:
        corner_scores: The distinct genuine scores, in ascending order.
        tar: For each corner, the fraction of genuine scores that are at least its score.
        false_accept_counts: For each corner, the number of impostor scores that are at least its score.
        impostor_count: The total number of impostor scores.
    """

    corner_scores: np.ndarray
    tar: np.ndarray
    false_accept_counts: np.ndarray
    impostor_count: int

    @classmethod
    def from_counts(cls, genuine_scores: np.ndarray, false_accept_counts: np.ndarray, impostor_count: int) -> Self:
        """Create the curve from impostor scores that were already counted at `find_corner_scores(genuine_scores)`."""
        corner_scores = find_corner_scores(genuine_scores)
        tar = count_scores_at_least(np.sort(genuine_scores), corner_scores) / max(1, len(genuine_scores))
        return cls(corner_scores, tar, false_accept_counts, impostor_count)

    @classmethod
    def from_scores(cls, genuine_scores: np.ndarray, impostor_scores: np.ndarray) -> Self:
        """Create the curve from two one-dimensional arrays of scores."""
        false_accept_counts = count_scores_at_least(np.sort(impostor_scores), find_corner_scores(genuine_scores))
        return cls.from_counts(genuine_scores, false_accept_counts, len(impostor_scores))

    @property
    def far(self) -> np.ndarray:
        """The FAR at each corner, as a fraction."""
        return self.false_accept_counts / max(1, self.impostor_count)

    def find_best_tar(self, max_false_accepts: float) -> tuple[float, float]:
        """Return the highest TAR with at most `max_false_accepts` false accepts, and the score of its corner.

        If every corner has more false accepts, the result is 0 and infinity.
        """
        eligible_indices = np.flatnonzero(self.false_accept_counts <= max_false_accepts)
        if not len(eligible_indices):
            return 0.0, np.inf
        best_index = eligible_indices[0]
        return float(self.tar[best_index]), float(self.corner_scores[best_index])

    def compute_eer(self, far_factor: float = 1, fnmr_shift: float = 0) -> tuple[float, float]:
        """Return the equal error rate (EER) as a fraction, and the score of its corner.

        The EER is the minimum over all thresholds of max(FAR, FNMR).

        Args:
            far_factor: Multiplies every FAR, to compute a confidence limit.
            fnmr_shift: Is added to every FNMR, for the same purpose.
        """
        larger_rates = np.maximum(self.far * far_factor, 1 - self.tar + fnmr_shift)
        # An infinite threshold rejects everything, at an FNMR of 1.
        larger_rates = np.append(larger_rates, 1)
        scores = np.append(self.corner_scores, np.inf)
        return float(np.clip(larger_rates.min(), 0, 1)), float(scores[larger_rates.argmin()])


def compute_auc(genuine_scores: np.ndarray, impostor_scores: np.ndarray) -> float:
    """Return the area under the ROC curve as a fraction, or NaN if either array is empty.

    It is the normalized Mann-Whitney U statistic: P(genuine > impostor) + P(genuine = impostor) / 2.
    """
    if not len(genuine_scores) or not len(impostor_scores):
        return np.nan
    sorted_impostor_scores = np.sort(impostor_scores)
    mean_count_below = np.searchsorted(sorted_impostor_scores, genuine_scores, "left").mean()
    mean_count_not_above = np.searchsorted(sorted_impostor_scores, genuine_scores, "right").mean()
    return float((mean_count_below + mean_count_not_above) / 2 / len(impostor_scores))
