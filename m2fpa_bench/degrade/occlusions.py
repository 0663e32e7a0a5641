"""Degradations that occlude the face: a surgical mask and sunglasses.

Both are 3D shapes on a mean head. That head is rotated to the face's pose, projected orthographically, and fitted to
the face's five landmarks (the eyes, the nose tip and the mouth corners).

A frame is an aligned, square face crop: uint8 RGB of shape (side, side, 3). Head coordinates are in millimetres from
the point between the eyes: x to the image's right, y up, and z forward. A parameter `side` is -1 for the image's left,
and 1 for its right.

A `pose` is the camera's direction from the head. Positive pitch is from above, and with negative yaw the nose points to
the image's left.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from m2fpa_bench.dataset.pose import Pose, compute_camera_axes

MEAN_HEAD_LANDMARKS = np.array([(-31.5, 0, 0), (31.5, 0, 0), (0, -36, 30), (-25, -71, 6), (25, -71, 6)])
_SIDES = (-1, 1)
# `points @ _TO_COMPLEX` turns (x, y) into x + iy, where a similarity transform is one multiplication.
_TO_COMPLEX = np.array([1, 1j])
# OpenCV draws at fixed-point coordinates that have this many fractional bits.
_SUBPIXEL_BITS = 4

# The mask's surface: at each height (y), its depth (z) at the centre and its half width (x).
_MASK_HEIGHTS = (-122, -112, -90, -70, -36, 0)
_MASK_DEPTHS = (-4, 20, 31, 37, 43, 22)
_MASK_HALF_WIDTHS = (26, 40, 58, 66, 71, 72)
_MASK_EDGE_DEPTH = -48
_MOUTH_HEIGHT = -71
# The pleats are the rows of the mask's grid.
_PLEAT_COUNT = 7
_MASK_COLUMN_COUNT = 13
# The top edge falls by this fraction from the nose to the cheeks, and the bottom edge rises by this many millimetres.
_TOP_EDGE_FALL = 0.25
_BOTTOM_EDGE_RISE = 20
_AMBIENT_LIGHT = 0.72
_DIFFUSE_LIGHT = 0.28
_ALTERNATE_PLEAT_DARKENING = 0.05
# Where the upper and the lower strap end, at the ear on the image's right.
_STRAP_ENDS = np.array([(74, 0, -88), (74, -45, -88)])
_STRAP_WIDTH = 2
_MASK_COLOR = np.array([150, 195, 225])
_STRAP_COLOR = (235, 235, 235)

# The sunglasses. A lens is a superellipse on a parabola that bends back toward the temple.
_LENS_POINT_COUNT = 24
_LENS_EXPONENT = 0.7
_LENS_CENTER_X = 35
_LENS_CENTER_Y = -3
_LENS_HALF_WIDTH = 27
_LENS_HALF_HEIGHT = 19
_LENS_DEPTH = 21
_LENS_BEND_DIVISOR = 200
_BRIDGE_POINTS = np.array([(-9, 6, 21), (0, 8, 22), (9, 6, 21)])
_RIGHT_ARM_POINTS = np.array([(61, 7, 2), (70, 7, -8), (75, 2, -90)])
_RIM_WIDTH = 2
_BRIDGE_WIDTH = 3
_ARM_WIDTH = 4
_RIM_COLOR = (20, 18, 18)
_GAMMA = 2.2

# A strap, arm or lens is drawn if its side's facing cosine is above its limit. That is the cosine of the angle
# between that side's outward direction and the camera's (`_HeadProjection.get_facing_cosine`).
_MIN_STRAP_FACING_COSINE = 0.15
_MIN_ARM_FACING_COSINE = -0.15
_MIN_LENS_FACING_COSINE = -0.9  # In profile, the nose hides the far lens.


class _HeadProjection(NamedTuple):
    """The mean head as the camera sees it.

    Attributes:
        project: Maps head coordinates (..., 3) to OpenCV's fixed-point image coordinates (..., 2).
        camera_direction: The unit vector from the head toward the camera.
        pixels_per_mm: The scale of the projection.
    """

    project: Callable[[np.ndarray], np.ndarray]
    camera_direction: np.ndarray
    pixels_per_mm: float

    def get_facing_cosine(self, side: int) -> float:
        """Return how far `side` of the head faces the camera, from -1 (away from it) to 1."""
        return side * self.camera_direction[0]

    def draw_line(
        self, image: np.ndarray, points: np.ndarray, color: tuple[int, ...], width_mm: float, is_closed: bool = False
    ) -> None:
        """Draw a polyline through the head coordinates `points` onto `image`, in place."""
        thickness = max(1, round(width_mm * self.pixels_per_mm))
        cv2.polylines(image, [self.project(points)], is_closed, color, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)


def draw_face_mask(
    frame: np.ndarray, rng: np.random.Generator, level: float, pose: np.ndarray, landmarks: np.ndarray
) -> np.ndarray:
    """Return a copy of `frame` in which the face wears a surgical mask.

    Args:
        frame: The face crop.
        rng: Unused; every degradation takes one.
        level: The height of the mask's top edge above the mouth, in millimetres.
        pose: (pitch, yaw) in degrees.
        landmarks: (5, 2) pixel coordinates in `frame`.
    """
    head = _fit_head(pose, landmarks)
    image = frame.copy()
    vertices = _build_mask_vertices(level)
    for side, edge in ((-1, vertices[:, 0]), (1, vertices[:, -1])):
        if head.get_facing_cosine(side) > _MIN_STRAP_FACING_COSINE:
            for corner, strap_end in zip((edge[0], edge[-1]), _STRAP_ENDS * (side, 1, 1), strict=True):
                head.draw_line(image, np.array([corner, strap_end]), _STRAP_COLOR, _STRAP_WIDTH)

    quads = np.stack([vertices[:-1, :-1], vertices[1:, :-1], vertices[1:, 1:], vertices[:-1, 1:]], 2)
    normals = np.cross(quads[:, :, 2] - quads[:, :, 0], quads[:, :, 3] - quads[:, :, 1])
    view_cosines = normals @ head.camera_direction / np.linalg.norm(normals, axis=-1)
    pleat_factors = 1 - _ALTERNATE_PLEAT_DARKENING * (np.arange(_PLEAT_COUNT)[:, None] % 2)
    shades = (_AMBIENT_LIGHT + _DIFFUSE_LIGHT * view_cosines) * pleat_factors
    is_visible = view_cosines > 0
    for corners, shade in zip(head.project(quads[is_visible]), shades[is_visible], strict=True):
        cv2.fillConvexPoly(image, corners, (shade * _MASK_COLOR).tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)
    return image


def draw_sunglasses(
    frame: np.ndarray, rng: np.random.Generator, level: float, pose: np.ndarray, landmarks: np.ndarray
) -> np.ndarray:
    """Return a copy of `frame` in which the face wears sunglasses.

    Args:
        frame: The face crop.
        rng: Unused; every degradation takes one.
        level: The percentage of light that a lens blocks.
        pose: (pitch, yaw) in degrees.
        landmarks: (5, 2) pixel coordinates in `frame`.
    """
    head = _fit_head(pose, landmarks)
    outlines = [_build_lens_outline(side) for side in _SIDES if head.get_facing_cosine(side) > _MIN_LENS_FACING_COSINE]
    lens_mask = np.zeros(frame.shape[:2], np.uint8)
    for outline in outlines:
        cv2.fillConvexPoly(lens_mask, cv2.convexHull(head.project(outline)), (255,), cv2.LINE_AA, _SUBPIXEL_BITS)
    # Light passes a lens twice, to the eye and back, and pixel values are gamma-encoded.
    transmittance = (1 - level / 100) ** (2 / _GAMMA)
    image = (frame * (1 - lens_mask[..., None] * np.float32((1 - transmittance) / 255))).round().astype(np.uint8)

    for outline in outlines:
        head.draw_line(image, outline, _RIM_COLOR, _RIM_WIDTH, is_closed=True)
    head.draw_line(image, _BRIDGE_POINTS, _RIM_COLOR, _BRIDGE_WIDTH)
    for side in _SIDES:
        if head.get_facing_cosine(side) > _MIN_ARM_FACING_COSINE:
            head.draw_line(image, _RIGHT_ARM_POINTS * (side, 1, 1), _RIM_COLOR, _ARM_WIDTH)
    return image


def _fit_head(pose: np.ndarray, landmarks: np.ndarray) -> _HeadProjection:
    """Rotate the mean head to `pose`, and fit it to `landmarks` by a least-squares similarity transform."""
    camera_axes = compute_camera_axes(Pose(*pose))
    head_points = MEAN_HEAD_LANDMARKS @ camera_axes[:2].T @ _TO_COMPLEX
    image_points = landmarks @ _TO_COMPLEX
    centered_points = head_points - head_points.mean()
    similarity = np.vdot(centered_points, image_points - image_points.mean()) / np.vdot(
        centered_points, centered_points
    )

    def project_points(points: np.ndarray) -> np.ndarray:
        pixels = (points @ camera_axes[:2].T @ _TO_COMPLEX - head_points.mean()) * similarity + image_points.mean()
        fixed_point = pixels * 2**_SUBPIXEL_BITS
        return np.stack([fixed_point.real, fixed_point.imag], -1).round().astype(np.int32)

    return _HeadProjection(project_points, camera_axes[2], float(abs(similarity)))


def _build_mask_vertices(height_above_mouth: float) -> np.ndarray:
    """Return the mask's grid as (pleats + 1, columns, 3), from the top edge to under the chin."""
    angles = np.linspace(-np.pi / 2, np.pi / 2, _MASK_COLUMN_COUNT)
    row_fractions = np.linspace(0, 1, _PLEAT_COUNT + 1)[:, None]
    distance_from_center = abs(np.sin(angles))
    top = _MOUTH_HEIGHT + height_above_mouth * (1 - _TOP_EDGE_FALL * distance_from_center)
    bottom = _MASK_HEIGHTS[0] + _BOTTOM_EDGE_RISE * distance_from_center**4
    y = top + (bottom - top) * row_fractions
    x = np.interp(y, _MASK_HEIGHTS, _MASK_HALF_WIDTHS) * np.sin(angles)
    z = _MASK_EDGE_DEPTH + (np.interp(y, _MASK_HEIGHTS, _MASK_DEPTHS) - _MASK_EDGE_DEPTH) * np.cos(angles)
    return np.stack([x, y, z], -1)


def _build_lens_outline(side: int) -> np.ndarray:
    """Return the outline of one lens as (points, 3)."""
    angles = np.linspace(0, 2 * np.pi, _LENS_POINT_COUNT, endpoint=False)
    unit_x = np.sign(np.cos(angles)) * abs(np.cos(angles)) ** _LENS_EXPONENT
    unit_y = np.sign(np.sin(angles)) * abs(np.sin(angles)) ** _LENS_EXPONENT
    x = _LENS_CENTER_X + _LENS_HALF_WIDTH * unit_x
    y = _LENS_CENTER_Y + _LENS_HALF_HEIGHT * unit_y
    z = _LENS_DEPTH - x**2 / _LENS_BEND_DIVISOR
    return np.column_stack([side * x, y, z])
