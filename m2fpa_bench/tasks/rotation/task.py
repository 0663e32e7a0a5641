"""The task class of face rotation.

A scene is a set of photographs of one person that were taken at one time from several directions. Each probe is one of
them that is not frontal. The model gets the scene's frontal image and the probe's pose, and the probe's own photograph
is the expected output. There is no gallery. The column `estimated` marks a pose that is a model's estimate and not a
label. A departure is a deviation from the published protocol.
"""

from collections.abc import Iterator, Sequence
from typing import override

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import create_diagnostic
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.metrics.image_quality import IDENTITY_SIMILARITY, L1, LPIPS, SSIM
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.common.predictions import Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.task import Scores, Task
from m2fpa_bench.tasks.rotation.reporting import create_sections
from m2fpa_bench.tasks.rotation.scoring import POSE_ERROR, REAL_POSE_ERROR, score_rotated_faces


class Rotation(Task):
    """Compares rotated faces with real photographs, in pixels, identity and pose."""

    metrics = (L1, SSIM, LPIPS, IDENTITY_SIMILARITY, POSE_ERROR, REAL_POSE_ERROR)
    image_metrics = (L1, SSIM)
    row_noun = "views"
    failure_treatment = "left out of the means"
    from_frontal = True

    @override
    def assign_models(
        self, protocol: Protocol, model: object, recognizers: Sequence[object]
    ) -> tuple[list[object], object]:
        if model is None:
            raise UserError(
                "Rotation needs a --model that turns faces: render3d, or a checkpoint of dr-gan or capg-gan."
            )
        return super().assign_models(protocol, model, recognizers)

    @override
    def select(self, prepared: PreparedDataset, protocol: Protocol, settings: EvaluationSettings) -> Selection:
        """Select the protocol's probes that have a labelled pose, and another, frontal image of the same scene."""
        if prepared.pairs is not None:
            raise UserError(
                f"{prepared.directory} holds pairs for verification, and no views of one scene. "
                "Use --task verification."
            )
        if settings.real_gallery or settings.thresholds or settings.own_thresholds or "fid" in settings.perceptual:
            raise UserError("Rotation has no gallery, so leave out --real-gallery, --threshold and --perceptual fid.")
        # The argument completes the error message for a dataset whose angles are only assumed.
        prepared.validate_angles_not_assumed("to turn faces to")
        split = prepared.create_split(protocol, settings.pitches)
        candidates = split.probes
        # The column `target` is the row of the frontal image of the same scene, or -1. Here that is the model's input.
        has_frontal_image = (candidates.target >= 0) & (candidates.target != candidates.index)
        probes = candidates[has_frontal_image & ~candidates.estimated].dropna(subset=["pitch", "yaw"])
        if probes.empty:
            raise UserError(
                f"Under the protocol {protocol.name}, no probe of {prepared.directory} has both a given pose and a "
                "frontal image of the same scene, so there is nothing to turn."
            )
        probes = _with_frontal_failures(probes, prepared)
        diagnostics = split.find_departures()
        unused_count = len(candidates) - len(probes)
        if unused_count:
            diagnostics.append(create_diagnostic(Code.PROBES_WITHOUT_SOURCE, count=unused_count))
        no_images = probes[:0]
        return Selection(
            prepared,
            settings,
            rows=probes,
            probes=probes,
            gallery=no_images,
            strangers=no_images,
            diagnostics=diagnostics,
        )

    @override
    def score(self, selection: Selection, predictions: Predictions) -> Iterator[tuple[str, str, Scores]]:
        return score_rotated_faces(selection, predictions, self.metrics)

    @override
    def sections(self, view: ReportView) -> list[Section]:
        return [*create_sections(view, self.metrics, self.failure_treatment), self.create_failure_section(view)]


def _with_frontal_failures(probes: pd.DataFrame, prepared: PreparedDataset) -> pd.DataFrame:
    """Return `probes`, where each one whose frontal image failed has failed too."""
    frontal_failures = prepared.index.failure.loc[probes.target]
    inherits_failure = (frontal_failures != "").to_numpy() & (probes.failure == "")
    reasons = "its frontal image: " + frontal_failures.to_numpy()
    return probes.assign(failure=probes.failure.mask(inherits_failure, reasons))
