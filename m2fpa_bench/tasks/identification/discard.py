"""Error-versus-discard curves: how the error rate falls as the probes of the lowest quality are discarded.

The error rate is the false non-match rate (FNMR) of the remaining probes, at a fixed threshold. Quality is one of the
built-in measures (pose, detector confidence, face size and sharpness), or a numeric metadata column that `--quality`
names. A method is one recognizer under one scoring.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError, validate_choices
from m2fpa_bench.core.numbers import find_invalid_number, parse_number_column
from m2fpa_bench.core.text import normalize_column_name
from m2fpa_bench.dataset.samples import USER_COLUMN_SUFFIX
from m2fpa_bench.metrics.discard import compute_discard_curve
from m2fpa_bench.metrics.error_rates import create_operating_point_metric, is_accepted
from m2fpa_bench.metrics.thresholds import select_headline_far
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.tasks.common.operating_points import HISTOGRAM_TABLE, count_impostor_pairs
from m2fpa_bench.tasks.common.quality import QUALITY_MEASURES, measure_quality
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.task import Scores, ScoresByMethod

DISCARD_TABLE = "discard"
# The curve that uses the genuine score itself as the quality, which bounds what any measure can achieve.
IDEAL_CURVE = "ideal"
BUILT_IN_CURVES = (*QUALITY_MEASURES, IDEAL_CURVE)


class ProbeQuality(NamedTuple):
    """One quality value for each probe, with NaN where it is unknown."""

    values: np.ndarray
    higher_is_better: bool


def with_discard_curves(selection: Selection, scores_by_method: ScoresByMethod) -> ScoresByMethod:
    """Return `scores_by_method` with the table `discard` added to each, for a user's own data or after `--quality`.

    A method's curves are at the user's first threshold, or else at that of the lowest false accept rate (FAR) that the
    data supports. If it has neither, its table is empty.
    """
    qualities = collect_probe_qualities(selection)
    if not qualities and not selection.prepared.reader.is_user_data:
        return scores_by_method
    first_scores = next(iter(scores_by_method.values()))
    far = select_headline_far(selection.settings.fars, count_impostor_pairs(first_scores.extras[HISTOGRAM_TABLE]))
    updated_scores = {}
    for (recognizer, scoring), scores in scores_by_method.items():
        threshold = _get_primary_threshold(selection.settings.with_method_thresholds(recognizer, scoring), scores, far)
        curves = _compute_curves(qualities, scores.probes.genuine.to_numpy(), threshold)
        table = curves[:0] if np.isnan(threshold) else curves
        updated_scores[recognizer, scoring] = scores.with_extra(DISCARD_TABLE, table)
    return updated_scores


def collect_probe_qualities(selection: Selection) -> dict[str, ProbeQuality]:
    """Return the built-in measures that vary among the probes, and the columns of `--quality`, by curve name.

    It is empty for a published dataset without `--quality`.

    Raises:
        UserError: If a value of `--quality` is invalid.
    """
    prepared = selection.prepared
    option_values = selection.settings.quality
    if not option_values and not prepared.reader.is_user_data:
        return {}
    measurements = measure_quality(prepared, selection.probes.index)
    qualities = {
        name: ProbeQuality(measurements[name].to_numpy(), measure.higher_is_better)
        for name, measure in QUALITY_MEASURES.items()
        if measurements[name].nunique() > 1
    }
    # A user's column whose name is reserved is stored with `USER_COLUMN_SUFFIX`. The option accepts both spellings.
    columns_by_name = {column.lower().removesuffix(USER_COLUMN_SUFFIX): column for column in prepared.breakdowns}
    valid_names = list(dict.fromkeys([*columns_by_name, *QUALITY_MEASURES]))
    for option_value in option_values:
        name, higher_is_better = _parse_quality_option(option_value)
        name = name.removesuffix(USER_COLUMN_SUFFIX)
        validate_choices([name], valid_names, "There is no quality")
        if name in columns_by_name:
            values = _read_quality_column(selection.probes, columns_by_name[name])
            curve_name = name + USER_COLUMN_SUFFIX if name in BUILT_IN_CURVES else name
            # Higher is better unless the option says otherwise.
            qualities[curve_name] = ProbeQuality(values, higher_is_better is not False)
        elif name in qualities and higher_is_better is not None:
            qualities[name] = ProbeQuality(qualities[name].values, higher_is_better)
    return qualities


def _parse_quality_option(option_value: str) -> tuple[str, bool | None]:
    """Return the column name in `COLUMN[=lower|higher]`, and whether higher is better, or None if unstated."""
    name, separator, direction = option_value.strip().lower().rpartition("=")
    if not separator:
        return normalize_column_name(option_value), None
    if direction.strip() not in ("lower", "higher"):
        raise UserError(f"Write --quality as COLUMN, or as COLUMN=lower where lower is better, not {option_value!r}.")
    return normalize_column_name(name), direction.strip() == "higher"


def _read_quality_column(probes: pd.DataFrame, column: str) -> np.ndarray:
    """Return each probe's number in `column`, with NaN for a missing value and for a failed probe."""
    cell_indices, distinct_cells = pd.factorize(probes[column], use_na_sentinel=False)
    cells = list(map(str, distinct_cells))
    values = parse_number_column(cells)
    if invalid_number := find_invalid_number(cells, values):
        raise UserError(f"--quality needs numbers, and the column {column} has {invalid_number[1]}.")
    if pd.Series(values).nunique() < 2:
        raise UserError(f"--quality needs a column whose values differ among the probes, and {column}'s do not.")
    return np.where(probes.failure == "", np.array(values)[cell_indices], np.nan)


def _get_primary_threshold(settings: EvaluationSettings, scores: Scores, far: float | None) -> float:
    """Return the user's first threshold, or else the threshold for `far`, or else NaN."""
    if settings.thresholds:
        return settings.thresholds[0]
    if not far:
        return np.nan
    return scores.statistics.set_index("metric").value[create_operating_point_metric("threshold", "far", far).name]


def _compute_curves(
    qualities: Mapping[str, ProbeQuality], genuine_scores: np.ndarray, threshold: float
) -> pd.DataFrame:
    """Return one method's rows of `discard.parquet`. The column `by` names the curve.

    At each point, `cut` is the worst quality that is retained, and `discarded` and `fnmr` are in percent.
    """
    is_rejected = ~is_accepted(genuine_scores, threshold)
    ideal_quality = ProbeQuality(genuine_scores.astype(float), higher_is_better=True)
    curves = []
    for name, (values, higher_is_better) in {**qualities, IDEAL_CURVE: ideal_quality}.items():
        if higher_is_better:
            curve = compute_discard_curve(values, is_rejected)
        else:
            curve = compute_discard_curve(-values, is_rejected)
            curve = curve.assign(cut=-curve.cut)
        curve.insert(0, "by", name)
        curves.append(curve)
    return pd.concat(curves, ignore_index=True)
