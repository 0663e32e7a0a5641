"""Assigning the faces of successive frames to tracklets, by motion and appearance, so that each holds one person.

A tracklet is a sequence of detections of one person. Its references are a few of its detections, spread over time, with
which later faces are compared. Its priority measures how likely that person is to be the video's main subject.

Its *samples* are the face crops that the caller has taken from it, and its *companions* are the tracklets that have
shared a frame with it. It is *active* while new detections can extend it, and *ended* afterwards, when it can still be
merged into a later one. It has *drifted* if it has moved on to another person's face.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from m2fpa_bench.core.images import Photo
from m2fpa_bench.detection.faces import Face
from m2fpa_bench.prepare.video.appearance import AppearanceModel, compute_pose_change
from m2fpa_bench.prepare.video.tracklet import MAX_SIZE_RATIO, Detection, Tracklet, compute_face_distance

# Thresholds of `AppearanceModel.compute_match_score`, the log odds of one person: between consecutive detections;
# across an absence; and below which a tracklet has drifted from one of its own references to another person.
MIN_CONSECUTIVE_SCORE = 0.0
MIN_REIDENTIFICATION_SCORE = 2.0
_DRIFT_SCORE = -2.0
_REFERENCE_INTERVAL_SECONDS = 0.45
# Drift is tested only against a reference that is at least this old.
_MIN_DRIFT_SECONDS = 1.2
_SAME_POSE_DEGREES = 15
# In sides of the face: two faces cannot be told apart by motion within the first, and may overlap within the second.
_AMBIGUOUS_DISTANCE = 0.7
_CROWDED_DISTANCE = 1.2
_MAX_ABSENCE_SECONDS = 3
# The cap on `Detection.duration`, the weight of one detection in the priority.
_MAX_DETECTION_SECONDS = 0.5
_MAX_FACE_COUNT = 12
_MAX_ACTIVE_COUNT = 24
_MAX_ENDED_COUNT = 3
_MAX_MERGE_CANDIDATE_COUNT = 3


def _sort_by_priority(tracklets: Iterable[Tracklet]) -> list[Tracklet]:
    """Sort the likeliest subject first. A tracklet without samples may follow a false detection, and comes last."""
    return sorted(tracklets, key=lambda tracklet: (not tracklet.samples, -tracklet.priority))


def _is_crowded(face: Face, faces: Sequence[Face]) -> bool:
    return any(
        compute_face_distance(other.center, other.side, face) < _CROWDED_DISTANCE
        for other in faces
        if other is not face and other.side > face.side / MAX_SIZE_RATIO
    )


def _find_reference_at_same_pose(tracklet: Tracklet, detection: Detection, max_time: float) -> Detection | None:
    """Return the latest reference of `tracklet` up to `max_time` that has the pose of `detection`."""
    for reference in reversed(tracklet.references):
        if reference.time > max_time:
            continue
        if compute_pose_change(reference.appearance, detection.appearance) <= _SAME_POSE_DEGREES:
            return reference
    return None


class FaceTracker:
    """Maintains the tracklets of one video. Call `update_tracklets` with each inspected frame, in order."""

    def __init__(self, appearance_model: AppearanceModel) -> None:
        self._appearance_model = appearance_model
        self._active: list[Tracklet] = []
        self._ended: list[Tracklet] = []
        self._previous_time = -np.inf

    @property
    def tracklets(self) -> list[Tracklet]:
        """The tracklets that have samples, the likeliest subject first."""
        return _sort_by_priority(tracklet for tracklet in (*self._ended, *self._active) if tracklet.samples)

    def update_tracklets(
        self, time: float, photo: Photo, faces: Sequence[Face], rotation_degrees: float
    ) -> list[Tracklet]:
        """Add the `faces` of the frame `photo` at `time` seconds, and return their tracklets by falling priority.

        The faces are upright once `photo` is rotated clockwise by `rotation_degrees`.
        """
        for tracklet in list(self._active):
            if self._previous_time - tracklet.last.time > _MAX_ABSENCE_SECONDS:
                self._finish_tracklet(tracklet)
        faces = sorted(faces, key=lambda face: -face.side)[:_MAX_FACE_COUNT]
        detections = [
            Detection(
                time=time,
                duration=min(time - self._previous_time, _MAX_DETECTION_SECONDS),
                face=face,
                position=face.center / (photo.width, photo.height),
                appearance=self._appearance_model.extract_appearance(photo, face, rotation_degrees),
                is_crowded=_is_crowded(face, faces),
            )
            for face in faces
        ]
        detections = [detection for detection in detections if not self._is_ambiguous(detection)]
        assignments = self._assign_detections(detections)
        updated = [self._add_detection(detection, assignments.get(detection)) for detection in detections]
        # Merging waits until every detection is added, so that a tracklet in this frame does not count as ended.
        for tracklet in updated:
            tracklet.companions.update(updated)
            if tracklet.references[-1] is tracklet.last:
                self._merge_earlier_tracklet(tracklet)
        self._active.sort(key=lambda tracklet: (tracklet not in updated, -tracklet.priority))
        for tracklet in self._active[_MAX_ACTIVE_COUNT:]:
            self._finish_tracklet(tracklet)
        self._previous_time = time
        return sorted(updated, key=lambda tracklet: -tracklet.priority)

    def _compute_score(self, first: Detection, second: Detection) -> float:
        return self._appearance_model.compute_match_score(first.appearance, second.appearance)

    def _finish_tracklet(self, tracklet: Tracklet) -> None:
        """Move `tracklet` from the active to the ended tracklets, of which only the highest priorities are kept."""
        self._active.remove(tracklet)
        self._ended = _sort_by_priority([*self._ended, tracklet])[:_MAX_ENDED_COUNT]

    def _is_ambiguous(self, detection: Detection) -> bool:
        """Whether two tracklets that shared a frame are predicted at `detection`. Such a detection is dropped."""
        nearby = [
            tracklet
            for tracklet in self._active
            if tracklet.detection_count > 1
            and compute_face_distance(tracklet.predict_center(detection.time), tracklet.last.face.side, detection.face)
            < _AMBIGUOUS_DISTANCE
        ]
        return any(first in second.companions for first, second in combinations(nearby, 2))

    def _assign_detections(self, detections: Sequence[Detection]) -> dict[Detection, Tracklet]:
        """Match greedily by motion cost, among the pairs whose cost is at most 1 and that look like one person."""
        candidates = [
            (tracklet.compute_motion_cost(detection), tracklet, detection)
            for tracklet in self._active
            for detection in detections
        ]
        # A tracklet of one detection may be a false one, so the others choose first, the latest seen foremost.
        candidates.sort(
            key=lambda candidate: (candidate[1].detection_count == 1, -candidate[1].last.time, candidate[0])
        )
        assignments: dict[Detection, Tracklet] = {}
        for cost, tracklet, detection in candidates:
            if cost > 1 or detection in assignments or tracklet in assignments.values():
                continue
            was_absent = tracklet.last.time < self._previous_time
            min_score = MIN_REIDENTIFICATION_SCORE if was_absent else MIN_CONSECUTIVE_SCORE
            if self._compute_score(tracklet.last, detection) >= min_score:
                assignments[detection] = tracklet
        return assignments

    def _add_detection(self, detection: Detection, tracklet: Tracklet | None) -> Tracklet:
        """Add `detection` to `tracklet`, or to a new one if that is None or has drifted. Return the one used."""
        is_reference = tracklet is None or detection.time - tracklet.references[-1].time >= _REFERENCE_INTERVAL_SECONDS
        if tracklet is None or (is_reference and self._finish_if_drifted(tracklet, detection)):
            tracklet = Tracklet()
            self._active.append(tracklet)
        tracklet.add_detection(detection)
        if is_reference:
            tracklet.references.append(detection)
        return tracklet

    def _finish_if_drifted(self, tracklet: Tracklet, detection: Detection) -> bool:
        """End `tracklet` at its last reference of the same pose if `detection` shows someone else; True if so.

        Consecutive detections cannot reveal a cross-fade, and may miss a cut that coincides with a change of pose.
        """
        reference = _find_reference_at_same_pose(tracklet, detection, detection.time - _MIN_DRIFT_SECONDS)
        if reference is None or self._compute_score(reference, detection) >= _DRIFT_SCORE:
            return False
        tracklet.truncate_after(reference.time)
        self._finish_tracklet(tracklet)
        return True

    def _merge_earlier_tracklet(self, tracklet: Tracklet) -> None:
        """Merge a tracklet that ended before `tracklet` started, if it shows the same face at the present pose."""
        candidates = (other for other in (*self._ended, *self._active) if other.last.time < tracklet.start_time)
        for earlier in _sort_by_priority(candidates)[:_MAX_MERGE_CANDIDATE_COUNT]:
            reference = _find_reference_at_same_pose(earlier, tracklet.last, tracklet.start_time)
            if reference is None:
                continue
            if self._compute_score(reference, tracklet.last) >= MIN_REIDENTIFICATION_SCORE:
                tracklet.merge_earlier(earlier)
                (self._active if earlier in self._active else self._ended).remove(earlier)
                return
