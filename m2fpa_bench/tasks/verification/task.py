"""The task class of verification on a list of image pairs.

The list has the paths `first` and `second`, whether they show the `same` person, and the pair's cross-validation
`fold`. The result has one row for each pair, where other tasks have one for each probe.

The prepared set is the face crops that `prepare` wrote, with the list. A departure is a deviation from the published
protocol.
"""

from collections.abc import Iterator
from typing import override

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.dataset.split import find_pair_departures
from m2fpa_bench.dataset.tree import get_lowercase_stem
from m2fpa_bench.metrics.error_rates import AUC
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.results.result import Result
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.common.predictions import Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.task import Scores, Task
from m2fpa_bench.tasks.verification import reporting
from m2fpa_bench.tasks.verification.outcomes import compute_error_outcomes
from m2fpa_bench.tasks.verification.scoring import ACCURACY, get_pair_list, score_all_methods

_POSE_BIN_DEGREES = 15


class Verification(Task):
    """Cross-validated accuracy and error rates on a list of pairs."""

    metrics = (ACCURACY, AUC)
    row_noun = "pairs"
    failure_treatment = "counted as errors"
    pairing_column = "fold"

    @override
    def select(self, prepared: PreparedDataset, protocol: Protocol, settings: EvaluationSettings) -> Selection:
        if prepared.pairs is None:
            raise UserError(f"{prepared.directory} holds no pairs, which verification needs. Choose another --task.")
        if settings.pitches:
            raise UserError("A list of pairs is scored whole, so leave out --pitch.")
        images = bin_poses(prepared.index, _POSE_BIN_DEGREES)
        no_images = images[:0]
        return Selection(
            prepared,
            settings,
            rows=images,
            probes=images,
            gallery=no_images,
            strangers=no_images,
            diagnostics=find_pair_departures(prepared.pairs, protocol),
        )

    @override
    def list_image_identifiers(self, selection: Selection, column: str) -> tuple[list[object], list[object]]:
        """Return an empty gallery, and the four columns of the pair list with image identifiers instead of paths."""
        images = selection.rows
        pairs = get_pair_list(selection)
        identifiers = images.subject + "/" + images.path.map(get_lowercase_stem) if column == "name" else images[column]
        identifiers_by_path = dict(zip(images.path, identifiers, strict=True))
        return [], [
            pairs["first"].map(identifiers_by_path).tolist(),
            pairs["second"].map(identifiers_by_path).tolist(),
            pairs.same.tolist(),
            pairs.fold.tolist(),
        ]

    @override
    def count_probes(self, selection: Selection) -> int:
        return len(get_pair_list(selection))

    @override
    def score(self, selection: Selection, predictions: Predictions) -> Iterator[tuple[str, str, Scores]]:
        return score_all_methods(selection, predictions)

    @override
    def compute_outcomes(self, entry: ReportEntry, probes: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
        return super().compute_outcomes(entry, probes) | compute_error_outcomes(entry, probes)

    @override
    def sections(self, view: ReportView) -> list[Section]:
        return [*reporting.create_sections(view, self.metrics, self.image_metrics), self.create_failure_section(view)]

    @override
    def label_failed_rows(self, failed_rows: pd.DataFrame) -> pd.DataFrame:
        return failed_rows.assign(path=failed_rows["first"] + " and " + failed_rows["second"], pitch=np.nan, yaw=np.nan)

    @override
    def create_csv_table(self, result: Result) -> tuple[str, pd.DataFrame]:
        return "verification.csv", reporting.create_summary_table(result)

    @override
    def load_published_figures(self, view: ReportView) -> pd.DataFrame | None:
        return reporting.load_published_lfw_figures(view)
