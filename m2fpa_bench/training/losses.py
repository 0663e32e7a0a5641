"""Losses that several methods share.

Images are float tensors (N, 3, H, W) in [-1, 1], and every loss is a scalar mean over the batch. A target is the real
image that a generated one should match. An identity loss compares a face recognizer's features of the two.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.core import frame
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.preprocessor import Preprocessor
from m2fpa_bench.models.runner import call_network

_MIN_SQUARED_NORM = 1e-12


def compute_pixel_loss(scales: Sequence[Tensor], target: Tensor) -> Tensor:
    """Return the L1 loss, averaged over pixel values and over scales.

    Args:
        scales: The generated images at one or more resolutions, each of which divides that of `target`.
        target: The target images, which are average-pooled to each resolution.
    """
    scale_losses = []
    for images in scales:
        downsampled_target = F.avg_pool2d(target, target.shape[2] // images.shape[2])
        scale_losses.append(F.l1_loss(images.float(), downsampled_target))
    return torch.stack(scale_losses).mean()


def compute_total_variation(images: Tensor) -> Tensor:
    """Return the absolute differences of neighbouring pixels, scaled to a sum over 128 x 128 pixels at any size.

    As a mean over pixels, the loss would have no effect at its usual weight of 1e-4.
    """
    return frame.DEFAULT_SIZE**2 * (images.diff(dim=2).abs().mean() + images.diff(dim=3).abs().mean())


def compute_adversarial_loss(logits: Tensor, is_real: bool) -> Tensor:
    """Return the binary cross-entropy between a discriminator's `logits` and the label `is_real`."""
    return F.softplus(-logits.float() if is_real else logits.float()).mean()


def compute_discriminator_loss(discriminator_logits: Sequence[Tensor]) -> Tensor:
    """Return the sum of the discriminators' binary cross-entropies.

    Args:
        discriminator_logits: Each discriminator's logits, for N real images followed by N generated ones.
    """
    logit_pairs = [logits.chunk(2) for logits in discriminator_logits]
    discriminator_losses = [
        compute_adversarial_loss(real_logits, True) + compute_adversarial_loss(generated_logits, False)
        for real_logits, generated_logits in logit_pairs
    ]
    return torch.stack(discriminator_losses).sum()


def compute_relative_distance(features: Tensor, target_features: Tensor) -> Tensor:
    """Return the squared L2 distance between two batches of features, divided by the target's squared norm.

    The scale of features depends on the network, so an absolute distance would dominate the other losses or vanish.
    """
    features = features.float().flatten(1)
    target_features = target_features.float().flatten(1)
    squared_distances = (features - target_features).square().sum(1)
    squared_norms = target_features.square().sum(1).clamp(min=_MIN_SQUARED_NORM)
    return (squared_distances / squared_norms).mean()


def supports_channels_last(network: object) -> bool:
    """Return whether `network` declares `backends`, or is this package's and contains no third-party module.

    The attribute `backends` lists the optimizations that a network opts in to, and implies channels-last support.
    Any other network may call `Tensor.view`, which fails in the channels-last memory format.
    """
    if not type(network).__module__.startswith("m2fpa_bench."):
        return bool(getattr(network, "backends", ()))
    modules = network.modules() if isinstance(network, nn.Module) else ()
    return all(type(module).__module__.startswith(("m2fpa_bench.", "torch.")) for module in modules)


class FrozenRecognizer(nn.Module):
    """A face recognizer with frozen weights and differentiable preprocessing, for an identity loss.

    Args:
        recognizer: A recognizer with a torch network, which is frozen and put in evaluation mode in place.
        size: The side of the training images in pixels, from which the recognizer's crop is taken.
        device: The device of the training images.
    """

    def __init__(self, recognizer: Recognizer, size: int, device: str) -> None:
        super().__init__()
        network: Any = recognizer.network
        self._recognizer = recognizer
        self.network = network.eval().requires_grad_(False)
        self.memory_format = torch.channels_last if supports_channels_last(network) else torch.contiguous_format
        self._preprocess = Preprocessor(recognizer, size, lambda array: torch.from_numpy(array).to(device))

    def extract_features(self, images: Tensor, method_name: str) -> list[Tensor]:
        """Return the output of the network's method `method_name` or, if it has none, a list of only the embeddings."""
        with torch.autocast(images.device.type, enabled=False):
            inputs = self._preprocess((images + 1) * 127.5).contiguous(memory_format=self.memory_format)
        if hasattr(self.network, method_name):
            return getattr(self.network, method_name)(inputs)
        return [call_network(self._recognizer, self.network, inputs, {})]

    def compute_identity_distance(
        self, images: Tensor, targets: Tensor, distance_function: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return the sum of `distance_function` over the identity features of `images` and `targets`.

        The features are the embeddings and, for a LightCNN, also the output of its last pooling layer. No gradient
        flows to `targets`.
        """
        with torch.no_grad():
            target_features = self.extract_features(targets, "identity_features")
        features = self.extract_features(images, "identity_features")
        return torch.stack(list(map(distance_function, features, target_features))).sum()


def create_image_grid(*batches: Tensor, max_columns: int = 8) -> Tensor:
    """Return one image (3, H, W) in [0, 1] for TensorBoard, with a row for each batch of images."""
    rows = [torch.cat(list(images[:max_columns].float()), dim=2) for images in batches]
    return (torch.cat(rows, dim=1) + 1) / 2
