"""Functions that rewrite the M2FPA generator for fast inference on a GPU, with the same output.

Importing this module registers them as rules of two single-dispatch functions of `models.backends`: `optimize_for_gpu`
changes the layers' shapes, and `fuse_layers` substitutes our Triton kernels. The entry point group
`m2fpa_bench.gpu_rules` imports it.
"""

import copy
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.models.backends.kernels import ResidualEpilogue, concatenate_channels, fuse_layers
from m2fpa_bench.models.backends.thin_convolution import split_thin_convolution
from m2fpa_bench.models.backends.torch import optimize_for_gpu

from ..gan.encoder_decoder import ResidualBlock
from .generator import M2fpaGenerator

# Tensor cores need multiples of 8 channels, and an RGB image has 3.
_PADDING_CHANNELS = 5


def _create_padded_convolution(
    weight: Tensor, bias: Tensor | None, extra_in_channels: int = 0, extra_out_channels: int = 0
) -> nn.Conv2d:
    """Create a convolution of stride 1 from `weight` and `bias`, with extra channels whose weights are zero."""
    weight = F.pad(weight, (0, 0, 0, 0, 0, extra_in_channels, 0, extra_out_channels))
    out_channels, in_channels, height, width = weight.shape
    layer = nn.Conv2d(in_channels, out_channels, (height, width), padding=(height // 2, width // 2), device="meta")
    layer.weight = nn.Parameter(weight)
    layer.bias = None if bias is None else nn.Parameter(F.pad(bias, (0, extra_out_channels)))
    return layer


def _create_channel_padding(channel_count: int) -> nn.Module:
    """Create a layer that appends `channel_count` channels of zeros, or removes the last ones if it is negative."""
    return nn.ConstantPad3d((0, 0, 0, 0, 0, channel_count), 0)


@optimize_for_gpu.register
def _pad_channels_for_tensor_cores(generator: M2fpaGenerator) -> nn.Module:
    """Return a copy of `generator` whose images have 8 channels internally, so that no layer has fewer.

    The image is the last part of each concatenation, so at the paper's width all of those become multiples of 8.
    """
    padded: Any = copy.deepcopy(generator)
    first_layer = padded.conv0[0]
    padded.conv0[0] = _create_padded_convolution(first_layer.weight, first_layer.bias, _PADDING_CHANNELS)
    for stage in (padded.dec3, padded.dec4):
        # A transposed convolution's weight has its input channels on axis 0.
        stage[0].weight = nn.Parameter(F.pad(stage[0].weight, (0, 0, 0, 0, 0, 0, 0, _PADDING_CHANNELS)))
    # `conv7` has only three output channels, which is slow. It becomes a 1 x k convolution over the rows, and a k x 1
    # convolution that sums them.
    row_weight, summing_weight = split_thin_convolution(padded.conv7.weight)
    padded.conv7 = nn.Sequential(
        _create_padded_convolution(row_weight, None, extra_in_channels=_PADDING_CHANNELS),
        _create_padded_convolution(summing_weight, padded.conv7.bias, extra_out_channels=_PADDING_CHANNELS),
    )
    padded.conv8 = _create_padded_convolution(
        padded.conv8.weight, padded.conv8.bias, _PADDING_CHANNELS, _PADDING_CHANNELS
    )
    padded.conv9 = _create_padded_convolution(
        padded.conv9.weight, padded.conv9.bias, _PADDING_CHANNELS, _PADDING_CHANNELS
    )
    add_padding = _create_channel_padding(_PADDING_CHANNELS)
    remove_padding = _create_channel_padding(-_PADDING_CHANNELS)
    return nn.Sequential(add_padding, padded, remove_padding).requires_grad_(False)


@fuse_layers.register
def _fuse_residual_block(block: ResidualBlock) -> nn.Module:
    """Return `block` with its addition of the input fused into the kernel that follows the second convolution."""
    return ResidualEpilogue([block.first, block.second])


@fuse_layers.register
def _rewrite_generator_with_kernels(generator: M2fpaGenerator) -> nn.Module:
    """Rewrite the layers by the default rule, and replace the concatenation with its kernel."""
    apply_default_rule = fuse_layers.dispatch(object)
    rewritten_generator = apply_default_rule(generator)
    rewritten_generator.concatenate = concatenate_channels
    return rewritten_generator
