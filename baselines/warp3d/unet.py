"""The small U-Net of `warp3d-net`, a model that frontalizes faces. One corrects its warp, and another retouches."""

from itertools import pairwise
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAKY_RELU_SLOPE = 0.1


def _create_convolution_layers(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.LeakyReLU(_LEAKY_RELU_SLOPE, inplace=True),
    ]


class UNet(nn.Module):
    """A U-Net with additive skip connections, whose output is float32, and is zero before any training.

    Args:
        in_channels: The input's channels.
        level_channels: The channels of each level. Each level after the first halves the side.
        upsampling_count: How many times the decoder doubles the side. It may stop below the input's size.
        out_channels: The output's channels.
    """

    def __init__(
        self, in_channels: int, level_channels: tuple[int, ...], upsampling_count: int, out_channels: int
    ) -> None:
        super().__init__()
        self.down = nn.ModuleList([nn.Sequential(*_create_convolution_layers(in_channels, level_channels[0]))])
        for finer_channels, coarser_channels in pairwise(level_channels):
            downsampling_layers = _create_convolution_layers(finer_channels, coarser_channels, stride=2)
            refining_layers = _create_convolution_layers(coarser_channels, coarser_channels)
            self.down.append(nn.Sequential(*downsampling_layers, *refining_layers))

        decoder_channels = level_channels[::-1][: upsampling_count + 1]
        # `narrow` reduces a level's channels to those of the skip connection that it is added to.
        self.narrow = nn.ModuleList(
            nn.Conv2d(coarser_channels, finer_channels, 1)
            for coarser_channels, finer_channels in pairwise(decoder_channels)
        )
        self.up = nn.ModuleList(
            nn.Sequential(*_create_convolution_layers(channels, channels)) for channels in decoder_channels[1:]
        )
        self.last = nn.Conv2d(decoder_channels[-1], out_channels, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    @override
    def forward(self, features: Tensor) -> Tensor:
        encoder_features = []
        for level in self.down:
            features = level(features.contiguous(memory_format=torch.channels_last))
            encoder_features.append(features)
        skip_connections = encoder_features[-2::-1]
        for reduce_channels, level, skip_features in zip(self.narrow, self.up, skip_connections, strict=False):
            features = level(F.interpolate(reduce_channels(features), scale_factor=2.0) + skip_features)
        return self.last(features).float()
