"""Aligning one image into the crop frame, by each method of `--landmarks`.

The crop frame is the square coordinate system in which five facial landmarks lie near fixed template positions (see
`core.frame`). The methods are:

- `yunet`, `retinaface`: that detector finds the photograph's main face and its landmarks.
- `fan`: YuNet finds the face, and the Face Alignment Network predicts its landmarks.
- `given`: the data supplies the landmarks.
- `aligned112`: the image is already a standard 112x112 recognizer crop. It is copied to the position that such a crop
  has in the frame, and the rest is black.
- `none`: the whole image is resized to the frame.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import BadImageError, UserError, validate_choices
from m2fpa_bench.core.images import Photo
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.detection.faces import Detector, Face
from m2fpa_bench.detection.refiner import FaceRefiner
from m2fpa_bench.detection.subject_search import locate_subject

_MODEL_NAMES_BY_METHOD = {
    "yunet": ["yunet"],
    "retinaface": ["retinaface"],
    "fan": ["yunet", "fan"],
    "given": [],
    "aligned112": [],
    "none": [],
}
# Increment it when a change to `core.frame` or `detection` alters the crops, so that `prepare` never mixes versions.
ALIGNMENT_VERSION = 3
# An image is blank if every colour channel has a lower standard deviation, in levels from 0 to 255.
_MIN_STANDARD_DEVIATION = 0.5
_STANDARD_CROP_SIDE = 112


@dataclass(frozen=True)
class AlignedFace:
    """One face in the crop frame.

    Attributes:
        photo: The source photograph.
        pixels: The crop, uint8 RGB (size, size, 3).
        matrix: The 2x3 affine transform from the photograph's pixels to the crop's.
        landmarks: The eyes, nose tip and mouth corners as (x, y) in the crop's pixels, (5, 2). The methods
            `aligned112` and `none` give the template's positions.
        confidence: The detector's confidence, or None if no detector was used.
        face_count: The number of faces in the photograph.
    """

    photo: Photo
    pixels: np.ndarray
    matrix: np.ndarray
    landmarks: np.ndarray
    confidence: float | None
    face_count: int


def list_alignment_weights(method: str, user_path: Path | None) -> dict[str, Path | None]:
    """Validate `--landmarks METHOD[=USER_PATH]`, and return the models that it needs.

    Returns:
        The weights file of each model by its name. None stands for the published weights.
    """
    validate_choices([method], _MODEL_NAMES_BY_METHOD, "Unknown landmarks")
    if user_path and method in ("aligned112", "none"):
        raise UserError(f"--landmarks {method} takes no file, got {user_path}.")
    return {name: user_path if name == method else None for name in _MODEL_NAMES_BY_METHOD[method]}


def _load_detector(method: str, weights: Mapping[str, WeightsFile], device: str) -> Detector | None:
    """Return the detector of `method`, if it has one. The imports are lazy, because they are slow."""
    if method == "retinaface":
        from m2fpa_bench.detection.retinaface import RetinaFace

        return RetinaFace(weights["retinaface"], device)
    if method in ("yunet", "fan"):
        from m2fpa_bench.detection.yunet import YuNet

        return YuNet(weights["yunet"])
    return None


def _parse_given_landmarks(coordinates: np.ndarray | None, photo: Photo) -> np.ndarray:
    """Return ten `coordinates` as landmarks, (5, 2), or raise if they are NaN or centred outside `photo`."""
    if coordinates is None or np.isnan(coordinates).any():
        raise BadImageError("no landmarks given")
    landmarks = coordinates.reshape(5, 2)
    center = landmarks.mean(axis=0)
    if not ((center >= 0) & (center < (photo.width, photo.height))).all():
        raise BadImageError("landmarks outside the image")
    return landmarks


class Aligner:
    """Aligns images by one method. It is thread-safe.

    Args:
        method: The method of `--landmarks`.
        weights: The files of the models that `list_alignment_weights` names.
        size: The side of a crop, in pixels.
        device: The torch device of RetinaFace and FAN. YuNet always runs on the CPU.

    Attributes:
        detector: The method's face detector, or None if it has none.
        uses_gpu: Whether aligning an image runs a model on a GPU.
    """

    def __init__(self, method: str, weights: Mapping[str, WeightsFile], size: int, device: str) -> None:
        self._method = method
        self._size = size
        self.uses_gpu = device != "cpu" and method in ("retinaface", "fan")
        self.detector = _load_detector(method, weights, device)
        if method == "fan":
            from m2fpa_bench.detection.fan import FanLandmarker

            self._fan_landmarker = FanLandmarker(weights["fan"], device)

    def __call__(self, source: Path | bytes, annotation: np.ndarray | None = None) -> AlignedFace:
        """Align the main face of an image.

        Args:
            source: The image file, or its contents.
            annotation: For the method `given`, the ten landmark coordinates. For a detector, optionally the
                (centre x, centre y, side) of the face to find. Both are in the image's pixels.

        Raises:
            BadImageError: If the image cannot be read or aligned. Its message is the stored failure reason.
        """
        photo = Photo(source)
        if self.detector:
            face, face_count = locate_subject(photo, self.detector, annotation)
            return self._align_detected_face(photo, face, face_count)
        if self._method == "given":
            photo_landmarks = _parse_given_landmarks(annotation, photo)
            matrix = frame.estimate_alignment(photo_landmarks, self._size)
            landmarks = frame.transform_points(photo_landmarks, matrix)
        else:
            matrix = self._compute_whole_image_matrix(photo)
            landmarks = frame.get_landmark_template(self._size)
        if self._is_blank(photo, matrix):
            raise BadImageError("blank image")
        # An image that fills the frame needs no black border, which would only darken its outermost pixels.
        pixels = frame.warp_photo(photo, matrix, self._size, "repeated" if self._method == "none" else "black")
        return AlignedFace(photo, pixels, matrix, landmarks, confidence=None, face_count=1)

    def align_candidate(
        self, photo: Photo, candidate: Face, face_count: int, rotation_degrees: float
    ) -> AlignedFace | None:
        """Refine and align a face that the caller has detected, or return None if it is a false detection.

        Args:
            photo: The photograph, or a video's frame.
            candidate: The unrefined detection.
            face_count: The number of faces in `photo`.
            rotation_degrees: The clockwise rotation of `photo` at which `candidate` was detected.
        """
        assert self.detector
        try:
            face = FaceRefiner(photo, self.detector).refine_candidate(candidate, rotation_degrees)
            return None if face is None else self._align_detected_face(photo, face, face_count)
        except BadImageError:
            return None

    def _align_detected_face(self, photo: Photo, face: Face, face_count: int) -> AlignedFace:
        photo_landmarks = self._fan_landmarker(photo, face) if self._method == "fan" else face.landmarks
        matrix = frame.estimate_alignment(photo_landmarks, self._size)
        pixels = frame.warp_photo(photo, matrix, self._size)
        return AlignedFace(
            photo, pixels, matrix, frame.transform_points(photo_landmarks, matrix), face.confidence, face_count
        )

    def _is_blank(self, photo: Photo, matrix: np.ndarray) -> bool:
        _, standard_deviations = cv2.meanStdDev(frame.warp_photo(photo, matrix, self._size, "repeated"))
        return bool(standard_deviations.max() < _MIN_STANDARD_DEVIATION)

    def _compute_whole_image_matrix(self, photo: Photo) -> np.ndarray:
        """Return the 2x3 transform from `photo` to the crop, for the methods that use no landmarks."""
        if self._method == "aligned112":
            if (photo.width, photo.height) != (_STANDARD_CROP_SIDE, _STANDARD_CROP_SIDE):
                raise BadImageError("not 112x112")
            top_left_corner = -0.5 - 0.5j  # As x + iy. Pixel centres lie on integers.
            scale = self._size / frame.DEFAULT_SIZE
            return frame.create_similarity_matrix(
                scale + 0j, top_left_corner, top_left_corner + frame.WINDOW_LEFT * scale
            )
        scale_x = self._size / photo.width
        scale_y = self._size / photo.height
        # The offsets make the images' outer edges coincide, since pixel centres lie on integers.
        return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2]])
