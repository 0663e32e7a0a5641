"""The fused Triton kernel, in Triton's CPU interpreter and as Triton compiles it for a GPU."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from m2fpa_bench.baselines.m2fpa_gan.generator import M2fpaGenerator
from m2fpa_bench.baselines.m2fpa_gan.on_gpu import optimize_for_gpu
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.backends.kernels import VerifiedFusedNetwork, create_fused_copy, fuse_layers
from m2fpa_bench.models.backends.torch import TorchRunner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.networks.irnet import IRNet
from m2fpa_bench.models.networks.lightcnn import LightCNN
from tests.support import build_environment, create_frontalizer, spawn_command

pytestmark = pytest.mark.usefixtures("epilogue")
SMALL_NETWORK_ARGUMENTS = {"widths": (8, 12, 16, 32), "depths": (1, 2, 1, 1), "embedding": 16}


@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 4, 8, 24]), st.integers(2, 9), st.integers(2, 9)),
    has_activation=st.booleans(),
    maxout_groups=st.sampled_from([1, 2]),
    pool_size=st.sampled_from([1, 2]),
    has_residual=st.booleans(),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_epilogue_matches_torch_at_any_shape(
    epilogue, monkeypatch, shape, has_activation, maxout_groups, pool_size, has_residual, memory_format
):
    monkeypatch.setattr(epilogue, "_VECTORS_PER_PROGRAM", 64)  # Even a small input then takes several programs.
    torch.manual_seed(0)
    batch_size, out_channels, height, width = shape
    in_channels = maxout_groups * out_channels
    features = torch.randn(batch_size, in_channels, height, width).contiguous(memory_format=memory_format)
    coefficients = torch.randn(3, in_channels)
    scales, shifts, slopes = coefficients

    expected = features * scales[:, None, None] + shifts[:, None, None]
    if has_activation:
        expected = F.prelu(expected, slopes)
    if maxout_groups == 2:
        expected = torch.maximum(*expected.chunk(2, 1))
    if pool_size == 2:
        expected = F.max_pool2d(expected, 2) + F.avg_pool2d(expected, 2)
    residual = None
    if has_residual:
        residual = torch.randn(expected.shape)
        expected = expected + residual

    actual = epilogue.apply_epilogue(features, coefficients, has_activation, maxout_groups, pool_size, residual)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_epilogue_propagates_non_finite_values(epilogue, non_finite_value):
    for index in range(8):
        features = torch.ones(8).index_fill(0, torch.tensor(index), non_finite_value).reshape(1, 2, 2, 2)
        output = epilogue.apply_epilogue(features, torch.ones(3, 2), has_activation=True, maxout_groups=2, pool_size=2)
        assert not output.isfinite().any()


def set_random_norms_and_slopes(network):
    """Batch norms and PReLU slopes are initialized to constants, which would hide an exchange of two of them."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.PReLU):
            for tensor in (*layer.parameters(), *layer.buffers()):
                if tensor.is_floating_point():
                    tensor.data.uniform_(0.5, 1.5)


@pytest.mark.parametrize(
    ("build_network", "channel_count", "side"),
    [
        (lambda: LightCNN(40, **SMALL_NETWORK_ARGUMENTS), 1, 40),
        (lambda: IRNet(40, **SMALL_NETWORK_ARGUMENTS), 3, 40),
        (lambda: IRNet(40, (16, 32), (2, 1), squeeze=True), 3, 40),
        (lambda: optimize_for_gpu(M2fpaGenerator(48, 8)), 3, 48),
    ],
    ids=["lightcnn", "ir", "ir-se", "generator"],
)
def test_fused_copy_is_equivalent_and_leaves_original_unchanged(build_network, channel_count, side):
    torch.manual_seed(0)
    network = build_network().eval().requires_grad_(False)
    set_random_norms_and_slopes(network)
    images = torch.randn(2, channel_count, side, side)
    expected = network(images)
    fused_network = create_fused_copy(network, torch.float32)
    torch.testing.assert_close(fused_network(images), expected, atol=1e-5 * expected.abs().max(), rtol=0)
    assert network(images).equal(expected)
    assert not any(isinstance(layer, nn.BatchNorm2d | nn.PReLU | nn.LeakyReLU) for layer in fused_network.modules())


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
@pytest.mark.parametrize("model_name", ["demo-lightcnn", "demo-ir"])
def test_runner_uses_kernel_only_for_model_that_opts_in(
    epilogue, monkeypatch, capsys, model_name, precision, tolerance
):
    epilogue_spy = Mock(wraps=epilogue.apply_epilogue)
    monkeypatch.setattr(epilogue, "apply_epilogue", epilogue_spy)
    model = load_model(model_name, Recognizer)
    frames = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
    engine = Engine("cpu:0", precision, kernels=True)

    expected = TorchRunner(replace(model, backends=()), engine)(frames)
    assert not epilogue_spy.called
    assert TorchRunner(model, engine)(frames) == pytest.approx(expected, abs=tolerance)
    assert epilogue_spy.called
    assert not capsys.readouterr().err  # There was no fallback.


def create_verified_network(network, dtype=torch.float32):
    return VerifiedFusedNetwork(create_frontalizer(network), network.eval().requires_grad_(False), dtype)


class SharedLayerNetwork(nn.Module):
    """Applies one convolution twice, and returns two outputs."""

    def __init__(self):
        super().__init__()
        convolution = nn.Conv2d(3, 3, 1)
        self.layers = nn.Sequential(convolution, nn.LeakyReLU(), convolution)

    def forward(self, images):
        return self.layers(images), images.mean()


def test_verified_network_supports_shared_layer_and_several_outputs(capsys):
    network = SharedLayerNetwork()
    images = torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(create_verified_network(network)(images), network(images)[0])
    assert not capsys.readouterr().err


class WronglyFusedIdentity(nn.Identity):
    """An identity whose fusion rule returns `replacement`."""

    def __init__(self, replacement):
        super().__init__()
        self.replacements = [replacement]  # In a list, so that it is not a submodule.


fuse_layers.register(WronglyFusedIdentity, lambda layer: layer.replacements[0])


class ScaleLastImage(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, images):
        return torch.cat([images[:-1], images[-1:] * self.factor])


@pytest.mark.parametrize(
    ("replacement", "dtype"),
    [
        (ScaleLastImage(1.001), torch.float32),
        (ScaleLastImage(1.03), torch.float16),
        (ScaleLastImage(1.15), torch.bfloat16),
        (ScaleLastImage(torch.nan), torch.float16),
        (nn.Unflatten(1, (1, 3)), torch.float32),
    ],
)
def test_verified_network_falls_back_once_if_one_image_differs(capsys, replacement, dtype):
    network = create_verified_network(WronglyFusedIdentity(replacement), dtype)
    images = torch.rand(256, 3, 4, 4)
    for _ in range(2):
        assert network(images).equal(images)
    assert capsys.readouterr().err == "Going on without the Triton kernel for mine: its output differs from torch's\n"


def test_verified_network_falls_back_once_if_kernel_fails(epilogue, monkeypatch, capsys):
    monkeypatch.setattr(epilogue, "apply_epilogue", Mock(side_effect=RuntimeError("No C compiler.\nMore lines.")))
    convolution = nn.Conv2d(3, 3, 1)
    network = create_verified_network(convolution)
    images = torch.rand(1, 3, 4, 4)
    for _ in range(2):
        assert network(images).equal(convolution(images))
    assert capsys.readouterr().err == "Going on without the Triton kernel for mine: No C compiler.\n"


def test_verified_network_defers_verification_after_overflow(capsys):
    original_network = nn.Sequential(nn.Conv2d(3, 3, 1))
    original_calls = []
    original_network.register_forward_hook(lambda *_: original_calls.append(None))
    network = create_verified_network(original_network)
    images = torch.rand(1, 3, 4, 4)

    outputs = [network(batch) for batch in (images * torch.inf, images, images, images)]
    assert [bool(output.isfinite().all()) for output in outputs] == [False, True, True, True]
    assert len(original_calls) == 2
    assert not capsys.readouterr().err


def test_h100_compilation_needs_few_kernels_with_only_vector_accesses(tmp_path):
    process = spawn_command(
        module="tests.models.compile_for_gpu", env=build_environment(TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    )
    assert process.returncode == 0, process.stderr
    instructions_by_kernel = json.loads(process.stdout)
    assert 0 < len(instructions_by_kernel) <= 7
    for instructions in instructions_by_kernel:
        assert instructions == ["ld.global.v4.b32", "st.global.v4.b32"]
