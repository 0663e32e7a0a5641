import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from m2fpa_bench.prepare.dataset import FrontalPairBatch, FrontalPairs


@pytest.fixture(scope="module")
def training_pairs(prepared):
    return FrontalPairs(prepared)


@pytest.fixture(scope="module")
def batches(training_pairs):
    """All batches, from two workers. Forked workers need not import torch, so the pickling is done here instead."""
    unpickled_pairs = pickle.loads(pickle.dumps(training_pairs))
    return list(DataLoader(unpickled_pairs, batch_size=13, num_workers=2, multiprocessing_context="fork"))


def test_data_loader_yields_every_item(training_pairs, batches):
    assert len(training_pairs) == sum(len(batch["input"]) for batch in batches) == 104


def test_batch_has_documented_keys(batches):
    assert batches[0].keys() == FrontalPairBatch.__annotations__.keys()


def test_batch_images_are_channels_first(batches):
    batch = batches[0]
    assert batch["input"].shape == batch["target"].shape == batch["masks"].shape == (13, 3, 64, 64)


def test_batch_target_is_frontal_image_of_scene(batches):
    batch = batches[0]  # The 13 yaws of one scene.
    is_frontal = batch["pose"][:, 1] == 0
    assert (batch["target"] == batch["input"][is_frontal]).all()


def test_batch_subject_indexes_subject_list(training_pairs, batches):
    assert training_pairs.subjects[batches[-1]["subject"][-1]] == "synthetic-0/0004"


def test_single_item_equals_batched_item(training_pairs, batches):
    assert torch.equal(training_pairs[5]["input"], batches[0]["input"][5])


def test_frontals_option_adds_frontal_inputs(prepared):
    assert len(FrontalPairs(prepared, "test")) == 96
    assert len(FrontalPairs(prepared, "test", crop="five-point", frontals=True)) == 104


def test_crop_option_transforms_images_and_landmarks(prepared):
    stored_item = FrontalPairs(prepared, "test", crop="frame", frontals=True)[0]
    cropped_item = FrontalPairs(prepared, "test", crop="five-point", frontals=True)[0]
    assert cropped_item["input"].shape == cropped_item["target"].shape == (3, 112, 112)
    # The 64-pixel crop is doubled, and the window starts 8 pixels from its left edge.
    expected_landmarks = 2 * stored_item["landmarks"].numpy() + (0.5 - 8, 0.5)
    assert cropped_item["landmarks"].numpy() == pytest.approx(expected_landmarks, abs=1e-3)
