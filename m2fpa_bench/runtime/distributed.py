"""Synchronization and data exchange among the processes (ranks) of a torchrun job.

Every rank must make the same calls in the same order. Rank 0 is the main rank. Outside torchrun, gathering and
waiting return at once and do not import torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.files import lock_output_directory
from m2fpa_bench.runtime.ranks import RankInfo

_MAIN_RANK = 0
# A rank that has finished its work may wait hours for the others.
_TIMEOUT = timedelta(days=7)


def initialize_process_group() -> Any:
    """Start the gloo process group if necessary, and return the `torch.distributed` module. It requires torchrun."""
    torch_distributed = import_module("torch.distributed")
    if not torch_distributed.is_initialized():
        torch_distributed.init_process_group("gloo", timeout=_TIMEOUT)
    return torch_distributed


def _receive_object(torch_distributed: Any, source_rank: int) -> Any:
    received_objects = [None]
    torch_distributed.recv_object_list(received_objects, source_rank)
    return received_objects[0]


def gather_from_ranks[T](value: T, broadcast: bool = True) -> list[T]:
    """Wait for every rank's picklable `value`, and return the values in rank order.

    If `broadcast` is false, only the main rank receives them, and the other ranks return an empty list.

    Raises:
        UserError: If another rank has exited.
    """
    rank_info = RankInfo.from_environment()
    if rank_info.world_size == 1:
        return [value]
    torch_distributed = initialize_process_group()
    other_ranks = range(1, rank_info.world_size)
    # Point-to-point messages, because gloo frees a collective's tensors in a background thread, which aborts a process
    # that is exiting.
    try:
        if not rank_info.is_main:
            torch_distributed.send_object_list([value], _MAIN_RANK)
            return _receive_object(torch_distributed, _MAIN_RANK) if broadcast else []
        values = [value] + [_receive_object(torch_distributed, rank) for rank in other_ranks]
        if broadcast:
            for rank in other_ranks:
                torch_distributed.send_object_list([values], rank)
        return values
    except RuntimeError as error:
        raise UserError("Another rank has stopped; its own message gives the cause.") from error


def wait_for_all_ranks() -> None:
    """Block until every rank has called this function (a barrier)."""
    gather_from_ranks(None)


@contextmanager
def lock_output_directory_for_job(directory: Path, *marker_names: str) -> Iterator[None]:
    """Hold `lock_output_directory` on the main rank from before any rank enters the block until all have left it.

    `marker_names` are the files of which any one shows that this command wrote a non-empty `directory` before.
    """
    is_main = RankInfo.from_environment().is_main
    with lock_output_directory(directory, *marker_names) if is_main else nullcontext():
        wait_for_all_ranks()
        yield
        wait_for_all_ranks()
