"""The crop frame, and the similarity transform that aligns five facial landmarks with it.

The crop frame is the square, aligned face image that `prepare` stores and that models read and write. At 128x128
pixels, its landmark template (the standard positions of the landmarks) is the ArcFace recognizer's 112x112 template
moved 8 pixels to the right. Other sizes scale it.

Points are (x, y) in pixels, with pixel centres at integer coordinates. The five landmarks are, in order: the eye on
the image's left, the other eye, the nose tip, the mouth corner on the image's left, and the other mouth corner.
A similarity transform (rotation, uniform scaling and translation) is a (2, 3) affine matrix.
"""

import math
from functools import cache
from typing import Any, Literal

import cv2
import numpy as np

from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.images import Photo

DEFAULT_SIZE = 128
SIZES = (64, 128, 256, 512)
# The x offset of ArcFace's 112x112 crop in a frame of the default size.
WINDOW_LEFT = 8
TEMPLATE_112 = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)
# In pixels, in a frame of the default size.
EYE_DISTANCE = float(TEMPLATE_112[1, 0] - TEMPLATE_112[0, 0])
# For each landmark, the index of its counterpart in the mirror image.
MIRRORED_LANDMARK_ORDER = [1, 0, 2, 4, 3]
# In a profile view both eyes coincide, as do both mouth corners, and an unweighted fit enlarges the face until the nose
# leaves the crop. Weighting the nose like both eyes together keeps the scale, and hardly moves a frontal face.
LANDMARK_WEIGHTS = np.array([1, 1, 2, 1, 1]) / 6

# `points @ _TO_COMPLEX` converts (x, y) to x + iy, so that a rotation with scaling is one multiplication.
_TO_COMPLEX = np.array([1, 1j])
# In square pixels.
_MIN_LANDMARK_VARIANCE = 1e-6
# |E[z²]| / E[|z|²] of centred points is 1 if they lie on one line.
_COLLINEARITY_THRESHOLD = 0.999

# How the area outside the photograph is filled.
EdgeMode = Literal["black", "repeated", "blurred"]


@cache
def get_landmark_template(size: int = DEFAULT_SIZE) -> np.ndarray:
    """Return the (5, 2) target positions of the landmarks in a frame of `size` pixels. Do not modify the array."""
    return (TEMPLATE_112 + np.array([WINDOW_LEFT + 0.5, 0.5])) * size / DEFAULT_SIZE - 0.5


def create_similarity_matrix(factor: complex, source: complex, target: complex) -> np.ndarray:
    """Return the (2, 3) matrix of a similarity transform.

    Args:
        factor: The scaling and rotation, as `scale * exp(1j * clockwise_radians)`.
        source: A point of the input, as x + iy.
        target: The point to which the transform maps `source`, as x + iy.
    """
    translation = target - factor * source
    return np.array([[factor.real, -factor.imag, translation.real], [factor.imag, factor.real, translation.imag]])


def estimate_alignment(points: np.ndarray, size: int = DEFAULT_SIZE) -> np.ndarray:
    """Return the (2, 3) similarity transform that maps the (5, 2) landmarks `points` into a frame of `size` pixels.

    It is the weighted least-squares fit to the template, and never contains a reflection.

    Raises:
        BadImageError: If all landmarks coincide.
    """
    source = points @ _TO_COMPLEX
    target = get_landmark_template(size) @ _TO_COMPLEX
    source_centroid = LANDMARK_WEIGHTS @ source
    target_centroid = LANDMARK_WEIGHTS @ target
    centred_source = source - source_centroid
    centred_target = target - target_centroid
    source_variance = LANDMARK_WEIGHTS @ abs(centred_source) ** 2
    if not source_variance > _MIN_LANDMARK_VARIANCE:
        raise BadImageError("the landmarks lie on one point")
    if abs(LANDMARK_WEIGHTS @ centred_source**2) > _COLLINEARITY_THRESHOLD * source_variance:
        # Collinear landmarks give no reliable roll angle, so the image is scaled and not rotated.
        factor = np.sqrt(LANDMARK_WEIGHTS @ abs(centred_target) ** 2 / source_variance) + 0j
    else:
        factor = LANDMARK_WEIGHTS @ (centred_source.conj() * centred_target) / source_variance
    return create_similarity_matrix(factor, source_centroid, target_centroid)


def transform_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply the (2, 3) affine `matrix` to `points` of shape (..., 2)."""
    return points @ matrix[:, :2].T + matrix[:, 2]


def mirror_landmarks(points: Any, size: int) -> Any:
    """Return the landmarks of the horizontally flipped frame: x becomes `size - 1 - x`, and left and right swap.

    Args:
        points: A numpy array or torch tensor of shape (..., 5, 2). It is not modified.
        size: The frame's width in pixels.

    Returns:
        A new array or tensor with the shape, dtype and device of `points`.
    """
    # Multiplying by 1 copies in both libraries.
    mirrored_points = points * 1
    # Indexing with a list would copy the list to the GPU, which a CUDA graph cannot capture.
    for index, counterpart_index in enumerate(MIRRORED_LANDMARK_ORDER):
        if index != counterpart_index:
            mirrored_points[..., index, :] = points[..., counterpart_index, :]
    mirrored_points[..., 0] = size - 1 - mirrored_points[..., 0]
    return mirrored_points


def get_scale_factor(matrix: np.ndarray) -> float:
    """Return the factor by which the similarity transform `matrix` scales lengths."""
    return math.hypot(matrix[0, 0], matrix[1, 0])


def get_rotation_degrees(matrix: np.ndarray) -> float:
    """Return the angle by which the similarity transform `matrix` rotates, clockwise on the screen."""
    return math.degrees(math.atan2(matrix[1, 0], matrix[0, 0]))


def warp_photo(photo: Photo, matrix: np.ndarray, size: int, edges: EdgeMode = "black") -> np.ndarray:
    """Warp `photo` into a (size, size, 3) uint8 RGB image.

    The bilinear warp reads a copy that is downscaled far enough to avoid aliasing.

    Args:
        photo: The source image.
        matrix: The (2, 3) similarity transform from the full-size photograph to the output.
        size: The output's width and height in pixels.
        edges: The fill outside the photograph. Recognizers were trained with "black". "repeated" replicates the border
            pixels, and "blurred" also blurs that fill.
    """
    pixels, reduction = photo.get_scaled_pixels(get_scale_factor(matrix))
    pixel_centre_offset = (reduction - 1) / 2
    reduced_to_full_size = np.array(
        [[reduction, 0, pixel_centre_offset], [0, reduction, pixel_centre_offset], [0, 0, 1]]
    )
    reduced_to_output = matrix @ reduced_to_full_size
    border_mode = cv2.BORDER_CONSTANT if edges == "black" else cv2.BORDER_REPLICATE
    warped = cv2.warpAffine(pixels, reduced_to_output, (size, size), borderMode=border_mode)
    if edges != "blurred":
        return warped
    background = cv2.blur(warped, (size // 4, size // 4))
    return cv2.warpAffine(pixels, reduced_to_output, (size, size), background, borderMode=cv2.BORDER_TRANSPARENT)


def compute_padding_mask(is_black: Any) -> Any:
    """Return which black pixels of a frame are fill outside the photograph.

    A photograph is convex, so the fill is the run of black pixels at either end of each row.

    Args:
        is_black: A boolean numpy array or torch tensor of shape (..., height, width). The result has the same form.
    """
    non_black_counts = (~is_black).cumsum(-1)
    return is_black & ((non_black_counts == 0) | (non_black_counts == non_black_counts[..., -1:]))
