"""The settings of the M2FPA paper's GAN, and its presets `paper` and `small`.

The losses have the paper's names: `pixel` is the multi-scale L1, `adv1` and `adv2` are the adversarial losses of the
global and the parsing-guided discriminator, `ip` is the identity-preserving loss, and `tv` is total variation.

A preset is a named set of defaults: `paper` follows the publication, and `small` trains on a CPU. Of the inherited
settings, `rate` is the initial learning rate, which falls in `stages` equal decrements, `batch` the batch size, `betas`
Adam's decay rates, and `ema` the decay of a moving average of the weights. `width` and `critic_width` are the first
layer's channels in the generator and in a discriminator.
"""

from typing import Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveInt

from m2fpa_bench.training import Augmentation

from ..gan.settings import AdamBeta, AdversarialSettings, LossWeights

LossName = Literal["pixel", "adv1", "adv2", "ip", "tv"]
LOSS_NAMES: tuple[str, ...] = get_args(LossName)
OPTIONAL_LOSS_NAMES = tuple(name for name in LOSS_NAMES if name != "pixel")
_PAPER_BATCH_SIZE = 16
# By the images' side in pixels.
_PAPER_BATCH_SIZES_FOR_LARGE_IMAGES = {256: 8, 512: 4}


class M2fpaLossWeights(LossWeights):
    """The weight of each loss. The defaults are the paper's."""

    pixel: NonNegativeFloat = 20
    adv1: NonNegativeFloat = 1
    adv2: NonNegativeFloat = 1
    ip: NonNegativeFloat = 0.08
    tv: NonNegativeFloat = 1e-4


class M2fpaGanSettings(AdversarialSettings):
    """The settings of the M2FPA paper's GAN. The defaults are the paper's.

    Attributes:
        generator: A user's network in place of the paper's, as `package.module:build,key=value`.
        losses: The losses that are computed. `--without` removes some.
    """

    stages: PositiveInt = 10
    betas: tuple[AdamBeta, AdamBeta] = (0.5, 0.99)
    generator: str | None = None
    losses: list[LossName] = Field(default_factory=lambda: list(get_args(LossName)))
    weights: M2fpaLossWeights = M2fpaLossWeights()


def create_preset_settings(name: str, size: int) -> M2fpaGanSettings:
    """Return the settings of the preset `name`, `paper` or `small`, for images of `size` pixels."""
    if name == "paper":
        return M2fpaGanSettings(batch=_PAPER_BATCH_SIZES_FOR_LARGE_IMAGES.get(size, _PAPER_BATCH_SIZE))
    return M2fpaGanSettings(
        preset=name,
        batch=8,
        rate=6e-4,
        steps=400,
        ema=0.99,
        # A probability, a relative strength, and pixels of a 128-pixel image.
        augmentation=Augmentation(mirror=0.5, colour=0.15, shift=2),
        width=16,
        critic_width=8,
        # At full weight, the discriminators make a small generator add noise and a faint copy of the profile's outline.
        weights=M2fpaLossWeights(adv1=0.2, adv2=0.2),
    )
