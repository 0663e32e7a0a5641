"""The scores and statistics of a list of image pairs.

A genuine pair shows one person (its column `same` is true), and an impostor pair two people. For accuracy, each `fold`
is decided at the threshold that is best on the other folds. A pair with a failed image has no score: it counts as an
error, is never accepted, and adds no impostor score.

A pair's probe is its image that is further from frontal. It gives the pair its pose, and is the one that the scoring
`generated-probe` frontalizes. The other image is the reference. A row number is a position in the prepared set's index.

The prepared set is the face crops that `prepare` wrote. A scoring says which version of the images is compared. FAR is
a target rate of false matches, as a fraction; the rates in the statistics are in percent.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.dataset.reader import get_reader
from m2fpa_bench.dataset.samples import compute_degrees_from_frontal
from m2fpa_bench.metrics import error_rates
from m2fpa_bench.metrics.error_rates import (
    AUC,
    RocCurve,
    count_scores_at_least,
    format_insufficient_data_note,
    is_accepted,
)
from m2fpa_bench.metrics.intervals import Estimate, SubjectClusters, compute_t_quantile
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.thresholds import SubjectFalseMatches, compute_required_pair_count
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.tasks.common.operating_points import (
    HISTOGRAM_EDGES,
    IMPOSTOR_PAIRS_NOUN,
    OperatingPoint,
    create_curve_tables,
    create_eer_rows,
    create_far_rows,
    create_fmr_rows,
    create_tar_rows,
    create_user_threshold_rows,
)
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes, Predictions
from m2fpa_bench.tasks.common.selection import Selection, get_missing_output_reasons
from m2fpa_bench.tasks.common.statistics import Grouping, StatisticRows, create_groupings, create_statistics_table
from m2fpa_bench.tasks.common.task import Scores

ACCURACY = Metric("accuracy", "Accuracy", "%", digits=2, value_function=lambda pairs: pairs.hit)
STANDARD_ERROR = Metric("standard_error", "std. error", "points", None, 2)
# The factor by which correlation inflates the variance of a count. A list's impostor pairs are treated as independent.
_DESIGN_EFFECT = 1


def get_pair_list(selection: Selection) -> pd.DataFrame:
    """Return the prepared set's pairs, which `Verification.select` has checked to exist."""
    assert selection.prepared.pairs is not None
    return selection.prepared.pairs


def score_all_methods(selection: Selection, predictions: Predictions) -> Iterator[tuple[str, str, Scores]]:
    """Yield the recognizer, the scoring and the tables for every scoring of every recognizer."""
    images = selection.rows
    pairs = get_pair_list(selection)
    first_rows = pd.Index(images.path).get_indexer(pairs["first"])
    second_rows = pd.Index(images.path).get_indexer(pairs["second"])
    angles_from_frontal = compute_degrees_from_frontal(selection.prepared.index).to_numpy()
    is_first_probe = angles_from_frontal[first_rows] > angles_from_frontal[second_rows]
    probe_rows = np.where(is_first_probe, first_rows, second_rows)
    reference_rows = np.where(is_first_probe, second_rows, first_rows)
    pairs = pairs.assign(pitch=images.pitch.to_numpy()[probe_rows], yaw=images.yaw.to_numpy()[probe_rows])
    # A pair is identified by its images' concatenated hashes: those of their files (`photo`), and of their pixels.
    for hash_column in ("photo", "pixel_hash"):
        image_hashes = images[hash_column].to_numpy()
        pairs[hash_column] = image_hashes[first_rows] + image_hashes[second_rows]

    image_failures = images.failure.to_numpy()
    pair_failures = np.where(image_failures[first_rows] != "", image_failures[first_rows], image_failures[second_rows])
    # For a pair that lacks an embedding, the reason is that of an image from which the frontalizer could generate no
    # face (a declined one), if any.
    is_probe_declined = np.isin(probe_rows, list(predictions.declined))
    missing_reasons = get_missing_output_reasons(np.where(is_probe_declined, probe_rows, reference_rows), predictions)
    # Where the dataset names no people, each distinct first image counts as one subject.
    has_subject_names = get_reader(selection.prepared.manifest.dataset).has_subject_identities
    subjects = images.subject.iloc[first_rows] if has_subject_names else pairs["first"]

    for recognizer, scoring, comparisons in predictions.iter_scorings(selection.settings.real_gallery):
        table = verify_pairs(comparisons, probe_rows, reference_rows, pairs)
        table["failure"] = np.where(table.score.isna() & (pair_failures == ""), missing_reasons, pair_failures)
        statistics, extras = compute_pair_statistics(
            table, subjects, selection.settings.with_method_thresholds(recognizer, scoring)
        )
        yield recognizer, scoring, Scores(table, statistics, extras)


def verify_pairs(
    comparisons: Sequence[GalleryAndProbes], probe_rows: np.ndarray, reference_rows: np.ndarray, pairs: pd.DataFrame
) -> pd.DataFrame:
    """Return `pairs` with each one's `score`, its fold's `threshold`, and whether the decision is right (`hit`).

    Args:
        comparisons: The embeddings. With several, a score is the mean cosine over those in which neither image is
            excused; it is excused from one for which a frontalizer could generate no face.
        probe_rows: The row number of each pair's probe.
        reference_rows: The row number of each pair's reference.
        pairs: A table with the columns `same` and `fold`.
    """
    cosines = []
    is_counted = []
    for probe_embeddings, reference_embeddings in comparisons:
        cosines.append(probe_embeddings.cosines(probe_rows, reference_embeddings, reference_rows))
        is_counted.append(~(probe_embeddings.is_excused(probe_rows) | probe_embeddings.is_excused(reference_rows)))
    # Scores are rounded to float32, in which thresholds are compared everywhere.
    scores = np.mean(cosines, axis=0, where=np.array(is_counted)).astype(np.float32).astype(float)

    is_genuine = pairs.same.to_numpy()
    folds = pairs.fold.to_numpy()
    is_scored = ~np.isnan(scores)
    thresholds = np.full(len(pairs), np.inf)
    for fold in np.unique(folds):
        is_training_pair = is_scored & (folds != fold)
        if is_training_pair.any():
            thresholds[folds == fold] = _find_best_threshold(scores[is_training_pair], is_genuine[is_training_pair])
    return pairs.assign(score=scores, threshold=thresholds, hit=is_scored & ((scores > thresholds) == is_genuine))


def compute_pair_statistics(
    pairs: pd.DataFrame, subjects: pd.Series, settings: EvaluationSettings
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Compute accuracy and error rates, over all pairs and, where poses are known, by pose.

    Args:
        pairs: The output of `verify_pairs`, with `pitch` and `yaw`.
        subjects: The person whom each pair counts toward in confidence intervals.
        settings: Supplies the user's thresholds, and the target rates of false matches (FARs).

    Returns:
        The rows of `statistics.parquet`, and the tables of the DET curve and the score histogram by name.
    """
    pair_groupings = create_groupings(pairs, subjects)
    if pairs.yaw.isna().all():
        pair_groupings = pair_groupings[:1]
    overall_grouping, *pose_groupings = pair_groupings
    genuine_scores, impostor_scores = split_scores(pairs)
    genuine_scores_by_pair = get_genuine_scores_by_pair(pairs)
    roc = RocCurve.from_scores(genuine_scores, impostor_scores)

    row_blocks = _create_accuracy_rows(pairs, overall_grouping)
    row_blocks.append(
        overall_grouping.create_scalar_row(AUC, 100 * error_rates.compute_auc(genuine_scores, impostor_scores))
    )
    row_blocks.append(create_eer_rows(overall_grouping, genuine_scores_by_pair, [roc], _DESIGN_EFFECT))
    for far in settings.fars:
        row_blocks.append(create_tar_rows(overall_grouping, genuine_scores_by_pair, [roc], far, _DESIGN_EFFECT))
    row_blocks += [grouping.summarize_values(ACCURACY, ACCURACY.compute_values(pairs)) for grouping in pose_groupings]
    row_blocks += _create_threshold_rows(pairs, subjects, pair_groupings, settings)

    impostor_counts_from_edges = count_scores_at_least(np.sort(impostor_scores), HISTOGRAM_EDGES)
    return create_statistics_table(row_blocks), create_curve_tables(roc, genuine_scores, impostor_counts_from_edges)


def split_scores(pairs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the genuine pairs, with minus infinity for a failed one, and those of the impostor pairs."""
    return pairs.score[pairs.same].fillna(-np.inf).to_numpy(), pairs.score[~pairs.same].dropna().to_numpy()


def get_genuine_scores_by_pair(pairs: pd.DataFrame) -> np.ndarray:
    """Return one value for each pair: its score, minus infinity if it failed, or NaN if it is an impostor pair."""
    return np.where(pairs.same, pairs.score.fillna(-np.inf), np.nan)


def _find_best_threshold(scores: np.ndarray, is_genuine: np.ndarray) -> float:
    """Return the lowest threshold with the most correct decisions. It lies midway between two scores."""
    distinct_scores, score_indices = np.unique(scores, return_inverse=True)
    # Raising the threshold past a score gains its impostor pairs, and loses its genuine pairs.
    gains = np.concatenate([[0], np.cumsum(np.bincount(score_indices, np.where(is_genuine, -1, 1)))])
    thresholds = np.concatenate([[-np.inf], (distinct_scores[1:] + distinct_scores[:-1]) / 2, [np.inf]])
    return float(thresholds[gains.argmax()])


def _create_accuracy_rows(pairs: pd.DataFrame, overall_grouping: Grouping) -> list[StatisticRows]:
    """Return the mean accuracy of the folds and its standard error.

    The confidence interval is Student's over the folds, widened if necessary to the binomial one over the pairs.
    """
    fold_accuracies = 100 * pairs.groupby("fold").hit.mean()
    accuracy = fold_accuracies.mean()
    margin = compute_t_quantile(len(fold_accuracies)) * fold_accuracies.sem()
    binomial = SubjectClusters(np.arange(len(pairs))).estimate_rate(ACCURACY.compute_values(pairs))
    low = np.fmin(binomial.low, accuracy - margin).clip(0)
    high = np.fmax(binomial.high, accuracy + margin).clip(max=100)
    return [
        overall_grouping.create_rows(ACCURACY, Estimate(np.array([accuracy]), low, high)),
        overall_grouping.create_scalar_row(STANDARD_ERROR, fold_accuracies.sem()),
    ]


def _create_threshold_rows(
    pairs: pd.DataFrame, subjects: pd.Series, pair_groupings: Sequence[Grouping], settings: EvaluationSettings
) -> list[StatisticRows]:
    """Return the user's thresholds and those for each FAR, and every group's two error rates at them."""
    genuine_scores = get_genuine_scores_by_pair(pairs)
    scores = pairs.score.to_numpy()
    is_impostor = (~pairs.same & pairs.score.notna()).to_numpy()
    impostor_count = int(is_impostor.sum())
    row_blocks = []
    thresholds = {}
    for threshold in settings.thresholds:
        row_blocks += create_user_threshold_rows(pair_groupings, genuine_scores, threshold)
        thresholds[OperatingPoint("threshold", threshold)] = threshold
    for far in settings.fars:
        no_threshold_note = format_insufficient_data_note(far, impostor_count, IMPOSTOR_PAIRS_NOUN)
        false_matches = None
        if not no_threshold_note:
            false_matches = SubjectFalseMatches.from_scores(far, scores[is_impostor], subjects.to_numpy()[is_impostor])
            thresholds[OperatingPoint("far", far)] = false_matches.threshold
        no_safe_threshold_note = ""
        if impostor_count < compute_required_pair_count(far):
            no_safe_threshold_note = (
                f"needs {compute_required_pair_count(far):,} {IMPOSTOR_PAIRS_NOUN}; there are {impostor_count:,}"
            )
        row_blocks += create_far_rows(
            pair_groupings, genuine_scores, far, false_matches, no_threshold_note, no_safe_threshold_note
        )
    for point, threshold in thresholds.items():
        is_false_match = is_impostor & is_accepted(scores, threshold)
        for grouping in pair_groupings:
            fmr = grouping.clusters.estimate_rare_event_rate(is_false_match, is_impostor)
            row_blocks.append(create_fmr_rows(grouping, point, fmr))
    return row_blocks
