"""The measures that every face generator gets, whether it frontalizes faces or rotates frontal ones.

A *measure* computes one array per image. An *image set* is one version of the images, such as the generated one. A
*row* is one image of the dataset that `prepare` wrote, and the *gallery* is the enrolled images.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.evaluate.generated_images import create_generated_images
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.measures import FrameMeasure, Measure
from m2fpa_bench.inference.model_set import LoadedModel
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.tasks import Selection


@dataclass(frozen=True)
class GenerationResults:
    """What was measured on the generated images. The defaults describe an evaluation without a generator.

    Attributes:
        displayed_faces: The pixels of the generated faces that the report shows.
        image_metrics: Further metrics of the generated images, by name.
        tables: Further tables of the result, by name.
        estimated_poses: The estimated pose of each image, by image set name.
        diagnostics: Notes and warnings about the generator.
    """

    displayed_faces: RowValues | None = None
    image_metrics: dict[str, RowValues] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    estimated_poses: dict[str, RowValues] = field(default_factory=dict)
    diagnostics: Sequence[Diagnostic] = ()


def _validate_gallery_generated(gallery: pd.DataFrame, failure_reasons: Mapping[int, str]) -> None:
    failures = [f"{path} ({failure_reasons[row]})" for row, path in gallery.path.items() if row in failure_reasons]
    if failures:
        raise UserError(
            f"No face can be generated from these gallery images: {format_truncated_list(failures)}. "
            "Enrol other photographs."
        )


class GenerationMeasures:
    """Describes a generator's images of the selected rows, and keeps those that the report shows.

    Args:
        generator: A network, or a directory of its outputs.
        selection: The task's rows.
        crop_reader: Reads the generator's inputs.
        displayed_rows: The rows whose generated faces the report shows.

    Attributes:
        images: The generated image set.
        measures: The measures to run. Subclasses append theirs.
        file_diagnostics: For a directory of outputs, notes about missing, extra and unreadable files.
        stored_images_hash: For a directory of outputs, a hash of the images that are used.

    Raises:
        UserError: If the generator reports that it cannot process a gallery image.
    """

    def __init__(
        self, generator: LoadedModel, selection: Selection, crop_reader: CropReader, displayed_rows: pd.Index
    ) -> None:
        self._generator = generator
        self._crop_side = selection.prepared.size
        generated = create_generated_images(generator, crop_reader, selection.rows.index)
        self.images = generated.images
        self.file_diagnostics = generated.diagnostics
        self.stored_images_hash = generated.stored_images_hash
        _validate_gallery_generated(selection.gallery, self.images.failure_reasons)
        displayed_mask = crop_reader.prepared.index.index.isin(displayed_rows)
        # The value of this measure is the image itself.
        self._displayed_faces_measure = FrameMeasure(self.images.select_rows(displayed_mask))
        self.measures: list[Measure] = [self._displayed_faces_measure]

    def collect_results(self, values: Mapping[Measure, RowValues]) -> GenerationResults:
        """Return the results, from the `values` of each measure."""
        model = self._generator.model
        diagnostics = []
        if model and model.size != self._crop_side and not model.input.get("any_size"):
            diagnostics.append(
                create_diagnostic(Code.CROPS_RESIZED, model=model.name, model_size=model.size, size=self._crop_side)
            )
        return GenerationResults(displayed_faces=values[self._displayed_faces_measure], diagnostics=diagnostics)
