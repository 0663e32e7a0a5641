"""Reading the five facial landmarks per image that a user provides in a CSV, for `prepare --landmarks given`.

The columns are x1, y1, ..., x5, y5, in pixels. The landmarks are the eye on the image's left, the other eye, the nose
tip, the mouth corner on the image's left, and the other mouth corner.
"""

from itertools import chain
from os.path import splitext
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core import text
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.dataset.samples import LANDMARK_COLUMNS, Samples

LANDMARKS_FILE_NAME = "landmarks.csv"
_EYE_INDICES = (0, 1)
_MOUTH_CORNER_INDICES = (3, 4)
# Two landmarks show their order only if they are further apart than this fraction of the eye-to-mouth distance.
_MIN_RELATIVE_PAIR_WIDTH = 0.25
# If no coordinate exceeds this, the coordinates are probably fractions of the image's size.
_MAX_NORMALIZED_COORDINATE = 2


def parse_landmark_columns(table: pd.DataFrame, path: Path) -> np.ndarray:
    """Return the (N, 10) coordinates in `table`, which `core.text.read_table` read from `path`. An empty row is NaN."""
    if missing_columns := [column for column in LANDMARK_COLUMNS if column not in table]:
        column_list = format_truncated_list(missing_columns, len(LANDMARK_COLUMNS))
        raise UserError(f"{path} lacks the landmark columns {column_list}.")
    coordinates = np.column_stack([text.read_number_column(table, column, path) for column in LANDMARK_COLUMNS])
    is_missing = np.isnan(coordinates)
    is_incomplete_row = is_missing.any(axis=1) & ~is_missing.all(axis=1)
    text.reject_invalid_rows(pd.Series(is_incomplete_row, table.index), path, "some of the ten coordinates are empty")
    if is_missing.all():
        raise UserError(f"{path} has no coordinates in its landmark columns.")
    if np.nanmax(abs(coordinates)) <= _MAX_NORMALIZED_COORDINATE:
        raise UserError(f"{path}: the landmarks look like fractions of the image. Give them in pixels.")
    return _normalize_left_right_order(coordinates.reshape(-1, 5, 2)).reshape(-1, 10)


def _normalize_left_right_order(points: np.ndarray) -> np.ndarray:
    """Return a copy of (N, 5, 2) `points` in which the eye and the mouth corner on the image's left come first.

    The order is measured perpendicular to the axis from the eyes to the mouth, so it does not depend on roll. In a
    profile view the two points nearly coincide, so such a row follows the majority of the other rows.
    """
    ordered_points = points.copy()
    complex_points = points @ (1, 1j)
    eye_centres = complex_points[:, _EYE_INDICES].mean(axis=1)
    mouth_centres = complex_points[:, _MOUTH_CORNER_INDICES].mean(axis=1)
    vertical_axes = mouth_centres - eye_centres
    for left_index, right_index in (_EYE_INDICES, _MOUTH_CORNER_INDICES):
        left_to_right = complex_points[:, right_index] - complex_points[:, left_index]
        with np.errstate(invalid="ignore", divide="ignore"):
            # The pair's width divided by the eye-to-mouth distance. It is negative if the pair is swapped.
            signed_widths = np.nan_to_num((left_to_right / vertical_axes * 1j).real, posinf=0, neginf=0)
        is_unambiguous = abs(signed_widths) > _MIN_RELATIVE_PAIR_WIDTH
        is_majority_swapped = np.sign(signed_widths[is_unambiguous]).sum() < 0
        is_swapped = np.where(is_unambiguous, signed_widths < 0, is_majority_swapped)
        ordered_points[is_swapped, left_index] = points[is_swapped, right_index]
        ordered_points[is_swapped, right_index] = points[is_swapped, left_index]
    return ordered_points


def _truncate_paths(paths: pd.Series, component_count: int) -> pd.Series:
    """Return the last `component_count` components of each of `paths`, without the file's suffix."""
    return pd.Series(["/".join(splitext(path)[0].split("/")[-component_count:]) for path in paths], index=paths.index)


def _create_join_keys(csv_paths: pd.Series, sample_paths: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return a key for each of `csv_paths` and for each of `sample_paths`, such that one image has equal keys."""
    csv_keys = csv_paths.str.replace("\\", "/").str.removeprefix("./").map(text.normalize_name).str.lower()
    sample_keys = sample_paths.map(text.normalize_name).str.lower()
    has_exact_match = sample_keys.isin(csv_keys)
    if has_exact_match.all():
        return csv_keys, sample_keys
    component_counts = pd.concat([csv_keys, sample_keys]).str.count("/") + 1
    if not has_exact_match.any():
        # The paths may start at different directory levels, so only the components that all of them have are compared.
        shared_count = component_counts.min()
        return _truncate_paths(csv_keys, shared_count), _truncate_paths(sample_keys, shared_count)
    # The paths start at the same level, so only suffixes are dropped, and only if that merges no two images.
    sample_stems = _truncate_paths(sample_keys, component_counts.max())
    if sample_stems.duplicated().any():
        return csv_keys, sample_keys
    return _truncate_paths(csv_keys, component_counts.max()), sample_stems


def _find_landmarks_file(root: Path) -> Path:
    """Return the landmarks file in `root` or in a direct subdirectory, or else its expected path in `root`."""
    candidates = chain(root.glob(LANDMARKS_FILE_NAME), root.glob(f"*/{LANDMARKS_FILE_NAME}"))
    return next(candidates, root / LANDMARKS_FILE_NAME)


def load_provided_landmarks(samples: Samples, csv_path: Path | None) -> np.ndarray:
    """Return the (N, 10) landmark coordinates of the rows of `samples.table`, with NaN for an image that has none.

    Args:
        samples: The dataset.
        csv_path: A CSV with the column `path` and the landmark columns. Its paths may start at another directory level
            or have another suffix, if they remain unambiguous. None selects the landmark columns of `samples.table`,
            or else `landmarks.csv` in the dataset.
    """
    if csv_path is None and LANDMARK_COLUMNS[0] in samples.table:
        return samples.table[LANDMARK_COLUMNS].to_numpy(float)
    csv_path = csv_path or _find_landmarks_file(samples.root)
    csv_table = text.read_table(csv_path, ["path", "x1"])
    coordinates = parse_landmark_columns(csv_table, csv_path)
    csv_keys, sample_keys = _create_join_keys(csv_table.path, samples.table.path)
    is_ambiguous = csv_keys.duplicated() | csv_keys.isin(sample_keys[sample_keys.duplicated()])
    if is_ambiguous.any():
        line_number = is_ambiguous.idxmax()
        raise UserError(
            f"{csv_path}, line {line_number}: {csv_table.path[line_number]} is listed twice or fits several images."
        )
    csv_positions = pd.Index(csv_keys).get_indexer(sample_keys)
    if (csv_positions < 0).all():
        csv_examples = format_truncated_list(csv_table.path, 1)
        image_examples = format_truncated_list(samples.table.path, 1)
        raise UserError(f"No path in {csv_path} ({csv_examples}) names an image ({image_examples}).")
    return np.where(csv_positions[:, None] >= 0, coordinates[csv_positions], np.nan)
