"""Computing batches on a GPU, with one upload, one download and one wait per batch.

A batch is uploaded as uint8, and stays on the device through every generator (a model that makes images) and measure (a
computation of one array per image). It passes three steps, which overlap between batches:

1. `read_batch`, in worker threads, reads the inputs and packs them into pinned memory.
2. `launch_batch`, in the calling thread, queues the upload, all computations and the download, without waiting.
3. `finish_batch`, in worker threads, waits for the download and runs the measures that work only on the host.

The *host* is the CPU, and the *device* is the GPU. A *row* is one image of the dataset, and is *pending* for a measure
if its value is not cached. An *image set* is one version of the images, such as a generator's outputs.
"""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from m2fpa_bench.inference.batch import ORIGINAL, InferenceBatch
from m2fpa_bench.inference.host_executor import (
    BatchOutputs,
    ComputedValues,
    HostExecutor,
    PendingRowMasks,
    compute_pending_values,
)
from m2fpa_bench.inference.image_cache import MIN_SECONDS_PER_IMAGE, GeneratedImageCache
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measure_cache import MeasureCache
from m2fpa_bench.inference.measures import MAIN_OUTPUT
from m2fpa_bench.models.backends.torch import disable_optimizations
from m2fpa_bench.models.backends.torch_runtime import DEVICE_LOCK, translate_out_of_memory_error
from m2fpa_bench.models.backends.transfer import PackedArrays, start_download
from m2fpa_bench.models.interface import NonFiniteOutputError
from m2fpa_bench.models.runner import Runner
from m2fpa_bench.runtime.pools import map_in_threads

# What a downloaded array is for: the images of an image set, the disk cache of those images, or a measure.
type _Recipient = ImageSet | GeneratedImageCache | MeasureCache
type _DownloadedOutputs = dict[_Recipient, dict[str, np.ndarray]]


class _PackedInputs:
    """A batch and its non-empty `download_indices` in one block of memory, so that one copy uploads them all."""

    def __init__(self, batch: InferenceBatch, download_indices: Mapping[ImageSet, np.ndarray], device: str) -> None:
        arrays: dict[str, np.ndarray] = {}

        def register_array(array: np.ndarray) -> str:
            key = str(len(arrays))
            arrays[key] = array
            return key

        # These have the structure of the inputs, with each array replaced by its key in the block.
        self._batch_keys = batch.map_arrays(register_array)
        self._index_keys = {
            images: register_array(indices) for images, indices in download_indices.items() if len(indices)
        }
        self._block = PackedArrays(arrays, device)

    def upload_inputs(self) -> tuple[InferenceBatch, dict[ImageSet, torch.Tensor]]:
        """Queue the upload, and return the batch and the download indices as tensors on the device."""
        tensors = self._block.upload()
        batch = self._batch_keys.map_arrays(tensors.__getitem__)
        return batch, {images: tensors[key] for images, key in self._index_keys.items()}


@dataclass(frozen=True)
class _HostBatch:
    """A batch that has been read.

    Attributes:
        rows: Its rows of the prepared set, padded to the full batch size so that tensor shapes never change.
        pending_masks: Which of them each measure has to compute. The padding is never pending.
        download_indices: For each image set that the device generates, the indices in the batch of the images that a
            host-only measure needs.
        inputs: Its arrays on the host.
        packed_inputs: The same, ready for the upload.
    """

    rows: np.ndarray
    pending_masks: PendingRowMasks
    download_indices: dict[ImageSet, np.ndarray]
    inputs: InferenceBatch
    packed_inputs: _PackedInputs


@dataclass(frozen=True)
class _LaunchedBatch:
    """A batch whose work is queued on the device."""

    host_batch: _HostBatch
    wait_for_outputs: Callable[[], _DownloadedOutputs]


def _start_download(outputs: Mapping[_Recipient, Mapping[str, torch.Tensor]]) -> Callable[[], _DownloadedOutputs]:
    """Queue one download of all `outputs`, and return a function that waits for it."""
    tensors = {(recipient, name): tensor for recipient in outputs for name, tensor in outputs[recipient].items()}
    wait_for_arrays = start_download(tensors)
    recipients = list(outputs)

    def wait_for_outputs() -> _DownloadedOutputs:
        downloaded: _DownloadedOutputs = {recipient: {} for recipient in recipients}
        for (recipient, name), array in wait_for_arrays().items():
            downloaded[recipient][name] = array
        return downloaded

    return wait_for_outputs


class DeviceExecutor:
    """Computes batches on a GPU.

    Args:
        host_executor: Reads the batches, and generates the images that have no runner in `generators`.
        generators: The runner of each image set that is generated on the device.
        device_measures: The caches of the measures that run on the device. The others run in host threads.
        device: The torch device, such as `cuda:0`.
        batch_size: The number of rows to which every batch is padded.
    """

    def __init__(
        self,
        host_executor: HostExecutor,
        generators: Mapping[ImageSet, Runner],
        device_measures: Sequence[MeasureCache],
        device: str,
        batch_size: int,
    ) -> None:
        self._host_executor = host_executor
        self._generators = generators
        self._device_measures = device_measures
        self._device = device
        self._batch_size = batch_size

    def compute_batches(
        self, row_batches: Sequence[np.ndarray], worker_count: int
    ) -> Generator[BatchOutputs, None, None]:
        """Yield the new values of each batch of rows, in order.

        Reading runs ahead of the device and finishing behind it, so that the device always has work queued.
        """
        prefetch_count = worker_count + 1
        with (
            self._select_device(),
            closing(
                map_in_threads(self.read_batch, row_batches, worker_count, prefetch_count=prefetch_count)
            ) as host_batches,
        ):
            launched_batches = map(self.launch_batch, host_batches)
            yield from map_in_threads(self.finish_batch, launched_batches, worker_count, prefetch_count=prefetch_count)

    def read_batch(self, rows: np.ndarray) -> _HostBatch:
        """Read the inputs of `rows`, and pack them for the upload."""
        host_executor = self._host_executor
        padding = (0, self._batch_size - len(rows))
        pending_masks = {cache: np.pad(mask, padding) for cache, mask in host_executor.find_pending_rows(rows).items()}
        padded_rows = np.pad(rows, padding, "edge")
        inputs = host_executor.read_batch(padded_rows, pending_masks, self._generators)
        host_pending_masks = {
            cache: mask for cache, mask in pending_masks.items() if cache not in self._device_measures
        }
        host_image_masks = host_executor.find_required_images(host_pending_masks)
        download_indices = {
            images: np.flatnonzero(host_image_masks.get(images, ()))
            for images in host_executor.find_required_images(pending_masks)
            if images.name not in inputs.images
        }
        packed_inputs = _PackedInputs(inputs, download_indices, self._device)
        return _HostBatch(padded_rows, pending_masks, download_indices, inputs, packed_inputs)

    def launch_batch(self, host_batch: _HostBatch) -> _LaunchedBatch:
        """Queue all of a batch's work on the device, without waiting for any of it."""
        outputs: dict[_Recipient, dict[str, torch.Tensor]] = {}
        with DEVICE_LOCK, translate_out_of_memory_error(self._batch_size), torch.no_grad():
            batch, device_download_indices = host_batch.packed_inputs.upload_inputs()
            batch = batch.expand_targets()
            for images in host_batch.download_indices:
                start_time = time.perf_counter()
                # Besides the frames, these hold the statistics with which the model's `finish` validates them.
                outputs[images] = self._generators[images].launch(batch.images[ORIGINAL], batch.conditions)
                frames = outputs[images].pop(MAIN_OUTPUT)
                batch = batch.with_images(images.name, frames)
                # A slow network fills the device's queue, so its duration shows here without synchronizing.
                is_slow = time.perf_counter() - start_time > MIN_SECONDS_PER_IMAGE * self._batch_size
                # Only a slow model's images are worth downloading for the disk cache.
                if images.image_cache and is_slow:
                    outputs[images.image_cache] = {MAIN_OUTPUT: frames}
                if images in device_download_indices:
                    outputs[images][MAIN_OUTPUT] = frames[device_download_indices[images]]
            for cache in self._device_measures:
                if cache in host_batch.pending_masks:
                    outputs[cache] = cache.measure.launch_batch(batch)
            return _LaunchedBatch(host_batch, _start_download(outputs))

    def finish_batch(self, launched_batch: _LaunchedBatch) -> BatchOutputs:
        """Wait for a batch's outputs, and return its new values.

        A batch with NaN or infinite outputs is repeated in float32, since reduced precision may have overflowed.
        """
        try:
            return self._collect_values(launched_batch)
        except NonFiniteOutputError:
            with disable_optimizations(), self._select_device():
                return self._collect_values(self.launch_batch(launched_batch.host_batch))

    def _select_device(self) -> AbstractContextManager[object]:
        """Return a context in which this executor's GPU is the calling thread's current CUDA device."""
        return torch.cuda.device(self._device) if self._device.startswith("cuda") else nullcontext()

    def _collect_values(self, launched_batch: _LaunchedBatch) -> BatchOutputs:
        host_batch = launched_batch.host_batch
        outputs = launched_batch.wait_for_outputs()
        batch = self._finish_generated_images(host_batch, outputs)
        batch_outputs = []
        for cache, pending_mask in host_batch.pending_masks.items():
            if cache in self._device_measures:
                values = cache.measure.finish_batch(outputs[cache])[pending_mask]
            else:
                values = compute_pending_values(cache.measure, batch, pending_mask)
            batch_outputs.append(ComputedValues(cache, host_batch.rows[pending_mask], values))
        return batch_outputs

    def _finish_generated_images(self, host_batch: _HostBatch, outputs: _DownloadedOutputs) -> InferenceBatch:
        """Validate and cache the generated images, and return the host's batch with those that were downloaded."""
        batch = host_batch.inputs
        for images, download_indices in host_batch.download_indices.items():
            frames = self._generators[images].model.finish(outputs[images])
            if images.image_cache and images.image_cache in outputs:
                images.image_cache.store_images(host_batch.rows, outputs[images.image_cache][MAIN_OUTPUT])
            if len(download_indices):
                # A row that was not downloaded repeats a neighbour's image, so that all arrays keep the batch's length.
                frame_indices = np.searchsorted(download_indices, np.arange(self._batch_size))
                batch = batch.with_images(images.name, frames[frame_indices.clip(max=len(frames) - 1)])
        return batch
