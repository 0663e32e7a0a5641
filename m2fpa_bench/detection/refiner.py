"""Verifying one candidate face and refining its landmarks, by running the detector again on rotated patches.

A patch is a small square image around the candidate. Rotations are clockwise, in degrees, and are applied to the
photograph. Every `Face` here is in the pixels of the unrotated photograph.

A detector is trained on upright faces. It is almost as confident of an upside-down face, and it reports only a fraction
of a face's roll (in-plane tilt). So refinement has three steps:

1. Unless the confidence is high, try rotations around the whole circle on small patches.
2. Correct the roll: rotate iteratively, until the detector reports a level face.
3. Average detections on mirrored and slightly rotated patches, until the landmarks converge.

Confidences range from 0 to 1. A face is *upright* if it is within 60 degrees of vertical in the photograph, and *level*
if the detector reports almost no roll in the patch. The *crop frame* is the 128-pixel square into which faces are
aligned, and the *template* is the standard position of the five landmarks in it. A face counts as *frontal* if its
aligned landmarks fit the template, and otherwise as a *profile*.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.images import Photo
from m2fpa_bench.detection.faces import Detector, Face, average_faces, cluster_candidates

# Sides of a patch in pixels. It spans `_PATCH_TO_FACE_RATIO` sides of the face's box.
_PATCH_SIDE = 128
_COARSE_PATCH_SIDE = 96
_PATCH_TO_FACE_RATIO = 1.6

# At or above these confidences a detection is assumed to be a face; to be upright; and to need no upside-down check.
RELIABLE_CONFIDENCE = 0.8
_UPRIGHT_CONFIDENCE = 0.89
_CERTAINLY_UPRIGHT_CONFIDENCE = 0.92
# The mean confidence that accepts a face. Small and rotated faces need more, because blurred regions score high there.
_MIN_MEAN_CONFIDENCE = 0.75
_MIN_SMALL_OR_ROTATED_MEAN_CONFIDENCE = 0.83
_SMALL_FACE_FRACTION = 1 / 6  # Of the photograph's shorter side.
_MAX_UPRIGHT_DEGREES = 60
# The largest root-mean-square distance of a frontal face's landmarks from the template, in crop frame pixels.
_MAX_FRONTAL_RESIDUAL = 7.0

# Step 1. (minimum confidence, rotations to try). A sideways face scores less than an upside-down one.
_TRIAL_ROTATIONS = (
    (0.86, (180,)),
    (RELIABLE_CONFIDENCE, (180, 90, -90, 30, -30)),
    (0, (0, 45, -45, 180, 90, -90, 135, -135)),
)
_UPRIGHT_SCORE_BONUS = 0.035
# The runner-up rotation is also refined if it is this far from the best, and its confidence is within this margin.
_MIN_RUNNER_UP_DEGREES = 60
_RUNNER_UP_CONFIDENCE_MARGIN = 0.05
# A result that is not upright, and is less confident than this, is compared with these nearly upright rotations.
_UPRIGHT_RETRY_CONFIDENCE = _UPRIGHT_CONFIDENCE + 0.01
_UPRIGHT_RETRY_ROTATIONS = (0, 30, -30)
# The upside-down check tries more rotations for a face that is tilted by more than this.
_TILTED_DEGREES = 12
# The upside-down detection is refined if its confidence is within the margin of the upright one's. It wins if it then
# exceeds both that and `_UPRIGHT_CONFIDENCE` by the gain.
_UPSIDE_DOWN_CONFIDENCE_MARGIN = 0.03
_MIN_UPSIDE_DOWN_GAIN = 0.015

# Step 2. YuNet reports about 40% of a roll, so the correction is a multiple of it. Profiles are noisier, and get a
# smaller gain and a wider tolerance.
_FRONTAL_ROLL_GAIN = 2.0
_PROFILE_ROLL_GAIN = 1.6
_FRONTAL_ROLL_TOLERANCE_DEGREES = 2.5
_PROFILE_ROLL_TOLERANCE_DEGREES = 5.0
_MAX_ROLL_STEP_DEGREES = 30
_MAX_ROLL_STEP_COUNT = 4
_MAX_ROLL_STEP_CONFIDENCE_DROP = 0.03
_NEARLY_LEVEL_DEGREES = 10

# Step 3. (degrees from level, whether to mirror), in the order in which they are tried.
_AUGMENTATIONS = ((0, True), (-12, False), (12, True), (12, False), (-12, True))
# Averaging stops when a detection moves the crop by fewer pixels of the crop frame than this. Recognizers tolerate
# more misalignment of a frontal face.
_FRONTAL_CONVERGENCE_PIXELS = 3.0
_PROFILE_CONVERGENCE_PIXELS = 1.0

# For `find_truncated_profile`: patch sides, rotations, the mean confidence, and the face's side over the region's.
_TRUNCATED_PROFILE_PATCH_SIDES = (128, 160, 192, 256)
_TRUNCATED_PROFILE_ROTATIONS = (0, 25, -25)
_MIN_TRUNCATED_PROFILE_CONFIDENCE = 0.6
_MIN_TRUNCATED_PROFILE_FRACTION = 0.6


class _RotatedDetection(NamedTuple):
    """A face that was detected on a patch rotated by `degrees`."""

    degrees: float
    face: Face


@dataclass(frozen=True)
class _OrientationHypothesis:
    """A face refined from one starting rotation, with the mean confidence of the detections that were averaged."""

    face: Face
    mean_confidence: float

    @property
    def is_upright(self) -> bool:
        return _is_upright(self.face)

    @property
    def score(self) -> float:
        """The value by which hypotheses are ranked. Most photographs are upright, so that orientation is favoured."""
        return self.mean_confidence + (_UPRIGHT_SCORE_BONUS if self.is_upright else 0)


def _wrap_degrees(degrees: float) -> float:
    """Return the equivalent angle in [-180, 180)."""
    return (degrees + 180) % 360 - 180


def _is_upright(face: Face) -> bool:
    return abs(face.alignment_degrees) < _MAX_UPRIGHT_DEGREES


def _is_frontal(face: Face) -> bool:
    """Return whether the aligned landmarks of `face` fit the crop frame's frontal template."""
    residuals = frame.transform_points(face.landmarks, face.alignment_matrix) - frame.get_landmark_template()
    return bool((residuals**2).sum() < len(residuals) * _MAX_FRONTAL_RESIDUAL**2)


def _has_converged(previous: Face, current: Face) -> bool:
    """Return whether two successive estimates of a face give nearly the same crop."""
    shift = abs(frame.transform_points(current.landmarks, current.alignment_matrix - previous.alignment_matrix)).max()
    return bool(shift < (_FRONTAL_CONVERGENCE_PIXELS if _is_frontal(current) else _PROFILE_CONVERGENCE_PIXELS))


def _select_most_confident(detections: Iterable[_RotatedDetection]) -> _RotatedDetection | None:
    return max(detections, key=lambda detection: detection.face.confidence, default=None)


def _select_best_hypothesis(hypotheses: Iterable[_OrientationHypothesis]) -> _OrientationHypothesis:
    return max(hypotheses, key=lambda hypothesis: hypothesis.score)


@dataclass(frozen=True)
class FaceRefiner:
    """Refines the candidates of one photograph.

    Attributes:
        photo: The photograph.
        detector: The detector that is run on patches.
        border_mode: How a patch is filled beyond the photograph's edge. None chooses by the face's size.
    """

    photo: Photo
    detector: Detector
    border_mode: frame.EdgeMode | None = None

    def detect_in_patch(
        self, region: Face, degrees: float, mirrored: bool = False, side: int = _PATCH_SIDE
    ) -> Face | None:
        """Run the detector on one patch, and return the best face near the patch's centre, if any.

        Args:
            region: The patch is centred on this face's box. Its landmarks and confidence are ignored.
            degrees: The clockwise rotation of the patch.
            mirrored: Whether to flip the patch horizontally.
            side: The patch's side in pixels.
        """
        # Points are complex numbers x + iy, so this factor scales and rotates. `matrix` maps the photograph to the
        # patch.
        factor = side / (_PATCH_TO_FACE_RATIO * region.side) * np.exp(1j * np.radians(degrees))
        patch_center = (side - 1) / 2
        matrix = frame.create_similarity_matrix(factor, complex(*region.center), complex(patch_center, patch_center))
        if mirrored:
            matrix[0] = -matrix[0] + (0, 0, side - 1)
        # Repeated edge pixels form streaks, which hide a tightly cropped face. Further from the face, a black corner
        # distracts the detector more.
        is_tightly_cropped = min(self.photo.width, self.photo.height) < _PATCH_TO_FACE_RATIO * region.side
        border_mode = self.border_mode or ("black" if is_tightly_cropped else "repeated")
        candidates = self.detector(frame.warp_photo(self.photo, matrix, side, border_mode))
        is_central = abs(candidates[:, 1:3] - patch_center).max(axis=1) < side / 4
        faces = cluster_candidates(candidates[is_central], max_count=1)
        if not faces:
            return None
        return faces[0].apply_transform(cv2.invertAffineTransform(matrix), mirrored)

    def refine_candidate(self, candidate: Face, degrees: float = 0) -> Face | None:
        """Return `candidate` with refined landmarks, or None if it is a false detection.

        A candidate of at least `_UPRIGHT_CONFIDENCE` is never rejected.

        Args:
            candidate: A detector's face, in the photograph's pixels.
            degrees: The clockwise rotation of the image in which `candidate` was detected.
        """
        detection = _RotatedDetection(degrees, candidate)
        is_confident = candidate.confidence >= _UPRIGHT_CONFIDENCE
        best = self._refine_detection(detection) if is_confident else self._search_orientations(detection)
        is_uncertain = _MIN_MEAN_CONFIDENCE < best.mean_confidence < _CERTAINLY_UPRIGHT_CONFIDENCE
        if best.is_upright and is_uncertain and _is_frontal(best.face):
            best = self._compare_with_upside_down(best)
        is_large = best.face.side > _SMALL_FACE_FRACTION * min(self.photo.width, self.photo.height)
        min_confidence = _MIN_MEAN_CONFIDENCE if best.is_upright and is_large else _MIN_SMALL_OR_ROTATED_MEAN_CONFIDENCE
        return best.face if is_confident or best.mean_confidence >= min_confidence else None

    def find_truncated_profile(self, region: Face) -> Face | None:
        """Return an upright profile that fills `region` and is truncated by the photograph's edges, if there is one.

        Such a face lacks the forehead, ear or nose that a detector relies on, so a low confidence is accepted. Animals
        and objects are still rejected: their false detections are mostly frontal, and seldom persist at every size.
        """
        largest_side = _TRUNCATED_PROFILE_PATCH_SIDES[-1]
        best = _select_most_confident(self._detect_at_rotations(region, _TRUNCATED_PROFILE_ROTATIONS, largest_side))
        if best is None:
            return None
        attempts = [
            self.detect_in_patch(best.face, best.degrees, mirrored, side)
            for side in _TRUNCATED_PROFILE_PATCH_SIDES
            for mirrored in (False, True)
        ]
        faces = [face for face in attempts if face is not None]
        if sum(face.confidence for face in faces) < _MIN_TRUNCATED_PROFILE_CONFIDENCE * len(attempts):
            return None
        face = average_faces(faces)
        fills_region = face.side > _MIN_TRUNCATED_PROFILE_FRACTION * region.side
        return face if fills_region and _is_upright(face) and not _is_frontal(face) else None

    def _detect_at_rotations(
        self, region: Face, rotations: Sequence[float], side: int = _COARSE_PATCH_SIDE
    ) -> list[_RotatedDetection]:
        detections = []
        for degrees in rotations:
            face = self.detect_in_patch(region, degrees, side=side)
            if face is not None:
                detections.append(_RotatedDetection(degrees, face))
        return detections

    def _search_orientations(self, initial: _RotatedDetection) -> _OrientationHypothesis:
        """Try rotations of an uncertain detection (step 1), refine the promising ones, and return the best."""
        offsets = next(offsets for threshold, offsets in _TRIAL_ROTATIONS if initial.face.confidence >= threshold)
        rotations = [initial.degrees + offset for offset in offsets]
        detections = [initial, *self._detect_at_rotations(initial.face, rotations)]
        top = max(detections, key=lambda detection: detection.face.confidence)
        hypotheses = [self._refine_detection(top)]
        if hypotheses[0].mean_confidence < _UPRIGHT_CONFIDENCE:
            # The best detection of another orientation may overtake it once its roll is corrected.
            runner_up = _select_most_confident(
                detection
                for detection in detections
                if abs(_wrap_degrees(detection.degrees - top.degrees)) > _MIN_RUNNER_UP_DEGREES
            )
            if runner_up and runner_up.face.confidence > top.face.confidence - _RUNNER_UP_CONFIDENCE_MARGIN:
                hypotheses.append(self._refine_detection(runner_up))
        best = _select_best_hypothesis(hypotheses)
        if not best.is_upright and _MIN_MEAN_CONFIDENCE < best.mean_confidence < _UPRIGHT_RETRY_CONFIDENCE:
            # An upright face that is seen from below can be detected as upside down.
            upright_detections = self._detect_at_rotations(best.face, _UPRIGHT_RETRY_ROTATIONS)
            hypotheses += [self._refine_detection(detection) for detection in upright_detections]
        return _select_best_hypothesis(hypotheses)

    def _compare_with_upside_down(self, upright: _OrientationHypothesis) -> _OrientationHypothesis:
        """Return the upside-down hypothesis if it is clearly more confident than `upright`, and otherwise `upright`.

        A smiling face that is upside down and tilted can be detected as an upright one.
        """
        is_tilted = abs(upright.face.alignment_degrees) > _TILTED_DEGREES
        rotations = [180, 140, -140] if is_tilted else [180]
        detection = _select_most_confident(self._detect_at_rotations(upright.face, rotations))
        if detection is None or detection.face.confidence <= upright.mean_confidence - _UPSIDE_DOWN_CONFIDENCE_MARGIN:
            return upright
        upside_down = self._refine_detection(detection)
        min_confidence = max(upright.mean_confidence, _UPRIGHT_CONFIDENCE) + _MIN_UPSIDE_DOWN_GAIN
        return upside_down if upside_down.mean_confidence > min_confidence else upright

    def _refine_detection(self, detection: _RotatedDetection) -> _OrientationHypothesis:
        level_degrees, faces = self._correct_roll(detection)
        return self._average_until_converged(level_degrees, faces)

    def _correct_roll(self, initial: _RotatedDetection) -> tuple[float, list[Face]]:
        """Return the rotation at which the detector reports a level face (step 2), and the faces detected near it."""
        detections = [initial]
        for step_index in range(_MAX_ROLL_STEP_COUNT):
            degrees, face = detections[-1]
            roll = _wrap_degrees(face.alignment_degrees - degrees)
            is_frontal = _is_frontal(face)
            gain = _FRONTAL_ROLL_GAIN if is_frontal else _PROFILE_ROLL_GAIN
            tolerance = _FRONTAL_ROLL_TOLERANCE_DEGREES if is_frontal else _PROFILE_ROLL_TOLERANCE_DEGREES
            # The first step is always taken, since `initial` came from an image of another scale.
            if step_index > 0 and face.confidence >= RELIABLE_CONFIDENCE and abs(roll) < tolerance:
                break
            next_degrees = degrees + max(-_MAX_ROLL_STEP_DEGREES, min(gain * roll, _MAX_ROLL_STEP_DEGREES))
            next_face = self.detect_in_patch(face, next_degrees)
            if next_face is None:
                break
            if step_index > 0 and next_face.confidence < face.confidence - _MAX_ROLL_STEP_CONFIDENCE_DROP:
                break
            detections.append(_RotatedDetection(next_degrees, next_face))
        level_degrees = detections[-1].degrees
        faces = [face for degrees, face in detections if abs(degrees - level_degrees) < _NEARLY_LEVEL_DEGREES]
        return level_degrees, faces

    def _average_until_converged(self, level_degrees: float, level_faces: list[Face]) -> _OrientationHypothesis:
        """Average the last of `level_faces` with augmented detections (step 3), unless `level_faces` already agree."""
        estimate = average_faces(level_faces)
        previous_estimate = level_faces[0] if len(level_faces) > 1 else None
        faces = [level_faces[-1]]
        confidences = [level_faces[-1].confidence]
        for offset, mirrored in _AUGMENTATIONS:
            is_reliable = estimate.confidence >= RELIABLE_CONFIDENCE
            if previous_estimate and is_reliable and _has_converged(previous_estimate, estimate):
                break
            face = self.detect_in_patch(estimate, level_degrees + offset, mirrored)
            confidences.append(face.confidence if face else 0)
            if face:
                faces.append(face)
                previous_estimate = estimate
                estimate = average_faces(faces)
        return _OrientationHypothesis(estimate, sum(confidences) / len(confidences))
