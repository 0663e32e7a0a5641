"""Translations of torch functions to layers of ncnn, an inference library for CPUs.

Each translation is called with the arguments of the torch function, so its parameters have torch's names and order. It
returns a sequence of equivalent layers, and raises NotImplementedError for arguments that it does not support.

ncnn identifies a layer's parameters by number. The comments give the names that ncnn's operator reference uses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from m2fpa_bench.models.backends.thin_convolution import is_thin_convolution, split_thin_convolution
from m2fpa_bench.models.loading.tensors import fold_batch_norm

# In ncnn's weight file, four zero bytes announce that the next weight is float32.
_FLOAT32_TAG = torch.zeros(1)
# The values of Pooling's pooling_type.
_MAX_POOLING = 0
_AVERAGE_POOLING = 1
# The values of BinaryOp's op_type.
_ADDITION = 0
_MULTIPLICATION = 2
_MAXIMUM = 4
# In Slice's list of lengths, it means all remaining channels.
_REMAINING_CHANNELS = -233


@dataclass
class NcnnLayer:
    """One line of ncnn's param file, the text that describes a network's graph, with the layer's weights.

    Attributes:
        type_name: ncnn's name of the layer type, such as `Convolution`.
        params: The parameters, by ncnn's numeric ids.
        weights: The float32 tensors, in the order of ncnn's weight file.
        output_count: The number of tensors that the layer produces.
    """

    type_name: str
    params: dict[int, object] = field(default_factory=dict)
    weights: Sequence[Tensor] = ()
    output_count: int = 1


def _require_support(is_supported: bool, description: str) -> None:
    if not is_supported:
        raise NotImplementedError(f"{description} has no translation")


def _get_square_value(value: Any, parameter_name: str) -> int:
    """Return as one integer a parameter that torch also accepts as (height, width), in which both must be equal."""
    values = set(value) if isinstance(value, tuple | list) else {value}
    _require_support(len(values) == 1 and isinstance(min(values), int), f"the {parameter_name} {value}")
    return min(values)


def _list_weights(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Return the weights of a convolution or a linear layer. A missing bias becomes zeros."""
    return [_FLOAT32_TAG, weight, torch.zeros(len(weight)) if bias is None else bias]


def _create_convolution(weight: Tensor, bias: Tensor | None = None, stride: int = 1) -> NcnnLayer:
    """Create a convolution that is padded by half its kernel size."""
    out_channels, _, kernel_height, kernel_width = weight.shape
    params: dict[int, object] = {
        0: out_channels,  # num_output
        1: kernel_width,  # kernel_w
        11: kernel_height,  # kernel_h
        3: stride,  # stride_w, and by default stride_h
        4: kernel_width // 2,  # pad_left, and by default pad_right
        14: kernel_height // 2,  # pad_top, and by default pad_bottom
        5: 1,  # bias_term
        6: weight.numel(),  # weight_data_size
    }
    return NcnnLayer("Convolution", params, _list_weights(weight, bias))


def _translate_conv2d(
    features: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> list[NcnnLayer]:
    kernel_size = _get_square_value(weight.shape[2:], "kernel")
    stride = _get_square_value(stride, "stride")
    _require_support(_get_square_value(dilation, "dilation") == 1, "dilation")
    _require_support(groups == 1, "a grouped convolution")
    has_same_padding = kernel_size % 2 == 1 and _get_square_value(padding, "padding") == kernel_size // 2
    _require_support(has_same_padding, "padding other than half the kernel")
    if stride == 1 and is_thin_convolution(weight):
        # With very few output channels, a 1 x k convolution followed by a k x 1 sum is faster, and equivalent.
        row_weight, summation_weight = split_thin_convolution(weight)
        return [_create_convolution(row_weight), _create_convolution(summation_weight, bias)]
    return [_create_convolution(weight, bias, stride)]


def _translate_conv_transpose2d(
    features: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> list[NcnnLayer]:
    """Support only a stride that equals the kernel size. That is a 1x1 convolution and a far faster pixel shuffle."""
    upscale_factor = _get_square_value(stride, "stride")
    has_no_overlap = upscale_factor == _get_square_value(weight.shape[2:], "kernel")
    has_default_options = {*padding, *output_padding} == {0} and {groups, *dilation} == {1}
    _require_support(has_no_overlap and has_default_options and bias is not None, "this transposed convolution")
    pointwise_weight = weight.flatten(1).T[..., None, None]
    return [
        _create_convolution(pointwise_weight, bias.repeat_interleave(upscale_factor**2)),
        NcnnLayer("PixelShuffle", {0: upscale_factor}),
    ]


def _translate_linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[NcnnLayer]:
    _require_support(features.ndim == 2, "a linear layer on more than a vector")
    params: dict[int, object] = {
        0: len(weight),  # num_output
        1: 1,  # bias_term
        2: weight.numel(),  # weight_data_size
    }
    return [NcnnLayer("InnerProduct", params, _list_weights(weight, bias))]


def _translate_batch_norm(
    features: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[NcnnLayer]:
    _require_support(not training and weight is not None and bias is not None, "this batch norm")
    params: dict[int, object] = {
        0: len(weight),  # scale_data_size
        1: 1,  # bias_term
    }
    return [NcnnLayer("Scale", params, fold_batch_norm(weight, bias, mean, variance, eps))]


def _translate_prelu(features: Tensor, weight: Tensor) -> list[NcnnLayer]:
    return [NcnnLayer("PReLU", {0: len(weight)}, [weight])]  # num_slope


def _translate_leaky_relu(features: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> list[NcnnLayer]:
    # The exponent notation makes ncnn parse the slope as a float, even if it is 0.
    return [NcnnLayer("ReLU", {0: f"{negative_slope:e}"})]


def _translate_relu(features: Tensor, inplace: bool = False) -> list[NcnnLayer]:
    return _translate_leaky_relu(features, negative_slope=0)


def _create_pooling(pooling_type: int, kernel_size: Any, stride: Any) -> NcnnLayer:
    params: dict[int, object] = {
        0: pooling_type,
        1: _get_square_value(kernel_size, "kernel"),  # kernel_w
        2: _get_square_value(stride or kernel_size, "stride"),  # stride_w
        5: 1,  # pad_mode: valid, which rounds the output size down
    }
    return NcnnLayer("Pooling", params)


def _translate_max_pool2d(
    features: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **flags: bool
) -> list[NcnnLayer]:
    # `flags` are torch's `ceil_mode` and `return_indices`.
    padding = _get_square_value(padding, "padding")
    dilation = _get_square_value(dilation, "dilation")
    _require_support(padding == 0 and dilation == 1 and not any(flags.values()), "this pooling")
    return [_create_pooling(_MAX_POOLING, kernel_size, stride)]


def _translate_avg_pool2d(features: Tensor, kernel_size: Any, stride: Any = None) -> list[NcnnLayer]:
    return [_create_pooling(_AVERAGE_POOLING, kernel_size, stride)]


def _create_reshape(channels: int, height: int, width: int) -> NcnnLayer:
    return NcnnLayer("Reshape", {0: width, 1: height, 2: channels})


def _translate_adaptive_avg_pool2d(features: Tensor, output_size: Any) -> list[NcnnLayer]:
    _require_support(_get_square_value(output_size, "size") == 1, "this pooling")
    params: dict[int, object] = {
        0: _AVERAGE_POOLING,
        4: 1,  # global_pooling, which returns a vector
    }
    return [NcnnLayer("Pooling", params), _create_reshape(channels=-1, height=1, width=1)]


def _translate_dropout(features: Tensor, p: float, training: bool, inplace: bool) -> list[NcnnLayer]:
    _require_support(not training, "dropout in training")
    return [NcnnLayer("Noop")]


def _translate_flatten(features: Tensor, start_dim: int, end_dim: int = -1) -> list[NcnnLayer]:
    _require_support((start_dim, end_dim) == (1, -1), "this flattening")
    return [NcnnLayer("Flatten")]


def _translate_reshape(features: Tensor, batch_size: int, channels: int, height: int, width: int) -> list[NcnnLayer]:
    _require_support(features[0].numel() == channels * height * width, "this reshaping")
    return [_create_reshape(channels, height, width)]


def _translate_cat(tensors: Sequence[Tensor], dim: int = 0) -> list[NcnnLayer]:
    _require_support(dim == 1, "concatenation along another dimension than the channels")
    return [NcnnLayer("Concat")]


def _translate_split(features: Tensor, size: int, dim: int = 0) -> list[NcnnLayer]:
    is_channel_halving = dim == 1 and features.shape[1] == 2 * size
    _require_support(is_channel_halving, "a split other than into two halves of the channels")
    # The id -23300 is parameter 0, slices, as an array. An array starts with its length.
    return [NcnnLayer("Slice", {-23300: f"2,{size},{_REMAINING_CHANNELS}"}, output_count=2)]


def _translate_binary_operation(operation_type: int, left: Tensor, right: Tensor) -> list[NcnnLayer]:
    _require_support(isinstance(right, Tensor), "arithmetic with a number")
    return [NcnnLayer("BinaryOp", {0: operation_type})]


# Keyed by the name of the torch function.
TRANSLATIONS: dict[str, Callable[..., list[NcnnLayer]]] = {
    "adaptive_avg_pool2d": _translate_adaptive_avg_pool2d,
    "add": partial(_translate_binary_operation, _ADDITION),
    "avg_pool2d": _translate_avg_pool2d,
    "batch_norm": _translate_batch_norm,
    "cat": _translate_cat,
    "conv2d": _translate_conv2d,
    "conv_transpose2d": _translate_conv_transpose2d,
    "dropout": _translate_dropout,
    "flatten": _translate_flatten,
    "leaky_relu": _translate_leaky_relu,
    "linear": _translate_linear,
    "max_pool2d": _translate_max_pool2d,
    "maximum": partial(_translate_binary_operation, _MAXIMUM),
    "mul": partial(_translate_binary_operation, _MULTIPLICATION),
    "prelu": _translate_prelu,
    "relu": _translate_relu,
    "reshape": _translate_reshape,
    "sigmoid": lambda features: [NcnnLayer("Sigmoid")],
    "split": _translate_split,
    "tanh": lambda features: [NcnnLayer("TanH")],
}
