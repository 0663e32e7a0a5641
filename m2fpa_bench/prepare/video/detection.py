"""Finding the faces of a video's frames at the scale and the rotation that last showed one.

The search side is the longer side, in pixels, of the resized copy of a frame on which the detector runs.

To *verify* a detection is to run the detector again on rotated patches around it (`FaceRefiner`), which rejects false
detections and finds the face's orientation. That is slow, so it is done only until one face of the video has passed,
which is then *confirmed*, and whenever another rotation is tried. Rotations are clockwise and are applied to the frame;
a quarter turn is 90 degrees.
"""

from m2fpa_bench.core.images import Photo
from m2fpa_bench.detection.faces import Detector, Face
from m2fpa_bench.detection.refiner import FaceRefiner
from m2fpa_bench.detection.subject_search import MIN_UNVERIFIED_CONFIDENCE, detect_candidates

# Longer sides of the searched copy, in pixels: for a face that fills the frame, the usual one, and for a distant one.
_MIN_SEARCH_SIDE = 160
_DEFAULT_SEARCH_SIDE = 384
_MAX_SEARCH_SIDE = 1280
# The search side is adapted so that the largest face's side, in pixels of the searched copy, is in this range.
_MIN_FACE_PIXELS = 14
_MAX_FACE_PIXELS = 160
# Only this many of a search's detections are verified, the most confident first.
_MAX_VERIFICATION_COUNT = 2
# A face that is rotated further than this from the searched orientation changes that orientation.
_MAX_ROLL_DEGREES = 65


class VideoFaceDetector:
    """Holds the search side and the rotation from one frame to the next. Faces are in the frame's own pixels."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._search_side = _DEFAULT_SEARCH_SIDE
        self._quarter_turns = 0
        self._has_confirmed_face = False
        # The number of calls of `_search_other_rotations`, which selects the rotation that gets the largest side.
        self._fallback_count = 0

    @property
    def rotation_degrees(self) -> int:
        """The clockwise rotation that makes the faces upright."""
        return 90 * self._quarter_turns

    def detect_faces(self, photo: Photo, is_thorough: bool) -> list[Face]:
        """Return the faces in `photo`. If there are none and `is_thorough`, other scales and rotations are searched.

        It updates the search side for the next frame, and may update `rotation_degrees`. The faces are unrefined.
        """
        faces = self._search_faces(photo, self._search_side, self._quarter_turns)
        if is_thorough and not faces:
            faces = self._search_other_scales(photo) or self._search_other_rotations(photo)
        if faces and not self._has_confirmed_face:
            quarter_turns = self._quarter_turns
            if (
                self._verify_faces_and_update_rotation(photo, faces, quarter_turns)
                and self._quarter_turns != quarter_turns
            ):
                faces = self._search_faces(photo, self._search_side, self._quarter_turns) or faces
        self._search_side = _DEFAULT_SEARCH_SIDE
        if faces:
            face_fraction = max(face.side for face in faces) / max(photo.width, photo.height)
            side = min(max(_DEFAULT_SEARCH_SIDE, _MIN_FACE_PIXELS / face_fraction), _MAX_FACE_PIXELS / face_fraction)
            self._search_side = int(min(max(side, _MIN_SEARCH_SIDE), _MAX_SEARCH_SIDE))
        return faces

    def _search_faces(self, photo: Photo, side: int, quarter_turns: int) -> list[Face]:
        side = min(side, max(photo.width, photo.height))
        return [
            face
            for face in detect_candidates(photo, self._detector, side, quarter_turns)
            if face.confidence >= MIN_UNVERIFIED_CONFIDENCE
        ]

    def _search_other_scales(self, photo: Photo) -> list[Face]:
        faces = self._search_faces(photo, _MIN_SEARCH_SIDE, self._quarter_turns)
        if faces or self._search_side >= min(_MAX_SEARCH_SIDE, max(photo.width, photo.height)):
            return faces
        return self._search_faces(photo, _MAX_SEARCH_SIDE, self._quarter_turns)

    def _search_other_rotations(self, photo: Photo) -> list[Face]:
        """Search the three other rotations. Until a face is confirmed, one of them in turn gets the largest side."""
        self._fallback_count += 1
        for offset in (1, 3, 2):
            is_largest = not self._has_confirmed_face and offset == 1 + self._fallback_count % 3
            side = _MAX_SEARCH_SIDE if is_largest else _DEFAULT_SEARCH_SIDE
            quarter_turns = (self._quarter_turns + offset) % 4
            faces = self._search_faces(photo, side, quarter_turns)
            if self._verify_faces_and_update_rotation(photo, faces, quarter_turns):
                return faces
        return []

    def _verify_faces_and_update_rotation(self, photo: Photo, faces: list[Face], quarter_turns: int) -> bool:
        """Return whether one of `faces`, which were found at `quarter_turns`, passes verification.

        If so, this sets `_has_confirmed_face`, and sets `_quarter_turns` to the rotation that makes that face upright.
        That may differ from `quarter_turns`: the detector also finds many faces that are sideways or upside down.
        """
        for candidate in faces[:_MAX_VERIFICATION_COUNT]:
            face = FaceRefiner(photo, self._detector).refine_candidate(candidate, 90 * quarter_turns)
            if face is not None:
                # `alignment_degrees` is the clockwise rotation of the frame that makes the face upright. `roll` is what
                # remains of it after `quarter_turns`, from -180 to 180.
                roll = (face.alignment_degrees - 90 * quarter_turns + 180) % 360 - 180
                self._quarter_turns = (
                    quarter_turns if abs(roll) < _MAX_ROLL_DEGREES else round(face.alignment_degrees / 90) % 4
                )
                self._has_confirmed_face = True
                return True
        return False
