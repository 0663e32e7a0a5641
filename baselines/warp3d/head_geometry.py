"""The depth map of the mean head, seen from the front in the crop frame, the aligned image that `prepare` stores.

The head is that of the package `synthetic`, which works in millimetres: x is the distance from the plane of symmetry,
the height is measured upward from about the eyes, and the depth grows toward the viewer. Constants here are in
millimetres unless they say otherwise. The results are in pixels of the 128-pixel frame from its top left corner, with
y pointing down.

The results are sampled on the warp's grid, `GRID_SIZE` cells a side over the frame. `column_x` is each grid column's
distance from the plane of symmetry, and `row_heights` each row's height, both in millimetres. A softness is the half
width of a smooth transition.
"""

from typing import NamedTuple

import cv2
import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.synthetic import head as synthetic_head
from m2fpa_bench.synthetic.person import Expression, HeadShape

from .operations import FRAME_CENTRE, GRID_SIZE

# Tuned on the London Set's training subjects, to bring their warped faces closest to their frontal images.
_HEAD_SHAPE = HeadShape(width=76, nose_forward=18, forehead_back=10, chin_forward=-5)
# How far a detector's five landmarks lie in front of the head's own. It marks the front of an eye, and not its socket.
_LANDMARK_DEPTH_OFFSETS = (8, 8, -4, 0, 0)

# The neck is an elliptic cylinder, which shows beside the jaw below this height.
_NECK_TOP_HEIGHT = -40
_NECK_HALF_WIDTH = 0.5 * _HEAD_SHAPE.width + 16 * _HEAD_SHAPE.jaw
_NECK_AXIS_DEPTH = -10
_NECK_DEPTH_RADIUS = 52

_EAR_WIDTH = 8
_EAR_CENTRE_HEIGHT = -16
_EAR_HALF_HEIGHT = 28
_EAR_EDGE_SOFTNESS = 8
# Beyond the head's outline lie the ears and the hair behind them, so the depth falls with this slope.
_OUTSIDE_DEPTH_SLOPE = 1.2

# The depth map is blurred little over the facial features, and more elsewhere. The sigmas are in grid cells.
_FEATURE_BLUR_SIGMA = 0.5
_OUTER_BLUR_SIGMA = 2.5
_FEATURE_HALF_WIDTH = 45
_FEATURE_BOTTOM_HEIGHT = -95
_FEATURE_EDGE_SOFTNESS = 15


class HeadGeometry(NamedTuple):
    """The mean head on the warp's grid, in pixels.

    Attributes:
        points: (GRID_SIZE, GRID_SIZE, 3), the x, y and depth of the surface at each grid cell.
        outline_distance: (GRID_SIZE, GRID_SIZE), the horizontal distance from the head's outline, negative inside.
        landmarks: (5, 3), the eyes, the nose tip and the mouth's corners.
    """

    points: np.ndarray
    outline_distance: np.ndarray
    landmarks: np.ndarray


def _sample_front_surface(
    surface: np.ndarray, column_x: np.ndarray, row_heights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the depth (rows, columns) of the front of the head, and the head's half width (rows, 1).

    `surface` (sections, points, 3) has the head's horizontal cross-sections, from the top down.
    """
    azimuths = synthetic_head.compute_azimuths(synthetic_head.COLUMN_COUNT)
    front_sections = surface[:, (azimuths >= 0) & (azimuths < np.pi / 2)]
    section_half_widths = front_sections[:, -1, 0]
    section_heights = front_sections[:, 0, 1]
    section_depths = np.array([np.interp(column_x, section[:, 0], section[:, 2]) for section in front_sections])
    # `np.interp` needs ascending positions, so the heights are negated.
    depth = np.column_stack([np.interp(-row_heights, -section_heights, column) for column in section_depths.T])
    half_widths = np.interp(-row_heights, -section_heights, section_half_widths, right=0)[:, None]
    return depth, half_widths


def _extend_depth_beyond_head(
    depth: np.ndarray, half_widths: np.ndarray, column_x: np.ndarray, row_heights: np.ndarray
) -> np.ndarray:
    """Add the neck to `depth`, and let the depth fall away beyond both the head and the neck."""
    neck_depth = _NECK_AXIS_DEPTH + _NECK_DEPTH_RADIUS * np.sqrt(np.clip(1 - (column_x / _NECK_HALF_WIDTH) ** 2, 0, 1))
    is_neck = (column_x > half_widths) & (row_heights[:, None] < _NECK_TOP_HEIGHT)
    distance_outside = np.maximum(column_x - np.maximum(half_widths, _NECK_HALF_WIDTH), 0)
    return np.where(is_neck, neck_depth, depth) - _OUTSIDE_DEPTH_SLOPE * distance_outside


def _smooth_depth(depth: np.ndarray, column_x: np.ndarray, row_heights: np.ndarray) -> np.ndarray:
    sharp_depth = cv2.GaussianBlur(depth, (0, 0), _FEATURE_BLUR_SIGMA)
    soft_depth = cv2.GaussianBlur(depth, (0, 0), _OUTER_BLUR_SIGMA)
    distance_inside = np.minimum(_FEATURE_HALF_WIDTH - column_x, row_heights[:, None] - _FEATURE_BOTTOM_HEIGHT)
    feature_mask = synthetic_head.compute_smoothstep(distance_inside, _FEATURE_EDGE_SOFTNESS)
    return soft_depth + (sharp_depth - soft_depth) * feature_mask


def _compute_outline_distance(half_widths: np.ndarray, column_x: np.ndarray, row_heights: np.ndarray) -> np.ndarray:
    """Return the horizontal distance (rows, columns) from the outline of the head with its ears and neck."""
    distance_inside_ear = _EAR_HALF_HEIGHT - abs(row_heights - _EAR_CENTRE_HEIGHT)
    ear_widths = _EAR_WIDTH * synthetic_head.compute_smoothstep(distance_inside_ear, _EAR_EDGE_SOFTNESS)
    neck_half_widths = np.where(row_heights < _NECK_TOP_HEIGHT, _NECK_HALF_WIDTH, 0)
    return column_x - np.maximum(half_widths[:, 0] + ear_widths, neck_half_widths)[:, None]


def compute_head_geometry() -> HeadGeometry:
    """Return the mean head, scaled and shifted as `prepare` would align its frontal photograph."""
    surface = synthetic_head.build_head_surface(_HEAD_SHAPE, Expression())
    landmarks = synthetic_head.compute_landmarks(_HEAD_SHAPE, Expression(), surface) * (1, -1, 1)
    landmarks[:, 2] += _LANDMARK_DEPTH_OFFSETS
    alignment = frame.estimate_alignment(landmarks[:, :2])
    pixels_per_millimetre = frame.get_scale_factor(alignment)
    # The alignment measures from the centre of the first pixel, and the warp from its corner.
    origin_y = alignment[1, 2] + 0.5

    cell_centres = (np.arange(GRID_SIZE) + 0.5) * frame.DEFAULT_SIZE / GRID_SIZE
    column_x = abs(cell_centres - FRAME_CENTRE) / pixels_per_millimetre
    row_heights = (origin_y - cell_centres) / pixels_per_millimetre
    depth, half_widths = _sample_front_surface(surface, column_x, row_heights)
    depth = _extend_depth_beyond_head(depth, half_widths, column_x, row_heights)
    depth = _smooth_depth(depth, column_x, row_heights)
    return HeadGeometry(
        points=np.dstack([*np.meshgrid(cell_centres, cell_centres), depth * pixels_per_millimetre]),
        outline_distance=_compute_outline_distance(half_widths, column_x, row_heights) * pixels_per_millimetre,
        landmarks=landmarks * pixels_per_millimetre + (FRAME_CENTRE, origin_y, 0),
    )
