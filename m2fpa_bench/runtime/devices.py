"""Resolving the --device option, without the slow import of torch on a machine that has no GPU driver.

A process's local rank is its index among the processes of a torchrun job on one machine, and 0 outside torchrun.
"""

import ctypes
import os
import re
import sys
import warnings
from importlib import import_module

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import get_logger, warn_once
from m2fpa_bench.runtime.ranks import RankInfo

logger = get_logger(__name__)

_AMD_DRIVER_PATH = "/dev/kfd"


def _has_gpu_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return os.path.exists(_AMD_DRIVER_PATH)
    return True


def _count_gpus() -> int:
    """Return the number of GPUs that torch sees. Its ROCm builds also report theirs as CUDA devices."""
    if "torch" not in sys.modules and not _has_gpu_driver():
        return 0
    with warnings.catch_warnings(action="ignore"):
        return int(import_module("torch").cuda.device_count())


def _find_gpu_error(device: str) -> str:
    """Run a trivial kernel on `device`, and return the reason why that fails, or "" if it works."""
    torch = import_module("torch")
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            if not torch.cuda.is_available():
                if caught_warnings:
                    return str(caught_warnings[0].message)
                return "its driver does not fit this build of torch"
            torch.ones(1, device=device).add(1).item()
        except (RuntimeError, AssertionError) as error:
            return str(error)
    return ""


def resolve_device(name: str | None = None) -> str:
    """Return the torch device to use, as `cpu`, `cpu:0` or `cuda:N`.

    Args:
        name: `auto`, `cpu`, `cuda`, `cuda:N` or `cpu:0`. `cuda` is the GPU with this process's local rank. `auto`, the
            default, is that GPU if it works, and otherwise the CPU. `cpu:0` runs the GPU code path on the CPU, which is
            slower and serves only to test that path.

    Raises:
        UserError: If `name` is invalid, a requested GPU does not work, or there are fewer GPUs than local ranks.
    """
    name = (name or "auto").lower()
    if name in ("cpu", "cpu:0"):
        return name
    if not re.fullmatch(r"auto|cuda(:\d+)?", name):
        raise UserError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
    gpu_count = _count_gpus()
    if name == "auto" and gpu_count == 0:
        return "cpu"
    gpu_index = int(name.partition(":")[2] or RankInfo.from_environment().local_rank)
    device = f"cuda:{gpu_index}"
    is_visible = gpu_index < gpu_count
    error_message = _find_gpu_error(device).strip() if is_visible else f"torch sees {gpu_count} GPUs"
    if not error_message:
        return device
    reason = error_message.splitlines()[0].rstrip(".")
    if name == "auto" and is_visible:
        warn_once(logger, f"Running on the CPU, since the GPU cannot be used: {reason}.")
        return "cpu"
    raise UserError(
        f"Cannot use {device}: {reason}. Use --device cpu, or install a GPU driver and a build of torch for it "
        "(https://pytorch.org/get-started/locally/)."
    )
