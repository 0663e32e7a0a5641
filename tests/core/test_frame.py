from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import BadImageError
from tests.support import write_random_image

COORDINATES = st.floats(-3000, 3000)
FRAME_SIZES = st.sampled_from(frame.SIZES)
# Integer coordinates make mirroring exact in every dtype.
LANDMARK_ARRAYS = arrays(
    dtype=st.sampled_from([np.float16, np.float32, np.float64, np.int32]),
    shape=array_shapes(min_dims=0, max_dims=2, max_side=3).map(lambda batch_shape: (*batch_shape, 5, 2)),
    elements=st.integers(-100, 600),
)


@given(st.floats(0.05, 40), st.floats(-3.1, 3.1), COORDINATES, COORDINATES, FRAME_SIZES)
def test_estimate_alignment_inverts_similarity_transform(scale, radians, x, y, size):
    transform = frame.create_similarity_matrix(scale * np.exp(1j * radians), 0j, complex(x, y))
    points = frame.transform_points(frame.get_landmark_template(), transform)
    aligned_points = frame.transform_points(points, frame.estimate_alignment(points, size))
    assert np.allclose(aligned_points, frame.get_landmark_template(size), atol=1e-6)


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 500)), min_size=5, max_size=5, unique=True))
def test_estimate_alignment_is_finite_and_never_reflects(points):
    matrix = frame.estimate_alignment(np.array(points, float))
    assert np.isfinite(matrix).all()
    assert np.linalg.det(matrix[:, :2]) >= 0


@pytest.mark.parametrize(
    "points",
    [
        [(50, 40), (50, 40), (50, 60), (44, 80), (56, 80)],
        [(50, 40), (50, 41), (50, 60), (50, 80), (50, 81)],
        [(10, 50), (30, 50), (50, 50), (70, 50), (90, 50)],
        [(90, 90), (80, 80), (50, 50), (20, 20), (10, 10)],
    ],
)
def test_estimate_alignment_is_upright_for_degenerate_landmarks(points):
    matrix = frame.estimate_alignment(np.array(points, float))
    assert matrix[0, 0] > 0
    assert abs(np.degrees(np.arctan2(matrix[1, 0], matrix[0, 0]))) < 2


def test_estimate_alignment_rejects_coincident_landmarks():
    with pytest.raises(BadImageError):
        frame.estimate_alignment(np.full((5, 2), 7.0))


def test_landmark_template_is_opencv_template_shifted_8_pixels(weights_directory):
    image = write_random_image(Path("a.png"), 0, 128)
    # OpenCV's detection format is a box, five landmarks and a score.
    detection = np.concatenate([np.zeros(4), frame.get_landmark_template().ravel(), [1]]).astype(np.float32)
    opencv_crop = cv2.FaceRecognizerSF.create(str(weights_directory / "sface_test.onnx"), "").alignCrop(
        image, detection
    )
    assert abs(opencv_crop.astype(int) - image[:112, 8:120]).max() <= 1


@given(LANDMARK_ARRAYS, FRAME_SIZES)
def test_mirror_landmarks_flips_x_and_swaps_sides(points, size):
    expected = points[..., [1, 0, 2, 4, 3], :] * (-1, 1) + (size - 1, 0)
    mirrored_points = frame.mirror_landmarks(points, size)
    assert mirrored_points.dtype == points.dtype
    assert np.array_equal(mirrored_points, expected)


@given(LANDMARK_ARRAYS, FRAME_SIZES)
def test_mirror_landmarks_is_its_own_inverse(points, size):
    assert np.array_equal(frame.mirror_landmarks(frame.mirror_landmarks(points, size), size), points)


@given(LANDMARK_ARRAYS, FRAME_SIZES)
def test_mirror_landmarks_leaves_input_unchanged(points, size):
    original_points = points.copy()
    frame.mirror_landmarks(points, size)
    frame.mirror_landmarks(torch.from_numpy(points), size)
    assert np.array_equal(points, original_points)


@given(LANDMARK_ARRAYS, FRAME_SIZES)
def test_mirror_landmarks_agrees_between_torch_and_numpy(points, size):
    expected = torch.from_numpy(frame.mirror_landmarks(points, size))
    torch.testing.assert_close(frame.mirror_landmarks(torch.from_numpy(points), size), expected, rtol=0, atol=0)


def test_mirror_landmarks_is_differentiable():
    points = torch.rand(2, 5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(frame.mirror_landmarks, (points, 64))
