import errno
import multiprocessing.synchronize
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.runtime.pools import map_in_processes
from tests.support import build_environment, write_subjects_csv

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the workers are threads")

SCRIPT_WITHOUT_MAIN_GUARD = """
from m2fpa_bench.prepare import prepare

print("started")
print(prepare("images/people.csv", landmarks="none", parser="none", size=64, workers=2))
"""

SCRIPT_WITH_BLOCKED_WORKERS = f"""
import os
import time

from m2fpa_bench.runtime import pools

def print_pid_and_block(_):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

list(pools.{map_in_processes.__name__}(print_pid_and_block, range(2), 2))
"""


def is_running(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        process_state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return process_state != "Z"


@requires_fork
def test_map_in_processes_returns_worker_results_in_order():
    results = list(map_in_processes(lambda item: (item, os.getpid()), range(20), 2))
    assert [item for item, _ in results] == list(range(20))
    assert os.getpid() not in {pid for _, pid in results}


def test_map_in_processes_runs_single_item_in_calling_process():
    assert list(map_in_processes(lambda _: os.getpid(), [0], 2)) == [os.getpid()]


@requires_fork
def test_map_in_processes_reuses_buffers_for_results_of_any_size():
    sizes = [300_000, 0, 5, 70_000] * 10
    results = list(map_in_processes(lambda index: bytes([index]) * sizes[index], range(len(sizes)), 2))
    assert results == [bytes([index]) * size for index, size in enumerate(sizes)]


def test_map_in_processes_works_without_shared_memory(monkeypatch):
    def raise_read_only_error(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "__init__", raise_read_only_error)
    assert list(map_in_processes(lambda number: 2 * number, range(5), 2)) == [0, 2, 4, 6, 8]


@requires_fork
def test_map_in_processes_reports_killed_worker():
    def kill_first_worker(index):
        if index == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(UserError, match="fewer --workers"):
        list(map_in_processes(kill_first_worker, range(4), 2))


@requires_fork
def test_worker_ignores_sigterm_that_is_not_from_parent():
    def send_sigterm_to_self(item):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.02)
        return item

    assert list(map_in_processes(send_sigterm_to_self, range(4), 2)) == [0, 1, 2, 3]


@requires_fork
def test_workers_do_not_rerun_script_without_main_guard():
    write_subjects_csv(Path("images"))
    Path("script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=build_environment())
    assert process.stdout.split() == ["started", "prepared"], process.stderr


@requires_fork
def test_workers_exit_when_parent_is_killed():
    command_line = [sys.executable, "-c", SCRIPT_WITH_BLOCKED_WORKERS]
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, env=build_environment()) as parent:
        worker_pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.kill()
    deadline = time.monotonic() + 20
    while any(map(is_running, worker_pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_running, worker_pids))
