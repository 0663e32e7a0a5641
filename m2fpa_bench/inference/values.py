"""`RowValues`: one array, such as an embedding, for each row of a prepared set.

A prepared set is the dataset of aligned faces that `prepare` writes. A *row* is the position of an image in its index.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

# Limits the size of the float64 copies that `cosines` makes.
_COSINE_CHUNK_ROW_COUNT = 512
# Lets a zero vector be divided by its norm.
_MIN_NORM = 1e-30


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.vecdot(vectors, vectors)), _MIN_NORM)


def _compute_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(first, second) / (_compute_norms(first) * _compute_norms(second))


@dataclass(frozen=True)
class RowValues:
    """One array per row, stored once for rows whose images are identical. A row may have none.

    Attributes:
        unique_values: One array for each distinct image, (unique image count, ...). Images are compared by their
            hashes, so two of these arrays may still be equal. It is empty if no row has a value.
        slots: Each row's index into `unique_values`, or -1 if it has no value, (row count,).
        excused: The rows for which a missing value is not a failure. The `fused` scoring, which combines original and
            generated images, lists the rows that a frontalizer could not process, and scores their originals alone.
    """

    unique_values: np.ndarray
    slots: np.ndarray
    excused: Sequence[int] = ()

    @property
    def has_value(self) -> np.ndarray:
        """A boolean mask of the rows that have a value, (row count,)."""
        return self.slots >= 0

    def __getitem__(self, rows: np.ndarray | pd.Index) -> np.ndarray:
        """Return the values of `rows`, with zeros for a row that has none."""
        slots = self.slots[rows]
        values = self.unique_values[slots] if self.unique_values.size else np.zeros((len(slots), 1), np.float32)
        values[slots < 0] = 0
        return values

    def drop_zero_vectors(self) -> "RowValues":
        """Return a copy in which the rows whose vector is all zeros, the usual mark of a failure, have no value."""
        is_zero = np.append(~self.unique_values.any(axis=1), False)  # The last entry serves the slot -1.
        return replace(self, slots=np.where(is_zero[self.slots], -1, self.slots))

    def is_excused(self, rows: np.ndarray) -> np.ndarray:
        """Return a boolean mask of those `rows` that are listed in `excused`."""
        return np.isin(rows, self.excused)

    def get_values_or_nan(self, rows: np.ndarray | pd.Index) -> np.ndarray:
        """Return the vectors of `rows`, (len(rows), dimension), with NaN for a row that has none."""
        return np.where(self.has_value[rows, None], self[rows], np.nan)

    def get_unit_vectors(self, rows: np.ndarray | pd.Index) -> np.ndarray:
        """Return the L2-normalized vectors of `rows` in float64, with zeros for a row that has none."""
        vectors = self[rows].astype(np.float64)
        vectors /= _compute_norms(vectors)[:, None]
        return vectors

    def cosines(self, rows: np.ndarray, others: "RowValues", other_rows: np.ndarray) -> np.ndarray:
        """Compute the cosine similarity of `self[rows[i]]` and `others[other_rows[i]]` for every i.

        Returns:
            A float64 array (len(rows),), with NaN where either row has no value.
        """
        chunk_count = 1 + len(rows) // _COSINE_CHUNK_ROW_COUNT
        similarities = [
            _compute_cosines(self[rows[chunk]].astype(float), others[other_rows[chunk]].astype(float))
            for chunk in np.array_split(np.arange(len(rows)), chunk_count)
        ]
        has_both_values = self.has_value[rows] & others.has_value[other_rows]
        return np.where(has_both_values, np.concatenate(similarities), np.nan)
