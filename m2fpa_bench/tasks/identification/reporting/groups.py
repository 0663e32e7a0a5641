"""The report's tables of errors by yaw, by pitch and by each metadata column, at one threshold.

An entry is one recognizer and scoring of a result, and a view is the entries that one report shows. An operating point
is a target rate of false matches, or a threshold that the user gave. FNMR is the proportion of probes whose genuine
score is not accepted, and FMR the proportion of impostor scores that are.

A genuine score is a probe's with its own subject, and an impostor score that with another. A failed probe gave no face
to compare. A gap is a difference between two groups' rates. `by` is `yaw`, `pitch` or a metadata column (a breakdown).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import compute_rejections, format_operating_point
from m2fpa_bench.metrics.intervals import Estimate, SubjectClusters, find_most_significant_gap
from m2fpa_bench.results.groups import group_probes
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.strings import to_file_name
from m2fpa_bench.results.reporting.table import CompoundNote, Table
from m2fpa_bench.results.reporting.table_cells import format_intervals
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.tasks.common.operating_points import OperatingPoint

_SIGNIFICANCE_LEVEL = 0.05
_COUNT_COLUMNS = ["probes", "failed", "rejected"]
_FNMR_COLUMN = "FNMR (%)"
_FMR_COLUMN = "FMR (%)"
_DIGITS_BY_RATE_COLUMN = {_FNMR_COLUMN: 1, _FMR_COLUMN: 3}
_COLUMNS_NOTE = "`failed` gave no face to compare, `rejected` are the recognizer's own, and FNMR counts both."


class _TestedRate(NamedTuple):
    """A rate that is tested for differences between groups. `noun` and `digits` are for the sentence on one."""

    noun: str
    estimate: Estimate
    digits: int


def compute_rejected_percent(entry: ReportEntry, point: OperatingPoint) -> np.ndarray:
    """Return, for each probe, 100 if its genuine score is rejected at `point`, 0 if not, and NaN if it failed."""
    return compute_rejections(
        entry.probes.genuine.to_numpy(), entry.get_overall_value(point.create_metric("threshold"))
    )


def compute_error_percent(entry: ReportEntry, point: OperatingPoint) -> np.ndarray:
    """Return, for each probe, 100 if it is rejected at `point` or failed, and otherwise 0. Its mean is the FNMR."""
    return np.nan_to_num(compute_rejected_percent(entry, point), nan=100)


def create_group_error_tables(view: ReportView, point: OperatingPoint) -> Iterator[Table]:
    """Yield the tables for yaw, for pitch and for each metadata column, where those have at least two groups."""
    statistics = view.entries[0].statistics
    for by in ("yaw", "pitch", *view.results[0].summary.data.breakdowns):
        if statistics.group[statistics.by == by].nunique() < 2:
            continue
        if view.is_comparison:
            yield from layouts.build_group_table(view, point.create_metric("fnmr"), by)
            yield from layouts.build_group_table(view, point.create_metric("fmr"), by)
        else:
            yield _create_single_result_table(view, point, by)


def _create_single_result_table(view: ReportView, point: OperatingPoint, by: str) -> Table:
    """Return a table with a row for each entry and group, whose note names the significant differences."""
    entry_tables = []
    note_sentences = [_COLUMNS_NOTE]
    for entry in view.entries:
        entry_table, gap_sentences = _summarize_groups(entry, point, by)
        entry_tables.append(entry_table)
        note_sentences += gap_sentences
    rows = pd.concat(entry_tables).astype(dict.fromkeys(_COUNT_COLUMNS, int)).set_index(["method", "group"])
    # The space keeps a metadata column called `method` or `probes` apart from the table's own.
    rows = rows.rename_axis(["method", f"{by} "])
    rate_columns = [_FNMR_COLUMN, _FMR_COLUMN] if rows[_FMR_COLUMN].notna().any() else [_FNMR_COLUMN]
    interval_texts = rows[[f"{column} interval" for column in rate_columns]].set_axis(rate_columns, axis=1)
    digits = [0] * len(_COUNT_COLUMNS) + [_DIGITS_BY_RATE_COLUMN[column] for column in rate_columns]
    return Table(
        f"{to_file_name(point.create_metric('fnmr').name)}-by-{by}",
        f"Errors by {by}, {format_operating_point(point.target, point.value)}, with 95% intervals",
        rows[[*_COUNT_COLUMNS, *rate_columns]],
        interval_texts,
        digits,
        CompoundNote(note_sentences),
        keeps_columns_together=True,
    )


def _summarize_groups(entry: ReportEntry, point: OperatingPoint, by: str) -> tuple[pd.DataFrame, list[str]]:
    """Return one entry's counts and rates for each group, and the sentences on significant differences."""
    group_indices, rows = group_probes(entry.probes, by)
    clusters = SubjectClusters(entry.probes.subject, group_indices)
    rejected_percent = compute_rejected_percent(entry, point)
    is_failed = np.isnan(rejected_percent)
    rows = rows.assign(
        failed=np.bincount(group_indices, is_failed),
        rejected=np.bincount(group_indices, rejected_percent > 0),
        method=entry.label,
    )
    fnmr = clusters.estimate_rate(np.nan_to_num(rejected_percent, nan=100))
    fmr = _get_stored_fmr(entry, point, by, rows.group)
    for column, estimate in ((_FNMR_COLUMN, fnmr), (_FMR_COLUMN, fmr)):
        rows[column] = estimate.value
        rows[f"{column} interval"] = format_intervals(pd.DataFrame(estimate._asdict()), _DIGITS_BY_RATE_COLUMN[column])
    tested_rates = [
        _TestedRate("rejections of faces found", clusters.estimate_rate(rejected_percent), digits=1),
        _TestedRate("failures to find a face", clusters.estimate_rate(100.0 * is_failed), digits=1),
        _TestedRate("false matches", fmr, digits=3),
    ]
    return rows, list(_describe_significant_gaps(entry, rows.group, tested_rates))


def _get_stored_fmr(entry: ReportEntry, point: OperatingPoint, by: str, group_names: pd.Series) -> Estimate:
    """Return the FMR of each of `group_names`, with NaN where the result has none."""
    statistics = entry.statistics
    rows = statistics[(statistics.by == by) & (statistics.metric == point.create_metric("fmr").name)]
    return Estimate(*rows.set_index("group").reindex(group_names)[["value", "low", "high"]].to_numpy(float).T)


def _describe_significant_gaps(
    entry: ReportEntry, group_names: pd.Series, rates: Sequence[_TestedRate]
) -> Iterator[str]:
    """Yield a sentence on the most significant gap between two groups, for each of `rates` that has one."""
    bonferroni_level = _SIGNIFICANCE_LEVEL / len(rates)
    for noun, estimate, digits in rates:
        group_pair = find_most_significant_gap(estimate, bonferroni_level)
        if group_pair:
            higher, lower = [f"{group_names[index]} ({estimate.value[index]:.{digits}f}%)" for index in group_pair]
            yield f"{entry.label}: {higher} has more {noun} than {lower}, beyond chance."
