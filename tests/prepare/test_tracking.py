"""A track must hold one person. The videos are composed of subjects whom the appearance model has never seen."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from m2fpa_bench.core.images import Photo, read_image
from m2fpa_bench.detection.faces import Face
from m2fpa_bench.prepare.video.track import extract_track
from m2fpa_bench.prepare.video.tracker import FaceTracker
from m2fpa_bench.prepare.video.warnings import SEVERAL_PEOPLE
from m2fpa_bench.store.shard import Crop
from tests.video_support import write_video

FRAME_RATE = 12
SAMPLE_RATE = 2
CHANGES = ("cut", "cut_with_turn", "absence", "absence_with_turn", "cut_and_back")
DISTURBANCES = ("turn", "blink", "exposure", "motion", "all")
LONDON_VIEWS = {-90: "left_profile", -45: "left_3quarter", 0: "front", 45: "right_3quarter", 90: "right_profile"}


@dataclass
class VideoComposer:
    """Composes a video of one dataset as a list of (person or None, RGB frame)."""

    data_directory: Path
    dataset: str
    rng: np.random.Generator

    def choose_two_subjects(self):
        if self.dataset == "london":
            subject_ids = sorted(
                int(path.name[:3]) for path in (self.data_directory / "london/neutral_front").glob("*.jpg")
            )
            return self.rng.choice([person for person in subject_ids if person % 3 == 0], 2, replace=False)
        return self.rng.choice([2, 4, 6, 8, 10], 2, replace=False)

    @property
    def yaw_step(self):
        return int(self.rng.choice([-1, 1])) * (45 if self.dataset == "london" else 15)

    def compose_shot(self, person, yaws, seconds):
        """Hold each of `yaws` for an equal part of `seconds`. London's people also change their expression."""
        shot = []
        for yaw in yaws:
            expression = self.rng.choice(["neutral", "smiling"])
            pattern = f"pointing04/Person{person:02}/person{person:02}2??+0{yaw:+d}.jpg"
            if self.dataset == "london":
                pattern = f"london/{expression}_{LONDON_VIEWS[yaw]}/{person:03}_*.jpg"
            image = read_image(next(self.data_directory.glob(pattern)))
            image = cv2.resize(
                image, (288, 288) if self.dataset == "london" else (384, 288), interpolation=cv2.INTER_AREA
            )
            shot += [(person, image)] * round(seconds * FRAME_RATE / len(yaws))
        return shot

    def compose_absence(self, shot, seconds):
        """The background of `shot` without a face."""
        image = shot[-1][1]
        return [(None, image[:, -8:-7].repeat(image.shape[1], axis=1))] * round(seconds * FRAME_RATE)

    def compose_change(self, kind):
        first_person, second_person = self.choose_two_subjects()
        step = self.yaw_step
        first_yaw = int(self.rng.choice([0, step]))
        second_yaw = step - first_yaw if kind.endswith("with_turn") else first_yaw
        video = self.compose_shot(first_person, [first_yaw], self.rng.uniform(2, 3))
        if kind.startswith("absence"):
            video += self.compose_absence(video, self.rng.uniform(0.3, 2))
        video += self.compose_shot(second_person, [second_yaw], self.rng.uniform(1.5, 3))
        if kind == "cut_and_back":
            video += self.compose_shot(first_person, [first_yaw], 1.5)
        return self.move_camera(video, amplitude=4)

    def compose_disturbance(self, kind):
        step = self.yaw_step
        yaws = [0, 0]
        if kind in ("turn", "all"):
            yaws = (
                [0, step, 2 * step, step] if self.dataset == "london" else [step * n for n in (0, 1, 2, 3, 4, 2, 0, -1)]
            )
        video = self.compose_shot(self.choose_two_subjects()[0], yaws, 5)
        if kind in ("blink", "all"):
            absence = self.compose_absence(video, self.rng.uniform(0.2, 1))
            start = self.rng.integers(12, 36)
            video[start : start + len(absence)] = absence
        if kind in ("exposure", "all"):
            gain = self.rng.choice([0.5, 0.7, 1.3, 1.5])
            start = self.rng.integers(12, 48)
            video[start:] = [(person, cv2.convertScaleAbs(image, alpha=gain)) for person, image in video[start:]]
        return self.move_camera(video, amplitude=50 if kind in ("motion", "all") else 4)

    def move_camera(self, video, amplitude):
        """Pan by up to `amplitude` pixels, with a roll and a zoom in proportion, and add sensor noise."""
        moved = []
        for index, (person, image) in enumerate(video):
            phase = 2 * index / FRAME_RATE
            height, width = image.shape[:2]
            zoom = 1 + amplitude / 400 * np.sin(0.7 * phase)
            matrix = cv2.getRotationMatrix2D((width / 2, height / 2), amplitude / 6 * np.sin(1.3 * phase), zoom)
            matrix[0, 2] += amplitude * np.sin(phase)
            image = cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
            noise = self.rng.integers(-3, 4, image.shape, np.int16)
            moved.append((person, cv2.add(image, noise, dtype=cv2.CV_8U)))
        return moved


def track_video(video, aligner):
    """Return the person in each frame of the track, and whether the video has the warning about several people."""
    path = write_video("video.mp4", (image for _, image in video), FRAME_RATE)
    track = extract_track(path, SAMPLE_RATE, aligner, lambda aligned: Crop(face_count=aligned.face_count))
    return [video[round(crop.time * FRAME_RATE)][0] for crop in track.crops], SEVERAL_PEOPLE in track.warnings


def is_track_split(video, aligner):
    """Return whether a video of one person gets the several-people warning, or loses over one sampled face."""
    subject_ids, has_warning = track_video(video, aligner)
    expected_count = sum(person is not None for person, _ in video[:: FRAME_RATE // SAMPLE_RATE])
    return has_warning or len(subject_ids) < expected_count - 1


@pytest.fixture
def london_composer(shared_data_directory):
    return VideoComposer(shared_data_directory / "data", "london", np.random.default_rng(0))


@pytest.mark.parametrize("kind", ["cut", "absence", "cut_and_back"])
def test_track_holds_one_person_after_change(london_composer, yunet_aligner, kind):
    subject_ids, has_warning = track_video(london_composer.compose_change(kind), yunet_aligner)
    assert len(set(subject_ids)) == 1
    assert len(subject_ids) >= 3
    assert has_warning


def test_track_survives_turn_blink_exposure_and_motion(shared_data_directory, yunet_aligner):
    composer = VideoComposer(shared_data_directory / "data", "pointing04", np.random.default_rng(0))
    assert not is_track_split(composer.compose_disturbance("all"), yunet_aligner)


def test_track_continues_when_person_returns_after_long_absence(london_composer, yunet_aligner):
    video = london_composer.compose_shot(3, [0], 1)
    video += london_composer.compose_absence(video, 4) + london_composer.compose_shot(3, [0], 1)
    assert track_video(video, yunet_aligner) == ([3] * 4, False)


def test_track_ends_at_dissolve(london_composer, yunet_aligner):
    first = london_composer.compose_shot(3, [0], 4)
    second = london_composer.compose_shot(6, [0], 2)
    _, first_image = first[0]
    _, second_image = second[0]
    dissolve = [
        (None, cv2.addWeighted(first_image, 1 - alpha, second_image, alpha, 0)) for alpha in np.linspace(0, 1, 18)
    ]
    subject_ids, has_warning = track_video(first + dissolve + second, yunet_aligner)
    assert subject_ids.count(3) >= 7
    assert 6 not in subject_ids
    assert subject_ids.count(None) <= 2
    assert has_warning


def test_tracker_does_not_merge_faces_of_one_frame():
    """A larger lookalike enters while the subject is visible."""
    appearance_model = SimpleNamespace(
        extract_appearance=lambda *_: SimpleNamespace(pose=np.zeros(2)), compute_match_score=lambda *_: np.inf
    )
    tracker = FaceTracker(appearance_model)
    photo = Photo(np.zeros((200, 600, 3), np.uint8))
    subject = Face(np.array([1, 100, 100, 50, 50]))
    lookalike = Face(np.array([1, 500, 100, 60, 60]))
    (subject_tracklet,) = tracker.update_tracklets(0, photo, [subject], 0)
    tracker.update_tracklets(0.2, photo, [subject, lookalike], 0)
    tracklets = tracker.update_tracklets(0.4, photo, [subject, lookalike], 0)
    assert tracklets[0] is subject_tracklet
    assert [tracklet.detection_count for tracklet in tracklets] == [3, 2]


@pytest.mark.slow
def test_tracker_mixes_no_subjects_and_rarely_splits(shared_data_directory, yunet_aligner):
    rng = np.random.default_rng(0)
    composers = [
        VideoComposer(shared_data_directory / "data", dataset, rng) for dataset in ("london", "pointing04")
    ] * 2
    changes = [
        track_video(composer.compose_change(kind), yunet_aligner) for composer, kind in product(composers, CHANGES)
    ]
    splits = [
        is_track_split(composer.compose_disturbance(kind), yunet_aligner)
        for composer, kind in product(composers, DISTURBANCES)
    ]
    assert [(len(set(subject_ids)), has_warning) for subject_ids, has_warning in changes] == [(1, True)] * 20
    assert len(splits) == 20
    assert sum(splits) <= 1
