"""Face detection and alignment, on real photographs."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from m2fpa_bench.core import frame, weights
from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.images import read_image
from m2fpa_bench.detection.yunet import YuNet
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.prepare.align import Aligner
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import read_rank1_csv, run_command, write_image


def compute_photo_landmarks(aligned):
    """Return the landmarks in the pixels of the source photograph."""
    return frame.transform_points(aligned.landmarks, cv2.invertAffineTransform(aligned.matrix))


def compute_alignment_error(reference, other, scale=1.0, offset=(0, 0)):
    """Return the mean distance, in pixels of the crop, between where two alignments put the reference's landmarks.

    The photograph of `other` is that of `reference`, enlarged by `scale` and then shifted by `offset`.
    """
    other_photo_landmarks = (compute_photo_landmarks(reference) + 0.5) * scale - 0.5 + offset
    return np.hypot(*(frame.transform_points(other_photo_landmarks, other.matrix) - reference.landmarks).T).mean()


def encode_rotated_image(image, degrees):
    """Pad a landscape `image` to a square, rotate it counterclockwise, and return it as a BMP file."""
    margin = (image.shape[1] - image.shape[0]) // 2
    square = cv2.copyMakeBorder(image, margin, margin, 0, 0, cv2.BORDER_REPLICATE)
    matrix = cv2.getRotationMatrix2D([(len(square) - 1) / 2] * 2, degrees, 1)
    rotated = cv2.warpAffine(square, matrix, square.shape[:2], flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return encode_image(rotated, ".bmp")


@pytest.mark.parametrize("subsampling", [1, 3, 7])
def test_yunet_matches_opencv_best_candidate(weights_directory, find_photograph, subsampling):
    """The three sizes of face are detected at different strides."""
    weights_file = weights.locate_all_weights({"yunet": None})["yunet"]
    image = read_image(find_photograph(3, 15, 30))[::subsampling, ::subsampling].copy()
    opencv_detector = cv2.FaceDetectorYN.create(str(weights_file.path), "", image.shape[1::-1], 0.3)
    # OpenCV's rows are: left, top, width, height, ten landmark coordinates, confidence.
    opencv_row = max(opencv_detector.detect(image[..., ::-1].copy())[1], key=lambda row: row[-1])
    expected = [opencv_row[-1], *(opencv_row[:2] + opencv_row[2:4] / 2), *opencv_row[2:-1]]
    actual = max(YuNet(weights_file)(image), key=lambda row: row[0])
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_alignment_gives_few_misses_on_pointing04(pointing04, sface_options):
    run_command("evaluate", pointing04, *sface_options)
    table = read_rank1_csv("results")
    assert table.probes.sum() == 1840
    assert table.probes.sum() - table.hits.sum() <= 30


@pytest.fixture(scope="module", params=[(1, 0, 0), (4, 15, 45), (7, -30, -75)], ids=str)
def small_and_large_alignments(request, yunet_aligner, find_photograph, tmp_path_factory):
    """One photograph, aligned at widths of 500 and 6000 pixels."""
    image = Image.open(find_photograph(*request.param))
    alignments = []
    for size in ((500, 375), (6000, 4500)):
        path = tmp_path_factory.mktemp("resized") / "photo.jpg"
        image.resize(size, Image.Resampling.BICUBIC).save(path, quality=95)
        alignments.append(yunet_aligner(path))
    return alignments


def test_alignment_is_independent_of_resolution(small_and_large_alignments):
    assert compute_alignment_error(*small_and_large_alignments, scale=12) < 1.3


def test_alignment_decodes_large_jpeg_at_reduced_size(small_and_large_alignments):
    _, large = small_and_large_alignments
    assert max(pixels.size for pixels in large.photo._pixels_by_reduction.values()) < 6000 * 4500


@pytest.mark.parametrize(("mode", "max_error"), [("L", 1.5), ("P", 1.5), ("RGBA", 0.5), ("CMYK", 0.5)])
def test_alignment_is_independent_of_color_mode(yunet_aligner, find_photograph, mode, max_error):
    path = find_photograph(2, 0, 30)
    image = Image.open(path)
    converted_image = image.quantize() if mode == "P" else image.convert(mode)
    converted_image.save("converted.tif")
    assert compute_alignment_error(yunet_aligner(path), yunet_aligner(Path("converted.tif"))) < max_error


def test_alignment_follows_exif_orientation(yunet_aligner, find_photograph):
    path = find_photograph(2, 0, 30)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save("rotated.tif", exif=exif)
    assert compute_alignment_error(yunet_aligner(path), yunet_aligner(Path("rotated.tif"))) < 0.5


def test_aligner_finds_face_that_fills_image(yunet_aligner, find_photograph):
    for subject in range(1, 11):
        crop = yunet_aligner(find_photograph(subject)).pixels
        for side, top in ((112, 0), (84, 20)):
            window = crop[top : top + side, 64 - side // 2 : 64 + side // 2]
            aligned = yunet_aligner(encode_image(cv2.resize(window, (112, 112)), ".bmp"))
            assert abs(aligned.landmarks - frame.get_landmark_template()).max() < 9


def test_aligner_finds_small_face_in_large_image(yunet_aligner, find_photograph):
    scene = np.full((1500, 2000, 3), 120, np.uint8)
    scene[200:488, 1300:1684] = read_image(find_photograph(3))
    aligned = yunet_aligner(encode_image(scene, ".bmp"))
    assert compute_alignment_error(yunet_aligner(find_photograph(3)), aligned, offset=(1300, 200)) < 2.5


@pytest.fixture
def bystander_photo_path(find_photograph):
    """Subject 1, with a smaller face in the top left corner."""
    scene = read_image(find_photograph(1)).copy()
    scene[:110, :80] = cv2.resize(read_image(find_photograph(5))[20:270, 100:280], (80, 110))
    write_image(Path("bystander.png"), scene)
    return Path("bystander.png")


def test_aligner_ignores_background_face(yunet_aligner, find_photograph, bystander_photo_path):
    assert compute_alignment_error(yunet_aligner(find_photograph(1)), yunet_aligner(bystander_photo_path)) < 2


def test_prepare_reports_background_face(weights_directory, bystander_photo_path):
    Path("images.csv").write_text(f"path,subject\n{bystander_photo_path},a\n")
    assert "more than one face" in run_command("prepare", "images.csv")
    assert PreparedDataset("prepared").index.faces.tolist() == [2]


def test_aligner_prefers_steep_profile_to_small_frontal_bystander(yunet_aligner, find_photograph):
    for subject in range(1, 11):
        scene = read_image(find_photograph(subject, -60, -90)).copy()
        bystander = cv2.resize(read_image(find_photograph(subject % 10 + 1)), (128, 96), interpolation=cv2.INTER_AREA)
        scene[:96, :80] = bystander[:, 24:104]
        aligned = yunet_aligner(encode_image(scene, ".bmp"))
        assert aligned.face_count >= 2
        assert compute_photo_landmarks(aligned).mean(axis=0).max() > 100


@pytest.fixture(scope="module")
def retinaface_aligner(shared_data_directory):
    weights_files = weights.locate_all_weights(
        {"retinaface": shared_data_directory / "models/retinaface_mobile_test.pth"}
    )
    return Aligner("retinaface", weights_files, 128, "cpu")


@pytest.mark.parametrize(("subject", "pitch", "yaw"), [(1, 0, 0), (2, 0, 60), (3, 30, -45)])
def test_retinaface_aligns_like_yunet(yunet_aligner, retinaface_aligner, find_photograph, subject, pitch, yaw):
    path = find_photograph(subject, pitch, yaw)
    assert compute_alignment_error(yunet_aligner(path), retinaface_aligner(path)) < 4 + abs(yaw) / 15


def test_retinaface_rotates_pitched_profile_upright(retinaface_aligner, find_photograph):
    """YuNet puts this mouth on the chin, so the label is the reference: in profile, pitch appears as roll."""
    assert frame.get_rotation_degrees(retinaface_aligner(find_photograph(6, -30, 75)).matrix) == pytest.approx(
        30, abs=12
    )


def test_alignment_preserves_identity_at_any_roll(yunet_aligner, shared_data_directory, sface_options):
    run_recognizer = create_runner(load_model(sface_options[1], Recognizer), Engine())

    def embed_sources(sources):
        return run_recognizer(np.array([yunet_aligner(source).pixels for source in sources]))

    neutral_embeddings = embed_sources(sorted((shared_data_directory / "data/london/neutral_front").iterdir())[::13])
    smiling_images = [
        read_image(path) for path in sorted((shared_data_directory / "data/london/smiling_front").iterdir())[::13]
    ]
    similarity_by_degrees = {}
    for degrees in range(0, 360, 15):
        embeddings = embed_sources(encode_rotated_image(image, degrees) for image in smiling_images)
        similarity_by_degrees[degrees] = (embeddings * neutral_embeddings).sum(axis=1).mean()
    assert min(similarity_by_degrees.values()) > similarity_by_degrees[0] - 0.04


@pytest.mark.parametrize("degrees", [30, 90, 180, -120])
def test_alignment_undoes_roll_of_profile(yunet_aligner, find_photograph, degrees):
    for subject in (2, 5):
        image = read_image(find_photograph(subject, 0, 60))
        upright = yunet_aligner(encode_rotated_image(image, 0))
        rolled = yunet_aligner(encode_rotated_image(image, degrees))
        error_degrees = frame.get_rotation_degrees(rolled.matrix) - frame.get_rotation_degrees(upright.matrix) - degrees
        assert abs((error_degrees + 180) % 360 - 180) < 12


@pytest.mark.parametrize("name", ["coffee", "moon", "cat", "coins", "rocket", "brick", "clock", "retina", "logo"])
def test_aligner_finds_no_face_in_object(yunet_aligner, name):
    from skimage import data

    Image.fromarray(getattr(data, name)()).save("object.png", compress_level=0)
    with pytest.raises(BadImageError, match="no face found"):
        yunet_aligner(Path("object.png"))
