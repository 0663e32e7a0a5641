"""When compiling GPU kernels is worth its start-up time, and where the compiled kernels are cached.

This concerns `torch.compile`, and the fused Triton kernel of `backends.kernels`. A frame is one image that a run sends
through the networks. This module does not import torch.
"""

import os
import shutil
from contextlib import suppress
from importlib.util import find_spec

from m2fpa_bench.core.files import write_text
from m2fpa_bench.core.user_directories import get_cache_entry_directory

# On an H100, the Triton kernel saves about 0.2 ms for each image, and takes an estimated 4 s to build.
MIN_KERNEL_FRAME_COUNT = 20_000


def can_compile() -> bool:
    """Return whether Triton and a C compiler are installed, which `torch.compile` needs on a GPU."""
    return bool(find_spec("triton") and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")))


def configure_compile_cache() -> None:
    """Store compiled kernels in this package's cache directory, so that all later runs reuse them.

    It sets the environment variables `TORCHINDUCTOR_CACHE_DIR` and `TRITON_CACHE_DIR`, unless the user has. If the
    cache is not writable, the libraries' defaults stay.
    """
    cache_directory = get_cache_entry_directory("kernels")
    with suppress(OSError):
        # This describes the cache entry, and tests that the directory is writable.
        write_text(cache_directory / "about.txt", "compiled kernels")
        inductor_directory = os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_directory))
        os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(inductor_directory, "triton"))


def should_use_kernels(frame_count: int) -> bool:
    """Return whether a run over `frame_count` images saves more time with the Triton kernel than building it takes."""
    return frame_count >= MIN_KERNEL_FRAME_COUNT
