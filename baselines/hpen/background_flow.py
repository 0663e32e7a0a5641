"""The warp of the hair and the background, which lie outside the 3-D head and so have no depth.

Each pixel beside the frontal head keeps its offset from the head's outline: it is sampled at the same offset from the
outline in the input. Coordinates are pixels of the 128-pixel crop frame, the aligned square image that `prepare`
stores. A row is a row of pixels of the frontal view.
"""

import numpy as np
from scipy import ndimage

from m2fpa_bench.core import frame

from ..morphable.image_operations import PIXEL_COORDINATES, compute_ramp

_LEFT = -1
_RIGHT = 1
# The outline of each row is the outermost vertex in this many rows around it.
_OUTLINE_WINDOW_ROWS = 5
_SHIFT_SMOOTHING_SIGMA = 3
# Between these columns, the left side's shift blends into the right side's. This shows above and below the head.
_BLEND_COLUMNS = (40, 88)


def _compute_outline_extents(outward_x: np.ndarray, vertex_rows: np.ndarray, head_rows: np.ndarray) -> np.ndarray:
    """Return, for each of `head_rows`, the largest `outward_x` of the vertices in it and in the rows nearby.

    `outward_x` is each vertex's x, negated for the left side so that it grows away from the head's middle.
    """
    row_maxima = ndimage.maximum(outward_x, vertex_rows, head_rows)
    return ndimage.maximum_filter1d(row_maxima, _OUTLINE_WINDOW_ROWS)


def _compute_outline_shifts(
    input_points: np.ndarray, frontal_points: np.ndarray, omitted_mask: np.ndarray, direction: int
) -> np.ndarray:
    """Return (128, 1, 2): for each frontal row, the shift from its end to the outermost of its vertices in the input.

    `direction` is `_LEFT` or `_RIGHT`, and chooses the end. Rows outside the head get the nearest row's shift.
    """
    vertex_rows = frontal_points[:, 1].round().astype(int)
    vertex_indices = np.flatnonzero((vertex_rows >= 0) & (vertex_rows < frame.DEFAULT_SIZE))
    outermost_first = vertex_indices[np.argsort(-direction * input_points[vertex_indices, 0], kind="stable")]
    head_rows, first_occurrences = np.unique(vertex_rows[outermost_first], return_index=True)
    outermost_vertices = outermost_first[first_occurrences]

    input_extents = _compute_outline_extents(direction * input_points[:, 0], vertex_rows, head_rows)
    frontal_extents = _compute_outline_extents(direction * frontal_points[:, 0], vertex_rows, head_rows)
    omitted_widths = omitted_mask[head_rows, frame.DEFAULT_SIZE // 2 :: direction].sum(axis=1)
    x_shifts = direction * (input_extents - frontal_extents + omitted_widths)
    y_shifts = (input_points - frontal_points)[outermost_vertices, 1]

    all_rows = np.arange(frame.DEFAULT_SIZE)
    shifts = [np.interp(all_rows, head_rows, x_shifts), np.interp(all_rows, head_rows, y_shifts)]
    return ndimage.gaussian_filter1d(shifts, _SHIFT_SMOOTHING_SIGMA, mode="nearest").T[:, None]


def compute_background_coordinates(
    input_vertices: np.ndarray, frontal_vertices: np.ndarray, omitted_mask: np.ndarray, relative_scale: float
) -> np.ndarray:
    """Return (128, 128, 2): the x and y in the input at which each frontal pixel's background is sampled.

    Args:
        input_vertices: (vertex count, 3), the head projected into the input.
        frontal_vertices: (vertex count, 3), the head projected into the frontal view.
        omitted_mask: (128, 128), the part of the frontal head that is not drawn, and so moves its outline inward.
        relative_scale: The head's size in the input, divided by its size in the frontal view.
    """
    input_points = input_vertices[:, :2] / relative_scale
    frontal_points = frontal_vertices[:, :2]
    left_shifts = _compute_outline_shifts(input_points, frontal_points, omitted_mask, _LEFT)
    right_shifts = _compute_outline_shifts(input_points, frontal_points, omitted_mask, _RIGHT)
    right_weight = compute_ramp(PIXEL_COORDINATES[..., :1], *_BLEND_COLUMNS)
    coordinates = PIXEL_COORDINATES + left_shifts + (right_shifts - left_shifts) * right_weight
    return (relative_scale * coordinates).astype(np.float32)
