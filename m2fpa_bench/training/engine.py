"""Choosing the `Engine` of a training run: its device, its precision and whether it uses `torch.compile`."""

import torch

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models.backends.compiling import can_compile, configure_compile_cache
from m2fpa_bench.models.backends.torch_runtime import set_torch_thread_count
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.runtime.memory import enable_memory_reuse
from m2fpa_bench.training.migrations import infer_stored_precision
from m2fpa_bench.training.record import RunRecord

# On a GPU, a shorter run does not gain back the time that compiling takes.
_MIN_STEPS_TO_COMPILE = 10_000


def create_training_engine(
    device: str | None, precision: str | None = None, compile: bool = False, stored_run: RunRecord | None = None
) -> Engine:
    """Configure this process for training on `device`, and return the engine.

    This changes process-wide settings: the current CUDA device and cuDNN's autotuning, or the CPU's allocator and
    threads.

    Args:
        device: A torch device, or None to choose one.
        precision: `float32` or `bfloat16`. The default is bfloat16 if the device supports it, unless `stored_run` last
            ran in float32.
        compile: Whether to use `torch.compile`.
        stored_run: The record of the run that is resumed, if any.
    """
    if precision not in (None, "float32", "bfloat16"):
        raise UserError(f"Training's --precision must be float32 or bfloat16, got {precision!r}.")
    device = resolve_device(device)
    is_on_gpu = device.startswith("cuda")
    if is_on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    else:
        enable_memory_reuse()
        set_torch_thread_count()
    # This cannot wait until something is compiled: creating an optimiser already fixes torch's cache directory.
    if is_on_gpu or compile:
        configure_compile_cache()
    return Engine(device, precision or _get_default_precision(is_on_gpu, stored_run), compile)


def _get_default_precision(is_on_gpu: bool, stored_run: RunRecord | None) -> str:
    """Return float32 if `stored_run` trained in it or the device has no native bfloat16, and otherwise bfloat16."""
    if stored_run and infer_stored_precision(stored_run.precision, is_on_gpu) != "bfloat16":
        return "float32"
    if is_on_gpu:
        supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        supports_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if supports_bfloat16 else "float32"


def should_compile_training(engine: Engine, step_count: int) -> bool:
    """Return whether `torch.compile` is available and saves time in a run of `step_count` steps on `engine`."""
    return engine.device != "cpu" and step_count >= _MIN_STEPS_TO_COMPILE and can_compile()
