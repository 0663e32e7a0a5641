"""The contact sheet: one image on which a user can check the face crops that `prepare` stored.

From the top, it shows gallery (enrolled) images, other crops in order of pose, and frontal crops under their masks.

A mask is the segmentation of a frontal crop into hair, skin and facial features, shown as red, green and blue.
"""

from itertools import batched

import numpy as np
import pandas as pd

from m2fpa_bench.core.captions import append_caption
from m2fpa_bench.core.image_arrays import encode_image, resize_square_image, tile_images
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.dataset.pose import format_signed_angle
from m2fpa_bench.store.manifest import CONTACT_SHEET_FILE_NAME
from m2fpa_bench.store.prepared import PreparedDataset

_COLUMN_COUNT = 14
_MAX_GALLERY_ROW_COUNT = 4
_MAX_POSE_ROW_COUNT = 7
_CELL_SIDE = 128


def _sample_evenly(rows: pd.DataFrame, max_count: int) -> pd.DataFrame:
    return rows.iloc[np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(int)]


def _format_pose(pitch: float, yaw: float, is_estimated: bool) -> str:
    """Return the caption of a pose in degrees. `~` marks an estimate, and an unknown pose has no text."""
    text = (
        ""
        if np.isnan(yaw + pitch)
        else f"yaw {format_signed_angle(round(yaw))}, pitch {format_signed_angle(round(pitch))}"
    )
    return f"~ {text}" if is_estimated else text


def _create_grid_rows(rows: pd.DataFrame, images: np.ndarray, is_gallery: bool = False) -> list[list[np.ndarray]]:
    """Caption `images` with the subjects and poses of the index `rows`, and wrap them into rows of the sheet."""
    captions = rows[["subject", "pitch", "yaw", "estimated"]].itertuples(index=False)
    cells = []
    for image, (subject, pitch, yaw, is_estimated) in zip(images, captions, strict=True):
        lines = [f"{subject} (gallery)" if is_gallery else subject, _format_pose(pitch, yaw, is_estimated)]
        cells.append(append_caption(resize_square_image(image, _CELL_SIDE), lines, is_gallery))
    return [list(grid_row) for grid_row in batched(cells, _COLUMN_COUNT)]


def write_contact_sheet(prepared: PreparedDataset) -> None:
    """Write `contact-sheet.png` into the directory of `prepared`, unless every image failed."""
    index = prepared.index[prepared.index.failure == ""]
    if index.empty:
        return
    is_gallery = index.role == "gallery" if "role" in index else pd.Series(False, index.index)
    gallery_rows = _sample_evenly(index[is_gallery], _COLUMN_COUNT * _MAX_GALLERY_ROW_COUNT)
    # Shuffling before the stable sort varies the subjects from one pose to the next.
    shuffled_rows = index[~is_gallery].sample(frac=1, random_state=0)
    sorted_rows = shuffled_rows.sort_values(["pitch", "yaw"], ascending=[False, True], kind="stable")
    pose_rows = _sample_evenly(sorted_rows, _COLUMN_COUNT * _MAX_POSE_ROW_COUNT)
    # `mask_slot` is the index of the row's mask in storage, or -1.
    mask_rows = _sample_evenly(index[index.mask_slot >= 0], _COLUMN_COUNT)
    # An equal blend. Halving first avoids overflowing uint8.
    mask_overlays = prepared.read_crops(mask_rows.index) // 2 + prepared.read_masks(mask_rows.index) // 2
    grid = [
        *_create_grid_rows(gallery_rows, prepared.read_crops(gallery_rows.index), is_gallery=True),
        *_create_grid_rows(pose_rows, prepared.read_crops(pose_rows.index)),
        *_create_grid_rows(mask_rows, mask_overlays),
    ]
    write_output(prepared.directory, CONTACT_SHEET_FILE_NAME, encode_image(tile_images(grid), ".png"))
