"""Extracting a video's track, the aligned face crops of its main subject, in bounded memory.

A tracklet is a sequence of detections that show one person. Its priority grows with the time that the face is
visible, its size and its centrality. Sampling times are scheduled `fps` times a second. At each, the visible tracklets
of highest priority are cropped, and each crop is a *sample*. The one with the highest priority at the end of the video
becomes the track.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.video_reader import VideoFrame, VideoReader, is_in_new_period
from m2fpa_bench.prepare.align import AlignedFace, Aligner
from m2fpa_bench.prepare.video.appearance import AppearanceModel
from m2fpa_bench.prepare.video.detection import VideoFaceDetector
from m2fpa_bench.prepare.video.tracker import FaceTracker
from m2fpa_bench.prepare.video.tracklet import SampledCrop, Tracklet
from m2fpa_bench.prepare.video.warnings import DAMAGED, HDR, SEVERAL_PEOPLE
from m2fpa_bench.runtime.pools import map_in_threads
from m2fpa_bench.store.shard import Crop

# Faces are tracked in this many frames a second, besides those that are sampled.
_TRACKING_RATE = 6
# This many times a second, a frame without a face is searched at other scales and rotations.
_THOROUGH_SEARCH_RATE = 2
_MAX_CROPPED_TRACKLET_COUNT = 3
# A tracklet without samples is cropped at this many of its first detections, in case it ends before a sampling time.
_MAX_UNSCHEDULED_ATTEMPT_COUNT = 3
_PREFETCHED_FRAME_COUNT = 4


@dataclass(frozen=True)
class Track:
    """The subject's crops, each with its `time`, and the codes of `video.warnings` that apply to the file."""

    crops: list[Crop]
    warnings: list[str]


def _prefetch_frames(reader: VideoReader, rates: Sequence[float] | None) -> Generator[VideoFrame, None, None]:
    """Yield the frames of `reader` from a thread, so that decoding overlaps detection.

    A frame is yielded for each period of each of `rates`, which are in frames per second. None yields every frame.
    """
    with (
        closing(reader.read_frames(rates)) as frames,
        closing(map_in_threads(lambda _: next(frames, None), count(), 1, _PREFETCHED_FRAME_COUNT)) as prefetched,
    ):
        for frame in prefetched:
            if frame is None:
                return
            yield frame


def _track_faces(
    frames: Iterator[VideoFrame], fps: float, aligner: Aligner, create_crop: Callable[[AlignedFace], Crop]
) -> list[Tracklet]:
    """Return the tracklets in `frames` that have a crop, the likeliest subject first."""
    assert aligner.detector
    detector = VideoFaceDetector(aligner.detector)
    tracker = FaceTracker(AppearanceModel())
    previous_time = -np.inf
    for frame in frames:
        is_scheduled = is_in_new_period(previous_time, frame.time, fps)
        is_thorough = is_in_new_period(previous_time, frame.time, _THOROUGH_SEARCH_RATE)
        previous_time = frame.time
        faces = detector.detect_faces(frame, is_thorough)
        visible_tracklets = tracker.update_tracklets(frame.time, frame, faces, detector.rotation_degrees)
        for tracklet in visible_tracklets[:_MAX_CROPPED_TRACKLET_COUNT]:
            is_new = not tracklet.samples and tracklet.detection_count <= _MAX_UNSCHEDULED_ATTEMPT_COUNT
            should_crop = tracklet.advance_sampling() if is_scheduled else is_new
            if not should_crop:
                continue
            aligned = aligner.align_candidate(frame, tracklet.last.face, len(faces), detector.rotation_degrees)
            if aligned is not None:
                crop = replace(create_crop(aligned), time=round(frame.time, 3))
                tracklet.samples.append(SampledCrop(frame.time, crop, tracklet.last.is_crowded, is_scheduled))
    return tracker.tracklets


def extract_track(path: Path, fps: float, aligner: Aligner, create_crop: Callable[[AlignedFace], Crop]) -> Track:
    """Track the faces of the video at `path`, and crop the main subject's face `fps` times a second.

    Args:
        path: The video file.
        fps: The number of frames to crop from each second.
        aligner: Detects, refines and aligns the faces.
        create_crop: Converts an aligned face to what is stored of it.

    Raises:
        BadImageError: If the file cannot be read, exceeds a limit, or has no frame that shows a face.
    """
    if not aligner.detector:
        raise BadImageError("a video needs --landmarks that detect faces")
    reader = VideoReader(path)
    # Only a video in which the first pass finds no face is read again, frame by frame.
    for rates in ((fps, _TRACKING_RATE), None):
        with closing(_prefetch_frames(reader, rates)) as frames:
            tracklets = _track_faces(frames, fps, aligner, create_crop)
        if tracklets:
            break
    else:
        raise BadImageError("no face found")
    crops = tracklets[0].select_crops()
    warnings = [DAMAGED] if reader.is_damaged else []
    if reader.is_hdr:
        warnings.append(HDR)
    if len(tracklets) > 1 or any(crop.face_count > 1 for crop in crops):
        warnings.append(SEVERAL_PEOPLE)
    return Track(crops, warnings)
