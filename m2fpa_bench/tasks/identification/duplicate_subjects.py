"""Detection of one person who is listed under two subject names.

The scores between the two names count as impostor scores, and so raise every threshold. A table of searches has a row
for each image, with its `subject`, its best-scoring other subject (`rival`), and that score (`impostor`). A probe's
also has the score with its own subject (`genuine`), and that subject's `rank` from 1. Strangers are probes of subjects
who are not enrolled.
"""

from typing import NamedTuple

import pandas as pd

from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes
from m2fpa_bench.tasks.common.task import Scores
from m2fpa_bench.tasks.identification.scoring import STRANGERS_TABLE
from m2fpa_bench.tasks.identification.search import GallerySearch

_MIN_SUBJECT_COUNT = 4
# A recognizer that ranks the true subject first or second for a smaller fraction of the probes also confuses different
# people. Rank 2 counts because a duplicate name may take rank 1.
_MIN_RANK2_RATE = 0.85
# Converts a median absolute deviation to the standard deviation of a normal distribution.
_MAD_TO_STANDARD_DEVIATION = 1.48


class _OutlierCriterion(NamedTuple):
    """How far the median score between two names must exceed the probes' median `impostor` score.

    Attributes:
        min_gap_fraction: As a fraction of the gap between that median and the median genuine score.
        min_deviations: In standard deviations of the `impostor` scores. Both conditions must hold.
    """

    min_gap_fraction: float
    min_deviations: float


_PROBE_CRITERION = _OutlierCriterion(0.7, 3.5)
# Gallery images resemble each other more than probes resemble them, so this is stricter.
_GALLERY_CRITERION = _OutlierCriterion(0.85, 3.5)
# For two names that are each other's rival.
_MUTUAL_CRITERION = _OutlierCriterion(0.5, 5)


def find_duplicate_subjects(gallery: pd.DataFrame, embeddings: RowValues, scores: Scores) -> list[tuple[str, str]]:
    """Return the sorted pairs of names that seem to be one person. It is empty if the recognizer is too weak to tell.

    Args:
        gallery: The gallery images, which are also searched for among themselves.
        embeddings: One recognizer's embeddings of the original images.
        scores: That recognizer's tables, which hold the searches of the probes and the strangers.
    """
    gallery_search = GallerySearch([GalleryAndProbes(embeddings, embeddings)], gallery, gallery)
    gallery_searches = gallery_search.rank_probes().assign(subject=gallery.subject).dropna(subset="impostor")
    probe_searches = scores.probes.dropna(subset="impostor")
    stranger_searches = scores.extras.get(STRANGERS_TABLE, scores.probes[:0]).dropna(subset="impostor")
    if gallery_searches.subject.nunique() < _MIN_SUBJECT_COUNT or not _is_recognizer_reliable(probe_searches):
        return []

    pairs = _find_outlier_pairs(pd.concat([probe_searches, stranger_searches]), probe_searches, _PROBE_CRITERION)
    pairs |= _find_outlier_pairs(gallery_searches, probe_searches, _GALLERY_CRITERION)
    candidates = _find_outlier_pairs(probe_searches, probe_searches, _MUTUAL_CRITERION)
    pairs |= {(subject, rival) for subject, rival in candidates if (rival, subject) in candidates}
    return sorted({(min(pair), max(pair)) for pair in pairs})


def _is_recognizer_reliable(probe_searches: pd.DataFrame) -> bool:
    has_positive_gap = probe_searches.genuine.median() > probe_searches.impostor.median()
    return has_positive_gap and (probe_searches["rank"] <= 2).mean() >= _MIN_RANK2_RATE


def _find_outlier_pairs(
    searches: pd.DataFrame, probe_searches: pd.DataFrame, criterion: _OutlierCriterion
) -> set[tuple[str, str]]:
    """Return each (subject, rival) that occurs in at least half of the subject's `searches`, and meets `criterion`."""
    median_impostor_score = probe_searches.impostor.median()
    deviation = _MAD_TO_STANDARD_DEVIATION * (probe_searches.impostor - median_impostor_score).abs().median()
    gap = probe_searches.genuine.median() - median_impostor_score
    min_score = median_impostor_score + max(criterion.min_gap_fraction * gap, criterion.min_deviations * deviation)
    by_pair = searches.groupby(["subject", "rival"]).impostor.agg(["median", "size"])
    is_usual_rival = 2 * by_pair["size"] >= by_pair["size"].groupby(level=0).transform("sum")
    return set(by_pair.index[is_usual_rival & (by_pair["median"] > min_score)])
