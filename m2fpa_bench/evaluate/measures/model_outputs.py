"""The outputs of the scored models: recognizers' embeddings, or pose estimators' angles.

A *prepared set* is the dataset of aligned face images (crops) that `prepare` writes, and a *row* is one image in its
index. An *image set* is one version of those images. A row's *target* is the real photograph that a face generated from
it should resemble. A *measure* computes one array per image.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, report_items
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.inference.batch import ORIGINAL
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measures import Measure, ModelOutputMeasure
from m2fpa_bench.inference.model_set import LoadedModel
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.models.kinds import Recognizer
from m2fpa_bench.tasks import Selection


class ModelOutputMeasures:
    """Runs each model on each image set, or reads its outputs from a file.

    Args:
        models: The scored models.
        selection: The task's rows.
        crop_reader: Reads the clean or degraded crops.
        derived_images: The image sets that are generated from the crops, such as a frontalizer's.
        scored_mask: A boolean mask of the prepared set's rows that are scored.
        read_mask: The same with the further rows whose crops the models run on, namely the scored rows' targets.

    Raises:
        UserError: If there are derived images, and a model is a file of outputs.
    """

    def __init__(
        self,
        models: Sequence[LoadedModel],
        selection: Selection,
        crop_reader: CropReader,
        derived_images: Sequence[ImageSet],
        scored_mask: np.ndarray,
        read_mask: np.ndarray,
    ) -> None:
        self._model_names = [model.name for model in models]
        self._selection = selection
        self._stored_values: dict[str, RowValues] = {}
        self._file_diagnostics: list[Diagnostic] = []
        self.measures: list[ModelOutputMeasure] = []
        for model in models:
            if model.lazy_runner:
                inputs = crop_reader.create_input_images(read_mask, model.lazy_runner.model.needs)
                image_sets = [inputs]
                # If the model `needs` the input's pose or landmarks, the cache keys must cover those too.
                image_sets += [images.with_dependency(inputs) if inputs.needs else images for images in derived_images]
                # In the rotation task the input is the frontal image, so the real image at each pose is embedded too.
                if crop_reader.from_frontal:
                    image_sets.append(crop_reader.create_target_images(scored_mask))
                self.measures += [ModelOutputMeasure(model.lazy_runner, images) for images in image_sets]
            elif derived_images:
                raise UserError(
                    f"{model.name} is a file of outputs, so it cannot be given the {derived_images[0].name} images. "
                    "Give the model itself."
                )
            else:
                self._read_stored_outputs(model, crop_reader, scored_mask)

    def collect_results(
        self, values: Mapping[Measure, RowValues]
    ) -> tuple[dict[str, dict[str, RowValues]], list[Diagnostic]]:
        """Return the outputs by model name and image set name, and notes about missing or zero ones."""
        outputs: dict[str, dict[str, RowValues]] = {name: {} for name in self._model_names}
        for name, stored_values in self._stored_values.items():
            outputs[name][ORIGINAL] = stored_values
        diagnostics = list(self._file_diagnostics)
        for measure in self.measures:
            lazy_runner = measure.lazy_runner
            model_values = values[measure]
            # A network that returns zeros for every image has not failed. Its constant embedding ties with every
            # impostor, and so scores zero.
            if isinstance(lazy_runner.model, Recognizer) and model_values.unique_values.any():
                model_values, notes = self._drop_zero_embeddings(model_values, lazy_runner.name)
                diagnostics += notes
            outputs[lazy_runner.name][measure.image_set_name] = model_values
        return outputs, diagnostics

    def _read_stored_outputs(self, model: LoadedModel, crop_reader: CropReader, scored_mask: np.ndarray) -> None:
        assert model.stored_outputs
        values, file_notes = model.stored_outputs.read_values(
            crop_reader.prepared, scored_mask, crop_reader.export_suffix, **model.output_declaration
        )
        if model.stored_outputs.has_embeddings:
            values, zero_notes = self._drop_zero_embeddings(values, model.name)
            self._file_diagnostics += zero_notes
        self._file_diagnostics += file_notes
        self._stored_values[model.name] = values

    def _drop_zero_embeddings(self, embeddings: RowValues, model_name: str) -> tuple[RowValues, list[Diagnostic]]:
        """Return `embeddings` with each zero vector treated as a failed image, and a note if there are any."""
        rows = self._selection.rows
        valid_embeddings = embeddings.drop_zero_vectors()
        is_zero = (embeddings.has_value & ~valid_embeddings.has_value)[rows.index]
        return valid_embeddings, report_items(Code.ZERO_EMBEDDINGS, rows.path[is_zero], recognizer=model_name)
