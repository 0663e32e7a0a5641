"""Transfers of a batch between the host and a device, with one copy in each direction and one synchronization.

Each copy and each synchronization has a fixed cost on a GPU, so all arrays of a batch are packed into one byte buffer.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Each array starts at a multiple of this many bytes, so that its bytes can be viewed in any dtype.
_ALIGNMENT = 16


class _BufferRegion(NamedTuple):
    """The location and the type of one array in a buffer."""

    byte_range: slice
    dtype: torch.dtype
    shape: tuple[int, ...]

    def get_view(self, buffer: Tensor) -> Tensor:
        """Return the array as a tensor that shares the memory of the uint8 `buffer`."""
        return buffer[self.byte_range].view(self.dtype).view(self.shape)


def _allocate_byte_ranges(byte_counts: list[int]) -> tuple[list[slice], int]:
    """Return an aligned byte range for each size, and the size of the buffer that holds them all."""
    byte_ranges = []
    offset = 0
    for byte_count in byte_counts:
        byte_ranges.append(slice(offset, offset + byte_count))
        padding = -byte_count % _ALIGNMENT
        offset += byte_count + padding
    return byte_ranges, offset


class PackedArrays:
    """Numpy arrays, copied into one host buffer that is ready for `upload`.

    The buffer is in pinned memory if `device` is a GPU. Any thread may pack a batch while the device is busy.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str) -> None:
        self._device = device
        byte_ranges, buffer_size = _allocate_byte_ranges([array.nbytes for array in arrays.values()])
        self._buffer = torch.empty(buffer_size, dtype=torch.uint8, pin_memory=device.startswith("cuda"))
        self._regions = {}
        for (name, array), byte_range in zip(arrays.items(), byte_ranges, strict=True):
            self._buffer.numpy()[byte_range].view(array.dtype).reshape(array.shape)[...] = array
            self._regions[name] = _BufferRegion(byte_range, getattr(torch, array.dtype.name), array.shape)

    def upload(self) -> dict[str, Tensor]:
        """Start one asynchronous copy to the device, and return the arrays as tensors there."""
        device_buffer = self._buffer.to(self._device, non_blocking=True)
        return {name: region.get_view(device_buffer) for name, region in self._regions.items()}


def start_download(tensors: Mapping[Any, Tensor]) -> Callable[[], dict[Any, np.ndarray]]:
    """Start one asynchronous copy of `tensors`, which are all on one device, to the host.

    Returns:
        A function that waits for the copy, and returns numpy arrays under the same keys.
    """
    if not tensors:
        return dict  # Calling it returns an empty result.
    device = next(iter(tensors.values())).device
    byte_counts = [tensor.numel() * tensor.element_size() for tensor in tensors.values()]
    byte_ranges, buffer_size = _allocate_byte_ranges(byte_counts)
    device_buffer = torch.empty(buffer_size, dtype=torch.uint8, device=device)
    regions = {}
    for (key, tensor), byte_range in zip(tensors.items(), byte_ranges, strict=True):
        regions[key] = _BufferRegion(byte_range, tensor.dtype, tensor.shape)
        regions[key].get_view(device_buffer).copy_(tensor)
    host_buffer = device_buffer.to("cpu", non_blocking=True)  # torch pins the memory of a non-blocking copy.
    completion_event = _record_event(device)

    def wait_for_arrays() -> dict[Any, np.ndarray]:
        _wait_for_event(completion_event)
        return {key: region.get_view(host_buffer).numpy() for key, region in regions.items()}

    return wait_for_arrays


def _record_event(device: torch.device) -> "torch.cuda.Event | None":
    """Return an event that completes with the work queued so far, or None if `device` is not a GPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))


def _wait_for_event(event: "torch.cuda.Event | None") -> None:
    if event is not None:
        event.synchronize()
