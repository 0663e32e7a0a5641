"""Pose estimation for images that have no pose label, with the estimator that ships in this package.

`frames` are uint8 RGB crop frames, the square, aligned face images that `prepare` stores, as (N, side, side, 3).
`landmarks` are (N, 5, 2), in pixels of those frames. Angles are in degrees. Positive pitch is a camera above the head,
with negative yaw the nose points to the image's left, and roll is the image's clockwise rotation.
"""

from functools import cache

import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.rotations import AngleColumns
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.kinds import PoseEstimator
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.runner import Runner

# The name of its entry point in the group `m2fpa_bench.models`.
SHIPPED_POSE_ESTIMATOR = "head-pose"


@cache
def get_shipped_pose_runner() -> Runner:
    """Return the estimator's CPU runner, which is loaded once. It is an ONNX file, so it runs without torch."""
    return create_runner(load_model(SHIPPED_POSE_ESTIMATOR, PoseEstimator), Engine())


def estimate_frame_poses(frames: np.ndarray, landmarks: np.ndarray) -> AngleColumns:
    """Estimate the pitch, yaw and roll of each frame."""
    poses = get_shipped_pose_runner()(frames, landmarks=landmarks.astype(np.float32))
    return AngleColumns(*poses.T)


def estimate_poses_without_landmarks(frames: np.ndarray) -> AngleColumns:
    """Estimate poses from the pixels alone, by passing the standard landmark positions of an aligned frontal face."""
    template = frame.get_landmark_template(frames.shape[1])
    return estimate_frame_poses(frames, np.tile(template, (len(frames), 1, 1)))


def fill_missing_poses(poses: np.ndarray, frames: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Return `poses`, which are (N, 2) pitch and yaw, with each NaN replaced by an estimate. The input is unchanged."""
    is_incomplete = np.isnan(poses).any(axis=1)
    if not is_incomplete.any():
        return poses
    angles = estimate_frame_poses(frames[is_incomplete], landmarks[is_incomplete])
    estimated_poses = np.zeros_like(poses)
    estimated_poses[is_incomplete] = np.column_stack([angles.pitch, angles.yaw])
    return np.where(np.isnan(poses), estimated_poses, poses)
