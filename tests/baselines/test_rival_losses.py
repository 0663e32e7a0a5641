"""The losses of DR-GAN, TP-GAN, FF-GAN and CAPG-GAN, against independent formulas in NumPy.

Each `compute_*_reference` function returns the discriminator's loss, and the generator's losses by name.
"""

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.special import log_expit, log_softmax

from m2fpa_bench.models.engine import Engine
from m2fpa_bench.prepare.dataset import to_channels_first
from m2fpa_bench.training import Augmentation
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.setup import TrainingSetup
from tests.baselines.rivals import RIVAL_CLASSES, create_narrow_options

pytestmark = pytest.mark.parametrize("method_name", RIVAL_CLASSES, indirect=True)

BATCH_ITEMS = [1, 40]
BATCH_SEEDS = [[0], [1]]
LAPLACIAN_KERNEL = np.array([[[[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]]]])
# The losses that do not reach the first layer of all of a method's generator networks, with the networks that they do
# reach. FF-GAN's first layer is not its regressor's.
PARTIAL_GRADIENT_NETWORKS = {
    ("tp-gan", "patches"): {"local"},
    ("tp-gan", "subject"): {"global", "classifier"},
    ("ff-gan", "coefficients"): set(),
}


@pytest.fixture(scope="module")
def methods_by_name():
    return {}


@pytest.fixture
def method(method_name, methods_by_name, prepared):
    """The untrained method, which is built once for the module. Tests must not update its weights."""
    if method_name not in methods_by_name:
        setup = TrainingSetup([DatasetPart(prepared)], Engine(), options=create_narrow_options(method_name))
        methods_by_name[method_name] = RIVAL_CLASSES[method_name](setup)
    return methods_by_name[method_name]


def load_batch(method):
    arrays = method.data.load_augmented_arrays(
        BATCH_ITEMS, BATCH_SEEDS, Augmentation(), method.other_views, method.noise_count
    )
    return to_channels_first({key: torch.from_numpy(values) for key, values in arrays.items()})


def compute_all_generator_losses(method, outputs):
    return method.compute_generator_losses(outputs) | method.compute_identity_loss(outputs)


def to_array(tensor):
    return tensor.detach().double().numpy()


def pool_images(images, side):
    block_size = images.shape[3] // side
    return images.reshape(*images.shape[:2], side, block_size, side, block_size).mean((3, 5))


def extract_feature_pairs(method, outputs):
    """Return the recognizer's features of the generated faces and of the targets, as one pair for each layer."""
    recognizer = method.frozen_recognizers[0]
    generated_features = map(to_array, recognizer.extract_features(outputs.faces, "identity_features"))
    target_features = map(to_array, recognizer.extract_features(outputs.target, "identity_features"))
    return list(zip(generated_features, target_features, strict=True))


def compute_cross_entropy(logits, labels):
    return -log_softmax(to_array(logits), 1)[np.arange(len(labels)), labels].mean()


def compute_total_variation(faces):
    """Sum over the channels, and over the pixels of a 128-pixel frame."""
    return 3 * 128**2 * (abs(np.diff(faces, axis=2)).mean() + abs(np.diff(faces, axis=3)).mean())


def compute_real_fake_loss(real_logits, generated_logits):
    return -(log_expit(real_logits) + log_expit(-generated_logits)).mean()


def compute_pose_error(radians, degrees):
    return ((to_array(radians) - np.radians(to_array(degrees))) ** 2).sum(1).mean()


def compute_dr_gan_reference(method, outputs):
    real = method.discriminators["all"](outputs.input_faces)
    generated = method.discriminators["all"](outputs.faces)
    discriminator_loss = (
        compute_cross_entropy(real.subject_logits, outputs.subject_indices)
        + compute_pose_error(real.pose_radians, outputs.input_angles)
        + compute_real_fake_loss(to_array(real.real_logits), to_array(generated.real_logits))
    )
    return discriminator_loss, {
        "adv": -log_expit(to_array(generated.real_logits)).mean(),
        "subject": compute_cross_entropy(generated.subject_logits, outputs.subject_indices),
        "pose": compute_pose_error(generated.pose_radians, outputs.requested_angles),
    }


def compute_capg_gan_reference(method, outputs):
    scales = [to_array(faces) for faces in outputs.scales]
    target = to_array(outputs.target)
    feature_pairs = extract_feature_pairs(method, outputs)
    generator_losses = {
        "pixel": np.mean([abs(faces - pool_images(target, faces.shape[2])).mean() for faces in scales]),
        "ip": sum(np.linalg.norm(generated - real, axis=1).mean() for generated, real in feature_pairs),
        "tv": compute_total_variation(scales[-1]),
    }
    discriminator_loss = 0
    for name, discriminator in method.discriminators.items():
        real_logits = to_array(discriminator(outputs.target, outputs.conditions[name]))
        generated_logits = to_array(discriminator(outputs.faces, outputs.conditions[name]))
        generator_losses[name] = -log_expit(generated_logits).mean()
        discriminator_loss += compute_real_fake_loss(real_logits, generated_logits)
    return discriminator_loss, generator_losses


def compute_summed_l1(differences):
    """Sum over the pixels. Each pixel of the 64-pixel test images counts for four of a 128-pixel frame."""
    return 4 * abs(differences).sum((2, 3)).mean()


def compute_asymmetry(images, nominal_side):
    left_half, right_half = np.split(images, 2, axis=3)
    return abs(right_half - left_half[..., ::-1]).mean() * nominal_side**2 / 2


def compute_tp_gan_symmetry(scales):
    loss = compute_asymmetry(pool_images(scales[2], 32), 64)
    for faces, weight, nominal_side in zip(scales[:2], (1.5, 1), (32, 64), strict=True):
        laplacian = ndimage.convolve(faces, LAPLACIAN_KERNEL)[..., 1:-1, 1:-1]
        loss += weight * (compute_asymmetry(faces, nominal_side) + compute_asymmetry(laplacian, nominal_side)) / 2
    return loss


def compute_smoothed_log_loss(logits):
    return -(0.9 * log_expit(logits) + 0.1 * log_expit(-logits)).mean()


def compute_tp_gan_reference(method, outputs):
    """TP-GAN's losses are defined on pixel values from 0 to 1."""
    scales = [(to_array(faces) + 1) / 2 for faces in outputs.scales]
    target = (to_array(outputs.target) + 1) / 2
    real_logits = to_array(method.discriminators["adv"](outputs.target))
    generated_logits = to_array(method.discriminators["adv"](outputs.faces))
    scale_losses = [compute_summed_l1(faces - pool_images(target, faces.shape[2])) for faces in scales]
    patch_pairs = zip(outputs.generated_patches, outputs.target_patches, strict=True)
    discriminator_loss = compute_smoothed_log_loss(real_logits) - log_expit(-generated_logits).mean()
    return discriminator_loss, {
        "pixel": np.dot((1.5, 1, 1), scale_losses),
        "patches": sum(compute_summed_l1(to_array(generated - real) / 2) for generated, real in patch_pairs),
        "symmetry": compute_tp_gan_symmetry(scales),
        "adv": compute_smoothed_log_loss(generated_logits),
        "subject": compute_cross_entropy(method.classifier(outputs.identity_code), outputs.subject_indices),
        "ip": sum(abs(generated - real).mean() for generated, real in extract_feature_pairs(method, outputs)),
        "tv": compute_total_variation(scales[2]),
    }


def compute_ff_gan_reference(method, outputs):
    """The faces are generated again here, with the inputs and their mirror images in separate batches."""
    generator = method.generator
    batch = load_batch(method)
    inputs = batch["input"] / 127.5 - 1
    coefficients = generator.regressor(inputs)
    mirror_coefficients = coefficients * torch.tensor([1, -1, *[1] * 15])
    faces = to_array(generator.generate_from_coefficients(inputs, coefficients))
    mirror_faces = to_array(generator.generate_from_coefficients(inputs.flip(3), mirror_coefficients))
    labels = method.compute_head_labels()
    pitch_indices, yaw_indices = np.round(to_array(batch["angles"]) / 15).astype(int).T + 6
    visibility = labels.visibility.reshape(13, 13, 64, 64)[pitch_indices, yaw_indices][:, None]
    differences = abs(faces - mirror_faces)
    mode_errors = to_array(coefficients[:, 2:]) - labels.coefficients[BATCH_ITEMS]
    real_logits = to_array(method.discriminators["adv"](outputs.target))
    generated_logits = to_array(method.discriminators["adv"](outputs.faces))
    feature_pairs = extract_feature_pairs(method, outputs)
    return compute_real_fake_loss(real_logits, generated_logits), {
        "pixel": abs(faces - (to_array(batch["target"]) / 127.5 - 1)).mean(),
        "coefficients": compute_pose_error(coefficients[:, :2], batch["angles"]) + (mode_errors**2).mean(),
        "symmetry": (visibility * differences).mean() + (visibility[..., ::-1] * differences).mean(),
        "adv": -log_expit(generated_logits).mean(),
        "ip": sum((((generated - real) ** 2).sum(1) / (real**2).sum(1)).mean() for generated, real in feature_pairs),
        "tv": compute_total_variation(faces) / 3,
    }


REFERENCE_FUNCTIONS = {
    "dr-gan": compute_dr_gan_reference,
    "tp-gan": compute_tp_gan_reference,
    "ff-gan": compute_ff_gan_reference,
    "capg-gan": compute_capg_gan_reference,
}


def test_losses_equal_reference_formulas(method_name, method):
    outputs = method.run_generator(load_batch(method))
    expected_discriminator_loss, expected_generator_losses = REFERENCE_FUNCTIONS[method_name](method, outputs)
    generator_losses = {name: loss.item() for name, loss in compute_all_generator_losses(method, outputs).items()}
    assert generator_losses == pytest.approx(expected_generator_losses, rel=1e-4)
    assert method.compute_discriminator_loss(outputs).item() == pytest.approx(expected_discriminator_loss, rel=1e-4)


def test_generator_losses_reach_expected_networks(method_name, method):
    network_names = method.generator_network_names
    first_parameters = [next(method.networks[name].parameters()) for name in network_names]
    image_network_names = set(network_names) - {"classifier"}
    outputs = method.run_generator(load_batch(method))
    for loss_name, loss in compute_all_generator_losses(method, outputs).items():
        gradients = torch.autograd.grad(loss, first_parameters, retain_graph=True, materialize_grads=True)
        reached_names = {name for name, gradient in zip(network_names, gradients, strict=True) if gradient.any()}
        assert reached_names == PARTIAL_GRADIENT_NETWORKS.get((method_name, loss_name), image_network_names), loss_name


def test_discriminator_loss_reaches_every_discriminator_parameter(method):
    outputs = method.run_generator(load_batch(method)).detach_tensors()
    gradients = torch.autograd.grad(method.compute_discriminator_loss(outputs), method.discriminators.parameters())
    assert all(gradient.any() for gradient in gradients)
