"""An optimiser that follows a learning rate schedule and averages its gradients over the ranks of a torchrun job.

A rank is one process of the job.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.training.collectives import average_gradients


class ScheduledOptimiser:
    """Wraps a torch optimiser, and scales the learning rates of all its parameter groups alike.

    Each group keeps the ratio between its initial learning rate and `peak_learning_rate`. Construction and
    `load_state_dict` overwrite a capturable optimiser's rates, so call `set_learning_rate` before each `step`.

    Args:
        optimiser: The torch optimiser.
        peak_learning_rate: The schedule's highest learning rate.
        device: The device of the parameters.
        is_on_gpu: Whether to keep the learning rates in tensors on `device`, if the optimiser is capturable. A CUDA
            graph needs this, because it would freeze a Python float at its captured value.

    Attributes:
        is_capturable: Whether the optimiser has torch's `capturable` option, and so can be part of a CUDA graph.
    """

    def __init__(
        self, optimiser: torch.optim.Optimizer, peak_learning_rate: float, device: str, is_on_gpu: bool
    ) -> None:
        groups = optimiser.param_groups
        self.optimiser = optimiser
        self.is_capturable = all("capturable" in group for group in groups)
        self._learning_rate_ratios = [float(group["lr"]) / (peak_learning_rate or 1) for group in groups]
        self._learning_rate_tensors: list[Tensor] = []
        if is_on_gpu and self.is_capturable:
            self._learning_rate_tensors = [torch.zeros((), device=device) for _ in groups]
        self._bind_learning_rates()

    def _bind_learning_rates(self) -> None:
        """Make a capturable optimiser read the learning rate tensors if there are any, and else floats."""
        if not self.is_capturable:
            return
        for index, group in enumerate(self.optimiser.param_groups):
            group["capturable"] = bool(self._learning_rate_tensors)
            group["lr"] = self._learning_rate_tensors[index] if self._learning_rate_tensors else 0.0

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set each group's learning rate to its multiple of the schedule's `learning_rate`."""
        for group, ratio in zip(self.optimiser.param_groups, self._learning_rate_ratios, strict=True):
            if self._learning_rate_tensors:
                group["lr"].fill_(learning_rate * ratio)
            else:
                group["lr"] = learning_rate * ratio

    def step(self) -> None:
        """Average the gradients over all ranks, and update the parameters."""
        if RankInfo.from_environment().world_size > 1:
            average_gradients([parameter for group in self.optimiser.param_groups for parameter in group["params"]])
        self.optimiser.step()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the wrapped optimiser's `state`, which may have been saved on another kind of device."""
        groups = state["param_groups"]
        if self.is_capturable:
            # `capturable` decides the device of torch's step counters, so it must follow the present device.
            groups = [group | {"capturable": bool(self._learning_rate_tensors)} for group in groups]
        self.optimiser.load_state_dict({**state, "param_groups": groups})
        self._bind_learning_rates()
