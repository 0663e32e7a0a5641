"""Photographs that are cropped tightly to the face, so that the aligned crop has a black fill beyond their edges."""

import cv2
import numpy as np
import pytest

from m2fpa_bench.core import frame
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.images import Photo
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.prepare import prepare
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.training import Augmentation
from tests.support import run_command

PROTOCOL_OPTIONS = ("--protocol", "london-split")


@pytest.fixture(scope="module")
def tight_images(shared_data_directory):
    """The BGR images of London's test subjects, cropped to the box of OpenCV's detector, by their relative paths."""
    weights_path = shared_data_directory / "models/face_detection_yunet_2023mar.onnx"
    detector = cv2.FaceDetectorYN.create(str(weights_path), "", (270, 270), 0.5)
    images = {}
    for path in (shared_data_directory / "data/london").glob("*/*.jpg"):
        is_test_subject = int(path.name[:3]) % 3 == 0
        if is_test_subject:
            image = cv2.resize(cv2.imread(str(path)), (270, 270), interpolation=cv2.INTER_AREA)
            left, top, width, height = detector.detect(image)[1][0, :4].clip(0).astype(int)
            images[f"{path.parent.name}/{path.stem}.png"] = image[top : top + height, left : left + width]
    return images


def prepare_with_margin(images, margin, directory):
    """Pad `images` with a black `margin` in pixels, prepare them, and return the prepared set's directory."""
    for relative_path, image in images.items():
        path = directory / "images" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), np.pad(image, [(margin, margin), (margin, margin), (0, 0)]))
    return prepare(directory / "images", directory / "prepared", parser="none")


@pytest.fixture(scope="module")
def tight_directory(tight_images, published_weights, tmp_path_factory):
    return prepare_with_margin(tight_images, 0, tmp_path_factory.mktemp("tight"))


@pytest.fixture
def image_with_black_center():
    image = np.full((40, 30, 3), 200, np.uint8)
    image[15:25, 10:20] = 0
    return image


@pytest.fixture
def rotation_matrix():
    """Rotates the whole of `image_with_black_center` into a 64-pixel crop."""
    return frame.create_similarity_matrix(np.exp(0.4j), 15 + 20j, 32 + 32j)


def test_crop_fill_is_black_as_in_opencv(image_with_black_center, rotation_matrix):
    crop = frame.warp_photo(Photo(encode_image(image_with_black_center, ".png")), rotation_matrix, 64)
    assert (crop == cv2.warpAffine(image_with_black_center, rotation_matrix, (64, 64))).all()


def test_fill_mask_excludes_black_inside_photograph(image_with_black_center, rotation_matrix):
    crop = frame.warp_photo(Photo(encode_image(image_with_black_center, ".png")), rotation_matrix, 64)
    is_outside = cv2.warpAffine(image_with_black_center + 55, rotation_matrix, (64, 64))[..., 0] == 0
    assert (frame.compute_padding_mask(crop[..., 0] == 0) == is_outside).all()


def test_augmentation_keeps_fill_black():
    image = np.pad(np.full((128, 90, 3), 150, np.uint8), [(0, 0), (38, 0), (0, 0)])
    item = {"input": image, "landmarks": frame.get_landmark_template(), "pose": np.zeros(2), "angles": np.zeros(2)}
    augmentation = Augmentation(colour=0.4, shift=2, background=1, light=1, occlusion=1, blur=1)
    for seed in range(10):
        assert not augmentation(item, np.random.default_rng(seed))["input"][:, :30].any()


def test_prepare_finds_every_tightly_cropped_face(tight_directory):
    assert set(PreparedDataset(tight_directory).index.failure) == {""}


def test_tight_crop_keeps_verification_thresholds(tight_images, tight_directory, sface_options, tmp_path):
    padded_directory = prepare_with_margin(tight_images, 40, tmp_path)
    run_command("evaluate", tight_directory, *PROTOCOL_OPTIONS, *sface_options, "--out", "tight")
    run_command("evaluate", padded_directory, *PROTOCOL_OPTIONS, *sface_options, "--out", "padded")
    for metric in ("threshold@far=0.01", "threshold@far=0.001"):
        expected = load("padded").metric(metric).value.item()
        assert load("tight").metric(metric).value.item() == pytest.approx(expected, abs=0.03)


def test_shipped_pose_estimator_tolerates_fill(tight_directory):
    """Version 0.2.2, which repeated the edges instead, had an error of 2.9 degrees on these images."""
    run_command("evaluate", tight_directory, *PROTOCOL_OPTIONS, "--task", "head-pose")
    assert load("results").metric("error").value.item() < 2.9


@pytest.mark.parametrize("model", ["warp3d", "warp3d-net"])
def test_warp_keeps_fill_out_of_face(tight_directory, model):
    dataset = PreparedDataset(tight_directory)
    row_indices = dataset.index.query("yaw != 0").index[::9]
    crops = dataset.read_crops(row_indices)
    crops = np.where(crops > 0, crops // 4 + 150, 0).astype(np.uint8)  # Only the fill is dark now.
    crops[:, :40] = 0
    crops[:, 105:] = 0
    run_frontalizer = create_runner(load_model(model, Frontalizer), Engine())
    faces = run_frontalizer(crops, pose=dataset.get_poses(row_indices), landmarks=dataset.get_landmarks(row_indices))
    assert faces[:, 25:110, 44:84].min() > 50
    assert faces[:, :30, :10].max() == 0


@pytest.mark.slow
def test_shipped_frontalizer_tolerates_fill(tight_directory, sface_options):
    """The bounds are the Rank-1 rates of version 0.2.2, which repeated the edges instead, on these images."""
    run_command("evaluate", tight_directory, *PROTOCOL_OPTIONS, *sface_options, "--model", "warp3d-net")
    rates_by_yaw = load("results").metric("rank1", "yaw").query("scoring == 'generated'").value.tolist()
    assert rates_by_yaw[0] >= 99.3
    assert rates_by_yaw[1] >= 58.3
