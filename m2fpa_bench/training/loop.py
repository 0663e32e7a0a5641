"""The training loop: loading batches, running steps, logging, and deciding when to save.

A rank is one process of a torchrun job. Every rank runs the loop, and only the main one writes files. A method is the
`Method` that defines the networks and one training step. A preview is an image of a model's sample outputs.
"""

import signal
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.models.backends.torch_runtime import enable_evaluation_mode, translate_out_of_memory_error
from m2fpa_bench.models.backends.transfer import PackedArrays
from m2fpa_bench.prepare.dataset import to_channels_first
from m2fpa_bench.runtime.distributed import gather_from_ranks
from m2fpa_bench.runtime.pools import map_in_processes, map_in_threads
from m2fpa_bench.runtime.ranks import RankInfo, get_cpu_count
from m2fpa_bench.training.batch import Batch
from m2fpa_bench.training.cuda_graph import StepRunner, create_graph_backend
from m2fpa_bench.training.method import Method
from m2fpa_bench.training.run_directory import RunDirectory, format_metrics

# The steps between logged losses, and between calls of `Method.compute_debug_outputs`. Either makes a GPU idle briefly.
_CPU_LOG_INTERVAL = 10
_GPU_LOG_INTERVAL = 20
_CPU_DEBUG_OUTPUT_INTERVAL = 100
_GPU_DEBUG_OUTPUT_INTERVAL = 500
_MAX_GPU_LOADER_PROCESSES = 8
# Without --save-every, saves are at least this many seconds apart, and this many times the duration of the last save.
_MIN_SAVE_INTERVAL_SECONDS = 20
_MIN_SAVE_INTERVAL_RATIO = 50


@contextmanager
def _suspend_stop_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in the yielded list, and raise the first one after the block.

    A second SIGINT raises `KeyboardInterrupt` at once.
    """
    pending_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in pending_signals:
            raise KeyboardInterrupt
        pending_signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield pending_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if pending_signals:
        signal.raise_signal(pending_signals[0])
        raise KeyboardInterrupt


def _prefetch_batches(method: Method, steps: range) -> Generator[dict[str, np.ndarray], None, None]:
    """Load the batches of `steps` in the background. Augmentation holds the GIL, so a GPU needs worker processes."""
    if method.engine.device == "cpu":
        return map_in_threads(method.load_arrays, steps, 1)
    return map_in_processes(method.load_arrays, steps, min(_MAX_GPU_LOADER_PROCESSES, get_cpu_count()))


def _upload_batch(method: Method, arrays: Mapping[str, np.ndarray]) -> Batch:
    """Copy `arrays` to the method's device in one transfer, and put the images' channels first."""
    tensors = to_channels_first(PackedArrays(arrays, method.engine.device).upload())
    if not method.channels_last:
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    return cast(Batch, tensors)


def _seed_torch(method: Method, step: int) -> None:
    """Seed torch from the run's seed, `step` and the rank, so that a resumed run repeats dropout and other draws."""
    seed_sequence = np.random.SeedSequence([method.setup.seed, step, RankInfo.from_environment().rank])
    seed = int(seed_sequence.generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if method.engine.device_type == "cuda":
        torch.cuda.manual_seed(seed)


def iterate_training_steps(method: Method, steps: range) -> Generator[tuple[int, Batch, dict[str, Tensor]], None, None]:
    """Train `method` on the zero-based `steps`, without logging, saving or waiting for the device.

    Yields:
        Each step's number, its batch, and its losses by name.
    """
    step_runner = StepRunner(method, create_graph_backend(method))
    cuda_devices = [method.engine.device] if method.engine.device_type == "cuda" else []
    with (
        closing(_prefetch_batches(method, steps)) as batches,
        translate_out_of_memory_error(method.batch_size),
        torch.random.fork_rng(cuda_devices),
    ):
        for step, arrays in zip(steps, batches, strict=False):
            batch = _upload_batch(method, arrays)
            _seed_torch(method, step)
            method.start_step(step)
            yield step, batch, step_runner(batch)


class _LossLogger:
    """Writes losses to TensorBoard and to the run's loss history.

    `writer` is None on all but the main rank, and `end_step` is the number of completed steps at which the loop stops.

    Attributes:
        latest_losses: The last logged value of each loss, for the progress bar.
    """

    def __init__(
        self, method: Method, run_directory: RunDirectory, writer: SummaryWriter | None, end_step: int
    ) -> None:
        self._method = method
        self._run_directory = run_directory
        self._writer = writer
        self._end_step = end_step
        self._is_on_gpu = method.engine.device != "cpu"
        self._log_interval = _GPU_LOG_INTERVAL if self._is_on_gpu else _CPU_LOG_INTERVAL
        self._debug_output_interval = _GPU_DEBUG_OUTPUT_INTERVAL if self._is_on_gpu else _CPU_DEBUG_OUTPUT_INTERVAL
        self.latest_losses: dict[str, float] = {}

    def is_log_step(self, step: int) -> bool:
        """Return whether the zero-based `step` is at the logging interval or is the last."""
        return step % self._log_interval == 0 or step + 1 == self._end_step

    def log_if_due(self, step: int, batch: Batch, losses: dict[str, Tensor]) -> None:
        """Log the `losses` of the zero-based `step`, if this rank has a writer and they are due."""
        if self._writer is None:
            return
        unprefixed_losses = {name.removeprefix("loss/"): loss for name, loss in losses.items()}
        # A loss that only some steps return might never fall on a log step, so a CPU also logs its first occurrence.
        has_new_loss = not self._is_on_gpu and bool(unprefixed_losses.keys() - self.latest_losses.keys())
        if not (self.is_log_step(step) or has_new_loss):
            return

        outputs = losses
        if step % self._debug_output_interval == 0 or step + 1 == self._end_step:
            # In evaluation mode no running statistic changes.
            with enable_evaluation_mode(torch.nn.ModuleDict(self._method.networks)):
                outputs = losses | self._method.compute_debug_outputs(batch)
        _write_to_tensorboard(self._writer, outputs, step + 1)

        loss_values = {name: loss.item() for name, loss in unprefixed_losses.items()}
        self._run_directory.record_losses(step + 1, loss_values)
        self.latest_losses |= loss_values


def _write_to_tensorboard(writer: SummaryWriter, outputs: Mapping[str, Tensor], completed_steps: int) -> None:
    """Write images and scalars. A scalar whose name has no group goes into the group `loss/`."""
    for name, tensor in outputs.items():
        if tensor.ndim:
            writer.add_image(name, tensor.clamp(0, 1), completed_steps)
        else:
            writer.add_scalar(name if "/" in name else f"loss/{name}", tensor.item(), completed_steps)


def _gather_rank_status(are_losses_finite: Tensor, pending_signals: list[int]) -> tuple[bool, list[int]]:
    """Return whether the losses were finite on every rank, and each rank's first stop signal. This waits for a GPU."""
    statuses = gather_from_ranks((bool(are_losses_finite), pending_signals[:1]))
    stop_signals = [signal_number for _, rank_signals in statuses for signal_number in rank_signals]
    return all(is_finite for is_finite, _ in statuses), stop_signals


def _create_divergence_error(completed_steps: int) -> UserError:
    return UserError(
        f"A loss or a weight was not finite by step {completed_steps}, so training stopped. The last good checkpoint, "
        "if any, is untouched. Check the weights of --identity and the learning rate (--set rate=...), or try "
        "--precision float32 or another --seed."
    )


def run_training_loop(method: Method, steps: range, run_directory: RunDirectory, save_every: int | None) -> None:
    """Train `method` with logging, validation and checkpoints. On SIGINT or SIGTERM, save before stopping.

    Args:
        method: The method, with the weights of `steps.start` completed steps.
        steps: The zero-based steps to run.
        run_directory: The writer of the run's files.
        save_every: The steps between saves, or None to save by elapsed time.

    Raises:
        UserError: If a loss or a weight is not finite. Such weights are never saved.
    """
    is_main_rank = RankInfo.from_environment().is_main
    is_on_gpu = method.engine.device != "cpu"
    log_directory = str(run_directory.output_directory / "logs")
    are_losses_finite = torch.tensor(True, device=method.engine.device)
    next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL_SECONDS
    with (
        _suspend_stop_signals() as pending_signals,
        SummaryWriter(log_directory, purge_step=steps.start + 1) if is_main_rank else nullcontext() as writer,
        track_progress("Training", len(steps)) as advance_progress,
        closing(iterate_training_steps(method, steps)) as step_results,
    ):
        loss_logger = _LossLogger(method, run_directory, writer, steps.stop)
        for step, batch, losses in step_results:
            completed_steps = step + 1
            if losses:
                are_losses_finite &= torch.stack(list(losses.values())).isfinite().all()
            should_save = run_directory.requires_save(completed_steps)
            if save_every and completed_steps % save_every == 0:
                should_save = True

            # Reading a value waits for a GPU, so there the checks run only at steps that write something.
            has_output = should_save or loss_logger.is_log_step(step) or run_directory.is_preview_step(completed_steps)
            if is_on_gpu and not has_output:
                advance_progress(1, format_metrics(loss_logger.latest_losses))
                continue

            are_all_ranks_finite, stop_signals = _gather_rank_status(are_losses_finite, pending_signals)
            if stop_signals or (not save_every and time.monotonic() > next_save_time):
                should_save = True
            if not are_all_ranks_finite or (should_save and not method.trainer.has_finite_weights()):
                raise _create_divergence_error(completed_steps)

            loss_logger.log_if_due(step, batch, losses)
            advance_progress(1, format_metrics(loss_logger.latest_losses))
            if should_save and is_main_rank:
                save_start_time = time.monotonic()
                # A name with a slash sets its own TensorBoard group, and checkpoints do not list it.
                run_directory.save_step(completed_steps, [name for name in losses if "/" not in name])
                save_seconds = time.monotonic() - save_start_time
                save_interval = max(_MIN_SAVE_INTERVAL_SECONDS, _MIN_SAVE_INTERVAL_RATIO * save_seconds)
                next_save_time = time.monotonic() + save_interval
            if is_main_rank:
                run_directory.write_preview_if_due(completed_steps)
            if stop_signals:
                # `_suspend_stop_signals` then raises the signal on this rank too, even if another rank received it.
                pending_signals += stop_signals
                break
