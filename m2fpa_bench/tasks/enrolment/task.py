"""The task class of enrolment, which asks how many gallery images (views) of each person are worth enrolling.

It runs identification with one, three and five views on the same probes. Each of these is stored in the result's column
`scoring`, as `1-view` or `3-views-mean`. The suffix is the template, which combines a person's views by their highest
score (`max`) or by their `mean` embedding. A `view` argument is unrelated: it holds the rows that a report shows.
"""

from collections.abc import Iterator, Sequence
from typing import override

import pandas as pd

from m2fpa_bench.core.diagnostics import Diagnostic
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.result import Result
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.common.predictions import Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.task import Scores, ScoresByMethod
from m2fpa_bench.tasks.enrolment.pose_pairs import POSE_PAIRS_TABLE, create_pose_pairs_table
from m2fpa_bench.tasks.enrolment.reporting import create_sections
from m2fpa_bench.tasks.enrolment.scoring import score_configurations
from m2fpa_bench.tasks.enrolment.selection import enroll_several_views
from m2fpa_bench.tasks.identification import Identification
from m2fpa_bench.tasks.identification.search import MAX_TEMPLATE


class Enrolment(Identification):
    """Identification against galleries of one, three and five views of each person."""

    supported_options = ("quality",)

    @override
    def assign_models(
        self, protocol: Protocol, model: object, recognizers: Sequence[object]
    ) -> tuple[list[object], object]:
        if model is not None:
            raise UserError("Enrolment compares galleries of real photographs, so leave out --model.")
        return super().assign_models(protocol, model, recognizers)

    @override
    def select(self, prepared: PreparedDataset, protocol: Protocol, settings: EvaluationSettings) -> Selection:
        # Both templates are scored, so `--template` has no effect.
        settings = settings.model_copy(update={"template": MAX_TEMPLATE})
        return enroll_several_views(super().select(prepared, protocol, settings), protocol)

    @override
    def score(self, selection: Selection, predictions: Predictions) -> Iterator[tuple[str, str, Scores]]:
        return score_configurations(selection, predictions)

    @override
    def create_shared_tables(
        self, selection: Selection, predictions: Predictions, scores: ScoresByMethod
    ) -> dict[str, pd.DataFrame]:
        table = create_pose_pairs_table(selection, predictions, scores)
        return {} if table is None else {POSE_PAIRS_TABLE: table}

    @override
    def sections(self, view: ReportView) -> list[Section]:
        return [*create_sections(view), self.create_failure_section(view)]

    # The following parts of identification assume the protocol's own gallery, so they are turned off.

    @override
    def diagnose(self, selection: Selection, predictions: Predictions, scores: ScoresByMethod) -> list[Diagnostic]:
        return []

    @override
    def render_pictures(self, selection: Selection, result: Result) -> dict[str, bytes]:
        return {}

    @override
    def load_published_figures(self, view: ReportView) -> pd.DataFrame | None:
        return None
