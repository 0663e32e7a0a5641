"""A Triton kernel for a convolution's epilogue: the elementwise and pooling operations that follow it.

Fusing them means that the convolution's output is read once and written once. In order, the kernel applies:

1. A bias map, which has a value for each pixel and channel (optional).
2. A scale and a shift for each channel, which express the convolution's bias and a batch norm.
3. A leaky ReLU with a slope for each channel (optional).
4. Maxout: the elementwise maximum over equal groups of the channels, as in LightCNN's max-feature-map (optional).
5. The sum of max pooling and average pooling, as in LightCNN (optional).
6. The addition of a residual (optional).

Tensors are in the channels-last memory format. A vector is a run of adjacent channels of one pixel, which one GPU
thread loads with one instruction, and a lane is one of its elements. A program is Triton's term for one parallel
instance of the kernel.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

# 8 values of 16 bits fill the widest load instruction.
_MAX_LANE_COUNT = 8
# Triton's interpreter, which runs the kernel on a CPU, takes a millisecond to start each program, so it gets few.
_VECTORS_PER_PROGRAM = 2**13 if triton.knobs.runtime.interpret else 256


@triton.jit
def _load_activations(
    pixel_pointer: tl.tensor,
    coefficients: tl.tensor,
    channel: tl.tensor,
    in_channels: tl.tensor,
    pixel_bias: tl.tensor,
    has_activation: tl.constexpr,
) -> tl.tensor:
    """Load channels of one input pixel, and apply steps 1 to 3."""
    values = tl.load(pixel_pointer + channel).to(tl.float32) + pixel_bias
    values = values * tl.load(coefficients + channel) + tl.load(coefficients + in_channels + channel)
    if has_activation:
        values = tl.where(values > 0, values, values * tl.load(coefficients + 2 * in_channels + channel))
    return values


@triton.jit
def _load_maxout_features(
    pixel_pointer: tl.tensor,
    coefficients: tl.tensor,
    channel: tl.tensor,
    out_channels: tl.tensor,
    pixel_bias: tl.tensor,
    has_activation: tl.constexpr,
    maxout_groups: tl.constexpr,
) -> tl.tensor:
    """Load channels of one input pixel, and apply steps 1 to 4."""
    in_channels = maxout_groups * out_channels
    maximum = _load_activations(pixel_pointer, coefficients, channel, in_channels, pixel_bias, has_activation)
    for group in tl.static_range(1, maxout_groups):
        group_channel = group * out_channels + channel
        values = _load_activations(pixel_pointer, coefficients, group_channel, in_channels, pixel_bias, has_activation)
        maximum = tl.maximum(maximum, values, tl.PropagateNan.ALL)
    return maximum


# Sizes are not compiled in, so that a few kernels serve every layer. Each offset is written as a multiple of
# `lane_count`, which is how the compiler knows that it may load whole vectors.
@triton.jit(
    do_not_specialize=["vector_count", "vectors_per_pixel", "vectors_per_image", "pixel_stride_in_vectors", "width"]
)
def _kernel(
    features: tl.tensor,
    coefficients: tl.tensor,
    bias_map: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    vector_count: tl.tensor,
    vectors_per_pixel: tl.tensor,
    vectors_per_image: tl.tensor,
    pixel_stride_in_vectors: tl.tensor,
    width: tl.tensor,
    has_activation: tl.constexpr,
    maxout_groups: tl.constexpr,
    pool_size: tl.constexpr,
    has_bias_map: tl.constexpr,
    has_residual: tl.constexpr,
    lane_count: tl.constexpr,
    vectors_per_program: tl.constexpr,
) -> None:
    """Compute one program's vectors of `output`. The first five arguments are pointers, and sizes are the output's."""
    first_vector = tl.program_id(0).to(vector_count.dtype) * vectors_per_program
    unclamped_vector = (first_vector + tl.arange(0, vectors_per_program))[:, None]
    # Threads past the end read the inputs of the last vector, and write nothing.
    vector = tl.minimum(unclamped_vector, vector_count - 1)
    lane = tl.arange(0, lane_count)[None, :]
    pixel = vector // vectors_per_pixel
    channel = vector % vectors_per_pixel * lane_count + lane
    out_channels = vectors_per_pixel * lane_count
    in_channels = maxout_groups * out_channels
    # The pixel stride exceeds `out_channels` if `output` is a channel slice of a wider tensor.
    output_pointer = output + pixel.to(tl.int64) * pixel_stride_in_vectors * lane_count + channel
    pixel_bias = tl.load(bias_map + vector % vectors_per_image * lane_count + lane) if has_bias_map else 0.0

    if pool_size > 1:  # From here on, `pixel` is the input pixel at the top left of the pooling window.
        pixel = (pixel // width * width * pool_size + pixel % width) * pool_size
    pixel_pointer = features + pixel.to(tl.int64) * in_channels
    result = _load_maxout_features(
        pixel_pointer, coefficients, channel, out_channels, pixel_bias, has_activation, maxout_groups
    )
    if pool_size > 1:
        window_sum = result
        for index in tl.static_range(1, pool_size * pool_size):
            neighbour_pointer = (
                pixel_pointer + (index // pool_size * pool_size * width + index % pool_size) * in_channels
            )
            neighbour = _load_maxout_features(
                neighbour_pointer, coefficients, channel, out_channels, pixel_bias, has_activation, maxout_groups
            )
            result = tl.maximum(result, neighbour)
            window_sum = window_sum + neighbour
        result += window_sum / (pool_size * pool_size)
    if has_residual:
        result += tl.load(residual + vector.to(tl.int64) * lane_count + lane).to(tl.float32)
    tl.store(output_pointer, result, unclamped_vector < vector_count)


def apply_epilogue(
    features: Tensor,
    coefficients: Tensor,
    has_activation: bool = False,
    maxout_groups: int = 1,
    pool_size: int = 1,
    residual: Tensor | None = None,
    bias_map: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """Apply the operations that this module lists, in one pass. The arithmetic is in float32, and NaN stays NaN.

    Args:
        features: The convolution's output, (N, C, height, width).
        coefficients: (3, C): each channel's scale, shift and negative slope. The last row is needed only with
            `has_activation`.
        has_activation: Whether to apply the leaky ReLU.
        maxout_groups: The number of channel groups over which the maximum is taken. 1 disables it.
        pool_size: The side and the stride of the pooling window. 1 disables it.
        residual: Is added last. It must broadcast to the result's shape.
        bias_map: (1, C, height, width) in the channels-last format. It cannot be combined with maxout or pooling.
        output: Where to write the result, in the channels-last format. It may be a channel slice of a wider tensor.

    Returns:
        (N, C / maxout_groups, height / pool_size, width / pool_size), in the dtype of `features` unless `output` is
        given.
    """
    batch_size = len(features)
    out_channels = features.shape[1] // maxout_groups
    height = features.shape[2] // pool_size
    width = features.shape[3] // pool_size
    if pool_size > 1:
        features = features[..., : height * pool_size, : width * pool_size]
    features = features.contiguous(memory_format=torch.channels_last)
    pixel_stride = out_channels if output is None else output.stride(3)
    if output is None:
        shape = (batch_size, out_channels, height, width)
        output = torch.empty(shape, dtype=features.dtype, device=features.device, memory_format=torch.channels_last)
    if residual is not None:
        residual = residual.expand_as(output).contiguous(memory_format=torch.channels_last)

    lane_count = math.gcd(out_channels, pixel_stride, _MAX_LANE_COUNT)
    vector_count = output.numel() // lane_count
    program_count = math.ceil(vector_count / _VECTORS_PER_PROGRAM)
    with torch.cuda.device_of(features):
        _kernel[(program_count,)](
            features=features,
            coefficients=coefficients,
            # Every pointer needs a tensor, so one that is never read stands in for an absent one.
            bias_map=coefficients if bias_map is None else bias_map,
            residual=features if residual is None else residual,
            output=output,
            vector_count=vector_count,
            vectors_per_pixel=out_channels // lane_count,
            vectors_per_image=vector_count // batch_size,
            pixel_stride_in_vectors=pixel_stride // lane_count,
            width=width,
            has_activation=has_activation,
            maxout_groups=maxout_groups,
            pool_size=pool_size,
            has_bias_map=bias_map is not None,
            has_residual=residual is not None,
            lane_count=lane_count,
            vectors_per_program=_VECTORS_PER_PROGRAM,
        )
    return output
