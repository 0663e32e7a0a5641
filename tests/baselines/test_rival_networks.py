"""The published layers and presets of DR-GAN, TP-GAN and CAPG-GAN, and their networks' building blocks."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy import ndimage

from m2fpa_bench.baselines.capg_gan import networks as capg_gan
from m2fpa_bench.baselines.dr_gan import networks as dr_gan
from m2fpa_bench.baselines.tp_gan import networks as tp_gan
from m2fpa_bench.baselines.tp_gan import patches
from m2fpa_bench.baselines.train import method_settings
from m2fpa_bench.core import frame

PATCH_LANDMARKS = torch.tensor([[[40.5, 50.5], [80.5, 50.5], [70.5, 70.5], [50.5, 90.5], [80.5, 90.5]]])


class ConvolutionShape(NamedTuple):
    kernel_size: int
    channels: int
    side: int


def trace_convolutions(network, *inputs):
    """Run `network`, and return each convolution's kernel size and output shape, by name and in the order of calls."""
    shapes = {}

    def record_shape(name, layer, _, output):
        shapes[name] = ConvolutionShape(layer.kernel_size[0], output.shape[1], output.shape[2])

    for name, layer in network.named_modules():
        if hasattr(layer, "kernel_size"):
            layer.register_forward_hook(partial(record_shape, name))
    network(*inputs)
    return shapes


def select_layers(shapes, name_prefix):
    return [shape for name, shape in shapes.items() if name.startswith(name_prefix)]


@pytest.fixture(scope="module")
def tp_gan_shapes():
    with torch.device("meta"):
        inputs = (torch.empty(2, 3, 128, 128), torch.empty(2, 2), torch.empty(2, 5, 2))
        return trace_convolutions(tp_gan.TpGanGenerator(128), *inputs)


@pytest.fixture
def random_image():
    return torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))


def test_dr_gan_generator_has_published_layers():
    with torch.device("meta"):
        generator = dr_gan.DrGanGenerator(96)
        shapes = trace_convolutions(generator, torch.empty(2, 3, 96, 96), torch.empty(2, 2))
    # The channels of the layers at each side.
    encoder = {96: (32, 64), 48: (64, 64, 128), 24: (128, 96, 192), 12: (192, 128, 256), 6: (256, 160, 320)}
    decoder = {6: (160, 256), 12: (256, 128, 192), 24: (192, 96, 128), 48: (128, 64, 64), 96: (64, 32, 3)}
    stages = [*encoder.items(), *decoder.items()]
    assert list(shapes.values()) == [(3, channels, side) for side, stage in stages for channels in stage]
    assert generator.linear.weight.shape == (6 * 6 * 320, 320 + 20 + 50)


def test_dr_gan_discriminator_predicts_subject_pose_and_realness():
    with torch.device("meta"):
        predictions = dr_gan.DrGanDiscriminator(subject_count=200)(torch.empty(2, 3, 96, 96))
    assert [prediction.shape[1] for prediction in predictions] == [200, 2, 1]


def test_capg_gan_generator_has_published_layers():
    with torch.device("meta"):
        generator = capg_gan.CapgGanGenerator(128)
        shapes = trace_convolutions(generator, torch.empty(2, 3, 128, 128), torch.empty(2, 5, 2), torch.empty(2, 2))
    expected_shapes = {
        "conv0": (7, 64, 128),
        "conv4": (3, 512, 8),
        "conv5": (3, 3, 32),
        "conv6": (3, 3, 64),
        "conv7": (5, 64, 128),
        "conv8": (3, 32, 128),
        "conv9": (3, 3, 128),
    }
    assert {name: select_layers(shapes, name)[0] for name in expected_shapes} == expected_shapes
    assert generator.conv0[0].in_channels == 5
    assert generator.fc2.out_features == 8 * 8 * 64


def test_capg_gan_discriminator_has_published_layers():
    with torch.device("meta"):
        discriminator = capg_gan.ConditionalDiscriminator(condition_channels=1)
        shapes = trace_convolutions(discriminator, torch.empty(2, 3, 128, 128), torch.empty(2, 1, 128, 128))
    assert list(shapes.values()) == [(4, 64, 64), (4, 128, 32), (4, 256, 16), (4, 512, 8), (4, 512, 7), (4, 1, 6)]
    assert discriminator.layers[0][0].in_channels == 4


def test_tp_gan_global_encoder_has_published_layers(tp_gan_shapes):
    expected_stages = [
        [(7, 64, 128)] * 3,
        [(5, 64, 64)] * 3,
        [(3, 128, 32)] * 3,
        [(3, 256, 16)] * 3,
        [(3, 512, 8)] * 9,
    ]
    assert [select_layers(tp_gan_shapes, f"whole.conv{index}") for index in range(5)] == expected_stages


def test_tp_gan_global_decoder_starts_with_published_layers(tp_gan_shapes):
    code_upsampling = select_layers(tp_gan_shapes, "whole.s")
    assert [(shape.channels, shape.side) for shape in code_upsampling] == [(32, 32), (16, 64), (8, 128)]
    assert select_layers(tp_gan_shapes, "whole.level8") == [(2, 576, 8)] * 6


@pytest.mark.parametrize(
    ("side", "upsampled_channels", "skip_channels", "skip_kernel_size", "block_channels"),
    [(16, 512, 256, 3, [768] * 4), (32, 256, 166, 3, [422] * 4), (64, 128, 86, 5, [217] * 4), (128, 64, 78, 7, [])],
)
def test_tp_gan_decoder_level_has_published_layers(
    tp_gan_shapes, side, upsampled_channels, skip_channels, skip_kernel_size, block_channels
):
    expected_shapes = [(3, upsampled_channels, side)]
    expected_shapes += [(skip_kernel_size, skip_channels, side)] * 2
    expected_shapes += [(3, channels, side) for channels in block_channels]
    assert select_layers(tp_gan_shapes, f"whole.level{side}") == expected_shapes


def test_tp_gan_output_stage_has_published_layers(tp_gan_shapes):
    actual_shapes = [(shape.kernel_size, shape.channels) for shape in select_layers(tp_gan_shapes, "whole.rgb128")]
    assert actual_shapes == [(5, 212), (5, 212), (5, 64), (3, 64), (3, 64), (3, 32), (3, 3)]


@pytest.mark.parametrize(("pathway_index", "patch_height"), [(0, 40), (1, 40), (2, 32), (3, 32)])
def test_tp_gan_local_pathway_has_published_layers(tp_gan_shapes, pathway_index, patch_height):
    encoder_channels = [64] * 3 + [128] * 3 + [256] * 3 + [512] * 5
    decoder_channels = [256] * 4 + [128] * 4 + [64] * 4 + [3]
    shapes = select_layers(tp_gan_shapes, f"local.{pathway_index}")
    assert [shape.channels for shape in shapes] == encoder_channels + decoder_channels
    assert shapes[-1].side == patch_height


def test_tp_gan_discriminator_has_published_layers():
    with torch.device("meta"):
        shapes = list(trace_convolutions(tp_gan.create_tp_gan_discriminator(), torch.empty(2, 3, 128, 128)).values())
    assert [shape.channels for shape in shapes] == [64, 128, 256, *[512] * 6, 1]
    assert shapes[-1].side == 4


@pytest.mark.parametrize(
    ("method_name", "learning_rate", "batch_size", "loss_weights"),
    [
        ("dr-gan", 2e-4, 8, {"adv": 1, "subject": 1, "pose": 1, "pixel": 0}),
        (
            "tp-gan",
            1e-4,
            10,
            {"pixel": 1, "patches": 3, "symmetry": 0.3, "adv": 20, "ip": 40, "subject": 10, "tv": 1e-3},
        ),
        ("capg-gan", 2e-4, 32, {"pixel": 10, "adv_image": 0.1, "adv_pose": 0.1, "ip": 0.02, "tv": 1e-4}),
    ],
)
def test_paper_preset_has_published_settings(method_name, learning_rate, batch_size, loss_weights):
    settings = method_settings(method=method_name)
    assert settings.compute_learning_rate(settings.steps - 1) == learning_rate
    assert settings.batch == batch_size
    assert dict(settings.weights) == loss_weights
    assert settings.warm_up == 0
    assert settings.ema == 0


@pytest.mark.parametrize(("yaw", "tip_to_left_edge"), [(0, 19), (15, 24), (30, 29), (45, 29), (90, 31)])
def test_nose_patch_moves_left_with_yaw(random_image, yaw, tip_to_left_edge):
    _, _, nose, _ = patches.crop_patches(random_image, PATCH_LANDMARKS, torch.tensor([float(yaw)]))
    left_edge = 71 - tip_to_left_edge
    torch.testing.assert_close(nose, random_image[..., 50:82, left_edge : left_edge + 40], atol=1e-4, rtol=0)


def test_eye_and_mouth_patches_are_centred_on_landmarks(random_image):
    eye, _, _, mouth = patches.crop_patches(random_image, PATCH_LANDMARKS, torch.tensor([90.0]))
    torch.testing.assert_close(eye, random_image[..., 31:71, 21:61], atol=1e-4, rtol=0)
    torch.testing.assert_close(mouth, random_image[..., 75:107, 42:90], atol=1e-4, rtol=0)


def test_paste_patches_restores_template_positions():
    gradient_image = torch.arange(128.0).expand(1, 1, 128, 128) + 1
    template = torch.tensor(frame.get_landmark_template())[None].float()
    cropped_patches = patches.crop_patches(gradient_image, template, torch.zeros(1))
    canvas = patches.paste_patches(cropped_patches, patches.compute_template_paddings(128))
    is_covered = canvas > 0
    assert (canvas - gradient_image)[is_covered].abs().max() <= 0.5
    assert is_covered.sum() > 4000


def test_tp_gan_generator_commutes_with_mirroring():
    torch.manual_seed(0)
    generator = tp_gan.TpGanGenerator(64, width=4).eval()
    faces = torch.rand(1, 3, 64, 64)
    pose = torch.tensor([[10.0, 40]])
    landmarks = torch.tensor(frame.get_landmark_template(64) + 3).float()[None]
    mirrored_landmarks = landmarks[:, frame.MIRRORED_LANDMARK_ORDER] * torch.tensor([-1, 1]) + torch.tensor([63, 0])
    mirrored_output = generator(faces.flip(3), pose * torch.tensor([1, -1]), mirrored_landmarks)
    torch.testing.assert_close(mirrored_output.flip(3), generator(faces, pose, landmarks))


def test_landmark_templates_interpolate_and_mirror_training_poses():
    frontal_landmarks = frame.get_landmark_template().astype(np.float32)
    turned_landmarks = frontal_landmarks + np.array([6, 0])
    templates = capg_gan.LandmarkTemplates()
    templates.fit_landmarks(np.array([[0, 0], [0, 30]]), np.array([frontal_landmarks, turned_landmarks]), 128)
    landmarks = templates(torch.tensor([[0.0, 30], [0, -30], [0, 15], [40, 200]]))
    nose_shifts = landmarks[:, 2, 0] - frontal_landmarks[2, 0]
    # Mirroring moves the nose by a pixel. Yaw 15 averages the frontal image, its mirror image and the turned one.
    assert nose_shifts.tolist() == pytest.approx([6, -7, (0 - 1 + 6) / 3, 6], abs=0.1)


def test_heat_map_is_gaussian_of_unit_height():
    impulse = np.zeros((128, 128))
    impulse[40, 60] = 1
    gaussian = ndimage.gaussian_filter(impulse, 2, truncate=20)
    heat_map = capg_gan.render_heat_map(torch.tensor([[[60.0, 40]] * 5]), 128)
    assert heat_map[0, 0].numpy() == pytest.approx(gaussian / gaussian.max(), abs=1e-6)
