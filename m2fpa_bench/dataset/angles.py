"""Finding and reading the head pose columns of a user's CSV, under names such as `Yaw (°)`, `headYaw` or `gt_yaw`.

A `table` is the result of `core.text.read_table`, so its column names are in lower case. `path` is its file, for error
messages. A table of predictions is the output of a pose estimator, and may also contain the ground truth.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core import text
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.rotations import AngleColumns, convert_to_m2fpa_angles, wrap_degrees

# ("pitch", "yaw", "roll")
ANGLE_NAMES = AngleColumns._fields

# Regular expressions for the words that may accompany an angle's name in a column name.
_DEGREE_WORDS = r"deg(?:ree)?s?|°"
_RADIAN_WORDS = r"rad(?:ian)?s?"
_NEUTRAL_WORDS = rf"head|face|pose|camera|angles?|in|{_DEGREE_WORDS}|{_RADIAN_WORDS}"
_PREDICTION_WORDS = r"pred(?:icted|iction)?s?|est(?:imated?)?|output|hat"
_GROUND_TRUTH_WORDS = r"gt|true|truth|label|target|actual|ref"
_STATISTIC_COLUMN = re.compile(r"(?:^|_)(?:err(?:or)?s?|mae|bias|diff|std|conf(?:idence)?)(?:_|$)")


def _list_candidate_columns(angle_name: str, table: pd.DataFrame) -> list[str]:
    """Return the columns that may hold the angle. `yawning`, `enrolled` and `yaw_error` are not candidates."""
    affixes = f"(?:{_NEUTRAL_WORDS}|{_PREDICTION_WORDS}|{_GROUND_TRUTH_WORDS})*"
    pattern = f"(?:^|_){affixes}{angle_name}{affixes}(?:_|$)"
    return [column for column in table if re.search(pattern, column) and not _STATISTIC_COLUMN.search(column)]


def _select_prediction_columns(angle_name: str, candidates: list[str]) -> list[str]:
    """Return the `candidates` that are named as predictions, or else all that are not named as ground truth."""

    def contains_word(column: str, words: str) -> bool:
        return bool(re.search(f"(?:^|_|{angle_name})(?:{words})(?:_|$|{angle_name})", column))

    prediction_columns = [column for column in candidates if contains_word(column, _PREDICTION_WORDS)]
    return prediction_columns or [column for column in candidates if not contains_word(column, _GROUND_TRUTH_WORDS)]


def _select_label_columns(angle_name: str, candidates: list[str]) -> list[str]:
    """Return the exact name if it is among `candidates`, or else those with only neutral words, or else all."""
    if angle_name in candidates:
        return [angle_name]
    neutral_pattern = f"(?:_|{_NEUTRAL_WORDS})*{angle_name}(?:_|{_NEUTRAL_WORDS})*"
    return [column for column in candidates if re.fullmatch(neutral_pattern, column)] or candidates


def find_angle_column(angle_name: str, table: pd.DataFrame, path: Path, is_prediction: bool = False) -> str | None:
    """Return the name of the column that holds an angle, or None.

    Args:
        angle_name: One of `ANGLE_NAMES`.
        table: The CSV's content.
        path: The CSV's path.
        is_prediction: Whether `table` holds predictions. Then `pred_yaw` is preferred to `yaw`, which may be the ground
            truth. Otherwise `yaw` is preferred to `yaw_angle`, and that to `gt_yaw`.

    Raises:
        UserError: If several columns match equally well.
    """
    candidates = _list_candidate_columns(angle_name, table)
    if is_prediction:
        columns = _select_prediction_columns(angle_name, candidates)
        remedy = f"Call the estimator's pred_{angle_name}"
    else:
        columns = _select_label_columns(angle_name, candidates)
        remedy = f"Call the right one {angle_name}"
    if len(columns) > 1:
        raise UserError(
            f"{path}: the columns {format_truncated_list(columns)} could each be the {angle_name}. {remedy}."
        )
    return columns[0] if columns else None


def _is_radian_column(column: str) -> bool:
    return bool(re.search(f"(?:{_RADIAN_WORDS})$", column))


def _validate_not_radians(angles: pd.DataFrame, path: Path) -> None:
    """Raise a UserError if `angles`, whose columns state no unit, all lie within ±π and are not all integers."""
    values = angles.stack().dropna()
    if len(values) and values.abs().max() <= np.pi and (values % 1).any():
        raise UserError(
            f"{path}: every angle lies within ±3.14, as if in radians. Valid angles are degrees from -180 to 180. "
            "Name the columns yaw_deg and pitch_deg, or yaw_rad and pitch_rad, to say which these are."
        )


def read_angles(
    table: pd.DataFrame, path: Path, angle_names: Sequence[str] = ("pitch", "yaw"), is_prediction: bool = False
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Parse those of `angle_names` for which `table` has a column. `is_prediction` is as in `find_angle_column`.

    A column whose name ends in a word for radians is converted. The signs stay those of the file.

    Returns:
        A table with one column per angle, in degrees from -180 to 180, and each angle's source column.
    """
    source_columns = {}
    for angle_name in angle_names:
        if column := find_angle_column(angle_name, table, path, is_prediction):
            source_columns[angle_name] = column
    angles = pd.DataFrame(index=table.index)
    for angle_name, column in source_columns.items():
        values = text.read_number_column(table, column, path)
        degrees = np.degrees(values).round(4) if _is_radian_column(column) else values
        text.reject_invalid_rows(degrees.abs() > 360, path, f"{angle_name} must lie between -360 and 360 degrees")
        angles[angle_name] = wrap_degrees(degrees.to_numpy())
    has_unit = any(_is_radian_column(column) or re.search(_DEGREE_WORDS, column) for column in source_columns.values())
    if not has_unit:
        _validate_not_radians(angles, path)
    return angles, source_columns


def convert_angle_table(angles: pd.DataFrame, convention: str, path: Path) -> np.ndarray:
    """Convert `angles` from `read_angles` to an (N, 3) array of pitch, yaw and roll in the "m2fpa" convention.

    `convention` is that of the input (see `core.rotations`). Without a roll column, the input's roll is 0.
    """
    if not {"pitch", "yaw"} <= set(angles):
        raise UserError(f"{path} needs the columns path, yaw and pitch, in degrees.")
    return convert_to_m2fpa_angles(angles.reindex(columns=ANGLE_NAMES, fill_value=0.0).to_numpy(), convention)
