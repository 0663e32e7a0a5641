"""The detector interface, and the clustering of a detector's raw candidates into faces.

A candidate is one row of a detector's output, before non-maximum suppression, so one face has many. The crop frame is
the square coordinate system into which every face is aligned (see `core.frame`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from m2fpa_bench.core import frame

# Maps a uint8 RGB image to candidates, (N, 15). The columns are the confidence from 0 to 1, the box's centre (x, y),
# its width and height, and five (x, y) landmarks: the left and right eye, the nose tip, and the left and right mouth
# corner, as seen in the image. Lengths are in the image's pixels.
Detector = Callable[[np.ndarray], np.ndarray]
# Detectors return no candidate with a lower confidence.
MIN_CANDIDATE_CONFIDENCE = 0.1

# A weighted mean of rows uses each confidence to this power as the weight, so the most confident rows dominate.
# The first is for the candidates of one cluster, and the second for repeated detections of one face.
_CANDIDATE_WEIGHT_EXPONENT = 4
_FACE_WEIGHT_EXPONENT = 8
# Distances from a cluster's best candidate, in sides of its box. Candidates within the first are averaged, and those
# within the second are suppressed.
_VOTING_DISTANCE = 0.3
_SUPPRESSION_DISTANCE = 0.5
# An averaged candidate needs this fraction of the best candidate's confidence.
_VOTING_CONFIDENCE_RATIO = 0.7


@dataclass(frozen=True, eq=False)
class Face:
    """A detected face. `values`, (15,), has the layout of one row of a `Detector`'s output."""

    values: np.ndarray

    @property
    def confidence(self) -> float:
        """The detector's confidence, from 0 to 1."""
        return float(self.values[0])

    @property
    def center(self) -> np.ndarray:
        """The (x, y) of the bounding box's centre."""
        return self.values[1:3]

    @property
    def extent(self) -> np.ndarray:
        """The bounding box's (width, height)."""
        return self.values[3:5]

    @property
    def side(self) -> float:
        """The length of the bounding box's longer side."""
        return float(max(self.values[3], self.values[4]))

    @property
    def landmarks(self) -> np.ndarray:
        """The five (x, y) landmarks, (5, 2)."""
        return self.values[5:].reshape(5, 2)

    @cached_property
    def alignment_matrix(self) -> np.ndarray:
        """The 2x3 similarity transform from the image to the crop frame."""
        return frame.estimate_alignment(self.landmarks)

    @property
    def alignment_degrees(self) -> float:
        """The clockwise rotation of the image that makes the face upright, in degrees from -180 to 180."""
        return frame.get_rotation_degrees(self.alignment_matrix)

    def apply_transform(self, matrix: np.ndarray, is_reflection: bool = False) -> "Face":
        """Return the face in other coordinates.

        Args:
            matrix: A 2x3 similarity transform from the face's coordinates to the new ones. The box is moved and
                scaled, but not rotated.
            is_reflection: Whether `matrix` also mirrors, in which case the left and right landmarks are swapped.
        """
        landmarks = self.landmarks[frame.MIRRORED_LANDMARK_ORDER] if is_reflection else self.landmarks
        parts = [
            self.values[:1],
            frame.transform_points(self.center, matrix),
            self.extent * frame.get_scale_factor(matrix),
            frame.transform_points(landmarks, matrix).ravel(),
        ]
        return Face(np.concatenate(parts))

    def has_overlap(self, other: "Face") -> bool:
        """Return whether the smaller face's centre lies in a square box around the larger face."""
        return bool(abs(self.center - other.center).max() < max(self.side, other.side) / 2)


def _compute_weighted_mean(rows: np.ndarray, exponent: int) -> Face:
    """Average detector `rows` with weights of confidence ** `exponent`. The result keeps the highest confidence."""
    weights = rows[:, 0] ** exponent
    values = weights @ rows / weights.sum()
    values[0] = rows[:, 0].max()
    return Face(values)


def average_faces(faces: Sequence[Face]) -> Face:
    """Return the confidence-weighted mean of several detections of one face, with the highest of their confidences."""
    if len(faces) == 1:
        return faces[0]
    return _compute_weighted_mean(np.array([face.values for face in faces]), _FACE_WEIGHT_EXPONENT)


def cluster_candidates(candidates: np.ndarray, max_count: int) -> list[Face]:
    """Apply non-maximum suppression with box voting to a `Detector`'s output, (N, 15).

    Returns:
        Up to `max_count` faces, by descending confidence. Each is the weighted mean of a cluster's strong candidates.
    """
    faces: list[Face] = []
    while len(candidates) and len(faces) < max_count:
        confidences = candidates[:, 0]
        best = Face(candidates[confidences.argmax()])
        distances = abs(candidates[:, 1:3] - best.center).max(axis=1) / max(best.extent)
        is_voter = (distances < _VOTING_DISTANCE) & (confidences > _VOTING_CONFIDENCE_RATIO * confidences.max())
        faces.append(_compute_weighted_mean(candidates[is_voter], _CANDIDATE_WEIGHT_EXPONENT))
        candidates = candidates[distances > _SUPPRESSION_DISTANCE]
    return faces
