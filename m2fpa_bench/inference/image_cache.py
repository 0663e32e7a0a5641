"""A disk cache of the images that a slow frontalizer generates.

A frontalizer is a model that turns a face to the frontal pose. With its images cached, an interrupted run continues and
a new recognizer is scored without running it again. The images of a fast frontalizer are not worth the disk space.

A *row* is one image of the dataset. A *chunk* is one file of the cache, with many images. A model's *fingerprint* is a
key that changes whenever its behaviour does.
"""

import threading
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.logging import get_logger, warn_once
from m2fpa_bench.inference.batch import InferenceBatch
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.store import cache

logger = get_logger(__name__)

# Increment it when a change to the runners alters the faces that a model generates.
_CACHE_VERSION = 2
# An image is cached only if generating it took longer than this. Writing it takes about a hundredth as long.
MIN_SECONDS_PER_IMAGE = 0.01
_FLUSH_INTERVAL_SECONDS = 1
_MAX_LOADED_CHUNK_COUNT = 4
_MAX_VALIDATION_SAMPLE_COUNT = 64
# In grey levels. Rounding may differ between devices and batch sizes.
_PIXEL_TOLERANCE = 1

# Takes candidate rows and a maximum count. Returns a sample of those rows, and the model's inputs for them.
type SampleReader = Callable[[np.ndarray, int], tuple[np.ndarray, InferenceBatch]]


class _ImageLocation(NamedTuple):
    chunk_path: Path
    offset: int


class GeneratedImageCache:
    """Generates images through a cache that is read one chunk file at a time. It is thread-safe.

    Args:
        model_name: The model's name in messages.
        cache_key: A hash of the model and its settings.
        row_hashes: The hash of each row's input, under which its image is stored.
        run_model: Generates the uint8 images of a batch.
        read_validation_sample: For a model without a fingerprint, which may have changed in ways that `cache_key` does
            not cover. Its cached images are used only if it reproduces those of this sample. None skips that check.
    """

    def __init__(
        self,
        model_name: str,
        cache_key: str,
        row_hashes: np.ndarray,
        run_model: Callable[[InferenceBatch], np.ndarray],
        read_validation_sample: SampleReader | None,
    ) -> None:
        self._model_name = model_name
        self._row_hashes = row_hashes
        self._run_model = run_model
        self._read_validation_sample = read_validation_sample
        entry_key = fingerprint.hash_values(_CACHE_VERSION, cache_key)
        self._entry = cache.CacheEntry(entry_key, f"{model_name}, its faces", _FLUSH_INTERVAL_SECONDS)
        self._load_chunk = lru_cache(_MAX_LOADED_CHUNK_COUNT)(self._entry.read_chunk_values)
        self._locations: dict[bytes, _ImageLocation] | None = None
        self._lock = threading.RLock()
        self._cache_limit_bytes = cache.get_size_limit()
        self._free_bytes = 0
        self._bytes_since_trim = 0

    def has_rows(self, rows: np.ndarray) -> bool:
        """Return whether an earlier run cached the images of all `rows`."""
        return all(row_hash in self._get_locations() for row_hash in self._row_hashes[rows].tolist())

    def get_or_generate(self, batch: InferenceBatch, rows: np.ndarray) -> np.ndarray:
        """Return the images of `rows`. Those that are not cached are generated from their inputs in `batch`.

        New images are added to the cache only if the model took more than `MIN_SECONDS_PER_IMAGE` for each.
        """
        images = [self._read_image(row) for row in rows]
        missing_indices = np.flatnonzero([image is None for image in images])
        if not len(missing_indices):
            return np.array(images)
        is_all_missing = len(missing_indices) == len(rows)
        start_time = time.perf_counter()
        generated_images = self._run_model(batch if is_all_missing else batch.select_rows(missing_indices))
        if time.perf_counter() - start_time > MIN_SECONDS_PER_IMAGE * len(missing_indices):
            self.store_images(rows[missing_indices], generated_images)
        if is_all_missing:
            return generated_images
        for index, image in zip(missing_indices, generated_images, strict=True):
            images[index] = image
        return np.array(images)

    def store_images(self, rows: np.ndarray, images: np.ndarray) -> None:
        """Add those `images` of `rows` that are not yet cached, unless they exceed half of the cache's limit."""
        unique_hashes, first_indices = np.unique(self._row_hashes[rows], return_index=True)
        with self._lock:
            is_new = np.array([bool(key) and key not in self._get_locations() for key in unique_hashes.tolist()])
            if not is_new.any():
                return
            new_images = images[first_indices[is_new]]
            if new_images.nbytes > self._free_bytes:
                warn_once(
                    logger,
                    f"No more images of {self._model_name} are cached, since they fill half of M2FPA_BENCH_CACHE_GB. "
                    "Raise that limit to cache them all.",
                )
                return
            self._entry.add_items(unique_hashes[is_new], new_images)
            self._free_bytes -= new_images.nbytes
            self._bytes_since_trim += new_images.nbytes
            # After every 5% of the limit, trim to 90% of it, so that the cache never exceeds it in between.
            if self._bytes_since_trim > self._cache_limit_bytes // 20:
                self._bytes_since_trim = 0
                cache.evict_entries(self._cache_limit_bytes * 9 // 10)

    def close(self) -> None:
        """Write the pending images, and trim the cache to its size limit."""
        self._entry.close()
        if self._bytes_since_trim:
            cache.evict_entries(self._cache_limit_bytes)

    def _get_locations(self) -> dict[bytes, _ImageLocation]:
        """Return the locations of earlier runs' images by row hash. The first call lists and validates them.

        That call also deletes them if they fail the validation, and sets this process's share of the free space.
        """
        with self._lock:
            if self._locations is not None:
                return self._locations
            # It is assigned before the validation, which calls this method again.
            self._locations = {
                row_hash: _ImageLocation(chunk_path, offset)
                for chunk_path, row_hashes in self._entry.iter_chunk_keys()
                for offset, row_hash in enumerate(row_hashes.tolist())
            }
            if self._locations and not self._is_reproducible():
                self._entry.clear()
                self._locations = {}
            # Half of the limit is left for embeddings, which cost more time per byte to compute.
            used_bytes = self._entry.measure_disk_usage() if self._locations else 0
            self._free_bytes = (self._cache_limit_bytes // 2 - used_bytes) // RankInfo.from_environment().world_size
            return self._locations

    def _is_reproducible(self) -> bool:
        """Return whether the model still generates the cached images, as far as the validation sample shows."""
        if self._read_validation_sample is None:
            return True
        cached_rows = np.flatnonzero([row_hash in self._get_locations() for row_hash in self._row_hashes.tolist()])
        if not len(cached_rows):
            return False
        sample_rows, batch = self._read_validation_sample(cached_rows, _MAX_VALIDATION_SAMPLE_COUNT)
        for index, row in enumerate(sample_rows.tolist()):
            cached_image = self._read_image(row)
            (generated_image,) = self._run_model(batch.select_rows([index]))
            if cached_image is None or cached_image.shape != generated_image.shape:
                return False
            if abs(cached_image - generated_image.astype(int)).max() > _PIXEL_TOLERANCE:
                return False
        logger.info(
            f"Validated the image cache of model {self._model_name!r} on {len(sample_rows):,} samples. "
            "Set `fingerprint` to skip this check."
        )
        return True

    def _read_image(self, row: int) -> np.ndarray | None:
        """Return the cached image of `row`, or None if it has none or its chunk file is damaged."""
        location = self._get_locations().get(self._row_hashes[row])
        if location is None:
            return None
        chunk = self._load_chunk(location.chunk_path)
        return None if chunk is None else chunk[location.offset]
