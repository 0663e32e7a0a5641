"""One degradation: a kind at one level. Results store it as its label, such as `blur=2`."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from m2fpa_bench.degrade.kinds import KINDS, DegradationKind

# The label of the images that are not degraded.
CLEAN_LABEL = "none"


@dataclass(frozen=True)
class Degradation:
    """A kind of degradation at one level. `str()` gives its label.

    Attributes:
        name: A key of `KINDS`.
        level: The strength, in the kind's unit.
    """

    name: str
    level: float

    @classmethod
    def from_label(cls, label: str) -> Self:
        """Parse a stored label such as `blur=2`. For a user's input, use `parse_degradations`, which validates it."""
        name, _, level = label.partition("=")
        return cls(name, float(level))

    def __str__(self) -> str:
        return f"{self.name}={self.level:g}"

    @property
    def kind(self) -> DegradationKind:
        """Its kind's entry in `KINDS`."""
        return KINDS[self.name]

    @property
    def severity(self) -> float:
        """A sort key within one kind: higher is more severe, also where a lower level is worse (JPEG quality)."""
        default_levels = self.kind.default_levels
        return self.level if default_levels[0] < default_levels[-1] else -self.level

    @property
    def operation(self) -> Callable[..., Any]:
        """The image function `(frame, rng, level)`. That of an occlusion also takes `pose` and `landmarks`.

        `frame` is an aligned face crop, uint8 RGB. An occlusion is a face mask or sunglasses. The first access imports
        the function's module.
        """
        return pkgutil.resolve_name(f"{self.kind.module_name}:{self.kind.function_name}")

    def resolve_seed(self, seed: int) -> int:
        """Return `seed` for a random kind, and otherwise 0, so that all seeds share the cached outputs."""
        return seed if self.kind.is_random else 0

    def format_crop_suffix(self, seed: int) -> str:
        """Return the suffix of the file names of its exported crops, such as `-blur-2p5` or `-noise-30-seed3`.

        `p` replaces the decimal point. The seed is included only for a random kind, and only if it is not 0.
        """
        suffix = f"-{self.name}-{self.level:g}".replace(".", "p")
        return f"{suffix}-seed{seed}" if self.resolve_seed(seed) else suffix
