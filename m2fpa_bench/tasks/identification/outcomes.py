"""The per-probe errors of a stored identification result, which `compare` tests for paired differences.

FNMR is the proportion of probes whose genuine score is rejected, at the threshold for a target rate of false matches
(FAR). FNIR is the proportion whose subject is not both first and accepted, at the threshold for a target rate of
matches among the searches for people who are not enrolled (FPIR). An entry is one recognizer and scoring of a result.

A probe's `genuine` score is that with its own subject, and `impostor` its highest with another. An outcome is 100 for
an error and otherwise 0.
"""

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import compute_rejections, create_operating_point_metric
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.metrics.thresholds import SubjectFalseMatches
from m2fpa_bench.results.reporting.view import ReportEntry
from m2fpa_bench.tasks.common.stored_thresholds import compute_user_threshold_outcomes, get_thresholds
from m2fpa_bench.tasks.identification.error_rates import FALSE_MATCHES_TABLE, get_genuine_scores, get_rank1_scores
from m2fpa_bench.tasks.identification.scoring import STRANGERS_TABLE


def compute_error_outcomes(entry: ReportEntry, probes: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
    """Return FNMR at each FAR, FNIR at each FPIR, and both errors at the user's threshold, as far as `entry` has them.

    The outcomes at a FAR or an FPIR also carry the scores and the false matches, so that a test can include the
    uncertainty of the threshold. `probes` are the entry's, in the order that pairs them with the other result's.
    """
    outcomes = _compute_fnmr_outcomes(entry, probes)
    if "impostor" in probes:  # Old results lack this column.
        outcomes |= _compute_fnir_outcomes(entry, probes)
        impostor_scores = probes.impostor.fillna(-np.inf).to_numpy()
        outcomes |= compute_user_threshold_outcomes(entry, get_genuine_scores(probes), impostor_scores)
    return outcomes


def _compute_fnmr_outcomes(entry: ReportEntry, probes: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
    table = entry.get_extra_table(FALSE_MATCHES_TABLE)
    outcomes = {}
    for far, threshold in get_thresholds(entry, "far", entry.settings.fars).items():
        scores = get_genuine_scores(probes)
        false_matches = None if table is None else SubjectFalseMatches.from_table(table[table.far == far])
        outcomes[create_operating_point_metric("fnmr", "far", far)] = ProbeOutcomes(
            compute_rejections(scores, threshold), scores, false_matches
        )
    return outcomes


def _compute_fnir_outcomes(entry: ReportEntry, probes: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
    strangers = entry.get_extra_table(STRANGERS_TABLE)
    # Strangers are probes of subjects who are not enrolled. Without any, each probe serves as one.
    unmated_searches = (probes if strangers is None else strangers).dropna(subset="impostor")
    outcomes = {}
    for fpir, threshold in get_thresholds(entry, "fpir", entry.settings.fpirs).items():
        scores = get_rank1_scores(probes)
        false_matches = SubjectFalseMatches.from_scores(
            fpir, unmated_searches.impostor.to_numpy(), unmated_searches.subject
        )
        outcomes[create_operating_point_metric("fnir", "fpir", fpir)] = ProbeOutcomes(
            compute_rejections(scores, threshold), scores, false_matches
        )
    return outcomes
