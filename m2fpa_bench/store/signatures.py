"""Photograph signatures: they match re-encoded, resized and mirrored copies, and cannot be decoded to an image.

A signature has three fields:

- `scene`: 12 random projections of the whole photograph. They only select candidate pairs.
- `window`: the position of the face window in the photograph. A test crop is resampled at the stored position, so the
  detector's jitter and the crop size do not affect the comparison.
- `face_hash`: each bit is the XOR of k SimHash bits of the window's features. For features at an angle of t radians, it
  differs with probability (1 - (1 - 2t/pi)^k) / 2. That is nearly 1/2 for any other photograph, so false matches
  follow a binomial tail. Many unrelated feature vectors have the same hash, so a preimage does not show the face.

Signatures are computed from the aligned face crops of a prepared set, and from the `miniature` and `placement` columns
of its index (see `store.copies`): an 8x8 thumbnail of the photograph, and the matrix from the photograph to its crop.
The face window is a fixed central square of the crop. A photograph's unit square has (0, 0) at its top left corner and
(1, 1) at its bottom right. The field `scene` is unrelated to the index's column of that name.

A checkpoint stores the signatures of its training photographs, so that an evaluation can detect them among its test
images. A change to `SIGNATURE_DTYPE` or the features needs a key other than `trained_signatures`.
"""

import hashlib
from collections.abc import Iterable
from functools import cache

import cv2
import numpy as np
import pandas as pd

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.image_arrays import resize_square_image
from m2fpa_bench.store.cache import get_or_compute
from m2fpa_bench.store.copies import compute_photo_to_crop_matrix, decode_miniatures
from m2fpa_bench.store.prepared import PreparedDataset

HASH_BITS = 192
# Two face hashes that differ in at most this many bits are taken to show the same photograph.
MAX_HAMMING_DISTANCE = 40
_SCENE_DIMENSIONS = 12
SIGNATURE_DTYPE = np.dtype(
    [("scene", "i1", _SCENE_DIMENSIONS), ("window", "<f2", (2, 3)), ("face_hash", "u1", HASH_BITS // 8)]
)

# Crops of every size are reduced to the smallest one. The window lengths are in its pixels.
_CROP_SIDE = 64
_WINDOW_SIDE = 36
# Window coordinates run from -0.5 to 0.5.
_WINDOW_TO_CROP = np.array([[_WINDOW_SIDE, 0, 31.5], [0, _WINDOW_SIDE, 34.5], [0, 0, 1]])
_WINDOW_PIXELS_TO_WINDOW = np.linalg.inv(np.array([[_WINDOW_SIDE, 0, 17.5], [0, _WINDOW_SIDE, 17.5], [0, 0, 1]]))
_FINE_SIGMA = 1.5
_COARSE_SIGMA = 4.0
_FEATURE_STRIDE = 3
_CONTRAST_FLOOR = 4.0  # Grey levels. Weaker detail is not amplified, since it is mostly compression noise.
_MIN_FEATURE_NORM = 1.0
# The k of the module's docstring.
_PROJECTIONS_PER_BIT = 7

_SCENE_STEP = 2.0  # Grey levels per unit of `scene`.
_POSITION_WEIGHT = 50.0  # Units of `scene` per photograph side.
# In units of `scene`.
_SEARCH_RADIUS = 5.0
_MAX_CANDIDATES = 4
_BATCH_SIZE = 256


@cache
def _create_sign_matrix(label: str, row_count: int, column_count: int) -> np.ndarray:
    """Return a pseudorandom matrix of -1 and 1. Unlike numpy's generators, SHAKE-256 is the same in every release."""
    data = hashlib.shake_256(label.encode()).digest(row_count * column_count)
    return np.where(np.frombuffer(data, np.uint8) < 128, -1, 1).astype(np.float32).reshape(row_count, column_count)


@cache
def _create_blur_matrix(sigma: float) -> np.ndarray:
    """Return the matrix B for which `B @ window @ B.T` is a Gaussian blur of `sigma` pixels."""
    indices = np.arange(_WINDOW_SIDE)
    weights = np.exp(-0.5 * ((indices[:, None] - indices) / sigma) ** 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _project_miniatures(miniatures: np.ndarray) -> np.ndarray:
    """Return the `scene` fields, int8 (N, 12), of uint8 miniatures (N, 8, 8)."""
    pixels = miniatures.reshape(len(miniatures), -1).astype(np.float32) - 128
    pixel_count = pixels.shape[1]
    projections = pixels @ _create_sign_matrix("scene", pixel_count, _SCENE_DIMENSIONS) / np.sqrt(pixel_count)
    return (projections / _SCENE_STEP).round().clip(-127, 127).astype(np.int8)


def _compute_photo_to_crop_matrices(
    prepared: PreparedDataset, rows: pd.DataFrame, mirrored: bool = False
) -> np.ndarray:
    """Return (N, 3, 3) matrices from each photograph's unit square to its crop reduced to `_CROP_SIDE`."""
    scale = _CROP_SIDE / prepared.size
    offset = (scale - 1) / 2
    reduction = np.array([[scale, 0, offset], [0, scale, offset], [0, 0, 1]])
    return reduction @ compute_photo_to_crop_matrix(np.stack(rows.placement.tolist()), mirrored)


def _locate_windows(photo_to_crop: np.ndarray) -> np.ndarray:
    """Return (N, 2, 3) matrices from the square [-0.5, 0.5]^2 of each face window to its photograph's unit square."""
    return (np.linalg.inv(photo_to_crop) @ _WINDOW_TO_CROP)[:, :2]


def _read_grey_crops(prepared: PreparedDataset, row_indices: pd.Index) -> np.ndarray:
    """Return the crops of `row_indices` as float32 grey images, (N, 64, 64)."""
    crops = prepared.read_crops(row_indices)
    return np.array(
        [resize_square_image(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), _CROP_SIDE) for crop in crops], np.float32
    )


def _extract_face_features(crops: np.ndarray, photo_to_crop: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return band-pass features (N, 144) of unit norm, or zeros for a window without detail.

    Args:
        crops: float32 grey images, (N, 64, 64).
        photo_to_crop: (N, 3, 3), from a photograph's unit square to its crop reduced to `_CROP_SIDE`.
        windows: (N, 2, 3), the `window` fields to sample.
    """
    pixels_to_photo = windows.astype(float) @ _WINDOW_PIXELS_TO_WINDOW
    pixels_to_crop = photo_to_crop[:, :2, :2] @ pixels_to_photo
    pixels_to_crop[:, :, 2] += photo_to_crop[:, :2, 2]
    pixels = np.empty((len(crops), _WINDOW_SIDE, _WINDOW_SIDE), np.float32)
    for index, (crop, matrix) in enumerate(zip(crops, pixels_to_crop, strict=True)):
        pixels[index] = cv2.warpAffine(crop, matrix, pixels.shape[1:], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    fine = _create_blur_matrix(_FINE_SIGMA)
    coarse = _create_blur_matrix(_COARSE_SIGMA)
    detail = fine @ pixels @ fine.T - coarse @ pixels @ coarse.T
    # Local normalisation keeps one strong edge, such as the photograph's border, from outweighing the face.
    detail /= np.sqrt(coarse @ detail**2 @ coarse.T + _CONTRAST_FLOOR**2)
    features = detail[:, 1::_FEATURE_STRIDE, 1::_FEATURE_STRIDE].reshape(len(crops), -1)
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    return features / np.where(norms < _MIN_FEATURE_NORM, np.inf, norms)


def _hash_face_features(features: np.ndarray) -> np.ndarray:
    """Return the `face_hash` fields, uint8 (N, 24), of features (N, 144)."""
    projections = features @ _create_sign_matrix("face", features.shape[1], _PROJECTIONS_PER_BIT * HASH_BITS)
    signs = (projections > 0).reshape(len(features), _PROJECTIONS_PER_BIT, HASH_BITS)
    return np.packbits(np.logical_xor.reduce(signs, axis=1), axis=1)


def _supports_signature(rows: pd.DataFrame) -> pd.Series:
    """Return False for failed images, rendered views and rows of format versions 1 and 2, which have no miniature."""
    return (rows.failure == "") & (rows.miniature != "")


def _split_into_batches(count: int) -> list[slice]:
    return [slice(start, start + _BATCH_SIZE) for start in range(0, count, _BATCH_SIZE)]


def compute_signatures(prepared: PreparedDataset, rows: pd.DataFrame) -> np.ndarray:
    """Return the signatures of `rows` of the index, uint8 (N, 48), from the cache if it has them.

    A row that fails `_supports_signature`, or whose face window has no detail, is omitted, so N may be less than
    `len(rows)`. A computed result is written to the disk cache.
    """
    rows = rows[_supports_signature(rows)]
    if rows.empty:
        return merge_signatures([])
    photo_to_crop = _compute_photo_to_crop_matrices(prepared, rows)

    def compute_uncached() -> np.ndarray:
        records = np.zeros(len(rows), SIGNATURE_DTYPE)
        records["scene"] = _project_miniatures(decode_miniatures(rows))
        records["window"] = _locate_windows(photo_to_crop)
        has_detail = np.zeros(len(rows), bool)
        for batch in _split_into_batches(len(rows)):
            crops = _read_grey_crops(prepared, rows.index[batch])
            features = _extract_face_features(crops, photo_to_crop[batch], records["window"][batch])
            records["face_hash"][batch] = _hash_face_features(features)
            has_detail[batch] = features.any(axis=1)
        return records[has_detail].view(np.uint8).reshape(-1, SIGNATURE_DTYPE.itemsize)

    key = fingerprint.hash_values(rows.crop.tolist(), rows.miniature.tolist(), fingerprint.hash_bytes(photo_to_crop))
    return get_or_compute("photograph signatures", key, compute_uncached)


def _parse_signatures(signatures: np.ndarray) -> np.ndarray:
    """Return stored `signatures`, uint8 (N, 48), as N records of `SIGNATURE_DTYPE`."""
    if signatures.dtype == np.uint8 and signatures.shape[1:] == (SIGNATURE_DTYPE.itemsize,):
        records = np.ascontiguousarray(signatures).view(SIGNATURE_DTYPE).ravel()
        if np.isfinite(records["window"]).all():
            return records
    raise UserError(
        f"A model's trained_signatures are damaged: expected uint8 of shape (N, {SIGNATURE_DTYPE.itemsize}) with "
        f"finite window positions, got {signatures.dtype} of shape {signatures.shape}. Restore the model file."
    )


def merge_signatures(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return the distinct signatures of several arrays, sorted, as uint8 (N, 48)."""
    records = np.concatenate([np.empty(0, SIGNATURE_DTYPE), *map(_parse_signatures, arrays)])
    unique_records = np.unique(records.view(f"V{SIGNATURE_DTYPE.itemsize}"))
    return unique_records.view(np.uint8).reshape(-1, SIGNATURE_DTYPE.itemsize)


def _compute_search_points(scenes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return k-d tree coordinates (N, 14). The face's position separates photographs of one static background."""
    return np.hstack([scenes, _POSITION_WEIGHT * windows[:, :, 2].astype(np.float32)])


def compute_hamming_distances(prepared: PreparedDataset, rows: pd.DataFrame, signatures: np.ndarray) -> np.ndarray:
    """Return the smallest Hamming distance in bits, (len(rows),), from each index row to `signatures`, uint8 (N, 48).

    A row without a candidate gets `HASH_BITS`, and its crop is not read.
    """
    records = _parse_signatures(signatures)
    distances = np.full(len(rows), HASH_BITS)
    supported_indices = np.flatnonzero(_supports_signature(rows))
    rows = rows.iloc[supported_indices]
    if rows.empty or not len(records):
        return distances

    from scipy.spatial import KDTree  # Its import is slow, and most evaluations have no signatures.

    tree = KDTree(_compute_search_points(records["scene"], records["window"]))
    miniatures = decode_miniatures(rows)
    for mirrored in (False, True):
        photo_to_crop = _compute_photo_to_crop_matrices(prepared, rows, mirrored)
        scenes = _project_miniatures(miniatures[..., ::-1] if mirrored else miniatures)
        points = _compute_search_points(scenes, _locate_windows(photo_to_crop))
        _, neighbours = tree.query(points, _MAX_CANDIDATES, distance_upper_bound=_SEARCH_RADIUS)
        row_indices, ranks = np.nonzero(neighbours < len(records))
        candidates = records[neighbours[row_indices, ranks]]
        for batch in _split_into_batches(len(candidates)):
            unique_indices, inverse = np.unique(row_indices[batch], return_inverse=True)
            crops = _read_grey_crops(prepared, rows.index[unique_indices])[inverse]
            features = _extract_face_features(crops, photo_to_crop[row_indices[batch]], candidates["window"][batch])
            differing_bits = np.bitwise_count(_hash_face_features(features) ^ candidates["face_hash"][batch])
            np.minimum.at(distances, supported_indices[row_indices[batch]], differing_bits.sum(axis=1, dtype=int))
    return distances
