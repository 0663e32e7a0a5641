"""Layers and tensor operations that several GANs use. Feature maps have the shape (N, channels, height, width)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# The pixel format of every GAN's input and output, as keyword arguments of `Frontalizer`, the class of the models
# that generate faces. `range` has the values of black and of white.
GAN_PIXEL_FORMAT: dict[str, Any] = {"channels": "rgb", "range": (-1, 1)}
LEAKY_RELU_SLOPE = 0.2
_DCGAN_WEIGHT_STD = 0.02

ActivationFactory = Callable[[], nn.Module]


def concatenate_channels(*tensors: Tensor) -> Tensor:
    """Concatenate `tensors` along the channels, in the dtype of the first, so that reduced precision is kept."""
    dtype = tensors[0].dtype
    return torch.cat([tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors], 1)


def apply_maxout(features: Tensor, output_size: int) -> Tensor:
    """Return the elementwise maximum (N, output_size) of the two halves of `features` (N, 2 * output_size)."""
    halves = features.split(output_size, 1)
    return torch.maximum(halves[0], halves[1])


def create_instance_norm_block(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Sequential:
    """Create a convolution with a padding of 1, followed by instance normalisation and a leaky ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1, bias=False)
    # One group for each channel equals instance normalisation, and has faster kernels.
    normalization = nn.GroupNorm(out_channels, out_channels, affine=False)
    return nn.Sequential(convolution, normalization, nn.LeakyReLU(LEAKY_RELU_SLOPE))


def create_batch_norm_block(
    in_channels: int, out_channels: int, create_activation: ActivationFactory, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Create a convolution, followed by batch normalisation and an activation.

    At a `stride` of 1 the output has the input's size. An even `kernel_size` pads one more pixel below and to the
    right.
    """
    layers = nn.Sequential()
    if kernel_size % 2 == 0:
        layers.append(nn.ZeroPad2d((0, 1, 0, 1)))
    layers.append(nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False))
    layers.append(nn.BatchNorm2d(out_channels))
    layers.append(create_activation())
    return layers


def create_upsampling_block(in_channels: int, out_channels: int, create_activation: ActivationFactory) -> nn.Sequential:
    """Create a 3x3 transposed convolution that doubles the side, followed by batch normalisation and an activation."""
    convolution = nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), create_activation())


def initialize_dcgan_weights(network: nn.Module) -> None:
    """Initialise the convolutions and linear layers of `network` in place as DCGAN does: N(0, 0.02²), zero bias."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.normal_(layer.weight, std=_DCGAN_WEIGHT_STD)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
