"""Phrases that describe a pair's tests, from which verdicts and the gate's reasons are composed.

A pair (`RowPair`) is a candidate's table row with its reference row in the baseline. Its attribute `tests` documents
the columns that these functions read.

The baseline is the first method of a comparison, and a candidate is a later one. A side (`PairSide`) is either one's
row. Its `display_entry.labels` are the recognizer's label and the method's, such as ("SFace", "warp3d, fused"). A
collapsed seed is a training seed of the candidate that is far worse than every seed of the baseline. "Points" are
percentage points.
"""

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import format_truncated_list
from m2fpa_bench.degrade import CLEAN_LABEL
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.comparison.pairs import ALL_POSES, PairSide, RowPair

_MAX_LISTED_POSE_COUNT = 6


def format_side(side: PairSide) -> str:
    """Return the label of the side's table row, after the user's name for the method if the label lacks that."""
    entry = side.display_entry
    name = side.method.name
    is_name_in_label = name in (entry.labels[0], entry.method_name, entry.scoring)
    if side.method.is_named_by_user and not is_name_in_label:
        return f"{name} ({entry.label})"
    return entry.label


def format_candidate(pair: RowPair) -> str:
    """Return the start of a sentence about the candidate, such as "Under blur=2, SFace, original"."""
    prefix = "" if pair.degradation == CLEAN_LABEL else f"Under {pair.degradation}, "
    return prefix + format_side(pair.candidate)


def format_magnitude(difference: float, metric: Metric) -> str:
    """Return the absolute value of a `difference` in `metric` with its unit, such as "1.5 points"."""
    unit = "points" if metric.is_rate else metric.unit
    return f"{abs(difference):.{metric.digits}f} {unit}".strip()


def format_difference(pair: RowPair, test: pd.Series) -> str:
    """Describe one row of `pair.tests`, as in "Rank-1 is 1.5 points higher [+0.5, +2.5]"."""
    metric = pair.metrics[test.metric]
    interval = "" if np.isnan(test.low) else f" [{test.low:+z.{metric.digits}f}, {test.high:+z.{metric.digits}f}]"
    if not test.value:
        return f"{metric.label} is the same{interval}"
    direction = "higher" if test.value > 0 else "lower"
    return f"{metric.label} is {format_magnitude(test.value, metric)} {direction}{interval}"


def format_evidence(pair: RowPair, tests: pd.DataFrame) -> str:
    """Describe significant `tests` that all favor the same side: the strongest one, the other metrics and the poses."""
    overall_tests = tests[tests.pose == ALL_POSES].sort_values("z", ascending=False)
    pose_tests = tests[tests.pose != ALL_POSES]
    pose_list = f"at pitch / yaw {format_truncated_list(pose_tests.pose.unique(), _MAX_LISTED_POSE_COUNT)}"
    if overall_tests.empty:
        strongest_test = pose_tests.sort_values("z", ascending=False).iloc[0]
        pose_suffix = "" if pose_tests.pose.nunique() == 1 else f" at {strongest_test.pose}"
        return f"{pose_list}, {format_difference(pair, strongest_test)}{pose_suffix}"

    clauses = [format_difference(pair, overall_tests.iloc[0])]
    other_labels = [pair.metrics[name].label for name in overall_tests.metric[1:]]
    if other_labels:
        clauses.append(f"also in {format_truncated_list(other_labels)}")
    if not pose_tests.empty:
        clauses.append(f"above all {pose_list}")
    return "; ".join(clauses)


def format_collapse(pair: RowPair) -> str:
    """Describe the first of `pair.collapsed_seeds`, which is the primary metric's if that has one."""
    seed = pair.collapsed_seeds[0]
    result_name = list(pair.candidate.method.results_by_name)[seed.index]
    digits = seed.metric.digits
    return (
        f"in {result_name}, {seed.metric.heading} is {seed.value:.{digits}f}, against "
        f"{seed.baseline_value:.{digits}f} in the baseline's worst seed"
    )
