"""A disk cache of arrays, keyed by content hashes.

The cache directory has one subdirectory for each entry, such as one recognizer's embeddings. An entry maps item keys,
such as the hashes of crops, to arrays. It is stored as chunks: immutable `.npz` files of `keys` and `values` with
unique names, so that concurrent runs can share it without locks. Whole entries are evicted, least recently used first.
"""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.files import write_atomically, write_text
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.user_directories import CACHE_ENTRY_PREFIX, get_cache_directory, get_cache_entry_directory

logger = get_logger(__name__)

_DESCRIPTION_FILE_NAME = "about.txt"
# The model backends store models that they converted to another file format as entries without a description file.
_DEFAULT_DESCRIPTION = "a converted model"
_DEFAULT_SIZE_LIMIT_GB = 20
# Buffered items are written as a chunk when either threshold is reached.
_FLUSH_SECONDS = 5
_FLUSH_BYTES = 2**25

_KeysAndValues = tuple[np.ndarray, np.ndarray]


def _read_chunk_array(chunk_path: Path, name: str) -> np.ndarray | None:
    """Return the array `name` of a chunk. A damaged chunk is deleted, and gives None."""
    try:
        with np.load(chunk_path) as chunk:
            return chunk[name]
    except Exception:  # The zip checksums detect damage, which surfaces as many types of exception.
        with suppress(OSError):
            chunk_path.unlink()
        return None


class CacheEntry:
    """Reads and writes one cache entry. Damage and write errors cause cache misses, never exceptions.

    Call `close` after the last `add_items`.

    Args:
        key: A hash of everything that determines the values, apart from the item keys.
        description: The text that `m2fpa-bench cache list` shows.
        flush_seconds: The interval after which buffered items are written.
    """

    def __init__(self, key: str, description: str, flush_seconds: float = _FLUSH_SECONDS) -> None:
        self._directory = get_cache_entry_directory(key)
        self._description = description
        self._flush_seconds = flush_seconds
        self._buffer: list[_KeysAndValues] = []
        self._buffered_bytes = 0
        self._last_flush_time = time.monotonic()
        self._is_writable = True
        self._writer = ThreadPoolExecutor(1)

    def iter_chunk_keys(self) -> Iterator[tuple[Path, np.ndarray]]:
        """Yield the path and the item keys of each intact chunk, and then mark the entry as recently used.

        A damaged chunk is deleted.
        """
        for chunk_path in sorted(self._directory.glob("chunk-*.npz")):
            keys = _read_chunk_array(chunk_path, "keys")
            if keys is not None:
                yield chunk_path, keys
        with suppress(OSError):
            os.utime(self._directory)

    def read_chunk_values(self, chunk_path: Path) -> np.ndarray | None:
        """Return a chunk's values in the order of its keys, or None if it is damaged or was evicted."""
        return _read_chunk_array(chunk_path, "values")

    def measure_disk_usage(self) -> int:
        """Return the entry's size on disk, in bytes."""
        return next((entry.size_bytes for entry in entries() if entry.directory == self._directory), 0)

    def clear(self) -> None:
        """Delete the entry from disk."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def find_items(self, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (indices into `keys`, their cached values) for each chunk that holds some of the distinct `keys`.

        Like `iter_chunk_keys`, it deletes damaged chunks, and marks the entry as recently used once it is exhausted.
        """
        if not len(keys):
            return
        sort_order = np.argsort(keys)
        sorted_keys = keys[sort_order]
        for chunk_path, chunk_keys in self.iter_chunk_keys():
            sorted_indices = np.searchsorted(sorted_keys, chunk_keys).clip(max=len(keys) - 1)
            is_requested = sorted_keys[sorted_indices] == chunk_keys
            if not is_requested.any():
                continue
            values = self.read_chunk_values(chunk_path)
            if values is not None:
                yield sort_order[sorted_indices[is_requested]], values[is_requested]

    def add_items(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Buffer `values`, (N, ...), under `keys`, (N,). A background thread writes the buffer when it is due."""
        self._buffer.append((keys, values))
        self._buffered_bytes += values.nbytes
        if self._buffered_bytes >= _FLUSH_BYTES or time.monotonic() - self._last_flush_time > self._flush_seconds:
            self._writer.submit(self._write_chunk, self._pop_buffer())

    def close(self) -> None:
        """Wait for the background writes, and write the remaining items."""
        self._writer.shutdown()
        self._write_chunk(self._pop_buffer())

    def _pop_buffer(self) -> list[_KeysAndValues]:
        batches = self._buffer
        self._buffer = []
        self._buffered_bytes = 0
        self._last_flush_time = time.monotonic()
        return batches

    def _write_chunk(self, batches: list[_KeysAndValues]) -> None:
        if not batches or not self._is_writable:
            return
        keys = np.concatenate([batch_keys for batch_keys, _ in batches])
        values = np.concatenate([batch_values for _, batch_values in batches])
        description_path = self._directory / _DESCRIPTION_FILE_NAME
        try:
            if not description_path.exists():
                write_text(description_path, self._description)
            with write_atomically(self._directory / f"chunk-{uuid.uuid4().hex}.npz") as temporary_path:
                np.savez(temporary_path, keys=keys, values=values)
        except OSError as error:
            self._is_writable = False
            logger.warning(
                f"Continuing without caching, since {get_cache_directory()} cannot be written: {error.strerror}. "
                "Set M2FPA_BENCH_CACHE to a writable directory."
            )


def get_or_compute(description: str, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return one cached array, computing and storing it on a cache miss.

    Args:
        description: What kind of array it is. Arrays with the same description share a cache entry.
        key: A hash, of 32 characters, of everything that determines the array.
        compute: Returns the array.
    """
    entry = CacheEntry(fingerprint.hash_values(description), description)
    keys = np.array([key], "S32")
    for _, values in entry.find_items(keys):
        return values[0]
    value = compute()
    entry.add_items(keys, value[None])
    entry.close()
    return value


@dataclass(frozen=True)
class CacheEntryInfo:
    """The directory, description and size on disk of a cache entry, and the Unix time of its last use."""

    directory: Path
    description: str
    size_bytes: int
    last_used_time: float


def entries() -> list[CacheEntryInfo]:
    """List the cache's entries, the most recently used first."""
    entry_infos = []
    for directory in get_cache_directory().glob(f"{CACHE_ENTRY_PREFIX}*"):
        with suppress(OSError):  # Another run may be removing the entry.
            description_path = directory / _DESCRIPTION_FILE_NAME
            description = _DEFAULT_DESCRIPTION
            if description_path.exists():
                description = description_path.read_text(encoding="utf-8", errors="replace")
            size_bytes = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
            entry_infos.append(CacheEntryInfo(directory, description, size_bytes, directory.stat().st_mtime))
    return sorted(entry_infos, key=lambda entry: -entry.last_used_time)


def get_size_limit() -> int:
    """Return the cache's size limit in bytes, which the environment variable M2FPA_BENCH_CACHE_GB sets."""
    gigabytes = os.environ.get("M2FPA_BENCH_CACHE_GB") or _DEFAULT_SIZE_LIMIT_GB
    try:
        return int(float(gigabytes) * 1e9)
    except (ValueError, OverflowError):
        raise UserError(f"M2FPA_BENCH_CACHE_GB must be a number of gigabytes, not {gigabytes!r}.") from None


def evict_entries(max_bytes: int) -> None:
    """Delete the least recently used entries until the others fit in `max_bytes`."""
    total_bytes = 0
    for entry in entries():
        total_bytes += entry.size_bytes
        if total_bytes > max_bytes:
            shutil.rmtree(entry.directory, ignore_errors=True)


def clear() -> None:
    """Delete every cache entry. Other files in the cache directory are kept."""
    for entry in entries():
        shutil.rmtree(entry.directory)
