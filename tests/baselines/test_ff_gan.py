"""FF-GAN's labels and conditioning. Its losses and its CUDA graph are tested with the other rivals'."""

import numpy as np
import pytest
import torch

from m2fpa_bench.baselines.ff_gan.head_labels import HeadLabeler, lookup_visibility
from m2fpa_bench.baselines.ff_gan.networks import FfGanGenerator
from m2fpa_bench.baselines.train import train
from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.results import load
from m2fpa_bench.training.data import DatasetPart, TrainingData
from tests.support import create_coarse_recognizer


@pytest.fixture
def visibility_table(head_model_files):
    return torch.from_numpy(HeadLabeler().compute_visibility_table(64))


@pytest.fixture
def london_pairs(london):
    return TrainingData([DatasetPart(london, "london-split")], paired=True)


def lookup_mask(visibility_table, yaw):
    return lookup_visibility(visibility_table, torch.tensor([[0.0, yaw]]))[0, 0]


def test_frontal_visibility_covers_all_landmarks(visibility_table):
    columns, rows = frame.get_landmark_template(64).round().astype(int).T
    assert lookup_mask(visibility_table, 0)[rows, columns].min() > 0.9


def test_profile_visibility_excludes_far_cheek(visibility_table):
    mask = lookup_mask(visibility_table, 88)
    # At a positive yaw the nose points to the image's right, so the camera sees the left half of the frontal frame.
    assert mask[:, :32].sum() > 10 * mask[:, 32:].sum()


def test_opposite_profiles_have_mirrored_visibility(visibility_table):
    right_profile_mask = lookup_mask(visibility_table, 88)
    # A yaw beyond the table is clamped to -90.
    left_profile_mask = lookup_mask(visibility_table, -200)
    assert (right_profile_mask - left_profile_mask.flip(1)).abs().mean() < 0.05


def test_items_of_one_target_share_coefficients(head_model_files, london_pairs):
    coefficients = HeadLabeler().fit_training_items(london_pairs)
    assert len(np.unique(coefficients, axis=0)) == london_pairs.part_datasets[0].rows.target.nunique()


def test_smile_coefficient_follows_target_expression(head_model_files, london_pairs):
    smile_coefficients = HeadLabeler().fit_training_items(london_pairs)[:, -1]
    is_smiling = london_pairs.part_datasets[0].rows.path.str.contains("smiling").to_numpy()
    assert smile_coefficients[is_smiling].mean() > smile_coefficients[~is_smiling].mean() + 0.1


def test_generator_gradient_reaches_regressor():
    generator = FfGanGenerator(32, width=4)
    generator(torch.rand(2, 3, 32, 32)).mean().backward()
    assert all(parameter.grad.any() for parameter in generator.regressor.parameters())


def test_train_names_missing_head_files(prepared):
    with pytest.raises(UserError, match="weights fetch ict"):
        train(prepared, method="ff-gan", without=["ip"])


def test_checkpoint_evaluates_without_head_files(prepared, head_model_files, monkeypatch, tmp_path):
    settings = {"width": 4, "critic_width": 2, "batch": 2, "steps": 1}
    checkpoint_path = train(prepared, method="ff-gan", without=["ip"], settings=settings, precision="float32")
    monkeypatch.setenv("M2FPA_BENCH_WEIGHTS", str(tmp_path / "no-weights"))
    result = load(evaluate(prepared, model=checkpoint_path, recognizers=[create_coarse_recognizer()], sample=1))
    assert "reconstruction" in result.summary.frontalizer.caveat
