"""Resampling, blending and inpainting for the 3-D methods, on square float32 arrays (side, side) or (side, side, C).

Images may have any side. Masks and coordinate maps are computed at the side of the standard crop frame, 128 pixels,
and are resized to the image where they are applied. A coordinate map (128, 128, 2) holds, for each output pixel, the
x and y at which the input is sampled, in pixels of that frame. The crop frame is the aligned square image that
`prepare` stores.
"""

import cv2
import numpy as np
from scipy.linalg import solveh_banded

from m2fpa_bench.core import frame

_PIXEL_INDICES = np.arange(frame.DEFAULT_SIZE, dtype=np.float32)
# The coordinate map in which each pixel holds its own position.
PIXEL_COORDINATES = np.dstack(np.meshgrid(_PIXEL_INDICES, _PIXEL_INDICES))

_INPAINTING_GRID_SIDE = 64
# The weight of matching a known pixel, against a weight of 1 for matching each neighbour.
_DATA_TERM_WEIGHT = 10
# Keeps the system positive definite when no pixel is known.
_DIAGONAL_EPSILON = 1e-6


def compute_ramp(values: np.ndarray, start: float, end: float) -> np.ndarray:
    """Map `values` linearly to 0 at `start` and 1 at `end`, and clip to that range. `start` may exceed `end`."""
    return ((values - start) / (end - start)).clip(0, 1)


def resize_image(image: np.ndarray, side: int) -> np.ndarray:
    """Resize `image` to `side` pixels, by area averaging if that shrinks it and bilinearly otherwise."""
    interpolation = cv2.INTER_AREA if len(image) > side else cv2.INTER_LINEAR
    return cv2.resize(image, (side, side), interpolation=interpolation)


def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return `image` in float32, blurred by a Gaussian of `sigma` pixels."""
    return cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)


def blend_images(background: np.ndarray, foreground: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `background` where the mask `alpha` is 0, `foreground` where it is 1, and a linear mix between."""
    return background + resize_image(alpha.astype(np.float32), len(background))[..., None] * (foreground - background)


def sample_image(image: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Sample `image` bicubically at the coordinate map `coordinates`. The result has the size of `image`."""
    scaled_coordinates = (resize_image(coordinates, len(image)) + 0.5) * (len(image) / frame.DEFAULT_SIZE) - 0.5
    return cv2.remap(image, scaled_coordinates, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def compute_in_frame_mask(coordinates: np.ndarray) -> np.ndarray:
    """Return a mask that is 1 where the coordinate map `coordinates` points inside the frame, and 0 elsewhere."""
    distances_from_centre = abs(coordinates - (frame.DEFAULT_SIZE - 1) / 2)
    return (distances_from_centre < frame.DEFAULT_SIZE / 2).all(axis=2).astype(np.float32)


def inpaint_laplace(image: np.ndarray, known_mask: np.ndarray) -> np.ndarray:
    """Return the smoothest image that approximates `image` (side, side, C) where `known_mask` (side, side) is 1.

    It solves Laplace's equation on a coarser grid, so the known pixels come back blurred too.
    """
    side = _INPAINTING_GRID_SIDE
    data_weights = _DATA_TERM_WEIGHT * resize_image(known_mask, side) + _DIAGONAL_EPSILON
    weighted_values = _DATA_TERM_WEIGHT * resize_image(image * known_mask[..., None], side)
    neighbours_on_axis = np.full(side, 2)
    neighbours_on_axis[[0, -1]] = 1
    # With the pixels in row-major order, band 0 is the diagonal, band 1 the right neighbour, and band `side` the lower.
    bands = np.zeros((side + 1, side, side))
    bands[0] = data_weights + neighbours_on_axis + neighbours_on_axis[:, None]
    bands[1, :, :-1] = -1
    bands[side, :-1] = -1
    solution = solveh_banded(
        bands.reshape(side + 1, -1), weighted_values.reshape(side * side, -1), lower=True, check_finite=False
    )
    return resize_image(solution.reshape(side, side, -1).astype(np.float32), len(image))
