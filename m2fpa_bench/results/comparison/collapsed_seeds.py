"""Detection of a collapsed seed: a training seed of a candidate that is far worse than every seed of the baseline.

One such seed inflates the candidate's variance, so a test of the means over seeds would miss it. The baseline is the
first method of a comparison, and the headline metric is the task's primary one, such as Rank-1.
"""

from dataclasses import dataclass

import numpy as np

from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.seed_comparison import compute_worst_seed_p_values

# A loss is how much worse a seed is than the baseline's worst. A gross loss is a collapse whatever the baseline's
# variance over seeds, which may be large or unknown. It is in percentage points for a rate, and otherwise a fraction of
# the baseline's value.
_GROSS_RATE_LOSS_POINTS = 20
_GROSS_RELATIVE_LOSS = 0.5


@dataclass(frozen=True)
class CollapsedSeed:
    """The `value` of `metric` in the candidate's seed at position `index`, and in the baseline's worst seed."""

    metric: Metric
    index: int
    value: float
    baseline_value: float


def find_collapsed_seed(
    metric: Metric, candidate: np.ndarray, baseline: np.ndarray, sizes: np.ndarray, level: float, is_headline: bool
) -> CollapsedSeed | None:
    """Return the candidate's worst seed if it collapsed on `metric`, else None.

    It must be significantly worse than the baseline's worst seed over subjects. It must also lie outside the
    prediction interval of the baseline's seeds, or the loss must be gross.

    Args:
        metric: A metric whose `higher_is_better` is not None.
        candidate: (seeds, subjects), each subject's summed values.
        baseline: (seeds, subjects), likewise.
        sizes: (subjects,), the number of values in each sum.
        level: The one-sided significance level.
        is_headline: Whether one seed's gross loss suffices. Other metrics vary more, so they need the median seed's.
    """
    if not len(sizes):
        return None
    # Multiplied by `sign`, a higher value is worse.
    sign = -1 if metric.higher_is_better else 1
    subject_p, seed_p = compute_worst_seed_p_values(sign * candidate, sign * baseline, sizes)
    candidate_values = candidate.sum(axis=1) / sizes.sum()
    baseline_value = sign * (sign * baseline.sum(axis=1) / sizes.sum()).max()
    losses = sign * (candidate_values - baseline_value)
    min_gross_loss = _GROSS_RATE_LOSS_POINTS if metric.is_rate else _GROSS_RELATIVE_LOSS * abs(baseline_value)
    is_gross = (losses.max() if is_headline else np.median(losses)) >= min_gross_loss
    if subject_p > level or not (is_gross or seed_p <= level):
        return None
    index = int(losses.argmax())
    return CollapsedSeed(metric, index, float(candidate_values[index]), float(baseline_value))
