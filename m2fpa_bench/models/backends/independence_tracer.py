"""Proof that a torch network treats each image separately, from the operations of one ordinary forward pass.

A per-image tensor is one whose row i depends only on image i of the batch. The inputs are per-image tensors, and a list
of common operations is known to preserve that property. If the output has it too, the runner can skip the extra forward
passes of `models.batch_dependence`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, override

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

# If the result's first dimension is still the batch, the operations of the next two sets compute each of its rows from
# the same row of their inputs.
_ELEMENTWISE_OPERATIONS = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "clamp", "clip", "sigmoid", "tanh"),
    *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardtanh", "hardswish", "hardsigmoid"),
}
# Their first tensor is the data, and any others must be weights.
_SINGLE_INPUT_OPERATIONS = {
    *("view", "reshape", "flatten", "contiguous", "clone", "float", "as_tensor", "dropout", "dropout2d"),
    *("conv2d", "conv_transpose2d", "linear", "prelu", "group_norm", "instance_norm", "interpolate", "pad"),
    *("avg_pool2d", "max_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "pixel_shuffle"),
}
# These keep the rows separate unless their `dim` argument includes the batch dimension.
_DIMENSION_OPERATIONS = {"flip", "cat", "mean", "sum", "normalize", "softmax"}
# These read no values. `get` is the access to an attribute such as `shape`.
_METADATA_OPERATIONS = {"get", "len", "size", "dim"}


def _is_along_non_batch_dimensions(operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], ndim: int) -> bool:
    """Return whether a call of one of `_DIMENSION_OPERATIONS` names its dimensions, and none is the batch's."""
    positional_dimensions = args[1:] if operation == "flip" else args[1:2]
    dimensions = tree_leaves(kwargs.get("dim", kwargs.get("dims", positional_dimensions)))
    return bool(dimensions) and all(isinstance(dimension, int) and dimension % ndim != 0 for dimension in dimensions)


class IndependenceTracer(TorchFunctionMode):
    """A context manager that tracks the per-image tensors of a forward pass.

    It reads no values, so it never waits for a GPU. An unknown operation on a per-image tensor leaves the independence
    unproven.

    Args:
        network: The network, whose parameters and buffers count as constants.
        inputs: Its input tensors, each with one row for each image.
    """

    def __init__(self, network: nn.Module, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._constant_ids = {id(tensor) for tensor in (*network.parameters(), *network.buffers())}
        # It serves as a set that compares by identity, and keeps no tensor alive.
        self._per_image_tensors = WeakTensorKeyDictionary(dict.fromkeys(inputs))
        self._has_unknown_operation = False

    def is_independent(self, output: Tensor) -> bool:
        """Return whether each row of `output` is proven to depend only on the same row of the inputs."""
        return not self._has_unknown_operation and output in self._per_image_tensors

    @override
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(tensor in self._per_image_tensors for tensor in tensors):
            return result
        # Without underscores, `__add__` and the in-place `add_` are both `add`.
        operation = getattr(func, "__name__", "").strip("_")
        if not isinstance(result, Tensor):
            self._has_unknown_operation |= operation not in _METADATA_OPERATIONS
        elif self._is_per_image_result(operation, tensors, args, kwargs, result):
            self._per_image_tensors[result] = None
        else:
            self._has_unknown_operation = True
        return result

    def _is_per_image_result(
        self, operation: str, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor
    ) -> bool:
        """Return whether `result` is a per-image tensor. `tensors` are all tensors among the call's arguments."""
        data_tensors = [tensor for tensor in tensors if id(tensor) not in self._constant_ids]
        for tensor in data_tensors:
            if tensor not in self._per_image_tensors or tensor.shape[:1] != result.shape[:1]:
                return False
        if operation in _ELEMENTWISE_OPERATIONS:
            # Broadcasting would move the batch dimension of a tensor that has fewer dimensions.
            return all(tensor.ndim == result.ndim for tensor in data_tensors)
        if operation in _DIMENSION_OPERATIONS:
            return _is_along_non_batch_dimensions(operation, args, kwargs, data_tensors[0].ndim)
        # In training mode a batch norm uses the batch's own statistics, which mixes the images.
        uses_running_statistics = operation == "batch_norm" and kwargs.get("training") is False
        has_single_input = len(data_tensors) == 1 and data_tensors[0] is tensors[0]
        return has_single_input and (operation in _SINGLE_INPUT_OPERATIONS or uses_running_statistics)
