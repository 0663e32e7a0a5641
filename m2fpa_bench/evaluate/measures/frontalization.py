"""The measures that check a frontalizer, a model that turns faces to the frontal pose.

They catch three ways of scoring well without doing that: returning the input unchanged, returning faces that are not
frontal, and returning an average face. A row's *target* is the real frontal photograph of the same subject and scene.

A *scene* is one capture condition, such as one expression under one light. A *measure* computes one array per image. A
row is one image of the dataset that `prepare` wrote. *Frontality* is how frontal a face looks to a detector and a pose
estimator.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import override

import numpy as np
import pandas as pd

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.evaluate.measures.frontality import FrontalitySample
from m2fpa_bench.evaluate.measures.generation import GenerationMeasures, GenerationResults
from m2fpa_bench.inference.batch import ORIGINAL, TARGET, InferenceBatch
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measures import FrameResizer, ImageMetricMeasure, Measure
from m2fpa_bench.inference.model_set import LoadedModel
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.metrics.frontality import check_frontality
from m2fpa_bench.metrics.image_quality import L1, L1_MEAN_FACE, compute_l1
from m2fpa_bench.store.cache import get_or_compute
from m2fpa_bench.tasks import Selection


class _MeanFaceL1Measure(Measure):
    """The L1 error between `mean_face` and each target: the score of a model that ignores its input."""

    def __init__(self, mean_face: np.ndarray, targets: ImageSet, side: int) -> None:
        super().__init__("the mean face's L1", targets, [fingerprint.hash_bytes(np.ascontiguousarray(mean_face))])
        self._mean_face = FrameResizer(side)(mean_face[None])

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        return compute_l1(self._mean_face, batch.images[TARGET].astype(np.float32))[:, None]


def _compute_mean_training_face(crop_reader: CropReader, training_rows: pd.Index) -> np.ndarray | None:
    """Return the mean of the targets of `training_rows` through the cache, or None if they have no target."""
    target_rows = np.unique(crop_reader.target_rows[training_rows])
    target_rows = target_rows[target_rows >= 0]
    if not len(target_rows):
        return None
    key = fingerprint.hash_bytes(np.sort(crop_reader.input_hashes[target_rows]))
    return get_or_compute("mean training faces", key, lambda: crop_reader.prepared.compute_mean_face(target_rows))


class FrontalizationMeasures(GenerationMeasures):
    """Adds the change from the input, the frontality, and the L1 error of the mean training face.

    `training_rows` are the protocol's training rows. They give the mean face, unless the model holds its own.
    """

    def __init__(
        self,
        frontalizer: LoadedModel,
        selection: Selection,
        crop_reader: CropReader,
        displayed_rows: pd.Index,
        training_rows: pd.Index,
    ) -> None:
        super().__init__(frontalizer, selection, crop_reader, displayed_rows)
        # The change depends on the input too, so the hashes under which it is cached must cover the input.
        images_with_inputs = self.images.extend_row_hashes(crop_reader.input_hashes)
        self._change_measure = ImageMetricMeasure([L1], images_with_inputs, self._crop_side, reference_name=ORIGINAL)
        self._frontality_sample = FrontalitySample(selection, crop_reader, self.images)
        self.measures += [self._change_measure, *self._frontality_sample.measures]

        mean_face = getattr(frontalizer.model, "mean_face", None)
        if mean_face is None:
            mean_face = _compute_mean_training_face(crop_reader, training_rows)
        self._mean_face_measure: Measure | None = None
        if mean_face is not None:
            targets = crop_reader.create_target_images(self.images.row_mask)
            self._mean_face_measure = _MeanFaceL1Measure(mean_face, targets, self._crop_side)
            self.measures.append(self._mean_face_measure)

    @override
    def collect_results(self, values: Mapping[Measure, RowValues]) -> GenerationResults:
        results = super().collect_results(values)
        if self._mean_face_measure:
            mean_face_errors = values[self._mean_face_measure]
        else:
            # No row has a value: every index is -1.
            mean_face_errors = RowValues(np.empty((0, 1), np.float32), np.full(len(self.images.row_hashes), -1))
        frontality = self._frontality_sample.create_table(values)
        diagnostics = self._diagnose_outputs(values[self._change_measure], frontality)
        return replace(
            results,
            image_metrics={L1_MEAN_FACE.name: mean_face_errors},
            tables={"frontality": frontality},
            diagnostics=[*results.diagnostics, *diagnostics],
        )

    def _diagnose_outputs(self, changes: RowValues, frontality: pd.DataFrame) -> list[Diagnostic]:
        """Report what `changes`, each output's L1 distance from its input, and the `frontality` table reveal."""
        name = self._generator.display_name
        failure_count = len(self.images.failure_reasons)
        diagnostics = []
        if changes.unique_values.size and not changes.unique_values.any():
            diagnostics.append(create_diagnostic(Code.UNCHANGED_OUTPUTS, frontalizer=name))
        if failure_count:
            diagnostics.append(create_diagnostic(Code.GENERATION_FAILURES, frontalizer=name, count=failure_count))
        if frontality.face_found.isna().all():
            diagnostics.append(create_diagnostic(Code.FRONTALITY_WITHOUT_DETECTOR))
        return diagnostics + check_frontality(frontality, name)
