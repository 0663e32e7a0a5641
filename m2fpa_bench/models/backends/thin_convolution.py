"""A faster, exact factorization of thin convolutions.

A convolution is thin if it has many input channels and very few output channels, as a generator's last layer to RGB
does. Convolution libraries vectorize over the output channels, so it leaves most SIMD lanes idle. It runs faster as two
convolutions: a 1 x k one that computes each kernel row's contribution in a channel of its own, and a k x 1 one with
fixed weights that adds up those channels.
"""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The number of float32 values in an AVX-512 register, and the number of channels between the two convolutions.
_SIMD_LANE_COUNT = 16


def is_thin_convolution(weight: Tensor) -> bool:
    """Return whether the convolution with this weight, (out_channels, in_channels, k, k), gains from being split."""
    out_channels, in_channels, kernel_size, _ = weight.shape
    return out_channels * kernel_size <= _SIMD_LANE_COUNT < in_channels


def split_thin_convolution(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Factorize the weight (out_channels, in_channels, k, k) of a convolution of stride 1.

    Returns:
        The weights of the row convolution, (16, in_channels, 1, k), and of the summation, (out_channels, 16, k, 1).
    """
    out_channels, in_channels, kernel_size, _ = weight.shape
    row_count = out_channels * kernel_size
    row_weight = weight.transpose(1, 2).reshape(row_count, in_channels, 1, kernel_size)
    # `F.pad` lists the dimensions from the last, so this appends output channels of zeros.
    row_weight = F.pad(row_weight, (0, 0, 0, 0, 0, 0, 0, _SIMD_LANE_COUNT - row_count))
    row_selectors = torch.eye(row_count, _SIMD_LANE_COUNT, dtype=weight.dtype, device=weight.device)
    summation_weight = row_selectors.reshape(out_channels, kernel_size, _SIMD_LANE_COUNT, 1).transpose(1, 2)
    return row_weight, summation_weight


class ThinConv2d(nn.Conv2d):
    """A replacement for a thin convolution, which runs as two convolutions in training mode.

    In evaluation mode it is the plain convolution, which `backends.ncnn_layers` splits when it translates it.

    Args:
        layer: A convolution of stride 1 that is padded by half its kernel size. Its parameters are shared, so the
            state dict does not change.
    """

    def __init__(self, layer: nn.Conv2d) -> None:
        kernel_size = layer.kernel_size[0]
        super().__init__(layer.in_channels, layer.out_channels, kernel_size, padding=kernel_size // 2, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias

    @override
    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return super().forward(features)
        row_weight, summation_weight = split_thin_convolution(self.weight)
        padding = self.kernel_size[0] // 2
        row_outputs = F.conv2d(features, row_weight, padding=(0, padding))
        return F.conv2d(row_outputs, summation_weight, self.bias, padding=(padding, 0))
