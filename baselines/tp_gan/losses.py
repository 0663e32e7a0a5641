"""TP-GAN's losses, on images (N, 3, side, side) from -1 to 1.

The published weights are for L1 distances that are averaged over the channels and summed over the pixels of a
128-pixel image with values from 0 to 1. Each loss here is scaled to that convention, whatever the images' size.
`scales` are the generated faces at a quarter, half and full size, and a target is the true frontal image. The four
patches are the two eyes, the nose and the mouth.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from m2fpa_bench.core import frame
from m2fpa_bench.training import losses

from .patches import PATCH_SHAPES

# In the order of `scales`.
_SCALE_WEIGHTS = (1.5, 1, 1)
_SCALE_SIDES = (frame.DEFAULT_SIZE // 4, frame.DEFAULT_SIZE // 2, frame.DEFAULT_SIZE)
# Converts a difference of values from -1 to 1 into one of values from 0 to 1.
_UNIT_RANGE_FACTOR = 0.5
_RGB_CHANNELS = 3
_SMOOTHED_REAL_LABEL = 0.9


def _compute_summed_l1(differences: Tensor, pixel_count: float) -> Tensor:
    """Return the L1 norm that `differences` would have if each image had `pixel_count` pixels and one channel."""
    return _UNIT_RANGE_FACTOR * pixel_count * differences.abs().mean()


def _compute_laplacian(images: Tensor) -> Tensor:
    """Convolve with the 3x3 kernel that has 8 at its centre and -1 elsewhere, without padding."""
    return 9 * (images[..., 1:-1, 1:-1] - F.avg_pool2d(images, 3, 1))


def _compute_asymmetry(images: Tensor, nominal_side: int) -> Tensor:
    """Return the L1 between the right half and the mirrored left half.

    Every input is mirrored to show the left half, so only the right one gets a gradient. The L1 is scaled to images of
    `nominal_side` pixels.
    """
    left_half, right_half = images.chunk(2, 3)
    return _compute_summed_l1(right_half - left_half.detach().flip(3), nominal_side * nominal_side / 2)


def compute_symmetry_loss(scales: Sequence[Tensor]) -> Tensor:
    """Return the weighted sum of the asymmetry of `scales`.

    At the two smaller scales, the image's and its Laplacian's are averaged, as if they were six channels of one image.
    The full-size faces are halved in size first, and have no Laplacian term.
    """
    smaller_scale_losses = []
    for faces, weight, side in zip(scales[:2], _SCALE_WEIGHTS[:2], _SCALE_SIDES[:2], strict=True):
        image_asymmetry = _compute_asymmetry(faces, side)
        laplacian_asymmetry = _compute_asymmetry(_compute_laplacian(faces), side)
        smaller_scale_losses.append(weight * (image_asymmetry + laplacian_asymmetry) / 2)
    full_size_loss = _SCALE_WEIGHTS[2] * _compute_asymmetry(F.avg_pool2d(scales[2], 2), frame.DEFAULT_SIZE // 2)
    return sum(smaller_scale_losses, start=full_size_loss)


def compute_pixel_loss(scales: Sequence[Tensor], target: Tensor) -> Tensor:
    """Return the weighted sum of the L1 between each of `scales` and the full-size `target`, pooled to its size."""
    scale_losses = []
    for faces, weight, side in zip(scales, _SCALE_WEIGHTS, _SCALE_SIDES, strict=True):
        pooled_target = F.avg_pool2d(target, target.shape[2] // faces.shape[2])
        scale_losses.append(weight * _compute_summed_l1(faces - pooled_target, side * side))
    return torch.stack(scale_losses).sum()


def compute_patch_loss(generated_patches: Sequence[Tensor], target_patches: Sequence[Tensor]) -> Tensor:
    """Return the sum of the L1 between each of the four generated patches and its target."""
    patch_losses = []
    for generated, target, shape in zip(generated_patches, target_patches, PATCH_SHAPES, strict=True):
        patch_losses.append(_compute_summed_l1(generated - target, shape.height * shape.width))
    return torch.stack(patch_losses).sum()


def compute_total_variation(faces: Tensor) -> Tensor:
    """Return the total variation of `faces`, summed over the channels."""
    return _RGB_CHANNELS * _UNIT_RANGE_FACTOR * losses.compute_total_variation(faces)


def compute_smoothed_log_loss(logits: Tensor) -> Tensor:
    """Return the log loss against the label 0.9, which real faces have and the generator aims for."""
    real_term = _SMOOTHED_REAL_LABEL * losses.compute_adversarial_loss(logits, True)
    generated_term = (1 - _SMOOTHED_REAL_LABEL) * losses.compute_adversarial_loss(logits, False)
    return real_term + generated_term
