"""The report's section on discarding probes of low quality, so that the person is asked for another photograph.

An error-versus-discard curve gives, for each cut-off of one quality measure, the percentage of probes that are
discarded, and the false non-match rate (FNMR) of the others. An entry is one recognizer and scoring of a result, and a
view is the entries that one report shows.

In a table of curves, `by` names the quality measure, `cut` is the worst quality that is retained, and `discarded` and
`fnmr` are in percent. The curve `ideal` uses the genuine score as the quality. The report says "refuse" for discard.
"""

from collections.abc import Iterator

import pandas as pd

from m2fpa_bench.results.reporting.charts import Line, LineChart
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.strings import to_file_name
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.tasks.common.quality import QUALITY_MEASURES
from m2fpa_bench.tasks.common.summary_sentences import format_percent, format_recognizer_name
from m2fpa_bench.tasks.identification.discard import BUILT_IN_CURVES, DISCARD_TABLE, IDEAL_CURVE

_HEADING = "When to ask again"
_TABULATED_DISCARD_PERCENTS = (10, 20)
_MAX_CHARTED_DISCARD_PERCENT = 50
# A cut-off is advised only if there are this many false non-matches, and it leaves at most this proportion of the FNMR.
_MIN_ERROR_COUNT = 10
_MAX_REMAINING_FNMR_RATIO = 0.8

_DISCARDED_COLUMN = "refused (%)"
_FNMR_BEFORE_COLUMN = "FNMR before"
_FNMR_AFTER_COLUMN = "after (%)"
_TABLE_NOTE = (
    "Each row is the last cut-off that refuses at most a tenth or a fifth, or else the first. Probes without a "
    "face or a value go first. `ideal` refuses the lowest genuine scores, which no camera knows."
)


def create_discard_section(view: ReportView) -> Section:
    """Return the section, which is empty for a comparison and for a result without curves."""
    if view.is_comparison:
        return Section(_HEADING)
    curves_by_entry = {}
    for entry in view.entries:
        curves = entry.get_extra_table(DISCARD_TABLE)
        if curves is not None and len(curves):
            curves_by_entry[entry] = curves
    cutoffs = pd.DataFrame([row for entry, curves in curves_by_entry.items() for row in _select_cutoffs(entry, curves)])
    if cutoffs.empty:
        return Section(_HEADING)

    note = " ".join([_TABLE_NOTE, *_describe_reversed_columns(cutoffs)])
    title = "FNMR when the worst probes are refused"
    table = Table("discard", title, cutoffs.set_index(["method", "by", "refuse"]), note=note)
    charts = [_create_chart(entry, curves) for entry, curves in curves_by_entry.items()]
    first_entry = next(iter(curves_by_entry))
    return Section(_HEADING, [table], charts, summary_sentences=_describe_best_cutoff(first_entry, cutoffs))


def _select_cutoffs(entry: ReportEntry, curves: pd.DataFrame) -> Iterator[dict[str, object]]:
    """Yield the table's rows: each curve's last point within each of `_TABULATED_DISCARD_PERCENTS`."""
    for curve_name, curve in curves.groupby("by", sort=False):
        cutoff_values = curve.cut.dropna()
        # Later points retain only better quality, so a falling cut-off means that lower is better.
        is_lower_better = len(cutoff_values) and cutoff_values.iloc[-1] < cutoff_values.iloc[0]
        discarded_side = "over" if is_lower_better else "under"
        discarding_points = curve[curve.discarded > 0]
        last_points = [
            discarding_points[discarding_points.discarded <= max_percent].tail(1)
            for max_percent in _TABULATED_DISCARD_PERCENTS
        ]
        # With many ties, even the first cut-off may discard more than the largest percentage.
        points = pd.concat(last_points).drop_duplicates() if len(last_points[-1]) else discarding_points.head(1)
        for point in points.itertuples():
            yield {
                "method": entry.label,
                "by": curve_name,
                "refuse": f"{discarded_side} {point.cut:.4g}",
                _DISCARDED_COLUMN: point.discarded,
                _FNMR_BEFORE_COLUMN: curve.fnmr.iloc[0],
                _FNMR_AFTER_COLUMN: point.fnmr,
            }


def _describe_best_cutoff(entry: ReportEntry, cutoffs: pd.DataFrame) -> list[str]:
    """Return a sentence on the cut-off with the lowest FNMR within a 20% discard rate, if it helps enough."""
    candidates = cutoffs[
        (cutoffs.method == entry.label)
        & (cutoffs.by != IDEAL_CURVE)
        & (cutoffs[_DISCARDED_COLUMN] <= _TABULATED_DISCARD_PERCENTS[-1])
    ]
    if candidates.empty:
        return []
    best = candidates.loc[candidates[_FNMR_AFTER_COLUMN].idxmin()]
    fnmr_before = best[_FNMR_BEFORE_COLUMN]
    fnmr_after = best[_FNMR_AFTER_COLUMN]
    error_count = fnmr_before * len(entry.probes) / 100
    if error_count < _MIN_ERROR_COUNT or fnmr_after > _MAX_REMAINING_FNMR_RATIO * fnmr_before:
        return []
    measure = QUALITY_MEASURES.get(best.by)
    unit_text = f" ({measure.unit})" if measure and measure.unit else ""
    return [
        f"Asking again where the {best.by} is {best.refuse}{unit_text} refuses "
        f"{format_percent(best[_DISCARDED_COLUMN])}, and cuts the FNMR of {format_recognizer_name(entry)} "
        f"from {format_percent(fnmr_before)} to {format_percent(fnmr_after)}."
    ]


def _describe_reversed_columns(cutoffs: pd.DataFrame) -> list[str]:
    """Return a hint for each of the user's columns by which discarding raises the FNMR."""
    is_user_column = ~cutoffs.by.isin(BUILT_IN_CURVES)
    raises_fnmr = cutoffs[_FNMR_AFTER_COLUMN] > cutoffs[_FNMR_BEFORE_COLUMN]
    return [
        f"Refusing by {column} raises FNMR: --quality {column}=lower is for a column where lower is better, and only "
        "for that."
        for column in cutoffs.by[is_user_column & raises_fnmr].unique()
    ]


def _create_chart(entry: ReportEntry, curves: pd.DataFrame) -> LineChart:
    charted_curves = curves[curves.discarded <= _MAX_CHARTED_DISCARD_PERCENT].groupby("by", sort=False)
    lines = [Line(name, curve.discarded.to_numpy(), curve.fnmr.to_numpy()) for name, curve in charted_curves]
    name = to_file_name(f"discard-{'-'.join(entry.labels)}")
    return LineChart(name, f"Error versus discard: {entry.label}", "probes refused (%)", "FNMR of the rest (%)", lines)
