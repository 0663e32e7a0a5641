"""The third stage of `evaluate`: run the models and the image metrics on the selected rows, in one cached pass.

A *measure* computes one array per image. Each class in `evaluate.measures` builds a group of them and afterwards
collects their values. This module passes all groups to `run_measures` together, so that each image is read once.

Besides the original crops, the models run on *derived images*: those of the task's own sources, and a frontalizer's.
A row's *target* is the real photograph that a derived image should resemble.

A *source* is an image transformation that a task declares, such as added noise. A *scoring* says which images are
embedded, such as `original`. *Clean* images have no degradation, such as blur. A *rank* is one process of a torchrun
job. The masks are boolean arrays over all rows (images) of the dataset that `prepare` wrote.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.dataset.samples import RESERVED_COLUMNS
from m2fpa_bench.dataset.tracks import expand_to_track_frames
from m2fpa_bench.degrade import Degradation
from m2fpa_bench.evaluate.generated_images import create_generated_images
from m2fpa_bench.evaluate.measures.frontalization import FrontalizationMeasures
from m2fpa_bench.evaluate.measures.generation import GenerationMeasures, GenerationResults
from m2fpa_bench.evaluate.measures.image_quality import ImageQualityMeasures
from m2fpa_bench.evaluate.measures.model_outputs import ModelOutputMeasures
from m2fpa_bench.evaluate.measures.rotation import RotationMeasures
from m2fpa_bench.evaluate.plan import EvaluationPlan
from m2fpa_bench.inference.batch import TARGET
from m2fpa_bench.inference.crop_reader import CropReader, DegradedCropReader
from m2fpa_bench.inference.pipeline import run_measures
from m2fpa_bench.models.interface import EXTRA_INPUT_NAMES
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.tasks import Predictions, Task

# A source's name becomes that of a scoring, and of its images in a batch.
_RESERVED_SOURCE_NAMES = (*Scoring, TARGET, "targets", *EXTRA_INPUT_NAMES)
# An image metric's name becomes that of a column in the result.
_RESERVED_METRIC_NAMES = {"path", "subject", "pitch", "yaw", *RESERVED_COLUMNS} - {
    metric.name for metric in Task.image_metrics
}


@dataclass(frozen=True)
class InferenceOutputs:
    """The outcome of one pass over the images.

    Attributes:
        predictions: The models' outputs and the image metrics. In a torchrun job, only the first rank has them all.
        diagnostics: The notes and warnings of this pass.
        stored_images_hash: If the frontalizer is a directory of images, a hash of those that this pass used.
    """

    predictions: Predictions
    diagnostics: Sequence[Diagnostic]
    stored_images_hash: str | None


def _validate_unique_names(noun: str, names: Sequence[str], reserved_names: Collection[str]) -> None:
    conflicting_names = {name for name in names if name in reserved_names or names.count(name) > 1}
    if conflicting_names:
        raise UserError(
            f"Each {noun} needs a name of its own, and {format_truncated_list(sorted(conflicting_names))} is taken."
        )


def _validate_task_names(task: Task, breakdown_columns: Sequence[str]) -> None:
    _validate_unique_names("source", [source.name for source in task.sources], _RESERVED_SOURCE_NAMES)
    metric_names = [metric.name for metric in task.image_metrics]
    _validate_unique_names("image metric", metric_names, [*_RESERVED_METRIC_NAMES, *breakdown_columns])


def _describe_sources(task: Task) -> list[Diagnostic]:
    return [
        create_diagnostic(Code.SOURCE_SETTINGS, source=source.name, settings=str(source.recorded_settings))
        for source in task.sources
    ]


def _create_generation_measures(plan: EvaluationPlan, crop_reader: CropReader) -> GenerationMeasures | None:
    """Return the generated images with their measures, or None if the evaluation has no model that generates any."""
    generator = plan.models.frontalizer
    if generator is None:
        return None
    displayed_rows = plan.displayed_rows.index
    # Such a task rotates frontal faces to other poses, so its `frontalizer` does the inverse of frontalization.
    if plan.task.from_frontal:
        return RotationMeasures(generator, plan.selection, crop_reader, displayed_rows)
    has_training_split = plan.protocol.train is not None and plan.prepared.pairs is None
    training_rows = plan.prepared.create_split(plan.protocol).train if has_training_split else plan.prepared.index[:0]
    return FrontalizationMeasures(generator, plan.selection, crop_reader, displayed_rows, training_rows.index)


def run_inference(plan: EvaluationPlan) -> InferenceOutputs:
    """Compute all that the task scores on the clean images. Every rank of a torchrun job must make this call."""
    task = plan.task
    selection = plan.selection
    crop_reader = CropReader(plan.prepared, task.from_frontal)
    generation = _create_generation_measures(plan, crop_reader)
    _validate_task_names(task, selection.breakdowns)

    scored_mask = crop_reader.create_input_mask(selection.rows.index)
    derived_images = [crop_reader.create_transformed_images(source, scored_mask) for source in task.sources]
    if generation:
        derived_images.append(generation.images)
    # Derived images are compared with their targets, so those are read too, even if they are not scored.
    paired_mask = scored_mask & (crop_reader.target_rows >= 0) if derived_images else np.zeros_like(scored_mask)
    read_mask = scored_mask.copy()
    read_mask[crop_reader.target_rows[paired_mask]] = True

    model_outputs = ModelOutputMeasures(
        plan.models.scored_models, selection, crop_reader, derived_images, scored_mask, read_mask
    )
    compared_images = [crop_reader.create_input_images(read_mask), *derived_images] if derived_images else []
    image_quality = ImageQualityMeasures(
        task.image_metrics, plan.request.perceptual_weights, selection, crop_reader, compared_images, paired_mask
    )
    measures = [*model_outputs.measures, *image_quality.measures, *(generation.measures if generation else ())]
    values = run_measures(crop_reader, derived_images, measures, plan.request.engine, plan.batch_config)

    outputs, output_diagnostics = model_outputs.collect_results(values)
    if not RankInfo.from_environment().is_main:
        return InferenceOutputs(Predictions(outputs), (), None)
    generation_results = generation.collect_results(values) if generation else GenerationResults()
    quality_results = image_quality.collect_results(values, generation_results.image_metrics)
    predictions = Predictions(
        outputs,
        image_quality=quality_results.image_metrics,
        fid=quality_results.fid,
        faces=generation_results.displayed_faces,
        extras=generation_results.tables,
        declined=generation.images.failure_reasons if generation else {},
        poses=generation_results.estimated_poses,
    )
    diagnostics = (
        *(generation.file_diagnostics if generation else ()),
        *_describe_sources(task),
        *output_diagnostics,
        *generation_results.diagnostics,
        *quality_results.diagnostics,
    )
    return InferenceOutputs(predictions, diagnostics, generation.stored_images_hash if generation else None)


def run_degraded_inference(plan: EvaluationPlan, degradation: Degradation) -> InferenceOutputs:
    """Run the models on the probes under `degradation`, and on the faces that the frontalizer generates from those.

    The gallery stays clean, and no image metric is computed. Every rank of a torchrun job must make this call.
    """
    selection = plan.selection
    frontalizer = plan.models.frontalizer
    crop_reader = DegradedCropReader(plan.prepared, degradation, selection.settings.seed)
    # A probe that is a track, such as a video, needs all of its frames.
    rows = expand_to_track_frames(plan.prepared.index, selection.probes.index)
    scored_mask = crop_reader.create_input_mask(rows)
    generated = create_generated_images(frontalizer, crop_reader, rows) if frontalizer else None
    derived_images = [generated.images] if generated else []
    model_outputs = ModelOutputMeasures(
        plan.models.scored_models, selection, crop_reader, derived_images, scored_mask, scored_mask
    )
    values = run_measures(crop_reader, derived_images, model_outputs.measures, plan.request.engine, plan.batch_config)
    outputs, diagnostics = model_outputs.collect_results(values)
    if generated is None:
        return InferenceOutputs(Predictions(outputs), diagnostics, None)
    predictions = Predictions(outputs, declined=generated.images.failure_reasons)
    return InferenceOutputs(predictions, (*generated.diagnostics, *diagnostics), generated.stored_images_hash)
