"""The outputs of a GAN's generator for one batch, as its losses receive them."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class GeneratorOutputs:
    """The faces that a generator produced for one batch. Each GAN's subclass adds whatever else its losses read.

    Attributes:
        scales: The generated faces at each resolution, the smallest first. Each is float32 (N, 3, side, side), from
            -1 to 1.
        target: The true images (N, 3, size, size) that the faces should equal, from -1 to 1.
    """

    scales: list[Tensor]
    target: Tensor

    @property
    def faces(self) -> Tensor:
        """The generated faces at full size."""
        return self.scales[-1]

    def detach_tensors(self) -> Self:
        """Return a copy whose tensors pass no gradient back to the generator."""
        return replace(self, **tree_map_only(Tensor, Tensor.detach, vars(self)))
