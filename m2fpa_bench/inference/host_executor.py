"""Computing a batch on the host: read the crops, generate the derived images, and run each measure.

A *measure* computes one array per image, and its `MeasureCache` knows which rows are *pending*, that is, not cached.
Only the images and conditions that some pending value depends on are read or generated.

The *host* is the CPU, as opposed to a GPU. A *prepared set* is the dataset of aligned face images (crops) that
`prepare` writes, and a *row* is one image in its index. *Derived images* are generated from the crops, for example by a
frontalizer. *Conditions* are a model's inputs besides the image: poses and landmarks.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from m2fpa_bench.inference.batch import ORIGINAL, InferenceBatch
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measure_cache import MeasureCache
from m2fpa_bench.inference.measures import Measure


class ComputedValues(NamedTuple):
    """One measure's new `values` (len(rows), ...) for some `rows` of the prepared set."""

    measure_cache: MeasureCache
    rows: np.ndarray
    values: np.ndarray


type BatchOutputs = list[ComputedValues]
# For each measure that has pending rows in a batch, a boolean mask of them, (batch size,).
type PendingRowMasks = dict[MeasureCache, np.ndarray]


def compute_pending_values(measure: Measure, batch: InferenceBatch, pending_mask: np.ndarray) -> np.ndarray:
    """Compute `measure` on the host, for the rows of `batch` in the boolean `pending_mask`."""
    return measure.compute_on_host(batch.select_arrays(measure.input_names).select_rows(pending_mask))


class HostExecutor:
    """Computes batches on the CPU, and reads them for a `DeviceExecutor`. Threads may share it.

    Args:
        crop_reader: Reads the crops.
        derived_images: The image sets that are generated from the crops. Those that no measure reads are dropped.
        measure_caches: The caches of the measures that have pending rows.
    """

    def __init__(
        self, crop_reader: CropReader, derived_images: Sequence[ImageSet], measure_caches: Sequence[MeasureCache]
    ) -> None:
        self._crop_reader = crop_reader
        self.measure_caches = measure_caches
        input_names = {name for cache in measure_caches for name in cache.measure.input_names}
        self.derived_images = [images for images in derived_images if images.name in input_names]

    def find_pending_rows(self, rows: np.ndarray) -> PendingRowMasks:
        """Return which of a batch's `rows` each measure has yet to compute."""
        masks = {cache: cache.pending_mask[rows] for cache in self.measure_caches}
        return {cache: mask for cache, mask in masks.items() if mask.any()}

    def find_required_images(self, pending_masks: PendingRowMasks) -> dict[ImageSet, np.ndarray]:
        """Return, for each derived image set that a pending value depends on, a boolean mask of the rows needed."""
        required_masks = {}
        for images in self.derived_images:
            masks = [mask for cache, mask in pending_masks.items() if images.name in cache.measure.input_names]
            if masks:
                required_masks[images] = np.any(masks, axis=0)
        return required_masks

    def read_batch(
        self, rows: np.ndarray, pending_masks: PendingRowMasks, device_images: Collection[ImageSet] = ()
    ) -> InferenceBatch:
        """Read or generate the inputs of the pending values.

        Args:
            rows: The batch's rows of the prepared set.
            pending_masks: Which of them each measure has to compute.
            device_images: The image sets that a GPU will generate. They are left out unless their images are cached.
        """
        required_masks = self.find_required_images(pending_masks)
        array_names = {name for cache in pending_masks for name in cache.measure.input_names}
        array_names.update(name for images in required_masks for name in images.needs)
        batch = self._crop_reader.read_batch(rows, array_names)
        for images, mask in required_masks.items():
            if images in device_images and not (images.image_cache and images.image_cache.has_rows(rows[mask])):
                continue
            inputs = batch.select_arrays((ORIGINAL, *images.needs)).select_rows(mask)
            frames = images.generate(inputs, rows[mask])
            # A row outside the mask repeats a neighbour's image, so that all arrays keep the batch's length.
            frame_indices = np.maximum(mask.cumsum() - 1, 0)
            batch = batch.with_images(images.name, frames[frame_indices])
        return batch

    def compute_batch(self, rows: np.ndarray) -> BatchOutputs:
        """Compute all pending values of `rows`."""
        pending_masks = self.find_pending_rows(rows)
        batch = self.read_batch(rows, pending_masks)
        return [
            ComputedValues(cache, rows[mask], compute_pending_values(cache.measure, batch, mask))
            for cache, mask in pending_masks.items()
        ]
