"""Builders of the tables and charts that suit any metric. Tasks compose their reports from these.

A view (`ReportView`) holds the rows to show. Each of its entries is one method: a recognizer with a scoring, such as
`original` or `fused`. A breakdown is a column of labels, such as `light`, by which the probes are grouped.

A builder that returns an iterator yields nothing if there is nothing to show, so that callers need no condition.

An entry's `labels` are its recognizer's label and its scoring's, and `view.index` holds the headings of those two
columns. A `rows` table comes from `ReportView.collect_statistics`. Cited rows are metric values from papers. A failed
image gave no face to compare. A gain map is a heat map by pose of the improvement over a reference method.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from m2fpa_bench.dataset.pose import format_absolute_angle, format_signed_angle
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.reporting.charts import GAIN_COLOR_RAMP, RATE_COLOR_RAMP, Line, LineChart, PoseMap
from m2fpa_bench.results.reporting.strings import to_file_name
from m2fpa_bench.results.reporting.table import CompoundNote, Table
from m2fpa_bench.results.reporting.table_cells import format_deviations, format_intervals, pivot_preserving_order
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView

# A table of one pitch with at most this many yaws is never split into blocks of columns.
_MAX_UNSPLIT_YAW_COUNT = 7
# A heat map leaves empty cells for missing angles, at a spacing of at least this.
_MIN_GRID_STEP_DEGREES = 15
# A gain map's color scale spans at least this on each side of zero, so that tiny gains do not look large. The first is
# in percentage points or the metric's unit, and the second is for a metric without a unit.
_MIN_GAIN_LIMIT = 5
_MIN_UNITLESS_GAIN_LIMIT = 0.05


def _format_annotations(rows: pd.DataFrame, metric: Metric) -> pd.Series:
    """Return each row's standard deviation over seeds, and its count of failed images in parentheses."""
    failed_counts = rows.failed.map(lambda count: f" ({count})" if count else "").astype(object)
    return (format_deviations(rows, metric.digits) + failed_counts).str.strip()


def _format_missing_value_note(rows: pd.DataFrame, metrics: Sequence[Metric]) -> CompoundNote:
    """Return one sentence for each distinct reason (the column `note`) why metrics in `rows` have no value."""
    labels = {metric.name: metric.label for metric in metrics}
    reasons = rows[rows.note != ""].drop_duplicates("note")
    return CompoundNote(f"{labels[row.metric]} {row.note}." for row in reasons.itertuples())


def _list_column_directions(view: ReportView, metric: Metric, column_count: int) -> list[bool | None] | None:
    """Return `Table.higher_is_better` for a table of one metric. Only a comparison marks its best values."""
    return [metric.higher_is_better] * column_count if view.is_comparison else None


def build_overall_table(
    view: ReportView, name: str, title: str, metrics: Sequence[Metric], with_intervals: bool = True
) -> Iterator[Table]:
    """Yield a table over all probes, with one row for each method and one column for each metric that `view` has.

    Args:
        view: The methods.
        name: The table's file stem.
        title: The table's caption.
        metrics: The columns. A comparison omits those in which no method has a value, unless that leaves none.
        with_intervals: Whether to show the confidence interval of each value that has no deviation over seeds.
    """
    rows = view.collect_statistics(metrics)
    omits_empty_columns = view.is_comparison and rows.value.notna().any()
    visible_rows = rows.dropna(subset="value") if omits_empty_columns else rows
    visible_names = set(visible_rows.metric)
    visible_metrics = [metric for metric in metrics if metric.name in visible_names]
    if not visible_metrics:
        return
    row_digits = rows.metric.map({metric.name: metric.digits for metric in metrics})
    annotations = format_deviations(rows, row_digits)
    if with_intervals:
        annotations = annotations.mask(annotations == "", format_intervals(rows, row_digits))
    headings = [metric.heading for metric in visible_metrics]
    yield Table(
        name,
        title,
        pivot_preserving_order(rows, view.index, "column", rows.value)[headings],
        pivot_preserving_order(rows, view.index, "column", annotations)[headings],
        digits=[metric.digits for metric in visible_metrics],
        note=_format_missing_value_note(rows, metrics),
        higher_is_better=[metric.higher_is_better for metric in visible_metrics] if view.is_comparison else None,
    )


def build_metrics_as_rows_table(
    view: ReportView, name: str, title: str, metrics: Sequence[Metric], digits: int
) -> Table:
    """Build a table over all probes, with one row for each recognizer and metric and one column for each scoring.

    This suits many metrics with their confidence intervals. `digits` is the number of decimals of every value.
    """
    rows = view.collect_statistics(metrics)
    note = _format_missing_value_note(rows, metrics)
    rows = rows.assign(metric=rows.metric.map({metric.name: metric.label for metric in metrics}))
    recognizer_column, scoring_column = view.index
    index = [recognizer_column, "metric"]
    values = pivot_preserving_order(rows, index, scoring_column, rows.value)
    annotations = pivot_preserving_order(rows, index, scoring_column, format_intervals(rows, digits))
    return Table(name, title, values, annotations, digits, note)


def build_pitch_tables(view: ReportView, metric: Metric, failure_treatment: str) -> Iterator[Table]:
    """Yield one table for each pitch from the highest, with a column for each absolute yaw, as in the M2FPA paper.

    `failure_treatment` tells the reader how failed images are counted, such as "left out".
    """
    pose_rows = view.collect_statistics([metric], "pose")
    for pitch in pose_rows.pitch.sort_values(ascending=False).unique():
        has_pitch = pose_rows.pitch.isna() if np.isnan(pitch) else pose_rows.pitch == pitch
        rows = pose_rows[has_pitch]
        rows = rows.assign(column=rows.yaw.map(format_absolute_angle))
        columns = rows.sort_values("yaw").column.unique()
        yield Table(
            f"{to_file_name(metric.name)}-pitch{format_signed_angle(pitch)}",
            f"{metric.heading} by yaw, at pitch {format_signed_angle(pitch)}",
            pivot_preserving_order(rows, view.index, "column", rows.value)[columns],
            pivot_preserving_order(rows, view.index, "column", _format_annotations(rows, metric))[columns],
            digits=metric.digits,
            note=f"In brackets: failed images, {failure_treatment}." if rows.failed.any() else "",
            higher_is_better=_list_column_directions(view, metric, len(columns)),
            pitch=pitch,
            keeps_columns_together=len(columns) <= _MAX_UNSPLIT_YAW_COUNT,
        )


def build_group_table(view: ReportView, metric: Metric, by: str) -> Iterator[Table]:
    """Yield a table with one row for each method and one column for each group of `by`, such as `yaw` or `light`."""
    rows = view.collect_statistics([metric], by)
    if not rows.value.notna().any():
        return
    # A group may have the name of a label column. A trailing space keeps the two columns distinct.
    distinct_names = {name: f"{name} " for name in view.index}
    values = pivot_preserving_order(rows, view.index, "group", rows.value).rename(columns=distinct_names)
    annotations = pivot_preserving_order(rows, view.index, "group", _format_annotations(rows, metric)).rename(
        columns=distinct_names
    )
    yield Table(
        f"{to_file_name(metric.name)}-by-{by}",
        f"{metric.heading} by {by}",
        values,
        annotations,
        digits=metric.digits,
        note="In brackets: failed images." if rows.failed.any() else "",
        higher_is_better=_list_column_directions(view, metric, values.shape[1]),
    )


def build_breakdown_tables(view: ReportView, metric: Metric) -> Iterator[Table]:
    """Yield a table of `metric` for each breakdown of the view's first result."""
    for breakdown in view.results[0].summary.data.breakdowns:
        yield from build_group_table(view, metric, breakdown)


def build_yaw_chart(view: ReportView, metric: Metric) -> Iterator[LineChart]:
    """Yield a chart of `metric` against absolute yaw, with a line for each method, if there are several yaws.

    It shows only the pitch nearest to 0. Pitches are not pooled, because they have different sets of yaws.
    """
    rows = view.collect_statistics([metric], "pose").dropna(subset=["pitch", "yaw", "value"])
    pitch = min(rows.pitch, key=abs, default=0)
    # Cited rows have no count of probes, so this moves them to the end.
    rows = rows[rows.pitch == pitch].sort_values("probes", key=pd.isna, kind="stable")
    if rows.yaw.nunique() <= 1:
        return
    title = f"{metric.label} at pitch {format_signed_angle(pitch)}"
    columns = ["yaw", "value"]
    if not view.is_comparison:
        title += ", with 95% intervals"
        columns += ["low", "high"]
    lines = []
    for labels, method_rows in rows.groupby(view.index, sort=False):
        coordinates = method_rows.sort_values("yaw")[columns].to_numpy(float).T
        lines.append(Line(", ".join(labels), *coordinates))
    name = f"{to_file_name(metric.name)}-by-yaw"
    yield LineChart(name, title, "absolute yaw (degrees)", metric.heading, lines, x_ticks=sorted(set(rows.yaw)))


def _fill_angle_grid(angles: pd.Index) -> np.ndarray:
    """Return `angles` in ascending order, with the missing angles of a regular grid between them."""
    # The angles are doubled because they may be multiples of half a degree, such as 22.5.
    common_divisor = np.gcd.reduce((2 * angles).to_numpy(int)) / 2
    step = max(_MIN_GRID_STEP_DEGREES, common_divisor)
    # Adding 0.0 turns -0.0 into 0.0.
    grid_angles = np.arange(np.ceil(angles.min() / step), angles.max() / step) * step + 0.0
    return np.union1d(angles, grid_angles)


def build_pose_map(
    name: str,
    title: str,
    probes: pd.DataFrame,
    values: np.ndarray,
    value_range: tuple[float, float],
    color_ramp: Sequence[str],
) -> Iterator[PoseMap]:
    """Yield a heat map of the mean value of each pose, if any probe has a pose.

    Args:
        name: The chart's file stem.
        title: The chart's caption.
        probes: One row for each probe, with its `pitch`, `yaw` and `failure`.
        values: (probes,), the value of each probe.
        value_range: The values at the two ends of `color_ramp`.
        color_ramp: Colors from the lowest value to the highest.
    """
    grouping = probes[["pitch", "yaw"]].assign(value=values, failed=probes.failure != "").groupby(["pitch", "yaw"])
    means = grouping.value.mean().unstack()
    if not means.size:
        return
    axes = {"index": _fill_angle_grid(means.index)[::-1], "columns": _fill_angle_grid(means.columns)}
    probe_counts = grouping.size().unstack().reindex(**axes)
    failed_counts = grouping.failed.sum().unstack().reindex(**axes)
    low, high = value_range
    yield PoseMap(to_file_name(name), title, means.reindex(**axes), low, high, color_ramp, probe_counts, failed_counts)


def build_pose_maps(
    entries: Sequence[ReportEntry],
    metric: Metric,
    max_value: float = 100,
    values: Callable[[ReportEntry], np.ndarray] | None = None,
) -> Iterator[PoseMap]:
    """Yield a heat map of `metric` by pose for each of `entries`.

    Args:
        entries: The methods.
        metric: The metric to show.
        max_value: The value at the upper end of the color scale, which starts at 0.
        values: A function that returns the value of each of an entry's probes, if `metric` cannot compute them.
    """
    color_ramp = RATE_COLOR_RAMP if metric.higher_is_better else RATE_COLOR_RAMP[::-1]
    for entry in entries:
        name = f"{metric.name}-map-{'-'.join(entry.labels)}"
        title = f"{metric.heading}: {entry.label}"
        probe_values = values(entry) if values else metric.compute_values(entry.probes)
        yield from build_pose_map(name, title, entry.probes, probe_values, (0, max_value), color_ramp)


def build_gain_map(
    entry: ReportEntry, probes: pd.DataFrame, differences: np.ndarray, metric: Metric, reference_label: str
) -> Iterator[PoseMap]:
    """Yield a heat map by pose of how much better `entry` is than a reference method. An improvement is positive.

    Args:
        entry: The method.
        probes: One row for each probe, with its `pitch`, `yaw` and `failure`.
        differences: (probes,), the method's value minus the reference's.
        metric: The metric of those values.
        reference_label: The name of the reference in the title.
    """
    unit = "points" if metric.is_rate else metric.unit
    unit_suffix = f" ({unit})" if unit else ""
    name = f"gain-map-{'-'.join(entry.labels)}"
    title = f"{metric.label} gained over {reference_label}{unit_suffix}: {entry.label}"
    gains = -differences if metric.higher_is_better is False else differences
    min_limit = _MIN_GAIN_LIMIT if unit else _MIN_UNITLESS_GAIN_LIMIT
    # The color scale depends on the means, so it is set after they are computed.
    for chart in build_pose_map(name, title, probes, gains, (0, 0), GAIN_COLOR_RAMP):
        limit = np.nanmax([min_limit, chart.values.abs().max().max()])
        yield replace(chart, low=-limit, high=limit)
