"""The task class of identification, which connects the package's scoring and reporting to `evaluate`.

Each probe image is searched for in a gallery of enrolled subjects. Strangers are people who are not enrolled. A scoring
says which version of the images is compared, such as `original` or `generated`, and a method is one recognizer under
one scoring. A track is a sequence of frames of one person that counts as a single image.

A degraded probe was corrupted by `--degrade`, and a clean image was not. Closed-set ranks assume that a probe's subject
is enrolled. One-to-one rates treat each (probe, subject) pair as a verification, and open-set rates also count searches
for strangers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import override

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, report_items
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.results import result_directory
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.results.result import Result
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.common.predictions import ORIGINAL_SOURCE, Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.task import Scores, ScoresByMethod, Task
from m2fpa_bench.tasks.identification.discard import collect_probe_qualities, with_discard_curves
from m2fpa_bench.tasks.identification.duplicate_subjects import find_duplicate_subjects
from m2fpa_bench.tasks.identification.outcomes import compute_error_outcomes
from m2fpa_bench.tasks.identification.reporting.published import load_published_rank1
from m2fpa_bench.tasks.identification.reporting.sections import create_sections
from m2fpa_bench.tasks.identification.reporting.worst_probes import render_worst_probes
from m2fpa_bench.tasks.identification.scoring import score_all_methods, score_degraded_probes
from m2fpa_bench.tasks.identification.search import MEAN_TEMPLATE
from m2fpa_bench.tasks.identification.tracks import FRAMES_TABLE, create_frames_table, with_pooling_statistics

_MAX_STRANGER_EXAMPLES = 50
_MAX_DUPLICATE_SUBJECT_EXAMPLES = 10


class Identification(Task):
    """Closed-set ranks, one-to-one error rates and open-set error rates of probes against a gallery."""

    metrics = (RANK1,)
    failure_treatment = "counted as misses"
    supported_options: Sequence[str] = ("degrade", "quality")

    @override
    def select(self, prepared: PreparedDataset, protocol: Protocol, settings: EvaluationSettings) -> Selection:
        selection = super().select(prepared, protocol, settings)
        if settings.quality:
            collect_probe_qualities(selection)  # Raises for an invalid --quality now, and not after inference.
        return replace(selection, diagnostics=[*selection.diagnostics, *_describe_selection(selection)])

    @override
    def score(self, selection: Selection, predictions: Predictions) -> Iterator[tuple[str, str, Scores]]:
        scores_by_method = score_all_methods(selection, predictions, self.image_metrics)
        scores_by_method = with_discard_curves(selection, scores_by_method)
        scores_by_method = with_pooling_statistics(selection, predictions, scores_by_method)
        for (recognizer, scoring), scores in scores_by_method.items():
            yield recognizer, scoring, scores

    @override
    def diagnose(self, selection: Selection, predictions: Predictions, scores: ScoresByMethod) -> list[Diagnostic]:
        # Pairs of subject names that seem to belong to one person.
        name_pairs: list[tuple[str, str]] = []
        for (recognizer, scoring), method_scores in scores.items():
            if scoring == Scoring.ORIGINAL:
                embeddings = predictions.outputs[recognizer][ORIGINAL_SOURCE]
                name_pairs += find_duplicate_subjects(selection.gallery, embeddings, method_scores)
        descriptions = [" and ".join(pair) for pair in dict.fromkeys(name_pairs)]
        return report_items(Code.DUPLICATE_SUBJECTS, descriptions, max_examples=_MAX_DUPLICATE_SUBJECT_EXAMPLES)

    @override
    def create_shared_tables(
        self, selection: Selection, predictions: Predictions, scores: ScoresByMethod
    ) -> dict[str, pd.DataFrame]:
        if selection.tracks.empty:
            return {}
        return {FRAMES_TABLE: create_frames_table(selection, predictions.unpooled or predictions)}

    @override
    def score_degraded(
        self, selection: Selection, degraded: Predictions, clean: Predictions, scores: ScoresByMethod
    ) -> ScoresByMethod:
        return score_degraded_probes(selection, degraded, clean, scores)

    @override
    def compute_outcomes(self, entry: ReportEntry, probes: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
        return super().compute_outcomes(entry, probes) | compute_error_outcomes(entry, probes)

    @override
    def render_pictures(self, selection: Selection, result: Result) -> dict[str, bytes]:
        jpeg = render_worst_probes(selection, result)
        return {} if jpeg is None else {result_directory.WORST_PROBES_FILE: jpeg}

    @override
    def format_title(self, result: Result) -> str:
        subject_count = result.summary.data.subjects
        chance_percent = 100 / subject_count
        return f"{super().format_title(result)}, {subject_count:,} gallery subjects (chance: {chance_percent:.1f}%)"

    @override
    def sections(self, view: ReportView) -> list[Section]:
        return [*create_sections(view, self.image_metrics, self.failure_treatment), self.create_failure_section(view)]

    @override
    def create_csv_table(self, result: Result) -> tuple[str, pd.DataFrame]:
        return "rank1.csv", result.rank1

    @override
    def load_published_figures(self, view: ReportView) -> pd.DataFrame | None:
        return load_published_rank1(view)


def _describe_selection(selection: Selection) -> list[Diagnostic]:
    """Return the notes on how the metric values of `selection` must be interpreted."""
    strangers = selection.strangers
    conditions = {
        Code.DETECTOR_NOT_DEGRADED: bool(selection.settings.degradations),
        Code.MEAN_TEMPLATES: selection.settings.template == MEAN_TEMPLATE,
        Code.SINGLE_SUBJECT_GALLERY: selection.gallery.subject.nunique() == 1,
        Code.NO_STRANGERS: strangers.empty,
    }
    diagnostics = [create_diagnostic(code) for code, applies in conditions.items() if applies]
    return diagnostics + report_items(
        Code.STRANGERS,
        strangers.subject.unique(),
        max_examples=_MAX_STRANGER_EXAMPLES,
        image_count=len(strangers),
        failed_count=(strangers.failure != "").sum() or None,
    )
