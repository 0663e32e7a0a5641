"""Rounding continuous pose angles to bins, so that results can be grouped by pose."""

import numpy as np
import pandas as pd


def bin_angles(angles: pd.Series, bin_width: float) -> pd.Series:
    """Round `angles` to multiples of `bin_width`. Ties round away from 0, so that the bins are symmetric."""
    # Adding 0.0 turns -0.0 into 0.0.
    return np.sign(angles) * np.floor(angles.abs() / bin_width + 0.5) * bin_width + 0.0


def bin_poses(table: pd.DataFrame, bin_width: float | None) -> pd.DataFrame:
    """Return `table` with its `pitch` and `yaw` rounded to multiples of `bin_width` degrees. None changes nothing."""
    if bin_width is None:
        return table
    return table.assign(pitch=bin_angles(table.pitch, bin_width), yaw=bin_angles(table.yaw, bin_width))
