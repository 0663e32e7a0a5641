"""Batch normalisation over the global batch of a torchrun job, on CPUs and GPUs.

A rank is one process of the job, and the global batch is the union of all ranks' batches.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, override

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.training.collectives import sum_across_ranks

_BACKWARD_FUNCTIONS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _DifferentiableSum(torch.autograd.Function):
    """The sum of a tensor over all ranks. Its gradient is the sum of the ranks' gradients."""

    @staticmethod
    @override
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return sum_across_ranks(values.clone())

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _DifferentiableSum.apply(gradient.contiguous())


def _apply_global_batch_norm(
    activations: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Compute `F.batch_norm` with the statistics of all ranks' `activations`, whose batch sizes may differ.

    Like that function, it updates `running_mean` and `running_var` in place if `training`.
    """
    if not training:
        return F.batch_norm(activations, running_mean, running_var, weight, bias, training, momentum, eps)
    reduced_dimensions = [0, *range(2, activations.ndim)]
    channel_shape = [1, -1, *[1] * (activations.ndim - 2)]
    values = activations.float()
    local_variance, local_mean = torch.var_mean(values, reduced_dimensions, correction=0)
    local_count = values.numel() // values.shape[1]

    # In float64, the difference of the moments keeps float32's precision where the mean is far from 0.
    local_mean = local_mean.double()
    local_moments = torch.stack([torch.ones_like(local_mean), local_mean, local_variance + local_mean.square()])
    count, total, square_total = _DifferentiableSum.apply(local_count * local_moments)
    mean = total / count
    variance = square_total / count - mean.square()

    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt().float()
    if weight is not None:
        scale = scale * weight
    normalized = (values - mean.float().view(channel_shape)) * scale.view(channel_shape)
    if bias is not None:
        normalized = normalized + bias.view(channel_shape)
    return normalized.to(activations.dtype)


class _GlobalBatchNormMode(TorchFunctionMode):
    """Redirects every call of `F.batch_norm` to `_apply_global_batch_norm`.

    Unlike `nn.SyncBatchNorm`, it replaces no module, and also covers subclasses, functional calls and CPUs.
    """

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _BACKWARD_FUNCTIONS:
            # torch disables a mode inside its handler, but activation checkpointing reruns batch norms during backward.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs or {})
        function = _apply_global_batch_norm if func is F.batch_norm else func
        return function(*args, **(kwargs or {}))


def synchronize_batch_norms() -> AbstractContextManager[Any]:
    """Return a context in which batch norms in training mode use the statistics of all ranks.

    Every rank must call the same batch norms in the same order. In a single process the context does nothing.
    """
    return _GlobalBatchNormMode() if RankInfo.from_environment().world_size > 1 else nullcontext()
