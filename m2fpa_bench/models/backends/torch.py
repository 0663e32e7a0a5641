"""The runner of torch modules. Preprocessing and the network both run on the selected device.

`frames` are aligned uint8 RGB face images, (N, side, side, 3). `images` are the same batch after preprocessing,
(N, C, height, width), and `extras` are the network's other inputs by name, such as `pose`. `Model.backends` lists the
optimizations that a model opts in to, and `Model.finish` validates and postprocesses an output on the CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import singledispatch
from importlib.metadata import entry_points
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models.backends.independence_tracer import IndependenceTracer
from m2fpa_bench.models.backends.kernels import VerifiedFusedNetwork
from m2fpa_bench.models.backends.torch_runtime import (
    compile_with_fallback,
    enable_evaluation_mode,
    require_ieee_float32,
    set_torch_thread_count,
    translate_out_of_memory_error,
)
from m2fpa_bench.models.backends.transfer import PackedArrays, start_download
from m2fpa_bench.models.batch_dependence import get_declared_batch_dependence
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.interface import Model, NamedArrays, NonFiniteOutputError
from m2fpa_bench.models.runner import Runner, call_network

# Importing a module of this group registers its rules with `optimize_for_gpu` and `kernels.fuse_layers`.
_GPU_RULE_ENTRY_POINT_GROUP = "m2fpa_bench.gpu_rules"
_OPTIMIZATIONS_DISABLED = ContextVar("optimizations_disabled", default=False)


@contextmanager
def disable_optimizations() -> Iterator[None]:
    """Make this thread's runners compute in float32, without `torch.compile` and without the Triton kernel."""
    token = _OPTIMIZATIONS_DISABLED.set(True)
    try:
        yield
    finally:
        _OPTIMIZATIONS_DISABLED.reset(token)


@singledispatch
def optimize_for_gpu(network: nn.Module) -> nn.Module:
    """Return a network that computes the same output, faster on a GPU.

    By default that is `network` itself. An architecture adds a rule with `optimize_for_gpu.register`.
    """
    return network


class TorchRunner(Runner):
    """The runner of a model whose network is a `torch.nn.Module`, which it moves to the engine's device.

    A model that lists any of `Model.backends` runs in the channels-last memory format. When the runner is called, a
    batch whose output is not finite is run again in float32, without optimizations.
    """

    takes_tensors = True

    def __init__(self, model: Model, engine: Engine) -> None:
        super().__init__(model)
        module: Any = model.network
        self._is_batch_dependent = get_declared_batch_dependence(module)
        self._engine = engine
        self._dtype = getattr(torch, engine.get_model_precision(model))
        self._memory_format = torch.channels_last if model.backends else torch.contiguous_format

        if engine.device != "cpu" and model.backends:
            for entry_point in entry_points(group=_GPU_RULE_ENTRY_POINT_GROUP):
                entry_point.load()
            module = optimize_for_gpu(module)
        self._module = module.to(engine.device)
        if model.backends:
            self._module.to(memory_format=self._memory_format)

        self._optimized_network = self._module
        if engine.compile:
            self._optimized_network = compile_with_fallback(self._module, model.name)
        if engine.kernels and "triton" in model.backends:
            self._optimized_network = VerifiedFusedNetwork(model, self._module, self._dtype)

    @override
    def launch(self, frames: Tensor, extras: NamedArrays) -> NamedArrays:
        with (
            require_ieee_float32(self._engine.device_type, autotune=self._engine.compile),
            torch.no_grad(),
            enable_evaluation_mode(self._module),
        ):
            set_torch_thread_count()
            return super().launch(frames, extras)

    def launch_and_download(self, frames: np.ndarray, extras: NamedArrays) -> NamedArrays:
        """Upload numpy inputs, call `launch`, and wait for its result as numpy arrays, ready for `Model.finish`."""
        with translate_out_of_memory_error(len(frames)):
            tensors = PackedArrays({"frames": frames} | extras, self._engine.device).upload()
            wait_for_arrays = start_download(self.launch(tensors["frames"], tensors))
            return wait_for_arrays()

    @override
    def _run_batch(self, frames: np.ndarray, extras: NamedArrays) -> np.ndarray:
        try:
            return self.model.finish(self.launch_and_download(frames, extras))
        except NonFiniteOutputError:  # Reduced precision may have overflowed.
            with disable_optimizations():
                return self.model.finish(self.launch_and_download(frames, extras))

    @override
    def _convert_constant(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._engine.device)

    @override
    def _forward_traced(self, images: Tensor, extras: NamedArrays, mirrored: bool) -> tuple[Tensor, bool]:
        if self._optimized_network is not self._module:  # Tracing would make a compiled network compile twice.
            return super()._forward_traced(images, extras, mirrored)
        module: Any = self.model.network
        with IndependenceTracer(module, [images, *extras.values()]) as tracer:
            output = self._forward(images, extras, mirrored)
        return output, tracer.is_independent(output)

    @override
    def _forward_to_numpy(self, images: Tensor, extras: NamedArrays) -> np.ndarray:
        with disable_optimizations():
            return super()._forward_to_numpy(images, extras)

    @override
    def _forward(self, images: Tensor, extras: NamedArrays, mirrored: bool = False) -> Tensor:
        if self._memory_format == torch.channels_last:
            try:
                return self._forward_in_memory_format(images, extras, mirrored)
            except UserError as error:
                if "view" not in str(error.__cause__):
                    raise
            # `Tensor.view` fails on channels-last activations, so this network uses the contiguous format from now on.
            self._memory_format = torch.contiguous_format
            self._module.to(memory_format=self._memory_format)
        return self._forward_in_memory_format(images, extras, mirrored)

    def _forward_in_memory_format(self, images: Tensor, extras: NamedArrays, mirrored: bool) -> Tensor:
        if mirrored:
            images = images.flip(3)
        images = images.contiguous(memory_format=self._memory_format)
        is_optimized = not _OPTIMIZATIONS_DISABLED.get()
        network = self._optimized_network if is_optimized else self._module
        uses_autocast = is_optimized and self._dtype != torch.float32
        with torch.autocast(self._engine.device_type, self._dtype) if uses_autocast else nullcontext():
            return torch.as_tensor(call_network(self.model, network, images, extras)).float()
