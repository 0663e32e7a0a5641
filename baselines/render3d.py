"""`--model render3d`: render a frontal face at any pose, by fitting a 3-D head and texturing it with the face.

It needs no training, and shares its renderer with the command `profiles`. Inputs are crop frames, the aligned square
images that `prepare` stores. A pose is a pitch and a yaw in degrees: `pose` (N, 2) is the input's, and `target_pose`
(N, 2) the one to render. `landmarks` (N, 5, 2) are the eyes, the nose tip and the mouth's corners, in pixels.
`Frontalizer` is the class of every model that generates faces, at any pose.
"""

from functools import lru_cache

import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.images import Photo
from m2fpa_bench.dataset.pose import Pose
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.prepare.align import AlignedFace
from m2fpa_bench.synthetic.fit import FittedHead

# It keys the cache and is stored in results. Change it whenever the model's output changes, also through `synthetic`.
_FINGERPRINT = "c0b07a1dcbb8aef2e1ad6cda0b2b1622"
_MAX_DEGREES_FROM_FRONTAL = 20
# Results store this text.
_FAILURE_REASON = "it needs a frontal face"
# The views of one face are requested consecutively, so a small cache is enough.
_CACHED_HEAD_COUNT = 16


@lru_cache(_CACHED_HEAD_COUNT)
def _fit_textured_head(pixel_bytes: bytes, side: int, landmark_bytes: bytes) -> FittedHead:
    """Fit a head to a uint8 RGB face and its five float32 landmarks, which are passed as bytes to be hashable."""
    face = np.frombuffer(pixel_bytes, np.uint8).reshape(side, side, 3)
    landmarks = np.frombuffer(landmark_bytes, np.float32).reshape(5, 2).astype(float)
    # The face is already aligned, so it serves as its own photograph, with no detector confidence and one face.
    identity_transform = np.eye(2, 3)
    return FittedHead(AlignedFace(Photo(encode_image(face, ".png")), face, identity_transform, landmarks, None, 1))


class _PoseRenderer:
    """The model's callable."""

    # The model runner reads these.
    thread_safe = True
    draws_random_numbers = False

    def __call__(
        self, images: np.ndarray, pose: np.ndarray, landmarks: np.ndarray, target_pose: np.ndarray
    ) -> np.ndarray:
        """Return `images` (N, 3, side, side), from 0 to 255, at `target_pose`. Only the failure check reads `pose`."""
        faces = images.round().astype(np.uint8).transpose(0, 2, 3, 1)
        rendered_faces = []
        for face, five_landmarks, (pitch, yaw) in zip(faces, landmarks, target_pose.tolist(), strict=True):
            head = _fit_textured_head(face.tobytes(), len(face), five_landmarks.astype(np.float32).tobytes())
            rendered_faces.append(head.render_view(Pose(pitch, yaw))[0])
        return np.array(rendered_faces).transpose(0, 3, 1, 2)


def _find_failure_reasons(frames: np.ndarray, pose: np.ndarray, **unused_inputs: np.ndarray) -> list[str]:
    """Return, for each image, why it cannot be rendered, or an empty string if it can."""
    degrees_from_frontal = np.hypot(*pose.T)
    return [_FAILURE_REASON if degrees > _MAX_DEGREES_FROM_FRONTAL else "" for degrees in degrees_from_frontal]


def create_render3d_model() -> Frontalizer:
    """Create the model `render3d`."""
    return Frontalizer(
        "render3d",
        _PoseRenderer(),  # type: ignore[arg-type]
        size=frame.DEFAULT_SIZE,
        any_size=True,
        channels="rgb",
        range=(0, 255),
        needs=("pose", "landmarks", "target_pose"),
        # No training subjects, as opposed to unknown ones.
        trained_on=[],
        fingerprint=_FINGERPRINT,
        check=_find_failure_reasons,
    )
