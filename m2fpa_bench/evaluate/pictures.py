"""Choosing faces to show, and drawing them in labelled grids. No face is ever enlarged.

`rows` is always a part of a prepared set's index, with one row per image and its `subject`, `scene` (one capture from
all cameras), `pitch` and `yaw` in degrees, and `failure`, which is empty if the face was aligned. Faces are uint8 RGB
arrays (len(rows), side, side, 3), and each drawing is one uint8 RGB image.

A prepared set is the dataset of aligned faces that `prepare` writes. A *line* is a horizontal row of a drawing.
Positive pitch is a view from above, and with negative yaw the nose points to the image's left.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import batched, cycle, groupby

import numpy as np
import pandas as pd

from m2fpa_bench.core.captions import append_caption, render_caption
from m2fpa_bench.core.image_arrays import resize_square_image, tile_images
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.pose import format_signed_angle

# The largest side, in pixels, of a face in the HTML report.
REPORT_FACE_SIDE = 128

_LABEL_WIDTH_PIXELS = 74
_DEGRADATION_GAP_PIXELS = 6
_DEGRADATION_LEVELS_PER_LINE = 3
_MAX_FACES_WITHOUT_POSE = 13
_POSE_BIN_DEGREES = 7.5
_POSE_LABEL_STEP_DEGREES = 0.5
# The yaw in degrees at which the n-th subject is shown. The sequence repeats for further subjects.
_YAWS_BY_SUBJECT = (-90, 75, -60, 45, 90, -75, 60, -30)
_REPRESENTATIVE_YAWS = (0, -45, 90)


def _find_nearest_row(rows: pd.DataFrame, yaw: float) -> Hashable:
    """Return the index of the row whose pose is nearest to `yaw` at pitch 0. An unknown pose counts as a match."""
    distances = (rows.yaw - yaw).abs() + rows.pitch.abs()
    return distances.fillna(0).idxmin()


def select_poses_of_first_subject(rows: pd.DataFrame) -> pd.DataFrame:
    """Return one image per pose of the first subject in sorted order, preferring the scene with the most images.

    If no pose is known, return the first few rows.
    """
    rows = bin_poses(rows[rows.failure == ""], _POSE_BIN_DEGREES)
    if rows.yaw.isna().all():
        return rows[:_MAX_FACES_WITHOUT_POSE]
    rows = rows[rows.yaw.notna() & rows.pitch.notna()]
    rows = rows[rows.subject == rows.subject.min()]
    scene_sizes = rows.groupby("scene").path.transform("size")
    return rows.loc[scene_sizes.sort_values(ascending=False, kind="stable").index].drop_duplicates(["pitch", "yaw"])


def select_rows_across_subjects(
    rows: pd.DataFrame, subjects: Sequence[str] = (), every_pose: bool = False
) -> pd.DataFrame:
    """Return one image of each of several subjects, each at a different yaw.

    Args:
        rows: The candidates.
        subjects: The subjects to show. The default is the first few.
        every_pose: Whether to return one image per subject and pose instead.
    """
    groups = rows[rows.failure == ""].groupby("subject")
    subjects = subjects or list(groups.groups)[: len(_YAWS_BY_SUBJECT)]
    subject_tables = [groups.get_group(subject) for subject in subjects if subject in groups.groups]
    if every_pose:
        return pd.concat(
            select_poses_of_first_subject(table).sort_values(["pitch", "yaw"], ascending=[False, True])
            for table in subject_tables
        )
    return rows.loc[[_find_nearest_row(table, yaw) for yaw, table in zip(cycle(_YAWS_BY_SUBJECT), subject_tables)]]


def select_representative_yaws(rows: pd.DataFrame) -> pd.DataFrame:
    """Return those of one subject's `rows` that are nearest to a frontal, a half-profile and a profile view."""
    nearest_rows = [_find_nearest_row(rows, yaw) for yaw in _REPRESENTATIVE_YAWS]
    return rows.loc[list(dict.fromkeys(nearest_rows))]


def _draw_captioned_strip(faces: np.ndarray, label: str) -> np.ndarray:
    thumbnails = [resize_square_image(face, min(len(face), REPORT_FACE_SIDE)) for face in faces]
    return append_caption(tile_images([thumbnails], 0), [label])


def draw_degradation_grid(faces_by_degradation: Mapping[str, np.ndarray]) -> np.ndarray:
    """Draw the faces of each degradation, such as `blur=2`, as one strip. Each kind of degradation starts a line."""
    lines: list[Sequence[np.ndarray]] = []
    for _, labels in groupby(faces_by_degradation, lambda label: label.partition("=")[0]):
        strips = [_draw_captioned_strip(faces_by_degradation[label], label) for label in labels]
        lines += batched(strips, _DEGRADATION_LEVELS_PER_LINE)
    return tile_images(lines, _DEGRADATION_GAP_PIXELS)


def _draw_labelled_grid(
    cells: Sequence[Sequence[np.ndarray | None]],
    column_labels: Sequence[str],
    line_labels: Sequence[list[str]],
    side: int,
) -> np.ndarray:
    """Draw `cells` of `side` pixels, with a label above each column and some lines of text left of each line."""
    label_column = tile_images([[render_caption(text_lines, _LABEL_WIDTH_PIXELS, side)] for text_lines in line_labels])
    heading = tile_images([[render_caption([label], side) for label in column_labels]])
    corner = render_caption([""], _LABEL_WIDTH_PIXELS)
    return np.vstack([np.hstack([corner, heading]), np.hstack([label_column, tile_images(cells)])])


def _center_items[Item](items: Sequence[Item], length: int, filler: Item) -> list[Item]:
    """Pad `items` to `length` with `filler` on both sides."""
    left_count = (length - len(items)) // 2
    right_count = length - len(items) - left_count
    return [filler] * left_count + list(items) + [filler] * right_count


def draw_pose_grid(rows: pd.DataFrame, faces_by_label: Mapping[str, np.ndarray], max_side: int) -> np.ndarray:
    """Draw faces by pose, with the highest pitch at the top and yaw -90 at the left.

    Args:
        rows: The images, one per pose.
        faces_by_label: Versions of those images, such as `input` and `output`. Each gets one line per pitch.
        max_side: The largest side of a face, in pixels.
    """
    side = min(max_side, *(faces.shape[1] for faces in faces_by_label.values()))
    poses = rows[["pitch", "yaw"]].reset_index(drop=True).sort_values("yaw", kind="stable")
    pitch_groups = [group for _, group in poses.groupby("pitch", dropna=False)]
    column_count = max(map(len, pitch_groups))
    blocks = []
    for group in reversed(pitch_groups):
        yaw_labels = ["" if np.isnan(yaw) else f"yaw {format_signed_angle(yaw)}" for yaw in group.yaw]
        pitch = group.pitch.iloc[0]
        pitch_label = [] if np.isnan(pitch) else [f"pitch {format_signed_angle(pitch)}"]
        cells = [
            _center_items([resize_square_image(faces[index], side) for index in group.index], column_count, None)
            for faces in faces_by_label.values()
        ]
        line_labels = [[label, *pitch_label] for label in faces_by_label]
        blocks.append(_draw_labelled_grid(cells, _center_items(yaw_labels, column_count, ""), line_labels, side))
    return np.vstack(blocks)


def draw_comparison_grid(rows: pd.DataFrame, columns: Sequence[tuple[str, np.ndarray]]) -> np.ndarray:
    """Draw one line per row, labelled with its pose, and one column per pair of a label and faces in `columns`."""
    side = min(faces.shape[1] for _, faces in columns)
    pose_labels = [
        [] if np.isnan(pitch + yaw) else [f"yaw {format_signed_angle(yaw)}", f"pitch {format_signed_angle(pitch)}"]
        for pitch, yaw in bin_poses(rows, _POSE_LABEL_STEP_DEGREES)[["pitch", "yaw"]].to_numpy()
    ]
    cells = [[resize_square_image(faces[index], side) for _, faces in columns] for index in range(len(rows))]
    return _draw_labelled_grid(cells, [label for label, _ in columns], pose_labels, side)
