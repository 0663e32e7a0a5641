"""Conversion of the GAN's settings as older versions stored them in a run's `run.json`."""

from collections.abc import Mapping
from typing import Any


def migrate_settings(stored_settings: Mapping[str, Any], image_count: int) -> dict[str, Any]:
    """Return `stored_settings` in the present layout.

    A format is a version of `run.json`. Formats 1 and 2 nested most settings under `preset`, and gave their length as
    `epochs` of `epoch_steps` steps each. Only the `small` preset set `epoch_steps`; without it, an epoch covered the
    training set once.

    Now `preset` is only the name of the set of defaults, `steps` is the whole length, and `stages` is the number of
    learning-rate stages, which was one for each epoch. `batch` is the batch size.

    Args:
        stored_settings: The settings of a run of any format.
        image_count: The number of training images.
    """
    if not isinstance(stored_settings.get("preset"), Mapping):
        return dict(stored_settings)
    settings = {**stored_settings, **stored_settings["preset"]}
    epoch_count = settings.pop("epochs")
    fixed_epoch_steps = settings.pop("epoch_steps")
    steps_per_epoch = fixed_epoch_steps or max(1, image_count // settings["batch"])
    return settings | {
        "preset": "small" if fixed_epoch_steps else "paper",
        "stages": epoch_count,
        "steps": epoch_count * steps_per_epoch,
    }
