"""FF-GAN's training labels, which come from the 3-D morphable head model of the package `morphable`.

Each training item, an input image with its frontal target, gets the head coefficients that fit the target. Each pose
gets a visibility mask: the part of the frontal face that a camera at that pose sees.

The 15 coefficients weight the head model's 12 identity and 3 expression modes. A prepared set is the directory of
aligned faces that `prepare` writes, and a row is an image's index in it. Fits and masks are cached on disk.
"""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from m2fpa_bench.core import fingerprint, frame, weights
from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.dataset.pose import Pose
from m2fpa_bench.store.cache import get_or_compute
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.training.data import TrainingData

from ..morphable.camera import Camera, compute_pose_rotation
from ..morphable.fit import fit_head
from ..morphable.head import MorphableHead
from ..morphable.image_operations import resize_image
from ..morphable.landmarks import FaceMesh, reduce_to_five_landmarks
from ..morphable.method import WEIGHTS_NAMES
from ..morphable.visibility import render_frontal_maps

# Visibility is tabulated for pitches and yaws from -90 to 90 degrees.
_MAX_ANGLE = 90
_ANGLE_STEP = 15
_ANGLES = range(-_MAX_ANGLE, _MAX_ANGLE + 1, _ANGLE_STEP)
POSE_COUNT = len(_ANGLES) ** 2
# The last two coefficients, which raise the left and the right corner of the mouth.
_SMILE_MODES = np.s_[-2:]


class HeadLabels(NamedTuple):
    """Each training item's `coefficients` (item count, 15), and each pose's `visibility` (POSE_COUNT, size, size)."""

    coefficients: np.ndarray
    visibility: np.ndarray


def _create_camera(head: MorphableHead, pose: Pose) -> Camera:
    """Return the camera at `pose`, with the scale and shift that align the frontal head as `prepare` aligns a face."""
    mean_landmarks = head.mean_vertices[head.landmark_indices]
    alignment = frame.estimate_alignment(reduce_to_five_landmarks(mean_landmarks)[:, :2])
    scale = frame.get_scale_factor(alignment)
    rotation = compute_pose_rotation(pose)
    pivot = mean_landmarks.mean(axis=0)
    shift = np.append(alignment[:, 2], 0) + scale * (pivot - rotation @ pivot)
    return Camera(scale, rotation, shift)


def lookup_visibility(table: Tensor, angles: Tensor) -> Tensor:
    """Return the masks (N, 1, size, size) of `table` that are nearest to `angles`: (N, 2) pitch and yaw in degrees."""
    indices = ((angles.clamp(-_MAX_ANGLE, _MAX_ANGLE) + _MAX_ANGLE) / _ANGLE_STEP).round().long()
    return torch.index_select(table, 0, indices[:, 0] * len(_ANGLES) + indices[:, 1])[:, None]


class HeadLabeler:
    """Compute labels with ICT-FaceKit's head and MediaPipe's face mesh. The cache key hashes their files and code."""

    def __init__(self) -> None:
        weights_files = weights.locate_all_weights(dict.fromkeys(WEIGHTS_NAMES))
        self._head = MorphableHead(weights_files["ict"])
        self._face_mesh = FaceMesh(weights_files["facemesh"])
        morphable_directory = Path(__file__).parent.parent / "morphable"
        source_paths = [Path(__file__), *sorted(morphable_directory.glob("*.py"))]
        source_hashes = [fingerprint.hash_file(path) for path in source_paths]
        weights_hashes = [weights_file.sha256 for weights_file in weights_files.values()]
        self._cache_key = fingerprint.hash_values([*source_hashes, *weights_hashes])

    def compute_visibility_table(self, size: int) -> np.ndarray:
        """Return (POSE_COUNT, size, size) from 0 to 1: the part of the frontal face that each pose shows."""
        key = fingerprint.hash_values(self._cache_key, size)
        return get_or_compute(f"FF-GAN's visibility masks of {size} pixels", key, lambda: self._render_masks(size))

    def _render_masks(self, size: int) -> np.ndarray:
        head = self._head
        frontal_camera = _create_camera(head, Pose(0, 0))
        masks = []
        for pitch, yaw in product(_ANGLES, _ANGLES):
            input_camera = _create_camera(head, Pose(pitch, yaw))
            maps = render_frontal_maps(head, head.mean_vertices, head.face_triangles, input_camera, frontal_camera)
            mask = maps.visibility * (maps.facing_cosine > 0)
            masks.append(resize_image(mask.astype(np.float32), size))
        return np.array(masks)

    def fit_training_items(self, data: TrainingData) -> np.ndarray:
        """Return (item count, 15): the identity and expression coefficients of each item's frontal target."""
        coefficients = []
        # A run can train on several prepared sets, its parts. `items` are the indices in `pairs` of one part's items.
        for pairs, items in data.iterate_parts():
            target_rows, target_indices = np.unique(pairs.rows.target.to_numpy()[items], return_inverse=True)
            coefficients.append(self._fit_rows_with_cache(pairs.prepared, target_rows)[target_indices])
        return np.concatenate(coefficients)

    def _fit_rows_with_cache(self, prepared: PreparedDataset, rows: np.ndarray) -> np.ndarray:
        # The column `crop` identifies each stored image by a hash.
        key = fingerprint.hash_values(self._cache_key, prepared.index.crop.loc[rows].tolist())
        description = f"FF-GAN's coefficients of {len(rows)} faces"
        return get_or_compute(description, key, lambda: self._fit_rows(prepared, rows))

    def _fit_rows(self, prepared: PreparedDataset, rows: np.ndarray) -> np.ndarray:
        """Fit the head to the images of `rows`. One without a face gets the mean head, whose coefficients are 0."""
        coefficients = np.zeros((len(rows), len(self._head.modes)), np.float32)
        with track_progress("Fitting the head to the frontal images", len(rows)) as advance_progress:
            for index, row in enumerate(rows):
                detection = self._face_mesh.detect_landmarks(prepared.read_crops([row])[0])
                if detection.face_logit > 0:
                    coefficients[index] = fit_head(self._head, detection.landmarks).coefficients
                advance_progress(1)
        # An image and its mirror image share their labels, so both corners of the mouth get the same smile.
        coefficients[:, _SMILE_MODES] = coefficients[:, _SMILE_MODES].mean(axis=1, keepdims=True)
        return coefficients
