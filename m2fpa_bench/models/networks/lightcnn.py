"""LightCNN-29 v2 (Wu et al., 2018), a face recognizer for grey images.

The attribute names are the keys of the published checkpoint, so they must not change.
"""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Four pooling layers each halve the resolution.
_TOTAL_STRIDE = 16


class MaxFeatureMap(nn.Module):
    """A convolution to twice `out_channels`, followed by the elementwise maximum of the two halves."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.filter = nn.Conv2d(in_channels, 2 * out_channels, kernel_size, padding=kernel_size // 2)

    @override
    def forward(self, features: Tensor) -> Tensor:
        first_half, second_half = self.filter(features).split(self.out_channels, 1)
        if torch.is_grad_enabled() and first_half.requires_grad:
            # This is the same maximum, with a far cheaper gradient.
            return first_half + F.relu(second_half - first_half, inplace=True)
        return torch.maximum(first_half, second_half)


class ResidualBlock(nn.Module):
    """Two 3x3 max-feature-map convolutions, plus the block's input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = MaxFeatureMap(channels, channels, kernel_size=3)
        self.conv2 = MaxFeatureMap(channels, channels, kernel_size=3)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return self.conv2(self.conv1(features)) + features


class TransitionBlock(nn.Module):
    """A 1x1 and a 3x3 max-feature-map convolution, which change the channel count.

    LightCNN's original code calls it a group, hence the attributes `group1` to `group4`.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv_a = MaxFeatureMap(in_channels, in_channels, kernel_size=1)
        self.conv = MaxFeatureMap(in_channels, out_channels, kernel_size=3)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return self.conv(self.conv_a(features))


def _pool_max_plus_average(features: Tensor) -> Tensor:
    return F.max_pool2d(features, 2) + F.avg_pool2d(features, 2)


def _create_residual_blocks(channels: int, block_count: int) -> nn.Sequential:
    return nn.Sequential(*(ResidualBlock(channels) for _ in range(block_count)))


class LightCNN(nn.Module):
    """Maps grey images (N, 1, size, size), from 0 to 1, to embeddings.

    The defaults give LightCNN-29 v2 without its classification layer.

    Args:
        size: The side of the input, in pixels.
        widths: The number of channels of each of the four stages.
        depths: The number of residual blocks of each stage.
        embedding: The length of an embedding.

    Attributes:
        architecture: The name of this class's entry point. A checkpoint stores it with `arguments`, to rebuild it.
        arguments: The constructor's arguments.
        backends: The optimizations that it opts in to: the CPU library ncnn, 16-bit precision, and a fused GPU kernel.
    """

    architecture = "lightcnn"
    backends = ("ncnn", "half", "triton")

    def __init__(
        self,
        size: int = 128,
        widths: tuple[int, ...] = (48, 96, 192, 128),
        depths: tuple[int, ...] = (1, 2, 3, 4),
        embedding: int = 256,
    ) -> None:
        super().__init__()
        self.arguments = {"size": size, "widths": widths, "depths": depths, "embedding": embedding}
        width1, width2, width3, width4 = widths
        self.pool = _pool_max_plus_average  # An attribute, so that `backends.kernels` can replace it.
        self.conv1 = MaxFeatureMap(1, width1, kernel_size=5)
        self.block1 = _create_residual_blocks(width1, depths[0])
        self.group1 = TransitionBlock(width1, width2)
        self.block2 = _create_residual_blocks(width2, depths[1])
        self.group2 = TransitionBlock(width2, width3)
        self.block3 = _create_residual_blocks(width3, depths[2])
        self.group3 = TransitionBlock(width3, width4)
        self.block4 = _create_residual_blocks(width4, depths[3])
        self.group4 = TransitionBlock(width4, width4)
        self.fc = nn.Linear(width4 * (size // _TOTAL_STRIDE) ** 2, embedding)

    def compute_pooled_features(self, images: Tensor) -> Tensor:
        """Return the output of the last pooling layer, flattened to (N, D)."""
        features = self.pool(self.conv1(images))
        features = self.pool(self.group1(self.block1(features)))
        features = self.pool(self.group2(self.block2(features)))
        features = self.group3(self.block3(features))
        return self.pool(self.group4(self.block4(features))).flatten(1)

    def identity_features(self, images: Tensor) -> list[Tensor]:
        """Return what the M2FPA paper's identity loss compares: the pooled features and the embeddings.

        `training.losses` looks this method up by its name on any recognizer's network.
        """
        pooled_features = self.compute_pooled_features(images)
        return [pooled_features, self.fc(pooled_features)]

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.compute_pooled_features(images))
