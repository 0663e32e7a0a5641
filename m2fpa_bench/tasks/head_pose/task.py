"""The task class of head pose estimation. It has no gallery: every tested image with a labelled pose is a probe.

A tested image is one of the protocol's gallery, probes or strangers (subjects who are not enrolled). A scene is a
subject's images that differ only in pose. The column `estimated` marks a pose that is a model's estimate and not a
label. A departure is a deviation from the published protocol.
"""

from collections.abc import Mapping, Sequence
from typing import override

import numpy as np

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.dataset.tracks import expand_to_track_frames
from m2fpa_bench.metrics.angles import ANGLE_ERROR, PITCH_ERROR, WITHIN_15_DEGREES, YAW_BIAS, YAW_ERROR
from m2fpa_bench.models import PoseEstimator
from m2fpa_bench.models.poses import SHIPPED_POSE_ESTIMATOR
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes, Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.task import ScoresByMethod, Task
from m2fpa_bench.tasks.head_pose.reporting import create_angle_section, with_separate_euler_table
from m2fpa_bench.tasks.head_pose.scoring import EULER_METRICS, diagnose_estimates, measure_pose_errors


class HeadPose(Task):
    """Scores a pose estimator against the labelled poses.

    Errors are measured against the camera's direction as seen from the head, without binning. Tables group them by the
    dataset's labels, binned as the protocol says.
    """

    metrics = (ANGLE_ERROR, YAW_ERROR, PITCH_ERROR, YAW_BIAS, WITHIN_15_DEGREES, *EULER_METRICS)
    label_columns = ("true_pitch", "true_yaw", "true_roll")
    model_kind = PoseEstimator
    model_column = "estimator"
    row_noun = "images"
    failure_treatment = "left out of the means"

    @override
    def assign_models(
        self, protocol: Protocol, model: object, recognizers: Sequence[object]
    ) -> tuple[list[object], object]:
        if recognizers:
            raise UserError("Head pose needs no --recognizer. Give the estimator as --model.")
        return [SHIPPED_POSE_ESTIMATOR if model is None else model], None

    @override
    def select(self, prepared: PreparedDataset, protocol: Protocol, settings: EvaluationSettings) -> Selection:
        """Select every tested image that has a labelled pose, including the gallery and the probes' frontal images."""
        # The argument completes the error message for a dataset whose angles are only assumed.
        prepared.validate_angles_not_assumed("to score against")
        split = prepared.create_split(protocol, settings.pitches)
        tested_images = prepared.index.loc[expand_to_track_frames(prepared.index, split.get_test_index())]
        # `target` is the row of the frontal image of the same scene, or -1.
        frontal_rows = tested_images.target[tested_images.target >= 0].unique()
        images = bin_poses(prepared.index, protocol.bin).loc[tested_images.index.union(frontal_rows)]
        if settings.pitches:
            images = images[images.pitch.isin(split.probes.pitch)]
        labelled_images = images[images.pitch.notna() & images.yaw.notna() & ~images.estimated]
        if labelled_images.empty:
            raise UserError(
                f"Under the protocol {protocol.name}, "
                f"no tested image of {prepared.directory} has a given yaw and pitch, "
                "so there is nothing to score against. `m2fpa-bench pose` labels images."
            )
        diagnostics = split.find_departures()
        unlabelled_count = len(images) - len(labelled_images)
        if unlabelled_count:
            diagnostics.append(create_diagnostic(Code.IMAGES_WITHOUT_POSE, count=unlabelled_count))
        no_images = labelled_images[:0]
        return Selection(
            prepared,
            settings,
            rows=labelled_images,
            probes=labelled_images,
            gallery=no_images,
            strangers=no_images,
            diagnostics=diagnostics,
        )

    @override
    def measure(self, selection: Selection, outputs: GalleryAndProbes) -> Mapping[str, np.ndarray]:
        return measure_pose_errors(selection, outputs.probes)

    @override
    def diagnose(self, selection: Selection, predictions: Predictions, scores: ScoresByMethod) -> list[Diagnostic]:
        diagnostics = []
        for inputs in predictions.iter_scorings(real_gallery=False):
            diagnostics += diagnose_estimates(selection, inputs.comparisons[0].probes)
        return diagnostics

    @override
    def sections(self, view: ReportView) -> list[Section]:
        overall_section, pose_section, failure_section = super().sections(view)
        return [
            with_separate_euler_table(overall_section, view, self.metrics),
            pose_section,
            create_angle_section(view),
            failure_section,
        ]
