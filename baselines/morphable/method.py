"""The base class of the frontalizers that fit the 3-D morphable head to each face, and need no training.

Inputs are crop frames, the aligned square images that `prepare` stores, at any size. Each comes with the five landmarks
that the face detector found: the eyes, the nose tip and the mouth's corners.

A frontalizer generates a frontal view of a face. The morphable head is a mean mesh plus weighted modes of identity and
expression. It is fitted to 68 landmarks from a second network, MediaPipe's face mesh, whose face logit is its
confidence that the image shows a face.
"""

from abc import ABC, abstractmethod

import numpy as np

from m2fpa_bench.core import frame, weights
from m2fpa_bench.models import Frontalizer

from .camera import Camera, compute_frontal_camera
from .fit import HeadFit
from .head import MorphableHead
from .landmarks import CachedFaceMesh, FaceMesh, MeshDetection, reduce_to_five_landmarks

# The names, for `m2fpa-bench weights`, of the head model and the face mesh.
WEIGHTS_NAMES = ("ict", "facemesh")
# From this face logit on, the face mesh's landmarks are accepted outright.
_CONFIDENT_FACE_LOGIT = 10
# From this one on, they are accepted within a mean distance from the detector's, in pixels of the 128-pixel frame.
_MIN_FACE_LOGIT = 0
_MAX_LANDMARK_DISTANCE = 4.5
# Results store this text.
_FAILURE_REASON = "the 68 landmarks cannot be trusted, as in profile"


def _scale_to_standard_frame(landmarks: np.ndarray, side: int) -> np.ndarray:
    """Convert `landmarks` from an image of `side` pixels to the 128-pixel frame."""
    return (landmarks + 0.5) * (frame.DEFAULT_SIZE / side) - 0.5


def _is_detection_reliable(detection: MeshDetection, five_landmarks: np.ndarray) -> bool:
    if detection.face_logit >= _CONFIDENT_FACE_LOGIT:
        return True
    distances = np.linalg.norm(reduce_to_five_landmarks(detection.landmarks) - five_landmarks, axis=1)
    return detection.face_logit >= _MIN_FACE_LOGIT and distances.mean() <= _MAX_LANDMARK_DISTANCE


class MorphableFrontalizer(ABC):
    """A frontalizer's callable. A subclass defines how the head is fitted, and how the frontal face is rendered."""

    # The model runner reads these.
    thread_safe = True
    draws_random_numbers = False

    def __init__(self) -> None:
        weights_files = weights.locate_all_weights(dict.fromkeys(WEIGHTS_NAMES))
        self.head = MorphableHead(weights_files["ict"])
        self._face_mesh = CachedFaceMesh(FaceMesh(weights_files["facemesh"]))

    @abstractmethod
    def fit_landmarks(self, landmarks: np.ndarray) -> HeadFit:
        """Fit `self.head` to the face mesh's `landmarks` (68, 2), in pixels of the 128-pixel frame."""

    @abstractmethod
    def render_frontal_face(
        self, image: np.ndarray, vertices: np.ndarray, input_camera: Camera, frontal_camera: Camera
    ) -> np.ndarray:
        """Return the frontal view of `image`, in the same shape and dtype.

        Args:
            image: float32 RGB (side, side, 3), from 0 to 255.
            vertices: (vertex count, 3), the fitted head.
            input_camera: The camera that projects `vertices` onto `image`, scaled to 128 pixels.
            frontal_camera: The camera of the frontal view.
        """

    def find_failure_reasons(self, frames: np.ndarray, landmarks: np.ndarray) -> list[str]:
        """Return, for each image, why it cannot be frontalized, or an empty string if it can.

        It also caches each image's 68 landmarks, for `__call__`.

        Args:
            frames: uint8 RGB (N, side, side, 3).
            landmarks: (N, 5, 2), in pixels of `frames`.
        """
        reasons = []
        for image, five_landmarks in zip(frames, _scale_to_standard_frame(landmarks, frames.shape[1]), strict=True):
            detection = self._face_mesh.detect_landmarks(image, should_store=True)
            reasons.append("" if _is_detection_reliable(detection, five_landmarks) else _FAILURE_REASON)
        return reasons

    def _frontalize_image(self, image: np.ndarray, five_landmarks: np.ndarray) -> np.ndarray:
        detection = self._face_mesh.detect_landmarks(image.round().astype(np.uint8), should_store=False)
        input_camera, coefficients = self.fit_landmarks(detection.landmarks)
        vertices = self.head.compute_vertices(coefficients)
        frontal_camera = compute_frontal_camera(input_camera, vertices[self.head.landmark_indices], five_landmarks)
        return self.render_frontal_face(image, vertices, input_camera, frontal_camera)

    def __call__(self, images: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        """Frontalize `images`, float32 (N, 3, side, side) from 0 to 255, with `landmarks` (N, 5, 2)."""
        faces = []
        for image, five_landmarks in zip(images, _scale_to_standard_frame(landmarks, images.shape[-1]), strict=True):
            channels_last_image = np.ascontiguousarray(image.transpose(1, 2, 0))
            faces.append(self._frontalize_image(channels_last_image, five_landmarks))
        return np.clip(faces, 0, 255).transpose(0, 3, 1, 2)

    def create_model(self, name: str, fingerprint: str, caveat: str) -> Frontalizer:
        """Wrap this callable as a model that `evaluate` can run.

        Args:
            name: The model's name in results.
            fingerprint: The identifier of the method's behaviour, which keys its cache and is stored in results.
            caveat: The sentence that tables show with its results.
        """
        return Frontalizer(
            name,
            self,  # type: ignore[arg-type]
            size=frame.DEFAULT_SIZE,
            any_size=True,
            channels="rgb",
            range=(0, 255),
            needs=("landmarks",),
            # No training subjects, as opposed to unknown ones.
            trained_on=[],
            fingerprint=fingerprint,
            check=self.find_failure_reasons,
            caveat=caveat,
        )
