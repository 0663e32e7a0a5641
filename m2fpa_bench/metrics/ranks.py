"""Rank-k identification rates.

A probe, an image to identify, is compared with each subject of the gallery, the enrolled people. A higher score means
more similar. The probe's genuine score is the score against its own subject, and its rank is the position of that score
in descending order, counted from 1.
"""

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.metric import Metric

# Scores this close are a tie. It is far below the resolution of float32 embeddings, and above float64's rounding.
_TIE_TOLERANCE = 1e-12


def compute_ranks(scores: np.ndarray, genuine_scores: np.ndarray) -> np.ndarray:
    """Return the rank of each probe. A tie with another subject counts against the probe.

    A genuine score of NaN gives the rank 0, so the caller must handle it.

    Args:
        scores: (probes, subjects), including the genuine scores.
        genuine_scores: (probes,), each probe's score against its own subject.
    """
    return (scores >= genuine_scores[:, None] - _TIE_TOLERANCE).sum(axis=1)


def create_rank_metric(k: int) -> Metric:
    """Create the Rank-k metric: the percentage of probes whose rank is at most `k`. A missing rank is a miss."""

    def is_hit(probes: pd.DataFrame) -> np.ndarray:
        return probes["rank"].to_numpy(float, na_value=np.inf) <= k

    return Metric(f"rank{k}", f"Rank-{k}", "%", value_function=is_hit)


RANK1 = create_rank_metric(1)
