"""An exponential moving average (EMA) of the weights of networks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# At step t the decay is at most t / (t + _DECAY_WARM_UP_STEPS).
_DECAY_WARM_UP_STEPS = 10


class ModelEma:
    """The moving average of the floating-point parameters and buffers of `networks`, running statistics included.

    The decay rises from 0 to `decay`, so that the initial weights do not remain in the average. Each update sets
    average = decay * average + (1 - decay) * weight.

    Attributes:
        tensors: The averages, under their keys in the state dict of an `nn.ModuleList` of the networks.
    """

    def __init__(self, networks: Mapping[str, nn.Module], decay: float, device: str) -> None:
        self._networks = nn.ModuleList(networks.values())
        self._decay = decay
        state = self._networks.state_dict(keep_vars=True)
        # A tensor that several modules share is averaged once. A module's extra state need not be a tensor.
        keys_by_tensor_id = {
            id(value): key for key, value in state.items() if isinstance(value, Tensor) and value.is_floating_point()
        }
        self.tensors = {key: state[key].detach().clone() for key in keys_by_tensor_id.values()}
        # 1 - decay. It is a tensor, so that a replayed CUDA graph reads its present value.
        self._update_weight = torch.ones((), device=device)

    def _get_tensor_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Return each average with the networks' tensor that it follows."""
        state = self._networks.state_dict()
        return [(average, state[key]) for key, average in self.tensors.items()]

    def set_step(self, step: int) -> None:
        """Set the decay for the zero-based `step`."""
        decay = min(self._decay, step / (step + _DECAY_WARM_UP_STEPS))
        self._update_weight.fill_(1 - decay)

    def update_averages(self) -> None:
        """Move each average towards the networks' current value."""
        for average, current in self._get_tensor_pairs():
            average.lerp_(current, self._update_weight)

    def load_averages(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the averages from a stored copy of `self.tensors`."""
        for key, average in self.tensors.items():
            average.copy_(tensors[key])

    @contextmanager
    def swap_in_averages(self) -> Iterator[None]:
        """Return a context in which the networks hold the averages.

        The values are copied in place, because a CUDA graph relies on the tensors' addresses.
        """
        pairs = self._get_tensor_pairs()
        backups = [current.clone() for _, current in pairs]
        try:
            for average, current in pairs:
                current.copy_(average)
            yield
        finally:
            for (_, current), backup in zip(pairs, backups, strict=True):
                current.copy_(backup)
