"""Decoding a video with PyAV, by the stream's own timestamps, display matrix and colour tags.

A reduction is a power of two by which a frame's width and height are divided. A rate is in sampled frames per second,
and its periods are the consecutive intervals of 1 / rate seconds. PQ and HLG are the HDR transfer functions.
"""

import math
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast, override

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from m2fpa_bench.core import fingerprint, limits
from m2fpa_bench.core.color import ColorTags, convert_hdr_to_srgb
from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.images import Photo
from m2fpa_bench.core.video_container import is_truncated

# FFmpeg reads the file object that it is given. With no protocol allowed, a playlist cannot open anything else.
_OPEN_OPTIONS = {"protocol_whitelist": "none", "max_pixels": str(limits.MAX_VIDEO_PIXELS)}
_READ_BUFFER_BYTES = 262_144
_DECODER_THREAD_COUNT = 4
_DEFAULT_FRAME_RATE = 25
# A larger step between timestamps is a discontinuity of the recorder's clock.
_MAX_FORWARD_STEP_SECONDS = 10
_MAX_BACKWARD_STEP_SECONDS = 0.5
# Matroska rounds timestamps to milliseconds.
_TIMESTAMP_TOLERANCE_SECONDS = 1e-3
# The reduced copy that is hashed has a longer side of at least this many pixels, unless the frame is smaller.
_HASHED_SIDE = 480
# An HEVC video parameter set whose `vps_max_sub_layers_minus1` is 0.
_SINGLE_LAYER_HEVC_HEADER = re.compile(rb"\x40\x01.[\x00\x01]\xff\xff", re.DOTALL)
_NOT_A_VIDEO = "damaged, or not a video"


class Timeline:
    """Turns a stream's timestamps into seconds since its first frame, without offsets and discontinuities.

    `frame_interval` is the nominal duration of a frame in seconds. It is assumed wherever a timestamp is unusable.
    """

    def __init__(self, frame_interval: float) -> None:
        self._frame_interval = frame_interval
        self._max_step = max(_MAX_FORWARD_STEP_SECONDS, 2 * frame_interval)
        self._time = -frame_interval
        # Added to each timestamp. Infinity makes the first timestamp a discontinuity, which sets the real offset.
        self._offset = math.inf
        self._last_timestamp: float | None = None
        self._frame_count = 0

    def advance_frame(self, timestamp: float | None) -> float:
        """Count one frame, whose `timestamp` is in seconds or None, and return its time, which never decreases.

        Raises BadImageError past `limits.MAX_VIDEO_SECONDS` or `limits.MAX_VIDEO_FRAMES`.
        """
        if timestamp is None or timestamp == self._last_timestamp:
            self._time += self._frame_interval
        elif -_MAX_BACKWARD_STEP_SECONDS < timestamp + self._offset - self._time <= self._max_step:
            self._time = max(self._time, timestamp + self._offset)
        else:
            self._time += self._frame_interval
            self._offset = self._time - timestamp
        self._last_timestamp = timestamp
        self._frame_count += 1
        if self._time > limits.MAX_VIDEO_SECONDS or self._frame_count > limits.MAX_VIDEO_FRAMES:
            raise BadImageError(f"over {limits.MAX_VIDEO_SECONDS // 60} minutes or {limits.MAX_VIDEO_FRAMES:,} frames")
        return self._time


def is_in_new_period(previous_time: float, time: float, rate: float) -> bool:
    """Return whether a multiple of 1 / `rate` seconds lies after `previous_time` and not after `time`."""
    previous_period = np.floor((previous_time + _TIMESTAMP_TOLERANCE_SECONDS) * rate)
    return bool(np.floor((time + _TIMESTAMP_TOLERANCE_SECONDS) * rate) > previous_period)


def _get_color_tags(frame: av.VideoFrame) -> ColorTags:
    return ColorTags(frame.color_primaries, frame.color_trc)


class FrameConverter:
    """Converts the frames of one stream to uint8 sRGB, as a player shows them.

    The display matrix of `first_frame` gives the rotation and mirroring. `sample_aspect_ratio` is a stored pixel's
    width divided by its height, and is ignored outside 0.25 to 4.
    """

    def __init__(self, first_frame: av.VideoFrame, sample_aspect_ratio: float) -> None:
        display_matrix = first_frame.side_data.get("DISPLAYMATRIX")
        matrix = np.frombuffer(display_matrix, np.int32).reshape(3, 3) if display_matrix else np.eye(3)
        self._is_transposed = abs(float(matrix[0, 1])) > abs(float(matrix[0, 0]))
        x_sign, y_sign = (matrix[1, 0], matrix[0, 1]) if self._is_transposed else (matrix[0, 0], matrix[1, 1])
        # For `cv2.flip`: 1 is horizontal, and 0 is vertical.
        self._flip_codes = [code for code, sign in ((1, x_sign), (0, y_sign)) if sign < 0]
        self._sample_aspect_ratio = sample_aspect_ratio if 0.25 <= sample_aspect_ratio <= 4 else 1
        # A reformatter is rebuilt whenever its output size changes, so each reduction has its own.
        self._reformatters: dict[int, VideoReformatter] = defaultdict(VideoReformatter)

    def get_display_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Return the (width, height) of `frame` once it is upright and has square pixels."""
        width = max(1, round(frame.width * self._sample_aspect_ratio))
        return (frame.height, width) if self._is_transposed else (width, frame.height)

    def convert(self, frame: av.VideoFrame, reduction: int) -> np.ndarray:
        """Return `frame` as (height, width, 3) at its display size divided by `reduction`."""
        display_width, display_height = self.get_display_size(frame)
        width = (display_height if self._is_transposed else display_width) // reduction
        height = (display_width if self._is_transposed else display_height) // reduction
        tags = _get_color_tags(frame)
        pixel_format = "rgb48le" if tags.is_hdr else "rgb24"
        try:
            converted = self._reformatters[reduction].reformat(
                frame, width, height, pixel_format, interpolation="AREA", threads=1
            )
        except av.FFmpegError:
            raise BadImageError(
                f"unsupported pixel format {frame.format.name} or colour space {frame.colorspace}"
            ) from None
        pixels: np.ndarray = converted.to_ndarray()
        if tags.is_hdr:
            pixels = convert_hdr_to_srgb(pixels, tags)
        if self._is_transposed:
            pixels = cv2.transpose(pixels)
        for flip_code in self._flip_codes:
            pixels = cv2.flip(pixels, flip_code)
        return np.ascontiguousarray(pixels)


class VideoFrame(Photo):
    """A decoded frame that is converted to RGB only at the scales that are read. `time` is in seconds."""

    def __init__(self, frame: av.VideoFrame, converter: FrameConverter, time: float) -> None:
        self.time = time
        self.width, self.height = converter.get_display_size(frame)
        self._frame = frame
        self._converter = converter
        self._pixels_by_reduction = {}
        self._can_decode_reduced = True

    @override
    def compute_pixel_hash(self) -> str:
        """Hash a reduced copy, so that a frame with a large face is never converted at full size."""
        pixels, _ = self.get_scaled_pixels(_HASHED_SIDE / max(self.width, self.height))
        return fingerprint.hash_values(pixels.shape, fingerprint.hash_bytes(pixels))

    @override
    def _decode_at_reduction(self, reduction: int) -> int:
        # A reduction that does not divide both sides would shift the pixels of the copy.
        reduction = math.gcd(reduction, self.width, self.height)
        self._pixels_by_reduction[reduction] = self._converter.convert(self._frame, reduction)
        return reduction


def _get_container(stream: av.VideoStream) -> InputContainer:
    return cast(InputContainer, stream.container)


def _get_frame_interval(stream: av.VideoStream) -> float:
    return 1 / float(stream.guessed_rate or _DEFAULT_FRAME_RATE)


def _has_presentation_timestamps(stream: av.VideoStream) -> bool:
    """AVI stores only the decoding order, which FFmpeg passes on as `pts`."""
    return stream.container.format.name != "avi"


def _convert_to_seconds(stream: av.VideoStream, timestamp: int | None) -> float | None:
    """Return the seconds from the start of `stream` to `timestamp`, which is in its time base or unknown."""
    if timestamp is None or not stream.time_base:
        return None
    return (timestamp - (stream.start_time or 0)) * float(stream.time_base)


def _can_skip_frames(stream: av.VideoStream) -> bool:
    """Return whether no frame depends on one that the decoder takes for a non-reference frame.

    In HEVC with temporal sub-layers, such a frame may be a reference for a higher sub-layer.
    """
    context = stream.codec_context
    if context.name == "hevc":
        return _SINGLE_LAYER_HEVC_HEADER.search(context.extradata or b"") is not None
    return context.name == "h264"


class VideoReader:
    """Reads the video at `path`, and no other file.

    After a pass, `is_damaged` says whether the file is truncated or a packet did not decode cleanly, and `is_hdr`
    whether a frame is PQ or HLG.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise BadImageError("missing file")
        if path.stat().st_size > limits.MAX_VIDEO_BYTES:
            raise BadImageError(f"video over the limit of {limits.MAX_VIDEO_BYTES // 10**9} GB")
        self._path = path
        self.is_hdr = False
        with self._open_file() as file:
            self.is_damaged = is_truncated(file)

    def read_frames(self, rates: Sequence[float] | None = None) -> Generator[VideoFrame, None, None]:
        """Yield the first frame of each period of each of `rates` (per second), or every frame if `rates` is None.

        Raises BadImageError if the video is past a limit, or if no frame decodes.
        """
        converter = None
        previous_time = -math.inf
        with self._open_stream() as stream:
            self._validate_length(stream)
            timeline = Timeline(_get_frame_interval(stream))
            for frame in self._decode_frames(stream, rates):
                timestamp = frame.pts if _has_presentation_timestamps(stream) else frame.dts
                time = timeline.advance_frame(_convert_to_seconds(stream, timestamp))
                self.is_hdr |= _get_color_tags(frame).is_hdr
                converter = converter or FrameConverter(frame, float(stream.sample_aspect_ratio or 1))
                if rates is None or any(is_in_new_period(previous_time, time, rate) for rate in rates):
                    yield VideoFrame(frame, converter, time)
                previous_time = time
        if converter is None:
            raise BadImageError(_NOT_A_VIDEO)

    def _open_file(self) -> BinaryIO:
        try:
            return self._path.open("rb")
        except PermissionError:
            raise BadImageError("no permission to read") from None

    @contextmanager
    def _open_stream(self) -> Iterator[av.VideoStream]:
        with self._open_file() as file:
            try:
                container = av.open(file, "r", options=_OPEN_OPTIONS, buffer_size=_READ_BUFFER_BYTES)
            except av.FFmpegError:
                raise BadImageError(_NOT_A_VIDEO) from None
            with container:
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                    raise BadImageError(_NOT_A_VIDEO)
                if stream.codec_context.width * stream.codec_context.height > limits.MAX_VIDEO_PIXELS:
                    raise BadImageError(f"video over the limit of {limits.MAX_VIDEO_PIXELS:,} pixels a frame")
                yield stream

    def _validate_length(self, stream: av.VideoStream) -> None:
        """Refuse a long video before decoding it. A stated duration may include an offset, so the packets decide."""
        stated_seconds = (_get_container(stream).duration or math.inf) / av.time_base
        if stated_seconds <= min(limits.MAX_VIDEO_SECONDS, limits.MAX_VIDEO_FRAMES * _get_frame_interval(stream)):
            return
        with self._open_stream() as second_stream:
            timeline = Timeline(_get_frame_interval(second_stream))
            for packet in self._read_packets(second_stream):
                if not packet.is_discard:
                    timeline.advance_frame(_convert_to_seconds(second_stream, packet.dts))

    def _read_packets(self, stream: av.VideoStream) -> Iterator[av.Packet]:
        """Yield the packets that have data, up to the end of the file or to damage that the demuxer cannot pass."""
        try:
            yield from (packet for packet in _get_container(stream).demux(stream) if packet.size)
        except av.FFmpegError:
            self.is_damaged = True

    def _decode_frames(self, stream: av.VideoStream, rates: Sequence[float] | None) -> Iterator[av.VideoFrame]:
        """Yield frames in presentation order. Non-reference frames that start no period of `rates` are not decoded."""
        context = stream.codec_context
        context.thread_type = "AUTO"
        context.thread_count = _DECODER_THREAD_COUNT
        context.options = {"max_pixels": str(limits.MAX_VIDEO_PIXELS)}
        can_skip = _has_presentation_timestamps(stream) and _can_skip_frames(stream)
        frame_interval = _get_frame_interval(stream)
        for packet in self._read_packets(stream):
            is_needed = True
            time = _convert_to_seconds(stream, packet.pts)
            if can_skip and rates is not None and time is not None:
                is_needed = any(is_in_new_period(time - frame_interval, time, rate) for rate in rates)
            context.skip_frame = "DEFAULT" if is_needed else "NONREF"
            self.is_damaged |= packet.is_corrupt
            yield from self._decode_packet(stream, packet)
        yield from self._decode_packet(stream, None)

    def _decode_packet(self, stream: av.VideoStream, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Return the frames that `packet` completes. None flushes the decoder."""
        try:
            frames = stream.codec_context.decode(packet)
        except av.FFmpegError:
            self.is_damaged = True
            return []
        self.is_damaged |= any(frame.is_corrupt for frame in frames)
        return frames
