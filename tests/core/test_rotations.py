import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from m2fpa_bench.core.rotations import convert_from_aflw, convert_to_aflw, convert_to_m2fpa_angles, wrap_degrees
from m2fpa_bench.dataset.pose import Pose, compute_camera_axes
from m2fpa_bench.metrics.angles import compute_euler_errors

# Arrays of shape (1, 3).
EULER_ANGLES = st.tuples(st.floats(-85, 85), st.floats(-85, 85), st.floats(-170, 170)).map(lambda row: np.array([row]))


def test_convert_from_aflw_matches_reference_label():
    pitch, yaw, _ = convert_from_aflw(np.array([[7.0, -54.7, -14.6]]))[0]
    assert [pitch, yaw] == pytest.approx([4.9, 54.8], abs=0.1)


@given(EULER_ANGLES)
def test_convert_from_aflw_preserves_rotation_matrix(euler_angles):
    pitch, yaw, roll = convert_from_aflw(euler_angles)[0]
    # The camera's second axis points down, and that of a rotation matrix points up.
    rotation_without_roll = compute_camera_axes(Pose(pitch, yaw)) * [[1], [-1], [1]]
    actual = Rotation.from_euler("z", -roll, degrees=True).as_matrix() @ rotation_without_roll
    expected = Rotation.from_euler("XYZ", -euler_angles[0], degrees=True).as_matrix()
    assert actual == pytest.approx(expected, abs=1e-6)


@given(EULER_ANGLES)
def test_convert_to_aflw_inverts_convert_from_aflw(euler_angles):
    assert convert_to_aflw(convert_from_aflw(euler_angles)) == pytest.approx(euler_angles, abs=1e-3)


def test_euler_errors_handle_yaw_beyond_90_degrees():
    errors = compute_euler_errors(
        convert_from_aflw(np.array([[11.0, 88, 23]])), convert_from_aflw(np.array([[10.0, 95, 20]]))
    )
    assert np.ravel(list(errors.values())) == pytest.approx([7, 1, 3, 11 / 3])


@given(st.floats(-179, 179), st.integers(-2, 2))
def test_wrap_degrees_removes_full_revolutions(angle, revolution_count):
    assert wrap_degrees(np.array([angle + 360 * revolution_count])) == pytest.approx(angle, abs=1e-9)


def test_convert_to_m2fpa_angles_invalidates_non_finite_row():
    angles = convert_to_m2fpa_angles(np.array([[1, np.inf, 0], [1, 2, 0]]), "m2fpa")
    assert np.isnan(angles).sum(axis=1).tolist() == [3, 0]
