"""The tensor exchanges of data-parallel training. A rank is one process of a torchrun job.

Every rank must call these functions in the same order.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from m2fpa_bench.runtime.distributed import initialize_process_group
from m2fpa_bench.runtime.ranks import RankInfo


@cache
def _get_nccl_group() -> Any:
    """Return the process group for GPU tensors, which is created once. The default group exchanges CPU tensors."""
    return initialize_process_group().new_group(backend="nccl")


def sum_across_ranks(values: Tensor) -> Tensor:
    """Replace the contiguous tensor `values` by its sum over all ranks, and return it."""
    initialize_process_group().all_reduce(values, group=_get_nccl_group() if values.is_cuda else None)
    return values


def broadcast_weights(network: nn.Module) -> None:
    """Overwrite the parameters and buffers of `network` with those of rank 0.

    Seeding is not enough, because a user's network may be initialised by a random generator that we do not seed.
    """
    if RankInfo.from_environment().world_size == 1:
        return
    for tensor in (*network.parameters(), *network.buffers()):
        host_tensor = tensor.detach().cpu().contiguous()
        initialize_process_group().broadcast(host_tensor, 0)
        tensor.detach().copy_(host_tensor)


def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Replace the gradient of each parameter by its mean over all ranks.

    Unlike `DistributedDataParallel`, this runs once for each optimiser step, so a training step may call its networks
    in any way. A parameter that has a gradient on no rank keeps none, as in a single process.
    """
    # After the reduction, this is the number of ranks on which each parameter has a gradient.
    rank_counts = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
    initialize_process_group().all_reduce(rank_counts)

    gradients = []
    for parameter, rank_count in zip(parameters, rank_counts.tolist(), strict=True):
        if not rank_count:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    if not gradients:
        return

    flat_gradients = sum_across_ranks(torch.cat([gradient.flatten() for gradient in gradients]))
    flat_gradients /= RankInfo.from_environment().world_size
    mean_gradients = flat_gradients.split([gradient.numel() for gradient in gradients])
    for gradient, mean_gradient in zip(gradients, mean_gradients, strict=True):
        gradient.copy_(mean_gradient.view(gradient.shape))
