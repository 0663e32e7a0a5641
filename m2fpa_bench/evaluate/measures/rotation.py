"""The measures of a model that rotates a frontal face to a requested pose, which is the inverse of frontalization.

The built-in pose estimator measures the pose of each generated face. It also measures the frontal input and the
*target*, the real photograph at the requested pose, which show the estimator's own error. A *measure* computes one
array per image.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import override

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate.measures.generation import GenerationMeasures, GenerationResults
from m2fpa_bench.inference.batch import InferenceBatch
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measures import Measure
from m2fpa_bench.inference.model_set import LoadedModel
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.spec import resolve_model_spec
from m2fpa_bench.models.poses import SHIPPED_POSE_ESTIMATOR, estimate_poses_without_landmarks, get_shipped_pose_runner
from m2fpa_bench.tasks import Selection


class _EstimatedPoseMeasure(Measure):
    """Each image's pitch, yaw and roll in degrees."""

    def __init__(self, images: ImageSet) -> None:
        super().__init__(
            "estimated poses", images, ["estimated poses", resolve_model_spec(SHIPPED_POSE_ESTIMATOR).sha256]
        )

    @override
    def load_resources(self, engine: Engine) -> bool:
        get_shipped_pose_runner()  # Load it now, before any thread calls it.
        return False  # It does not run on a GPU.

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        return np.column_stack(estimate_poses_without_landmarks(batch.images[self.image_set_name]))


class RotationMeasures(GenerationMeasures):
    """Adds the estimated poses of the inputs, the generated faces and the targets."""

    def __init__(
        self, generator: LoadedModel, selection: Selection, crop_reader: CropReader, displayed_rows: pd.Index
    ) -> None:
        # `model` is None for a directory of precomputed images. `needs` names a model's inputs besides the image.
        if generator.model and "target_pose" not in generator.model.needs:
            raise UserError(
                f"{generator.display_name} makes only frontal faces. Give render3d, a checkpoint of dr-gan or "
                "capg-gan, or a model of your own that needs target_pose."
            )
        super().__init__(generator, selection, crop_reader, displayed_rows)
        row_mask = crop_reader.prepared.index.index.isin(selection.rows.index)
        image_sets = (
            crop_reader.create_input_images(row_mask),
            self.images,
            crop_reader.create_target_images(row_mask),
        )
        self._pose_measures = [_EstimatedPoseMeasure(images) for images in image_sets]
        self.measures += self._pose_measures

    @override
    def collect_results(self, values: Mapping[Measure, RowValues]) -> GenerationResults:
        estimated_poses = {measure.image_set_name: values[measure] for measure in self._pose_measures}
        return replace(super().collect_results(values), estimated_poses=estimated_poses)
