"""Detecting re-encoded, resized or mirrored copies of a photograph within a prepared set.

A prepared set is the directory of aligned face crops that `m2fpa-bench prepare` writes, and its index has one row per
image. A photograph's unit square has (0, 0) at its top left corner and (1, 1) at its bottom right. The source
photographs may be gone, so only the aligned crops and two columns of the set's index are used:

- `miniature`: the whole photograph as 8x8 grey pixels, in hexadecimal.
- `placement`: the six values of the 2x3 matrix from the photograph to its crop, then the photograph's width and height.

Similar miniatures select the candidate pairs. A fixed camera gives nearly the same miniature for every subject, so the
two crops of a candidate pair are then registered by their positions in the photographs, and compared pixel by pixel.
"""

from collections.abc import Callable, Iterator

import cv2
import numpy as np
import pandas as pd

from m2fpa_bench.core.image_arrays import resize_square_image
from m2fpa_bench.core.images import Photo

_MINIATURE_SIDE = 8
_MAX_REDUCTION_FACTOR = 16
# Thresholds in grey levels from 0 to 255: the root-mean-square difference of two miniatures, and the largest
# difference of two blurred crops.
_MAX_MINIATURE_DIFFERENCE = 2.0
_MAX_CROP_DIFFERENCE = 6.0
# As fractions of the crop's side and of its area.
_BLUR_SIGMA_FRACTION = 0.02
_MIN_OVERLAP_FRACTION = 0.15
# For each row, the crops of at most this many originals are compared.
_MAX_CANDIDATE_COUNT = 3
# The number of pairwise distances in memory at once.
_DISTANCE_BATCH_SIZE = 4_000_000


def encode_miniature(photo: Photo) -> str:
    """Return the value of the `miniature` column for `photo`."""
    pixels = photo.get_smallest_decoded_pixels()
    # Area averaging is much faster for integer factors, so the image is first resized to a multiple of the side.
    reduction_factor = min(_MAX_REDUCTION_FACTOR, -(-min(pixels.shape[:2]) // _MINIATURE_SIDE))
    side = _MINIATURE_SIDE * reduction_factor
    grey_image = cv2.cvtColor(cv2.resize(pixels, (side, side)), cv2.COLOR_RGB2GRAY)
    return resize_square_image(grey_image, _MINIATURE_SIDE).tobytes().hex()


def encode_placement(photo: Photo, matrix: np.ndarray) -> list[float]:
    """Return the value of the `placement` column, given the 2x3 `matrix` from `photo` to its crop."""
    return [*matrix.ravel().astype(np.float32).tolist(), photo.width, photo.height]


def decode_miniatures(rows: pd.DataFrame) -> np.ndarray:
    """Return the `miniature` column of index rows as uint8 grey images, (N, 8, 8)."""
    pixels = np.frombuffer(bytes.fromhex("".join(rows.miniature)), np.uint8)
    return pixels.reshape(-1, _MINIATURE_SIDE, _MINIATURE_SIDE)


def compute_photo_to_crop_matrix(placement: np.ndarray, mirrored: bool = False) -> np.ndarray:
    """Return the matrices (..., 3, 3) from a photograph's unit square to its crop's pixels.

    `placement` holds values of that index column, (..., 8). With `mirrored`, the unit square's x axis is reversed.
    """
    batch_shape = placement.shape[:-1]
    pixels_to_crop = np.tile(np.eye(3), (*batch_shape, 1, 1))
    pixels_to_crop[..., :2, :] = placement[..., :6].reshape(*batch_shape, 2, 3)
    unit_to_pixels = np.tile(np.eye(3), (*batch_shape, 1, 1))
    unit_to_pixels[..., [0, 1], [0, 1]] = placement[..., 6:]
    unit_to_pixels[..., :2, 2] = -0.5
    reflection = np.array([[-1, 0, 1], [0, 1, 0], [0, 0, 1]]) if mirrored else np.eye(3)
    return pixels_to_crop @ unit_to_pixels @ reflection


def _compute_crop_difference(crops: np.ndarray, placements: list[np.ndarray], mirrored: bool) -> float:
    """Register two crops as if they came from one photograph, and return their largest blurred difference.

    Args:
        crops: uint8 RGB, (2, size, size, 3).
        placements: The `placement` of each crop.
        mirrored: Whether the second photograph is assumed to be the mirror image of the first.

    Returns:
        The difference in grey levels, or infinity if the crops overlap too little.
    """
    # JPEG preserves brightness far better than colour.
    first_crop = cv2.cvtColor(crops[0], cv2.COLOR_RGB2GRAY)
    second_crop = cv2.cvtColor(crops[1], cv2.COLOR_RGB2GRAY)
    shape = crops.shape[1:3]
    photo_to_first = compute_photo_to_crop_matrix(placements[0])
    photo_to_second = compute_photo_to_crop_matrix(placements[1], mirrored)
    second_to_first = (photo_to_first @ np.linalg.inv(photo_to_second))[:2]
    # The size of the coarser photograph's pixel, in pixels of the crops.
    source_pixel_size = max(1, *(np.hypot(*placement[:2]) for placement in placements))

    # Only pixels that lie in both crops and inside the photograph are compared.
    photo_corners = np.array([[0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]]) @ photo_to_first[:2].T
    photo_mask = cv2.fillConvexPoly(np.zeros(shape, np.uint8), photo_corners.round().astype(np.int32), (1,))
    second_crop_mask = cv2.warpAffine(np.ones(shape, np.uint8), second_to_first, shape, flags=cv2.INTER_NEAREST)
    overlap_mask = cv2.erode(
        photo_mask * second_crop_mask,
        np.ones((3, 3), np.uint8),
        iterations=2 + int(source_pixel_size),
        borderValue=(0,),
    )
    if overlap_mask.mean() < _MIN_OVERLAP_FRACTION:
        return np.inf

    registered_crop = cv2.warpAffine(second_crop, second_to_first, shape, flags=cv2.INTER_CUBIC)
    difference = (first_crop.astype(np.float32) - registered_crop) * overlap_mask
    sigma = max(_BLUR_SIGMA_FRACTION * shape[0], 2 * source_pixel_size)
    return float(abs(cv2.GaussianBlur(difference, (0, 0), sigma)).max())


def _flatten_miniatures(miniatures: np.ndarray) -> np.ndarray:
    """Return float32 vectors, (N, 64), centred on zero so that their squared distances keep their precision."""
    return miniatures.reshape(len(miniatures), _MINIATURE_SIDE**2).astype(np.float32) - 128


def _iter_candidates(rows: pd.DataFrame, originals: pd.DataFrame) -> Iterator[tuple[int, list[tuple[int, bool]]]]:
    """Yield each row index whose miniature resembles an original's, with the nearest (original's index, mirrored)."""
    miniatures = decode_miniatures(originals)
    original_vectors = _flatten_miniatures(np.concatenate([miniatures, miniatures[..., ::-1]]))
    batch_count = 1 + len(rows) * len(original_vectors) // _DISTANCE_BATCH_SIZE
    for batch in np.array_split(np.arange(len(rows)), batch_count):
        vectors = _flatten_miniatures(decode_miniatures(rows.iloc[batch]))
        squared_distances = (
            (vectors**2).sum(axis=1)[:, None] + (original_vectors**2).sum(axis=1) - 2 * vectors @ original_vectors.T
        )
        is_similar = squared_distances < (_MAX_MINIATURE_DIFFERENCE * _MINIATURE_SIDE) ** 2
        for offset in np.flatnonzero(is_similar.any(axis=1)):
            columns = np.flatnonzero(is_similar[offset])
            nearest_columns = columns[squared_distances[offset, columns].argsort()][:_MAX_CANDIDATE_COUNT]
            candidates = [
                (originals.index[column % len(originals)], column >= len(originals)) for column in nearest_columns
            ]
            yield rows.index[batch[offset]], candidates


def find_near_copies(
    rows: pd.DataFrame, originals: pd.DataFrame, read_crops: Callable[[list[int]], np.ndarray]
) -> pd.Series:
    """Find the `rows` whose photograph is a copy of one of `originals`.

    Args:
        rows: Rows of a prepared set's index. Those without a miniature are skipped.
        originals: Other rows of the same index.
        read_crops: Returns the uint8 RGB crops of a list of row indices.

    Returns:
        The row index of each copy's original, indexed by the copy's row index.
    """
    rows = rows[rows.miniature != ""]
    originals = originals[originals.miniature != ""]
    if rows.empty or originals.empty:
        return pd.Series({}, dtype=int)
    original_by_row: dict[int, int] = {}
    for row_index, candidates in _iter_candidates(rows, originals):
        for original_index, mirrored in candidates:
            crops = read_crops([original_index, row_index])
            placements = [originals.placement[original_index], rows.placement[row_index]]
            if _compute_crop_difference(crops, placements, mirrored) < _MAX_CROP_DIFFERENCE:
                original_by_row[row_index] = original_index
                break
    return pd.Series(original_by_row, dtype=int)
