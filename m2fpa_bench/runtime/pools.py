"""Parallel `map` over threads or forked processes, with results in input order.

Only a bounded number of items is submitted at a time, so memory use stays constant and cancellation is quick.
"""

import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle
from typing import Any, BinaryIO

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.runtime.ranks import get_cpu_count

# Constants of prctl(2) and memfd_create(2).
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_QUEUED_ITEMS_PER_WORKER = 3
_MAX_QUEUED_ITEMS = 128
# In a forked worker, the function to apply. It is inherited through the fork, so it need not be picklable.
_worker_function: Callable[[Any], Any]


@contextmanager
def _limit_library_threads() -> Iterator[None]:
    """Limit BLAS and OpenCV to one thread, so that the workers do not oversubscribe the CPUs.

    The limits apply to the whole process, until the block ends.
    """
    import cv2
    from threadpoolctl import threadpool_limits

    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(1)
        yield


def _map_in_executor[T, R](
    executor: Executor, function: Callable[[T], R], items: Iterable[T], prefetch_count: int
) -> Generator[R, None, None]:
    """Yield `function(item)` in order, with at most `prefetch_count` later items submitted."""
    pending_futures: deque[Future[R]] = deque()
    try:
        for item in items:
            pending_futures.append(executor.submit(function, item))
            if len(pending_futures) > prefetch_count:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    finally:
        for future in pending_futures:
            future.cancel()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], workers: int | None = None, prefetch_count: int | None = None
) -> Generator[R, None, None]:
    """Yield `function(item)` for all `items` in order, computed in threads. Use it for work that releases the GIL.

    `workers` is the number of threads, by default one per CPU. At most `prefetch_count` items are submitted beyond
    the one whose result is yielded next, by default three per thread.
    """
    worker_count = workers or get_cpu_count()
    with _limit_library_threads(), ThreadPoolExecutor(worker_count) as executor:
        yield from _map_in_executor(
            executor, function, items, prefetch_count or _QUEUED_ITEMS_PER_WORKER * worker_count
        )


def _wait_for_parent_sigterm(parent_pid: int) -> None:
    """Exit this process when its parent sends SIGTERM, and ignore SIGTERM from any other process.

    Job schedulers send SIGTERM to every process of a job, and the parent may need its workers until it has saved.
    """
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent_pid:
        pass
    os._exit(1)


def _initialize_worker(function: Callable[[Any], Any], parent_pid: int) -> None:
    """Set up a forked worker, so that only the parent handles Ctrl-C and SIGTERM and the worker dies with it."""
    global _worker_function
    _worker_function = function
    # Collecting the parent's garbage could free a CUDA tensor, which aborts a forked process.
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_wait_for_parent_sigterm, args=[parent_pid], daemon=True).start()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # The parent died before the prctl call.
        os._exit(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.


def _create_memory_file() -> BinaryIO:
    """Create an anonymous in-memory file through libc, since conda's builds of Python lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"m2fpa-bench", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "rb")


def _open_at_start(descriptor: int, mode: str) -> BinaryIO:
    """Return a file object at offset 0 of `descriptor`. Closing it leaves the descriptor open."""
    os.lseek(descriptor, 0, os.SEEK_SET)
    return open(descriptor, mode, closefd=False)  # type: ignore[return-value]


def _run_worker_task(task: tuple[Any, int]) -> int:
    """Process an (item, file descriptor) `task`: pickle the item's result into the file, and return the descriptor."""
    item, descriptor = task
    with _open_at_start(descriptor, "wb") as file:
        pickle.dump(_worker_function(item), file, pickle.HIGHEST_PROTOCOL)
    return descriptor


def _map_in_forked_workers[T, R](function: Callable[[T], R], items: Sequence[T], worker_count: int) -> Iterator[R]:
    """Yield `function(item)` in order, computed in forked processes.

    Results return through a ring of in-memory files, one per pending item. For images, that is four times as fast as
    the executor's pipe.
    """
    prefetch_count = worker_count + min(_QUEUED_ITEMS_PER_WORKER * worker_count, _MAX_QUEUED_ITEMS)
    with _limit_library_threads(), ExitStack() as stack:
        descriptors = [stack.enter_context(_create_memory_file()).fileno() for _ in range(prefetch_count + 1)]
        executor = ProcessPoolExecutor(
            worker_count,
            mp_context=multiprocessing.get_context("fork"),
            initializer=_initialize_worker,
            initargs=(function, os.getpid()),
        )
        stack.enter_context(executor)
        tasks = zip(items, cycle(descriptors))
        result_descriptors = _map_in_executor(executor, _run_worker_task, tasks, prefetch_count)
        stack.enter_context(closing(result_descriptors))
        for descriptor in result_descriptors:
            with _open_at_start(descriptor, "rb") as file:
                yield pickle.load(file)


def _can_fork_workers() -> bool:
    """Return whether a pool of forked processes is safe and possible here."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    try:
        # The pool's queues need semaphores. These are files in /dev/shm, which some containers lack or cannot write.
        multiprocessing.get_context("fork").Lock()
    except (OSError, ImportError):
        return False
    return True


def map_in_processes[T, R](
    function: Callable[[T], R], items: Sequence[T], workers: int | None = None
) -> Generator[R, None, None]:
    """Yield `function(item)` for all `items` in order, computed in processes. Use it for work that holds the GIL.

    The workers are forked, so they start in milliseconds and never import the caller's script again. Threads are used
    instead where forking is unsafe or impossible: outside Linux, in a daemon process, and without `/dev/shm`.

    Args:
        function: It need not be picklable, but its results must be. It must not use a GPU.
        items: The picklable inputs.
        workers: The number of processes, by default one per CPU. With one, `function` runs in this process.

    Raises:
        UserError: If a worker is killed.
    """
    worker_count = min(workers or get_cpu_count(), len(items))
    if worker_count <= 1:
        with _limit_library_threads():
            yield from map(function, items)
    elif not _can_fork_workers():
        yield from map_in_threads(function, items, worker_count)
    else:
        warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)
        try:
            yield from _map_in_forked_workers(function, items, worker_count)
        except BrokenExecutor:
            raise UserError(
                "A worker process was killed, perhaps for lack of memory. Run the command again with fewer --workers."
            ) from None
