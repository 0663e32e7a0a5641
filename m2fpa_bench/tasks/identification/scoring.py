"""The tables of identification: one row for each probe, and the statistics over them.

A scoring says which version of the images is compared, such as `original` or `generated`, and a method is one
recognizer under one scoring. Strangers are people who are not enrolled in the gallery.

A method's `comparisons` are the embeddings of its probes and its gallery; the scoring `fused` has two sets, and
averages their similarities. One-to-one rates treat each (probe, subject) pair as a verification, and open-set rates
treat each probe as a search. Degraded probes were corrupted by `--degrade`, and clean images were not. A rank is the
position of a probe's subject among all subjects by score.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.metrics.image_quality import EXTERNALLY_COMPUTED_METRICS, FID, IDENTITY_SIMILARITY
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.ranks import create_rank_metric
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.runtime.pools import map_in_threads
from m2fpa_bench.runtime.ranks import get_cpu_count
from m2fpa_bench.tasks.common.predictions import (
    MISSING_OUTPUT_REASON,
    ORIGINAL_SOURCE,
    GalleryAndProbes,
    Predictions,
    ScoringInputs,
)
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.statistics import Grouping, create_groupings, create_statistics_table, summarize_metrics
from m2fpa_bench.tasks.common.task import Scores, ScoresByMethod
from m2fpa_bench.tasks.identification.error_rates import (
    compute_fixed_threshold_statistics,
    compute_one_to_one_statistics,
    compute_open_set_statistics,
)
from m2fpa_bench.tasks.identification.search import GallerySearch

STRANGERS_TABLE = "strangers"
_MAX_THREAD_COUNT = 6


def score_all_methods(
    selection: Selection, predictions: Predictions, image_metrics: Sequence[Metric]
) -> ScoresByMethod:
    """Apply `score_method` to every method.

    Methods run in threads, since most of the time goes to numpy's sorts and matrix products, which release the GIL.
    """
    probes = selection.probes
    probe_groupings = create_groupings(probes, probes.subject, selection.breakdowns)
    all_inputs = list(predictions.iter_scorings(selection.settings.real_gallery))
    validate_gallery_embeddings(selection.gallery, all_inputs)

    def score_inputs(inputs: ScoringInputs) -> tuple[tuple[str, str], Scores]:
        recognizer, scoring, comparisons = inputs
        search = GallerySearch(comparisons, selection.gallery, probes, selection.settings.template)
        scores = score_method(selection, predictions, probe_groupings, image_metrics, recognizer, scoring, search)
        return (recognizer, scoring), scores

    return dict(map_in_threads(score_inputs, all_inputs, min(get_cpu_count(), _MAX_THREAD_COUNT)))


def validate_gallery_embeddings(gallery: pd.DataFrame, all_inputs: Sequence[ScoringInputs]) -> None:
    """Raise a `UserError` if a method lacks the embedding of a gallery image."""
    for recognizer, scoring, comparisons in all_inputs:
        # For `fused`, the last comparison is that of the generated images. The scoring `original` checks the first.
        has_embedding = comparisons[-1].gallery.has_value[gallery.index]
        if has_embedding.all():
            continue
        message = (
            f"These gallery images are {MISSING_OUTPUT_REASON} ({recognizer}, {scoring}): "
            f"{format_truncated_list(gallery.path[~has_embedding])}. A zero vector counts as missing."
        )
        if scoring != Scoring.ORIGINAL:
            message += (
                " If the method leaves the gallery as it is, copy the gallery's exported crops into its directory."
            )
        raise UserError(message)


def score_method(
    selection: Selection,
    predictions: Predictions,
    probe_groupings: Sequence[Grouping],
    image_metrics: Sequence[Metric],
    recognizer: str,
    scoring: str,
    search: GallerySearch,
) -> Scores:
    """Compute the ranks, the image quality and the error rates of one method.

    Args:
        selection: The gallery, the probes, the strangers and the settings.
        predictions: Supplies image quality, and the reasons for missing embeddings.
        probe_groupings: The groupings of the probes to report by, with `all` first.
        image_metrics: The image metrics to summarize, where the scoring has values for them.
        recognizer: The recognizer's name.
        scoring: The scoring's name.
        search: This method's search of `selection.gallery` for `selection.probes`.
    """
    settings = selection.settings.with_method_thresholds(recognizer, scoring)
    probe_table = _create_probe_table(selection, predictions, search)
    if scoring in predictions.image_quality:
        probe_table = probe_table.assign(**_collect_image_quality(predictions, recognizer, scoring, selection.probes))

    probe_metrics = [*map(create_rank_metric, settings.ranks), *image_metrics, *EXTERNALLY_COMPUTED_METRICS]
    row_blocks = summarize_metrics(probe_groupings, probe_metrics, probe_table)
    if scoring in predictions.fid:
        row_blocks.append(probe_groupings[0].create_scalar_row(FID, predictions.fid[scoring]))
    one_to_one_rows, extras = compute_one_to_one_statistics(
        search, probe_table, selection.gallery, probe_groupings, settings
    )
    row_blocks += one_to_one_rows

    # Without strangers, each probe serves as one: its best impostor is the result of a search without its subject.
    unmated_searches = probe_table
    if len(selection.strangers):
        unmated_searches = _search_for_strangers(selection, search.comparisons, predictions)
        extras[STRANGERS_TABLE] = unmated_searches
    row_blocks += compute_open_set_statistics(probe_table, unmated_searches, probe_groupings, settings)
    return Scores(probe_table, create_statistics_table(row_blocks), extras)


def score_degraded_probes(
    selection: Selection, degraded: Predictions, clean: Predictions, clean_scores: ScoresByMethod
) -> ScoresByMethod:
    """Score the `degraded` probes against the `clean` gallery, at the thresholds in `clean_scores`."""
    probes = selection.probes
    probe_groupings = create_groupings(probes, probes.subject, selection.breakdowns)
    scores_by_method = {}
    for recognizer, scoring, comparisons in degraded.iter_scorings(selection.settings.real_gallery, clean):
        settings = selection.settings.with_method_thresholds(recognizer, scoring)
        search = GallerySearch(comparisons, selection.gallery, probes, settings.template)
        probe_table = _create_probe_table(selection, degraded, search)
        row_blocks = summarize_metrics(probe_groupings, map(create_rank_metric, settings.ranks), probe_table)
        clean_statistics = clean_scores[recognizer, scoring].statistics
        row_blocks += compute_fixed_threshold_statistics(
            search, probe_table, selection.gallery, probe_groupings, settings, clean_statistics
        )
        scores_by_method[recognizer, scoring] = Scores(probe_table, create_statistics_table(row_blocks))
    return scores_by_method


def _create_probe_table(selection: Selection, predictions: Predictions, search: GallerySearch) -> pd.DataFrame:
    return selection.create_result_rows(selection.probes, search.is_scored, predictions).assign(**search.rank_probes())


def _search_for_strangers(
    selection: Selection, comparisons: Sequence[GalleryAndProbes], predictions: Predictions
) -> pd.DataFrame:
    """Return a row for each stranger's image, with its highest score and the enrolled subject who has it."""
    search = GallerySearch(comparisons, selection.gallery, selection.strangers, selection.settings.template)
    table = selection.create_result_rows(selection.strangers, search.is_scored, predictions)
    return table.assign(**search.rank_probes()[["impostor", "rival"]])


def _collect_image_quality(
    predictions: Predictions, recognizer: str, source: str, probes: pd.DataFrame
) -> dict[str, np.ndarray]:
    """Return, by metric name, how near the image that `source` has for each probe is to the true frontal image."""
    probe_rows = probes.index.to_numpy()
    embeddings = predictions.outputs[recognizer]
    columns = {
        name: values.get_values_or_nan(probe_rows)[:, 0] for name, values in predictions.image_quality[source].items()
    }
    # `target` is the row of the true frontal image of the same subject and conditions.
    identity_cosines = embeddings[source].cosines(probe_rows, embeddings[ORIGINAL_SOURCE], probes.target.to_numpy())
    # Identity is reported for the same probes as the pixel metrics.
    is_unmeasured = np.isnan(next(iter(columns.values()), identity_cosines))
    return columns | {IDENTITY_SIMILARITY.name: np.where(is_unmeasured, np.nan, identity_cosines).astype(np.float32)}
