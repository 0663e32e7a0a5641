"""This process's rank (its index) in a torchrun job, and the number of CPUs that it may use."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from m2fpa_bench.core.logging import is_torchrun_job


@dataclass(frozen=True)
class RankInfo:
    """A process's position in a torchrun job. The defaults describe a single process.

    Attributes:
        rank: The process's index in the job.
        world_size: The number of processes in the job.
        local_rank: The process's index on its machine.
        local_world_size: The number of the job's processes on that machine.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """Return this process's position, from the environment variables that torchrun sets."""
        if not is_torchrun_job():
            return cls()
        return cls(
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which prints messages and writes the job's shared files."""
        return self.rank == 0

    def select_assigned_items[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's round-robin share of `items`. If all ranks pass the same items, each goes to one rank."""
        return items[self.rank :: self.world_size]


def _list_cgroups(membership_file: Path) -> set[Path]:
    """Return the relative paths of this process's control groups and of all their ancestors."""
    cgroups = {Path()}
    with suppress(OSError):
        for line in membership_file.read_text().splitlines():
            # A line has the form `hierarchy:controllers:/path`.
            cgroup = Path(line.split(":", 2)[2].lstrip("/"))
            cgroups.update([cgroup, *cgroup.parents])
    return cgroups


def _read_cgroup_quota(files: Sequence[Path]) -> float:
    """Return quota / period from `files`, which together hold those two integers, or infinity without a limit."""
    try:
        quota, period = map(int, " ".join(file.read_text() for file in files).split())
    except (OSError, ValueError):  # cgroup v2 writes "max" for no limit.
        return math.inf
    return quota / period if quota > 0 else math.inf  # cgroup v1 writes -1.


@cache
def read_cpu_quota(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership_file: Path = Path("/proc/self/cgroup")
) -> float:
    """Return a container's CPU limit as a number of CPUs, or infinity if there is none.

    It is the smallest quota of this process's control groups and their ancestors, under cgroup v1 or v2.
    """
    quotas = []
    for cgroup in _list_cgroups(membership_file):
        v1_directory = cgroup_root / "cpu" / cgroup
        quotas.append(_read_cgroup_quota([v1_directory / "cpu.cfs_quota_us", v1_directory / "cpu.cfs_period_us"]))
        quotas.append(_read_cgroup_quota([cgroup_root / cgroup / "cpu.max"]))
    return min(quotas)


def get_cpu_count() -> int:
    """Return the number of CPUs for this rank: those that affinity and quota allow, divided among the local ranks."""
    visible_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allowed_count = math.ceil(min(visible_count, read_cpu_quota()))
    return max(1, allowed_count // RankInfo.from_environment().local_world_size)
