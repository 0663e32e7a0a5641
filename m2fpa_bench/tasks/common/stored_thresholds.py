"""Look-ups of the thresholds in stored results, for the report and for `compare`.

An entry is one recognizer and scoring of a result, and a view is the entries that one report shows. An operating point
is a target rate of false matches (FAR or FPIR), or a threshold that the user gave. The headline FAR is the one that a
report summarizes: the lowest that allows 30 false matches, or else the highest that allows one. FAR (false accept rate)
and FPIR (false positive identification rate) are fractions. FNMR is the false non-match rate, and an impostor pair
shows two different subjects.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from m2fpa_bench.metrics.error_rates import compute_rejections, count_allowed_errors, create_operating_point_metric
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.metrics.thresholds import select_headline_far
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.tasks.common.operating_points import HISTOGRAM_TABLE, OperatingPoint, count_impostor_pairs

_FNMR_AT_USER_THRESHOLD = Metric("fnmr@threshold", "FNMR at your threshold", "%", False)
_FALSE_MATCHES_AT_USER_THRESHOLD = Metric("false_match@threshold", "False matches at your threshold", "%", False)


def get_thresholds(entry: ReportEntry, target: str, rates: Sequence[float]) -> dict[float, float]:
    """Return the threshold of each of `rates` for which `entry` has one. `target` is `far` or `fpir`."""
    thresholds = {
        rate: entry.get_overall_value(create_operating_point_metric("threshold", target, rate)) for rate in rates
    }
    return {rate: threshold for rate, threshold in thresholds.items() if not np.isnan(threshold)}


def count_false_matches(entry: ReportEntry, far: float) -> int | None:
    """Return the number of false matches that `far` allows, or None for a result of format 1, which lacks it."""
    histogram = entry.get_extra_table(HISTOGRAM_TABLE)
    return None if histogram is None else count_allowed_errors(far, count_impostor_pairs(histogram))


def get_headline_far(view: ReportView) -> float | None:
    """Return the headline FAR of the first entry, or None if it has too few impostor pairs for any."""
    entry = view.entries[0]
    fars = list(get_thresholds(entry, "far", entry.settings.fars))
    histogram = entry.get_extra_table(HISTOGRAM_TABLE)
    if histogram is None:
        # A result of format 1 stores no count of impostor pairs.
        return max(fars, default=None)
    return select_headline_far(fars, count_impostor_pairs(histogram))


def group_by_primary_point(view: ReportView) -> dict[OperatingPoint, ReportView]:
    """Group the entries by their primary operating point: the user's first threshold, or else the headline FAR.

    An entry that has neither is excluded.
    """
    far = get_headline_far(view)
    entries_by_point: dict[OperatingPoint, list[ReportEntry]] = {}
    for entry in view.entries:
        user_thresholds = entry.settings.thresholds
        if user_thresholds:
            entries_by_point.setdefault(OperatingPoint("threshold", user_thresholds[0]), []).append(entry)
        elif far and get_thresholds(entry, "far", [far]):
            entries_by_point.setdefault(OperatingPoint("far", far), []).append(entry)
    return {point: replace(view, entries=entries) for point, entries in entries_by_point.items()}


def compute_user_threshold_outcomes(
    entry: ReportEntry, genuine_scores: np.ndarray, impostor_scores: np.ndarray
) -> dict[Metric, ProbeOutcomes]:
    """Return each row's errors (100 or 0) at the user's first threshold, for `compare`. It is empty without one.

    Args:
        entry: Supplies the threshold.
        genuine_scores: Each row's score with the same person. NaN leaves a row out.
        impostor_scores: Each row's highest score with another person. NaN leaves a row out.
    """
    if not entry.settings.thresholds:
        return {}
    threshold = entry.settings.thresholds[0]
    return {
        _FNMR_AT_USER_THRESHOLD: ProbeOutcomes(compute_rejections(genuine_scores, threshold)),
        _FALSE_MATCHES_AT_USER_THRESHOLD: ProbeOutcomes(100 - compute_rejections(impostor_scores, threshold)),
    }
