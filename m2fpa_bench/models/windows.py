"""The rectangles of the crop frame that models take as input.

The crop frame is the square, aligned face image that `prepare` stores. Faces are aligned so that five landmarks (the
eyes, the nose tip and the mouth corners) lie near fixed positions, which are called a template. A recognizer that was
trained with another template gets the window of the frame in which the two templates coincide.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import UserError

# A window cannot rotate, so a template must be upright within this angle, in either direction.
_MAX_TEMPLATE_ROLL_DEGREES = 5
# A template that spans fewer pixels than this was probably given in normalized coordinates.
_MIN_TEMPLATE_EXTENT = 2
_LANDMARK_COUNT = 5

# The crop of the recognizer LightCNN, in its own pixels: its side, the midpoint of the eyes, and the vertical distance
# from there to the midpoint of the mouth.
_LIGHTCNN_SIDE = 128
_LIGHTCNN_EYES_X = 64
_LIGHTCNN_EYES_Y = 40
_LIGHTCNN_EYE_MOUTH_DISTANCE = 48


class Window(NamedTuple):
    """A rectangle, in pixels of a 128-pixel crop frame, measured from the frame's top left corner."""

    left: float
    top: float
    width: float
    height: float

    def with_aspect_ratio(self, shape: Sequence[int]) -> "Window":
        """Return a window of the same centre and height, with the aspect ratio of `shape`, which is (height, width)."""
        width = self.height * shape[1] / shape[0]
        return Window(self.left + (self.width - width) / 2, self.top, width, self.height)

    @property
    def overhang(self) -> float:
        """The largest distance by which the window extends beyond an edge of the frame, or 0."""
        return max(
            0,
            -self.left,
            -self.top,
            self.left + self.width - frame.DEFAULT_SIZE,
            self.top + self.height - frame.DEFAULT_SIZE,
        )


def _compute_eye_mouth_window() -> Window:
    """Return the window of LightCNN's crop, which is defined by the midpoints of the eyes and of the mouth."""
    landmarks = frame.get_landmark_template()
    eyes_x, eyes_y = landmarks[:2].mean(axis=0)
    _, mouth_y = landmarks[3:].mean(axis=0)
    scale = (mouth_y - eyes_y) / _LIGHTCNN_EYE_MOUTH_DISTANCE  # frame pixels for each pixel of the crop
    # Landmarks are measured from the centre of the first pixel, and windows from its corner, half a pixel earlier.
    left = eyes_x + 0.5 - (_LIGHTCNN_EYES_X + 0.5) * scale
    top = eyes_y + 0.5 - (_LIGHTCNN_EYES_Y + 0.5) * scale
    return Window(left, top, _LIGHTCNN_SIDE * scale, _LIGHTCNN_SIDE * scale)


CROP_WINDOWS = {
    # The standard 112x112 crop of the recognizers ArcFace and SFace. `WINDOW_LEFT` centres it horizontally.
    "five-point": Window(frame.WINDOW_LEFT, 0, 112, 112),
    # That crop enlarged to 128 pixels, and then cut to its central 112.
    "five-point-centre": Window(frame.WINDOW_LEFT + 7, 7, 98, 98),
    "eye-mouth": _compute_eye_mouth_window(),
    "frame": Window(0, 0, frame.DEFAULT_SIZE, frame.DEFAULT_SIZE),
}


def _parse_template(template: Sequence[Any], model_name: str) -> np.ndarray:
    """Return the template as (5, 2) points."""
    coordinates: np.ndarray = np.ravel(np.asarray(template, float))
    if len(coordinates) == 2 * _LANDMARK_COUNT and np.isfinite(coordinates).all():
        landmarks = coordinates.reshape(_LANDMARK_COUNT, 2)
        if np.ptp(landmarks, axis=0).min() >= _MIN_TEMPLATE_EXTENT:
            return landmarks
    raise UserError(f"{model_name}: a template is x and y of five points, in pixels of the model's input.")


def compute_template_window(template: Sequence[Any], shape: Sequence[int], model_name: str) -> Window:
    """Return the window that brings the frame's landmarks closest to a model's own template.

    Args:
        template: Five (x, y) positions in pixels of the model's input, nested or flat.
        shape: The (height, width) of that input.
        model_name: The name for error messages.

    Raises:
        UserError: If the template is malformed, rotated or mirrored.
    """
    landmarks = _parse_template(template, model_name)
    # The (2, 3) similarity transform from pixels of the model's input to pixels of the 128-pixel frame.
    input_to_frame = frame.estimate_alignment(landmarks)
    left_eye_x, right_eye_x, _, left_mouth_x, right_mouth_x = landmarks[:, 0]
    is_mirrored = left_eye_x > right_eye_x or left_mouth_x > right_mouth_x
    if is_mirrored or abs(frame.get_rotation_degrees(input_to_frame)) > _MAX_TEMPLATE_ROLL_DEGREES:
        raise UserError(
            f"{model_name}: the template must be upright, in this order: the eye on the image's left, the other eye, "
            "the nose tip, the mouth corner on the image's left, the other corner."
        )
    scale = frame.get_scale_factor(input_to_frame)
    centroid = landmarks.mean(axis=0)
    # The half pixels convert between landmark coordinates, which start at a pixel's centre, and its corner.
    left, top = frame.transform_points(centroid, input_to_frame) + 0.5 - (centroid + 0.5) * scale
    height, width = shape
    return Window(*(round(float(value), 3) for value in (left, top, width * scale, height * scale)))
