"""The M2FPA paper's GAN: its published layers and schedule, its losses, and its faster forms."""

import math
import os
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

from m2fpa_bench.baselines.m2fpa_gan.discriminators import GlobalDiscriminator, ParsingGuidedDiscriminator
from m2fpa_bench.baselines.m2fpa_gan.generator import M2fpaGenerator
from m2fpa_bench.baselines.m2fpa_gan.method import M2fpaGan
from m2fpa_bench.baselines.m2fpa_gan.migrations import migrate_settings
from m2fpa_bench.baselines.m2fpa_gan.on_gpu import optimize_for_gpu
from m2fpa_bench.baselines.m2fpa_gan.presets import LOSS_NAMES, create_preset_settings
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.backends.thin_convolution import ThinConv2d
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.prepare import prepare
from m2fpa_bench.training import losses
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.loop import iterate_training_steps
from m2fpa_bench.training.setup import TrainingSetup
from tests.support import run_command


class PublishedLayer(NamedTuple):
    channels: int
    side_at_256: int
    kernel_size: int
    stride: int
    residual_block_count: int


GENERATOR_LAYERS = {
    "conv0": PublishedLayer(64, 256, 7, 1, 1),
    "conv1": PublishedLayer(64, 128, 5, 2, 1),
    "conv2": PublishedLayer(128, 64, 3, 2, 1),
    "conv3": PublishedLayer(256, 32, 3, 2, 1),
    "conv4": PublishedLayer(512, 16, 3, 2, 1),
    "dec0_1": PublishedLayer(32, 64, 4, 4, 0),
    "dec0_2": PublishedLayer(16, 128, 2, 2, 0),
    "dec0_3": PublishedLayer(8, 256, 2, 2, 0),
    "dec1": PublishedLayer(512, 32, 2, 2, 2),
    "dec2": PublishedLayer(256, 64, 2, 2, 2),
    "dec3": PublishedLayer(128, 128, 2, 2, 2),
    "dec4": PublishedLayer(64, 256, 2, 2, 2),
    "conv5": PublishedLayer(64, 64, 3, 1, 0),
    "conv6": PublishedLayer(32, 128, 3, 1, 0),
    "conv7": PublishedLayer(3, 256, 5, 1, 0),
    "conv8": PublishedLayer(3, 256, 3, 1, 0),
    "conv9": PublishedLayer(3, 256, 3, 1, 0),
}
DISCRIMINATOR_SHAPES = [(64, 128, 128), (128, 64, 64), (256, 32, 32), (512, 16, 16), (512, 8, 8), (512, 4, 4)]
NARROW_SETTINGS = {"width": 4, "critic_width": 2}


def trace_output_shapes(network, *inputs):
    """Run `network`, and return the shape of each submodule's output without the batch axis, by name."""
    shapes = {}

    def record_shape(name, _module, _inputs, output):
        shapes[name] = getattr(output, "shape", ())[1:]

    for name, module in network.named_modules():
        module.register_forward_hook(partial(record_shape, name))
    network(*inputs)
    return shapes


def create_gan(prepared, preset, engine, batch_size=1, settings=None):
    options = {"preset": preset, "identity": ["demo-lightcnn"], "batch_size": batch_size, "settings": settings or {}}
    return M2fpaGan(TrainingSetup([DatasetPart(prepared)], engine, options=options))


@pytest.fixture(scope="module")
def two_subject_release(tmp_path_factory):
    release_directory = tmp_path_factory.mktemp("two-subjects") / "faces"
    run_command("synth", release_directory, "--subjects", 2, "--size", 64, "--pitch", 0, "--yaw", 45, "--scenes", 1)
    return release_directory


@pytest.mark.parametrize("size", [128, 256, 512])
def test_generator_has_published_layers(size):
    with torch.device("meta"):
        generator = M2fpaGenerator(size)
        generator.forward = generator.generate_all_scales
        shapes = trace_output_shapes(generator, torch.empty(1, 3, size, size))
    for name, expected in GENERATOR_LAYERS.items():
        convolutions = [layer for layer in getattr(generator, name).modules() if hasattr(layer, "kernel_size")]
        side = expected.side_at_256 * size // 256
        assert shapes[name] == (expected.channels, side, side)
        assert convolutions[0].kernel_size[0] == expected.kernel_size
        assert convolutions[0].stride[0] == expected.stride
        assert len(convolutions) == 1 + 2 * expected.residual_block_count
    assert shapes["fc1"] == (512,)
    assert generator.fc2.in_features == 256
    assert shapes["fc2"] == (64 * (size // 16) ** 2,)


def test_generator_has_41_million_parameters():
    with torch.device("meta"):
        parameter_count = sum(parameter.numel() for parameter in M2fpaGenerator(128).parameters())
    assert round(parameter_count / 1e6) == 41


def test_global_discriminator_has_published_layers():
    with torch.device("meta"):
        shapes = trace_output_shapes(GlobalDiscriminator(256), torch.empty(1, 3, 256, 256))
    assert [shapes[f"layers.{index}"] for index in range(6)] == DISCRIMINATOR_SHAPES
    assert shapes[""] == (1, 4, 4)


def test_parsing_guided_discriminator_has_published_layers():
    with torch.device("meta"):
        shapes = trace_output_shapes(
            ParsingGuidedDiscriminator(256), torch.empty(1, 3, 256, 256), torch.empty(1, 3, 256, 256)
        )
    for branch_index in range(3):
        assert [shapes[f"branches.{branch_index}.{index}"] for index in range(5)] == DISCRIMINATOR_SHAPES[:5]
    assert [shapes["layers.0"], shapes["layers.1"]] == DISCRIMINATOR_SHAPES[4:]
    assert shapes[""] == (1, 4, 4)


def test_paper_learning_rate_falls_in_ten_stages():
    settings = create_preset_settings("paper", 128)
    learning_rates = [settings.compute_learning_rate(step) for step in (0, 999, 1000, 9999)]
    assert learning_rates == pytest.approx([2e-4, 2e-4, 1.8e-4, 2e-5])


@pytest.mark.parametrize(("size", "batch_size"), [(128, 16), (256, 8)])
def test_paper_batch_size_depends_on_image_size(size, batch_size):
    assert create_preset_settings("paper", size).batch == batch_size


@pytest.mark.parametrize(("epoch_steps", "preset", "steps"), [(40, "small", 400), (None, "paper", 120)])
def test_migrate_settings_converts_epochs_to_steps(epoch_steps, preset, steps):
    stored_settings = {"preset": {"batch": 8, "epochs": 10, "epoch_steps": epoch_steps}}
    assert migrate_settings(stored_settings, 100) == {"preset": preset, "batch": 8, "stages": 10, "steps": steps}


def test_pixel_loss_averages_over_scales():
    scales = [torch.full((1, 3, side, side), side / 10) for side in (2, 4, 8)]
    assert losses.compute_pixel_loss(scales, torch.zeros(1, 3, 8, 8)).item() == pytest.approx(1.4 / 3)


def test_total_variation_sums_over_standard_frame():
    gradient_image = torch.arange(8.0).expand(1, 3, 8, 8) / 100
    assert losses.compute_total_variation(gradient_image).item() == pytest.approx(128 * 128 / 100)


def test_log_loss_equals_binary_cross_entropy():
    real_probability = 1 / (1 + math.exp(-2))
    assert losses.compute_adversarial_loss(torch.tensor([2.0]), False).item() == pytest.approx(
        -math.log(1 - real_probability)
    )


def test_identity_loss_of_doubled_features_is_one():
    recognizer = Recognizer("flat", torch.nn.Flatten(), size=64, channels="rgb", range=(0, 1), crop="frame")
    # In the recognizer's range, the target is 0.25 and the faces are 0.5.
    target = torch.full((2, 3, 64, 64), -0.5)
    faces = torch.zeros_like(target)
    loss = losses.FrozenRecognizer(recognizer, 64, "cpu").compute_identity_distance(
        faces, target, losses.compute_relative_distance
    )
    assert loss.item() == pytest.approx(1)


def test_identity_loss_sums_two_lightcnn_layers():
    lightcnn = load_model("demo-lightcnn", Recognizer)
    frozen_recognizer = losses.FrozenRecognizer(lightcnn, 64, "cpu")
    faces, target = torch.rand(2, 2, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1
    recorded_features = []

    def record_features(_layer, inputs, output):
        recorded_features.append((inputs[0].numpy(), output.numpy()))

    lightcnn.network.fc.register_forward_hook(record_features)
    loss = frozen_recognizer.compute_identity_distance(faces, target, losses.compute_relative_distance).item()
    target_layers, generated_layers = recorded_features
    expected_loss = sum(
        np.mean(((generated - real) ** 2).sum(1) / (real**2).sum(1))
        for generated, real in zip(generated_layers, target_layers, strict=True)
    )
    assert loss == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("width", [8, 64])
def test_gpu_generator_matches_unmodified_original(width):
    torch.manual_seed(0)
    generator = M2fpaGenerator(32, width).requires_grad_(False)
    faces = torch.rand(2, 3, 32, 32) * 2 - 1
    original_shapes = {name: tensor.shape for name, tensor in generator.state_dict().items()}
    gpu_generator = optimize_for_gpu(generator)
    assert (gpu_generator(faces) - generator(faces)).abs().max() < 1e-5
    assert {name: tensor.shape for name, tensor in generator.state_dict().items()} == original_shapes


def test_gpu_generator_has_channels_in_multiples_of_eight():
    with torch.device("meta"):
        gpu_generator = optimize_for_gpu(M2fpaGenerator(64, width=64).requires_grad_(False))
    # Only training uses the layers rgb5 and rgb6.
    kernels = [weight for name, weight in gpu_generator.named_parameters() if weight.ndim == 4 and "rgb" not in name]
    assert kernels
    assert all(kernel.shape[0] % 8 == 0 and kernel.shape[1] % 8 == 0 for kernel in kernels)


def test_split_convolution_matches_plain_output_and_gradients():
    torch.manual_seed(0)
    layer = ThinConv2d(M2fpaGenerator(32, 8).conv7).double()
    inputs = torch.randn(2, 20, 9, 7, dtype=torch.float64, requires_grad=True)

    def compute_output_and_gradients(is_training):
        output = layer.train(is_training)(inputs)
        return [output, *torch.autograd.grad(output.square().sum(), [inputs, *layer.parameters()])]

    torch.testing.assert_close(compute_output_and_gradients(True), compute_output_and_gradients(False))


def test_generator_concatenations_keep_reduced_precision():
    generator = M2fpaGenerator(32, 8)
    input_dtypes = []
    for layer in (generator.dec3, generator.dec4, generator.conv7):
        layer.register_forward_pre_hook(lambda _, inputs: input_dtypes.append(inputs[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        generator(torch.zeros(1, 3, 32, 32))
    assert input_dtypes == [torch.bfloat16] * 3


@pytest.mark.parametrize("size", [128, 256, 512])
@pytest.mark.parametrize(
    ("preset", "settings"),
    [pytest.param("small", NARROW_SETTINGS, id="small"), pytest.param("paper", {}, id="paper", marks=pytest.mark.slow)],
)
def test_step_trains_generator_with_all_five_losses(two_subject_release, preset, settings, size):
    prepared_directory = prepare(two_subject_release, landmarks="given", parser="given", size=size, workers=1)
    method = create_gan(prepared_directory, preset, Engine(), settings=settings)
    initial_weight = method.generator.conv0[0].weight.clone()
    ((_, batch, step_losses),) = iterate_training_steps(method, range(1))
    diagnostics = method.compute_debug_outputs(batch)
    for name in LOSS_NAMES:
        assert step_losses[name].isfinite()
        assert diagnostics[f"gradient_share/{name}"] > 0
    assert not torch.equal(initial_weight, method.generator.conv0[0].weight)


def compute_first_step_losses(prepared, engine):
    method = create_gan(prepared, "small", engine, batch_size=2, settings=NARROW_SETTINGS)
    _, _, step_losses = next(iterate_training_steps(method, range(1)))
    return {name: loss.item() for name, loss in step_losses.items()}


@pytest.mark.parametrize(
    ("engine", "tolerance"),
    [
        pytest.param(Engine("cpu", "bfloat16"), 0.1, id="bfloat16"),
        pytest.param(Engine("cpu", compile=True), 0.01, id="compiled", marks=pytest.mark.slow),
    ],
)
def test_step_losses_match_eager_float32(prepared, engine, tolerance, monkeypatch, capsys):
    # This backend traces both passes as on a GPU. COMPILE_BACKEND=inductor also generates kernels, which takes minutes.
    backend = os.environ.get("COMPILE_BACKEND", "aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    expected_losses = compute_first_step_losses(prepared, Engine())
    assert compute_first_step_losses(prepared, engine) == pytest.approx(expected_losses, rel=tolerance)
    assert "without compiling" not in capsys.readouterr().err
