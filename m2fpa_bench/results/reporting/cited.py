"""Cited figures: metric values from other papers that the user typed into a CSV, for `compare --cite`.

Every line names its `method`, and optionally its `recognizer`, `source` (the paper) and `pitch`. The values are in one
column for each yaw (`±15`, `±30`), or in a column `value` beside a column `yaw`, or in columns named after metrics. A
value without a yaw is over all probes. The headline metric is the task's primary one, such as Rank-1.

An optional input column `metric` is only validated: each cell must be empty or name the headline metric. It selects
nothing, and is not the output column `metric`, which follows from the header of a value's column.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core import text
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.dataset.angles import find_angle_column
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.reporting.view import ReportView, get_recognizer_title

logger = get_logger(__name__)

# Headers are matched after `read_table` has replaced their punctuation, so 22.5 arrives as `22_5`.
_YAW_COLUMN_PATTERN = re.compile(r"(?:yaw_?|pm_?)?(\d+(?:_\d+)?)_?(?:[°º]|deg|circ)?")
_PLUS_MINUS_PATTERN = r"\s*(?:±|\+/?-)\s*"
# A plus-minus sign before a number, or a percent sign after one.
_NUMBER_DECORATION_PATTERN = rf"^{_PLUS_MINUS_PATTERN}(?=\d)|(?<=\d)\s*%$"
_LABEL_COLUMNS = ["method", "recognizer", "source"]
# The poses of published tables are multiples of this.
_POSE_STEP_DEGREES = 7.5
_MAX_LISTED_COLUMN_COUNT = 20


def _normalize_name(name: str) -> str:
    """Return only the letters and digits of `name`, in lower case, so that `Rank-1` equals `rank1`."""
    return re.sub(r"[\W_]", "", name.casefold())


def _read_cells(path: Path, headline: Metric) -> pd.DataFrame:
    """Read the CSV as text, without the signs around its numbers, and validate its label columns."""
    table = text.read_table(path, ["method"])
    pitch_column = find_angle_column("pitch", table, path)
    if pitch_column:
        has_both_signs = table[pitch_column].str.match(_PLUS_MINUS_PATTERN + "0*[1-9]")
        text.reject_invalid_rows(
            has_both_signs, path, "each pitch has a table of its own, so give a line for each sign"
        )
    table = table.apply(lambda column: column.str.replace(_NUMBER_DECORATION_PATTERN, "", regex=True))
    text.reject_invalid_rows(table.method == "", path, "the method is empty")
    if "metric" in table:
        allowed_names = ("", _normalize_name(headline.name), _normalize_name(headline.heading))
        is_other_metric = ~table.metric.map(_normalize_name).isin(allowed_names)
        text.reject_invalid_rows(
            is_other_metric,
            path,
            f"only {headline.label} can be cited in the metric column. Give any other metric its own column",
        )
    return table


def _map_headers_to_metrics(headline: Metric, other_metrics: Sequence[Metric]) -> dict[str, str]:
    """Return a metric's name for each normalized header that may stand for it."""
    metric_names = {
        _normalize_name(header): metric.name for metric in other_metrics for header in (metric.name, metric.label)
    }
    return metric_names | dict.fromkeys(("value", "all", _normalize_name(headline.name)), headline.name)


def _extract_metric_values(
    table: pd.DataFrame, path: Path, headline: Metric, other_metrics: Sequence[Metric]
) -> pd.DataFrame:
    """Return one row for each metric value in `table`, indexed by its line number. Warn about unused columns."""
    labels = table.reindex(columns=_LABEL_COLUMNS, fill_value="")
    used_columns = {*_LABEL_COLUMNS, "metric"}
    without_yaw_columns = table.drop(columns=[column for column in table if _YAW_COLUMN_PATTERN.fullmatch(column)])
    for angle in ("pitch", "yaw"):
        angle_column = find_angle_column(angle, without_yaw_columns, path) or ""
        used_columns.add(angle_column)
        labels[angle] = text.read_number_column(table, angle_column, path) if angle_column else np.nan

    metric_names = _map_headers_to_metrics(headline, other_metrics)
    column_figures = []
    for column in table:
        yaw_match = _YAW_COLUMN_PATTERN.fullmatch(column)
        if yaw_match:
            rows = labels.assign(metric=headline.name, yaw=float(yaw_match[1].replace("_", ".")))
        elif _normalize_name(column) in metric_names:
            rows = labels.assign(metric=metric_names[_normalize_name(column)], yaw=labels.yaw.abs())
        else:
            continue
        used_columns.add(column)
        column_figures.append(rows.assign(value=text.read_number_column(table, column, path)).dropna(subset="value"))

    if all(figures.empty for figures in column_figures):
        raise UserError(f"{path} has no figures. Give a column for each yaw, like ±15, or the column {headline.name}.")
    unused_columns = [column for column in table if column not in used_columns]
    if unused_columns:
        logger.warning(
            f"These columns of {path} are not used: {format_truncated_list(unused_columns, _MAX_LISTED_COLUMN_COUNT)}."
        )
    return pd.concat(column_figures).sort_index(kind="stable")


def _validate_poses(figures: pd.DataFrame, table: pd.DataFrame, path: Path, headline: Metric) -> None:
    """Raise `UserError` for a line of `table` whose `pitch` and `yaw` in `figures` do not identify a pose."""
    pitches = figures.pitch.fillna(0)
    has_nonzero_pitch = pitches != 0
    has_yaw = figures.yaw.notna()
    text.reject_invalid_rows(
        has_nonzero_pitch & ~has_yaw, path, "a figure without a yaw is over all probes, so it cannot have a pitch"
    )
    # Papers on head pose name their columns of angular errors "yaw" and "pitch", which would be misread as a pose. Such
    # a table has a headline metric that is not a rate, no column for each yaw, and one line for each method
    # (`is_unique`), whereas a table of real poses repeats a method for each pose. An angle in such a table is assumed
    # to be an angular error, and is rejected, unless it is a multiple of `_POSE_STEP_DEGREES`.
    has_yaw_columns = any(_YAW_COLUMN_PATTERN.fullmatch(column) for column in table)
    if not headline.is_rate and not has_yaw_columns and table.method.is_unique:
        is_off_grid = (figures.yaw % _POSE_STEP_DEGREES != 0) | (pitches % _POSE_STEP_DEGREES != 0)
        text.reject_invalid_rows(
            has_yaw & is_off_grid,
            path,
            "yaw and pitch must be multiples of 7.5, since they name a pose. Rename columns of angular errors to "
            "yaw_error, pitch_error and so on",
        )
    if has_nonzero_pitch.any():
        text.reject_invalid_rows(figures.pitch.isna() & has_yaw, path, "the pitch is empty, and other lines give one")


def _validate_percentages(figures: pd.DataFrame, path: Path) -> None:
    """Raise `UserError` for a value outside 0 to 100, or for a method whose values are all at most 1 (fractions)."""
    is_fraction = figures.groupby("method").value.transform("max") <= 1
    is_invalid = ~figures.value.between(0, 100) | is_fraction
    text.reject_invalid_rows(is_invalid, path, "give the figures in percent, from 0 to 100")


def read_cited_figures(path: Path, headline: Metric, *other_metrics: Metric) -> pd.DataFrame:
    """Read and validate a CSV of cited metric values.

    Args:
        path: The CSV file.
        headline: The metric of the columns of yaws, and of a column `value` or `all`.
        other_metrics: Further metrics that a column may be named after.

    Returns:
        One row for each value, with `method`, `recognizer`, `source`, `pitch`, absolute `yaw`, `metric` and `value`.

    Raises:
        UserError: The file has no metric values, or a line is invalid.
    """
    table = _read_cells(path, headline)
    figures = _extract_metric_values(table, path, headline, other_metrics)
    _validate_poses(figures, table, path, headline)
    if headline.is_rate:
        _validate_percentages(figures, path)
    figures["pitch"] = figures.pitch.fillna(0)
    keys = figures.drop(columns="value").assign(recognizer=figures.recognizer.map(_normalize_name))
    text.reject_invalid_rows(keys.duplicated(), path, "this method has that figure already")
    return figures


def label_cited_figures(figure_tables: Sequence[pd.DataFrame], view: ReportView) -> pd.DataFrame:
    """Join tables in the form of `read_cited_figures`, and add the label columns of `view`, for `ReportView.cited`.

    A cited recognizer gets the label of the view's recognizer of the same name, ignoring case and punctuation. A line
    that names no recognizer gets the label "its own", which means whichever recognizer the cited paper used.
    """
    figures = pd.concat(figure_tables, ignore_index=True)
    # An entry is one measured row of the tables. `labels[0]` is its recognizer's display label, such as "SFace", and
    # `recognizer` is the stored name, such as "sface". A line may give either.
    view_labels = {
        _normalize_name(name): entry.labels[0] for entry in view.entries for name in (entry.recognizer, entry.labels[0])
    }
    recognizer_labels = [
        view_labels.get(_normalize_name(name), get_recognizer_title(name) or "its own") for name in figures.recognizer
    ]
    method_labels = [
        f"{method} (cited from {source})" if source else f"{method} (cited)"
        for method, source in zip(figures.method, figures.source, strict=True)
    ]
    # `view.index` holds the headings of the two label columns.
    recognizer_column, method_column = view.index
    label_columns = {recognizer_column: recognizer_labels, method_column: method_labels}
    return figures[["metric", "pitch", "yaw", "value"]].assign(**label_columns)
