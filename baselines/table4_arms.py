"""The arms of the M2FPA paper's ablation, its Table 4. Each arm trains the paper's GAN without some of its losses.

`adv1` and `adv2` are the adversarial losses of the global and the parsing-guided discriminator, `tv` is total
variation, and `ip` is the identity-preserving loss. Every arm keeps the pixel loss.
"""

from pathlib import Path

FULL_ARM = "full"
# In the paper's order.
DROPPED_LOSSES_BY_ARM = {
    "without-adv1-adv2": ("adv1", "adv2"),
    "without-tv": ("tv",),
    "without-ip": ("ip",),
    "without-adv2": ("adv2",),
    FULL_ARM: (),
}
ARM_NAMES = tuple(DROPPED_LOSSES_BY_ARM)


def get_run_directory(output_directory: Path, arm: str) -> Path:
    """Return the directory of the training run of `arm`."""
    return output_directory / arm / "run"


def get_result_directory(output_directory: Path, arm: str) -> Path:
    """Return the directory of the evaluation of `arm`."""
    return output_directory / arm / "results"
