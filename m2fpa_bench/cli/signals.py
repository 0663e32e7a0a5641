"""Signal handling that makes SIGTERM stop a command in the same way as Ctrl-C.

Both signals raise `KeyboardInterrupt`, so `finally` blocks run: training saves its state, and worker processes exit.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_RESEND_DELAY_SECONDS = 0.05


class _SigtermInterrupt(KeyboardInterrupt):
    """The exception that SIGTERM raises."""


def get_signal_number(interrupt: KeyboardInterrupt) -> int:
    """Return the number of the signal that raised `interrupt`: SIGTERM or SIGINT."""
    return signal.SIGTERM if isinstance(interrupt, _SigtermInterrupt) else signal.SIGINT


def _raise_sigterm_interrupt(_signal_number: int, _frame: object) -> NoReturn:
    raise _SigtermInterrupt


def _resend_dropped_signal(unraisable: "sys.UnraisableHookArgs") -> None:
    """Send a signal again if Python dropped its exception, as it does inside a finalizer or a fork hook."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
        return
    signal_number = get_signal_number(unraisable.exc_value)
    threading.Timer(_RESEND_DELAY_SECONDS, os.kill, [os.getpid(), signal_number]).start()


@contextmanager
def handle_sigterm_as_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM inside the block. Only the main thread can install the handler.

    It also replaces the default `sys.unraisablehook`, which stays replaced after the block.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _resend_dropped_signal
    previous_handler = signal.signal(signal.SIGTERM, _raise_sigterm_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
