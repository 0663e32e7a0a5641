"""Conversion of SFace's ONNX file to the torch module `SFace`.

The published file has a batch norm after each convolution, and one on each side of the final linear layer. Its
quantized release has those after the convolutions folded into the weights. The torch module has no batch norms, so all
that remain are folded here.

SFace is a face recognizer. To fold a batch norm is to merge its scale and shift into an adjacent layer's weight and
bias. `Gemm` is ONNX's operator for a linear layer.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from torch import Tensor

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models.loading.tensors import fold_batch_norm, freeze_for_inference
from m2fpa_bench.models.networks.sface import SFace

_DEFAULT_BATCH_NORM_EPSILON = 1e-5


def _iter_weighted_nodes(path: Path) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield the operator and the float32 weights of each node that has any. A batch norm's are a scale and a shift."""
    graph = onnx.load(path, format="protobuf").graph
    tensors = {
        initializer.name: torch.tensor(onnx.numpy_helper.to_array(initializer)).float()
        for initializer in graph.initializer
    }
    for node in graph.node:
        weights = [tensors[name] for name in node.input if name in tensors]
        if node.op_type in ("Cast", "Identity") and weights:
            tensors[node.output[0]] = weights[0]  # The node only gives a weight another name.
        elif node.op_type == "BatchNormalization":
            epsilons = (attribute.f for attribute in node.attribute if attribute.name == "epsilon")
            epsilon = next(epsilons, _DEFAULT_BATCH_NORM_EPSILON)
            weight, bias, mean, variance = weights
            yield node.op_type, list(fold_batch_norm(weight, bias, mean, variance, epsilon))
        elif node.op_type in ("Conv", "Gemm", "PRelu"):
            yield node.op_type, weights


def _fold_preceding_norm(weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Fold a per-channel scale and shift into the linear layer that reads the flattened feature map."""
    pixel_count = weight.shape[1] // len(scale)
    return weight * scale.repeat_interleave(pixel_count), bias + weight @ shift.repeat_interleave(pixel_count)


def _fold_following_norm(weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Fold a per-channel scale and shift into the convolution or linear layer whose output they apply to."""
    broadcast_shape = [-1] + [1] * (weight.ndim - 1)
    return weight * scale.view(broadcast_shape), bias * scale + shift


def _read_parameters(path: Path) -> list[Tensor]:
    """Return the file's parameters in the order of the state dict of `SFace`."""
    parameters: list[Tensor] = []
    previous_operator = ""
    norm_before_linear: list[Tensor] = []
    for operator, weights in _iter_weighted_nodes(path):
        if operator == "PRelu":
            parameters.append(weights[0].flatten())
        elif operator in ("Conv", "Gemm"):
            weight = weights[0]
            bias = weights[1] if len(weights) == 2 else torch.zeros(len(weight))
            if norm_before_linear:
                weight, bias = _fold_preceding_norm(weight, bias, *norm_before_linear)
            parameters += [weight, bias]
        elif previous_operator == "PRelu":  # The only batch norm after an activation precedes the linear layer.
            norm_before_linear = weights
        else:
            weight, bias = parameters[-2:]
            parameters[-2:] = _fold_following_norm(weight, bias, *weights)
        previous_operator = operator
    return parameters


def load_sface_from_onnx(path: Path) -> SFace:
    """Return the frozen torch network with the weights of the ONNX file at `path`.

    Raises:
        UserError: If the file holds another architecture.
    """
    with torch.device("meta"):  # This skips the allocation and the random initialization.
        network = SFace()
    try:
        state_dict = dict(zip(network.state_dict(), _read_parameters(path), strict=True))
        network.load_state_dict(state_dict, assign=True)
    except (ValueError, RuntimeError, IndexError):
        raise UserError(f"{path} does not have SFace's layers. Give it a name of its own, with like=sface.") from None
    return freeze_for_inference(network)
