"""This package's checkpoint format.

A checkpoint is a torch file that holds only tensors and plain data, never code: the weights, the model's input
declaration, what it was trained on, and the name and arguments of its architecture. The architecture is the constructor
of the network. It is named either by an installed entry point, or as `module:callable`, which is imported only if the
user allows code.

The declaration, stored under `input`, is the size, channel order and value range that the network expects. A model's
kind is `recognizer`, `frontalizer` or `pose estimator`.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from torch import nn

from m2fpa_bench.core import limits
from m2fpa_bench.core.errors import UserError, describe_exception
from m2fpa_bench.core.files import write_atomically
from m2fpa_bench.core.formats import validate_format_version
from m2fpa_bench.core.plugins import hash_plugin_source, import_object, is_import_path, validate_code_allowed
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.models.interface import ARCHITECTURE_ENTRY_POINT_GROUP, Model
from m2fpa_bench.models.kinds import Frontalizer, Recognizer
from m2fpa_bench.models.loading.tensors import (
    extract_known_network,
    extract_state_dict,
    get_loading_hint,
    get_network_name,
    load_state_dict_strictly,
    read_torch_file,
)
from m2fpa_bench.models.provenance import PHOTO_FIELDS, parse_training_record

FORMAT_VERSION = 2
_FORMAT_VERSION_KEY = "m2fpa_bench_format"
# The model's numpy arrays, which a checkpoint stores as tensors: the exact and the perceptual hashes of the training
# photographs, and a frontalizer's mean frontal training image.
_ARRAY_FIELDS = (*PHOTO_FIELDS, "mean_face")
# These parts of a frontalizer's declaration do not apply to the recognizer inside its network.
_FRONTALIZER_ONLY_KEYS = ("needs", "mean_face", "any_size")
# What invalid contents can make a network's or a model's constructor raise.
_INVALID_CONTENT_ERRORS = (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError, ZeroDivisionError)


def save_torch_file(path: Path, contents: Mapping[str, Any]) -> None:
    """Write `contents` to a torch file atomically, together with the format version."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save({_FORMAT_VERSION_KEY: FORMAT_VERSION, **contents}, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own.
                raise error.__context__ from None
            raise error from None


def load_torch_file(path: Path) -> Mapping[str, Any]:
    """Read a torch file without running code from it. Raise a UserError if it has an unsupported format version."""
    contents = read_torch_file(path)
    validate_format_version("checkpoint", contents.get(_FORMAT_VERSION_KEY, FORMAT_VERSION), FORMAT_VERSION, path)
    return contents


def build_checkpoint(
    model: Model, architecture: str, arguments: Mapping[str, Any], training: Mapping[str, Any], half: bool = False
) -> dict[str, Any]:
    """Return the contents of a checkpoint, with a copy of the weights on the CPU.

    Args:
        model: A model whose network is a torch module.
        architecture: The entry point or `module:callable` that builds the network.
        arguments: The arguments with which it is called.
        training: The record of the training run.
        half: Whether to store the floating-point weights as float16.
    """
    assert isinstance(model.network, nn.Module)
    state_dict = {}
    for key, tensor in model.network.state_dict().items():
        cpu_tensor = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        state_dict[key] = cpu_tensor.half() if half and cpu_tensor.is_floating_point() else cpu_tensor
    arrays = {name: getattr(model, name, None) for name in _ARRAY_FIELDS}
    return {
        "kind": model.KIND,
        "architecture": architecture,
        "arguments": dict(arguments),
        "input": model.input,
        "state_dict": state_dict,
        "trained_on": None if model.trained_on is None else list(model.trained_on),
        **{name: None if array is None else torch.tensor(array) for name, array in arrays.items()},
        "training": dict(training),
        "caveat": model.caveat,
    }


def save_checkpoint(
    path: Path,
    model: Model,
    architecture: str,
    arguments: Mapping[str, Any],
    training: Mapping[str, Any],
    half: bool = False,
) -> None:
    """Write a checkpoint to `path`. `build_checkpoint` describes the other arguments."""
    save_torch_file(path, build_checkpoint(model, architecture, arguments, training, half))


def load_checkpoint(name: str, file: WeightsFile, kind: type[Model], allow_code: bool = False) -> Model:
    """Load a checkpoint, or a bare state dict that an installed architecture recognizes.

    Args:
        name: The name that the model gets.
        file: The file, with its hash.
        kind: The expected class of model. A frontalizer's checkpoint also loads as a `Recognizer`, if its network has
            an attribute `recognizer` that names a submodule, such as DR-GAN's encoder.
        allow_code: Whether an architecture of the form `module:callable` may be imported.
    """
    path = file.path
    contents = load_torch_file(path)
    state_dict = extract_state_dict(contents, path)
    if _FORMAT_VERSION_KEY not in contents:
        state_dict = extract_known_network(state_dict, path)
        contents = _infer_checkpoint_contents(state_dict, path, kind.KIND)

    stored_kind = contents.get("kind")
    wrong_kind_message = f"{path} is a {stored_kind}, not a {kind.KIND}."
    uses_inner_recognizer = stored_kind == Frontalizer.KIND and kind is Recognizer
    if stored_kind != kind.KIND and not uses_inner_recognizer:
        raise UserError(wrong_kind_message)

    try:
        architecture = contents["architecture"]
        network = _build_network(architecture, contents["arguments"], path, allow_code)
        declaration = _read_declaration(contents)
        # The optimizations that the architecture opts in to, such as `ncnn`.
        backends = getattr(network, "backends", ())
        network = load_state_dict_strictly(network, state_dict, path, architecture)
        if uses_inner_recognizer:
            submodule_name = getattr(network, "recognizer", None)
            if not isinstance(submodule_name, str):
                raise UserError(wrong_kind_message)
            network = network.get_submodule(submodule_name)
            declaration = {key: value for key, value in declaration.items() if key not in _FRONTALIZER_ONLY_KEYS}
            declaration["crop"] = "frame"  # Like the frontalizer, it takes the whole aligned face image.
        return kind(
            name,
            network,
            trained_on=contents.get("trained_on"),
            training=parse_training_record(contents.get("training")),
            # A user's code can change while the file stays the same, so the file's hash is no cache key for it.
            fingerprint=None if is_import_path(architecture) else file.sha256,
            code=hash_plugin_source(architecture, ARCHITECTURE_ENTRY_POINT_GROUP),
            backends=backends,
            caveat=str(contents.get("caveat", "")),
            **declaration,
        )
    except _INVALID_CONTENT_ERRORS as error:
        raise UserError(f"{path} is damaged: its settings cannot be used ({error!r:.200}).") from None


def _read_declaration(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Return the input declaration and the arrays, as arguments of `Model`. Raise a ValueError if sizes conflict."""
    declaration = dict(contents["input"])
    size = declaration["size"]
    if size != contents["arguments"].get("size", size):
        raise ValueError("its sizes disagree")
    for name in _ARRAY_FIELDS:
        if contents.get(name) is not None:
            declaration[name] = contents[name].numpy()
    if "mean_face" in declaration and declaration["mean_face"].shape != (size, size, 3):
        raise ValueError("its mean face has another size")
    return declaration


def _infer_checkpoint_contents(state_dict: Mapping[str, torch.Tensor], path: Path, kind_name: str) -> dict[str, Any]:
    """Return the entries that a checkpoint would have for a bare state dict.

    An architecture supports this with a static method `describe`, which infers them from the tensors' shapes.
    """
    for entry_point in entry_points(group=ARCHITECTURE_ENTRY_POINT_GROUP):
        infer_contents = getattr(entry_point.load(), "describe", None)
        contents = infer_contents(state_dict) if infer_contents else None
        if contents:
            return {"architecture": entry_point.name, **contents}
    raise UserError(
        f"{path} is {get_network_name(state_dict)}, not a {kind_name} checkpoint of m2fpa-bench. "
        f"{get_loading_hint(state_dict)}"
    )


def _call_constructor(constructor: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a user's constructor with `arguments` as keywords, except for leading ones that it cannot take by name.

    Those are passed by position, so that `build(side)` works although the checkpoint calls its argument `size`.
    """
    parameters = inspect.signature(constructor).parameters
    positional_arguments = []
    keyword_arguments = dict(arguments)
    for name, parameter in zip(arguments, parameters.values(), strict=False):
        is_keyword_only = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        can_pass_by_name = name in parameters and parameter.kind != parameter.POSITIONAL_ONLY
        if is_keyword_only or can_pass_by_name:
            break
        positional_arguments.append(keyword_arguments.pop(name))
    return constructor(*positional_arguments, **keyword_arguments)


def _build_user_network(source: Any, architecture: str, arguments: Mapping[str, Any], path: Path) -> nn.Module:
    """Return the network from a user's `source`: a model, or a callable that returns a model or a network.

    Its exceptions are attributed to the user's code, and not to a damaged checkpoint.
    """
    try:
        result = source if isinstance(source, Model) else _call_constructor(source, arguments)
    except Exception as error:  # A user's code can raise anything.
        raise UserError(
            f"Could not build the network of {path}: {architecture} raised {describe_exception(error)}"
        ) from error
    network = result.network if isinstance(result, Model) else result
    if not isinstance(network, nn.Module):
        raise UserError(f"{path} needs a torch.nn.Module from {architecture}, got {type(network).__name__}.")
    return network


def _build_installed_network(architecture: str, arguments: Mapping[str, Any], path: Path) -> nn.Module:
    """Build the network of an entry point. The arguments come from an untrusted file, so their sizes are limited."""
    matching_entry_points = entry_points(group=ARCHITECTURE_ENTRY_POINT_GROUP, name=architecture)
    if not matching_entry_points:
        raise UserError(f"{path} needs the architecture {architecture!r}, which is not installed.")
    # `depths` is the number of residual blocks in each stage.
    block_count = sum(abs(depth) for depth in arguments.get("depths", ()))
    if arguments.get("size", 0) > limits.MAX_MODEL_INPUT_SIZE or block_count > limits.MAX_MODEL_LAYERS:
        raise UserError(
            f"{path} declares more than the limit of {limits.MAX_MODEL_INPUT_SIZE} pixels or "
            f"{limits.MAX_MODEL_LAYERS} blocks."
        )

    entry_point = next(iter(matching_entry_points))
    if entry_point.value.startswith("m2fpa_bench."):
        create_network = partial(entry_point.load(), **arguments)
    else:
        create_network = partial(_build_user_network, import_object(entry_point.value), architecture, arguments, path)
    with torch.device("meta"):  # The tensors get no memory there, so a huge declared size costs nothing.
        network = create_network()
    state_dict = network.state_dict()
    if all(name in state_dict for name, _ in network.named_buffers()):
        return network
    # A non-persistent buffer is in no checkpoint, so the constructor must compute it on a real device.
    if sum(tensor.numel() for tensor in state_dict.values()) > limits.MAX_MODEL_PARAMETERS:
        raise UserError(f"{path} declares more than the limit of {limits.MAX_MODEL_PARAMETERS:,} values.")
    return create_network()


def _build_network(architecture: str, arguments: Mapping[str, Any], path: Path, allow_code: bool) -> nn.Module:
    """Build the network that the checkpoint at `path` names, without loading its weights."""
    if not is_import_path(architecture):
        return _build_installed_network(architecture, arguments, path)
    validate_code_allowed(path, f"the code {architecture}", allow_code)
    return _build_user_network(import_object(architecture), architecture, arguments, path)
