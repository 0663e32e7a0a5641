"""Data augmentation, and the choice of targets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core import frame
from m2fpa_bench.training import Augmentation
from m2fpa_bench.training.data import DatasetPart, TrainingData


@given(st.integers(0, 999))
def test_augmentation_moves_landmarks_and_angles_with_image(seed):
    landmarks = frame.get_landmark_template().round() + np.array([5, 0])
    eye_x, eye_y = landmarks[0].astype(int)
    image = np.zeros((128, 128, 3), np.uint8)
    image[eye_y, eye_x] = 255
    item = {"input": image, "landmarks": landmarks, "pose": np.array([10.0, 30]), "angles": np.array([10.0, 30])}

    augmented = Augmentation(mirror=0.5, shift=4)(item, np.random.default_rng(seed))

    brightest_y, brightest_x = np.unravel_index(augmented["input"][..., 0].argmax(), (128, 128))
    pitch, yaw = augmented["angles"]
    eye_index = 1 if yaw < 0 else 0  # Mirroring negates the yaw and swaps the eyes.
    assert augmented["landmarks"][eye_index] == pytest.approx([brightest_x, brightest_y], abs=1)
    assert pitch == 10


@pytest.fixture(scope="module")
def training_data(prepared):
    return TrainingData([DatasetPart(prepared)], paired=True)


def load_all_items(training_data, augmentation, other_views):
    item_indices = list(range(len(training_data)))
    return training_data.load_augmented_arrays(
        item_indices, [[index] for index in item_indices], augmentation, other_views
    )


@pytest.fixture(scope="module")
def other_view_batch(training_data):
    return load_all_items(training_data, Augmentation(), other_views=1)


@pytest.fixture(scope="module")
def target_rows(training_data, other_view_batch):
    """The index row of each target in `other_view_batch`, identified by its pixels."""
    prepared_set = training_data.part_datasets[0].prepared
    rows_by_pixels = {
        image.tobytes(): row for row, image in enumerate(prepared_set.read_crops(prepared_set.index.index))
    }
    return [rows_by_pixels[image.tobytes()] for image in other_view_batch["target"]]


def test_other_views_are_other_images_of_same_scene(training_data, target_rows):
    pairs = training_data.part_datasets[0]
    assert (pairs.prepared.index.target[target_rows].to_numpy() == pairs.rows.target).all()
    assert (target_rows != pairs.rows.index).all()


def test_other_views_cover_all_yaws(other_view_batch):
    assert len(set(other_view_batch["target_pose"][:, 1])) == 13


def test_other_views_have_no_masks(other_view_batch):
    assert "masks" not in other_view_batch


def test_other_views_have_their_own_angles_and_landmarks(training_data, other_view_batch, target_rows):
    prepared_set = training_data.part_datasets[0].prepared
    assert np.array_equal(other_view_batch["target_angles"], prepared_set.get_poses(target_rows))
    assert np.array_equal(other_view_batch["target_landmarks"], prepared_set.get_landmarks(target_rows))


def test_mirroring_flips_target_angles_and_landmarks(training_data, other_view_batch):
    mirrored_batch = load_all_items(training_data, Augmentation(mirror=1), other_views=1)
    assert np.array_equal(mirrored_batch["target_angles"], other_view_batch["target_angles"] * (1, -1))
    expected_eye_x = 63 - other_view_batch["target_landmarks"][:, 1, 0]
    assert mirrored_batch["target_landmarks"][:, 0, 0] == pytest.approx(expected_eye_x, abs=1e-4)


def test_default_targets_are_frontal(training_data):
    assert not load_all_items(training_data, Augmentation(), other_views=0)["target_pose"].any()
