"""The package's loggers. They print to stderr from the level INFO, until the application sets a level or a handler."""

import logging
import os
import sys
from functools import cache

PACKAGE_LOGGER = logging.getLogger("m2fpa_bench")


def is_torchrun_job() -> bool:
    """Return whether torchrun started this process. Clusters set some of its variables for other programs too."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def is_main_process() -> bool:
    """Return whether this process prints. Of a torchrun job's processes, only rank 0 does."""
    return not is_torchrun_job() or os.environ["RANK"] == "0"


class _DefaultHandler(logging.Handler):
    """Prints each message to the current stderr, unless one of the application's handlers prints it."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = [*PACKAGE_LOGGER.handlers, *(logging.root.handlers if PACKAGE_LOGGER.propagate else ())]
        if not any(getattr(handler, "stream", None) in (sys.stderr, sys.stdout) for handler in handlers):
            print(self.format(record), file=sys.stderr, flush=True)


PACKAGE_LOGGER.addHandler(_DefaultHandler())
if PACKAGE_LOGGER.level == logging.NOTSET:
    PACKAGE_LOGGER.setLevel(logging.INFO)


def get_logger(module_name: str) -> logging.Logger:
    """Return the logger of the module `module_name`, which is silent outside the main process."""
    logger = logging.getLogger(module_name)
    logger.addFilter(lambda record: is_main_process())
    return logger


@cache
def warn_once(logger: logging.Logger, message: str) -> None:
    """Log `message` as a warning, unless this process already did."""
    logger.warning(message)


def warn_of_fallback(logger: logging.Logger, optimization: str, error: BaseException) -> None:
    """Warn that an optional `optimization`, such as "a CUDA graph", failed with `error` and is skipped."""
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    logger.warning(f"Going on without {optimization}: {reason:.200}")
