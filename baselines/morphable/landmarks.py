"""The standard 68 facial landmarks, taken from MediaPipe's face mesh.

The jaw's landmarks are fixed points on the head, and do not slide along its silhouette as it turns. Inputs are crop
frames, the aligned square images that `prepare` stores. Landmarks are in pixels of the 128-pixel frame, whatever the
input's size.
"""

import threading
from collections import OrderedDict
from typing import NamedTuple

import cv2
import numpy as np

from m2fpa_bench.core import fingerprint, frame
from m2fpa_bench.core.image_arrays import resize_square_image
from m2fpa_bench.core.weights import WeightsFile

# The face mesh's point for each of the 68 landmarks.
_JAW_POINTS = (127, 234, 93, 132, 58, 136, 150, 176, 152, 400, 379, 365, 288, 361, 323, 454, 356)
_BROW_POINTS = (70, 63, 105, 66, 107, 336, 296, 334, 293, 300)
_NOSE_POINTS = (168, 197, 5, 4, 75, 97, 2, 326, 305)
_EYE_POINTS = (33, 160, 158, 133, 153, 144, 362, 385, 387, 263, 373, 380)
_MOUTH_POINTS = (61, 39, 37, 0, 267, 269, 291, 405, 314, 17, 84, 181, 78, 82, 13, 312, 308, 317, 14, 87)
_LANDMARK_POINTS = [*_JAW_POINTS, *_BROW_POINTS, *_NOSE_POINTS, *_EYE_POINTS, *_MOUTH_POINTS]
JAW_LANDMARK_COUNT = len(_JAW_POINTS)

# Indices among the 68 landmarks. Left and right are the image's.
_LEFT_EYE = np.s_[36:42]
_RIGHT_EYE = np.s_[42:48]
_NOSE_TIP = 30
_LEFT_MOUTH_CORNER = 48
_RIGHT_MOUTH_CORNER = 54

_NETWORK_INPUT_SIDE = 192
# The square that the network's first pass sees, in pixels. Points are complex numbers x + iy.
_FIRST_CROP_CENTRE = 64 + 70j
_FIRST_CROP_SIDE = 140
# The side of the second pass's square, relative to the extent of the first pass's points.
_SECOND_CROP_SCALE = 1.5
# An entry takes about 1.5 KB.
_MAX_CACHED_DETECTIONS = 32_768


class MeshDetection(NamedTuple):
    """The `landmarks` (68, 2) of one image, and the network's `face_logit`, which is positive if it finds a face."""

    landmarks: np.ndarray
    face_logit: float


def reduce_to_five_landmarks(landmarks: np.ndarray) -> np.ndarray:
    """Return the eyes' centres, the nose tip and the mouth's corners (5, D), from 68 `landmarks` (68, D)."""
    return np.array(
        [
            landmarks[_LEFT_EYE].mean(axis=0),
            landmarks[_RIGHT_EYE].mean(axis=0),
            landmarks[_NOSE_TIP],
            landmarks[_LEFT_MOUTH_CORNER],
            landmarks[_RIGHT_MOUTH_CORNER],
        ]
    )


class FaceMesh:
    """MediaPipe's face mesh network, run by OpenCV. It is thread-safe: each thread loads its own copy."""

    def __init__(self, weights_file: WeightsFile) -> None:
        self._model_bytes = np.fromfile(weights_file.path, np.uint8)
        self._thread_state = threading.local()

    def _run_on_square(self, image: np.ndarray, centre: complex, side: float) -> tuple[np.ndarray, float]:
        """Run the network on a square of `image`, and return all mesh points in `image`'s pixels and the face logit."""
        if not hasattr(self._thread_state, "network"):
            self._thread_state.network = cv2.dnn.readNetFromTFLite(self._model_bytes)
        network = self._thread_state.network
        image_to_input = frame.create_similarity_matrix(
            _NETWORK_INPUT_SIDE / side, centre, _NETWORK_INPUT_SIDE * (0.5 + 0.5j)
        )
        input_shape = (_NETWORK_INPUT_SIDE, _NETWORK_INPUT_SIDE)
        square = cv2.warpAffine(image, image_to_input, input_shape, borderMode=cv2.BORDER_REPLICATE)
        network.setInput(cv2.dnn.blobFromImage(square, 1 / 255))
        face_logit, flat_points = sorted(network.forward(network.getUnconnectedOutLayersNames()), key=np.size)
        points = frame.transform_points(flat_points.reshape(-1, 3)[:, :2], cv2.invertAffineTransform(image_to_input))
        return points, face_logit.item()

    def detect_landmarks(self, image: np.ndarray) -> MeshDetection:
        """Detect the face in `image`, uint8 RGB (side, side, 3). A second pass refines the first on a fitted square."""
        image = resize_square_image(image, frame.DEFAULT_SIZE)
        rough_points, _ = self._run_on_square(image, _FIRST_CROP_CENTRE, _FIRST_CROP_SIDE)
        top_left = rough_points.min(axis=0)
        bottom_right = rough_points.max(axis=0)
        centre = complex(*(top_left + bottom_right) / 2)
        extent = max(*(bottom_right - top_left), 1)
        points, face_logit = self._run_on_square(image, centre, _SECOND_CROP_SCALE * extent)
        return MeshDetection(points[_LANDMARK_POINTS], face_logit)


class CachedFaceMesh:
    """A thread-safe cache of a face mesh's detections, keyed by the image's pixels.

    `evaluate` checks every image before it frontalizes any, and both phases need the landmarks. Only the check
    stores them, dropping the oldest beyond `capacity`. If frontalization stored its misses too, then on a dataset
    larger than the cache it would evict each entry just before reaching it.
    """

    def __init__(self, face_mesh: FaceMesh, capacity: int = _MAX_CACHED_DETECTIONS) -> None:
        self._face_mesh = face_mesh
        self._capacity = capacity
        self._detections: OrderedDict[str, MeshDetection] = OrderedDict()
        self._lock = threading.Lock()

    def detect_landmarks(self, image: np.ndarray, *, should_store: bool) -> MeshDetection:
        """Return the detection of `image`, uint8 RGB (side, side, 3). Its landmarks are shared, and so read-only.

        Args:
            image: A crop frame.
            should_store: Whether to add the detection to the cache, if it is not there.
        """
        key = fingerprint.hash_bytes(np.ascontiguousarray(image))
        with self._lock:
            detection = self._detections.get(key)
        if detection is not None:
            return detection
        detection = self._face_mesh.detect_landmarks(image)
        detection.landmarks.flags.writeable = False
        if should_store:
            with self._lock:
                self._detections[key] = detection
                if len(self._detections) > self._capacity:
                    self._detections.popitem(last=False)
        return detection
