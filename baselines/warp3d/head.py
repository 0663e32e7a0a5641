"""Fitting the mean 3-D head to a face, which gives the flow that warps the face to the frontal view.

Each face is right-facing: it has been mirrored, if needed, so that its nose points to the image's right. The left half
of the head is then the one near the camera. Its five landmarks are the eyes, the nose tip and the mouth's corners.

Lengths are pixels of the 128-pixel crop frame from its top left corner: x to the right, y down, and z toward the
frontal camera. Angles are degrees. The crop frame is the aligned square image that `prepare` stores, and its template
is where the landmarks of a frontal face lie in it. The flow is computed on a grid of `GRID_SIZE` cells a side that
covers the frame.
"""

from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn

from m2fpa_bench.core import frame

from .head_geometry import compute_head_geometry
from .operations import FRAME_CENTRE, GRID_SIZE, smoothstep

# Subjects turn their heads by only this fraction of the angles in their labels.
_ACTUAL_ROTATION_FRACTION = 0.65
# Beyond this yaw, the warp would only smear the little that shows of the middle of the face.
_MAX_YAW = 64
# The poses that `_estimate_pose` tries, as start:stop:step.
_CANDIDATE_PITCHES = np.s_[-40:41:8]
_CANDIDATE_YAWS = np.s_[-8 : _MAX_YAW + 1 : 4]
# The standard deviations of the pose around the expected one, and of a detected landmark around the head's.
_PITCH_STD = 8
_YAW_STD = 10
_LANDMARK_STD = 2

# A detector only guesses the far eye and mouth corner once they are hidden, so over these yaws they lose weight.
_IS_FAR_LANDMARK = (0, 1, 0, 0, 1)
_FAR_LANDMARK_YAW_RANGE = (25, 65)
# The fraction of its weight that a fully hidden landmark loses.
_FAR_LANDMARK_WEIGHT_REDUCTION = 0.9

# Around each landmark, the flow follows the detected position with a Gaussian weight of this sigma.
_LANDMARK_INFLUENCE_SIGMA = 20
# It follows fully in x. It hardly follows in y, where an offset is the subject's own proportions.
_LANDMARK_OFFSET_FACTORS = (1, 0.1)
# Added to the total weight, so that the offsets fade to zero far from every landmark.
_ZERO_OFFSET_WEIGHT = 0.1


class MeanHeadFit(NamedTuple):
    """The mean head, fitted to a batch of faces.

    Attributes:
        flow: (N, 2, GRID_SIZE, GRID_SIZE), the x and y in the image of each point of the frontal head.
        yaw: (N,), the estimated yaw, which is 0 or more.
        angle_from_frontal: (N,), the estimated pitch and yaw combined.
    """

    flow: Tensor
    yaw: Tensor
    angle_from_frontal: Tensor


def _project_points(points: Tensor, pitch: Tensor, yaw: Tensor) -> Tensor:
    """Return the orthographic projections (..., P, 2) of `points` (P, 3) at the angles `pitch` and `yaw` (...)."""
    x = points[:, 0] - FRAME_CENTRE
    y = points[:, 1]
    z = points[:, 2]
    pitch_radians = pitch[..., None] * (torch.pi / 180)
    yaw_radians = yaw[..., None] * (torch.pi / 180)
    rotated_x = x * yaw_radians.cos() + z * yaw_radians.sin()
    rotated_z = z * yaw_radians.cos() - x * yaw_radians.sin()
    return torch.stack([rotated_x, y * pitch_radians.cos() + rotated_z * pitch_radians.sin()], -1)


def _rotate_90_degrees(vectors: Tensor) -> Tensor:
    return torch.stack([-vectors[..., 1], vectors[..., 0]], -1)


def _transform_by_similarity(points: Tensor, source: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Transform `points` (..., P, 2) by the similarity that best maps `source` to `target` (..., 5, 2).

    The similarity is the least-squares one, with `weights` (..., 5) on the landmarks.
    """
    weights = (weights / weights.sum(-1, keepdim=True))[..., None]
    source_centre = (weights * source).sum(-2, keepdim=True)
    target_centre = (weights * target).sum(-2, keepdim=True)
    source = source - source_centre
    target = target - target_centre
    points = points - source_centre

    def compute_inner_product(first: Tensor, second: Tensor) -> Tensor:
        return (weights * first * second).sum((-2, -1), keepdim=True)

    cosine_term = compute_inner_product(source, target)
    sine_term = compute_inner_product(_rotate_90_degrees(source), target)
    source_variance = compute_inner_product(source, source)
    return (cosine_term * points + sine_term * _rotate_90_degrees(points)) / source_variance + target_centre


class MeanHead(nn.Module):
    """The mean head and its fit. It has no parameters, and its buffers are not part of a checkpoint.

    Attributes:
        points: (GRID_SIZE ** 2, 3), the frontal surface, one point for each grid cell.
        outline_distance: (GRID_SIZE, GRID_SIZE), the horizontal distance from the head's outline, negative inside.
        head_landmarks: (5, 3), the head's own landmarks.
        template: (5, 2), the frame's template.
    """

    points: Tensor
    outline_distance: Tensor
    head_landmarks: Tensor
    template: Tensor
    _landmark_influence: Tensor
    _candidate_poses: Tensor
    _is_far_landmark: Tensor
    _alignment_weights: Tensor
    _landmark_offset_factors: Tensor

    def __init__(self) -> None:
        super().__init__()
        geometry = compute_head_geometry()
        squared_distances = ((geometry.points[None, ..., :2] - geometry.landmarks[:, None, None, :2]) ** 2).sum(axis=-1)
        buffers = {
            "points": geometry.points.reshape(-1, 3),
            "outline_distance": geometry.outline_distance,
            "head_landmarks": geometry.landmarks,
            # The 0.5 converts from pixel centres at integers to coordinates from the frame's corner.
            "template": frame.get_landmark_template() + 0.5,
            "_landmark_influence": np.exp(-squared_distances / (2 * _LANDMARK_INFLUENCE_SIGMA**2)).reshape(5, -1),
            "_candidate_poses": np.mgrid[_CANDIDATE_PITCHES, _CANDIDATE_YAWS].reshape(2, -1).T,
            "_is_far_landmark": _IS_FAR_LANDMARK,
            "_alignment_weights": frame.LANDMARK_WEIGHTS,
            "_landmark_offset_factors": _LANDMARK_OFFSET_FACTORS,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(np.array(values, np.float32)), persistent=False)

    def _compute_landmark_weights(self, yaw: Tensor) -> Tensor:
        """Return the weights (..., 5) of the detected landmarks at `yaw` (...)."""
        hidden_fraction = smoothstep(yaw, *_FAR_LANDMARK_YAW_RANGE)[..., None]
        return 1 - _FAR_LANDMARK_WEIGHT_REDUCTION * self._is_far_landmark * hidden_fraction

    def _estimate_pose(self, expected_pose: Tensor, landmarks: Tensor, has_landmarks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pitch and the yaw (N,): their posterior means over a grid of candidate poses.

        The prior is a Gaussian around `expected_pose`, and the likelihood is that of the detected `landmarks`.
        """
        expected_pitch = expected_pose[:, :1]
        expected_yaw = expected_pose[:, 1:]
        candidate_pitch, candidate_yaw = self._candidate_poses.unbind(1)
        projected = _project_points(self.head_landmarks, candidate_pitch, candidate_yaw)
        weights = self._compute_landmark_weights(expected_yaw)
        aligned = _transform_by_similarity(projected, projected, landmarks[:, None], weights)
        squared_errors = (aligned - landmarks[:, None]).square().sum(-1)

        landmark_cost = has_landmarks[:, None] * (weights * squared_errors).sum(-1) / _LANDMARK_STD**2
        pitch_cost = ((candidate_pitch - expected_pitch) / _PITCH_STD) ** 2
        yaw_cost = ((candidate_yaw - expected_yaw) / _YAW_STD) ** 2
        probabilities = (-(landmark_cost + pitch_cost + yaw_cost) / 2).softmax(1)
        pitch, yaw = (probabilities[..., None] * self._candidate_poses).sum(1).unbind(1)
        return pitch, yaw.clamp(min=0)

    def _interpolate_landmark_offsets(self, projected_landmarks: Tensor, landmarks: Tensor, weights: Tensor) -> Tensor:
        """Return each surface point's offset (N, GRID_SIZE ** 2, 2), from the residuals of the landmarks near it."""
        residuals = landmarks - _transform_by_similarity(projected_landmarks, projected_landmarks, landmarks, weights)
        landmark_offsets = residuals * self._landmark_offset_factors
        influence = weights[..., None] * self._landmark_influence
        weighted_offsets = (influence[..., None] * landmark_offsets[:, :, None]).sum(1)
        return weighted_offsets / (influence.sum(1)[..., None] + _ZERO_OFFSET_WEIGHT)

    @override
    def forward(self, pose: Tensor, landmarks: Tensor, has_landmarks: Tensor) -> MeanHeadFit:
        """Fit the head to each face.

        Args:
            pose: (N, 2), the labelled pitch and absolute yaw.
            landmarks: (N, 5, 2), the detected landmarks.
            has_landmarks: (N,), 1 or 0. At 0, the landmarks are taken to lie where `prepare` would put this head's.
        """
        pitch, yaw = self._estimate_pose(_ACTUAL_ROTATION_FRACTION * pose, landmarks, has_landmarks)
        projected_landmarks = _project_points(self.head_landmarks, pitch, yaw)
        projected_points = _project_points(self.points, pitch, yaw)
        default_landmarks = _transform_by_similarity(
            projected_landmarks, projected_landmarks, self.template, self._alignment_weights
        )
        landmarks = torch.lerp(default_landmarks, landmarks, has_landmarks[:, None, None])
        weights = self._compute_landmark_weights(yaw)
        aligned_points = _transform_by_similarity(projected_points, projected_landmarks, landmarks, weights)
        offsets = self._interpolate_landmark_offsets(projected_landmarks, landmarks, weights)
        flow = (aligned_points + offsets).transpose(1, 2).reshape(-1, 2, GRID_SIZE, GRID_SIZE)
        return MeanHeadFit(flow, yaw, (pitch.square() + yaw.square()).sqrt())
