"""Identification under each enrolment configuration: a number of gallery images (views) and their template.

FMR is the proportion of impostor scores above a threshold, and FAR is a target for it. Each configuration gets its own
threshold for each FAR. It also gets the FMR that it would have at the threshold of a single view, which shows what
happens if views are added and the threshold is left unchanged.

The template combines a person's views by their highest score or by their mean embedding. A configuration's name, such
as `3-views-max`, is stored as the result's `scoring`. `comparisons` holds one recognizer's embeddings.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from m2fpa_bench.metrics.error_rates import create_operating_point_metric
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.common.operating_points import OperatingPoint, create_points
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes, Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.statistics import Grouping, create_groupings, create_statistics_table
from m2fpa_bench.tasks.common.task import Scores
from m2fpa_bench.tasks.enrolment.configurations import CONFIGURATIONS_BY_SCORING, SINGLE_VIEW_SCORING
from m2fpa_bench.tasks.identification.discard import with_discard_curves
from m2fpa_bench.tasks.identification.error_rates import find_stored_thresholds
from m2fpa_bench.tasks.identification.scoring import score_method, validate_gallery_embeddings
from m2fpa_bench.tasks.identification.search import GallerySearch


def create_single_view_fmr_metric(far: float) -> Metric:
    """Return the metric of the FMR at the threshold that gives `far` with a single view."""
    return replace(
        create_operating_point_metric("fmr", "far", far),
        name=f"fmr_one_view@far={far:g}",
        label="FMR at one view's threshold",
    )


def score_configurations(selection: Selection, predictions: Predictions) -> Iterator[tuple[str, str, Scores]]:
    """Yield the recognizer, the configuration's name and the tables, for each configuration that the gallery allows.

    `selection.gallery` must have each subject's views in the order in which they are enrolled.
    """
    probe_groupings = create_groupings(selection.probes, selection.probes.subject, selection.breakdowns)
    all_inputs = list(predictions.iter_scorings(real_gallery=False))
    validate_gallery_embeddings(selection.gallery, all_inputs)
    for recognizer, _, comparisons in all_inputs:
        for scoring, scores in _score_recognizer(selection, predictions, probe_groupings, recognizer, comparisons):
            yield recognizer, scoring, scores


def _score_recognizer(
    selection: Selection,
    predictions: Predictions,
    probe_groupings: Sequence[Grouping],
    recognizer: str,
    comparisons: Sequence[GalleryAndProbes],
) -> Iterator[tuple[str, Scores]]:
    view_numbers = selection.gallery.groupby("subject").cumcount() + 1
    # Every configuration compares original images, so it takes the user's thresholds for those.
    original_scoring = Scoring.ORIGINAL.value
    settings = selection.settings.with_method_thresholds(recognizer, original_scoring)
    single_view_thresholds: dict[OperatingPoint, float] = {}
    for scoring, (view_count, template) in CONFIGURATIONS_BY_SCORING.items():  # The single view comes first.
        if view_count > view_numbers.max():
            continue
        gallery = selection.gallery[view_numbers <= view_count]
        enrolled = replace(selection, gallery=gallery, settings=settings.model_copy(update={"template": template}))
        search = GallerySearch(comparisons, gallery, selection.probes, template)
        scores = score_method(enrolled, predictions, probe_groupings, (), recognizer, scoring, search)
        if scoring == SINGLE_VIEW_SCORING:
            # Only the single view gets error-versus-discard curves. The key `method` selects the user's thresholds.
            method = (recognizer, original_scoring)
            scores = with_discard_curves(enrolled, {method: scores})[method]
            single_view_thresholds = find_stored_thresholds(scores.statistics, create_points("far", settings.fars))
        yield scoring, _with_single_view_fmr(scores, search, single_view_thresholds, probe_groupings[0])


def _with_single_view_fmr(
    scores: Scores, search: GallerySearch, thresholds: Mapping[OperatingPoint, float], overall_grouping: Grouping
) -> Scores:
    """Return `scores` with the overall FMR of `search` at each of the single view's `thresholds`."""
    if not thresholds:
        return scores
    counts_by_threshold = search.collect_impostor_scores().count_above_per_probe(list(thresholds.values()))
    row_blocks = []
    for point, false_match_counts in zip(thresholds, counts_by_threshold, strict=True):
        fmr = overall_grouping.clusters.estimate_rare_event_rate(false_match_counts, search.impostor_pair_counts)
        row_blocks.append(overall_grouping.create_rows(create_single_view_fmr_metric(point.value), fmr))
    statistics = pd.concat([scores.statistics, create_statistics_table(row_blocks)], ignore_index=True)
    return replace(scores, statistics=statistics)
