"""Exit codes, and the conversion of expected exceptions into one-line error messages.

click exits with 1 for a `ClickException` and with 2 for wrong usage. Any exception that is not converted here is a
bug, and keeps its traceback.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from m2fpa_bench.cli.signals import get_signal_number
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import is_torchrun_job

# A regression check of `compare` failed, or `verify` did not reproduce a result.
CHECK_FAILED_EXIT_CODE = 3
# By the shell's convention, a process that a signal stopped exits with this plus the signal's number.
_SIGNAL_EXIT_CODE_OFFSET = 128

_DISK_FULL_REMEDY = "Free some space and run the same command again; finished work is kept."
_REMEDY_BY_ERRNO = {
    errno.ENOSPC: _DISK_FULL_REMEDY,
    errno.EDQUOT: _DISK_FULL_REMEDY,
    errno.EROFS: "Choose a writable directory.",
    errno.EACCES: "Check its permissions, or choose another path.",
}
_OPENCV_SYSTEM_LIBRARIES = ("libGL.so", "libglib", "libgthread", "libxcb")
_OPENCV_REMEDY = (
    "OpenCV needs libGL and GLib, which servers often lack. Install them: apt-get install libgl1 libglib2.0-0"
)


def _create_click_exception(message: str) -> click.ClickException:
    """Wrap `message`, prefixed with this process's rank (its index) if torchrun started several."""
    if is_torchrun_job() and os.environ["WORLD_SIZE"] != "1":
        message = f"(rank {os.environ.get('RANK')}) {message}"
    return click.ClickException(message)


def _format_os_error(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    remedy = _REMEDY_BY_ERRNO.get(error.errno or 0, "")
    return f"{cause}. {remedy}"


@contextmanager
def convert_expected_errors() -> Iterator[None]:
    """Report invalid input, system errors and interrupts inside the block as messages, without a traceback."""
    try:
        yield
    except UserError as error:
        raise _create_click_exception(str(error)) from None
    except BrokenPipeError:
        raise  # click exits silently when the reader of stdout, such as `head`, has closed it.
    except OSError as error:
        raise _create_click_exception(_format_os_error(error)) from None
    except MemoryError:
        raise _create_click_exception("Out of memory. Try a smaller --batch-size or fewer --workers.") from None
    except ImportError as error:
        if not any(library in str(error) for library in _OPENCV_SYSTEM_LIBRARIES):
            raise
        raise _create_click_exception(f"{error}. {_OPENCV_REMEDY}") from None
    except KeyboardInterrupt as interrupt:
        click.echo("Stopped. Run the same command again to continue.", err=True)
        sys.exit(_SIGNAL_EXIT_CODE_OFFSET + get_signal_number(interrupt))
