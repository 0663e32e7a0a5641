"""Scaled orthographic cameras, which project the 3-D head model into the 128-pixel crop frame.

The crop frame is the aligned square image that `prepare` stores, and its template is where a frontal face's five
landmarks lie in it. Model coordinates have x to the right, y down, and z toward the viewer of the frontal head.

The model's unit is the centimetre. The five landmarks are the eyes, the nose tip and the mouth's corners. Positive
pitch is a view from above, and with positive yaw the nose points to the image's right.
"""

from typing import NamedTuple

import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.dataset import pose as pose_geometry
from m2fpa_bench.dataset.pose import Pose

from .image_operations import compute_ramp
from .landmarks import reduce_to_five_landmarks

_PROCRUSTES_ITERATIONS = 8
_MIN_AXIS_LENGTH = 1e-9
# In degrees. An estimated angle up to the first value is left in the frontal view, because the estimates of truly
# frontal photographs scatter as much. From the second value on, it is removed entirely.
_PITCH_REMOVAL_RANGE = (10, 25)
_YAW_REMOVAL_RANGE = (6, 15)
# Over this range of degrees from frontal, the head model's landmarks replace the detector's in the alignment.
_MODEL_LANDMARK_RANGE = (10, 25)


class Camera(NamedTuple):
    """A scaled orthographic camera.

    Attributes:
        scale: Pixels for each unit of the model.
        rotation: (3, 3), whose rows are the image's right, the image's down, and the direction to the camera.
        shift: (3,), in pixels, added after the rotation and the scaling.
    """

    scale: float
    rotation: np.ndarray
    shift: np.ndarray

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return (N, 3): each of `points` (N, 3) as x and y in pixels, and a z that grows toward the camera."""
        return points @ (self.scale * self.rotation.T).astype(points.dtype) + self.shift.astype(points.dtype)

    @property
    def pose(self) -> Pose:
        """The pitch and yaw, in degrees, at which this camera sees the head."""
        x, y, z = self.rotation[2]
        return Pose(float(np.degrees(np.arcsin(-y))), float(np.degrees(np.arctan2(-x, z))))


def compute_pose_rotation(pose: Pose) -> np.ndarray:
    """Return the `Camera.rotation` that sees the head at `pose`."""
    # `dataset.pose` has y pointing up.
    return pose_geometry.compute_camera_axes(pose) * (1, -1, 1)


def estimate_camera(model_points: np.ndarray, image_points: np.ndarray) -> Camera:
    """Return the camera that projects `model_points` (N, 3) closest to `image_points` (N, 2), by least squares.

    Procrustes analysis needs the depths of the image points, so each iteration takes them from the previous one's
    camera. The first takes them from an affine fit.
    """
    model_centre = model_points.mean(axis=0)
    image_centre = image_points.mean(axis=0)
    centred_model = model_points - model_centre
    centred_image = image_points - image_centre
    x_axis, y_axis = np.linalg.lstsq(centred_model, centred_image)[0].T
    depth_axis = np.cross(x_axis, y_axis) / max(np.linalg.norm(x_axis), np.linalg.norm(y_axis), _MIN_AXIS_LENGTH)
    for _ in range(_PROCRUSTES_ITERATIONS):
        image_with_depth = np.column_stack([centred_image, centred_model @ depth_axis])
        left_vectors, singular_values, right_vectors = np.linalg.svd(image_with_depth.T @ centred_model)
        # The sign of the last axis rules out a reflection.
        axis_signs = (1, 1, np.linalg.det(left_vectors @ right_vectors))
        rotation = (left_vectors * axis_signs) @ right_vectors
        scale = singular_values.sum() / (centred_model**2).sum()
        depth_axis = scale * rotation[2]
    return Camera(scale, rotation, np.append(image_centre, 0) - scale * rotation @ model_centre)


def _compute_remaining_angle(angle: float, removal_range: tuple[int, int]) -> float:
    """Return the part of `angle` that the frontal view keeps: all of a small one, falling to 0 over the range."""
    start, end = removal_range
    return np.interp(angle, (-end, -start, start, end), (0, -start, start, 0))


def compute_frontal_camera(input_camera: Camera, model_landmarks: np.ndarray, five_landmarks: np.ndarray) -> Camera:
    """Return the camera of the frontal view, which puts the five landmarks on the frame's template.

    Args:
        input_camera: The camera that was fitted to the input image.
        model_landmarks: (68, 3), the landmarks of the fitted head.
        five_landmarks: (5, 2), the face detector's landmarks in the input image. They get their depths from the head.
    """
    remaining_pose = Pose(
        _compute_remaining_angle(input_camera.pose.pitch, _PITCH_REMOVAL_RANGE),
        _compute_remaining_angle(input_camera.pose.yaw, _YAW_REMOVAL_RANGE),
    )
    remaining_rotation = compute_pose_rotation(remaining_pose)

    depths = reduce_to_five_landmarks(input_camera.project_points(model_landmarks))[:, 2]
    detected_in_image = np.column_stack([five_landmarks, depths])
    detected_in_model = (detected_in_image - input_camera.shift) @ input_camera.rotation / input_camera.scale
    # The further the head is turned, the worse the detector's landmarks predict those of the frontal view.
    degrees_from_frontal = np.degrees(np.arccos(input_camera.rotation[2, 2].clip(-1, 1)))
    model_weight = compute_ramp(degrees_from_frontal, *_MODEL_LANDMARK_RANGE)
    landmarks = detected_in_model + model_weight * (reduce_to_five_landmarks(model_landmarks) - detected_in_model)

    alignment = frame.estimate_alignment(landmarks @ remaining_rotation[:2].T)
    scale = frame.get_scale_factor(alignment)
    roll_rotation = np.eye(3)
    roll_rotation[:2, :2] = alignment[:, :2] / scale
    return Camera(scale, roll_rotation @ remaining_rotation, np.append(alignment[:, 2], 0))
