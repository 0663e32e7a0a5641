"""The state behind a `Method`: optimisers, the moving average of the weights, CUDA streams and checkpoint state.

A `Method` owns one `Trainer`, and its helpers `add`, `update`, `alongside` and `autocast` delegate to it. A rank is one
process of a torchrun job.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from m2fpa_bench.core.errors import UserError, validate_choices
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.training.model_ema import ModelEma
from m2fpa_bench.training.optimisers import ScheduledOptimiser


class Trainer:
    """Updates a method's networks, and saves and restores everything that changes during training.

    Args:
        engine: The device and the precision.
        batch_size: The number of items in a step, over all ranks.
        is_on_gpu: Whether optimisers keep their learning rates in tensors, as a CUDA graph needs.

    Attributes:
        networks: The networks that are trained, by name.
        has_used_autocast: Whether any step of the run has called `create_autocast_context`. If none has, the weights
            were trained in float32, whatever the engine's precision.

    Raises:
        UserError: If there are more ranks than items in a batch.
    """

    def __init__(self, engine: Engine, batch_size: int, is_on_gpu: bool) -> None:
        ranks = RankInfo.from_environment()
        if batch_size < ranks.world_size:
            raise UserError(
                f"A batch of {batch_size} cannot be divided among {ranks.world_size} ranks. Raise --batch-size."
            )
        # The ranks' gradients are averaged, so a rank with more items of the batch needs a larger loss.
        local_batch_size = len(ranks.select_assigned_items(range(batch_size)))
        self._loss_scale = local_batch_size * ranks.world_size / batch_size

        self.networks: dict[str, nn.Module] = {}
        self.has_used_autocast = False
        self._engine = engine
        self._is_on_gpu = is_on_gpu
        self._optimisers: dict[str, ScheduledOptimiser] = {}
        self._ema: ModelEma | None = None
        self._backpropagated_loss: Tensor | None = None

    @property
    def has_capturable_optimisers(self) -> bool:
        """Whether every optimiser can be part of a CUDA graph."""
        return all(optimiser.is_capturable for optimiser in self._optimisers.values())

    def register_network(
        self, name: str, network: nn.Module, optimiser: torch.optim.Optimizer, peak_learning_rate: float
    ) -> None:
        """Train `network` with `optimiser`, under a schedule whose highest value is `peak_learning_rate`."""
        self.networks[name] = network
        self._optimisers[name] = ScheduledOptimiser(optimiser, peak_learning_rate, self._engine.device, self._is_on_gpu)

    def enable_ema(self, exported_network: nn.Module, decay: float) -> None:
        """Keep an exponential moving average (EMA) of the networks that share a parameter with `exported_network`.

        That is the network that checkpoints store. If none shares one, it is a copy, and all networks are averaged.
        """
        exported_parameters = set(exported_network.parameters())
        sharing_networks = {
            name: network for name, network in self.networks.items() if exported_parameters & set(network.parameters())
        }
        self._ema = ModelEma(sharing_networks or self.networks, decay, self._engine.device)

    def apply_schedule(self, step: int, learning_rate: float) -> None:
        """Set the learning rates and the moving average's decay for the zero-based `step`."""
        for optimiser in self._optimisers.values():
            optimiser.set_learning_rate(learning_rate)
        if self._ema:
            self._ema.set_step(step)

    def update_networks(self, names: Sequence[str], loss: Tensor) -> None:
        """Backpropagate `loss`, and step the optimisers of the networks `names`.

        Consecutive calls with the same tensor share one backward pass. Another loss first clears all gradients.
        """
        validate_choices(names, self._optimisers, "There is no network")
        if not loss.requires_grad:
            raise UserError(
                f"The loss of {', '.join(names)} depends on no trainable parameter. Parameters with "
                "requires_grad=False stay frozen: call requires_grad_(True) on those that should learn."
            )
        if loss is not self._backpropagated_loss:
            if self._backpropagated_loss is not None:
                self.clear_gradients()
            (self._loss_scale * loss).backward()
            self._backpropagated_loss = loss
        for name in names:
            self._optimisers[name].step()

    def clear_gradients(self) -> None:
        """Discard the gradients of all networks."""
        self._backpropagated_loss = None
        for scheduled_optimiser in self._optimisers.values():
            scheduled_optimiser.optimiser.zero_grad()

    def finish_step(self) -> None:
        """Discard the step's gradients, and update the moving average."""
        self.clear_gradients()
        if self._ema:
            self._ema.update_averages()

    def create_autocast_context(self) -> torch.autocast:
        """Return a context that computes in bfloat16, unless the engine's precision is float32.

        The call sets `has_used_autocast`.
        """
        self.has_used_autocast = True
        is_enabled = self._engine.precision != "float32"
        return torch.autocast(self._engine.device_type, torch.bfloat16, enabled=is_enabled, cache_enabled=False)

    @cached_property
    def _side_stream(self) -> "torch.cuda.Stream":
        return torch.cuda.Stream()

    def launch_on_side_stream[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Call `function` on a second CUDA stream, and return a function that waits for it and returns its result.

        On a CPU, `function` has finished when this returns.
        """
        if self._engine.device_type != "cuda":
            result = function()
            return lambda: result
        main_stream = torch.cuda.current_stream()
        self._side_stream.wait_stream(main_stream)
        with torch.cuda.stream(self._side_stream):
            result = function()

        def wait_for_result() -> T:
            main_stream.wait_stream(self._side_stream)
            return result

        return wait_for_result

    def swap_in_ema_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the networks hold the moving average of their weights, if one is kept."""
        return self._ema.swap_in_averages() if self._ema else nullcontext()

    def has_finite_weights(self) -> bool:
        """Return whether no parameter is NaN or infinite. This waits for the device."""
        parameters = [parameter for network in self.networks.values() for parameter in network.parameters()]
        return bool(torch.stack([parameter.isfinite().all() for parameter in parameters]).all())

    def state_dict(self) -> dict[str, Any]:
        """Return the trainer's entries of `state.pt`.

        Returns:
            `method`, with each network's (weights, optimiser state) by name; `average`, the moving average or None;
            and `autocast`, which is `has_used_autocast`.
        """
        network_states = {
            name: (network.state_dict(), self._optimisers[name].optimiser.state_dict())
            for name, network in self.networks.items()
        }
        averages = self._ema.tensors if self._ema else None
        return {"method": network_states, "average": averages, "autocast": self.has_used_autocast}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. A `state` of an earlier release must have been migrated."""
        for name, network in self.networks.items():
            network_state, optimiser_state = state["method"][name]
            network.load_state_dict(network_state)
            self._optimisers[name].load_state_dict(optimiser_state)
        if self._ema:
            self._ema.load_averages(state["average"])
        self.has_used_autocast |= state["autocast"]
