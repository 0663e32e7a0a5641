"""Finding the subject of a photograph, at any scale and rotation.

The subject is the face nearest the photograph's centre, among the faces that are at least half as large as the largest.
A candidate is a detection that `FaceRefiner` has not yet verified.

Verification runs the detector again on rotated patches around a candidate, which rejects false detections and refines
the landmarks. Confidences range from 0 to 1, and a face's *side* is the longer side of its bounding box.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.images import Photo
from m2fpa_bench.detection.faces import Detector, Face, cluster_candidates
from m2fpa_bench.detection.refiner import RELIABLE_CONFIDENCE, FaceRefiner

# A candidate that is never verified counts as a face at or above this confidence.
MIN_UNVERIFIED_CONFIDENCE = 0.6
# The longer sides, in pixels, of the resized copies that are searched.
_SEARCH_SIDES = (160, 480, 1280)
_MIN_SHORTER_SIDE = 8
_MAX_CANDIDATE_COUNT = 200
# After this many verifications, the remaining candidates of low confidence are discarded.
_MAX_VERIFICATION_COUNT = 6
# A face that fills the photograph is expected to span this fraction of its longer side, and is sought at these angles.
_FILLING_FACE_FRACTION = 0.8
_FILLING_FACE_ROTATIONS = (0, 45, -45, 90, -90, 180)
# The distance from a labelled face's centre within which a candidate must lie, in sides of that face.
_MAX_LABEL_DISTANCE = 0.4


def _compute_image_center(image: np.ndarray) -> complex:
    return complex(image.shape[1] - 1, image.shape[0] - 1) / 2


def detect_candidates(photo: Photo, detector: Detector, side: int, quarter_turns: int = 0) -> list[Face]:
    """Run `detector` once on a resized copy of `photo`.

    Args:
        photo: The photograph.
        detector: The face detector.
        side: The longer side of the copy, in pixels.
        quarter_turns: The copy's clockwise rotation, in multiples of 90 degrees.

    Returns:
        The candidates in the pixels of `photo`, by descending confidence.
    """
    scale = side / max(photo.width, photo.height)
    pixels, reduction_factor = photo.get_scaled_pixels(scale)
    remaining_scale = scale * reduction_factor
    if min(pixels.shape[:2]) * remaining_scale < _MIN_SHORTER_SIDE:
        return []
    resized_image = cv2.resize(pixels, None, fx=remaining_scale, fy=remaining_scale, interpolation=cv2.INTER_LINEAR)
    rotated_image = np.ascontiguousarray(np.rot90(resized_image, -quarter_turns))
    # Points are complex numbers x + iy. Pixel centres lie on integers, so scaling is about (-0.5, -0.5).
    photo_center = (_compute_image_center(resized_image) + 0.5 + 0.5j) / scale - 0.5 - 0.5j
    to_photo = frame.create_similarity_matrix(
        1j**-quarter_turns / scale + 0j, _compute_image_center(rotated_image), photo_center
    )
    faces = cluster_candidates(detector(rotated_image), _MAX_CANDIDATE_COUNT)
    return [face.apply_transform(to_photo) for face in faces]


def _create_square_region(center_x: float, center_y: float, side: float) -> Face:
    """Return a `Face` that has only a box."""
    return Face(np.array([0, center_x, center_y, side, side, *np.zeros(10)]))


def _iter_searches(photo: Photo, detector: Detector, region: Face) -> Iterator[tuple[list[Face], float]]:
    """Yield each search's candidates and its clockwise rotation in degrees, the cheap and likely searches first.

    `region` is where a face that fills the photograph is expected, or the box that the dataset labels.
    """
    longer_side = max(photo.width, photo.height)
    sides = sorted({max(_SEARCH_SIDES[0], min(side, longer_side)) for side in _SEARCH_SIDES})
    for side in sides:
        yield detect_candidates(photo, detector, side, 0), 0
    # A face that fills the image is detected only with a margin around it.
    for degrees in _FILLING_FACE_ROTATIONS:
        face = FaceRefiner(photo, detector).detect_in_patch(region, degrees)
        if face is not None:
            yield [face], degrees
    for side in sides:
        for quarter_turns in (1, -1, 2):
            candidates = detect_candidates(photo, detector, side, quarter_turns)
            yield [face for face in candidates if face.confidence >= MIN_UNVERIFIED_CONFIDENCE], 90 * quarter_turns


def _select_subject(refiner: FaceRefiner, candidates: list[Face], degrees: float) -> tuple[Face, int] | None:
    """Return the refined subject and the face count, or None if every candidate is false.

    Verification is slow, so a candidate is verified only if the choice depends on it. `degrees` is the rotation at
    which `candidates` were detected.
    """
    photo_center = np.array([refiner.photo.width, refiner.photo.height]) / 2
    faces = list(candidates)
    verified_faces: list[Face] = []
    verification_count = 0

    def is_counted(face: Face) -> bool:
        return face in verified_faces or face.confidence >= MIN_UNVERIFIED_CONFIDENCE

    while faces:
        largest = max(faces, key=lambda face: face.side)
        faces_by_distance = sorted(faces, key=lambda face: float(np.hypot(*face.center - photo_center)))
        subject = next(face for face in faces_by_distance if face.side >= largest.side / 2)
        is_largest_uncertain = largest not in verified_faces and largest.confidence < RELIABLE_CONFIDENCE
        if subject not in verified_faces:
            candidate = subject
        elif subject is not faces_by_distance[0] and is_largest_uncertain:
            candidate = largest  # Its size excluded a more central face.
        else:
            return subject, sum(map(is_counted, faces))

        faces.remove(candidate)
        refined = refiner.refine_candidate(candidate, degrees)
        if refined is not None and not any(map(refined.has_overlap, verified_faces)):
            faces = [refined, *(face for face in faces if not refined.has_overlap(face))]
            verified_faces.append(refined)
        verification_count += 1
        if verification_count >= _MAX_VERIFICATION_COUNT:
            faces = [face for face in faces if is_counted(face)]
    return None


def locate_subject(photo: Photo, detector: Detector, labelled_box: np.ndarray | None = None) -> tuple[Face, int]:
    """Find the subject of `photo`.

    Args:
        photo: The photograph.
        detector: The face detector.
        labelled_box: The (centre x, centre y, side), in pixels, of the face that the dataset labels. If it is given,
            faces elsewhere are ignored.

    Returns:
        The subject with refined landmarks, and the number of faces in the photograph.

    Raises:
        BadImageError: If no face is found.
    """
    if labelled_box is None:
        side = _FILLING_FACE_FRACTION * max(photo.width, photo.height)
        region = _create_square_region(photo.width / 2, photo.height / 2, side)
    else:
        region = _create_square_region(*labelled_box)
    for candidates, degrees in _iter_searches(photo, detector, region):
        if labelled_box is not None:
            max_distance = _MAX_LABEL_DISTANCE * region.side
            candidates = [face for face in candidates if abs(face.center - region.center).max() < max_distance]
        subject_and_count = _select_subject(FaceRefiner(photo, detector), candidates, degrees)
        if subject_and_count is not None:
            return subject_and_count
    # The last resort is a side view that the photograph's edges cut off.
    # A black border would hide most of a truncated profile's outline.
    profile = FaceRefiner(photo, detector, "blurred").find_truncated_profile(region)
    if profile is None:
        raise BadImageError("no face found")
    return profile, 1
