"""Training runs of DR-GAN, TP-GAN, FF-GAN and CAPG-GAN, and the use of their checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import torch

from m2fpa_bench.baselines.dr_gan.method import DrGan
from m2fpa_bench.baselines.train import train
from m2fpa_bench.core.images import read_image
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.results import load
from m2fpa_bench.training import loop
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.setup import TrainingSetup
from tests.baselines.rivals import RIVAL_CLASSES, create_narrow_options
from tests.support import run_command, run_failing_command, write_random_image
from tests.training.support import SimulatedGraphBackend, load_flat_weights

ROTATE_COMMAND = ("frontalize", "one.png", "--landmarks", "none", "--yaw", 45, "--pitch", -15)


@pytest.fixture(scope="module")
def dr_gan_checkpoint(prepared, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("dr-gan") / "run"
    return train(prepared, run_directory, method="dr-gan", steps=1, **create_narrow_options("dr-gan"))


@pytest.mark.slow
@pytest.mark.parametrize("method_name", RIVAL_CLASSES, indirect=True)
def test_step_replays_as_cuda_graph(prepared, method_name, monkeypatch):
    monkeypatch.setattr(
        RIVAL_CLASSES[method_name], "_is_on_gpu", property(lambda _: True, lambda *_: None), raising=False
    )
    options = create_narrow_options(method_name, generator_steps=2)
    arguments = {"method": method_name, "steps": 6, "precision": "float32", **options}
    eager_weights = load_flat_weights(train(prepared, "eager", **arguments))
    graph_recorder = SimulatedGraphBackend()
    monkeypatch.setattr(loop, "create_graph_backend", lambda _: graph_recorder)
    graphed_weights = load_flat_weights(train(prepared, "graphed", **arguments))
    assert graph_recorder.calls == ["warm up"] * 3 + ["replay"] * 3
    # This operation is what reads a value back from the device.
    assert not [operation for operation, _ in graph_recorder.operations if "_local_scalar_dense" in str(operation.func)]
    assert torch.equal(graphed_weights, eager_weights)


def train_with_warm_up(prepared, run_directory, method_name, stop_step):
    """Train on a schedule of four steps, of which the first two are the warm-up."""
    options = create_narrow_options(method_name, warm_up=0.5, steps=4)
    return train(prepared, run_directory, method=method_name, preset="small", steps=stop_step, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method_name", RIVAL_CLASSES, indirect=True)
def test_resumed_run_equals_uninterrupted_run(prepared, method_name):
    uninterrupted_checkpoint = train_with_warm_up(prepared, "uninterrupted", method_name, stop_step=4)
    for stop_step in (1, 3, 4):
        resumed_checkpoint = train_with_warm_up(prepared, "resumed", method_name, stop_step)
    assert torch.equal(load_flat_weights(resumed_checkpoint), load_flat_weights(uninterrupted_checkpoint))


@pytest.mark.slow
@pytest.mark.parametrize("method_name", RIVAL_CLASSES, indirect=True)
def test_onnx_export_keeps_scores_and_caveat(prepared, method_name):
    checkpoint_path = train_with_warm_up(prepared, "run", method_name, stop_step=4)
    run_command("export", "--model", checkpoint_path, "--out", "model.onnx")
    evaluate_command = ("evaluate", prepared, "--recognizer", "demo-ir", "--sample", 2)
    run_command(*evaluate_command, "--model", checkpoint_path, "--batch-size", 16, "--out", "torch-result")
    run_command(*evaluate_command, "--model", "model.onnx", "--batch-size", 1, "--out", "onnx-result")
    onnx_result = load("onnx-result")
    expected_l1 = pytest.approx(onnx_result.probes.l1.tolist(), abs=1e-4, nan_ok=True)
    assert load("torch-result").probes.l1.tolist() == expected_l1
    assert f"{RIVAL_CLASSES[method_name].provenance}, with a warm-up" in onnx_result.summary.frontalizer.caveat


@pytest.mark.slow
@pytest.mark.parametrize("size", [128, 256])
def test_rivals_train_at_larger_sizes(size, head_model_files):
    run_command(
        "synth", "faces", "--subjects", 3, "--size", 64, "--pitch", 0, "--pitch", 30, "--yaw", 45, "--scenes", 1
    )
    run_command("prepare", "faces", "--landmarks", "given", "--parser", "none", "--size", size)
    for method_name in RIVAL_CLASSES:
        checkpoint_path = train(out=method_name, method=method_name, steps=1, **create_narrow_options(method_name))
        assert load_model(checkpoint_path, Frontalizer).size == size


def test_dr_gan_loads_no_target_images(prepared):
    method = DrGan(TrainingSetup([DatasetPart(prepared)], Engine(), options=create_narrow_options("dr-gan")))
    assert not method.data.part_datasets[0].paired


def test_dr_gan_checkpoint_evaluates_as_recognizer(prepared, dr_gan_checkpoint):
    run_command("evaluate", prepared, "--recognizer", dr_gan_checkpoint, "--sample", 1)
    assert load("results").summary.recognizers[0].input["crop"] == "frame"


def test_dr_gan_recognizer_returns_encoder_code(dr_gan_checkpoint):
    faces = torch.rand(2, 3, 64, 64)
    embeddings = load_model(dr_gan_checkpoint, Recognizer).network.eval()(faces)
    identity_codes = load_model(dr_gan_checkpoint, Frontalizer).network.eval().encoder(faces)
    assert torch.equal(embeddings, identity_codes)
    assert embeddings.shape == (2, 40)


def test_m2fpa_gan_checkpoint_is_rejected_as_recognizer(prepared, checkpoint):
    assert "not a recognizer" in run_failing_command("evaluate", prepared, "--recognizer", checkpoint)


def create_pose_painting_model():
    """Create a frontalizer that paints the requested pitch and yaw, plus 100, into the red and green channels."""

    def paint_pose(images, target_pose):
        colours = np.pad(target_pose + 100, ((0, 0), (0, 1)))
        return np.zeros_like(images) + colours[..., None, None]

    return Frontalizer("pose", paint_pose, size=64, channels="rgb", range=(0, 255), needs=["target_pose"])


def test_frontalize_passes_target_pose_to_model():
    write_random_image(Path("one.png"), 0)
    run_command(*ROTATE_COMMAND, "--model", f"{__name__}:create_pose_painting_model")
    assert read_image(Path("faces/one.png"))[0, 0].tolist() == [85, 145, 0]


def test_frontalize_rejects_target_pose_for_frontal_only_model():
    write_random_image(Path("one.png"), 0)
    assert "only frontal faces" in run_failing_command(*ROTATE_COMMAND, "--model", "warp3d")
