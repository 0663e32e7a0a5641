"""The two discriminators of the M2FPA paper.

Both take faces (N, 3, size, size) from -1 to 1, and return a map of logits (N, 1, side, side) for being real. The
sigmoid that ends the paper's table is part of the log loss here. The attribute `verdict` is the layer that gives the
logits; its name is a key in stored runs. `width` is the first layer's channels, which all others are multiples of.
"""

from itertools import pairwise
from typing import override

import torch
from torch import Tensor, nn

from ..gan.blocks import create_instance_norm_block

_KERNEL_SIZE = 3
# Hair, skin, and the facial features.
_MASK_COUNT = 3
# In smaller images the last layer would give a 1x1 map, which cannot be instance-normalised.
_MIN_SIZE_FOR_ALL_LAYERS = 128


def _create_downsampling_layers(width_multiples: list[int], width: int, size: int) -> nn.Sequential:
    """Create one layer of stride 2 for each of `width_multiples`, less the last one if `size` is too small for it."""
    if size < _MIN_SIZE_FOR_ALL_LAYERS:
        width_multiples = width_multiples[:-1]
    channels = [3, *(width * multiple for multiple in width_multiples)]
    layers = nn.Sequential()
    for in_channels, out_channels in pairwise(channels):
        layers.append(create_instance_norm_block(in_channels, out_channels, _KERNEL_SIZE, stride=2))
    return layers


class GlobalDiscriminator(nn.Module):
    """The paper's D1, which sees the whole face. It ignores `masks`, and accepts them to have D2's signature."""

    def __init__(self, size: int, width: int = 64) -> None:
        super().__init__()
        self.layers = _create_downsampling_layers([1, 2, 4, 8, 8, 8], width, size)
        self.verdict = nn.Conv2d(8 * width, 1, 1)

    @override
    def forward(self, faces: Tensor, masks: Tensor | None = None) -> Tensor:
        return self.verdict(self.layers(faces))


class ParsingGuidedDiscriminator(nn.Module):
    """The paper's D2, with one branch for each of the face parser's `masks` (N, 3, size, size), from 0 to 1.

    The parser segments the true frontal image into hair, skin and facial features.
    """

    def __init__(self, size: int, width: int = 64) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            _create_downsampling_layers([1, 2, 4, 8, 8], width, size) for _ in range(_MASK_COUNT)
        )
        self.layers = nn.Sequential(
            create_instance_norm_block(_MASK_COUNT * 8 * width, 8 * width, _KERNEL_SIZE, stride=1),
            create_instance_norm_block(8 * width, 8 * width, _KERNEL_SIZE, stride=2),
        )
        self.verdict = nn.Conv2d(8 * width, 1, 1)

    @override
    def forward(self, faces: Tensor, masks: Tensor) -> Tensor:
        branch_features = [branch(faces * masks[:, index : index + 1]) for index, branch in enumerate(self.branches)]
        return self.verdict(self.layers(torch.cat(branch_features, 1)))
