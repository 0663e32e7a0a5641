"""The values of one measure while they are being collected: from the disk cache, from batches and from other ranks.

A *measure* computes one array per image. A *rank* is one process of a torchrun job, which computes its *shard*: its
share of the rows (images) of the prepared set, the dataset that `prepare` writes.
"""

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.inference.measures import Measure
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.runtime.distributed import gather_from_ranks
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.store.cache import CacheEntry

# Increment it when a change to the image resampling, the networks or the measures alters what a cache holds.
_CACHE_VERSION = 4


class MeasureCache:
    """Reads a measure's cached values, and tracks which rows remain to be computed.

    Rows with identical images share one *slot* in the array of values, and only the first of them is computed.

    Args:
        measure: The measure.
        shard_mask: A boolean mask of the rows that this rank is responsible for, (row count,).

    Attributes:
        pending_mask: A boolean mask of the rows that this rank has yet to compute, (row count,).
    """

    def __init__(self, measure: Measure, shard_mask: np.ndarray) -> None:
        self.measure = measure
        row_count = len(measure.row_hashes)
        measured_rows = np.flatnonzero(measure.row_hashes != b"")
        slot_hashes, first_indices, slots = np.unique(
            measure.row_hashes[measured_rows], return_index=True, return_inverse=True
        )
        self._slot_hashes = slot_hashes
        self._slot_by_row = np.full(row_count, -1)
        self._slot_by_row[measured_rows] = slots
        self._first_row_by_slot = measured_rows[first_indices]
        self._shard_slots = np.flatnonzero(shard_mask[self._first_row_by_slot])
        self.pending_mask = np.zeros(row_count, bool)
        self.pending_mask[self._first_row_by_slot[self._shard_slots]] = True
        # It is allocated when the first values show their shape and dtype.
        self._values = np.empty((len(slot_hashes), 0), np.float32)
        self._entry: CacheEntry | None = None
        if measure.cache_key:
            self._entry = CacheEntry(fingerprint.hash_values(_CACHE_VERSION, measure.cache_key), measure.description)
            for indices, values in self._entry.find_items(slot_hashes[self._shard_slots]):
                self._fill_slots(self._shard_slots[indices], values)

    def add_values(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Store the computed `values` (len(rows), ...) of pending `rows`, in memory and in the disk cache."""
        slots = self._slot_by_row[rows]
        self._fill_slots(slots, values)
        if self._entry:
            self._entry.add_items(self._slot_hashes[slots], values)

    def close(self) -> None:
        """Write the values that are still buffered to the disk cache."""
        if self._entry:
            self._entry.close()

    def gather_values(self, ranks: RankInfo) -> RowValues:
        """Return the values of all rows. Every rank must call this, and only the first gets those of the others."""
        if ranks.world_size > 1:
            shard = (self._shard_slots, self._values[self._shard_slots])
            for slots, values in gather_from_ranks(shard, broadcast=False):
                if len(slots):
                    self._fill_slots(slots, values)
        return RowValues(self._values, self._slot_by_row)

    def _fill_slots(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Store `values` at `slots`, and mark those slots as no longer pending."""
        if not self._values.size:
            self._values = np.zeros((len(self._slot_hashes), *values.shape[1:]), values.dtype)
        self._values[slots] = values
        self.pending_mask[self._first_row_by_slot[slots]] = False
