import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core import limits
from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.video import is_video
from m2fpa_bench.core.video_reader import Timeline, VideoReader
from tests.video_support import (
    compute_chart_error,
    create_color_chart,
    encode_hdr,
    shift_timestamps,
    write_tagged_video,
    write_video,
)


def create_numbered_frames(count=100):
    """Frame i is grey at level 20 + 2 i."""
    return [np.full((64, 96, 3), 20 + 2 * index, np.uint8) for index in range(count)]


def read_video(path, rates=None):
    """Return the frames' times, their indices among `create_numbered_frames`, and `is_damaged`."""
    reader = VideoReader(Path(path))
    frames = list(reader.read_frames(rates))
    indices = [(frame.get_scaled_pixels()[0].mean() - 20) / 2 for frame in frames]
    return [frame.time for frame in frames], indices, reader.is_damaged


def assert_frames_read(path, first_index=0):
    times, indices, is_damaged = read_video(path)
    assert indices == pytest.approx(range(first_index, 100), abs=2)
    assert times == pytest.approx(np.arange(100 - first_index) / 25, abs=2e-3)
    assert not is_damaged


def read_first_frame(path):
    return next(VideoReader(Path(path)).read_frames()).get_scaled_pixels()[0]


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "source.mp4", create_numbered_frames())


def test_reader_follows_edit_list(source_path):
    assert_frames_read(shift_timestamps(source_path, "trimmed.mp4", lambda _: -1.2), first_index=30)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("start_seconds", [47, 5000])
def test_reader_ignores_start_offset(source_path, suffix, start_seconds):
    assert_frames_read(shift_timestamps(source_path, f"segment{suffix}", lambda _: start_seconds))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_reader_closes_timestamp_jump(source_path, suffix):
    assert_frames_read(shift_timestamps(source_path, f"jump{suffix}", lambda index: 7200 if index >= 50 else 0))


def test_reader_continues_after_timestamps_restart():
    data = write_video("part.ts", create_numbered_frames(50)).read_bytes()
    Path("joined.ts").write_bytes(2 * data)
    assert read_video("joined.ts")[0] == pytest.approx(np.arange(100) / 25)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_reader_accepts_longer_audio(suffix):
    assert_frames_read(write_video(f"audio{suffix}", create_numbered_frames(), audio_seconds=8))


@pytest.mark.parametrize(
    ("name", "encoder", "container_format"),
    [
        ("raw.h265", "libx265", "hevc"),
        ("raw.hevc", "libx265", "hevc"),
        ("raw.264", "libx264", "h264"),
        ("raw.MJPEG", "mjpeg", "mjpeg"),
    ],
)
def test_reader_decodes_elementary_stream(name, encoder, container_format):
    assert is_video(name)
    assert_frames_read(write_video(name, create_numbered_frames(), 25, encoder, container_format))


def test_reader_continues_after_bad_packet(source_path):
    with av.open(source_path) as container:
        packet = list(container.demux(video=0))[21]
    data = bytearray(source_path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    Path("bad.mp4").write_bytes(data)
    times, indices, is_damaged = read_video("bad.mp4")
    assert len(times) >= 97 and times[-1] == pytest.approx(99 / 25)
    assert indices[-50:] == pytest.approx(range(50, 100), abs=2)
    assert is_damaged


@pytest.mark.parametrize(("name", "encoder"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mjpeg")])
def test_reader_uses_and_reports_truncated_file(name, encoder):
    path = write_video(name, create_numbered_frames(), encoder=encoder)
    assert_frames_read(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    times, _, is_damaged = read_video(path)
    assert 30 < len(times) < 100 and is_damaged


@pytest.mark.parametrize(("name", "encoder"), [("a.mp4", "libx264"), ("a.mkv", "libx265"), ("a.avi", "libx264")])
def test_reader_yields_exact_frames_at_rate(name, encoder):
    """Skipping non-reference frames changes neither which frames are yielded nor their pixels."""
    rng = np.random.default_rng(0)
    texture = rng.integers(0, 256, (16, 80, 3), np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    reader = VideoReader(write_video(name, (texture[:, x : x + 96] for x in range(90)), 30, encoder))
    hashes = [frame.compute_pixel_hash() for frame in reader.read_frames()]
    selected = list(reader.read_frames([6, 2]))
    assert len(hashes) == 90 and not reader.is_damaged
    assert [frame.compute_pixel_hash() for frame in selected] == hashes[::5]
    assert [frame.time for frame in selected] == pytest.approx(np.arange(18) / 6, abs=1e-3)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile sibling.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsibling.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["ffconcat", "hls"],
)
def test_reader_refuses_playlist(playlist):
    write_video("sibling.ts", create_numbered_frames(25))
    Path("playlist.mp4").write_text(playlist)
    with pytest.raises(BadImageError, match="not a video"):
        read_video("playlist.mp4")


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_reader_applies_display_matrix(quarter_turns, is_mirrored):
    """FFmpeg rotates the stored frame counter-clockwise, and then mirrors it."""
    chart = create_color_chart()
    stored = np.rot90(chart[:, ::-1] if is_mirrored else chart, -quarter_turns)
    path = write_video(
        "a.mp4", [stored], configure=lambda stream: stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)
    )
    assert compute_chart_error(read_first_frame(path)) <= 5


def test_reader_applies_sample_aspect_ratio():
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = 2

    path = write_video("a.mp4", [create_color_chart()[:, ::2]], configure=set_aspect_ratio)
    assert compute_chart_error(read_first_frame(path)) <= 5


def test_reader_applies_bt709_matrix():
    assert compute_chart_error(read_first_frame(write_tagged_video("a.mp4", [create_color_chart()], 1, 1, 1))) <= 5


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_reader_converts_hdr_quickly(transfer):
    """FFmpeg's own conversion builds a table for seconds before the first frame."""
    path = write_tagged_video("a.mp4", [encode_hdr(create_color_chart(), transfer)], 9, transfer, 9)
    start = time.process_time()
    assert compute_chart_error(read_first_frame(path)) <= 5
    assert time.process_time() - start < 0.5


def test_reader_refuses_long_video_before_first_frame(source_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VIDEO_SECONDS", 3)
    with pytest.raises(BadImageError, match="over"):
        read_first_frame(source_path)


@pytest.mark.parametrize(("limit", "value"), [("MAX_VIDEO_FRAMES", 60), ("MAX_VIDEO_PIXELS", 1000)])
def test_reader_refuses_video_past_limit_before_first_frame(source_path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(BadImageError, match="over"):
        read_first_frame(source_path)


@given(st.integers(0, 4000), st.binary(max_size=16), st.booleans())
def test_reader_gives_frames_or_reason_for_damaged_bytes(source_path, offset, junk, is_cut):
    data = source_path.read_bytes()
    Path("a.mp4").write_bytes(data[:offset] + junk + (b"" if is_cut else data[offset + len(junk) :]))
    try:
        times, _, _ = read_video("a.mp4", [6])
    except BadImageError as error:
        assert str(error)
    else:
        assert times[0] == 0 and times == sorted(times)


@given(st.lists(st.none() | st.floats(-1e6, 1e6), min_size=1, max_size=50))
def test_timeline_starts_at_zero_and_takes_bounded_steps(timestamps):
    timeline = Timeline(0.04)
    times = [timeline.advance_frame(timestamp) for timestamp in timestamps]
    assert times[0] == 0
    assert all(0 <= step <= 10.001 for step in np.diff(times))


PROGRAM_THAT_READS_PNG = """
import pathlib, sys
from PIL import Image
import m2fpa_bench.cli
from m2fpa_bench.core.image_decoding import list_image_suffixes
from m2fpa_bench.core.images import read_image
from m2fpa_bench.prepare import prepare

Image.new("RGB", (4, 4)).save("a.png")
list_image_suffixes()
read_image(pathlib.Path("a.png"))
print({"av", "pillow_heif"} & set(sys.modules))
"""


def test_prepare_of_png_imports_neither_av_nor_pillow_heif():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM_THAT_READS_PNG], text=True).strip() == "set()"
