"""Running torch networks on ncnn, whose float32 Winograd convolutions need about half of torch's time on a CPU.

The translation records the torch functions of one forward pass as a graph of ncnn layers (see `backends.ncnn_layers`),
fuses some of them, and serializes the graph in ncnn's formats. A blob is ncnn's term for a named tensor between layers.

Each image runs alone on one core, so neither the batch size nor the number of workers can change a result.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, override

import ncnn
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from m2fpa_bench.models.backends.ncnn_layers import TRANSLATIONS, NcnnLayer
from m2fpa_bench.models.backends.torch_runtime import enable_evaluation_mode, require_ieee_float32
from m2fpa_bench.runtime.memory import enable_memory_reuse

# These functions read a tensor's shape, and not its values, so they need no layer.
_METADATA_FUNCTION_NAMES = ("__get__", "__len__", "dim", "size")
_INPUT_BLOB = "input"
_OUTPUT_BLOB = "output"
_PARAM_FILE_MAGIC_NUMBER = "7767517"
# The ids of the parameters that give a Convolution layer a built-in activation.
_ACTIVATION_TYPE_ID = 9
_ACTIVATION_PARAMS_ID = -23310
_LEAKY_RELU_ACTIVATION_TYPE = 2
# Reduced precision and the GPU would change the results.
_DISABLED_OPTIONS = (
    "use_fp16_storage",
    "use_fp16_packed",
    "use_fp16_arithmetic",
    "use_bf16_storage",
    "use_vulkan_compute",
)


@dataclass
class _GraphNode:
    """A layer, with the names of the blobs that it reads and writes."""

    layer: NcnnLayer
    inputs: list[str]
    outputs: list[str]


class _GraphRecorder(TorchFunctionMode):
    """A context manager that records, in `nodes`, each torch function that depends on the tensor `example`.

    Unlike `torch.fx` tracing, it does not affect other threads.
    """

    def __init__(self, example: Tensor) -> None:
        super().__init__()
        self.nodes = [_GraphNode(NcnnLayer("Input"), [], [_INPUT_BLOB])]
        self._blob_by_tensor_id = {id(example): _INPUT_BLOB}
        self._tensors = [example]  # These references keep Python from reusing a tensor's id.

    def get_blob(self, value: object) -> str | None:
        """Return the name of the blob that holds `value`, or None if it is not a recorded tensor."""
        return self._blob_by_tensor_id.get(id(value))

    def _find_input_blobs(self, arguments: Iterable[Any]) -> list[str]:
        blobs = []
        for argument in arguments:
            values = argument if isinstance(argument, tuple | list) else [argument]
            blobs += [self.get_blob(value) for value in values]
        return [blob for blob in blobs if blob]

    def _append_layers(self, layers: list[NcnnLayer], input_blobs: list[str]) -> list[str]:
        """Append layers that each read the previous one's output, and return the last one's output blobs."""
        for layer in layers:
            output_blobs = [f"b{len(self.nodes)}.{index}" for index in range(layer.output_count)]
            self.nodes.append(_GraphNode(layer, input_blobs, output_blobs))
            input_blobs = output_blobs
        return input_blobs

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        input_blobs = self._find_input_blobs(args)
        if not input_blobs or func.__name__ in _METADATA_FUNCTION_NAMES:
            return func(*args, **kwargs)
        try:
            layers = TRANSLATIONS[func.__name__](*args, **kwargs)
        except (KeyError, TypeError):  # The function, or one of its arguments, is not supported.
            raise NotImplementedError(f"this call of {func.__name__} has no translation") from None
        if layers[0].type_name == "BinaryOp" and len(input_blobs) != 2:
            raise NotImplementedError("arithmetic with a constant has no translation")
        output_blobs = self._append_layers(layers, input_blobs)

        result = func(*args, **kwargs)
        output_tensors = result if isinstance(result, tuple) else [result]
        for tensor, blob in zip(output_tensors, output_blobs, strict=True):
            self._blob_by_tensor_id[id(tensor)] = blob
            self._tensors.append(tensor)
        return result


def _count_consumers(nodes: list[_GraphNode]) -> Counter[str]:
    return Counter(blob for node in nodes for blob in node.inputs)


def _find_fusable_convolution(
    node: _GraphNode, earlier_nodes: list[_GraphNode], consumer_counts: Counter[str]
) -> NcnnLayer | None:
    """Return the convolution into which `node` can be fused, or None."""
    if node.layer.type_name not in ("Scale", "ReLU"):
        return None
    previous_node = earlier_nodes[-1]
    if node.inputs != previous_node.outputs or consumer_counts[node.inputs[0]] != 1:
        return None
    layer = previous_node.layer
    if layer.type_name == "PixelShuffle" and node.layer.type_name == "ReLU":
        layer = earlier_nodes[-2].layer  # A pixel shuffle only moves values, so the activation may precede it.
    if layer.type_name == "Convolution" and _ACTIVATION_TYPE_ID not in layer.params:
        return layer
    return None


def _fuse_into_convolution(convolution: NcnnLayer, layer: NcnnLayer) -> None:
    """Modify `convolution` so that it includes `layer`, a leaky ReLU or a per-channel scale and shift."""
    if layer.type_name == "ReLU":
        negative_slope = layer.params[0]
        convolution.params[_ACTIVATION_TYPE_ID] = _LEAKY_RELU_ACTIVATION_TYPE
        convolution.params[_ACTIVATION_PARAMS_ID] = f"1,{negative_slope}"  # An array starts with its length.
    else:
        # The tag is the marker of float32 that precedes a weight in ncnn's file.
        dtype_tag, weight, bias = convolution.weights
        scale, shift = layer.weights
        convolution.weights = [dtype_tag, weight * scale[:, None, None, None], bias * scale + shift]


def _fuse_nodes(nodes: list[_GraphNode]) -> list[_GraphNode]:
    """Fuse each batch norm and leaky ReLU into the convolution before it, if nothing else reads that one's output.

    In ncnn they are the layers Scale and ReLU. The nodes that remain are modified in place.
    """
    consumer_counts = _count_consumers(nodes)
    fused_nodes: list[_GraphNode] = []
    for node in nodes:
        convolution = _find_fusable_convolution(node, fused_nodes, consumer_counts)
        if convolution is None:
            fused_nodes.append(node)
        else:
            _fuse_into_convolution(convolution, node.layer)
            fused_nodes[-1].outputs = node.outputs
    return fused_nodes


def _insert_split_nodes(nodes: list[_GraphNode]) -> list[_GraphNode]:
    """Give each consumer of a blob a copy of its own, since in ncnn a blob has only one consumer."""
    unused_copies = {
        blob: [f"{blob}/{index}" for index in range(consumer_count)]
        for blob, consumer_count in _count_consumers(nodes).items()
        if consumer_count > 1
    }
    result = []
    for node in nodes:
        inputs = [unused_copies[blob].pop() if blob in unused_copies else blob for blob in node.inputs]
        result.append(_GraphNode(node.layer, inputs, node.outputs))
        for blob in node.outputs:
            if blob in unused_copies:
                result.append(_GraphNode(NcnnLayer("Split"), [blob], list(unused_copies[blob])))
    return result


def _format_param_file(nodes: list[_GraphNode]) -> str:
    """Return the graph in ncnn's text format: a header, and then one line for each layer."""
    blob_count = sum(len(node.outputs) for node in nodes)
    lines = [_PARAM_FILE_MAGIC_NUMBER, f"{len(nodes)} {blob_count}"]
    for index, node in enumerate(nodes):
        blob_counts = f"{len(node.inputs)} {len(node.outputs)}"
        params = [f"{param_id}={value}" for param_id, value in node.layer.params.items()]
        lines.append(" ".join([node.layer.type_name, f"l{index}", blob_counts, *node.inputs, *node.outputs, *params]))
    return "\n".join(lines) + "\n"


def _serialize_weights(nodes: list[_GraphNode]) -> bytes:
    weights = [weight for node in nodes for weight in node.layer.weights]
    return b"".join(weight.detach().cpu().contiguous().numpy().data for weight in weights)


class NcnnNetwork:
    """A translated network. `translate_to_ncnn` creates it."""

    # `ArrayRunner` reads this, and lets several threads call the network at once.
    thread_safe = True

    def __init__(self, nodes: list[_GraphNode]) -> None:
        # This makes the process's allocator keep freed memory, which speeds up repeated forward passes.
        enable_memory_reuse()
        self._weight_bytes = _serialize_weights(nodes)  # ncnn may keep pointers into them, so they must stay alive.
        self._net = ncnn.Net()
        self._net.opt.num_threads = 1
        for option in _DISABLED_OPTIONS:
            setattr(self._net.opt, option, False)
        error_code = self._net.load_param_mem(_format_param_file(nodes))
        if error_code:
            raise NotImplementedError("ncnn refused the translation")
        self._net.load_model_mem(self._weight_bytes)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Return the output for a float32 batch (N, C, height, width)."""
        return np.stack([self._run_image(image) for image in images])

    def _run_image(self, image: np.ndarray) -> np.ndarray:
        extractor = self._net.create_extractor()
        extractor.input(_INPUT_BLOB, ncnn.Mat(image).clone())  # A layer may work in place.
        error_code, output = extractor.extract(_OUTPUT_BLOB)
        if error_code:
            raise RuntimeError(f"ncnn failed with code {error_code}")
        return np.array(output)


def translate_to_ncnn(network: nn.Module, example: np.ndarray) -> tuple[NcnnNetwork, np.ndarray]:
    """Translate `network` by running it on `example`, a float32 batch (1, C, height, width).

    It moves `network` to the CPU.

    Returns:
        The translated network, and torch's output for the example, against which the caller can verify it.

    Raises:
        NotImplementedError: If the network uses an operation that has no translation.
    """
    example_tensor = torch.from_numpy(example.copy())
    with require_ieee_float32("cpu"), torch.no_grad(), enable_evaluation_mode(network.cpu()):
        with _GraphRecorder(example_tensor) as recorder:
            output = network(example_tensor)
        last_blob = recorder.get_blob(output)
        if not last_blob:
            raise NotImplementedError("its output is not one tensor")
        nodes = [*recorder.nodes, _GraphNode(NcnnLayer("Noop"), [last_blob], [_OUTPUT_BLOB])]
        return NcnnNetwork(_insert_split_nodes(_fuse_nodes(nodes))), output.numpy()
