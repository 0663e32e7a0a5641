"""Exact counts and order statistics of impostor scores, even if there are too many to hold in memory.

An impostor score is the cosine similarity of a probe and a gallery subject other than its own. The (probes, subjects)
matrix of these scores is read in blocks of rows, and each query makes one or two passes over the blocks. A probe is an
evaluated image, the gallery holds the enrolled subjects, and a genuine score compares a probe with its own subject.

A rank here is a score's position among all impostor scores, where 1 is the highest. An ordinal is a float32 value's
position among all float32 values, in ascending order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from m2fpa_bench.metrics.error_rates import RocCurve, count_scores_at_least, find_corner_scores

# Starts a new pass. Each block is the index of its first probe, and its float32 scores as (probes, subjects).
# Minus infinity marks a pair that is not an impostor comparison.
ScoreBlockSource = Callable[[], Iterable[tuple[int, np.ndarray]]]

# Below every cosine similarity and above minus infinity, so counting from it counts all impostor pairs.
_BELOW_ALL_SCORES = np.float32(-2)
# One pass of the radix selection determines 16 of a float32's 32 bits.
_RADIX = 2**16
_ORDINAL_OF_ZERO = 2**31
_MAX_FINITE_FLOAT32_BITS = 0x7F7FFFFF


def _convert_ordinals_to_float32(ordinals: np.ndarray) -> np.ndarray:
    """Map the integers from 0 to 2**32 - 1 to all float32 values, in ascending order.

    The ordinals that would be infinity or NaN give the largest finite magnitude.
    """
    signed_ordinals = ordinals.astype(np.int64) - _ORDINAL_OF_ZERO
    magnitudes = np.minimum(abs(signed_ordinals), _MAX_FINITE_FLOAT32_BITS).astype(np.uint32).view(np.float32)
    return np.where(signed_ordinals < 0, -magnitudes, magnitudes)


def _create_coarse_grid() -> np.ndarray:
    """Return, in ascending order, one float32 value for each setting of an ordinal's upper 16 bits."""
    return _convert_ordinals_to_float32(np.arange(_RADIX) * _RADIX)


class ImpostorScores:
    """Queries over a matrix of impostor scores.

    Args:
        read_blocks: Returns the blocks of the matrix, in order, each time that it is called.
        fits_in_memory: Whether to sort the blocks once and keep them, which makes repeated queries faster.
    """

    def __init__(self, read_blocks: ScoreBlockSource, fits_in_memory: bool) -> None:
        self._read_blocks = read_blocks
        self._sorted_blocks = list(self._iter_sorted_blocks()) if fits_in_memory else []

    def _iter_sorted_blocks(self) -> Iterator[np.ndarray]:
        for _, scores in self._read_blocks():
            yield np.sort(scores, axis=None)

    @cached_property
    def count(self) -> int:
        """The number of impostor pairs."""
        return int(self.count_at_least(np.array(_BELOW_ALL_SCORES)))

    def count_at_least(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the number of scores that are greater than or equal to each threshold, in the same shape."""
        counts = np.zeros(thresholds.shape, int)
        for sorted_scores in self._sorted_blocks or self._iter_sorted_blocks():
            counts += count_scores_at_least(sorted_scores, thresholds.astype(np.float32))
        return counts

    def find_kth_highest(self, ranks: Sequence[int]) -> np.ndarray:
        """Return the exact k-th highest score for each k in `ranks`, counted from 1.

        Unless all scores are in one sorted array, this is a radix selection in two passes. The first finds the upper
        16 bits of each score's ordinal, and the second finds the lower 16.
        """
        rank_array = np.array(ranks, int)
        if len(self._sorted_blocks) == 1:
            return self._sorted_blocks[0][-rank_array]
        rank_column = rank_array[:, None]
        upper_bits = (self.count_at_least(_create_coarse_grid()) >= rank_column).sum(axis=1) - 1
        candidates = _convert_ordinals_to_float32(upper_bits[:, None] * _RADIX + np.arange(_RADIX))
        lower_bits = (self.count_at_least(candidates) >= rank_column).sum(axis=1) - 1
        return candidates[np.arange(len(rank_array)), lower_bits]

    def estimate_kth_highest(self, ranks: np.ndarray) -> np.ndarray:
        """Approximate `find_kth_highest` for many ranks, in one pass and to about three significant digits.

        The result is exact if all scores are in one sorted array.
        """
        if len(self._sorted_blocks) == 1:
            return self.find_kth_highest(ranks.tolist())
        grid = _create_coarse_grid()
        # The counts descend, and `searchsorted` needs ascending values.
        return grid[np.searchsorted(-self.count_at_least(grid), -ranks, "right") - 1]

    def iter_pairs_above(self, threshold: float) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield, for each block, the probe indices, subject indices and scores of the pairs above `threshold`."""
        for first_probe_index, scores in self._read_blocks():
            flat_indices = np.flatnonzero(scores > np.float32(threshold))
            row_indices, subject_indices = np.divmod(flat_indices, scores.shape[1])
            yield first_probe_index + row_indices, subject_indices, scores[row_indices, subject_indices]

    def count_above_per_probe(self, thresholds: Sequence[float]) -> np.ndarray:
        """Return, as (thresholds, probes), how many of each probe's scores are strictly above each threshold."""
        block_counts = []
        for _, scores in self._read_blocks():
            block_counts.append([np.count_nonzero(scores > np.float32(threshold), axis=1) for threshold in thresholds])
        return np.concatenate(block_counts, axis=1)

    def compute_group_rocs(self, genuine_scores: np.ndarray, groupings: Sequence[np.ndarray]) -> list[list[RocCurve]]:
        """Compute the ROC curves of many groups of probes in one pass.

        Args:
            genuine_scores: (probes,), each probe's score against its own subject.
            groupings: Partitions of the probes. Each is a (probes,) array of group indices, counted from 0.

        Returns:
            For each grouping, the curve of each of its groups.
        """
        accumulators = [
            [_RocAccumulator(genuine_scores, group_indices == group) for group in range(group_indices.max() + 1)]
            for group_indices in groupings
        ]
        for first_probe_index, scores in self._read_blocks():
            for grouping_accumulators in accumulators:
                for accumulator in grouping_accumulators:
                    accumulator.add_block(first_probe_index, scores)
        return [
            [accumulator.to_curve() for accumulator in grouping_accumulators] for grouping_accumulators in accumulators
        ]


class _RocAccumulator:
    """Counts, block by block, the impostor scores of one group of probes that reach each corner of its ROC curve.

    The corners are the group's distinct genuine scores.
    """

    def __init__(self, genuine_scores: np.ndarray, is_in_group: np.ndarray) -> None:
        self._probe_indices = np.flatnonzero(is_in_group)
        self._genuine_scores = genuine_scores[self._probe_indices]
        # The extra first threshold counts all of the group's impostor pairs.
        self._thresholds = np.append(_BELOW_ALL_SCORES, find_corner_scores(self._genuine_scores))
        self._counts = np.zeros(len(self._thresholds), int)

    def add_block(self, first_probe_index: int, scores: np.ndarray) -> None:
        """Count those rows of a block that belong to the group."""
        start, end = np.searchsorted(self._probe_indices, [first_probe_index, first_probe_index + len(scores)])
        if start < end:
            group_scores = scores[self._probe_indices[start:end] - first_probe_index]
            self._counts += count_scores_at_least(np.sort(group_scores, axis=None), self._thresholds)

    def to_curve(self) -> RocCurve:
        return RocCurve.from_counts(self._genuine_scores, self._counts[1:], int(self._counts[0]))
