"""Conversion between two conventions for head rotation. Angle arrays are (N, 3): pitch, yaw and roll, in degrees.

"m2fpa" is this package's convention. Pitch and yaw are the direction of the camera as seen from the head, and roll is
the clockwise rotation of the image. Positive pitch is from above, and with negative yaw the nose points to the image's
left. "aflw" is the convention of AFLW2000: the Euler angles of Rx(pitch) Ry(yaw) Rz(roll). The rows of a rotation
matrix are the image's right, the image's up, and the direction to the camera.
"""

from typing import NamedTuple

import numpy as np

ANGLE_CONVENTIONS = ("m2fpa", "aflw")
_X_AXIS = 0
_Y_AXIS = 1
_Z_AXIS = 2


class AngleColumns(NamedTuple):
    """The three (N,) columns of an angle array: `AngleColumns(*angles.T)`."""

    pitch: np.ndarray
    yaw: np.ndarray
    roll: np.ndarray


def wrap_degrees(degrees: np.ndarray) -> np.ndarray:
    """Wrap `degrees` to the range -180 to 180. An angle in that range is returned exactly."""
    with np.errstate(invalid="ignore"):
        return np.where(abs(degrees) <= 180, degrees, (degrees + 180) % 360 - 180)


def _create_axis_rotations(axis: int, degrees: np.ndarray) -> np.ndarray:
    """Return the (N, 3, 3) matrices that rotate the coordinate system about `axis` by (N,) `degrees`."""
    first_axis = (axis + 1) % 3
    second_axis = (axis + 2) % 3
    radians = np.radians(degrees, dtype=float)
    matrices = np.tile(np.eye(3), (len(radians), 1, 1))
    matrices[:, first_axis, first_axis] = np.cos(radians)
    matrices[:, second_axis, second_axis] = np.cos(radians)
    matrices[:, first_axis, second_axis] = np.sin(radians)
    matrices[:, second_axis, first_axis] = -np.sin(radians)
    return matrices


def _create_rotations_without_roll(pitch: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    """Return the (N, 3, 3) rotation matrices of the "m2fpa" angles `pitch` and `yaw`."""
    return _create_axis_rotations(_X_AXIS, -pitch) @ _create_axis_rotations(_Y_AXIS, -yaw)


def convert_from_aflw(angles: np.ndarray) -> np.ndarray:
    """Convert "aflw" `angles` to "m2fpa" angles. With a nonzero roll, this is more than a change of signs."""
    rotations = (
        _create_axis_rotations(_X_AXIS, angles[:, 0])
        @ _create_axis_rotations(_Y_AXIS, angles[:, 1])
        @ _create_axis_rotations(_Z_AXIS, angles[:, 2])
    )
    camera_directions = rotations[:, 2]
    pitch = np.degrees(np.arcsin(camera_directions[:, 1].clip(-1, 1)))
    yaw = np.degrees(np.arctan2(-camera_directions[:, 0], camera_directions[:, 2]))
    roll_rotations = rotations @ _create_rotations_without_roll(pitch, yaw).swapaxes(1, 2)
    roll = np.degrees(np.arctan2(roll_rotations[:, 0, 1], roll_rotations[:, 0, 0]))
    # Rounding removes floating-point noise, and adding 0.0 turns -0.0 into 0.0.
    return np.column_stack([pitch, yaw, roll]).round(8) + 0.0


def convert_to_aflw(angles: np.ndarray) -> np.ndarray:
    """Convert "m2fpa" `angles` to "aflw" angles. Of the two solutions, return the one with a yaw within ±90 degrees."""
    roll_rotations = _create_axis_rotations(_Z_AXIS, angles[:, 2])
    rotations = roll_rotations @ _create_rotations_without_roll(angles[:, 0], angles[:, 1])
    pitch = np.arctan2(rotations[:, 1, 2], rotations[:, 2, 2])
    yaw = np.arcsin(-rotations[:, 0, 2].clip(-1, 1))
    roll = np.arctan2(rotations[:, 0, 1], rotations[:, 0, 0])
    return np.degrees(np.column_stack([pitch, yaw, roll]))


def convert_to_m2fpa_angles(angles: np.ndarray, convention: str) -> np.ndarray:
    """Convert `angles` from `convention`, one of `ANGLE_CONVENTIONS`, to "m2fpa" angles from -180 to 180.

    A row whose pitch or yaw is not finite becomes all NaN. A roll that is not finite is treated as 0.
    """
    angles = np.where(np.isfinite(angles), angles, (np.nan, np.nan, 0))
    angles[np.isnan(angles).any(axis=1)] = np.nan
    return convert_from_aflw(angles) if convention == "aflw" else wrap_degrees(angles)
