"""Running ONNX files on ONNX Runtime.

`onnx` and `onnxruntime` are imported only where they are needed, because importing them is slow.
"""

import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.files import write_atomically
from m2fpa_bench.core.logging import get_logger, warn_once
from m2fpa_bench.core.user_directories import get_cache_entry_directory
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.models.interface import EXTRA_INPUT_NAMES

logger = get_logger(__name__)

# The key of the JSON metadata in which a file that this package exported describes itself.
METADATA_KEY = "m2fpa-bench"

_CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_LOG_LEVEL = 4
# A random operator's name as protobuf stores it, after the field's tag (a quotation mark) and the name's length.
_RANDOM_OPERATOR_PATTERN = re.compile(rb'"[\x09-\x11](?:Random(?:Normal|Uniform)|Bernoulli|Multinomial)')
_NEWER_VERSION_PATTERN = re.compile(r"Unsupported model IR version[^\n]*|Opset \d+ is under development")
_DTYPE_BY_ONNX_TYPE: dict[str, type] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_IMAGE_CHANNEL_COUNTS = (1, 3)


def _create_load_error(path: Path, cause: Exception) -> UserError:
    """Return the error for a file that failed to load, telling a newer ONNX version from a damaged file."""
    version_match = _NEWER_VERSION_PATTERN.search(str(cause))
    if version_match:
        return UserError(
            f"{path} is of a newer ONNX version than this onnxruntime reads ({version_match[0]}). Upgrade onnxruntime, "
            "or export it with a lower ir_version or opset."
        )
    return UserError(f"{path} is damaged, or is not an ONNX model: {cause!s:.300}")


def read_graph(path: Path) -> Any:
    """Return the `onnx.GraphProto` of a file, without the weights that are stored in external data files."""
    import onnx

    try:
        return onnx.load(path, format="protobuf", load_external_data=False).graph
    except Exception as error:  # Usually protobuf's DecodeError.
        raise _create_load_error(path, error) from None


def find_external_data_files(path: Path) -> list[Path]:
    """Return the files beside an ONNX file that hold its weights, sorted by name.

    Raises:
        UserError: If one of them is missing.
    """
    if b"location" not in path.read_bytes():  # This spares most models the import of onnx.
        return []
    graph = read_graph(path)
    attribute_tensors = [attribute.t for node in graph.node for attribute in node.attribute]
    entries = [entry for tensor in (*graph.initializer, *attribute_tensors) for entry in tensor.external_data]
    file_names = {entry.value for entry in entries if entry.key == "location"}
    data_paths = [path.parent / name for name in sorted(file_names)]
    for data_path in data_paths:
        if not data_path.is_file():
            raise UserError(f"{path} keeps its weights in {data_path}, which is missing. Copy that file beside it.")
    return data_paths


def open_session(model: bytes | Path, path: Path, device: str = "cpu") -> Any:
    """Open a single-threaded `onnxruntime.InferenceSession`.

    Args:
        model: The serialized model, or its file.
        path: The file that messages name.
        device: `cuda:N` selects that GPU, without TF32. If CUDA is unavailable, it warns and uses the CPU.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_LOG_LEVEL
    providers: list[Any] = ["CPUExecutionProvider"]
    is_gpu_requested = device.startswith("cuda")
    has_cuda_provider = _CUDA_PROVIDER in onnxruntime.get_available_providers()
    if is_gpu_requested and has_cuda_provider:
        providers.insert(0, (_CUDA_PROVIDER, {"device_id": int(device.partition(":")[2]), "use_tf32": 0}))
    try:
        session = onnxruntime.InferenceSession(model, options, providers=providers)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise _create_load_error(path, error) from None
    if is_gpu_requested and _CUDA_PROVIDER not in session.get_providers():
        cause = "onnxruntime could not start CUDA" if has_cuda_provider else "onnxruntime-gpu is not installed"
        warn_once(logger, f"{path.name} runs on the CPU, since {cause}.")
    return session


def load_rewritten_model(weights: WeightsFile, cache_key: str, rewrite: Callable[[Any], Any]) -> bytes:
    """Return an ONNX file's model after a graph transformation, serialized.

    The result is cached on disk, since importing onnx takes as long as preparing hundreds of images.

    Args:
        weights: The ONNX file.
        cache_key: Identifies the transformation. It must change whenever `rewrite` does.
        rewrite: Maps the file's `onnx.ModelProto` to the new one.
    """
    cache_directory = get_cache_entry_directory(fingerprint.hash_values(cache_key, weights.sha256))
    # A cached file is named by its own hash, which reveals a damaged one.
    for cached_path in cache_directory.glob("*.onnx"):
        with suppress(OSError):
            model_bytes = cached_path.read_bytes()
            if fingerprint.hash_bytes(model_bytes) == cached_path.stem:
                return model_bytes

    import onnx

    try:
        model_bytes = rewrite(onnx.load_model_from_string(weights.path.read_bytes())).SerializeToString()
    except Exception as error:  # protobuf's DecodeError, or a graph that `rewrite` does not expect.
        raise _create_load_error(weights.path, error) from None
    with (
        suppress(OSError),
        write_atomically(cache_directory / f"{fingerprint.hash_bytes(model_bytes)}.onnx") as temporary_path,
    ):
        temporary_path.write_bytes(model_bytes)
    return model_bytes


def _find_image_input(inputs: list[Any], extra_input_names: list[str], path: Path) -> Any:
    """Return the session's one input that takes images, or raise a UserError."""
    candidates = [argument for argument in inputs if argument.name not in extra_input_names]
    if len(candidates) == 1 and candidates[0].type in _DTYPE_BY_ONNX_TYPE and len(candidates[0].shape) == 4:
        return candidates[0]
    descriptions = format_truncated_list(f"{argument.name} {argument.type} {argument.shape}" for argument in inputs)
    raise UserError(
        f"{path} takes {descriptions}. Export it with one input of images, of four axes, as floats or uint8; "
        f"any others must be called {' or '.join(EXTRA_INPUT_NAMES)}."
    )


def _read_metadata(session: Any) -> dict[str, Any]:
    """Return the metadata that `export_to_onnx` wrote, with its arrays decoded. It is empty for any other file."""
    metadata = json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}"))
    encoded_photo_hashes = metadata.pop("trained_photos", None)
    if encoded_photo_hashes:
        metadata["trained_photos"] = np.frombuffer(base64.b64decode(encoded_photo_hashes), np.int64)
    encoded_signatures = metadata.pop("trained_signatures", None)
    if encoded_signatures:
        signature_bytes = np.frombuffer(base64.b64decode(encoded_signatures["data"]), np.uint8)
        metadata["trained_signatures"] = signature_bytes.reshape(encoded_signatures["shape"])
    return metadata


class OnnxNetwork:
    """An ONNX file as a network that takes float32 (N, C, height, width), whatever dtype and layout the file has.

    Attributes:
        path: The file.
        shape: The input's shape, as (N, C, height, width). A dynamic axis is a string or None.
        range: The input values of black and white, if the file implies them, as a uint8 input does, or None.
        needs: The names of the file's inputs other than the images.
        kind: The `Model.KIND` in the file's metadata, such as `recognizer`, or None.
        declaration: The arguments of `Model` in the file's metadata, such as the input's size, channels and range, and
            the hashes of the training photographs. It is empty unless this package exported the file.
        mixes_images: True if an image's output depends on its batch, or None if the runner has to test that.
        draws_random_numbers: Whether the graph has a random operator.
    """

    # `ArrayRunner` reads this, and lets several threads call the network at once.
    thread_safe = True

    def __init__(self, path: Path, device: str = "cpu") -> None:
        self.path = path
        self._device = device
        self._session = open_session(path, path, device)

        file_bytes = path.read_bytes()
        # Dynamic quantization takes its scales from the whole batch, so one image would change another's output.
        self.mixes_images = True if b"DynamicQuantize" in file_bytes else None
        self.draws_random_numbers = bool(_RANDOM_OPERATOR_PATTERN.search(file_bytes))

        inputs = self._session.get_inputs()
        self._input_dtypes = {argument.name: _DTYPE_BY_ONNX_TYPE.get(argument.type) for argument in inputs}
        # A lone input takes the images, whatever its name.
        self.needs = [name for name in EXTRA_INPUT_NAMES if name in self._input_dtypes and len(inputs) > 1]
        image_input = _find_image_input(inputs, self.needs, path)
        self._image_input_name = image_input.name
        self._takes_uint8 = self._input_dtypes[image_input.name] is np.uint8
        self.range = (0, 255) if self._takes_uint8 else None

        self.shape = list(image_input.shape)
        self._is_channels_last = self.shape[1] not in _IMAGE_CHANNEL_COUNTS and self.shape[3] in _IMAGE_CHANNEL_COUNTS
        if self._is_channels_last:
            batch_size, height, width, channel_count = self.shape
            self.shape = [batch_size, channel_count, height, width]

        self._output_names = [argument.name for argument in self._session.get_outputs()]
        self.declaration = _read_metadata(self._session)
        self.kind = self.declaration.pop("kind", None)

    def reseed(self, seed: int) -> None:
        """Seed the graph's random operators. It reopens the file, because ONNX Runtime seeds them only then."""
        import onnxruntime

        onnxruntime.set_seed(seed)
        self._session = open_session(self.path, self.path, self._device)

    @property
    def is_opencv_compatible(self) -> bool:
        """Whether it is one deterministic, batch-independent file with one float32 NCHW input and one output.

        Only such a file is run on OpenCV.
        """
        if list(self._input_dtypes.values()) != [np.float32] or len(self._output_names) != 1:
            return False
        if self._is_channels_last or self.draws_random_numbers or self.mixes_images:
            return False
        return not find_external_data_files(self.path)

    def __call__(self, images: np.ndarray, **extras: np.ndarray) -> Any:
        """Return the only output, or all outputs by name. Generated images are returned with their channels first."""
        if self._is_channels_last:
            images = images.transpose(0, 2, 3, 1)
        if self._takes_uint8:
            images = images.round()
        inputs = extras | {self._image_input_name: images}
        feed = {name: np.ascontiguousarray(values, self._input_dtypes[name]) for name, values in inputs.items()}
        outputs = self._session.run(None, feed)
        if self._is_channels_last:
            outputs = [
                output.transpose(0, 3, 1, 2) if output.ndim == 4 and output.shape[1] != 3 else output
                for output in outputs
            ]
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(self._output_names, outputs, strict=True))
