"""The loaders of the published recognizers.

A published recognizer is a third party's face recognition model that this package knows by name. Each one's record in
the directory `protocols/published` names one of these functions as its `constructor`. All take the path of a weight
file and a device, and return the network. Most ignore the device, because `TorchRunner` later moves a torch network
there. torch is imported only where it is needed, so the ONNX models run without it.
"""

from pathlib import Path
from typing import Any

from m2fpa_bench.models.backends.onnx import OnnxNetwork, read_graph

# The library insightface looks for the input's normalization among this many leading nodes of a graph.
_INSPECTED_NODE_COUNT = 8


def _load_torch_network(
    network_class: Any, path: Path, network_name: str, ignored_key: str = "", **arguments: Any
) -> Any:
    """Build `network_class(**arguments)`, and load the file's state dict into it, apart from `ignored_key`."""
    import torch

    from m2fpa_bench.models.loading.tensors import load_state_dict_strictly, read_state_dict

    state_dict = read_state_dict(path)
    state_dict.pop(ignored_key, None)
    with torch.device("meta"):  # This skips the allocation and the random initialization.
        network = network_class(**arguments)
    return load_state_dict_strictly(network, state_dict, path, network_name)


def load_lightcnn29v2(path: Path, device: str) -> Any:
    """Load LightCNN-29 v2, without its classification layer."""
    from m2fpa_bench.models.networks.lightcnn import LightCNN

    return _load_torch_network(LightCNN, path, "LightCNN-29 v2", ignored_key="fc2.weight")


def load_ir50(path: Path, device: str) -> Any:
    """Load IR-50, a ResNet with improved residual units, as the library face.evoLVe publishes it."""
    from m2fpa_bench.models.networks.irnet import IRNet

    return _load_torch_network(IRNet, path, "IR-50")


def load_irse50(path: Path, device: str) -> Any:
    """Load IR-SE-50, which is IR-50 with squeeze-and-excitation blocks, as the library facexlib publishes it."""
    from m2fpa_bench.models.networks.irnet import IRNet

    return _load_torch_network(IRNet, path, "IR-SE-50", squeeze=True)


class _SFaceOnnxNetwork(OnnxNetwork):
    """SFace's ONNX file. `convert_to_torch` calls its `to_torch`, for training and for GPUs."""

    def to_torch(self) -> Any:
        from m2fpa_bench.models.networks.sface_onnx import load_sface_from_onnx

        return load_sface_from_onnx(self.path)


def load_sface(path: Path, device: str) -> OnnxNetwork:
    """Open SFace on the CPU. For any other device, `create_runner` converts it to torch."""
    return _SFaceOnnxNetwork(path)


def _has_input_normalization(path: Path) -> bool:
    """Return whether an ONNX graph begins by subtracting from its input and then multiplying it."""
    nodes = read_graph(path).node
    # This is insightface's own test, which relies on the nodes' names.
    leading_names = [node.name for node in nodes[:_INSPECTED_NODE_COUNT]]
    has_subtraction = any(name.startswith(("Sub", "_minus")) for name in leading_names)
    has_multiplication = any(name.startswith(("Mul", "_mul")) for name in leading_names)
    operators = [node.op_type for node in nodes if node.op_type not in ("Cast", "Constant", "Identity")]
    return (has_subtraction and has_multiplication) or operators[:2] == ["Sub", "Mul"]


def load_insightface(path: Path, device: str) -> OnnxNetwork:
    """Open one of insightface's ONNX recognizers. Those converted from MXNet take unnormalized values, 0 to 255."""
    network = OnnxNetwork(path, device)
    if _has_input_normalization(path):
        network.range = (0, 255)
    return network
