"""Deciding from pixels whether two detections in one video show the same person.

No recognizer takes part, because it would select the frames that it is later scored on. The cues are those that hold
within one recording: a small network's embedding of skin, hair and clothes, and the face's texture after optical flow.
`baselines/appearance` trains the network and fits the weights of the score.

A recognizer is one of the face recognition models that the benchmark evaluates. A *patch* is a small square image
around a detection.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.images import Photo
from m2fpa_bench.detection.faces import Face
from m2fpa_bench.models.backends.onnx import open_session
from m2fpa_bench.models.poses import estimate_frame_poses

MODEL_PATH = Path(__file__).with_name("appearance.onnx")
# The key of the model's metadata under which it stores the weights of `compute_pair_features`.
SCORE_WEIGHTS_KEY = "score_weights"
PATCH_SIZE = 64
# The longer side of the detector's box spans this many pixels of the head patch.
_FACE_SIZE_IN_HEAD_PATCH = 32
# The rows and columns of the face and the hairline in the head patch.
_TEXTURE_WINDOW = np.s_[10:48, 19:45]
# From this change of pose, the texture says no more about the person than at any larger one.
_MAX_POSE_CHANGE_DEGREES = 45
# It is added to a distance before taking the logarithm, because smaller distances are noise.
_DISTANCE_OFFSET = 0.02
# Below this cosine distance two detections are nearly the same picture, and the other features are not computed.
_NEAR_IDENTICAL_DISTANCE = 0.04


def extract_head_patch(photo: Photo, face: Face, rotation_degrees: float = 0) -> np.ndarray:
    """Return the head and shoulders around `face` as (64, 64, 3) uint8 RGB, rotated clockwise by `rotation_degrees`."""
    center = (PATCH_SIZE - 1) / 2
    # Points are complex numbers x + iy, so this factor both scales and rotates.
    factor = _FACE_SIZE_IN_HEAD_PATCH / face.side * np.exp(1j * np.radians(rotation_degrees))
    matrix = frame.create_similarity_matrix(factor, complex(*face.center), complex(center, center))
    return frame.warp_photo(photo, matrix, PATCH_SIZE, "repeated")


@dataclass(frozen=True, eq=False)
class Appearance:
    """The appearance of one detected face.

    Attributes:
        embedding: The network's embedding of `head_patch`, of unit length.
        head_patch: The head and shoulders, uint8 RGB (64, 64, 3).
        face_patch: The aligned face crop, uint8 RGB (64, 64, 3).
        landmarks: The five landmarks in the pixels of `face_patch`, (5, 2).
    """

    embedding: np.ndarray
    head_patch: np.ndarray
    face_patch: np.ndarray
    landmarks: np.ndarray

    @cached_property
    def pose(self) -> np.ndarray:
        """The estimated (pitch, yaw) in degrees."""
        angles = estimate_frame_poses(self.face_patch[None], self.landmarks[None])
        return np.array([angles.pitch[0], angles.yaw[0]])

    @cached_property
    def texture(self) -> np.ndarray:
        """The head patch's band-passed grey levels divided by their local deviation, which exposure does not change."""
        grey = cv2.cvtColor(self.head_patch, cv2.COLOR_RGB2GRAY).astype(np.float32)
        detail = cv2.GaussianBlur(grey, (3, 3), 0.6) - cv2.blur(grey, (7, 7))
        noise_variance = np.float32(0.02 * grey.mean() + 0.5) ** 2
        return detail / np.sqrt(cv2.blur(detail * detail, (11, 11)) + noise_variance)


def compute_pose_change(first: Appearance, second: Appearance) -> float:
    """Return the distance between the two poses in degrees."""
    return float(np.hypot(*first.pose - second.pose))


def _quantize_texture(texture: np.ndarray) -> np.ndarray:
    """Convert a texture of about unit variance to the uint8 image that optical flow needs."""
    return (128 + 48 * texture).clip(0, 255).astype(np.uint8)


def _compute_texture_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return 1 minus the correlation of two textures, after smooth optical flow has registered them."""
    optical_flow = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_ULTRAFAST)
    optical_flow.setFinestScale(0)
    optical_flow.setPatchSize(12)
    optical_flow.setPatchStride(6)
    initial_flow = np.zeros((PATCH_SIZE, PATCH_SIZE, 2), np.float32)
    flow = optical_flow.calc(_quantize_texture(first), _quantize_texture(second), initial_flow)
    rows, columns = np.indices(first.shape, np.float32)
    flow = cv2.blur(flow, (7, 7))
    registered = cv2.remap(second, columns + flow[..., 0], rows + flow[..., 1], cv2.INTER_LINEAR)
    first = first[_TEXTURE_WINDOW]
    second = registered[_TEXTURE_WINDOW]
    return float(1 - (first * second).sum() / np.sqrt((first * first).sum() * (second * second).sum() + 1e-6))


def compute_pair_features(first: Appearance, second: Appearance) -> np.ndarray:
    """Return 6 features: a constant and two log distances, weighted once for no change of pose and once for a large.

    The distances are those of the embeddings and of the textures. The three values are multiplied by 1 - p and then by
    p, where p rises from 0 to 1 with the change of pose. So the score interpolates between two linear models.
    """
    distances = np.array(
        [1 - first.embedding @ second.embedding, _compute_texture_distance(first.texture, second.texture)]
    )
    features = np.array([1, *np.log(distances + _DISTANCE_OFFSET)])
    pose_change = min(compute_pose_change(first, second) / _MAX_POSE_CHANGE_DEGREES, 1)
    return np.concatenate([(1 - pose_change) * features, pose_change * features])


class AppearanceModel:
    """Extracts the `Appearance` of detected faces, and scores pairs of them."""

    def __init__(self, path: Path = MODEL_PATH) -> None:
        self._session = open_session(path, path)
        self._score_weights = np.array(json.loads(self._session.get_modelmeta().custom_metadata_map[SCORE_WEIGHTS_KEY]))

    def extract_appearance(self, photo: Photo, face: Face, rotation_degrees: float = 0) -> Appearance:
        """Describe `face`, which is upright once `photo` is rotated clockwise by `rotation_degrees`."""
        head_patch = extract_head_patch(photo, face, rotation_degrees)
        (embeddings,) = self._session.run(None, {"patches": head_patch.transpose(2, 0, 1)[None].astype(np.float32)})
        matrix = frame.estimate_alignment(face.landmarks, PATCH_SIZE)
        return Appearance(
            embeddings[0],
            head_patch,
            frame.warp_photo(photo, matrix, PATCH_SIZE),
            frame.transform_points(face.landmarks, matrix),
        )

    def compute_match_score(self, first: Appearance, second: Appearance) -> float:
        """Return the log odds that `first` and `second` show one person, at equal prior probabilities.

        It is infinite for nearly identical embeddings.
        """
        if 1 - first.embedding @ second.embedding < _NEAR_IDENTICAL_DISTANCE:
            return np.inf
        return float(self._score_weights @ compute_pair_features(first, second))
