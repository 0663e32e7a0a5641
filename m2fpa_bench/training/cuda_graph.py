"""Running a method's training step as one CUDA graph.

A CUDA graph records the kernels of a step once, and replays them without running Python. A replay reads and writes the
memory that was captured, so each batch is first copied into static tensors.

A method is the `Method` that defines the networks and the step. To run eagerly is to run the step's Python code as
usual. A phase is a named part of the method's schedule, in which the step may run other kernels.
"""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import get_logger, warn_of_fallback
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.training.batch import Batch
from m2fpa_bench.training.method import Method

logger = get_logger(__name__)

_WARM_UP_STEP_COUNT = 3
# Runs one training step, and returns its losses by name.
StepFunction = Callable[[], dict[str, Tensor]]


class CudaGraphBackend:
    """The calls of `StepRunner` that need a GPU. Tests replace this class by a simulation."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def run_warm_up_step(self, run_step: StepFunction) -> dict[str, Tensor]:
        """Call `run_step` eagerly on the stream that will be captured, and return its losses."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            losses = run_step()
        torch.cuda.current_stream().wait_stream(self._stream)
        return losses

    def capture_step(self, run_step: StepFunction) -> StepFunction:
        """Record the kernels of `run_step` without executing them, and return a function that replays them.

        The capture is thread-local, so other threads may pin the memory of batches meanwhile.
        """
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the stream even where ending a failed capture raises.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            losses = run_step()

        def replay_step() -> dict[str, Tensor]:
            graph.replay()
            return losses

        return replay_step


def create_graph_backend(method: Method) -> CudaGraphBackend | None:
    """Return a backend if `method` trains on one GPU, and else None.

    Several processes (ranks) run eagerly, because capturing their gradient exchange has not been tested.
    """
    if method.engine.device_type == "cuda" and RankInfo.from_environment().world_size == 1:
        return CudaGraphBackend()
    return None


class StepRunner:
    """Runs the steps of `method`: as a CUDA graph if there is a `backend` and the step allows it, and else eagerly.

    The warm-up steps that precede a capture are ordinary steps of the run, so nothing has to be undone. Each phase of
    the method's schedule has its own warm-up steps and capture.
    """

    def __init__(self, method: Method, backend: CudaGraphBackend | None) -> None:
        self._method = method
        self._backend = backend
        self._static_tensors: dict[str, Tensor] = {}
        self._replay_step: StepFunction | None = None
        self._phase = method.phase
        self._phase_step_count = 0

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Run one training step on `batch`, and return its losses by name.

        If a capture fails, it logs a warning, and all later steps run eagerly. A replay overwrites the tensors that the
        previous replay returned.
        """
        if self._method.phase != self._phase:
            self._phase = self._method.phase
            self._replay_step = None
            self._phase_step_count = 0
        self._phase_step_count += 1
        self._copy_to_static_tensors(cast(Mapping[str, Tensor], batch))

        # The method must have a capturable step and optimisers, and must not have read the step's number.
        if not self._backend or not self._method.can_be_replayed:
            return self._run_eager_step()
        if self._phase_step_count <= _WARM_UP_STEP_COUNT:
            return self._backend.run_warm_up_step(self._run_eager_step)
        if not self._replay_step:
            try:
                self._replay_step = self._backend.capture_step(self._run_eager_step)
            except (RuntimeError, UserError) as error:
                warn_of_fallback(logger, "a CUDA graph", error)
                self._backend = None
                self._method.trainer.clear_gradients()
        return self._replay_step() if self._replay_step else self._run_eager_step()

    def _copy_to_static_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        if not self._static_tensors:
            self._static_tensors = {key: torch.empty_like(tensor) for key, tensor in tensors.items()}
        for key, tensor in tensors.items():
            self._static_tensors[key].copy_(tensor)

    def _run_eager_step(self) -> dict[str, Tensor]:
        return self._method.run_step(cast(Batch, self._static_tensors))
