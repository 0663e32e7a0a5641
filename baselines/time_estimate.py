"""Estimating how long training will take, by timing a few steps.

A method is a trainable model with its data and optimisers, and a step trains it on one batch.
"""

import time
from collections.abc import Mapping

from torch import Tensor

from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.training import Method
from m2fpa_bench.training.engine import create_training_engine, should_compile_training
from m2fpa_bench.training.loop import iterate_training_steps

logger = get_logger(__name__)

_CPU_UNTIMED_STEPS = 1
_CPU_TIMED_STEPS = 2
# A GPU's first steps compile the method and capture its CUDA graph.
_GPU_UNTIMED_STEPS = 5
_GPU_TIMED_STEPS = 20
_MAX_SECONDS_SHOWN_AS_MINUTES = 5400
# A shorter estimate is shown as this.
_MIN_ESTIMATED_MINUTES = 2


def create_run_engine(steps: int, device: str, precision: str | None, compile: bool | None) -> Engine:
    """Return the engine (device, precision and compilation) that `train` would choose for a new run of `steps`."""
    if compile is None:
        compile = should_compile_training(create_training_engine(device, precision), steps)
    return create_training_engine(device, precision, compile)


def _wait_for_device(step_losses: Mapping[str, Tensor]) -> None:
    """Block until the device has finished the step, by reading one of its losses back."""
    next(iter(step_losses.values())).item()


def measure_step_seconds(method: Method) -> float:
    """Train `method` for a few steps, and return the seconds that each takes once it is warmed up.

    This changes the weights of `method`, so pass one that is then discarded. The real runs reuse the kernels that are
    compiled here.
    """
    is_cpu = method.engine.device == "cpu"
    untimed_steps = _CPU_UNTIMED_STEPS if is_cpu else _GPU_UNTIMED_STEPS
    timed_steps = _CPU_TIMED_STEPS if is_cpu else _GPU_TIMED_STEPS
    total_steps = untimed_steps + timed_steps
    for step, _, step_losses in iterate_training_steps(method, range(total_steps)):
        completed_steps = step + 1
        if completed_steps == untimed_steps:
            _wait_for_device(step_losses)
            start_time = time.perf_counter()
        elif completed_steps == total_steps:
            _wait_for_device(step_losses)
    return (time.perf_counter() - start_time) / timed_steps


def log_time_estimate(seconds: float, device: str, work_description: str) -> None:
    """Log that training `work_description`, such as "5 arms of 400 steps", takes at most `seconds` on `device`."""
    if seconds > _MAX_SECONDS_SHOWN_AS_MINUTES:
        duration = f"{seconds / 3600:,.1f} hours"
    else:
        duration = f"{max(_MIN_ESTIMATED_MINUTES, seconds / 60):.0f} minutes"
    logger.info(f"Estimated training time on {device}: at most {duration}, for {work_description}.")
