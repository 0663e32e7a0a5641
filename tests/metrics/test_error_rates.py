"""ROC curves and impostor statistics against independent computations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from m2fpa_bench.metrics.error_rates import RocCurve, compute_auc
from m2fpa_bench.metrics.impostors import ImpostorScores

SEEDS = st.integers(0, 2**32 - 1)
# One decimal place gives many tied scores.
DECIMAL_PLACES = st.sampled_from([1, 6])
# 50 genuine scores, followed by 70 impostor scores.
IS_GENUINE = np.arange(120) < 50


def create_scores(seed, decimal_places):
    return np.round(np.random.default_rng(seed).normal(size=len(IS_GENUINE)) + IS_GENUINE, decimal_places)


@given(SEEDS, DECIMAL_PLACES)
def test_auc_matches_scikit_learn_with_ties(seed, decimal_places):
    scores = create_scores(seed, decimal_places)
    assert compute_auc(scores[IS_GENUINE], scores[~IS_GENUINE]) == pytest.approx(roc_auc_score(IS_GENUINE, scores))


@given(SEEDS, DECIMAL_PLACES)
def test_best_tar_matches_scikit_learn_with_ties(seed, decimal_places):
    scores = create_scores(seed, decimal_places)
    fars, tars, _ = roc_curve(IS_GENUINE, scores, drop_intermediate=False)
    curve = RocCurve.from_scores(scores[IS_GENUINE], scores[~IS_GENUINE])
    best_tar, _ = curve.find_best_tar(max_false_accepts=7)
    assert best_tar == pytest.approx(tars[fars <= 0.1].max())


@given(st.lists(st.floats(-1, 1, width=32), min_size=3, max_size=30), st.integers(1, 3))
def test_kth_highest_impostor_score_is_exact_across_blocks(scores, block_count):
    blocks = np.array_split(np.array([*scores, -np.inf], np.float32)[:, None], block_count)
    impostor_scores = ImpostorScores(lambda: enumerate(blocks), fits_in_memory=False)
    ranks = [1, len(scores) // 2, len(scores)]
    assert impostor_scores.count == len(scores)
    assert impostor_scores.find_kth_highest(ranks).tolist() == [sorted(scores)[-rank] for rank in ranks]
