"""Communication among ranks. Each test runs one function of this module in every rank of a torchrun job."""

import atexit
import ctypes
import json
import os
import sys
import time
from pathlib import Path

import pytest

from m2fpa_bench.runtime.distributed import gather_from_ranks, wait_for_all_ranks

pytestmark = pytest.mark.slow


def write_gathered_values():
    rank = int(os.environ["RANK"])
    results = [
        gather_from_ranks("x" * rank),
        gather_from_ranks([rank] * rank, broadcast=False),
        gather_from_ranks(None),
    ]
    Path(f"{rank}.json").write_text(json.dumps(results))


class SlowFinalizer:
    """Releases the GIL for 0.3 seconds when it is destroyed."""

    def __del__(self, sleep=time.sleep):
        sleep(0.3)


def simulate_exit_with_delayed_threads():
    """Exit right after a barrier, while background threads are delayed as on a busy machine.

    Those threads first run during an exit handler that sleeps without releasing the GIL. `SlowFinalizer` then releases
    it during interpreter shutdown. A native thread that acquires it at that point aborts the process.
    """
    atexit.register(ctypes.PyDLL(None).usleep, 200_000)
    wait_for_all_ranks()
    cpus = sorted(os.sched_getaffinity(0))
    rank_cpu = cpus[int(os.environ["RANK"]) % len(cpus)]
    for thread_id in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread_id, [rank_cpu])
        if thread_id != os.getpid():
            os.sched_setscheduler(thread_id, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(60)
    wait_for_all_ranks()


def run_in_ranks(statements, rank_count):
    """Run `statements`, which may use this module's names, under torchrun, and assert that every rank succeeds."""
    # The ranks import this module too, and do not need the slow imports of `tests.support`.
    from tests.support import spawn_command

    Path("program.py").write_text("\n".join(["from tests.runtime.test_distributed import *", *statements]))
    process = spawn_command(module="program", ranks=rank_count)
    assert process.returncode == 0, process.stderr


def test_gather_from_ranks_returns_values_in_rank_order():
    run_in_ranks(["write_gathered_values()"], rank_count=3)
    for rank in range(3):
        broadcast_strings, unbroadcast_lists, broadcast_nones = json.loads(Path(f"{rank}.json").read_text())
        assert broadcast_strings == ["", "x", "xx"]
        assert unbroadcast_lists == ([[], [1], [2, 2]] if rank == 0 else [])
        assert broadcast_nones == [None] * 3


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="It needs Linux's control of threads")
def test_rank_does_not_abort_when_exiting_right_after_barrier():
    run_in_ranks(["finalizer = SlowFinalizer()", "simulate_exit_with_delayed_threads()"], rank_count=2)
