"""The per-pair errors of a stored verification result, which `compare` tests for paired differences.

FNMR is the proportion of same-person pairs that are rejected, at the threshold for a target rate of false matches
(FAR). An entry is one recognizer and scoring of a result.

A pair's column `same` says whether it shows one person (genuine) or two (impostor), and `fold` is its cross-validation
fold. Its `score` is NaN if an image gave no face. An outcome is 100 for an error, 0 for none, and NaN for a pair of the
other kind.
"""

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import compute_rejections, create_operating_point_metric
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.metrics.thresholds import SubjectFalseMatches
from m2fpa_bench.results.reporting.view import ReportEntry
from m2fpa_bench.tasks.common.stored_thresholds import compute_user_threshold_outcomes, get_thresholds
from m2fpa_bench.tasks.verification.scoring import get_genuine_scores_by_pair


def compute_error_outcomes(entry: ReportEntry, pairs: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
    """Return FNMR at each FAR, and both errors at the user's threshold, as far as `entry` has them.

    The outcomes at a FAR also carry the scores and each fold's false matches, so that a test can include the
    uncertainty of the threshold. `pairs` are the entry's, in the same order as the other result's.
    """
    genuine_scores = get_genuine_scores_by_pair(pairs)
    impostor_pairs = pairs[~pairs.same & pairs.score.notna()]
    outcomes = {}
    for far, threshold in get_thresholds(entry, "far", entry.settings.fars).items():
        false_matches = SubjectFalseMatches.from_scores(far, impostor_pairs.score.to_numpy(), impostor_pairs.fold)
        outcomes[create_operating_point_metric("fnmr", "far", far)] = ProbeOutcomes(
            compute_rejections(genuine_scores, threshold), genuine_scores, false_matches
        )
    impostor_scores = np.where(pairs.same, np.nan, pairs.score.fillna(-np.inf))
    return outcomes | compute_user_threshold_outcomes(entry, genuine_scores, impostor_scores)
