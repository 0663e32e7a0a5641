"""Landmarks from the Face Alignment Network (FAN) of the `face-alignment` library, in a box from the YuNet detector."""

import threading
from typing import Any

import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.images import Photo
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.detection.faces import Face
from m2fpa_bench.models.loading.tensors import load_state_dict_strictly, read_state_dict

# The library's constant for converting the size of a YuNet box to the scale of FAN's input.
_YUNET_REFERENCE_SCALE = 165
_HOURGLASS_COUNT = 4
# FAN sees an upright square patch of this many pixels, which spans `_PATCH_TO_FACE_RATIO` sides of the face's box.
_PATCH_SIDE = 384
_PATCH_TO_FACE_RATIO = 2.0
# Indices in the 68-point layout. Left and right are the image's.
_LEFT_EYE = slice(36, 42)
_RIGHT_EYE = slice(42, 48)
_NOSE_TIP_AND_MOUTH_CORNERS = [30, 48, 54]


class FanLandmarker:
    """Predicts projected 3-D landmarks, which stay on the face in profile. It is thread-safe."""

    def __init__(self, weights: WeightsFile, device: str) -> None:
        import face_alignment
        from face_alignment.detection.folder import FaceDetector
        from face_alignment.models import FAN

        network = load_state_dict_strictly(
            FAN(_HOURGLASS_COUNT), read_state_dict(weights.path), weights.path, "FAN"
        ).to(device)

        class YuNetBoxScale(FaceDetector):
            """A stub: the caller supplies the boxes, and the library reads only their scale from its detector."""

            reference_scale = _YUNET_REFERENCE_SCALE

        class PreloadedFaceAlignment(face_alignment.FaceAlignment):
            """The library has no argument for a weights file, and would download one without checking its hash."""

            def _load_native(self, *_: object) -> Any:
                return network

        landmarks_type = face_alignment.LandmarksType.TWO_HALF_D
        self._predictor = PreloadedFaceAlignment(landmarks_type, device=device, face_detector="folder", compile=False)
        self._predictor.face_detector = YuNetBoxScale(device)
        self._lock = threading.Lock()

    def predict_68_landmarks(self, image: np.ndarray, box: np.ndarray) -> np.ndarray:
        """Return the landmarks, (68, 2), of the face in `box` (left, top, right, bottom) of a uint8 RGB `image`."""
        with self._lock:
            return self._predictor.get_landmarks_from_image(image, detected_faces=[box])[0].astype(float)

    def __call__(self, photo: Photo, face: Face) -> np.ndarray:
        """Return the five landmarks of `face`, (5, 2), in the pixels of `photo`."""
        # Points are complex numbers x + iy here, and a complex factor both rotates and scales.
        rotation = complex(*face.alignment_matrix[:, 0]) / frame.get_scale_factor(face.alignment_matrix)
        scale = _PATCH_SIDE / (_PATCH_TO_FACE_RATIO * face.extent.max())
        factor = rotation * scale
        face_center = complex(*face.center)
        patch_center = complex(_PATCH_SIDE / 2, _PATCH_SIDE / 2)
        patch = frame.warp_photo(photo, frame.create_similarity_matrix(factor, face_center, patch_center), _PATCH_SIDE)

        half_extent = face.extent * scale / 2
        box = _PATCH_SIDE / 2 + np.concatenate([-half_extent, half_extent])
        points = self.predict_68_landmarks(patch, box)
        eye_centers = [points[_LEFT_EYE].mean(axis=0), points[_RIGHT_EYE].mean(axis=0)]
        landmarks = np.array([*eye_centers, *points[_NOSE_TIP_AND_MOUTH_CORNERS]])
        return frame.transform_points(landmarks, frame.create_similarity_matrix(1 / factor, patch_center, face_center))
