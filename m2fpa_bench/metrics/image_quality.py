"""Full-reference image quality metrics, which compare generated faces with their real frontal target images.

`images` and `targets` are (N, height, width, 3) batches of float32 RGB values from 0 to 255, and each function returns
N values. The functions use only operations that numpy arrays and torch tensors share, so they also run on a GPU.
"""

from typing import Any

import numpy as np

from m2fpa_bench.metrics.metric import ImageMetric, Metric

_MAX_PSNR_DB = 100
# Avoids a division by zero for identical images.
_MIN_MEAN_SQUARED_ERROR = 1e-20

_SSIM_WINDOW_PIXEL_COUNT = 7 * 7
# The constants that stabilize SSIM's divisions, with the values of Wang et al.
_SSIM_C1 = (0.01 * 255) ** 2
_SSIM_C2 = (0.03 * 255) ** 2
# Subtracted from pixel values, which keeps the window sums of their squares small enough to be exact in float32.
_MID_GREY = 128

# About what rounding to 8 bits adds to a Laplacian's variance. It keeps the sharpness finite for a blank target.
_ROUNDING_VARIANCE = 1


def _average_per_image(values: Any) -> Any:
    return values.reshape(len(values), -1).mean(1)


def compute_l1(images: Any, targets: Any) -> Any:
    """Return the mean absolute error of each image, on a scale of 0 to 1."""
    return _average_per_image(abs(images - targets)) / 255


def compute_mean_squared_error(images: Any, targets: Any) -> Any:
    """Return the mean squared error (MSE) of each image, in squared pixel values."""
    return _average_per_image((images - targets) ** 2)


def compute_psnr(mean_squared_errors: np.ndarray) -> np.ndarray:
    """Return the peak signal-to-noise ratio in decibels, 10 log10(255² / MSE), limited to 100."""
    decibels = 10 * np.log10(255**2 / np.maximum(mean_squared_errors, _MIN_MEAN_SQUARED_ERROR))
    return np.minimum(decibels, _MAX_PSNR_DB)


def _average_over_windows(values: Any) -> Any:
    """Return the mean of each 7x7 window that lies inside the image, as (N, height - 6, width - 6, 3).

    Along each axis, 7 neighbours are summed as three pairs and one single value. Sums of integers this small are exact
    in float32.
    """
    row_pairs = values[:, :-1] + values[:, 1:]
    row_sums = (row_pairs[:, :-5] + row_pairs[:, 2:-3]) + (row_pairs[:, 4:-1] + values[:, 6:])
    column_pairs = row_sums[:, :, :-1] + row_sums[:, :, 1:]
    sums = (column_pairs[:, :, :-5] + column_pairs[:, :, 2:-3]) + (column_pairs[:, :, 4:-1] + row_sums[:, :, 6:])
    return sums / _SSIM_WINDOW_PIXEL_COUNT


def compute_ssim(images: Any, targets: Any) -> Any:
    """Return the structural similarity index (SSIM; Wang et al., 2004) of each image.

    It uses scikit-image's defaults: a uniform 7x7 window and sample covariances, averaged over the colour channels.
    """
    centred_images = images - _MID_GREY
    centred_targets = targets - _MID_GREY
    image_means = _average_over_windows(centred_images)
    target_means = _average_over_windows(centred_targets)
    mean_squares = _average_over_windows(centred_images * centred_images + centred_targets * centred_targets)
    mean_products = _average_over_windows(centred_images * centred_targets)

    covariances = mean_products - image_means * target_means
    variance_sums = mean_squares - image_means * image_means - target_means * target_means
    bessel_factor = _SSIM_WINDOW_PIXEL_COUNT / (_SSIM_WINDOW_PIXEL_COUNT - 1)
    contrast_structure = (2 * bessel_factor * covariances + _SSIM_C2) / (bessel_factor * variance_sums + _SSIM_C2)

    image_means = image_means + _MID_GREY
    target_means = target_means + _MID_GREY
    squared_mean_sums = image_means * image_means + target_means * target_means
    luminance = (2 * image_means * target_means + _SSIM_C1) / (squared_mean_sums + _SSIM_C1)
    return _average_per_image(luminance * contrast_structure)


def _compute_laplacian_variance(images: Any) -> Any:
    """Return, for each image, the variance of the four-neighbour Laplacian of its luma, without the border pixels."""
    luma = 0.299 * images[..., 0] + 0.587 * images[..., 1] + 0.114 * images[..., 2]  # ITU-R BT.601
    neighbour_sums = luma[:, :-2, 1:-1] + luma[:, 2:, 1:-1] + luma[:, 1:-1, :-2] + luma[:, 1:-1, 2:]
    laplacian = neighbour_sums - 4 * luma[:, 1:-1, 1:-1]
    return _average_per_image(laplacian**2) - _average_per_image(laplacian) ** 2


def compute_relative_sharpness(images: Any, targets: Any) -> Any:
    """Return the standard deviation of each image's Laplacian, divided by that of its target's.

    1 means as sharp as the target, and less means blurred. Noise raises it too, so read it together with SSIM.
    """
    image_variances = _compute_laplacian_variance(images) + _ROUNDING_VARIANCE
    target_variances = _compute_laplacian_variance(targets) + _ROUNDING_VARIANCE
    return (image_variances / target_variances) ** 0.5


# `compare` computes one value for each image, on a GPU too if `on_device`. `finish` then converts the values in numpy.
L1 = ImageMetric("l1", "L1", higher_is_better=False, digits=4, compare=compute_l1, on_device=True)
PSNR = ImageMetric(
    "psnr", "PSNR", "dB", digits=2, compare=compute_mean_squared_error, finish=compute_psnr, on_device=True
)
SSIM = ImageMetric("ssim", "SSIM", digits=4, compare=compute_ssim, on_device=True)
# Its best value is 1, so neither direction is better.
SHARPNESS = ImageMetric(
    "relative_sharpness",
    "Sharpness",
    higher_is_better=None,
    digits=3,
    compare=compute_relative_sharpness,
    on_device=True,
)

# The cosine similarity between a recognizer's embeddings of the image and of its target.
IDENTITY_SIMILARITY = Metric("identity", "identity", digits=4)
# Learned perceptual image patch similarity (Zhang et al., 2018).
LPIPS = Metric("lpips", "LPIPS", higher_is_better=False, digits=4)
# Fréchet inception distance (Heusel et al., 2017).
FID = Metric("fid", "FID", higher_is_better=False, digits=1)
# The L1 error of a trivial model that always returns the mean of the training set's frontal images.
L1_MEAN_FACE = Metric("l1_mean_face", "L1 of the mean training face", higher_is_better=False, digits=4)
# These need a network or the training set, so other packages compute their values.
EXTERNALLY_COMPUTED_METRICS = (LPIPS, FID, IDENTITY_SIMILARITY, L1_MEAN_FACE)
