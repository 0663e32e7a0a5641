"""Thresholds and their error rates, as rows of `statistics.parquet`.

A genuine score compares two images of one person, and an impostor score images of two people. A score above the
threshold is accepted. FMR is the proportion of impostor scores that are accepted, and FAR is a target for it. FNMR is
the proportion of genuine scores that are rejected, TAR its complement, and EER the rate at which FMR and FNMR are
equal. FPIR is the proportion of searches for a person who is not enrolled that return a match.

In `genuine_scores`, a failed probe has minus infinity, and a row that is no genuine comparison has NaN. A design effect
says how many times more a count of false matches varies than it would if all comparisons were independent.

A grouping is one partition of the probes, such as by yaw; `all` has a single group. Target rates are fractions, and the
rates in the rows are in percent. A row's note says why it has no value.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import (
    EER,
    SAFE_SUFFIX,
    RocCurve,
    compute_rejections,
    count_allowed_errors,
    create_operating_point_metric,
    format_insufficient_data_note,
)
from m2fpa_bench.metrics.intervals import Estimate, compute_poisson_interval_factors
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.thresholds import SubjectFalseMatches
from m2fpa_bench.tasks.common.statistics import Grouping, StatisticRows

IMPOSTOR_PAIRS_NOUN = "impostor pairs"
DET_TABLE = "det"
HISTOGRAM_TABLE = "histogram"
HISTOGRAM_EDGES = np.linspace(-1, 1, 101).astype(np.float32)
# The names of the two quantities at a FAR's safe threshold. See `create_far_rows`.
SAFE_THRESHOLD = f"threshold{SAFE_SUFFIX}"
SAFE_FNMR = f"fnmr{SAFE_SUFFIX}"
_MAX_DET_POINT_COUNT = 150
_NO_IMPOSTORS_NOTE = f"needs {IMPOSTOR_PAIRS_NOUN}; there are none"


class OperatingPoint(NamedTuple):
    """How a threshold is chosen.

    Attributes:
        target: `far` or `fpir` for the threshold that gives that rate, or `threshold` for one that the user gave.
        value: The rate from 0 to 1, or the user's threshold.
    """

    target: str
    value: float

    @property
    def is_user_threshold(self) -> bool:
        """Whether `value` is a threshold, and not a rate."""
        return self.target == "threshold"

    def create_metric(self, quantity: str) -> Metric:
        """Return the metric of `quantity`, such as `fnmr` or `threshold`, at this point."""
        return create_operating_point_metric(quantity, self.target, self.value)


def create_points(target: str, values: Sequence[float]) -> list[OperatingPoint]:
    """Return an operating point of `target` for each of `values`."""
    return [OperatingPoint(target, value) for value in values]


def create_tar_rows(
    grouping: Grouping, genuine_scores: np.ndarray, rocs: Sequence[RocCurve], far: float, design_effect: float
) -> StatisticRows:
    """Return each group's TAR at `far`, from that group's ROC curve in `rocs`.

    The confidence interval adds two uncertainties in quadrature: that of the sample of subjects, and that of the
    threshold which gives `far`.
    """
    allowed_counts = [count_allowed_errors(far, roc.impostor_count) for roc in rocs]
    tars, thresholds = np.array([roc.find_best_tar(count) for roc, count in zip(rocs, allowed_counts, strict=True)]).T
    # The TARs at the two ends of the confidence interval of the number of false matches.
    tar_bounds = [
        [roc.find_best_tar(count * factor)[0] for factor in compute_poisson_interval_factors(count / design_effect)]
        for roc, count in zip(rocs, allowed_counts, strict=True)
    ]
    strict_tars, lenient_tars = np.array(tar_bounds).T
    sampled = _estimate_tar_at_thresholds(grouping, genuine_scores, thresholds)
    low = tars - np.hypot(tars - sampled.low, tars - strict_tars)
    high = tars + np.hypot(sampled.high - tars, lenient_tars - tars)
    notes = [format_insufficient_data_note(far, roc.impostor_count, IMPOSTOR_PAIRS_NOUN) for roc in rocs]
    estimate = Estimate(100 * tars, 100 * low.clip(0), 100 * high.clip(max=1))
    return grouping.create_rows(create_operating_point_metric("tar", "far", far), estimate, notes)


def create_eer_rows(
    grouping: Grouping, genuine_scores: np.ndarray, rocs: Sequence[RocCurve], design_effect: float
) -> StatisticRows:
    """Return each group's EER, from that group's ROC curve in `rocs`.

    Each bound of the confidence interval adds two changes of the EER in quadrature: that from moving the FMR curve to
    the same bound of its own interval, and that from moving the FNMR curve.
    """
    eers, thresholds = np.array([roc.compute_eer() for roc in rocs]).T
    sampled = _estimate_tar_at_thresholds(grouping, genuine_scores, thresholds)
    # The FNMR is 1 minus the TAR, so the upper bound of the TAR gives the lower bound of the FNMR.
    low_shifts = sampled.value - sampled.high
    high_shifts = sampled.value - sampled.low
    bounds = []
    for roc, eer, low_shift, high_shift in zip(rocs, eers, low_shifts, high_shifts, strict=True):
        low_factor, high_factor = compute_poisson_interval_factors(max(1, eer * roc.impostor_count) / design_effect)
        low_margin = _compute_eer_margin(roc, eer, low_factor, low_shift)
        high_margin = _compute_eer_margin(roc, eer, high_factor, high_shift)
        bounds.append((eer - low_margin, eer + high_margin))
    low, high = np.clip(bounds, 0, 1).T
    notes = ["" if roc.impostor_count else _NO_IMPOSTORS_NOTE for roc in rocs]
    return grouping.create_rows(EER, Estimate(100 * eers, 100 * low, 100 * high), notes)


def summarize_rejections(
    probe_groupings: Sequence[Grouping], metric: Metric, scores: np.ndarray, threshold: float, note: str = ""
) -> list[StatisticRows]:
    """Return, as `metric`, the percentage of `scores` that `threshold` rejects in each group of each grouping."""
    rejected_percent = compute_rejections(scores, threshold)
    return [grouping.summarize_values(metric, rejected_percent, note) for grouping in probe_groupings]


def create_user_threshold_rows(
    probe_groupings: Sequence[Grouping], genuine_scores: np.ndarray, threshold: float
) -> list[StatisticRows]:
    """Return the row of the user's `threshold`, and every group's FNMR at it. The first grouping must be `all`."""
    point = OperatingPoint("threshold", threshold)
    return [
        probe_groupings[0].create_scalar_row(point.create_metric("threshold"), threshold),
        *summarize_rejections(probe_groupings, point.create_metric("fnmr"), genuine_scores, threshold),
    ]


def create_threshold_row(
    overall_grouping: Grouping, point: OperatingPoint, false_matches: SubjectFalseMatches | None, note: str
) -> StatisticRows:
    """Return the row of the threshold for `point`, with its interval. Without `false_matches`, it has only `note`."""
    metric = point.create_metric("threshold")
    if not false_matches:
        return overall_grouping.create_scalar_row(metric, 0, note)
    return overall_grouping.create_scalar_row(
        metric, false_matches.threshold, interval=false_matches.compute_threshold_interval()
    )


def create_far_rows(
    probe_groupings: Sequence[Grouping],
    genuine_scores: np.ndarray,
    far: float,
    false_matches: SubjectFalseMatches | None,
    no_threshold_note: str,
    no_safe_threshold_note: str,
) -> list[StatisticRows]:
    """Return the rows of the threshold for `far` and of its safe threshold, and every group's FNMR at both.

    At the safe threshold, the FMR on subjects outside this sample is at most `far` with 95% confidence.

    Args:
        probe_groupings: The groupings, with `all` first.
        genuine_scores: One score for each probe.
        far: The target rate, from 0 to 1.
        false_matches: The counts around the threshold, or None if there are too few impostor pairs.
        no_threshold_note: Why there is no threshold, or an empty string.
        no_safe_threshold_note: Why there is no safe threshold, or an empty string.
    """
    point = OperatingPoint("far", far)
    threshold = false_matches.threshold if false_matches else np.nan
    safe_threshold = false_matches.compute_safe_threshold() if false_matches else np.nan
    safe_note = no_safe_threshold_note or no_threshold_note
    fnmr_metric = point.create_metric("fnmr")
    safe_fnmr_metric = point.create_metric(SAFE_FNMR)
    return [
        create_threshold_row(probe_groupings[0], point, false_matches, no_threshold_note),
        *summarize_rejections(probe_groupings, fnmr_metric, genuine_scores, threshold, no_threshold_note),
        probe_groupings[0].create_scalar_row(point.create_metric(SAFE_THRESHOLD), safe_threshold, safe_note),
        *summarize_rejections(probe_groupings, safe_fnmr_metric, genuine_scores, safe_threshold, safe_note),
    ]


def create_fmr_rows(grouping: Grouping, point: OperatingPoint, fmr: Estimate) -> StatisticRows:
    """Return the rows of each group's `fmr` at `point`, with a note for a group that has no impostor pairs."""
    notes = np.where(np.isnan(fmr.value), _NO_IMPOSTORS_NOTE, "").tolist()
    return grouping.create_rows(point.create_metric("fmr"), fmr, notes)


def create_curve_tables(
    roc: RocCurve, genuine_scores: np.ndarray, impostor_counts_from_edges: np.ndarray
) -> dict[str, pd.DataFrame]:
    """Return the tables of the detection error trade-off (DET) curve and of the score histogram, by name.

    Args:
        roc: The ROC curve of all probes.
        genuine_scores: The genuine scores.
        impostor_counts_from_edges: For each of `HISTOGRAM_EDGES`, the number of impostor scores at or above it.
    """
    return {
        DET_TABLE: _create_det_table(roc),
        HISTOGRAM_TABLE: _create_histogram_table(genuine_scores, roc.impostor_count, impostor_counts_from_edges),
    }


def count_impostor_pairs(histogram: pd.DataFrame) -> int:
    """Return the number of impostor scores in a table of the score histogram."""
    return int(histogram.impostor.sum())


def _estimate_tar_at_thresholds(
    grouping: Grouping, genuine_scores: np.ndarray, thresholds: Sequence[float]
) -> Estimate:
    """Return each group's proportion, from 0 to 1, of genuine scores at or above that group's threshold."""
    reaches_threshold = genuine_scores >= np.array(thresholds)[grouping.group_indices]
    percent = grouping.clusters.estimate_rate(np.where(np.isnan(genuine_scores), np.nan, 100.0 * reaches_threshold))
    return Estimate(percent.value / 100, percent.low / 100, percent.high / 100)


def _compute_eer_margin(roc: RocCurve, eer: float, fmr_factor: float, fnmr_shift: float) -> float:
    """Combine the changes of `eer` from scaling the FMR curve and from shifting the FNMR curve."""
    change_from_fmr = roc.compute_eer(fmr_factor, 0)[0] - eer
    change_from_fnmr = roc.compute_eer(1, np.nan_to_num(fnmr_shift))[0] - eer
    return np.hypot(change_from_fmr, change_from_fnmr)


def _create_det_table(roc: RocCurve) -> pd.DataFrame:
    """Subsample the curve geometrically from both ends, so that its points are even on logarithmic axes."""
    point_count = len(roc.corner_scores)
    offsets = np.geomspace(1, max(1, point_count), _MAX_DET_POINT_COUNT // 2).astype(int) - 1
    indices = np.unique(np.concatenate([offsets, point_count - 1 - offsets])) if point_count else np.arange(0)
    return pd.DataFrame(
        {"threshold": roc.corner_scores[indices], "fmr": 100 * roc.far[indices], "fnmr": 100 * (1 - roc.tar[indices])}
    )


def _create_histogram_table(
    genuine_scores: np.ndarray, impostor_count: int, impostor_counts_from_edges: np.ndarray
) -> pd.DataFrame:
    """Count both kinds of score in each bin. The first and the last bin are unbounded."""
    inner_edges = HISTOGRAM_EDGES[1:-1]
    bin_indices = np.searchsorted(inner_edges, genuine_scores[np.isfinite(genuine_scores)], "right")
    return pd.DataFrame(
        {
            "score": (HISTOGRAM_EDGES[1:] + HISTOGRAM_EDGES[:-1]) / 2,
            "genuine": np.bincount(bin_indices, minlength=len(inner_edges) + 1),
            "impostor": -np.diff([impostor_count, *impostor_counts_from_edges[1:-1], 0]),
        }
    )
