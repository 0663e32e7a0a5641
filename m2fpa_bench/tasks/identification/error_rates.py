"""The thresholds and error rates of one recognizer's gallery search, as rows of `statistics.parquet`.

One-to-one rates treat each (probe, enrolled subject) pair as a verification. FMR is the proportion of impostor pairs
above the threshold, and FAR a target for it. FNMR is the proportion of genuine pairs that are not above it, TAR its
complement, and EER the rate at which FMR and FNMR are equal.

Open-set rates treat each probe as a search. A search is unmated if its person is not enrolled, and FPIR is the
proportion of those that return a match. FNIR is the proportion of mated searches whose subject is not both first and
accepted.

Throughout, `probe_table` has the columns of `GallerySearch.rank_probes` beside the probes' own, and `probe_groupings`
starts with the grouping `all`.

A grouping is one partition of the probes, such as by yaw. An operating point is a FAR, an FPIR or a threshold that the
user gave. At a FAR's safe threshold, the FMR on subjects outside this sample is at most that FAR, with 95% confidence.
FARs and FPIRs in `settings` are fractions, and the rates in the rows are in percent.
"""

from collections.abc import Mapping, Sequence
from math import comb

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import RocCurve, count_allowed_errors, format_insufficient_data_note, is_accepted
from m2fpa_bench.metrics.impostors import ImpostorScores
from m2fpa_bench.metrics.intervals import SubjectClusters
from m2fpa_bench.metrics.thresholds import (
    SubjectFalseMatches,
    compute_required_pair_count,
    compute_required_subject_count,
)
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.tasks.common.operating_points import (
    HISTOGRAM_EDGES,
    IMPOSTOR_PAIRS_NOUN,
    SAFE_FNMR,
    SAFE_THRESHOLD,
    OperatingPoint,
    create_curve_tables,
    create_eer_rows,
    create_far_rows,
    create_fmr_rows,
    create_points,
    create_tar_rows,
    create_threshold_row,
    create_user_threshold_rows,
    summarize_rejections,
)
from m2fpa_bench.tasks.common.statistics import Grouping, StatisticRows
from m2fpa_bench.tasks.identification.false_matches import count_false_matches_by_subject, estimate_fmr_by_group
from m2fpa_bench.tasks.identification.search import GallerySearch

FALSE_MATCHES_TABLE = "false_matches"


def get_genuine_scores(probe_table: pd.DataFrame) -> np.ndarray:
    """Return each probe's genuine score. A failed probe has minus infinity, which every threshold rejects."""
    return probe_table.genuine.fillna(-np.inf).to_numpy()


def get_rank1_scores(probe_table: pd.DataFrame) -> np.ndarray:
    """Return each probe's genuine score if its subject is ranked first, and otherwise minus infinity."""
    return np.where(probe_table.hit, probe_table.genuine, -np.inf)


def find_stored_thresholds(
    statistics: pd.DataFrame, points: Sequence[OperatingPoint], quantity: str = "threshold"
) -> dict[OperatingPoint, float]:
    """Return the threshold, or other `quantity`, of each of `points` for which `statistics` has one."""
    overall_values = statistics[statistics.by == "all"].set_index("metric").value.dropna()
    metric_names = {point: point.create_metric(quantity).name for point in points}
    return {point: overall_values[name] for point, name in metric_names.items() if name in overall_values}


def compute_one_to_one_statistics(
    search: GallerySearch,
    probe_table: pd.DataFrame,
    gallery: pd.DataFrame,
    probe_groupings: Sequence[Grouping],
    settings: EvaluationSettings,
) -> tuple[list[StatisticRows], dict[str, pd.DataFrame]]:
    """Compute the one-to-one error rates at the FARs and the user's thresholds in `settings`.

    A group's EER and TAR come from its own pairs. Its FNMR and FMR are at thresholds that all groups share.

    Returns:
        The statistics, and additional tables by name: the DET curve, the score histogram and the false matches.
    """
    genuine_scores = get_genuine_scores(probe_table)
    impostors = search.collect_impostor_scores()
    rocs_by_grouping = impostors.compute_group_rocs(
        genuine_scores, [grouping.group_indices for grouping in probe_groupings]
    )
    overall_roc = rocs_by_grouping[0][0]
    far_thresholds = _find_far_thresholds(impostors, overall_roc, settings.fars)

    # A design effect widens an interval by as much as false matches cluster in some subjects.
    eer_threshold = overall_roc.compute_eer()[1]
    tar_thresholds = [far_thresholds.get(far, np.inf) for far in settings.fars]
    eer_design_effect, *tar_design_effects = [
        probe_groupings[0].clusters.compute_design_effect(false_match_counts, search.impostor_pair_counts).item()
        for false_match_counts in impostors.count_above_per_probe([eer_threshold, *tar_thresholds])
    ]
    row_blocks = []
    for grouping, rocs in zip(probe_groupings, rocs_by_grouping, strict=True):
        row_blocks.append(create_eer_rows(grouping, genuine_scores, rocs, eer_design_effect))
        for far, design_effect in zip(settings.fars, tar_design_effects, strict=True):
            row_blocks.append(create_tar_rows(grouping, genuine_scores, rocs, far, design_effect))

    for threshold in settings.thresholds:
        row_blocks += create_user_threshold_rows(probe_groupings, genuine_scores, threshold)
    false_matches_by_far = count_false_matches_by_subject(search, impostors, far_thresholds)
    for far in settings.fars:
        row_blocks += create_far_rows(
            probe_groupings,
            genuine_scores,
            far,
            false_matches_by_far.get(far),
            no_threshold_note=format_insufficient_data_note(far, overall_roc.impostor_count, IMPOSTOR_PAIRS_NOUN),
            no_safe_threshold_note=_format_too_few_subjects_note(search, far),
        )
    thresholds = {OperatingPoint("threshold", threshold): threshold for threshold in settings.thresholds}
    thresholds |= {OperatingPoint("far", far): threshold for far, threshold in far_thresholds.items()}
    row_blocks += _compute_fmr_rows(search, impostors, thresholds, probe_groupings, probe_table, gallery)

    extras = create_curve_tables(overall_roc, genuine_scores, impostors.count_at_least(HISTOGRAM_EDGES))
    if false_matches_by_far:
        extras[FALSE_MATCHES_TABLE] = pd.concat(counts.to_table() for counts in false_matches_by_far.values())
    return row_blocks, extras


def compute_open_set_statistics(
    probe_table: pd.DataFrame,
    unmated_searches: pd.DataFrame,
    probe_groupings: Sequence[Grouping],
    settings: EvaluationSettings,
) -> list[StatisticRows]:
    """Compute FNIR and FPIR at the user's thresholds in `settings`, and the threshold and FNIR at each of its FPIRs.

    Args:
        probe_table: The mated searches.
        unmated_searches: A row for each, with its `subject` and its highest score as `impostor`, NaN if it failed.
        probe_groupings: The groupings of `probe_table`.
        settings: Supplies the operating points.
    """
    overall_grouping = probe_groupings[0]
    rank1_scores = get_rank1_scores(probe_table)
    unmated_searches = unmated_searches[unmated_searches.impostor.notna()]
    unmated_scores = unmated_searches.impostor.to_numpy()
    row_blocks = []
    for point in create_points("threshold", settings.thresholds):
        row_blocks += summarize_rejections(probe_groupings, point.create_metric("fnir"), rank1_scores, point.value)
        if len(unmated_scores):
            fpir = SubjectClusters(unmated_searches.subject).estimate_rate(
                100.0 * is_accepted(unmated_scores, point.value)
            )
            row_blocks.append(overall_grouping.create_rows(point.create_metric("fpir"), fpir))
    for point in create_points("fpir", settings.fpirs):
        note = format_insufficient_data_note(point.value, len(unmated_scores), "searches without a mate")
        false_matches = (
            None if note else SubjectFalseMatches.from_scores(point.value, unmated_scores, unmated_searches.subject)
        )
        threshold = false_matches.threshold if false_matches else np.nan
        row_blocks.append(create_threshold_row(overall_grouping, point, false_matches, note))
        row_blocks += summarize_rejections(probe_groupings, point.create_metric("fnir"), rank1_scores, threshold, note)
    return row_blocks


def compute_fixed_threshold_statistics(
    search: GallerySearch,
    probe_table: pd.DataFrame,
    gallery: pd.DataFrame,
    probe_groupings: Sequence[Grouping],
    settings: EvaluationSettings,
    reference_statistics: pd.DataFrame,
) -> list[StatisticRows]:
    """Compute FNMR, FMR and FNIR at the thresholds in `reference_statistics`, such as the undegraded images'."""
    user_points = create_points("threshold", settings.thresholds)
    one_to_one_points = [*user_points, *create_points("far", settings.fars)]
    open_set_points = [*user_points, *create_points("fpir", settings.fpirs)]
    genuine_scores = get_genuine_scores(probe_table)
    row_blocks = []
    for threshold_quantity, fnmr_quantity in (("threshold", "fnmr"), (SAFE_THRESHOLD, SAFE_FNMR)):
        thresholds = find_stored_thresholds(reference_statistics, one_to_one_points, threshold_quantity)
        for point, threshold in thresholds.items():
            row_blocks.append(probe_groupings[0].create_scalar_row(point.create_metric(threshold_quantity), threshold))
            fnmr_metric = point.create_metric(fnmr_quantity)
            row_blocks += summarize_rejections(probe_groupings, fnmr_metric, genuine_scores, threshold)

    thresholds = find_stored_thresholds(reference_statistics, one_to_one_points)
    impostors = search.collect_impostor_scores()
    row_blocks += _compute_fmr_rows(search, impostors, thresholds, probe_groupings, probe_table, gallery)

    rank1_scores = get_rank1_scores(probe_table)
    for point, threshold in find_stored_thresholds(reference_statistics, open_set_points).items():
        row_blocks += summarize_rejections(probe_groupings, point.create_metric("fnir"), rank1_scores, threshold)
    return row_blocks


def _find_far_thresholds(impostors: ImpostorScores, overall_roc: RocCurve, fars: Sequence[float]) -> dict[float, float]:
    """Return the threshold of each of `fars` that allows a false match: the highest impostor score that it rejects."""
    measurable_fars = [far for far in fars if count_allowed_errors(far, overall_roc.impostor_count)]
    if not measurable_fars:
        return {}
    # Positions from 1 among the impostor scores in descending order, not identification ranks.
    ranks = [count_allowed_errors(far, overall_roc.impostor_count) + 1 for far in measurable_fars]
    return dict(zip(measurable_fars, impostors.find_kth_highest(ranks).tolist(), strict=True))


def _compute_fmr_rows(
    search: GallerySearch,
    impostors: ImpostorScores,
    thresholds: Mapping[OperatingPoint, float],
    probe_groupings: Sequence[Grouping],
    probe_table: pd.DataFrame,
    gallery: pd.DataFrame,
) -> list[StatisticRows]:
    """Return the FMR of every group at each of `thresholds`."""
    estimates = estimate_fmr_by_group(
        search, impostors, list(thresholds.values()), probe_groupings, probe_table, gallery
    )
    return [
        create_fmr_rows(grouping, point, fmr)
        for point, point_estimates in zip(thresholds, estimates, strict=True)
        for grouping, fmr in zip(probe_groupings, point_estimates, strict=True)
    ]


def _format_too_few_subjects_note(search: GallerySearch, far: float) -> str:
    """Return why `far` has no safe threshold (one that holds on other people too), or an empty string if it has."""
    enrolled_count = len(search.subjects)
    probed_count = len(np.unique(search.true_subject_indices[search.is_scored]))
    # Two subjects who both lack probes are never compared.
    subject_pair_count = comb(enrolled_count, 2) - comb(enrolled_count - probed_count, 2)
    if subject_pair_count >= compute_required_pair_count(far):
        return ""
    return f"needs {compute_required_subject_count(far):,} people with probes; there are {probed_count:,}"
