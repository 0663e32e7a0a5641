"""Tuning glibc's memory allocator, which speeds up large networks on a CPU."""

import ctypes
import platform

# Parameter numbers of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4
_NEVER_TRIM = -1
_HEAP_GROWTH_BYTES = 2**26


def enable_memory_reuse() -> None:
    """Make glibc keep freed memory for reuse in this process. With another C library, do nothing.

    By default glibc returns each large block to the kernel, so every layer's output causes new page faults.
    """
    library_name, _ = platform.libc_ver()
    if library_name != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
    libc.mallopt(_M_TOP_PAD, _HEAP_GROWTH_BYTES)
