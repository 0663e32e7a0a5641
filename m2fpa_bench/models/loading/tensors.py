"""Reading torch and safetensors files without running their code, and loading state dicts strictly.

A state dict maps the names of a network's parameters and buffers to tensors. Well-known networks are identified by a
characteristic key, so that an error can say what a wrong file really holds.
"""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from m2fpa_bench.core import limits
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.models.loading.legacy_tensors import read_legacy_file
from m2fpa_bench.models.loading.unsupported_formats import STORED_OUTPUTS_HINT, validate_not_unsupported_format

# The prefixes that `DataParallel` and `torch.compile` add to every key.
_WRAPPER_PREFIX_PATTERN = re.compile(r"^((module|_orig_mod)\.)+")
# The size of a float64. It converts the limit on a model's values to a limit on its file's bytes.
_MAX_BYTES_PER_VALUE = 8
_MAX_REPORTED_KEY_COUNT = 3
# The attribute in which `freeze_for_inference` records what it froze.
_TRAINABLE_NAMES_ATTRIBUTE = "_trainable_parameter_names"

_ADAFACE_NAME = "an AdaFace or CVLface network"
# The first key that a state dict has decides, so the more specific ones come first. Besides face recognizers, these
# are a face detector (RetinaFace), a face parser (BiSeNet), a landmark detector (FAN) and a frontal face generator.
_NETWORK_NAME_BY_KEY = {
    "fc.filter.weight": "LightCNN-29 v1",
    "block4.3.conv2.filter.weight": "LightCNN-29 v2",
    "body.0.res_layer.2.running_mean": _ADAFACE_NAME,
    "body.0.res_layer.5.fc1.weight": "IR-SE-50",
    "body.24.res_layer.0.weight": "an IR network deeper than IR-50",
    "body.23.res_layer.0.weight": "IR-50",
    "ClassHead.0.conv1x1.weight": "RetinaFace",
    "cp.resnet.conv1.weight": "BiSeNet",
    "top_m_0.conv1.weight": "FAN",
    "dec0_1.0.weight": "a frontalizer",
}
_COMMAND_LINE_NAME_BY_NETWORK = {"LightCNN-29 v2": "lightcnn29v2", "IR-SE-50": "irse50", "IR-50": "ir50"}


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load

    if path.stat().st_size > _MAX_BYTES_PER_VALUE * limits.MAX_MODEL_PARAMETERS:
        raise UserError(f"{path} holds more than the limit of {limits.MAX_MODEL_PARAMETERS:,} values.")
    return load(path.read_bytes())  # A memory-mapped file could change under a running network.


def _read_zip_archive(path: Path) -> Any:
    """Read torch's present format, after checking its uncompressed size and its checksums."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES_PER_VALUE * limits.MAX_MODEL_PARAMETERS:
            raise UserError(f"{path} declares more than the limit of {limits.MAX_MODEL_PARAMETERS:,} values.")
        damaged_entry_name = archive.testzip()
        if damaged_entry_name:
            raise zipfile.BadZipFile(f"{damaged_entry_name} fails its checksum")
    with warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def _create_read_error(path: Path, cause: Exception) -> UserError:
    """Return the error for a file that could not be read, telling forbidden code from a damaged file."""
    global_match = re.search(r"GLOBAL (\S+)", str(cause)) if isinstance(cause, pickle.UnpicklingError) else None
    if global_match or "TorchScript" in str(cause):
        object_name = global_match[1] if global_match else "TorchScript"
        return UserError(
            f"{path} holds code or a pickled object ({object_name}), so it is refused. "
            "For a published network, save the tensors alone: torch.save(model.state_dict(), FILE). "
            "Give a network of your own as ONNX, or as module:callable."
        )
    return UserError(f"{path} is damaged, or is not a PyTorch or safetensors checkpoint. Download or save it again.")


def read_torch_file(path: Path) -> Mapping[str, Any]:
    """Return the contents of a torch or safetensors file, on the CPU. There is no fallback to unsafe unpickling.

    Raises:
        UserError: If the file is damaged, too large, of another format, or holds anything but tensors and plain data.
    """
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        contents = _read_zip_archive(path) if zipfile.is_zipfile(path) else read_legacy_file(path)
    except (UserError, PermissionError):
        raise
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        if path.is_file():
            validate_not_unsupported_format(path)
        raise _create_read_error(path, error) from None
    if not isinstance(contents, Mapping):
        raise UserError(f"{path} holds a {type(contents).__name__}, not a checkpoint.")
    return contents


def extract_state_dict(contents: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """Return the state dict in a file's contents, bare or under `state_dict`, without the prefixes of wrappers."""
    state_dict = contents.get("state_dict", contents)
    has_only_tensors = isinstance(state_dict, Mapping) and all(
        isinstance(value, Tensor) for value in state_dict.values()
    )
    if not has_only_tensors or not state_dict:
        raise UserError(f"{path} holds no state dict, either bare or under 'state_dict'. {STORED_OUTPUTS_HINT}")
    if sum(tensor.numel() for tensor in state_dict.values()) > limits.MAX_MODEL_PARAMETERS:
        raise UserError(f"{path} declares more than the limit of {limits.MAX_MODEL_PARAMETERS:,} values.")
    return {_WRAPPER_PREFIX_PATTERN.sub("", str(key)): tensor for key, tensor in state_dict.items()}


def extract_known_network(state_dict: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Return the state dict of a well-known network that a trainer such as Lightning saved inside a larger module.

    If the state dict holds no such network, all of it is returned. If it holds several, a UserError names `path`.
    """
    prefixes = set()
    for key in state_dict:
        for known_key in _NETWORK_NAME_BY_KEY:
            if key == known_key or key.endswith(f".{known_key}"):
                prefixes.add(key.removesuffix(known_key))
    if len(prefixes) > 1:
        raise UserError(
            f"{path} holds several networks ({format_truncated_list(sorted(prefixes))}). "
            "Save the state dict of only one of them."
        )
    prefix = prefixes.pop() if prefixes else ""
    return {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read the state dict of one network from a file, whichever wrappers it was saved in."""
    return extract_known_network(extract_state_dict(read_torch_file(path), path), path)


def fold_batch_norm(
    weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return the per-channel scale and shift for which x * scale + shift equals a batch norm in evaluation mode."""
    scale = weight / (variance + epsilon).sqrt()
    return scale, bias - scale * mean


def get_network_name(state_dict: Mapping[str, Tensor]) -> str:
    """Return the name of the well-known network that `state_dict` belongs to, or "another network"."""
    return next((name for key, name in _NETWORK_NAME_BY_KEY.items() if key in state_dict), "another network")


def get_loading_hint(state_dict: Mapping[str, Tensor]) -> str:
    """Return the sentences that tell a user how to evaluate the network that `state_dict` belongs to."""
    network_name = get_network_name(state_dict)
    if network_name in _COMMAND_LINE_NAME_BY_NETWORK:
        return f"Give it with its published name, as --recognizer {_COMMAND_LINE_NAME_BY_NETWORK[network_name]}=FILE."
    if network_name == _ADAFACE_NAME:
        return (
            "Its blocks have one more batch norm than IR-50's, and it cannot be loaded directly. Load it with its own "
            "code and save it with torch.onnx.export, then give --recognizer mine=FILE.onnx,channels=bgr,range=-1:1 "
            "(channels=rgb for CVLface)."
        )
    return f"Give another network as ONNX, or as module:callable. {STORED_OUTPUTS_HINT}"


def _validate_state_dict(
    actual: dict[str, Tensor], expected: dict[str, Tensor], path: Path, expected_network_name: str
) -> None:
    """Raise a UserError unless both state dicts have the same keys and shapes."""
    mismatched_keys = [
        key
        for key in expected | actual
        if key not in expected or key not in actual or expected[key].shape != actual[key].shape
    ]
    if not mismatched_keys:
        return
    network_name = get_network_name(actual)
    description = f"a changed {network_name}" if network_name == expected_network_name else network_name
    message = (
        f"{path} is {description}, not {expected_network_name}: these tensors are missing, extra or of another shape: "
        f"{format_truncated_list(mismatched_keys, _MAX_REPORTED_KEY_COUNT)}."
    )
    if network_name == _ADAFACE_NAME:
        message += f" {get_loading_hint(actual)}"
    raise UserError(message)


def load_state_dict_strictly[Module: nn.Module](
    network: Module, state_dict: Mapping[str, Tensor], path: Path, network_name: str
) -> Module:
    """Load `state_dict` into `network`, and return the network frozen and in evaluation mode.

    Args:
        network: The network, which may be on the meta device.
        state_dict: Must hold each of the network's tensors in the right shape, and no others. Only the batch norms'
            `num_batches_tracked` may be missing. Tensors are converted to the network's dtypes.
        path: The file that the error message names.
        network_name: The name of the expected network in that message.
    """
    expected = network.state_dict()
    default_counters = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")}
    actual = default_counters | dict(state_dict)
    _validate_state_dict(actual, expected, path, network_name)
    network.load_state_dict({key: actual[key].to(expected[key].dtype).contiguous() for key in expected}, assign=True)
    return freeze_for_inference(network)


def freeze_for_inference[Module: nn.Module](network: Module) -> Module:
    """Put a loaded `network` in evaluation mode and freeze it, in place, and return it.

    It records on `network` which parameters were trainable, so that `restore_trainable_parameters` can unfreeze them.
    """
    trainable_names = [name for name, parameter in network.named_parameters() if parameter.requires_grad]
    setattr(network, _TRAINABLE_NAMES_ATTRIBUTE, trainable_names)
    return network.eval().requires_grad_(False)


def restore_trainable_parameters(network: nn.Module) -> None:
    """Unfreeze the parameters of `network` that loading froze. Those that its own code froze stay frozen."""
    for name in getattr(network, _TRAINABLE_NAMES_ATTRIBUTE, ()):
        network.get_parameter(name).requires_grad_(True)
