"""Control of torch's process-wide state, and handling of its failures, for both inference and training.

The context managers restore what they change, because a caller may use torch for its own work in the same process.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import get_logger, warn_of_fallback
from m2fpa_bench.runtime.ranks import RankInfo, get_cpu_count

logger = get_logger(__name__)

# One network at a time uses the device and torch's global settings, while other threads read the next batches.
DEVICE_LOCK = threading.RLock()


def set_torch_thread_count() -> None:
    """Give torch as many threads as this process has CPU cores, where its default is wrong.

    torchrun leaves each of its processes (ranks) one thread, and in a container torch counts all of the host's cores.
    """
    if RankInfo.from_environment().world_size > 1 or torch.get_num_threads() > get_cpu_count():
        torch.set_num_threads(get_cpu_count())


@contextmanager
def translate_out_of_memory_error(batch_size: int) -> Iterator[None]:
    """Turn the exhaustion of GPU memory into a UserError that names `batch_size` and the remedy."""
    try:
        yield
    except (torch.OutOfMemoryError, UserError) as error:  # `call_network` wraps a network's errors in a UserError.
        if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
            raise
        raise UserError(
            f"A batch of {batch_size} does not fit in the GPU's memory. Choose a smaller --batch-size."
        ) from None


def _set_temporarily(stack: ExitStack, settings: Any, name: str, value: Any) -> None:
    """Set an attribute of `settings`, and restore its present value when `stack` closes."""
    stack.callback(setattr, settings, name, getattr(settings, name))
    setattr(settings, name, value)


@contextmanager
def require_ieee_float32(device_type: str, autotune: bool = False) -> Iterator[None]:
    """Hold `DEVICE_LOCK`, and keep float32 operations from using TF32 or bfloat16 internally.

    Args:
        device_type: The type of the device that will compute, such as `cpu` or `cuda`.
        autotune: Whether cuDNN benchmarks its convolution algorithms for each new input shape.
    """
    backends: Any = torch.backends
    if device_type == "cpu":
        operator_settings = (backends.mkldnn.conv, backends.mkldnn.matmul)
    else:
        operator_settings = (backends.cudnn.conv, backends.cuda.matmul)
    with DEVICE_LOCK, ExitStack() as stack:
        # Reading the legacy flag `allow_tf32`, as `cudnn.flags` does, raises while `fp32_precision` disagrees with it.
        # So it is cleared too, unless the caller has already made them disagree.
        with suppress(RuntimeError):
            if device_type == "cuda" and backends.cudnn.allow_tf32 and backends.fp32_precision == "none":
                _set_temporarily(stack, backends.cudnn, "allow_tf32", False)
        # Once it is written, an operator's setting no longer inherits the global one, so the global one comes first.
        for settings in (backends, *operator_settings):
            # `none` means that the setting is unset, and `ieee` means full float32 precision.
            if settings.fp32_precision not in ("none", "ieee"):
                _set_temporarily(stack, settings, "fp32_precision", "ieee")
        if device_type == "cuda":
            _set_temporarily(stack, backends.cudnn, "benchmark", autotune)
        yield


@contextmanager
def enable_evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in evaluation mode, and then restore each submodule's mode, since a caller may be training it."""
    training_modules = [module for module in network.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def compile_with_fallback(function: Callable[..., Any], description: str) -> Callable[..., Any]:
    """Apply `torch.compile` to `function`. If the compiler fails, log one warning and use the plain function.

    Args:
        function: A function or a module. It is compiled on the first call with each input shape.
        description: Its name in the warning, such as "the losses".
    """
    from torch._dynamo.exc import TorchDynamoException

    compiled_function: Callable[..., Any] | None = torch.compile(function, dynamic=False)

    def run_function(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled_function
        if compiled_function is not None:
            try:
                return compiled_function(*args, **kwargs)
            except TorchDynamoException as error:
                warn_of_fallback(logger, f"compiling {description}", error)
                compiled_function = None
        return function(*args, **kwargs)

    return run_function
