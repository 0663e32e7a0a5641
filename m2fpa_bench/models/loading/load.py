"""Building a model from a name, a file or Python code.

A `ModelSpec` says where the model comes from, and this module has one loader for each of its forms. A model's
declaration (the size, channels, range and crop of its input) can have several sources. From the lowest priority to the
highest, they are:

1. `spec.guesses`, which the command `check-model` uses as a starting point.
2. `spec.defaults`, which the name of a published model, such as `ir50`, or the setting `like=ir50` implies.
3. What the file implies, such as the shape of its input.
4. `spec.declared`, the user's own settings.

A checkpoint, an ONNX file that this package exported, and a `Model` object carry a complete declaration. The user may
add settings that it lacks, and may override only those in `_OVERRIDABLE_KEYS`.
"""

import pkgutil
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from m2fpa_bench.core.errors import UserError, describe_exception
from m2fpa_bench.core.plugins import hash_plugin_source, import_object
from m2fpa_bench.core.weights import PUBLISHED_MODELS, WeightsFile
from m2fpa_bench.models.backends.onnx import OnnxNetwork
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.kinds import Recognizer
from m2fpa_bench.models.loading.declaration import format_declaration
from m2fpa_bench.models.loading.spec import ModelSpec, resolve_model_spec
from m2fpa_bench.models.loading.unsupported_formats import STORED_OUTPUTS_HINT

# The settings that every model needs, each with an example for the error message.
_REQUIRED_SETTING_EXAMPLES = {"size": "size=112", "channels": "channels=rgb", "range": "range=-1:1"}
# The user may change these even for a model that carries its own declaration: whether a recognizer adds the mirror
# image's embedding, and a pose estimator's angle convention.
_OVERRIDABLE_KEYS = ("mirror", "angles")
# The forms that hold no network, but outputs that were computed elsewhere: images, embeddings and poses.
_STORED_OUTPUT_FORMS = ("folder", "embeddings", "predictions")


def load_model[Kind: Model](
    model: str | Path | ModelSpec | Model, kind: type[Kind], device: str = "cpu", allow_code: bool = False
) -> Kind:
    """Load a model of the class `kind`.

    Args:
        model: Anything that the command line accepts for a model, or its resolved spec. A `Model` is returned as it is.
        kind: The expected class, such as `Recognizer`, `Frontalizer` or `PoseEstimator`.
        device: The device of an ONNX or `torch.export` file. Other networks are moved there by their runner.
        allow_code: Whether a file may run code while it is loaded. A `ModelSpec` has its own setting.

    Raises:
        UserError: If the model cannot be found or loaded, or is of another kind.
    """
    if isinstance(model, str | Path):
        model = resolve_model_spec(model, allow_code)
    if isinstance(model, ModelSpec):
        file = model.file
        model = _load_from_spec(model, kind, device)
        if file and not file.is_unchanged():
            raise UserError(f"{file.path} changed while it was being read. Run the command again, or on a copy.")
    if not isinstance(model, kind):
        raise UserError(
            f"Expected a {kind.__name__}, and got a {type(model).__name__}. Wrap a network in {kind.__name__}(...)."
        )
    return model


def _load_from_spec(spec: ModelSpec, kind: type[Model], device: str) -> Model:
    """Load `spec` with the loader of its form. A file's hash becomes the `fingerprint`, the key of cached outputs."""
    _validate_settings_apply_to_kind(spec, kind)
    if spec.form == "code":
        return replace(_load_from_code(spec, kind), code=hash_plugin_source(spec.source, ""))
    if spec.form in _STORED_OUTPUT_FORMS or spec.file is None:
        raise UserError(
            f"{spec.source} holds stored outputs, which cannot serve as the {kind.KIND} here. {STORED_OUTPUTS_HINT}"
        )
    if spec.form == "checkpoint":
        from m2fpa_bench.models.loading.checkpoint import load_checkpoint  # It imports torch.

        return _apply_user_settings(load_checkpoint(spec.display_name, spec.file, kind, spec.allow_code), spec)
    file_arguments = {"fingerprint": spec.file.sha256}
    if spec.form == "exported":
        network, input_shape = _load_exported_program(spec.file.path, device)
        return _create_model(kind, spec, network, input_shape, file_arguments)
    if spec.form == "published":
        return _load_published_model(kind, spec, spec.file, device)
    return _create_onnx_model(kind, spec, OnnxNetwork(spec.file.path, device), file_arguments)


def _validate_settings_apply_to_kind(spec: ModelSpec, kind: type[Model]) -> None:
    """Raise a UserError if the spec has a setting of another kind of model, such as `mirror` for a frontalizer."""
    foreign_keys = {*spec.declared, *spec.defaults} - {field.name for field in fields(kind)}
    if foreign_keys:
        implied_kind = "pose estimator" if "angles" in foreign_keys else "recognizer"
        raise UserError(
            f"{spec.display_name} is a {implied_kind}, or is declared with {min(foreign_keys)} like one, so it is not "
            f"a {kind.KIND}."
        )


def _load_from_code(spec: ModelSpec, kind: type[Model]) -> Model:
    """Load `module:callable`, which is a model, or a function that returns a model or a bare network."""
    try:
        imported = import_object(spec.source)
        result = imported if isinstance(imported, Model) else imported()
    except Exception as error:  # A user's code can raise anything.
        cause = (error.__cause__ or error) if isinstance(error, UserError) else error
        raise UserError(f"Could not build a model from {spec.source}: {describe_exception(cause)}") from error
    if isinstance(result, Model):
        return _apply_user_settings(result, spec)
    return _create_model(kind, spec, result, None, {"needs": getattr(result, "needs", ())})


def _load_exported_program(path: Path, device: str) -> tuple[Any, list[Any]]:
    """Return the module in a `torch.export` file, and the shape of its input."""
    import torch
    from torch.export.passes import move_to_device_pass

    try:
        program = move_to_device_pass(torch.export.load(path), device)
        (input_name,) = program.graph_signature.user_inputs
        input_node = next(node for node in program.graph.nodes if node.name == input_name)
        input_shape = list(input_node.meta["val"].shape)
    except Exception as error:  # The loader raises many kinds of exception.
        raise UserError(f"{path} is damaged, or is not a torch.export file with one input: {error!s:.200}") from None
    return program.module(), input_shape


def _load_published_model(kind: type[Model], spec: ModelSpec, file: WeightsFile, device: str) -> Model:
    """Load a file with the constructor that its record in `protocols/published` names."""
    record = PUBLISHED_MODELS[spec.name]
    network = pkgutil.resolve_name(record.constructor)(file.path, device)
    file_arguments = {"fingerprint": file.sha256, "backends": record.backends}
    if isinstance(network, OnnxNetwork):
        return _create_onnx_model(kind, spec, network, file_arguments)
    return _create_model(kind, spec, network, None, file_arguments)


def _create_onnx_model(
    kind: type[Model], spec: ModelSpec, network: OnnxNetwork, file_arguments: dict[str, Any]
) -> Model:
    """Wrap an ONNX network in a model, with the declaration in its metadata if this package exported it."""
    if network.kind not in (None, kind.KIND):
        raise UserError(f"{spec.source} is a {network.kind}, not a {kind.KIND}.")
    if network.declaration:
        embedded_spec = replace(spec, declared=network.declaration, defaults={})
        return _apply_user_settings(_create_model(kind, embedded_spec, network, network.shape, file_arguments), spec)
    file_arguments = file_arguments | {"needs": network.needs}
    if network.range:
        file_arguments["range"] = network.range
    return _create_model(kind, spec, network, network.shape, file_arguments)


def _apply_user_settings(model: Model, spec: ModelSpec) -> Model:
    """Give a model that carries its own declaration the spec's name and settings, unless they contradict it.

    Training subjects are added to the model's own.
    """
    user_settings = spec.defaults | spec.declared
    model_settings = model.input
    conflicting_keys = [
        key
        for key, value in user_settings.items()
        if key not in _OVERRIDABLE_KEYS and model_settings.get(key, value) != value
    ]
    if conflicting_keys:
        model_text = format_declaration({key: model_settings[key] for key in conflicting_keys})
        user_text = format_declaration({key: user_settings[key] for key in conflicting_keys})
        raise UserError(
            f"{spec.source} declares its own {', '.join(conflicting_keys)}: {model_text}, not {user_text}. "
            "Give the file without a declaration or a published name."
        )
    changes: dict[str, Any] = user_settings | {"name": spec.display_name or model.name}
    if "trained_on" in changes:
        changes["trained_on"] = sorted({*changes["trained_on"], *(model.trained_on or ())})
    return replace(model, **changes)


def _infer_arguments_from_shape(input_shape: list[Any] | None) -> dict[str, Any]:
    """Return the arguments of `Model` that the static axes of an input shape (N, C, height, width) imply."""
    if not input_shape or len(input_shape) != 4:
        return {}
    static_lengths = [length if isinstance(length, int) and length > 0 else None for length in input_shape]
    batch_size, channel_count, height, width = static_lengths
    arguments: dict[str, Any] = {}
    if batch_size:
        arguments["batch"] = batch_size
    if channel_count == 1:
        arguments["channels"] = "grey"
    if height and width:
        arguments["size"] = (height, width)
    return arguments


def _validate_declaration_complete(arguments: dict[str, Any], source: str, kind: type[Model]) -> None:
    missing_keys = [key for key in _REQUIRED_SETTING_EXAMPLES if key not in arguments]
    if not missing_keys:
        return
    example = ",".join([source, *(_REQUIRED_SETTING_EXAMPLES[key] for key in missing_keys)])
    message = f"Declare the {', '.join(missing_keys)} of {source}, which it does not state: {example}."
    if kind is Recognizer:
        message += " `m2fpa-bench check-model` tries the likely ones. For insightface's models, write insightface=FILE."
    raise UserError(message)


def _validate_input_shape(model: Model, input_shape: list[Any], source: str) -> None:
    """Raise a UserError if the model's declaration contradicts a static axis of its file's input."""
    declared_lengths = [model.channel_count, *model.shape]
    is_consistent = len(input_shape) == 4 and all(
        not isinstance(file_length, int) or file_length == declared_length
        for file_length, declared_length in zip(input_shape[1:], declared_lengths, strict=True)
    )
    if not is_consistent:
        raise UserError(
            f"{source} takes the shape {input_shape}, but its declaration gives "
            f"[N, {', '.join(map(str, declared_lengths))}]. Leave out the size, or correct it or the channels."
        )


def _create_model(
    kind: type[Model], spec: ModelSpec, network: Any, input_shape: list[Any] | None, file_arguments: dict[str, Any]
) -> Model:
    """Wrap a bare network in a model, merging the sources of its declaration in their order of priority.

    Args:
        kind: The class of model.
        spec: Supplies the name, and the user's settings.
        network: The network.
        input_shape: The (N, C, height, width) that its file states, or None.
        file_arguments: Further arguments of `kind` that follow from the file or the code.
    """
    arguments = spec.defaults | _infer_arguments_from_shape(input_shape) | file_arguments | spec.declared
    if "range" not in arguments and any(arguments.get("mean", ())):
        # A mean such as 0.485 implies values up to 1, and one such as 127.5 implies values up to 255.
        arguments["range"] = (0, 1) if max(arguments["mean"]) <= 1 else (0, 255)
    arguments = spec.guesses | arguments
    _validate_declaration_complete(arguments, spec.source, kind)
    model = kind(spec.name or spec.source, network, **arguments)
    if input_shape:
        _validate_input_shape(model, input_shape, spec.source)
    return model
