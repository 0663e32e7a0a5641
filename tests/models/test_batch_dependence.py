"""An image's output must not depend on the other images of its batch."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.models import Frontalizer, PoseEstimator, Recognizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.results import load
from m2fpa_bench.training import validation
from tests.models.support import DECLARATION, FRAMES, run_model, write_onnx_model

BATCH_DEPENDENT_LAYERS = {
    "batch_norm": nn.BatchNorm2d(3, track_running_stats=False),
    "functional_batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "batch_maximum": lambda x: x / x.max(),
    "in_place_mean": lambda x: x.sub_(x.mean()),
    "weak_mean": lambda x: x + 0.02 * x.mean(0),
    "earlier_images": lambda x: x.cumsum(0),
    "later_images": lambda x: x.flip(0).cumsum(0).flip(0),
    "batch_index": lambda x: x + torch.arange(len(x)).view(-1, 1, 1, 1),
    "batch_size": lambda x: x / torch.tensor(len(x)),
    "reversed_batch": lambda x: x.flip(3, 0),
    "softmax_over_batch": lambda x: x.softmax(-4),
    "numpy_mean": lambda x: x - float(x.numpy().mean()),
}


class RecordingNetwork(nn.Module):
    """Applies `layer` and a sigmoid, and records each batch's size. `output_count` makes the output a vector."""

    def __init__(self, layer, output_count=None):
        super().__init__()
        self.layer = layer
        self.output_count = output_count
        self.batch_sizes = []

    def forward(self, images):
        self.batch_sizes.append(len(images))
        result = self.layer(images).sigmoid()
        return result.flatten(1)[:, : self.output_count] if self.output_count else result


def run_images_singly(model, frames):
    runner = create_runner(model, Engine())
    return np.concatenate([runner(frame[None]) for frame in frames])


@pytest.mark.parametrize("layer_name", BATCH_DEPENDENT_LAYERS)
@pytest.mark.parametrize(("kind", "output_count"), [(Frontalizer, None), (Recognizer, 16), (PoseEstimator, 3)])
def test_runner_isolates_images_of_batch_dependent_network(layer_name, kind, output_count):
    model = kind("mine", RecordingNetwork(BATCH_DEPENDENT_LAYERS[layer_name], output_count), **DECLARATION)
    expected = run_images_singly(model, FRAMES)
    np.testing.assert_allclose(run_model(model, FRAMES), expected, atol=1e-5)


def test_runner_detects_dependence_when_first_batch_holds_duplicates():
    model = Frontalizer("mine", lambda x: x / x.max(), **DECLARATION)
    runner = create_runner(model, Engine())
    runner(FRAMES[[0, 0]])
    np.testing.assert_array_equal(runner(FRAMES), run_images_singly(model, FRAMES))


@pytest.mark.parametrize("fixed_batch_size", [None, 2, 4])
def test_runner_isolates_images_of_onnx_network(fixed_batch_size):
    graph_body = "mean = ReduceMean <axes = [0, 2, 3]> (x) centred = Sub(x, mean) y = Flatten(centred)"
    model = load_model(write_onnx_model(graph_body, "[N, 12288]") + ",crop=frame", Recognizer)
    centred_frames = FRAMES - FRAMES.mean(axis=(1, 2), keepdims=True)
    embeddings = centred_frames.transpose(0, 3, 1, 2).reshape(len(FRAMES), -1)
    expected = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    actual = run_model(replace(model, batch=fixed_batch_size), FRAMES)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "expected_batch_sizes"),
    [
        (nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.PReLU(), nn.InstanceNorm2d(3)), [6, 6]),
        (lambda x: 1 - (x + x.flip(3)) / 2 * x.mean((2, 3), keepdim=True), [6, 6]),
        (lambda x: x.transpose(2, 3), [6, 3, 3, 2, 6]),
    ],
    ids=["common_layers", "common_functions", "unknown_operation"],
)
def test_runner_keeps_whole_batches_for_independent_network(layer, expected_batch_sizes):
    """Tracing clears common operations. An unknown one costs three test batches, after the first batch only."""
    network = RecordingNetwork(layer)
    runner = create_runner(Frontalizer("mine", network, **DECLARATION), Engine())
    for _ in range(2):
        runner(FRAMES)
    assert network.batch_sizes == expected_batch_sizes


def test_runner_refuses_vector_batch_norm_without_running_statistics():
    network = nn.Sequential(nn.AvgPool2d(32), nn.Flatten(), nn.BatchNorm1d(12, track_running_stats=False))
    with pytest.raises(UserError, match="track_running_stats=True"):
        run_model(Recognizer("mine", network, **DECLARATION), FRAMES)


def test_validation_isolates_images_of_batch_dependent_network():
    model = Recognizer("mine", RecordingNetwork(BATCH_DEPENDENT_LAYERS["batch_norm"], 16), **DECLARATION)
    actual = validation.run_model(model, {"original": FRAMES}, "cpu")
    np.testing.assert_allclose(actual, run_images_singly(model, FRAMES), atol=1e-5)


def test_evaluate_gives_equal_scores_at_any_batch_size(prepared):
    """The device `cpu:0` selects the GPU's pipeline."""
    layer = nn.Sequential(BATCH_DEPENDENT_LAYERS["batch_norm"], nn.AvgPool2d(8))
    recognizer = Recognizer("mine", RecordingNetwork(layer, 192), **DECLARATION)
    scores = [
        load(evaluate(prepared, recognizers=[recognizer], batch_size=batch_size, device=device)).probes.genuine
        for batch_size, device in [(1, "cpu"), (30, "cpu:0")]
    ]
    pd.testing.assert_series_equal(*scores, atol=1e-5)


class ViewNetwork(nn.Module):
    """Calls `Tensor.view`, which fails on a channels-last activation."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 16, 16)

    def forward(self, images):
        return self.convolution(images).view(len(images), -1)


@pytest.mark.parametrize("backend", ["half", "ncnn", "triton"])
@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_runner_supports_view_with_every_backend(backend, device):
    model = Recognizer("mine", ViewNetwork(), **DECLARATION)
    expected = run_model(model, FRAMES)
    actual = create_runner(replace(model, backends=(backend,)), Engine(device))(FRAMES)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
