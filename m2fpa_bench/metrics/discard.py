"""Error-versus-discard characteristic (EDC) curves, after ISO/IEC 29794-1.

Such a curve shows how the false non-match rate (FNMR) changes as the probes of the lowest quality are discarded. A
probe is an evaluated image, and it is a false non-match if its comparison with its own subject is rejected.
"""

import numpy as np
import pandas as pd

_MAX_DISCARD_PERCENT = 95


def _select_discard_counts(sorted_quality: np.ndarray) -> np.ndarray:
    """Return the number of discarded probes at each point of the curve, in ascending order. No count splits a tie."""
    probe_count = len(sorted_quality)
    percents = np.arange(_MAX_DISCARD_PERCENT + 1)
    percentile_values = sorted_quality[percents * probe_count // 100]
    tie_starts = np.searchsorted(sorted_quality, percentile_values, "left")
    tie_ends = np.searchsorted(sorted_quality, percentile_values, "right")
    is_tie = tie_ends > tie_starts + 1
    is_within_limit = 100 * tie_ends <= _MAX_DISCARD_PERCENT * probe_count
    return np.union1d(tie_starts, tie_ends[is_tie & is_within_limit])


def compute_discard_curve(quality: np.ndarray, is_rejected: np.ndarray) -> pd.DataFrame:
    """Compute the FNMR of the remaining probes at discard rates from 0 to 95%.

    Probes of equal quality are discarded together. The curve has a point at or before each whole percent, and one
    after each tie.

    Args:
        quality: (probes,), higher is better. Probes with NaN are discarded first.
        is_rejected: (probes,), whether each probe is a false non-match.

    Returns:
        One row for each point. `discarded` is the percentage of probes that are discarded, `cut` is the lowest quality
        that is retained (NaN if that is NaN or infinite), and `fnmr` is in percent.
    """
    probe_count = len(quality)
    quality = np.where(np.isnan(quality), -np.inf, quality)
    order = np.argsort(quality, kind="stable")
    sorted_quality = quality[order]
    # Element i is the number of errors that remain once the first i probes are discarded.
    remaining_error_counts = np.cumsum(is_rejected[order][::-1])[::-1]

    discard_counts = _select_discard_counts(sorted_quality)
    cutoffs = sorted_quality[discard_counts]
    return pd.DataFrame(
        {
            "discarded": 100 * discard_counts / probe_count,
            "cut": np.where(np.isinf(cutoffs), np.nan, cutoffs),
            "fnmr": 100 * remaining_error_counts[discard_counts] / (probe_count - discard_counts),
        }
    )
