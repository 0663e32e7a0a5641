"""Reading the head poses that another program estimated, from a CSV file.

A *prepared set* is the dataset of aligned face images (crops) that `prepare` writes, and a *row* is one image in its
index. The index holds the ground-truth `pitch` and `yaw`. An *entry* is one line of the file, and names its image by
the photograph's path or by the name under which `export` wrote its crop.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core import text
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.dataset.angles import ANGLE_NAMES, convert_angle_table, read_angles
from m2fpa_bench.dataset.tree import get_lowercase_stem
from m2fpa_bench.inference.crop_names import CROP_NAME_PATTERN, match_entries_to_rows
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.store.prepared import PreparedDataset

# The apostrophe with which a CSV writer keeps a spreadsheet from reading a cell as a formula.
_FORMULA_ESCAPE = r"^'(?=[=+@-])"


def _normalize_paths(paths: pd.Series) -> pd.Series:
    return paths.str.replace("\\", "/").str.removeprefix("./").str.replace(_FORMULA_ESCAPE, "", regex=True)


def _has_unread_estimates(table: pd.DataFrame, known_columns: Collection[str]) -> bool:
    """Return whether `table` has two or more other numeric, non-constant columns, which could be a yaw and a pitch."""
    other_columns = table.drop(columns=list(known_columns), errors="ignore")
    numeric_columns = other_columns.apply(pd.to_numeric, errors="coerce").dropna(axis=1)
    return bool((numeric_columns.nunique() > 1).sum() > 1)


def read_stored_poses(
    path: Path, prepared: PreparedDataset, required_mask: np.ndarray, convention: str
) -> tuple[RowValues, list[Diagnostic]]:
    """Read a CSV file with the columns `path`, `yaw`, `pitch` and optionally `roll`, as `pose` writes it.

    Args:
        path: The file. A line without angles counts as a failure of the estimator.
        prepared: The prepared set whose images it names.
        required_mask: A boolean mask of the rows of `prepared` that should have an estimate.
        convention: The name of the file's convention for the angles' signs and order, such as `m2fpa`.

    Returns:
        Each row's pitch, yaw and roll in degrees and in M2FPA's convention, and notes about the file.
    """
    table = text.read_table(path, ["path"])
    index = prepared.index
    file_angles, column_by_angle = read_angles(table, path, ANGLE_NAMES, is_prediction=True)
    entry_names = _normalize_paths(table.path)
    entry_indices, diagnostics = match_entries_to_rows(entry_names.tolist(), index, required_mask, path)
    diagnostics += [
        create_diagnostic(Code.ANGLE_COLUMN_SCORED, column=column, file=path.name, angle=angle)
        for angle, column in column_by_angle.items()
        if column != angle
    ]
    rows = np.flatnonzero((entry_indices >= 0) & (index.failure == ""))
    angles = convert_angle_table(file_angles, convention, path)[entry_indices[rows]]
    # A file may copy the ground truth into `pitch` and `yaw`, and hold the estimates under other names. Scoring the
    # copies would give an error of zero.
    has_unread_estimates = _has_unread_estimates(table, [*index, *column_by_angle.values()])
    if has_unread_estimates and np.allclose(angles[:, :2], index[["pitch", "yaw"]].iloc[rows]):
        raise UserError(
            f"{path}: the columns {format_truncated_list(column_by_angle.values())} are the labels, not estimates. "
            "Name the columns of "
            "the estimates pred_yaw and pred_pitch."
        )
    # An estimate under an exported name is of the aligned crop. One under a path is of the photograph, so the
    # clockwise rotation that aligned the face is added to its roll.
    is_of_crop = (
        entry_names.iloc[entry_indices[rows]].map(get_lowercase_stem).str.fullmatch(CROP_NAME_PATTERN).to_numpy(bool)
    )
    angles[:, 2] += ~is_of_crop * prepared.get_alignment_rotation_degrees(rows)
    slots = np.full(len(index), -1)
    slots[rows] = np.arange(len(rows))
    return RowValues(angles, slots), diagnostics
