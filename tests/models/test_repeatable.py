"""An image's output is reproducible, whatever its batch, the order of the images and the global settings."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.models.backends.onnx import open_session
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.backends.torch_runtime import require_ieee_float32
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from tests.models.support import FRAMES, run_model, write_onnx_model
from tests.support import create_frontalizer

CUDA_PROVIDER = "CUDAExecutionProvider"


def run_in_two_reordered_batches(model):
    """Run the last two frames before the first four, and return the outputs in the order of `FRAMES`."""
    runner = create_runner(model, Engine())
    last_outputs = runner(FRAMES[4:])
    first_outputs = runner(FRAMES[:4])
    return np.concatenate([first_outputs, last_outputs])


class NoiseAveragingNetwork(torch.nn.Module):
    def forward(self, images):
        return 0.5 * images + 0.5 * torch.rand_like(images)


@pytest.fixture(params=["torch", "numpy", "onnx"])
def create_stochastic_frontalizer(request):
    """A factory of frontalizers that average their input with uniform noise from one library's global generator."""
    if request.param == "torch":
        return lambda: create_frontalizer(NoiseAveragingNetwork())
    if request.param == "numpy":
        return lambda: create_frontalizer(lambda images: 0.5 * images + 0.5 * np.random.rand(*images.shape))
    model_argument = write_onnx_model("noise = RandomUniformLike(x) y = Mean(x, noise)", "[N, 3, 64, 64]")
    return lambda: load_model(model_argument, Frontalizer)


def test_stochastic_output_is_independent_of_batch_and_order(create_stochastic_frontalizer):
    expected = run_model(create_stochastic_frontalizer(), FRAMES)
    assert (run_in_two_reordered_batches(create_stochastic_frontalizer()) == expected).all()


def test_stochastic_network_draws_different_noise_for_each_image(create_stochastic_frontalizer):
    added_noise = 2.0 * run_model(create_stochastic_frontalizer(), FRAMES) - FRAMES
    assert abs(added_noise[0] - added_noise[1]).mean() > 50


def test_stochastic_network_leaves_global_generators_unchanged(create_stochastic_frontalizer):
    torch_state = torch.get_rng_state()
    numpy_position = np.random.get_state()[2]
    run_in_two_reordered_batches(create_stochastic_frontalizer())
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.random.get_state()[2] == numpy_position


def test_dynamically_quantized_output_is_independent_of_batch():
    graph_body = "a = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (x) b = Flatten(a) y = MatMul(b, w)"
    write_onnx_model(graph_body, "[N, 8]", w=np.random.default_rng(0).normal(size=(48, 8)).astype(np.float32))
    quantize_dynamic("net.onnx", "int8.onnx")
    model_argument = "int8.onnx,channels=rgb,range=0:1"
    expected = run_model(load_model(model_argument, Recognizer), FRAMES)
    assert (run_in_two_reordered_batches(load_model(model_argument, Recognizer)) == expected).all()


def test_load_model_reports_newer_onnx_version():
    with pytest.raises(UserError, match="newer ONNX version"):
        load_model(write_onnx_model("y = Flatten(x)", "[N, 12288]", ir_version=99), Recognizer)


@pytest.mark.parametrize("has_cuda_started", [True, False])
def test_open_session_disables_tf32_and_reports_cpu_fallback(monkeypatch, capsys, tmp_path, has_cuda_started):
    requested_providers = []

    def create_fake_session(model, options, providers):
        requested_providers.extend(providers)
        return SimpleNamespace(get_providers=lambda: [CUDA_PROVIDER] if has_cuda_started else [])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_fake_session)
    open_session(b"", tmp_path / "gpu.onnx", "cuda:1")
    assert requested_providers[0] == (CUDA_PROVIDER, {"device_id": 1, "use_tf32": 0})
    assert ("gpu.onnx runs on the CPU" in capsys.readouterr().err) != has_cuda_started


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_ieee_float32_allows_nested_cudnn_flags(device_type):
    with require_ieee_float32(device_type):
        with torch.backends.cudnn.flags(enabled=False):
            assert not torch.backends.cudnn.enabled
        if device_type == "cuda":
            assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.backends.cudnn.allow_tf32
