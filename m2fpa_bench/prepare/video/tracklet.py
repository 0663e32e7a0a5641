"""A tracklet: the detections of one person in a video, and the aligned face crops that were sampled from them.

A *sample* is one such crop. *Sampling times* are scheduled at the rate `--fps`. The *subject* is the video's main
person. A face's *side* is the longer side of its bounding box.
"""

from collections import deque
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np

from m2fpa_bench.detection.faces import Face
from m2fpa_bench.prepare.video.appearance import Appearance
from m2fpa_bench.store.shard import Crop

# The largest number of crops that are stored for one video.
MAX_FRAME_COUNT = 50
# The motion gate: how far a detection may lie from the predicted centre, in sides of the face. It is wider while the
# velocity is unknown, and grows while the face is absent.
_GATE_RADIUS = 0.6
_INITIAL_GATE_RADIUS = 1.6
_GATE_GROWTH_PER_SECOND = 0.4
# The largest factor by which a face's side may change from one detection to the next.
MAX_SIZE_RATIO = 1.6
_VELOCITY_WINDOW_SECONDS = 1
# A face that crosses this fraction of the frame's width is probably a passer-by's.
_CROSSING_FRACTION = 0.5
_PASSER_BY_WEIGHT = 0.25
# A static face at the edge, such as a poster's, must not outrank someone who walks through the centre.
_CENTRALITY_EXPONENT = 3
_MAX_REFERENCE_COUNT = 16


def compute_face_distance(center: np.ndarray, side: float, face: Face) -> float:
    """Return the distance from `center` to the centre of `face`, divided by the mean of `side` and `face.side`."""
    return float(np.hypot(*center - face.center)) / ((side + face.side) / 2)


@dataclass(frozen=True, eq=False)
class Detection:
    """One face in one frame.

    Attributes:
        time: The frame's timestamp, in seconds.
        duration: The seconds since the previous inspected frame, up to a cap. It is the weight in the priority.
        face: The detector's output, in the frame's pixels.
        position: The face's centre, in fractions of the frame's width and height.
        appearance: The features by which it is compared with other detections.
        is_crowded: Whether another face may overlap it.
    """

    time: float
    duration: float
    face: Face
    position: np.ndarray
    appearance: Appearance
    is_crowded: bool


@dataclass(frozen=True)
class SampledCrop:
    """The crop of a detection. One that is not `is_scheduled` was taken between two sampling times."""

    time: float
    crop: Crop
    is_crowded: bool
    is_scheduled: bool


class Tracklet:
    """The state of one tracked person. Its memory does not grow with the video's length.

    Attributes:
        references: Earlier detections, spread over time, with which later ones are compared.
        companions: The tracklets that have shared a frame with this one, and so show other people. The tracker
            fills and reads this set.
        samples: The crops that were taken so far.
        detection_count: The number of detections that were added.
        start_time: The time of the first detection, in seconds.
    """

    def __init__(self) -> None:
        self.references: deque[Detection] = deque(maxlen=_MAX_REFERENCE_COUNT)
        self.companions: WeakSet[Tracklet] = WeakSet()
        self.samples: list[SampledCrop] = []
        self.detection_count = 0
        self.start_time = np.inf
        self._recent: deque[Detection] = deque()
        # The priority before the passer-by weight, and the range of the face's x in fractions of the frame's width.
        self._presence = 0.0
        self._min_x = np.inf
        self._max_x = -np.inf
        self._sample_stride = 1
        self._scheduled_count = 0

    @property
    def last(self) -> Detection:
        """The most recent detection."""
        return self._recent[-1]

    @property
    def priority(self) -> float:
        """The sum over time of the face's size and centrality. The tracklet with the highest is the subject's.

        It is reduced for a face that crosses more than half of the frame's width.
        """
        is_passer_by = self._max_x - self._min_x > _CROSSING_FRACTION
        return self._presence * (_PASSER_BY_WEIGHT if is_passer_by else 1)

    def predict_center(self, time: float) -> np.ndarray:
        """Return the face's (x, y) in pixels at `time`, at constant velocity."""
        first = self._recent[0]
        if self.last.time <= first.time:
            return self.last.face.center
        velocity = (self.last.face.center - first.face.center) / (self.last.time - first.time)
        return self.last.face.center + velocity * (time - self.last.time)

    def compute_motion_cost(self, detection: Detection) -> float:
        """Return a cost that exceeds 1 if the face cannot have moved to `detection`."""
        radius = _GATE_RADIUS + _GATE_GROWTH_PER_SECOND * (detection.time - self.last.time)
        if self.detection_count == 1:
            radius = _INITIAL_GATE_RADIUS
        distance = compute_face_distance(self.predict_center(detection.time), self.last.face.side, detection.face)
        size_change = np.log(detection.face.side / self.last.face.side) / np.log(MAX_SIZE_RATIO)
        return float(np.hypot(distance / radius, size_change))

    def add_detection(self, detection: Detection) -> None:
        """Append `detection`, and update the velocity window and the priority."""
        self._recent.append(detection)
        while len(self._recent) > 2 and self._recent[1].time <= detection.time - _VELOCITY_WINDOW_SECONDS:
            self._recent.popleft()
        self.detection_count += 1
        self.start_time = min(self.start_time, detection.time)
        self._min_x = min(self._min_x, detection.position[0])
        self._max_x = max(self._max_x, detection.position[0])
        centrality = 1 - float(np.hypot(*detection.position - 0.5))
        self._presence += detection.duration * detection.face.side * centrality**_CENTRALITY_EXPONENT

    def merge_earlier(self, earlier: "Tracklet") -> None:
        """Take over `earlier`, a tracklet of the same person that ended before this one started."""
        self.references = deque([*earlier.references, *self.references], _MAX_REFERENCE_COUNT)
        self.samples = earlier.samples + self.samples
        self.detection_count += earlier.detection_count
        self.start_time = earlier.start_time
        self._presence += earlier._presence
        self._min_x = min(self._min_x, earlier._min_x)
        self._max_x = max(self._max_x, earlier._max_x)
        self._sample_stride = max(self._sample_stride, earlier._sample_stride)

    def truncate_after(self, end_time: float) -> None:
        """Discard the samples and references after `end_time`. `last` and the priority do not change."""
        self.samples = [sample for sample in self.samples if sample.time <= end_time]
        while self.references[-1].time > end_time:
            self.references.pop()

    def advance_sampling(self) -> bool:
        """Count a sampling time, and return whether to crop it.

        Whenever there are 2 * MAX_FRAME_COUNT samples, every second one is discarded and the stride doubles.
        """
        if len(self.samples) >= 2 * MAX_FRAME_COUNT:
            self.samples = self.samples[::2]
            self._sample_stride *= 2
        self._scheduled_count += 1
        return (self._scheduled_count - 1) % self._sample_stride == 0

    def select_crops(self) -> list[Crop]:
        """Return up to MAX_FRAME_COUNT evenly spread crops. Crowded and unscheduled samples are a last resort."""
        samples = [sample for sample in self.samples if not sample.is_crowded] or self.samples
        samples = [sample for sample in samples if sample.is_scheduled] or samples
        indices = np.linspace(0, len(samples) - 1, min(len(samples), MAX_FRAME_COUNT)).round().astype(int)
        return [samples[index].crop for index in indices]
