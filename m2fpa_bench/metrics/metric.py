"""The definition of a metric: a value for each probe, and how to label and display the mean of a group of probes.

A probe is an image that is evaluated. The probe table is a DataFrame with one row for each.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd


def _is_binary(values: np.ndarray, false_value: float, true_value: float) -> bool:
    """Return whether each of `values` is `false_value`, `true_value` or NaN."""
    return bool(((values == false_value) | (values == true_value) | np.isnan(values)).all())


@dataclass(frozen=True)
class Metric:
    """A quantity that has one value for each probe, and is averaged over groups of probes. Means skip NaN.

    Attributes:
        name: The key in stored tables.
        label: The name in tables and charts.
        unit: The unit in headings. `%` marks a rate: if all its values are true or false, they become 100 and 0.
            Any other values must already be in percent.
        higher_is_better: The direction of an improvement, or None if neither direction is better.
        digits: The number of decimal places that are displayed.
        value_function: Maps the probe table to one value for each row. By default the column `name` is read.
        rounds_up: Whether a displayed value is rounded up, and not to the nearest.
    """

    name: str
    label: str
    unit: str = ""
    higher_is_better: bool | None = True
    digits: int = 1
    value_function: Callable[[pd.DataFrame], object] | None = None
    rounds_up: bool = False

    @property
    def is_rate(self) -> bool:
        """Whether the unit is percent."""
        return self.unit == "%"

    @property
    def heading(self) -> str:
        """The label with the unit, such as `Rank-1 (%)`."""
        return f"{self.label} ({self.unit})" if self.unit else self.label

    def has_binary_outcomes(self, values: np.ndarray) -> bool:
        """Return whether this is a rate whose `values` are all 100 (true), 0 (false) or NaN."""
        return self.is_rate and _is_binary(values, 0, 100)

    def apply_display_rounding(self, value: float) -> float:
        """Round `value` up to `digits` places if `rounds_up` is set. Otherwise leave the rounding to the formatter."""
        if not self.rounds_up:
            return value
        return float(np.ceil(value * 10**self.digits) / 10**self.digits)

    def compute_values(self, probes: pd.DataFrame) -> np.ndarray:
        """Return one float for each row of the probe table, in the metric's unit."""
        raw_values = self.value_function(probes) if self.value_function else probes[self.name]
        values = np.asarray(raw_values, float)
        if self.is_rate and _is_binary(values, 0, 1):
            return 100 * values
        return values


# The column `failure` holds the reason why a probe could not be processed, and is otherwise empty.
FAILED = Metric("failed", "Failed", "%", higher_is_better=False, value_function=lambda probes: probes.failure != "")


@dataclass(frozen=True)
class ImageMetric(Metric):
    """A metric that compares each generated image with its target, the real image that it should reproduce.

    Attributes:
        compare: Maps images and targets, both (N, side, side, 3) as floats from 0 to 255, to N values.
        finish: Converts the output of `compare`, as a numpy array, to the final values, as from MSE to PSNR.
        on_device: Whether `compare` accepts torch tensors as well as numpy arrays, so that a GPU can run it.
    """

    compare: Callable[[Any, Any], Any] = field(kw_only=True)
    finish: Callable[[np.ndarray], np.ndarray] = field(default=np.asarray, kw_only=True)
    on_device: bool = field(default=False, kw_only=True)
