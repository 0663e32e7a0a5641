"""The tables of paired differences that `compare` shows.

A pair (`RowPair`) is a candidate's table row with its reference row in the baseline. Its attribute `tests` documents
the columns that these functions read. A degradation is a change to the probes, such as `blur=2`.

The baseline is the first method of a comparison, and a candidate is a later one. The clean images are those without a
degradation. The headline metric is the task's primary one, such as Rank-1. A side's `display_entry` is its labelled
table row.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.degrade import CLEAN_LABEL
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.comparison.pairs import ALL_POSES, RowPair
from m2fpa_bench.results.reporting.strings import to_file_name
from m2fpa_bench.results.reporting.table import CompoundNote, Table
from m2fpa_bench.results.reporting.table_cells import format_intervals

_SIGNIFICANCE_NOTE = (
    "p is that of one test alone. * marks what is beyond chance among all the tests of this comparison."
)
_NO_POSE_NOTE = "No single pose differs beyond chance."
_MIN_PRINTED_P_VALUE = 0.001


def _format_p_value(p_value: float) -> str:
    return f"<{_MIN_PRINTED_P_VALUE}" if p_value < _MIN_PRINTED_P_VALUE else f"{p_value:.3f}"


def _format_difference_heading(metric: Metric) -> str:
    """Return the metric's label with the unit of a difference, which for a rate is percentage points."""
    return f"{metric.label} (points)" if metric.is_rate else metric.heading


def _build_test_table(
    name: str, title: str, tests: pd.DataFrame, label_columns: list[str], digits: int | pd.Series, note: str = ""
) -> Table:
    """Build a table with each test's difference, confidence interval and p-value, and a `*` if it is significant."""
    p_values = tests.p.map(_format_p_value, na_action="ignore")
    values = tests.assign(difference=tests.value, p=p_values).set_index(label_columns)[["difference", "p"]]
    annotations = {"difference": format_intervals(tests, digits).to_numpy(), "p": np.where(tests.differs, "*", "")}
    return Table(name, title, values, pd.DataFrame(annotations, values.index), int(np.max(digits)), note)


def build_difference_tables(pairs: Sequence[RowPair], label_columns: list[str]) -> Iterator[Table]:
    """Yield, for each reference row, one table for each metric and one for each candidate that differs at any pose.

    Args:
        pairs: The pairs of the clean images.
        label_columns: The headings of the two labels of a candidate's row: its recognizer, and its method with the
            scoring.
    """
    references = dict.fromkeys(pair.baseline.display_entry for pair in pairs)
    for reference_number, reference in enumerate(references, 1):
        reference_pairs = [pair for pair in pairs if pair.baseline.display_entry is reference]
        metrics = {name: metric for pair in reference_pairs for name, metric in pair.metrics.items()}
        labelled_tests = []
        for pair in reference_pairs:
            labels = dict(zip(label_columns, pair.candidate.display_entry.labels, strict=True))
            labelled_tests.append(pair.tests.assign(**labels))
        tests = pd.concat(labelled_tests, ignore_index=True)
        yield from _build_overall_tables(tests, metrics, label_columns, reference_number, reference.label)
        yield from _build_pose_tables(tests, metrics, label_columns, reference_number, reference.label)


def _build_overall_tables(
    tests: pd.DataFrame,
    metrics: Mapping[str, Metric],
    label_columns: list[str],
    reference_number: int,
    reference_label: str,
) -> Iterator[Table]:
    """Yield a table of the tests over all probes for each of `metrics`."""
    pose_tests = tests[tests.pose != ALL_POSES]
    notes = [_SIGNIFICANCE_NOTE]
    if not pose_tests.empty and not pose_tests.differs.any():
        notes.append(_NO_POSE_NOTE)
    for metric_index, metric in enumerate(metrics.values()):
        # The first metric is the headline metric, whose table has the short name.
        name = f"difference-{reference_number}"
        if metric_index > 0:
            name += f"-{to_file_name(metric.name)}"
        title = f"Paired difference in {_format_difference_heading(metric)} from {reference_label}"
        overall_tests = tests[(tests.pose == ALL_POSES) & (tests.metric == metric.name)]
        yield _build_test_table(name, title, overall_tests, label_columns, metric.digits, CompoundNote(notes))


def _build_pose_tables(
    tests: pd.DataFrame,
    metrics: Mapping[str, Metric],
    label_columns: list[str],
    reference_number: int,
    reference_label: str,
) -> Iterator[Table]:
    """Yield a table of the significant tests of single poses for each candidate that has any."""
    digits_by_name = {name: metric.digits for name, metric in metrics.items()}
    headings_by_name = {name: _format_difference_heading(metric) for name, metric in metrics.items()}
    significant_tests = tests[(tests.pose != ALL_POSES) & tests.differs]
    for candidate_number, (labels, pose_tests) in enumerate(significant_tests.groupby(label_columns, sort=False), 1):
        name = f"poses-{reference_number}-{candidate_number}"
        title = f"Poses (pitch / yaw) where {', '.join(labels)} really differs from {reference_label}"
        digits = pose_tests.metric.map(digits_by_name)
        rows = pose_tests.assign(metric=pose_tests.metric.map(headings_by_name))
        yield _build_test_table(name, title, rows, ["metric", "pose"], digits)


def build_degradation_table(pairs: Sequence[RowPair]) -> Iterator[Table]:
    """Yield one table of the significant overall differences under degradations, if `pairs` have any."""
    labelled_tests = []
    for pair in pairs:
        if pair.degradation == CLEAN_LABEL:
            continue
        tests = pair.tests[(pair.tests.pose == ALL_POSES) & pair.tests.differs]
        if not tests.empty:
            headings = [_format_difference_heading(pair.metrics[name]) for name in tests.metric]
            method = pair.candidate.display_entry.label
            labelled_tests.append(tests.assign(method=method, degradation=pair.degradation, metric=headings))
    if labelled_tests:
        yield _build_test_table(
            "differences-degraded",
            "Paired differences beyond chance under a degradation",
            pd.concat(labelled_tests, ignore_index=True),
            ["degradation", "method", "metric"],
            digits=1,
        )
