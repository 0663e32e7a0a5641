"""The geometry of a synthetic head.

Every part (head, neck, long hair, ear, wire of the glasses) is a grid of points, (rows, columns, 3). On the first
three, rows run downward, and at the front the columns run toward +x.

Lengths are in millimetres, with the axes of `synthetic.person`: y is 0 at eye level and points up, x points to the
image's right, and z toward the frontal camera. An azimuth is the angle around the vertical axis in radians: 0 at the
nose, and +/-pi at the back. The unnamed numbers are hand-tuned proportions; a comment says what each block shapes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator

from m2fpa_bench.synthetic.person import Expression, HeadShape, TextureParameters

ROW_COUNT = 112
COLUMN_COUNT = 112
_CROWN_Y = 112
# Hair thickens the skull along the directions away from this point.
_SKULL_CENTER = np.array([0, -10, -5], np.float32)
# The long hair covers the back of the head from this azimuth, which lies just behind the ears.
_LONG_HAIR_AZIMUTH = 1.78
_GLASSES_WIRE_RADIUS = 1.6
_GLASSES_Z = 101


class MouthGeometry(NamedTuple):
    """The y of the line between the lips at some x, half the mouth's width, and half the gap between the lips."""

    line_y: np.ndarray
    half_width: float
    half_opening: float


def compute_gaussian(distance: np.ndarray, width: float | np.ndarray) -> np.ndarray:
    """Return exp(-(distance / width)^2). The exponent is clamped, which avoids slow denormal numbers."""
    return np.exp(-np.minimum((distance / width) ** 2, 30))


def compute_smoothstep(value: np.ndarray, softness: float) -> np.ndarray:
    """Return 0 where `value` is below -`softness`, 1 where it is above `softness`, and a cubic ramp between."""
    ramp = np.clip(value / (2 * softness) + 0.5, 0, 1)
    return ramp * ramp * (3 - 2 * ramp)


def compute_azimuths(column_count: int) -> np.ndarray:
    """Return the azimuth of each column of the head's grid, from -pi to pi. The columns are densest on the face."""
    positions = np.linspace(-1, 1, column_count, dtype=np.float32)
    return np.pi * (0.42 * positions + 0.58 * positions**3)


def compute_mouth_geometry(shape: HeadShape, expression: Expression, x: np.ndarray) -> MouthGeometry:
    """Return the mouth's geometry at `x`. A smile widens it and lifts its corners; surprise narrows and lowers it."""
    half_width = shape.mouth_half_width * (1 + 0.16 * expression.smile - 0.14 * expression.surprise)
    corner_lift = (5.5 * expression.smile + 0.3) * np.minimum((x / half_width) ** 2, 1.5)
    return MouthGeometry(
        line_y=-shape.mouth_drop - 3 * expression.surprise + corner_lift,
        half_width=half_width,
        half_opening=3 * expression.smile + 6.5 * expression.surprise,
    )


def compute_height_above_hairline(shape: HeadShape, points: np.ndarray, azimuths: np.ndarray) -> np.ndarray:
    """Return the signed height of each point of the skull above the hairline, (rows, columns). Hair is positive.

    Args:
        shape: The head's parameters.
        points: The skull's grid, (rows, columns, 3).
        azimuths: The azimuth of each column.
    """
    hairline = np.array(
        [  # (azimuth, y)
            (0, shape.hairline_y),  # forehead
            (0.6, shape.hairline_y),
            (0.95, 30),  # temple
            (1.2, 8),
            (1.42, -shape.sideburn_drop),
            (1.52, 14),  # above the ear
            (1.85, 12),
            (2.1, -45),  # behind the ear
            (np.pi, -70),  # nape
        ]
    )
    hairline_y = np.interp(abs(azimuths), hairline[:, 0], hairline[:, 1]).astype(np.float32)
    peak = shape.hair_peak * compute_gaussian(azimuths, 0.35)
    slant = shape.hairline_slope * points[..., 0] * compute_gaussian(azimuths, 0.8)
    return points[..., 1] - hairline_y + (peak + slant)


def build_skull(
    shape: HeadShape, expression: Expression, row_count: int = ROW_COUNT, column_count: int = COLUMN_COUNT
) -> np.ndarray:
    """Return the smooth head without features or hair, float32 (row_count, column_count, 3).

    Each row is a horizontal cross-section, and is nearly an ellipse.
    """
    mouth_y = -shape.mouth_drop
    chin_y = -shape.mouth_drop - shape.chin_drop - 7 * expression.surprise
    cross_sections = np.array(
        [  # (y, half width as a fraction of `shape.width`, z of the front, z of the back)
            (chin_y, 0.0, 62 + shape.chin_forward, 60 + shape.chin_forward),
            (chin_y + 2, 0.24 * shape.jaw, 76 + shape.chin_forward, 42),
            (chin_y + 9, 0.46 * shape.jaw, 84 + shape.chin_forward, 18),
            (chin_y + 24, 0.78 * shape.jaw, 86 + 0.7 * shape.chin_forward, -14),
            (mouth_y, shape.jaw, 89 + 0.3 * shape.chin_forward, -50),
            (-35, 0.62 + 0.41 * shape.jaw, 88, -82),
            (0, 1.0, 87, -97),
            (25, 1.01, 89, -101),
            (60, 0.95, 81 - shape.forehead_back, -96),
            (88, 0.73, 59 - shape.forehead_back, -78),
            (104, 0.43, 31 - shape.forehead_back, -52),
            (110.5, 0.18, 8, -29),
            (_CROWN_Y, 0.0, -10, -11),
        ]
    )
    # The rows are spaced unevenly, so that 64% of them lie between the forehead and the lower lip.
    row_fractions = [0, 0.04, 0.2, 0.84, 0.96, 1]
    y_at_fractions = [_CROWN_Y, 106, 45, mouth_y - 20, chin_y + 3, chin_y]
    row_y = np.interp(np.linspace(0, 1, row_count), row_fractions, y_at_fractions)
    row_sections = PchipInterpolator(cross_sections[:, 0], cross_sections[:, 1:])(row_y)
    width_fraction, front_z, back_z = row_sections.T[..., None].astype(np.float32)

    azimuths = compute_azimuths(column_count)
    cosines = np.cos(azimuths)
    depth_fraction = np.where(cosines > 0, 1 - (1 - cosines) ** 1.3, cosines)  # The face is flatter than an ellipse.
    x = shape.width * width_fraction * np.sin(azimuths)
    z = (front_z + back_z) / 2 + (front_z - back_z) / 2 * depth_fraction
    return np.stack([x, np.broadcast_to(row_y[:, None], x.shape), z], axis=-1).astype(np.float32)


def _compute_nose_relief(shape: HeadShape, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the nose's protrusion along z at each point (x, y) of the skull's grid."""
    tip_y = -shape.nose_drop
    # The ridge's protrusion as a fraction of `shape.nose_forward`, from below the nostrils to above the brows.
    ridge_y = [-300, tip_y - 13, tip_y - 8, tip_y - 4, tip_y + 1, tip_y / 2, 3, 16, 300]
    bridge = shape.nose_bridge_prominence
    ridge_fractions = [0, 0, 0.42, 0.88, 1, 0.36 + 0.5 * bridge, 0.3 * bridge, 0, 0]
    ridge_half_width = np.interp(y, [tip_y, 0], [0.72 * shape.nose_half_width, 7.5])
    ridge = PchipInterpolator(ridge_y, ridge_fractions)(y[:, :1]) * compute_gaussian(x, ridge_half_width)
    # The wings of the nostrils, on either side of the tip.
    wings = 0.36 * compute_gaussian(abs(x) - 0.72 * shape.nose_half_width, 6) * compute_gaussian(y - tip_y + 3, 6.5)
    return shape.nose_forward * (ridge**2 + wings**2) ** 0.5


def _compute_face_relief(shape: HeadShape, expression: Expression, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the protrusion of all facial features along z at each point (x, y) of the skull's grid.

    Each feature is an amplitude times a Gaussian in x and a Gaussian in y, of the given centres and widths.
    """
    abs_x = abs(x)
    sockets = shape.eye_socket_depth * compute_gaussian(abs_x - shape.eye_x + 4, 19) * compute_gaussian(y - 1, 13)
    eyeballs = 4 * compute_gaussian(abs_x - shape.eye_x, 12) * compute_gaussian(y, 7)
    brow_ridges = 2.5 * compute_gaussian(abs_x - 28, 24) * compute_gaussian(y - 19, 8)
    cheek_amplitude = shape.cheek_protrusion + 3 * expression.smile
    cheeks = cheek_amplitude * compute_gaussian(abs_x - 45, 18) * compute_gaussian(y + 30, 17)

    mouth = compute_mouth_geometry(shape, expression, x)
    mouth_dy = y - mouth.line_y
    distance_from_lip_center = abs(mouth_dy) - mouth.half_opening - 0.5 * shape.lip_thickness
    lips = compute_gaussian(distance_from_lip_center, 0.6 * shape.lip_thickness) * (1.5 + 0.33 * shape.lip_thickness)
    mouth_cavity = 0.6 * mouth.half_opening * compute_gaussian(mouth_dy, mouth.half_opening + 1)
    dental_arch = 3.5 * compute_gaussian(x, 26) * compute_gaussian(mouth_dy, 19)
    chin = 4 * compute_gaussian(x, 19) * compute_gaussian(mouth_dy + 0.75 * shape.chin_drop, 11)

    relief = _compute_nose_relief(shape, x, y)
    relief -= sockets
    relief += eyeballs + brow_ridges
    relief += cheeks
    relief += (lips - mouth_cavity) * compute_gaussian(x, 0.85 * mouth.half_width)
    return relief + dental_arch + chin


def build_head_surface(shape: HeadShape, expression: Expression) -> np.ndarray:
    """Return the skull with its facial features and the hair's thickness, float32 (ROW_COUNT, COLUMN_COUNT, 3)."""
    points = build_skull(shape, expression)
    azimuths = compute_azimuths(COLUMN_COUNT)
    outward_directions = points - _SKULL_CENTER
    outward_directions /= np.linalg.norm(outward_directions, axis=-1, keepdims=True)
    # The hair reaches its full thickness 28 mm above the hairline.
    hair_thickness = shape.hair_thickness * compute_smoothstep(
        compute_height_above_hairline(shape, points, azimuths) - 12, 16
    )
    front_weight = compute_smoothstep(np.cos(azimuths) - 0.2, 0.2)
    points[..., 2] += _compute_face_relief(shape, expression, points[..., 0], points[..., 1]) * front_weight
    return points + outward_directions * hair_thickness[..., None].astype(np.float32)


def compute_landmarks(shape: HeadShape, expression: Expression, surface: np.ndarray) -> np.ndarray:
    """Return the eyes, the nose tip and the mouth corners, (5, 3), on the `surface` from `build_head_surface`."""
    corner_x = compute_mouth_geometry(shape, expression, np.zeros(1)).half_width
    corner_y = float(compute_mouth_geometry(shape, expression, np.array([corner_x])).line_y[0])
    landmarks_xy = np.array(
        [(-shape.eye_x, 0), (shape.eye_x, 0), (0, -shape.nose_drop), (-corner_x, corner_y), (corner_x, corner_y)]
    )
    # Each landmark takes the z of the nearest grid point on the face, which is the middle half of the columns.
    face_points = surface[:, COLUMN_COUNT // 4 : -COLUMN_COUNT // 4].reshape(-1, 3)
    nearest_indices = ((face_points[:, :2] - landmarks_xy[:, None]) ** 2).sum(axis=-1).argmin(axis=1)
    return np.column_stack([landmarks_xy, face_points[nearest_indices, 2]])


def _build_vertical_tube(ellipses: Sequence[Sequence[float]], azimuths: np.ndarray, row_count: int) -> np.ndarray:
    """Return a smooth tube through horizontal `ellipses`, each (y, half width, half depth, centre z), from the top."""
    row_ellipses = PchipInterpolator(np.linspace(0, 1, len(ellipses)), ellipses)(np.linspace(0, 1, row_count))
    y, half_width, half_depth, center_z = row_ellipses.T[..., None]
    x = half_width * np.sin(azimuths)
    z = center_z + half_depth * np.cos(azimuths)
    return np.stack(np.broadcast_arrays(x, y, z), axis=-1)


def build_neck(shape: HeadShape) -> np.ndarray:
    """Return the grid of the neck and the shoulders."""
    half_width = 0.5 * shape.width + 16 * shape.jaw
    ellipses = [  # (y, half width, half depth, centre z)
        (-30, half_width + 6, 58, -12),  # inside the skull
        (-95, half_width, 52, -10),
        (-140, half_width + 2, 53, -17),
        (-170, 95, 68, -26),  # collar
        (-205, 190, 92, -30),  # shoulders
        (-340, 215, 110, -25),  # chest
    ]
    return _build_vertical_tube(ellipses, np.linspace(-np.pi, np.pi, 33), row_count=24)


def build_long_hair(shape: HeadShape) -> np.ndarray:
    """Return the grid of the hair that hangs behind the ears."""
    half_width = shape.width + shape.hair_thickness
    half_depth = 96 + shape.hair_thickness
    ellipses = [  # (y, half width, half depth, centre z)
        (75, 0.78 * half_width, 0.76 * half_depth, -8),
        (25, half_width + 2, half_depth + 1, -7),
        (-25, half_width + 3, half_depth, -7),
        (-40 - shape.hair_length, half_width - 3, half_depth - 12, -12),
    ]
    azimuths = np.linspace(_LONG_HAIR_AZIMUTH, 2 * np.pi - _LONG_HAIR_AZIMUTH, 33)
    return _build_vertical_tube(ellipses, azimuths, row_count=16)


def build_ear(shape: HeadShape, x_sign: int) -> np.ndarray:
    """Return the grid of the ear on the side `x_sign`, -1 or 1: a disc whose rows run from its centre to its rim."""
    radii = np.linspace(0, 1, 10)[:, None]
    angles = np.linspace(0, 2 * np.pi, 25)
    upward = shape.ear_half_height * radii * np.cos(angles)
    # The outline is 55% as wide as it is tall, is wider at the top, and leans backward.
    outline = radii * np.sin(angles) * (1 + 0.25 * np.cos(angles))
    backward = 0.55 * shape.ear_half_height * (outline + 0.8) + 0.15 * upward
    # The rim is a ridge of 5 mm at 80% of the radius.
    outward = 5 * compute_gaussian(radii - 0.8, 0.22) + backward * np.sin(shape.ear_angle) + 0.1 * upward
    x = x_sign * (0.95 * shape.width + outward)
    y = upward - 16
    z = -2 - backward * np.cos(shape.ear_angle)
    return np.stack([x, y, z], axis=-1)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _build_wire(polyline: np.ndarray) -> np.ndarray:
    """Return a hexagonal tube along `polyline`, (N, 3)."""
    tangents = np.gradient(polyline, axis=0)
    normals = np.cross(tangents, (0.31, 0.52, 0.79))  # An arbitrary direction, to which no tangent is parallel.
    binormals = np.cross(tangents, normals)
    angles = np.linspace(0, 2 * np.pi, 7)[:, None]
    offsets = _normalize_rows(normals)[:, None] * np.cos(angles) + _normalize_rows(binormals)[:, None] * np.sin(angles)
    return polyline[:, None] + _GLASSES_WIRE_RADIUS * offsets


def build_glasses(shape: HeadShape, texture: TextureParameters) -> list[np.ndarray]:
    """Return the grids of a pair of glasses: two rims, two arms and the bridge."""
    # A rim is a superellipse, which curves back toward the temple.
    angles = np.linspace(0, 2 * np.pi, 33)
    lens_center_x = shape.eye_x + 2
    x = lens_center_x + texture.lens_half_width * np.sign(np.cos(angles)) * abs(np.cos(angles)) ** 0.7
    y = texture.lens_half_height * np.sign(np.sin(angles)) * abs(np.sin(angles)) ** 0.7 - 2
    rim = np.column_stack([x, y, _GLASSES_Z - x**2 / 330])
    # An arm runs from the rim's outer edge, along the temple, to the ear.
    arm = np.array([rim[1], (0.9 * shape.width, 4, 72), (shape.width + 1, 6, 30), (shape.width + 2, 7, -12)])
    inner_x = lens_center_x - texture.lens_half_width
    bridge = np.array([(-inner_x, 3, _GLASSES_Z), (0, 6, _GLASSES_Z + 2), (inner_x, 3, _GLASSES_Z)])
    reflection = (-1, 1, 1)
    return [_build_wire(polyline) for polyline in (rim, rim * reflection, arm, arm * reflection, bridge)]
