"""`Source`, with which a task declares its own transformation of the images, such as added noise.

A task defines what `evaluate` scores. A *scoring* is a group of results that share one version of the images, such as
`original`. The *prepared set* is the dataset of aligned faces that `prepare` writes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Source:
    """A seeded transformation of each aligned face image (frame). Models are also scored on its outputs.

    The models' outputs for the transformed images are cached under the code of `change` and under `settings`.

    Attributes:
        name: The name of these images, and of their scoring in the result.
        change: Called as `change(frame, rng, **settings)` with a uint8 RGB frame (side, side, 3) and a numpy random
            generator. It returns a uint8 frame of the same shape.
        settings: Keyword arguments of `change`. They must be serializable as JSON.
        needs: Further keyword arguments of `change` that are read from the prepared set: `pose`, the pitch and yaw
            in degrees, and `landmarks`, (5, 2) in pixels.
        seed: The state of `rng` depends only on this seed and on the frame's pixels.
    """

    name: str
    change: Callable[..., np.ndarray]
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs: Sequence[str] = ()
    seed: int = 0

    @property
    def recorded_settings(self) -> dict[str, Any]:
        """The settings and the seed as JSON values, for the cache key and the result's notes."""
        settings = {name: np.asarray(value).tolist() for name, value in self.settings.items()}
        # The space keeps this key apart from every keyword argument.
        return settings | {"its seed": self.seed}
