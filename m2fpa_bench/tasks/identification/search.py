"""The search of a gallery of enrolled subjects for each probe image, by cosine similarity of embeddings.

A probe's genuine score is that with its own subject, and its impostor scores are those with all other subjects. A
stranger is a probe whose subject is not enrolled.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.impostors import ImpostorScores
from m2fpa_bench.metrics.ranks import compute_ranks
from m2fpa_bench.models.kinds import normalize_embeddings
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes

# The values of `--template`. A subject with several gallery images gets the highest of their scores, or the score of
# the mean of their unit embeddings.
MAX_TEMPLATE = "max"
MEAN_TEMPLATE = "mean"

# Up to this many impostor scores stay in memory. More are computed again, block by block, in each pass over them.
_MAX_CACHED_SCORE_COUNT = 32_000_000
_MIN_SCORES_PER_BLOCK = 4_000_000
# A pass looks up every genuine score once for each block, so blocks must grow with the probes to keep its time linear.
_BLOCK_SCORES_PER_PROBE = 8
# A batch is one matrix product. A small gallery counts as `_MIN_BATCH_WIDTH` images, which bounds a batch's probes.
_SCORES_PER_BATCH = 250_000
_MIN_BATCH_WIDTH = 256
_MIN_BATCH_PROBE_COUNT = 16


class GallerySearch:
    """The scores of all probes against all enrolled subjects.

    Args:
        comparisons: Each holds the probes' and the gallery's embeddings of one version of the images, such as the
            original or the frontalized ones. With several, a score is the mean over those in which the probe is not
            excused; it is excused from one for which a frontalizer could generate no face.
        gallery: The gallery images, with the column `subject`. The index holds their rows in the embeddings.
        probes: The probe images, likewise.
        template: `MAX_TEMPLATE` or `MEAN_TEMPLATE`.

    Attributes:
        comparisons: As given.
        subjects: The names of the enrolled subjects, sorted.
        true_subject_indices: For each probe, the index of its subject in `subjects`, or -1 for a stranger.
        is_scored: For each probe, whether it has the embeddings that it needs. If not, it has failed.
    """

    def __init__(
        self,
        comparisons: Sequence[GalleryAndProbes],
        gallery: pd.DataFrame,
        probes: pd.DataFrame,
        template: str = MAX_TEMPLATE,
    ) -> None:
        gallery = gallery.sort_values("subject", kind="stable")
        self.comparisons = comparisons
        self._probe_index = probes.index
        self._probe_rows = probes.index.to_numpy()
        # Each offset is the position of a subject's first image in the sorted gallery.
        self.subjects, self._subject_offsets = np.unique(gallery.subject.to_numpy(str), return_index=True)
        self.true_subject_indices = pd.Index(self.subjects).get_indexer(probes.subject)

        self._gallery_embeddings = [comparison.gallery.get_unit_vectors(gallery.index) for comparison in comparisons]
        if template == MEAN_TEMPLATE:
            self._gallery_embeddings = [
                normalize_embeddings(np.add.reduceat(embeddings, self._subject_offsets), "A template")
                for embeddings in self._gallery_embeddings
            ]

        # Both have the shape (comparisons, probes).
        is_excused = np.array([comparison.probes.is_excused(self._probe_rows) for comparison in comparisons])
        has_embedding = np.array([comparison.probes.has_value[self._probe_rows] for comparison in comparisons])
        self.is_scored = np.all(is_excused | has_embedding, axis=0)
        self._comparison_counts = (~is_excused).sum(axis=0)[:, None]
        self._cached_impostor_batches: list[np.ndarray] = []

    @property
    def impostor_pair_counts(self) -> np.ndarray:
        """The number of impostor scores of each probe, which is 0 for one that failed."""
        return self.is_scored * (len(self.subjects) - 1)

    def rank_probes(self) -> pd.DataFrame:
        """Search for every probe, and cache the impostor scores if they fit in memory.

        Returns:
            A table with the index of the probes and these columns, which are missing or empty for a failed probe:
            `rank` of the true subject, from 1; `hit`, whether that is 1; `match`, the subject ranked first; the
            `genuine` score; the highest `impostor` score; and `rival`, the subject who has that.
        """
        probe_count = len(self._probe_rows)
        ranks = np.zeros(probe_count, np.int32)
        rival_indices = np.zeros(probe_count, int)
        genuine_scores = np.zeros(probe_count)
        rival_scores = np.zeros(probe_count)
        should_cache = probe_count * len(self.subjects) <= _MAX_CACHED_SCORE_COUNT
        self._cached_impostor_batches = []
        for batch, scores in self._iter_score_batches(0, probe_count):
            genuine_scores[batch] = scores[np.arange(len(scores)), self.true_subject_indices[batch]]
            ranks[batch] = compute_ranks(scores, genuine_scores[batch])
            self._mask_non_impostor_scores(batch, scores)
            rival_indices[batch] = scores.argmax(axis=1)
            rival_scores[batch] = scores.max(axis=1)
            if should_cache:
                self._cached_impostor_batches.append(scores.astype(np.float32))

        is_hit = self.is_scored & (ranks == 1)
        match_indices = np.where(is_hit, self.true_subject_indices, rival_indices)
        has_rival = np.isfinite(rival_scores)
        columns = {
            "rank": pd.arrays.IntegerArray(ranks, ~self.is_scored),
            "hit": is_hit,
            "match": np.where(self.is_scored, self.subjects[match_indices], ""),
            "genuine": np.where(self.is_scored, genuine_scores, np.nan).astype(np.float32),
            "impostor": np.where(has_rival, rival_scores, np.nan).astype(np.float32),
            "rival": np.where(has_rival, self.subjects[rival_indices], ""),
        }
        return pd.DataFrame(columns, index=self._probe_index)

    def collect_impostor_scores(self) -> ImpostorScores:
        """Return all impostor scores. Call `rank_probes` first, or they are computed again in every pass."""
        if self._cached_impostor_batches:
            all_scores = np.concatenate(self._cached_impostor_batches)
            return ImpostorScores(lambda: [(0, all_scores)], fits_in_memory=True)
        return ImpostorScores(self._iter_impostor_blocks, fits_in_memory=False)

    def _iter_impostor_blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each block's first probe index, and its float32 impostor scores as (probes, subjects)."""
        probe_count = len(self._probe_rows)
        scores_per_block = max(_MIN_SCORES_PER_BLOCK, _BLOCK_SCORES_PER_PROBE * probe_count)
        block_size = max(1, scores_per_block // len(self.subjects))
        for start in range(0, probe_count, block_size):
            yield start, self._compute_impostor_block(start, min(probe_count, start + block_size))

    def _compute_impostor_block(self, start: int, stop: int) -> np.ndarray:
        score_batches = []
        for batch, scores in self._iter_score_batches(start, stop):
            self._mask_non_impostor_scores(batch, scores)
            score_batches.append(scores)
        return np.concatenate(score_batches, dtype=np.float32)

    def _iter_score_batches(self, start: int, stop: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the probes from `start` to `stop`, each with its float64 scores as (probes, subjects)."""
        # One template for each gallery image, or for each subject under `MEAN_TEMPLATE`.
        template_count = len(self._gallery_embeddings[0])
        batch_size = max(_MIN_BATCH_PROBE_COUNT, _SCORES_PER_BATCH // max(template_count, _MIN_BATCH_WIDTH))
        for batch_start in range(start, stop, batch_size):
            batch = slice(batch_start, min(batch_start + batch_size, stop))
            probe_rows = self._probe_rows[batch]
            scores = np.zeros((len(probe_rows), template_count))
            for comparison, gallery_embeddings in zip(self.comparisons, self._gallery_embeddings, strict=True):
                # If every probe failed, there is no embedding, and so no dimension to multiply over.
                if comparison.probes.unique_values.size:
                    scores += comparison.probes.get_unit_vectors(probe_rows) @ gallery_embeddings.T
            scores /= self._comparison_counts[batch]
            if template_count > len(self.subjects):
                scores = np.maximum.reduceat(scores, self._subject_offsets, axis=1)
            yield batch, scores

    def _mask_non_impostor_scores(self, batch: slice, scores: np.ndarray) -> None:
        """Set the genuine scores, and all scores of failed probes, to minus infinity in place."""
        true_subject_indices = self.true_subject_indices[batch]
        enrolled_probes = np.flatnonzero(true_subject_indices >= 0)
        scores[enrolled_probes, true_subject_indices[enrolled_probes]] = -np.inf
        scores[~self.is_scored[batch]] = -np.inf
