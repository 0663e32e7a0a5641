"""Faster replacements for the layers whose torch kernels are slow in CPU training.

Each replacement computes the same function and has the same state dict as the layer that it replaces.
"""

from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _PReLUFunction(torch.autograd.Function):
    """PReLU with a vectorised gradient. torch's gradient is not vectorised, and takes ten times as long."""

    @staticmethod
    @override
    def forward(ctx: Any, inputs: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, slopes)
        return F.prelu(inputs, slopes)

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, slopes = ctx.saved_tensors
        channel_slopes = slopes.view(-1, *[1] * (inputs.ndim - 2))
        relu_gradient = torch.ops.aten.threshold_backward(gradient, inputs, 0)
        # This is `gradient` where the input is positive, and `gradient` times the slope elsewhere.
        input_gradient = relu_gradient.lerp_(gradient, channel_slopes)
        if not ctx.needs_input_grad[1]:
            return input_gradient, None
        slope_gradient = (gradient * inputs.clamp(max=0)).sum_to_size(channel_slopes.shape)
        return input_gradient, slope_gradient.view_as(slopes)


class _FastPReLU(nn.PReLU):
    """A PReLU layer that uses `_PReLUFunction` whenever a gradient is needed."""

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.requires_grad:
            return super().forward(inputs)
        return _PReLUFunction.apply(inputs, self.weight.to(inputs.dtype))


class _Float32GroupNorm(nn.GroupNorm):
    """A group norm that computes in float32, because bfloat16 takes eight times as long."""

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.float()).to(inputs.dtype)


class _Float32DepthwiseConv2d(nn.Conv2d):
    """A strided depthwise convolution that trains in float32. Its bfloat16 gradient takes up to 70 times as long."""

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.requires_grad:
            return super().forward(inputs)
        with torch.autocast("cpu", enabled=False):
            return super().forward(inputs.float()).to(inputs.dtype)


def _is_strided_depthwise(layer: nn.Conv2d) -> bool:
    return layer.groups == layer.in_channels > 1 and max(layer.stride) > 1


def replace_slow_cpu_layers(network: nn.Module) -> None:
    """Change the class of each slow layer in `network`, in place. Subclasses of torch's layers are left unchanged."""
    for layer in network.modules():
        if type(layer) is nn.PReLU:
            layer.__class__ = _FastPReLU
        elif type(layer) is nn.GroupNorm:
            layer.__class__ = _Float32GroupNorm
        elif type(layer) is nn.Conv2d and _is_strided_depthwise(layer):
            layer.__class__ = _Float32DepthwiseConv2d
