"""Tensor operations of the warp, on square maps (N, C, side, side).

Coordinates are pixels of the 128-pixel crop frame, the aligned image that `prepare` stores, measured from its top left
corner. The warp's own maps cover that frame with a coarser grid of `GRID_SIZE` cells a side. A flow is a map with two
channels: for each output pixel, the x and y at which the input is sampled.
"""

from torch import Tensor
from torch.nn import functional as F

from m2fpa_bench.core import frame

GRID_SIZE = 64
FRAME_CENTRE = frame.DEFAULT_SIZE / 2
_MIN_TOTAL_WEIGHT = 1e-6


def smoothstep(values: Tensor, start: float, end: float) -> Tensor:
    """Map `values` to 0 at `start` and 1 at `end` by a clamped cubic, as GLSL does. `start` may exceed `end`."""
    fraction = ((values - start) / (end - start)).clamp(0, 1)
    return fraction * fraction * (3 - 2 * fraction)


def resize_maps(maps: Tensor, side: int) -> Tensor:
    """Resize `maps` to `side` pixels, by averaging if that shrinks them and bilinearly otherwise."""
    if maps.shape[-1] > side:
        return F.adaptive_avg_pool2d(maps, side)
    if maps.shape[-1] < side:
        return F.interpolate(maps, (side, side), mode="bilinear")
    return maps


def sample_at_flow(images: Tensor, flow: Tensor) -> Tensor:
    """Sample `images` bilinearly at `flow`. The result has the size of `flow`, and edge pixels repeat."""
    # A NaN in the grid crashes the process in torch's backward pass.
    grid = flow.nan_to_num().permute(0, 2, 3, 1) / FRAME_CENTRE - 1
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def compute_mean_colour(images: Tensor, weights: Tensor) -> Tensor:
    """Return (N, C, 1, 1): the mean of each image's pixels, weighted by the one-channel map `weights`."""
    return (images * weights).sum((2, 3), keepdim=True) / (weights.sum((2, 3), keepdim=True) + _MIN_TOTAL_WEIGHT)


def apply_box_blur(maps: Tensor, kernel_size: int) -> Tensor:
    """Average `maps` over squares of the odd `kernel_size`, with zeros beyond the edge."""
    vertically_blurred = F.avg_pool2d(maps, (kernel_size, 1), stride=1, padding=(kernel_size // 2, 0))
    return F.avg_pool2d(vertically_blurred, (1, kernel_size), stride=1, padding=(0, kernel_size // 2))
