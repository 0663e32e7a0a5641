"""The second stage of `evaluate`: load the models' descriptions and select the rows to score.

Everything that can be checked before inference is checked here, so that a mistake costs no computation. A *row* is one
image of the prepared set, which is the dataset of aligned faces that `prepare` wrote.

A model's *description* is its metadata without the network. The *probes* are the query images, and the *gallery* the
enrolled ones. A *scoring* says which images are embedded, such as `original` or `generated`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.dataset.reader import get_reader
from m2fpa_bench.dataset.samples import is_synthetic
from m2fpa_bench.degrade import Degradation
from m2fpa_bench.evaluate.pictures import select_poses_of_first_subject
from m2fpa_bench.evaluate.request import EvaluationRequest, ModelAssignment
from m2fpa_bench.evaluate.thresholds import (
    ImportedThresholds,
    ScoringThresholds,
    add_recognizer_thresholds,
    import_thresholds,
)
from m2fpa_bench.inference.model_set import ModelSet
from m2fpa_bench.inference.pipeline import BatchConfig, choose_batch_config
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.store import cache
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks import Selection, Task


@dataclass(frozen=True)
class EvaluationPlan:
    """What one evaluation will compute.

    Attributes:
        request: The validated options.
        inputs_hash: A hash of all that determines the result, or None if a model or the task has no hash.
        task: The task, which selects and scores the rows.
        models: The models, whose networks are loaded only if an output is not cached.
        prepared: The prepared set.
        protocol: The request's protocol. For `--split validation`, it tests the subjects held out in training.
        selection: The rows to score, the final settings, and the task's diagnostics about those rows.
        imported_thresholds: The thresholds from another result, with their diagnostics.
        degradations: The degradations, such as blur, under which the probes are scored again.
        can_show_faces: Whether the report may contain photographs.
        displayed_rows: The rows whose faces the report shows. It is empty unless `can_show_faces`.
        batch_config: The batch size, thread count and compilation.
        cache_limit_bytes: The size to which the cache is trimmed afterwards.
    """

    request: EvaluationRequest
    inputs_hash: str | None
    task: Task
    models: ModelSet
    prepared: PreparedDataset
    protocol: Protocol
    selection: Selection
    imported_thresholds: ImportedThresholds
    degradations: Sequence[Degradation]
    can_show_faces: bool
    displayed_rows: pd.DataFrame
    batch_config: BatchConfig
    cache_limit_bytes: int


def _load_thresholds(
    request: EvaluationRequest, models: ModelSet, recorded_thresholds: Sequence[ScoringThresholds]
) -> ImportedThresholds:
    """Return the thresholds of the result `threshold_from`, or else `recorded_thresholds` by recognizer name."""
    records = [model.record for model in models.scored_models]
    if request.arguments.threshold_from:
        frontalizer_record = models.frontalizer.record if models.frontalizer else None
        return import_thresholds(request.arguments.threshold_from, records, frontalizer_record)
    names = [record.name for record in records]
    return ImportedThresholds(thresholds=dict(zip(names, recorded_thresholds, strict=False)))


def _validate_settings_supported(
    settings: EvaluationSettings, prepared: PreparedDataset, task: Task, task_name: str
) -> None:
    # Only a verification dataset, such as LFW, has `pairs`: a fixed list of image pairs.
    if prepared.pairs is not None and (settings.split == "validation" or settings.sample):
        raise UserError("A list of pairs is scored whole, so leave out --sample and --split.")
    for option, values in (("degrade", settings.degradations), ("quality", settings.quality)):
        if values and option not in task.supported_options:
            raise UserError(f"--{option} serves identification, and not the task {task_name}. Leave it out.")


def _validate_stored_degradations(models: ModelSet, degradations: Sequence[Degradation], seed: int) -> None:
    """Raise `UserError` if a file of precomputed outputs has none for one of `degradations`."""
    for model in models.all_models:
        if model.stored_outputs:
            for degradation in degradations:
                model.stored_outputs.validate_has_suffix(degradation.format_crop_suffix(seed))


def _can_show_faces(settings: EvaluationSettings, dataset: str) -> bool:
    """Return `--faces` if it was given, and otherwise whether the dataset's faces are synthetic or public."""
    if settings.faces is not None:
        return settings.faces
    return is_synthetic(dataset) or get_reader(dataset).has_public_faces


def _create_batch_config(request: EvaluationRequest, models: ModelSet, crop_side: int, row_count: int) -> BatchConfig:
    options = request.options
    networks = [loaded_model.model for loaded_model in models.all_models if loaded_model.model]
    default = choose_batch_config(request.engine, crop_side, networks, row_count)
    batch_size = options.batch_size or default.batch_size
    return BatchConfig(batch_size, options.workers or default.worker_count, options.compile)


def create_plan(
    request: EvaluationRequest,
    task: Task,
    assignment: ModelAssignment,
    recorded_thresholds: Sequence[ScoringThresholds] = (),
) -> EvaluationPlan:
    """Describe the models, let `task` select its rows, and validate the two against each other.

    Args:
        request: The validated options.
        task: The task.
        assignment: The models and their roles.
        recorded_thresholds: For `verify`, each recognizer's thresholds by scoring from the result that it repeats.
            They are used unless the request has `threshold_from`.

    Raises:
        UserError: If the task does not support an option, or a model was trained on a selected subject or photograph.
    """
    arguments = request.arguments
    models = ModelSet(assignment.scored_models, task.model_kind, assignment.frontalizer, request.engine, arguments.seed)
    imported_thresholds = _load_thresholds(request, models, recorded_thresholds)
    records = [model.record for model in models.scored_models]
    settings = add_recognizer_thresholds(request.settings, arguments.threshold, imported_thresholds, records)

    prepared = PreparedDataset(arguments.prepared)
    dataset = prepared.manifest.dataset
    _validate_settings_supported(settings, prepared, task, request.task_name)
    is_validation = settings.split == "validation"
    protocol = request.protocol
    if is_validation:
        protocol = protocol.with_validation_subjects(models.find_validation_subjects(dataset), dataset)
    selection = task.select(prepared, protocol, settings)

    degradations = [Degradation.from_label(name) for name in settings.degradations]
    _validate_stored_degradations(models, degradations, settings.seed)
    for model in models.all_models:
        model.validate_no_training_overlap(prepared, selection.rows, is_validation)
    can_show_faces = _can_show_faces(settings, dataset)
    return EvaluationPlan(
        request=request,
        inputs_hash=assignment.inputs_hash,
        task=task,
        models=models,
        prepared=prepared,
        protocol=protocol,
        selection=selection,
        imported_thresholds=imported_thresholds,
        degradations=degradations,
        can_show_faces=can_show_faces,
        displayed_rows=select_poses_of_first_subject(selection.rows) if can_show_faces else selection.rows[:0],
        batch_config=_create_batch_config(request, models, prepared.size, len(selection.rows)),
        cache_limit_bytes=cache.get_size_limit(),
    )
