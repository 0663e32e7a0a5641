"""The settings that every GAN has. Field names are the keys of `train --set`, and are stored with each run.

A preset is a named set of defaults: `paper` follows the method's publication, and `small` trains on a CPU.

The base class `Settings` adds `batch`, the batch size, `ema`, the decay of a moving average of the weights or 0 for
none, and `augmentation`. "Critic" in a field's name means a discriminator. The schedule is that of the learning rate.
"""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt

from m2fpa_bench.core.records import StrictModel
from m2fpa_bench.training import Settings

PRESET_NAMES = ("paper", "small")
PAPER_EPOCH_COUNT = 10
# The M2FPA paper's ten epochs are 161,590 steps on its data, but would be only 410 on the small London Set.
MIN_PAPER_STEPS = 10_000
# The `paper` presets' batch sizes are for images of this side in pixels. Larger images get smaller batches.
PAPER_IMAGE_SIZE = 128
SMALL_PRESET_STEPS = 6000
# A fraction of the steps.
SMALL_PRESET_WARM_UP = 0.8
# The settings that the `small` presets of DR-GAN, TP-GAN, FF-GAN and CAPG-GAN share.
SMALL_PRESET_SETTINGS: dict[str, Any] = {
    "preset": "small",
    "batch": 8,
    "steps": SMALL_PRESET_STEPS,
    "stages": 10,
    "ema": 0.99,
    "warm_up": SMALL_PRESET_WARM_UP,
}

NetworkWidth = Annotated[int, Field(ge=1, le=256)]
AdamBeta = Annotated[float, Field(ge=0, lt=1)]


class LossWeights(StrictModel):
    """The weights of a generator's losses. A subclass has one field for each loss, under the loss's name."""

    model_config = ConfigDict(allow_inf_nan=False)


class AdversarialSettings(Settings):
    """The settings of a GAN. A subclass adds the field `weights`, with its own `LossWeights`.

    Attributes:
        rate: The generator's initial learning rate.
        steps: The length of the schedule, in batches.
        preset: The name of the preset that these settings started from.
        stages: The number of equal parts of the schedule. After each, the learning rate falls by `rate / stages`.
        betas: Adam's decay rates.
        generator_steps: The generator's updates on each batch. The discriminators have one.
        warm_up: The fraction of the schedule, at its start, in which the generator has the pixel loss only.
        width: The channels of the generator's first layer.
        critic_width: The channels of each discriminator's first layer.
        critic_rate: The discriminators' learning rate, as a multiple of the generator's.
    """

    rate: float = 2e-4
    steps: int = MIN_PAPER_STEPS
    preset: str = "paper"
    stages: PositiveInt = 1
    betas: tuple[AdamBeta, AdamBeta] = (0.5, 0.999)
    generator_steps: Annotated[int, Field(ge=1, le=20)] = 1
    warm_up: Annotated[float, Field(ge=0, le=1)] = 0
    width: NetworkWidth = 64
    critic_width: NetworkWidth = 64
    critic_rate: PositiveFloat = 1

    def is_warm_up_step(self, step: int) -> bool:
        """Return whether `step`, counted from 0, lies in the warm-up."""
        return step < round(self.warm_up * self.steps)

    def compute_learning_rate(self, step: int) -> float:
        """Return the generator's learning rate at `step`. Past the schedule's end, it is the last stage's."""
        stage_index = min(step * self.stages // self.steps, self.stages - 1)
        return self.rate * (1 - stage_index / self.stages)
