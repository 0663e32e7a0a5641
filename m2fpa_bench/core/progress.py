"""Progress reporting on stderr: a progress bar on a terminal, and periodic log messages elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

from m2fpa_bench.core.logging import get_logger, is_main_process

logger = get_logger(__name__)

_LOG_INTERVAL_SECONDS = 30


@contextmanager
def _show_progress_bar(label: str, total: int) -> Iterator[Callable[..., None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress
    from rich.text import Text

    class ProgressWithNotes(Progress):
        """Shows the note below the bar. Beside it, the note would leave no room for the bar in a narrow terminal."""

        @override
        def get_renderables(self) -> Iterator[Any]:
            yield from super().get_renderables()
            yield from (Text(task.fields["note"]) for task in self.tasks if task.fields["note"])

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with ProgressWithNotes(*columns, console=Console(stderr=True)) as progress_bar:
        task_id = progress_bar.add_task(label, total=total, note="")
        yield lambda count, note="": progress_bar.update(task_id, advance=count, note=note)


def _create_progress_logger(label: str, total: int) -> Callable[..., None]:
    """Return the function that `track_progress` yields. It logs every `_LOG_INTERVAL_SECONDS`, and at the end."""
    completed_count = 0
    last_log_time = time.monotonic()

    def advance_progress(count: int, note: str = "") -> None:
        nonlocal completed_count, last_log_time
        completed_count += count
        if completed_count >= total or time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            message = f"{label}: {completed_count:,} of {total:,}"
            logger.info(f"{message}; {note}" if note else message)
            last_log_time = time.monotonic()

    return advance_progress


@contextmanager
def track_progress(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Report the progress of a job named `label`, which has `total` items.

    Yields:
        A function `(count, note="")`, which adds `count` completed items and shows the status text `note`.
    """
    if total and sys.stderr.isatty() and is_main_process() and logger.isEnabledFor(logging.INFO):
        with _show_progress_bar(label, total) as advance_progress:
            yield advance_progress
    else:
        yield _create_progress_logger(label, total)
