"""The first stage of `evaluate`: validate the options, and find out whether the result is already up to date.

A result records one hash of all its inputs: the data, the protocol, the models and the settings. If a repeated run has
the same hash, there is nothing to do. This module imports neither pandas nor torch, so such a run returns quickly.

A *protocol* selects the gallery (enrolled images) and the probes (queries). A *task* selects and scores the images, for
example for identification or head pose. A *frontalizer* generates frontal faces. A *rank* is one process of a torchrun
job.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from m2fpa_bench import __version__
from m2fpa_bench.core import fingerprint, limits, weights
from m2fpa_bench.core.errors import UserError, validate_choices, validate_range
from m2fpa_bench.core.files import validate_output_directory
from m2fpa_bench.core.plugins import hash_plugin_source, is_import_path
from m2fpa_bench.dataset.protocol import Protocol, load_protocol
from m2fpa_bench.evaluate.options import EvaluateOptions
from m2fpa_bench.evaluate.recorded_options import (
    Invocation,
    create_arguments,
    create_invocation,
    create_settings,
    list_recognizers,
)
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.spec import ModelSpec, resolve_model_specs
from m2fpa_bench.results import result_directory
from m2fpa_bench.results.arguments import Arguments
from m2fpa_bench.results.record import TASK_ENTRY_POINT_GROUP, EvaluationSettings, Summary
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.runtime.distributed import gather_from_ranks
from m2fpa_bench.store.manifest import INDEX_FILE_NAME, Manifest, load_complete_manifest

if TYPE_CHECKING:
    from m2fpa_bench.tasks import Task


class _PerceptualDependencies(NamedTuple):
    library: str
    weights_name: str


_PERCEPTUAL_DEPENDENCIES = {
    "lpips": _PerceptualDependencies("lpips", "alexnet"),
    "fid": _PerceptualDependencies("pytorch_fid", "inception"),
}


@dataclass(frozen=True)
class EvaluationRequest:
    """The validated options of one evaluation, and what follows from them without loading a model or an image.

    Attributes:
        options: The options as they were given, in which models may be objects.
        arguments: The same as JSON values.
        settings: Their resolved values.
        invocation: How to repeat the evaluation, or None if that cannot be recorded.
        output_directory: The result directory.
        manifest: The description of the prepared set, which is the dataset of aligned faces that `prepare` wrote.
        published_protocol: The protocol as it was loaded.
        protocol: The same with `--gallery-light` (the illumination of the gallery images) and `--sample` applied.
        task_name: The name of the task's entry point, or `package.module:Task`.
        task_code_hash: A hash of the task's source files, or None for a built-in task.
        engine: The device and precision.
        perceptual_weights: The weights file of each requested perceptual metric.
        threshold_source_hashes: The file hashes of the result that `threshold_from` names, if any.
    """

    options: EvaluateOptions
    arguments: Arguments
    settings: EvaluationSettings
    invocation: Invocation | None
    output_directory: Path
    manifest: Manifest
    published_protocol: Protocol
    protocol: Protocol
    task_name: str
    task_code_hash: str | None
    engine: Engine
    perceptual_weights: Mapping[str, weights.WeightsFile]
    threshold_source_hashes: Mapping[str, str] | None


@dataclass(frozen=True)
class ModelAssignment:
    """The role of each model. A model is a `ModelSpec`, which locates and hashes its file, or a `Model` object.

    Attributes:
        scored_models: The recognizers or pose estimators whose outputs are scored.
        frontalizer: The model that generates faces for them, or None.
        specs_by_name: The spec of each model that was given by name or path.
        inputs_hash: A hash of all that determines the result, or None if a model has no content hash or the task is
            named as `package.module:Task`. The result is then never up to date.
    """

    scored_models: Sequence[object]
    frontalizer: object | None
    specs_by_name: Mapping[object, ModelSpec]
    inputs_hash: str | None


def _locate_perceptual_weights(specifications: Sequence[str]) -> dict[str, weights.WeightsFile]:
    """Return the weights file of each perceptual metric in `specifications`, which have the form `NAME[=FILE]`."""
    path_by_metric = dict(map(weights.parse_name_and_path, specifications))
    validate_choices(path_by_metric, _PERCEPTUAL_DEPENDENCIES, "Unknown perceptual metric")
    for metric in path_by_metric:
        if not find_spec(_PERCEPTUAL_DEPENDENCIES[metric].library):
            raise UserError(f"{metric} needs an extra. In a clone of m2fpa-bench, run: pip install '.[perceptual]'")
    weights_names = {metric: _PERCEPTUAL_DEPENDENCIES[metric].weights_name for metric in path_by_metric}
    files = weights.locate_all_weights({weights_names[metric]: path for metric, path in path_by_metric.items()})
    return {metric: files[weights_name] for metric, weights_name in weights_names.items()}


def _read_threshold_source_hashes(threshold_from: str | None, output_directory: Path) -> dict[str, str] | None:
    """Return the file hashes of the result `threshold_from`, which must not be the one that is about to be written."""
    if not threshold_from:
        return None
    file_hashes = Summary.read(Path(threshold_from)).files
    if file_hashes and Path(threshold_from).resolve() == output_directory.resolve():
        raise UserError(f"This would replace {output_directory}, whose thresholds it applies. Give another --out.")
    return file_hashes


def validate_options(options: EvaluateOptions) -> EvaluationRequest:
    """Validate `options`, and resolve their defaults.

    Raises:
        UserError: If an option is invalid, or the output directory holds files that `evaluate` did not write.
    """
    arguments = create_arguments(options)
    output_directory = Path(options.out)
    manifest = load_complete_manifest(Path(arguments.prepared))
    published_protocol = load_protocol(arguments.protocol, manifest.layout)
    protocol = published_protocol.with_gallery_light(arguments.gallery_light).with_sample(arguments.sample)
    if arguments.task is None and is_import_path(protocol.task):
        raise UserError(
            f"The protocol {protocol.name} names code as its task. If you trust it, add --task {protocol.task}."
        )
    validate_output_directory(output_directory, *result_directory.MARKER_FILES)
    validate_range("The batch size", options.batch_size, 1, limits.MAX_BATCH_SIZE)
    if options.model is None and (arguments.real_gallery or arguments.perceptual):
        raise UserError("--real-gallery and --perceptual apply to generated faces, so they need a --model.")
    task_name = arguments.task or protocol.task
    perceptual_weights = _locate_perceptual_weights(arguments.perceptual)
    engine = Engine.from_options(resolve_device(arguments.device), arguments.precision)
    return EvaluationRequest(
        options=options,
        arguments=arguments,
        settings=create_settings(arguments, protocol, engine, perceptual_weights),
        invocation=create_invocation(options, arguments),
        output_directory=output_directory,
        manifest=manifest,
        published_protocol=published_protocol,
        protocol=protocol,
        task_name=task_name,
        task_code_hash=hash_plugin_source(task_name, TASK_ENTRY_POINT_GROUP),
        engine=engine,
        perceptual_weights=perceptual_weights,
        threshold_source_hashes=_read_threshold_source_hashes(arguments.threshold_from, output_directory),
    )


def _compute_inputs_hash(request: EvaluationRequest, models: Sequence[object]) -> str | None:
    """Hash all that determines the result and its record. The last of `models` is the frontalizer or None."""
    model_identities = [getattr(model, "content_hash", None) if model else "none" for model in models]
    if is_import_path(request.task_name) or not all(model_identities):
        return None
    options = request.options
    invocation = request.invocation
    task = (request.task_name, request.task_code_hash, len(list_recognizers(options)), options.model is None)
    # The frontality of generated faces is measured with the face detector, if its weights are installed.
    detector_state = options.model and weights.state("yunet")
    index_hash = fingerprint.hash_file(Path(request.arguments.prepared) / INDEX_FILE_NAME)
    data = (request.manifest.model_dump(), index_hash, detector_state)
    command = (
        invocation.command if invocation else None,
        invocation.directory if invocation else None,
        request.arguments.threshold,
        request.threshold_source_hashes,
    )
    settings = request.settings.model_dump()
    return fingerprint.hash_values(__version__, task, data, request.protocol.hash, model_identities, settings, command)


def _resolve_models(
    request: EvaluationRequest,
    scored_models: Sequence[object],
    frontalizer: object | None,
    resolved_specs: Mapping[object, ModelSpec],
) -> ModelAssignment:
    """Resolve the names among the models to specs, with one error for all that are wrong.

    Names in `resolved_specs` are not resolved again, so that no file is hashed twice.
    """
    models = [*scored_models, frontalizer]
    new_names = [model for model in models if isinstance(model, str | Path) and model not in resolved_specs]
    specs_by_name = dict(resolved_specs)
    specs_by_name.update(zip(new_names, resolve_model_specs(new_names, request.arguments.allow_code), strict=True))
    models = [specs_by_name[model] if isinstance(model, str | Path) else model for model in models]
    return ModelAssignment(models[:-1], models[-1], specs_by_name, _compute_inputs_hash(request, models))


def predict_model_assignment(request: EvaluationRequest) -> ModelAssignment | None:
    """Return the roles that most tasks give the models, without importing the task.

    It returns None if a name cannot be resolved. That is not yet an error, since the task may not use that model.

    Importing a task is slow, so this guess lets an up-to-date run return early.
    """
    recognizers = list_recognizers(request.options) or request.protocol.recognizers
    try:
        return _resolve_models(request, recognizers, request.options.model, {})
    except UserError:
        return None


def assign_models(request: EvaluationRequest, task: "Task", prediction: ModelAssignment | None) -> ModelAssignment:
    """Return the roles that `task` gives the models, reusing the specs that `predict_model_assignment` resolved."""
    options = request.options
    scored_models, frontalizer = task.assign_models(request.protocol, options.model, list_recognizers(options))
    return _resolve_models(request, scored_models, frontalizer, prediction.specs_by_name if prediction else {})


def is_result_current(request: EvaluationRequest, assignment: ModelAssignment | None) -> bool:
    """Return whether the output directory holds a complete result of the same inputs, on every rank of the job."""
    inputs_hash = assignment.inputs_hash if assignment else None
    return all(gather_from_ranks(result_directory.is_current(request.output_directory, inputs_hash)))
