"""Fitting the morphable head to a face's 68 landmarks, by alternating between the camera and the coefficients.

The head is a mean mesh plus 15 modes, each a set of vertex offsets: 12 for identity and 3 for expression. A coefficient
is a mode's weight. The model's unit is the centimetre, and the camera is scaled orthographic. HPEN is the
frontalization method of Zhu et al. (CVPR 2015).
"""

from typing import NamedTuple

import numpy as np

from .camera import Camera, estimate_camera
from .head import IDENTITY_MODE_NAMES, MorphableHead

# The landmarks that determine the camera, counted from 0: the jaw, the nose, the eyes and the corners of the lips.
_POSE_LANDMARKS = np.r_[:17, 27:49, 54, 60, 64]
_ITERATION_COUNT = 5
_IDENTITY_MODES = np.s_[: len(IDENTITY_MODE_NAMES)]
_EXPRESSION_MODES = np.s_[len(IDENTITY_MODE_NAMES) :]
# The ridge regression's weights on the squared coefficients.
_IDENTITY_PENALTY = 0.3
_EXPRESSION_PENALTY = 1.0


class HeadFit(NamedTuple):
    """The `camera` that sees the head as an image shows it, and the `coefficients` (15,) of the head's modes."""

    camera: Camera
    coefficients: np.ndarray


def fit_mode_coefficients(
    camera: Camera, model_points: np.ndarray, modes: np.ndarray, image_points: np.ndarray, penalty: float
) -> np.ndarray:
    """Return the coefficients (M,) of `modes` that project the model closest to `image_points`, by ridge regression.

    Args:
        camera: The fixed camera.
        model_points: (N, 3), the points with all coefficients at 0.
        modes: (M, N, 3), each mode's offsets of the points.
        image_points: (N, 2), in pixels.
        penalty: The weight of the squared coefficients, against squared errors in the model's units.
    """
    projected_modes = (modes @ camera.rotation[:2].T).reshape(len(modes), -1)
    residuals = (image_points - camera.project_points(model_points)[:, :2]).ravel() / camera.scale
    normal_matrix = projected_modes @ projected_modes.T + penalty * np.eye(len(modes))
    return np.linalg.solve(normal_matrix, projected_modes @ residuals)


def fit_head(head: MorphableHead, landmarks: np.ndarray) -> HeadFit:
    """Fit `head` to `landmarks` (68, 2) as HPEN does: each iteration solves for the pose, expression and identity."""
    mean_points = head.mean_vertices[head.landmark_indices]
    modes = head.modes[:, head.landmark_indices]
    coefficients = np.zeros(len(modes))
    for _ in range(_ITERATION_COUNT):
        points = mean_points + np.tensordot(coefficients, modes, 1)
        camera = estimate_camera(points[_POSE_LANDMARKS], landmarks[_POSE_LANDMARKS])
        for mode_range, penalty in ((_EXPRESSION_MODES, _EXPRESSION_PENALTY), (_IDENTITY_MODES, _IDENTITY_PENALTY)):
            coefficients[mode_range] = 0
            fixed_points = mean_points + np.tensordot(coefficients, modes, 1)
            coefficients[mode_range] = fit_mode_coefficients(
                camera, fixed_points, modes[mode_range], landmarks, penalty
            )
    return HeadFit(camera, coefficients)
