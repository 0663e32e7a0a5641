"""Each image quality metric against an independent implementation."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from m2fpa_bench.metrics.image_quality import (
    compute_l1,
    compute_mean_squared_error,
    compute_psnr,
    compute_relative_sharpness,
    compute_ssim,
)

SEEDS = st.integers(0, 2**32 - 1)
ARRAY_CONVERTERS = st.sampled_from([np.asarray, torch.from_numpy])


def create_image_and_target(seed):
    """Return a noisy uint8 image, and the smooth target that it was made from."""
    rng = np.random.default_rng(seed)
    target = cv2.resize(rng.integers(0, 256, (6, 6, 3), np.uint8), (64, 64))
    image = (target + rng.normal(9, 20, target.shape)).clip(0, 255).astype(np.uint8)
    return image, target


def create_batches(image, target, convert_array):
    """Return images and targets whose first pair differs, and whose second pair is identical."""
    images = np.array([image, target], np.float32)
    targets = np.array([target, target], np.float32)
    return convert_array(images), convert_array(targets)


def create_random_images(seed, side=24):
    return np.random.default_rng(seed).integers(0, 256, (2, side, side, 3)).astype(np.float32)


def compute_laplacian_deviations(images):
    luma = images @ [0.299, 0.587, 0.114]
    return ndimage.laplace(luma, axes=(1, 2))[:, 1:-1, 1:-1].std(axis=(1, 2))


@given(SEEDS, ARRAY_CONVERTERS)
def test_ssim_matches_scikit_image(seed, convert_array):
    image, target = create_image_and_target(seed)
    actual = compute_ssim(*create_batches(image, target, convert_array))
    assert actual.tolist() == pytest.approx([structural_similarity(image, target, channel_axis=2), 1], abs=1e-5)


@given(SEEDS, ARRAY_CONVERTERS)
def test_psnr_matches_scikit_image(seed, convert_array):
    image, target = create_image_and_target(seed)
    mean_squared_errors = compute_mean_squared_error(*create_batches(image, target, convert_array))
    assert compute_psnr(np.asarray(mean_squared_errors)) == pytest.approx([peak_signal_noise_ratio(target, image), 100])


@given(SEEDS, ARRAY_CONVERTERS)
def test_l1_equals_mean_absolute_error(seed, convert_array):
    image, target = create_image_and_target(seed)
    actual = compute_l1(*create_batches(image, target, convert_array))
    assert actual.tolist() == pytest.approx([abs(image / 255 - target / 255).mean(), 0], abs=1e-6)


@given(st.integers(0, 1000), st.integers(8, 40), st.floats(0.3, 0.8))
def test_sharpness_equals_ratio_of_laplacian_deviations(seed, side, sigma):
    targets = create_random_images(seed, side)
    blurred_images = ndimage.gaussian_filter(targets, (0, sigma, sigma, 0))
    expected = compute_laplacian_deviations(blurred_images) / compute_laplacian_deviations(targets)
    sharpness = compute_relative_sharpness(blurred_images, targets)
    assert sharpness == pytest.approx(expected, rel=0.01)
    assert (sharpness < 1).all()
    torch_sharpness = compute_relative_sharpness(torch.tensor(blurred_images), torch.tensor(targets))
    assert torch_sharpness.numpy() == pytest.approx(sharpness, rel=1e-5)


@given(st.integers(0, 1000), st.floats(-50, 50))
def test_sharpness_ignores_brightness_and_mirroring(seed, offset):
    targets = create_random_images(seed)
    assert compute_relative_sharpness(targets[:, :, ::-1] + offset, targets) == pytest.approx(1, abs=1e-4)


def test_sharpness_is_finite_for_blank_targets():
    blank_images = np.zeros((2, 24, 24, 3), np.float32)
    assert compute_relative_sharpness(blank_images, blank_images).tolist() == [1, 1]
    assert np.isfinite(compute_relative_sharpness(create_random_images(0), blank_images)).all()
