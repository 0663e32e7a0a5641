"""Operator fusion for inference on a GPU.

A convolution's epilogue is what follows it: the bias, a batch norm, the activation, pooling and a residual addition. In
torch each of these is a separate pass over memory. This module rewrites a copy of a network so that the Triton kernel
in `backends.epilogue` does them all in one pass. `torch.compile` fuses them too, but takes many seconds to load.

LightCNN and IRNet, the face recognizers in `models.networks`, have fusion rules of their own. Maxout is the elementwise
maximum over equal groups of the channels, which LightCNN calls a max-feature-map.
"""

import copy
from collections.abc import Callable, Iterable
from functools import singledispatch
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.core.logging import get_logger, warn_of_fallback
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.loading.tensors import fold_batch_norm
from m2fpa_bench.models.networks import irnet, lightcnn
from m2fpa_bench.models.runner import call_network

logger = get_logger(__name__)

_CONVOLUTION_CLASSES = (nn.Conv2d, nn.ConvTranspose2d)
# The largest allowed difference between the fused and the original output, relative to the latter's L2 norm. On the
# networks that the `demo` command trains, rounding causes under a quarter of these.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.1}
# The rows of the kernel's per-channel coefficients.
_SCALE_ROW = 0
_SHIFT_ROW = 1
_SLOPE_ROW = 2


def _compute_scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    return fold_batch_norm(norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)


class FusedLayer(nn.Module):
    """A convolution, or a lone batch norm, together with the following layers that were fused into its epilogue.

    Args:
        layer: A convolution or an `nn.BatchNorm2d`. It is not modified.
        maxout_groups: The number of channel groups over which the maximum is taken. 1 disables it.

    Attributes:
        coefficients: (3, C): each channel's scale, shift and negative slope.
        has_activation: Whether a leaky ReLU with those slopes is applied.
        pool_size: The side of the window whose maximum and average are added, as in LightCNN. 1 disables pooling.
    """

    coefficients: Tensor

    def __init__(self, layer: Any, maxout_groups: int = 1) -> None:
        # Only a GPU build of torch includes Triton, so it is imported late.
        from m2fpa_bench.models.backends.epilogue import apply_epilogue

        super().__init__()
        self._apply_epilogue = apply_epilogue
        self.has_activation = False
        self.maxout_groups = maxout_groups
        self.pool_size = 1

        is_batch_norm = type(layer) is nn.BatchNorm2d
        channel_count = layer.num_features if is_batch_norm else layer.out_channels
        self.register_buffer("coefficients", layer.weight.new_ones(3, channel_count))
        self.coefficients[_SHIFT_ROW] = 0
        self.convolution: Any
        if is_batch_norm:
            self.convolution = nn.Identity()
            self.try_fuse_layer(layer)
        else:
            self.convolution = copy.deepcopy(layer)  # The network may use the same layer elsewhere.
            if layer.bias is not None:
                self.coefficients[_SHIFT_ROW] = layer.bias
            self.convolution.bias = None

    def try_fuse_layer(self, layer: Any) -> bool:
        """Append `layer` to the epilogue if the kernel supports it at this point, and return whether it did."""
        if self.has_activation or self.maxout_groups > 1:
            return False
        if type(layer) is nn.BatchNorm2d:
            scale, shift = _compute_scale_and_shift(layer)
            self.coefficients[_SCALE_ROW] = self.coefficients[_SCALE_ROW] * scale
            self.coefficients[_SHIFT_ROW] = self.coefficients[_SHIFT_ROW] * scale + shift
            return True
        if type(layer) in (nn.PReLU, nn.LeakyReLU):
            self.coefficients[_SLOPE_ROW] = layer.weight if type(layer) is nn.PReLU else layer.negative_slope
            self.has_activation = True
            return True
        return False

    @override
    def forward(self, features: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._apply_epilogue(
            self.convolution(features),
            self.coefficients,
            self.has_activation,
            self.maxout_groups,
            self.pool_size,
            residual,
        )


class PreNormFusedLayer(FusedLayer):
    """A fused convolution that also includes the batch norm before it.

    The norm's scale is folded into the weights. Its shift does not apply to the zero padding, so its effect differs at
    the borders, and becomes a bias map with a value for each pixel.
    """

    # The convolution's kernel applied to the norm's shift, as (out_channels, 1, kernel height, kernel width).
    shift_kernel: Tensor

    def __init__(self, norm: nn.BatchNorm2d, convolution: nn.Conv2d) -> None:
        super().__init__(convolution)
        scale, shift = _compute_scale_and_shift(norm)
        # It is float64, which autocast does not reduce.
        self.register_buffer("shift_kernel", (convolution.weight.double() * shift[:, None, None]).sum(1, keepdim=True))
        self.convolution.weight.data *= scale[:, None, None]
        self._bias_maps: dict[torch.Size, Tensor] = {}

    def _get_bias_map(self, input_size: torch.Size) -> Tensor:
        """Return the bias map for inputs of this (height, width), which is computed once."""
        if input_size not in self._bias_maps:
            ones = self.shift_kernel.new_ones(1, 1, *input_size)
            bias_map = F.conv2d(ones, self.shift_kernel, None, self.convolution.stride, self.convolution.padding)
            self._bias_maps[input_size] = bias_map.float().contiguous(memory_format=torch.channels_last)
        return self._bias_maps[input_size]

    @override
    def forward(self, features: Tensor, residual: Tensor | None = None) -> Tensor:
        bias_map = self._get_bias_map(features.shape[2:])
        return self._apply_epilogue(
            self.convolution(features), self.coefficients, self.has_activation, residual=residual, bias_map=bias_map
        )


class ResidualEpilogue(nn.Module):
    """A residual block whose addition is part of its last layer's epilogue, if that layer can be fused.

    Args:
        layers: The main branch, which is fused here.
        shortcut: Maps the block's input to the residual that is added. By default it is the identity.
    """

    def __init__(
        self, layers: Iterable[nn.Module], shortcut: Callable[[Tensor], Tensor] = lambda features: features
    ) -> None:
        super().__init__()
        fused_layers = _fuse_sequence(layers)
        self.leading_layers = nn.Sequential(*fused_layers[:-1])
        self.last_layer = fused_layers[-1]
        self.shortcut = shortcut

    @override
    def forward(self, features: Tensor) -> Tensor:
        hidden_features = self.leading_layers(features)
        residual = self.shortcut(features)
        if isinstance(self.last_layer, FusedLayer):
            return self.last_layer(hidden_features, residual)
        return self.last_layer(hidden_features) + residual


def concatenate_channels(*tensors: Tensor) -> Tensor:
    """Concatenate (N, C, height, width) tensors along the channels, in the dtype of the first.

    It copies them with the Triton kernel, because `torch.cat` is slow in the channels-last memory format.
    """
    from m2fpa_bench.models.backends.epilogue import apply_epilogue

    first_tensor = tensors[0]
    batch_size, _, height, width = first_tensor.shape
    channel_counts = [tensor.shape[1] for tensor in tensors]
    result = first_tensor.new_empty(batch_size, height, width, sum(channel_counts)).permute(0, 3, 1, 2)
    for tensor, result_slice in zip(tensors, result.split(channel_counts, 1), strict=True):
        identity_coefficients = torch.zeros(2, tensor.shape[1], device=tensor.device)
        identity_coefficients[_SCALE_ROW] = 1
        apply_epilogue(tensor.to(first_tensor.dtype), identity_coefficients, output=result_slice)
    return result


def _fuse_sequence(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Fuse layers that run one after another, merging each into its predecessor where that is possible."""
    fused_layers: list[nn.Module] = []
    for layer in layers:
        previous_layer = fused_layers[-1] if fused_layers else None
        if isinstance(previous_layer, FusedLayer) and previous_layer.try_fuse_layer(layer):
            continue
        fused_layers.append(fuse_layers(layer))
    return fused_layers


def _fuse_children(module: Any) -> Any:
    """Replace each child of `module` by its fused equivalent, and return `module`."""
    for name, child in module.named_children():
        setattr(module, name, fuse_layers(child))
    return module


@singledispatch
def fuse_layers(module: Any) -> Any:
    """Return an equivalent of `module` that uses the Triton kernel. `module` may be modified.

    This default rule can merge layers only within an `nn.Sequential`, since it cannot see into a `forward` method. A
    module class adds a rule of its own with `fuse_layers.register`.
    """
    if type(module) is nn.Sequential:
        return nn.Sequential(*_fuse_sequence(module))
    if type(module) in (*_CONVOLUTION_CLASSES, nn.BatchNorm2d):
        return FusedLayer(module)
    return _fuse_children(module)


@fuse_layers.register
def _skip_fused_layer(layer: FusedLayer) -> nn.Module:
    return layer


@fuse_layers.register
def _fuse_max_feature_map(layer: lightcnn.MaxFeatureMap) -> nn.Module:
    return FusedLayer(layer.filter, maxout_groups=2)


@fuse_layers.register
def _fuse_lightcnn_block(block: lightcnn.ResidualBlock) -> nn.Module:
    return ResidualEpilogue([block.conv1, block.conv2])


@fuse_layers.register
def _fuse_lightcnn(network: lightcnn.LightCNN) -> nn.Module:
    """Also move each pooling into the epilogue of the convolution before it."""
    fused_network = _fuse_children(network)
    fused_network.pool = nn.Identity()
    fused_network.conv1.pool_size = 2
    for transition_block in (fused_network.group1, fused_network.group2, fused_network.group4):
        transition_block.conv.pool_size = 2
    return fused_network


@fuse_layers.register
def _fuse_irnet_unit(unit: irnet.ResidualUnit) -> nn.Module:
    """Fuse the whole unit: its leading batch norm into its first convolution, and its addition into its last layer."""
    original_layers: list[Any] = list(unit.res_layer)
    first_norm, first_convolution, *later_layers = original_layers
    layers = [PreNormFusedLayer(first_norm, first_convolution), *later_layers]
    if isinstance(unit.shortcut_layer, nn.MaxPool2d):
        # That pooling only subsamples. Slicing is faster, because a GPU's pooling also writes each maximum's index.
        return ResidualEpilogue(layers, lambda features: features[..., ::2, ::2])
    return ResidualEpilogue(layers, fuse_layers(unit.shortcut_layer))


def create_fused_copy(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a frozen, fused copy of `network`, to be run under autocast to `dtype`.

    Its convolutions and linear layers are already in `dtype`, so autocast does not convert them on every call.
    """
    fused_network = fuse_layers(copy.deepcopy(network).eval().requires_grad_(False))
    for layer in fused_network.modules():
        if type(layer) in (*_CONVOLUTION_CLASSES, nn.Linear):
            layer.to(dtype)
    return fused_network


def _is_within_tolerance(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compare each image's output separately, so that one wrong output cannot hide in a large batch."""
    if actual.shape != expected.shape:
        return False
    actual = actual.float().flatten(1)
    expected = expected.float().flatten(1)
    return bool(((actual - expected).norm(dim=1) <= _TOLERANCES[dtype] * expected.norm(dim=1)).all())


class VerifiedFusedNetwork:
    """A network that switches to its fused copy once both have given the same output for one batch.

    If the outputs differ or the kernel fails, it logs one warning and continues with the original.

    Args:
        model: The model that the network belongs to.
        network: The original network, on its device.
        dtype: The precision of the surrounding autocast.
    """

    def __init__(self, model: Model, network: nn.Module, dtype: torch.dtype) -> None:
        self._model = model
        self._original_network = network
        self._dtype = dtype
        self._selected_network: nn.Module | None = None

    def __call__(self, images: Tensor, **extras: Tensor) -> Tensor:
        """Return the network's output."""
        if self._selected_network is not None:
            return self._selected_network(images, **extras)
        expected = call_network(self._model, self._original_network, images, extras)
        try:
            if not expected.isfinite().all():  # An overflow proves nothing, so the next batch decides.
                return expected
            fused_network = create_fused_copy(self._original_network, self._dtype)
            actual = call_network(self._model, fused_network, images, extras)
            if not _is_within_tolerance(actual, expected, self._dtype):
                raise ValueError("its output differs from torch's")
        except Exception as error:  # Triton may be absent, and it and its C compiler can fail in many ways.
            warn_of_fallback(logger, f"the Triton kernel for {self._model.name}", error.__cause__ or error)
            self._selected_network = self._original_network
            return expected
        self._selected_network = fused_network
        return actual
