"""The `prepare` command on videos. Each test builds a directory `photos`, with a subdirectory for each subject."""

import shutil
import struct
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
import pytest

from benchmarks import videos
from m2fpa_bench.core import limits
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.images import read_image
from m2fpa_bench.prepare import cropper
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import collapse_whitespace, run_command, run_failing_command
from tests.video_support import encode_hdr, write_tagged_video, write_video

pytestmark = pytest.mark.usefixtures("published_weights")

PREPARE_ARGUMENTS = ("prepare", "photos", "--parser", "none")
FRAME_RATE = 15


def generate_frames(shared, subject, seconds, **options):
    """Return 640x360 BGR frames of a Pointing'04 subject who looks around."""
    return videos.generate_scene_frames(shared / "data/pointing04", subject, seconds, 360, FRAME_RATE, **options)


def write_bgr_video(relative_path, frames):
    return videos.write_video(Path("photos", relative_path), frames, FRAME_RATE)


def write_gallery_photos(photo, subjects):
    for subject in subjects:
        Path(f"photos/{subject}").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photo(subject), f"photos/{subject}/badge.jpg")


def read_portrait(shared, subject, view="smiling_front"):
    """Return an RGB photograph of the London Set, at 256 pixels."""
    return cv2.resize(read_image(next((shared / "data/london" / view).glob(f"{subject:03}_*.jpg"))), (256, 256))


def get_reported_paths(code, directory="prepared"):
    """Return the paths that the prepared set's diagnostic of `code` names."""
    (diagnostic,) = [diagnostic for diagnostic in PreparedDataset(directory).diagnostics if diagnostic.has_code(code)]
    assert diagnostic.parameters["count"] == len(diagnostic.parameters["examples"])
    return diagnostic.parameters["examples"]


def parse_frame_times(paths):
    """Return the timestamps, in seconds, in the index paths of video frames."""
    return [float(path.partition("#t=")[2]) for path in paths]


@pytest.mark.parametrize(
    "bystander_options",
    [
        {},
        {"centre_x": 0.3, "crossing_interval": (0, 1), "bystander_scale": 1},
        {"crossing_interval": (-0.2, 0.3), "bystander_scale": 1.6},
    ],
    ids=["midway", "slowly", "at first"],
)
def test_track_excludes_crossing_bystander(shared_data_directory, find_photograph, bystander_options):
    write_gallery_photos(find_photograph, [1, 2])
    write_bgr_video("1/door.mp4", generate_frames(shared_data_directory, 1, 6, bystander=2, **bystander_options))
    run_command(*PREPARE_ARGUMENTS)
    dataset = PreparedDataset("prepared")
    is_frame = dataset.index.track == "1/door.mp4"
    assert 7 <= is_frame.sum() <= 12

    recognizer = cv2.FaceRecognizerSF.create(str(shared_data_directory / "models/sface_test.onnx"), "")
    crops = dataset.read_crops(dataset.index.index)
    embeddings = np.concatenate([recognizer.feature(crop[:112, 8:120, ::-1].copy()) for crop in crops])
    gallery_embeddings = embeddings[dataset.index.track == ""]
    scores = embeddings[is_frame] @ gallery_embeddings.T / np.linalg.norm(gallery_embeddings, axis=1)
    assert (scores.argmax(axis=1) == 0).all()


def test_track_prefers_central_walker_to_static_face_at_edge(shared_data_directory, find_photograph, sface_options):
    write_gallery_photos(find_photograph, [1, 2])
    walker = videos.read_head_image(shared_data_directory / "data/pointing04", 1, 0, 200)
    poster = videos.read_head_image(shared_data_directory / "data/pointing04", 2, 0, 100)
    frames = np.full((45, 360, 640, 3), 120, np.uint8)
    for frame, walker_position in zip(frames, np.linspace(0.14, 0.68, len(frames)), strict=True):
        videos.paste_image(frame, poster, 0.92)
        videos.paste_image(frame, walker, walker_position)
    write_bgr_video("1/corridor.mp4", iter(frames))
    run_command(*PREPARE_ARGUMENTS)
    assert get_reported_paths(Code.VIDEOS_WITH_SEVERAL_PEOPLE) == ["1/corridor.mp4"]
    run_command("evaluate", *sface_options)
    assert load("results").probes.hit.tolist() == [True]


@pytest.fixture(scope="module")
def mixed_videos_directory(shared_data_directory, find_photograph, tmp_path_factory):
    """A directory whose `photos` hold an intact video, damaged ones, one without a face, and a live photo."""
    directory = tmp_path_factory.mktemp("mixed_videos")
    with chdir(directory):
        write_gallery_photos(find_photograph, [1, 2])
        intact_path = write_bgr_video("1/door.MP4", generate_frames(shared_data_directory, 1, 3))
        truncated_path = videos.write_video(
            Path("photos/2/cut.avi"), generate_frames(shared_data_directory, 2, 3), FRAME_RATE, "MJPG"
        )
        truncated_path.write_bytes(truncated_path.read_bytes()[: truncated_path.stat().st_size // 2])
        Path("photos/2/headless.mp4").write_bytes(intact_path.read_bytes()[:5000])
        write_bgr_video("2/wall.mp4", iter(np.full((9, 90, 160, 3), 99, np.uint8)))
        shutil.copyfile(find_photograph(2, yaw=30), "photos/2/IMG_0001.JPG")
        shutil.copyfile(intact_path, "photos/2/IMG_0001.MOV")
    return directory


@pytest.fixture(scope="module")
def mixed_videos_output(mixed_videos_directory, published_weights):
    """The output of preparing `mixed_videos_directory`, whose `prepared` then holds the set."""
    with chdir(mixed_videos_directory):
        return collapse_whitespace(run_command(*PREPARE_ARGUMENTS))


@pytest.fixture(scope="module")
def mixed_videos_prepared(mixed_videos_directory, mixed_videos_output):
    return mixed_videos_directory / "prepared"


@pytest.fixture(scope="module")
def mixed_videos_probes(shared_data_directory, mixed_videos_directory, mixed_videos_prepared):
    with chdir(mixed_videos_directory):
        run_command("evaluate", "--recognizer", f"sface={shared_data_directory / 'models/sface_test.onnx'}")
        return load("results").probes.set_index("path")


def test_prepare_skips_video_of_live_photo(mixed_videos_prepared):
    assert get_reported_paths(Code.VIDEOS_SKIPPED, mixed_videos_prepared) == ["2/IMG_0001.MOV"]


def test_prepare_reports_truncated_video(mixed_videos_prepared):
    assert get_reported_paths(Code.DAMAGED_VIDEOS, mixed_videos_prepared) == ["2/cut.avi"]


def test_prepare_prints_video_notes(mixed_videos_prepared, mixed_videos_output):
    for note in PreparedDataset(mixed_videos_prepared).notes:
        assert note in mixed_videos_output


def test_rerun_repeats_video_notes(mixed_videos_directory, mixed_videos_output):
    with chdir(mixed_videos_directory):
        assert collapse_whitespace(run_command(*PREPARE_ARGUMENTS)) == mixed_videos_output


def test_prepare_samples_two_frames_per_second(mixed_videos_prepared):
    paths = PreparedDataset(mixed_videos_prepared).index.query("track == '1/door.MP4'").path
    assert parse_frame_times(paths) == pytest.approx(np.arange(6) / 2, abs=0.07)


def test_evaluate_lists_failure_reason_of_each_video(mixed_videos_probes):
    assert mixed_videos_probes.failure.to_dict() == {
        "1/door.MP4": "",
        "2/IMG_0001.JPG": "",
        "2/cut.avi": "",
        "2/headless.mp4": "damaged, or not a video",
        "2/wall.mp4": "no face found",
    }


def test_evaluate_scores_video_as_one_probe(mixed_videos_probes):
    assert mixed_videos_probes.hit["1/door.MP4"]
    assert mixed_videos_probes.yaw["1/door.MP4"] == 0


def test_fps_option_sets_frame_count_up_to_limit(shared_data_directory):
    """Both rates use one output directory, so the second run must also notice the changed option."""
    write_bgr_video("1/long.mp4", generate_frames(shared_data_directory, 1, 8))
    for fps, expected_count in ((0.5, 4), (15, 50)):
        run_command(*PREPARE_ARGUMENTS, "--fps", fps)
        frame_times = parse_frame_times(PreparedDataset("prepared").index.path)
        assert len(frame_times) == expected_count
        assert frame_times[-1] >= 6


def test_fps_option_rejects_zero(shared_data_directory):
    write_bgr_video("1/short.mp4", generate_frames(shared_data_directory, 1, 0.2))
    assert "--fps" in run_failing_command(*PREPARE_ARGUMENTS, "--fps", 0)


def test_prepare_fails_video_beyond_duration_limit(shared_data_directory, monkeypatch):
    write_bgr_video("1/long.mp4", generate_frames(shared_data_directory, 1, 2))
    monkeypatch.setattr(limits, "MAX_VIDEO_SECONDS", 1)
    assert "minutes or 500,000 frames" in collapse_whitespace(run_command(*PREPARE_ARGUMENTS))


def encode_display_matrix(a, b, c, d):
    """Return the bytes of an MP4 display matrix with the rotation ((a, b), (c, d)), in its fixed-point formats."""
    return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)


def test_prepare_applies_rotation_metadata_of_video(shared_data_directory):
    write_bgr_video("1/level.mp4", generate_frames(shared_data_directory, 1, 1))
    rotated_frames = (
        cv2.rotate(frame, cv2.ROTATE_90_COUNTERCLOCKWISE) for frame in generate_frames(shared_data_directory, 1, 1)
    )
    path = write_bgr_video("2/phone.mp4", rotated_frames)
    prefix, _, suffix = path.read_bytes().rpartition(encode_display_matrix(1, 0, 0, 1))
    path.write_bytes(prefix + encode_display_matrix(0, 1, -1, 0) + suffix)
    run_command(*PREPARE_ARGUMENTS)
    dataset = PreparedDataset("prepared")
    assert len(dataset.index) == 4
    assert abs(dataset.get_alignment_rotation_degrees(range(4))).max() < 20
    frame_sizes = {tuple(placement[6:]) for placement in dataset.index.placement}
    assert frame_sizes == {(640, 360)}


@pytest.mark.parametrize(("first_index", "frame_count"), [(2, 10), (2, 1)], ids=["0.4 s", "one frame"])
def test_prepare_finds_face_between_samples(shared_data_directory, first_index, frame_count):
    frames = np.zeros((40, 256, 256, 3), np.uint8)
    frames[first_index : first_index + frame_count] = read_portrait(shared_data_directory, 3)
    write_video("photos/3/door.mp4", frames, rate=25)
    run_command(*PREPARE_ARGUMENTS)
    (frame_time,) = parse_frame_times(PreparedDataset("prepared").index.query("failure == ''").path)
    assert first_index <= round(25 * frame_time) < first_index + frame_count


def test_prepare_reports_video_of_successive_subjects(shared_data_directory):
    black_frame = np.zeros((256, 256, 3), np.uint8)
    frames = (
        [read_portrait(shared_data_directory, 3)] * 2
        + [black_frame] * 24
        + [read_portrait(shared_data_directory, 6)] * 12
    )
    write_video("photos/6/queue.mp4", frames, rate=6)
    run_command(*PREPARE_ARGUMENTS)
    assert get_reported_paths(Code.VIDEOS_WITH_SEVERAL_PEOPLE) == ["6/queue.mp4"]
    assert PreparedDataset("prepared").index.path.str.partition("#t=")[2].tolist() == [
        "4.500",
        "5.000",
        "5.500",
        "6.000",
    ]


@pytest.fixture(scope="module")
def rotated_videos_dataset(shared_data_directory, published_weights, tmp_path_factory):
    """One video that starts in profile, prepared at each number of quarter turns, as `3/QUARTER_TURNS.mp4`."""
    views = ("smiling_left_profile", "smiling_left_3quarter", "smiling_front", "smiling_right_3quarter")
    frames = np.repeat([read_portrait(shared_data_directory, 3, view) for view in views], 3, axis=0)
    directory = tmp_path_factory.mktemp("rotated_videos")
    with chdir(directory):
        for quarter_turns in range(4):
            write_video(f"photos/3/{quarter_turns}.mp4", np.rot90(frames, quarter_turns, axes=(1, 2)), rate=6)
        run_command(*PREPARE_ARGUMENTS)
    return PreparedDataset(directory / "prepared")


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_prepare_finds_profiles_in_video_rotated_without_metadata(rotated_videos_dataset, quarter_turns):
    index = rotated_videos_dataset.index
    upright_degrees = rotated_videos_dataset.get_alignment_rotation_degrees(index.index[index.track == "3/0.mp4"])
    rotated_degrees = rotated_videos_dataset.get_alignment_rotation_degrees(
        index.index[index.track == f"3/{quarter_turns}.mp4"]
    )
    assert len(upright_degrees) == len(rotated_degrees) == 4
    assert (rotated_degrees - upright_degrees) % 360 == pytest.approx(90 * quarter_turns, abs=10)


def test_rerun_retries_failures_of_earlier_decoder(shared_data_directory, monkeypatch):
    def raise_decoding_error(*_):
        raise BadImageError("truncated or damaged video")

    write_video("photos/3/door.mp4", [read_portrait(shared_data_directory, 3)] * 3)
    cv2.imwrite("photos/3/depth.png", read_portrait(shared_data_directory, 3).astype(np.uint16) << 2)
    with monkeypatch.context() as patch:
        patch.setattr(cropper, "DECODER_VERSION", 1)
        patch.setattr(cropper, "hash_encoded_image", raise_decoding_error)
        run_command(*PREPARE_ARGUMENTS)
    assert (PreparedDataset("prepared").index.failure != "").tolist() == [True, True]
    run_command(*PREPARE_ARGUMENTS)
    assert PreparedDataset("prepared").index.failure.tolist() == ["", ""]


@pytest.fixture(scope="module")
def hdr_prepared(shared_data_directory, published_weights, tmp_path_factory):
    """A prepared set with one portrait as an SDR video, a PQ video and an HLG video."""
    directory = tmp_path_factory.mktemp("hdr")
    with chdir(directory):
        for subject in (3, 6):
            Path(f"photos/{subject}").mkdir(parents=True)
            cv2.imwrite(
                f"photos/{subject}/badge.png", read_portrait(shared_data_directory, subject, "neutral_front")[..., ::-1]
            )
        portrait = read_portrait(shared_data_directory, 3)
        # The codes of ITU-T H.273: 1 is BT.709, 9 is BT.2020, 16 is PQ, and 18 is HLG.
        write_tagged_video("photos/3/sdr.mp4", [portrait], primaries=1, transfer=1, colorspace=1)
        write_tagged_video("photos/3/pq.mp4", [encode_hdr(portrait, 16)], primaries=9, transfer=16, colorspace=9)
        write_tagged_video("photos/3/hlg.mp4", [encode_hdr(portrait, 18)], primaries=9, transfer=18, colorspace=9)
        run_command(*PREPARE_ARGUMENTS)
    return directory / "prepared"


def test_prepare_reports_hdr_videos(hdr_prepared):
    assert get_reported_paths(Code.HDR_VIDEOS, hdr_prepared) == ["3/hlg.mp4", "3/pq.mp4"]


def test_hdr_videos_score_like_sdr(hdr_prepared, sface_options):
    run_command("evaluate", hdr_prepared, *sface_options)
    scores = load("results").probes.set_index("path").genuine
    assert scores[["3/pq.mp4", "3/hlg.mp4"]].tolist() == pytest.approx([scores["3/sdr.mp4"]] * 2, abs=0.05)
