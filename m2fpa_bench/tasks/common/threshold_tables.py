"""The report's tables of thresholds and their error rates.

An entry is one recognizer and scoring of a result, and a view is the entries that one report shows. An operating point
is a target rate of false matches (FAR or FPIR), or a threshold that the user gave. A quantity is what is reported at
such a point: the threshold, or an error rate such as the false non-match rate (FNMR).

At a FAR's safe threshold, the false match rate (FMR) on subjects outside this sample is at most that FAR, with 95%
confidence. FPIR and FNIR are the false positive and false negative rates of a search of the whole gallery.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.table import CompoundNote, Table, get_note_parts
from m2fpa_bench.results.reporting.table_cells import format_intervals, pivot_preserving_order
from m2fpa_bench.results.reporting.text import append_table_notes
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.tasks.common.operating_points import SAFE_FNMR, SAFE_THRESHOLD, OperatingPoint, create_points


class _Headings(NamedTuple):
    """A quantity's column heading in a single result's table, and in the wider table of a comparison."""

    full: str
    short: str


_HEADINGS_BY_QUANTITY = {
    "threshold": _Headings("threshold", "thr."),
    SAFE_THRESHOLD: _Headings("safe threshold", "safe thr."),
    "fnmr": _Headings("FNMR (%)", "FNMR"),
    SAFE_FNMR: _Headings("safe FNMR (%)", "safe FNMR"),
    "fmr": _Headings("FMR (%)", "FMR"),
    "fnir": _Headings("FNIR (%)", "FNIR"),
    "fpir": _Headings("FPIR (%)", "FPIR"),
}


class _MetricLabels(NamedTuple):
    """The labels of one quantity at one operating point."""

    headings: _Headings
    point_label: str


def create_threshold_tables(view: ReportView) -> list[Table]:
    """Return the tables of the user's thresholds, of the thresholds for each FAR, and of the safe thresholds."""
    user_points = create_points("threshold", view.settings.thresholds)
    far_points = create_points("far", view.settings.fars)
    user_tables = create_point_tables(view, "your-threshold", "At your threshold", user_points, ("fnmr", "fmr"))
    far_title = "Thresholds on cosine similarity, and the genuine comparisons that they reject"
    far_tables = create_point_tables(view, "operating-points", far_title, far_points, ("threshold", "fnmr"))
    safe_title = "Safe thresholds: among all such people the FAR is no higher, with 95% confidence"
    safe_tables = create_point_tables(view, "safe-thresholds", safe_title, far_points, (SAFE_THRESHOLD, SAFE_FNMR))

    notes = [_format_failure_note(view)]
    # If no safe threshold has a value, a note under the FAR tables replaces their table.
    if safe_tables and safe_tables[0].values.isna().all(axis=None):
        first_reason, *other_reasons = get_note_parts(safe_tables[0].note) or ("",)
        notes.append(CompoundNote([f"There is no safe threshold: {first_reason}", *other_reasons]))
        safe_tables = []
    return [*user_tables, *(append_table_notes(table, notes) for table in far_tables), *safe_tables]


def create_point_tables(
    view: ReportView, name: str, title: str, points: Sequence[OperatingPoint], quantities: Sequence[str]
) -> list[Table]:
    """Return the table of `quantities` at `points`, or an empty list if there is nothing to show.

    For one result, it has a row for each entry and point. For a comparison, it has a row for each entry, and a column
    for each point and quantity. `name` is the stem of its file names.
    """
    labels_by_metric = {
        point.create_metric(quantity): _MetricLabels(_HEADINGS_BY_QUANTITY[quantity], _format_point_label(point))
        for point in points
        for quantity in quantities
    }
    if not labels_by_metric:
        return []
    create_tables = _create_comparison_tables if view.is_comparison else _create_single_result_tables
    return list(create_tables(view, name, title, labels_by_metric))


def _format_point_label(point: OperatingPoint) -> str:
    return f"{point.value:g}" if point.is_user_threshold else f"{point.target.upper()} {point.value:g}"


def _create_comparison_tables(
    view: ReportView, name: str, title: str, labels_by_metric: Mapping[Metric, _MetricLabels]
) -> Iterator[Table]:
    available_labels = {
        metric: labels
        for metric, labels in labels_by_metric.items()
        if any(not np.isnan(entry.get_overall_value(metric)) for entry in view.entries)
    }
    headings = [f"{labels.headings.short} ({labels.point_label})" for labels in available_labels.values()]
    for table in layouts.build_overall_table(view, name, title, list(available_labels), with_intervals=False):
        yield replace(
            table,
            values=table.values.set_axis(headings, axis=1),
            annotations=table.aligned_annotations.set_axis(headings, axis=1),
            note="Rates are in percent.",
        )


def _create_single_result_tables(
    view: ReportView, name: str, title: str, labels_by_metric: Mapping[Metric, _MetricLabels]
) -> Iterator[Table]:
    headings = {metric.name: labels.headings.full for metric, labels in labels_by_metric.items()}
    point_labels = {metric.name: labels.point_label for metric, labels in labels_by_metric.items()}
    rows = view.collect_statistics(list(labels_by_metric))
    # The point's column is called `at` because the table shows that name, as in "at FAR 0.01".
    rows = rows.assign(heading=rows.metric.map(headings), at=rows.metric.map(point_labels))
    blank_rows = rows[rows.note != ""].drop_duplicates("at")
    note = CompoundNote(f"{row.at} {row.note}." for row in blank_rows.itertuples())
    if rows.value.notna().any():
        rows = rows[rows.value.notna()]
    if rows.empty:
        return
    digits_by_heading = {labels.headings.full: metric.digits for metric, labels in labels_by_metric.items()}
    index_columns = [*view.index, "at"]
    values = pivot_preserving_order(rows, index_columns, "heading", rows.value)
    interval_texts = pivot_preserving_order(
        rows, index_columns, "heading", format_intervals(rows, rows.heading.map(digits_by_heading))
    )
    yield Table(name, title, values, interval_texts, [digits_by_heading[heading] for heading in values], note)


def _format_failure_note(view: ReportView) -> str:
    """Return a sentence on the number of failed probes of a single result, or an empty string."""
    failure_counts = sorted({(entry.probes.failure != "").sum() for entry in view.entries})
    if view.is_comparison or failure_counts == [0]:
        return ""
    count_text = f"{failure_counts[0]:,}"
    if len(failure_counts) > 1:
        count_text += f" to {failure_counts[-1]:,}"
    probe_count = len(view.entries[0].probes)
    return f"FNMR also counts the failures, which gave no face to compare: {count_text} of {probe_count:,}."
