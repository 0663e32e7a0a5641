"""Pose errors against the geometry of the cameras."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.dataset.pose import Pose, compute_camera_axes, convert_pan_tilt_to_camera_angles
from m2fpa_bench.metrics.angles import compute_camera_directions, compute_pose_errors

# Pitch and yaw, in degrees.
POSES = st.tuples(st.floats(-89, 89), st.floats(-90, 90))


@given(POSES, POSES)
def test_angle_error_equals_angle_between_camera_axes(estimated_pose, true_pose):
    expected_cosine = compute_camera_axes(Pose(*estimated_pose))[2] @ compute_camera_axes(Pose(*true_pose))[2]
    errors = compute_pose_errors(np.array([estimated_pose]), np.array([true_pose]))
    assert np.cos(np.radians(errors["error"][0])) == pytest.approx(expected_cosine, abs=1e-9)


@given(POSES)
def test_camera_direction_matches_head_yaw_followed_by_pitch(head_pose):
    pitch, yaw = np.radians(head_pose)
    expected = [np.sin(yaw), np.cos(yaw) * np.sin(pitch), np.cos(yaw) * np.cos(pitch)]
    (actual,) = compute_camera_directions(convert_pan_tilt_to_camera_angles(np.array([head_pose])))
    assert actual == pytest.approx(expected, abs=1e-6)
