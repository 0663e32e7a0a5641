"""Videos composed of Pointing'04's photographs, and the plain loop that `prepare` is timed against on them.

python -m benchmarks.videos                   Time both on H.264 and HEVC. It needs M2FPA_BENCH_TEST_DATA.
python -m benchmarks.videos DIRECTORY YUNET   Run the plain loop alone.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from benchmarks.timing import BenchmarkRow, measure_command, measure_python

# The yaws, in degrees, through which a subject turns repeatedly.
_YAW_SEQUENCE = (0, 15, 30, 45, 30, 15, 0, -15, -30, -45, -30, -15)
_YAW_CHANGES_PER_SECOND = 2
# The columns of a Pointing'04 photograph that show the head.
_HEAD_COLUMNS = slice(70, 310)
# The horizontal positions, as fractions of the width, at which a bystander starts and ends outside the frame.
_BYSTANDER_PATH = (-0.2, 1.2)
_CLIP_SECONDS = 10
_FRAME_RATE = 30
# A camera's bit rates, a keyframe every 2 seconds, and each encoder's default pyramid of 3 or 4 B-frames.
_ENCODERS = {
    "H.264": ("libx264", {"preset": "veryfast", "b": "6M", "g": "60"}),
    "HEVC": ("libx265", {"preset": "veryfast", "b": "4M", "g": "60", "x265-params": "log-level=error"}),
}
_TIMED_RUN_COUNT = 3
_PLAIN_DETECTION_SIZE = (640, 360)


def read_head_image(pointing04_directory: Path, subject: int, yaw: int, height: int) -> np.ndarray:
    """Return the BGR head of Pointing'04's `subject` at pitch 0 and `yaw` degrees, resized to `height` pixels."""
    (path,) = pointing04_directory.glob(f"Person{subject:02d}/person{subject:02d}2??+0{yaw:+d}.jpg")
    return cv2.resize(cv2.imread(str(path))[:, _HEAD_COLUMNS], (height * 5 // 6, height))


def paste_image(frame: np.ndarray, image: np.ndarray, centre_x: float) -> None:
    """Draw `image` into `frame`, centred vertically and at the fraction `centre_x` of its width."""
    frame_height, frame_width = frame.shape[:2]
    image_height, image_width = image.shape[:2]
    left = round(centre_x * frame_width - image_width / 2)
    top = (frame_height - image_height) // 2
    visible_left = max(0, left)
    visible_right = min(frame_width, left + image_width)
    if visible_left < visible_right:
        visible_part = image[:, visible_left - left : visible_right - left]
        frame[top : top + image_height, visible_left:visible_right] = visible_part


def generate_scene_frames(
    pointing04_directory: Path,
    subject: int,
    seconds: float,
    height: int = 1080,
    fps: int = 30,
    centre_x: float = 0.5,
    bystander: int | None = None,
    crossing_interval: tuple[float, float] = (0.3, 0.7),
    bystander_scale: float = 1.2,
) -> Iterator[np.ndarray]:
    """Yield the 16:9 BGR frames of a subject who turns their head in front of a textured wall.

    Args:
        pointing04_directory: The Pointing'04 dataset.
        subject: The subject's number in it.
        seconds: The video's duration.
        height: The frames' height in pixels. The head is half as high.
        fps: The frames per second.
        centre_x: The subject's horizontal position, as a fraction of the width.
        bystander: The number of a subject who crosses in front, from left to right.
        crossing_interval: The start and the end of the crossing, as fractions of the duration.
        bystander_scale: The bystander's size relative to the subject's.
    """
    heads_by_yaw = {yaw: read_head_image(pointing04_directory, subject, yaw, height // 2) for yaw in set(_YAW_SEQUENCE)}
    bystander_head = None
    if bystander is not None:
        bystander_head = read_head_image(pointing04_directory, bystander, 0, int(bystander_scale * height / 2))
    wall_texture = np.random.default_rng(0).integers(90, 160, (height // 8, height * 2 // 9, 3), np.uint8)
    wall = cv2.resize(wall_texture, (height * 16 // 9, height))

    for timestamp in np.arange(round(seconds * fps)) / fps:
        frame = wall.copy()
        yaw = _YAW_SEQUENCE[int(_YAW_CHANGES_PER_SECOND * timestamp) % len(_YAW_SEQUENCE)]
        sway = 0.02 * np.sin(timestamp)
        paste_image(frame, heads_by_yaw[yaw], centre_x + sway)
        if bystander_head is not None:
            paste_image(frame, bystander_head, np.interp(timestamp / seconds, crossing_interval, _BYSTANDER_PATH))
        yield frame


def write_video(path: Path, frames: Iterator[np.ndarray], fps: int = 30, codec: str = "mp4v") -> Path:
    """Encode BGR `frames` with OpenCV's `codec`, a FourCC code, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    first_frame = next(frames)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, first_frame.shape[1::-1])
    writer.write(first_frame)
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def add_sensor_noise(frames: Iterable[np.ndarray], sigma: float = 3) -> Iterator[np.ndarray]:
    """Yield uint8 `frames` with Gaussian noise, without which a composed video costs almost nothing to decode."""
    rng = np.random.default_rng(0)
    noise = None
    for frame in frames:
        height, width = frame.shape[:2]
        if noise is None:
            noise = rng.normal(0, sigma, (2 * height, width, 1)).round().astype(np.int16).repeat(3, axis=2)
        top = rng.integers(height)
        yield cv2.add(frame, noise[top : top + height], dtype=cv2.CV_8U)


def encode_clip(path: Path, frames: Iterable[np.ndarray], encoder: str, options: dict[str, str]) -> None:
    """Encode 1080p BGR `frames` at `_FRAME_RATE` with one of FFmpeg's encoders."""
    import av  # The plain loop must not pay for this import.

    with av.open(path, "w") as container:
        stream = container.add_stream(encoder, _FRAME_RATE, options)
        stream.codec_context.width = 1920
        stream.codec_context.height = 1080
        stream.codec_context.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        container.mux(stream.encode())


def repeat_clip(source_path: Path, output_path: Path, repeat_count: int) -> None:
    """Write the packets of `source_path` `repeat_count` times in a row, without encoding them again."""
    import av

    output_path.parent.mkdir(parents=True)
    with av.open(source_path) as template, av.open(output_path, "w") as output:
        stream = output.add_stream_from_template(template.streams.video[0])
        for repeat_index in range(repeat_count):
            offset = repeat_index * template.streams.video[0].duration
            with av.open(source_path) as source:
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.pts += offset
                        packet.dts += offset
                        packet.stream = stream
                        output.mux(packet)


def time_codecs(work_directory: Path, pointing04_directory: Path, yunet_path: Path) -> Iterator[BenchmarkRow]:
    """Yield the best of three runs of `prepare` and of the plain loop, for each codec at 10 and 60 seconds."""
    for codec, (encoder, options) in _ENCODERS.items():
        clip_path = work_directory / f"{encoder}.mp4"
        frames = add_sensor_noise(generate_scene_frames(pointing04_directory, 1, _CLIP_SECONDS, bystander=2))
        encode_clip(clip_path, frames, encoder, options)
        for seconds in (10, 60):
            directory = work_directory / f"{encoder}-{seconds}"
            repeat_clip(clip_path, directory / "1/door.mp4", seconds // _CLIP_SECONDS)
            plain_runs = []
            prepare_runs = []
            for run_index in range(_TIMED_RUN_COUNT):
                plain_runs.append(measure_python("-m", "benchmarks.videos", directory, yunet_path))
                prepare_runs.append(
                    measure_command("prepare", directory, "--parser", "none", "--out", f"{directory}-{run_index}")
                )
            yield min(prepare_runs).to_row(f"prepare, {seconds} s of 1080p {codec}", min(plain_runs).seconds, "2x")


def print_timings(data_directory: Path) -> None:
    """Print the rows of `time_codecs`, for the test data in `data_directory`."""
    os.environ["M2FPA_BENCH_WEIGHTS"] = str(data_directory / "models")
    yunet_path = data_directory / "models/face_detection_yunet_2023mar.onnx"
    with tempfile.TemporaryDirectory() as work_directory:
        for row in time_codecs(Path(work_directory), data_directory / "data/pointing04", yunet_path):
            speedup = row.baseline_seconds / row.seconds
            print(
                f"{row.description}: {row.seconds:.2f} s, loop {row.baseline_seconds:.2f} s, {speedup:.2f}x, "
                f"{row.peak_gigabytes:.2f} GB"
            )


def run_plain_loop(video_directory: Path, yunet_path: Path) -> None:
    """Decode every frame of every MP4 file with OpenCV, and run the face detector YuNet on a 640-pixel copy."""
    detector = cv2.FaceDetectorYN.create(str(yunet_path), "", _PLAIN_DETECTION_SIZE)
    for path in sorted(video_directory.rglob("*.mp4")):
        capture = cv2.VideoCapture(str(path))
        while (frame := capture.read()[1]) is not None:
            detector.detect(cv2.resize(frame, _PLAIN_DETECTION_SIZE))


if __name__ == "__main__":
    if sys.argv[1:]:
        run_plain_loop(*map(Path, sys.argv[1:]))
    else:
        print_timings(Path(os.environ["M2FPA_BENCH_TEST_DATA"]))
