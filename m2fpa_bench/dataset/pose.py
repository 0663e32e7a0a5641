"""Head poses in M2FPA's sign convention, the pose grids of the datasets, and formatting and parsing of angles.

A pose grid is the named set of poses at which a dataset was photographed. `protocols/poses.toml` defines the grids.
"""

import math
import tomllib
from collections.abc import Collection, Mapping
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from typing import NamedTuple

import numpy as np

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.numbers import parse_number


class Pose(NamedTuple):
    """The direction of the camera as seen from the head, in degrees.

    Attributes:
        pitch: Positive if the camera is above the head.
        yaw: Negative if the nose points to the image's left.
    """

    pitch: float
    yaw: float


def get_protocols_directory() -> Traversable:
    """Return the installed `protocols` directory of data files."""
    return resources.files("m2fpa_bench.protocols")


def _expand_grid_row(row: Mapping[str, float]) -> list[Pose]:
    """Return the poses at the `pitch` of `row`, with yaws from its `first` to its `last` in steps of its `step`."""
    yaw_count = round((row["last"] - row["first"]) / row["step"]) + 1
    return [Pose(float(row["pitch"]), float(row["first"] + row["step"] * index)) for index in range(yaw_count)]


@cache
def load_pose_grids() -> dict[str, list[list[Pose]]]:
    """Return the pose grids by name. A grid has one row per pitch, in descending order, with ascending yaws."""
    definitions = tomllib.loads((get_protocols_directory() / "poses.toml").read_text())
    return {name: [_expand_grid_row(row) for row in rows] for name, rows in definitions.items()}


def list_grid_poses(grid_name: str) -> list[Pose]:
    """Return all poses of the grid `grid_name`, row by row."""
    return [pose for row in load_pose_grids()[grid_name] for pose in row]


def compute_camera_axes(pose: Pose) -> np.ndarray:
    """Return the (3, 3) axes of an orthographic camera at `pose`, in head coordinates.

    The rows are the image's right, the image's down, and the direction to the camera. In head coordinates, x is the
    right of a frontal image, y is up, and z is the direction in which the face looks.
    """
    pitch, yaw = np.radians(pose)
    right = np.array([np.cos(yaw), 0, np.sin(yaw)])
    down = np.array([-np.sin(yaw) * np.sin(pitch), -np.cos(pitch), np.cos(yaw) * np.sin(pitch)])
    to_camera = np.array([-np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)])
    return np.array([right, down, to_camera])


def convert_pan_tilt_to_camera_angles(angles: np.ndarray) -> np.ndarray:
    """Convert the rotation of a head that panned and then tilted, as in Pointing'04, to the angles of a `Pose`.

    `angles` is (N, 2), tilt and pan in degrees, already with the signs of a `Pose`. The result is (N, 2), pitch and yaw
    in degrees. The two differ only where the rotation is about both axes.
    """
    tilt, pan = np.radians(angles).T
    lateral = np.sin(pan)
    vertical = np.cos(pan) * np.sin(tilt)
    forward = np.cos(pan) * np.cos(tilt)
    # Rounding removes floating-point noise, and adding 0.0 turns -0.0 into 0.0.
    return np.degrees(np.column_stack([np.arcsin(vertical), np.arctan2(lateral, forward)])).round(6) + 0.0


def format_signed_angle(angle: float) -> str:
    """Format `angle` as `+30`, `-22.5` or `0`, and NaN as `unknown`."""
    if math.isnan(angle):
        return "unknown"
    return f"{angle:+g}" if angle else "0"


def format_absolute_angle(angle: float) -> str:
    """Format the magnitude of `angle` as `±30` or `0`, and NaN as `unknown`."""
    if math.isnan(angle):
        return "unknown"
    return f"±{abs(angle):g}" if angle else "0"


def parse_angle(value: str | float, valid_angles: Collection[float], angle_name: str = "pitch") -> float:
    """Return the angle in degrees that a user entered, or raise a UserError if it is not among `valid_angles`.

    Args:
        value: A number, or text such as `+30` or `22,5°`.
        valid_angles: The choices, which the error message lists.
        angle_name: "pitch" or "yaw", for that message.
    """
    angle = parse_number(str(value)) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
    if math.isnan(angle) or angle not in valid_angles:
        choices = ", ".join(format_signed_angle(choice) for choice in sorted(valid_angles) if not math.isnan(choice))
        raise UserError(f"There is no {angle_name} {value}. The valid angles, in degrees, are: {choices or 'none'}.")
    return angle
