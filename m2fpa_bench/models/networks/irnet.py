"""IR-50 and IR-SE-50: the ResNets with improved residual (IR) units of ArcFace (Deng et al., 2019).

The attribute names are the keys of the published checkpoints, so they must not change.
"""

from typing import override

import torch
from torch import Tensor, nn

# The factor by which a squeeze-and-excitation block's hidden layer has fewer channels than its input.
_SQUEEZE_REDUCTION = 16


class SqueezeExcitation(nn.Module):
    """A squeeze-and-excitation (SE) block, which scales each channel by a learned gate (Hu et al., 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc1 = nn.Conv2d(channels, channels // _SQUEEZE_REDUCTION, kernel_size=1, bias=False)
        self.relu = nn.ReLU()
        self.fc2 = nn.Conv2d(channels // _SQUEEZE_REDUCTION, channels, kernel_size=1, bias=False)

    @override
    def forward(self, features: Tensor) -> Tensor:
        gates = torch.sigmoid(self.fc2(self.relu(self.fc1(self.pool(features)))))
        return features * gates


class ResidualUnit(nn.Module):
    """An improved residual unit: batch norm, convolution, PReLU, convolution and batch norm, plus a shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, has_squeeze_excitation: bool) -> None:
        super().__init__()
        self.shortcut_layer: nn.Module
        if in_channels != out_channels:
            self.shortcut_layer = nn.Sequential(
                nn.Conv2d(in_channels, out_channels, kernel_size=1, stride=stride, bias=False),
                nn.BatchNorm2d(out_channels),
            )
        elif stride > 1:
            self.shortcut_layer = nn.MaxPool2d(kernel_size=1, stride=stride)  # It only subsamples.
        else:
            self.shortcut_layer = nn.Identity()
        # The main branch.
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(in_channels),
            nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, bias=False),
            nn.PReLU(out_channels),
            nn.Conv2d(out_channels, out_channels, kernel_size=3, stride=stride, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        if has_squeeze_excitation:
            self.res_layer.append(SqueezeExcitation(out_channels))

    @override
    def forward(self, features: Tensor) -> Tensor:
        return self.res_layer(features) + self.shortcut_layer(features)


class IRNet(nn.Module):
    """Maps colour images (N, 3, size, size), from -1 to 1, to embeddings. The defaults give IR-50.

    Args:
        size: The side of the input, in pixels.
        widths: The number of channels of each stage. Each stage halves the resolution.
        depths: The number of residual units of each stage.
        embedding: The length of an embedding.
        squeeze: Whether each unit has a squeeze-and-excitation block, which makes it IR-SE-50.

    Attributes:
        architecture: The name of this class's entry point. A checkpoint stores it with `arguments`, to rebuild it.
        arguments: The constructor's arguments.
        backends: The optimizations that it opts in to: the CPU library ncnn, 16-bit precision, and a fused GPU kernel.
    """

    architecture = "irnet"
    backends = ("ncnn", "half", "triton")

    def __init__(
        self,
        size: int = 112,
        widths: tuple[int, ...] = (64, 128, 256, 512),
        depths: tuple[int, ...] = (3, 4, 14, 3),
        embedding: int = 512,
        squeeze: bool = False,
    ) -> None:
        super().__init__()
        self.arguments = {"size": size, "widths": widths, "depths": depths, "embedding": embedding, "squeeze": squeeze}
        channels = widths[0]
        self.input_layer = nn.Sequential(
            nn.Conv2d(3, channels, kernel_size=3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.PReLU(channels),
        )
        self.body = nn.Sequential()
        feature_side = size
        for width, depth in zip(widths, depths, strict=True):
            for unit_index in range(depth):
                stride = 2 if unit_index == 0 else 1
                self.body.append(ResidualUnit(channels, width, stride, squeeze))
                channels = width
            feature_side = (feature_side + 1) // 2
        self.output_layer = nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.Dropout(0.1),
            nn.Flatten(),
            nn.Linear(channels * feature_side * feature_side, embedding),
            nn.BatchNorm1d(embedding),
        )

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.output_layer(self.body(self.input_layer(images)))
