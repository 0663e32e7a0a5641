"""The largest head angle up to which recognition still works.

Throughout, `angles` has each probe's absolute yaw or pitch in degrees, and `error_percent` has 100 for a probe that was
rejected or failed and 0 for any other, so that its mean is an error rate in percent.
"""

import numpy as np
import pandas as pd

# An error rate up to this is always tolerated.
BASE_TOLERANCE_PERCENT = 5
# A pose with fewer probes is not assessed.
MIN_PROBES_PER_POSE = 5
_MAX_RATIO_TO_FRONTAL = 2
_MAX_LEVEL_PITCH_DEGREES = 15


def compute_error_rate_by_angle(angles: pd.Series, error_percent: pd.Series) -> pd.Series:
    """Return the error rate at each angle that has at least `MIN_PROBES_PER_POSE` probes, smallest angle first."""
    by_angle = error_percent.groupby(angles).agg(["mean", "size"])
    return by_angle.loc[by_angle["size"] >= MIN_PROBES_PER_POSE, "mean"]


def compute_tolerance(angles: pd.Series, error_percent: pd.Series) -> float:
    """Return the highest acceptable error rate: twice that at the smallest angle, and at least the base tolerance."""
    most_frontal_rate = compute_error_rate_by_angle(angles, error_percent).iloc[:1]
    return max([BASE_TOLERANCE_PERCENT, *(_MAX_RATIO_TO_FRONTAL * most_frontal_rate)])


def find_pose_limit(angles: pd.Series, error_percent: pd.Series, tolerance_percent: float) -> float | None:
    """Return the last angle before the first that fails: None if none fails, and NaN if the smallest does.

    An angle fails if the error rate exceeds `tolerance_percent` both at that angle, and over it and all larger ones.
    """
    previous_angle = np.nan
    for angle, error_rate in compute_error_rate_by_angle(angles, error_percent).items():
        if min(error_rate, error_percent[angles >= angle].mean()) > tolerance_percent:
            return previous_angle
        previous_angle = angle
    return None


def select_level_probes(probes: pd.DataFrame) -> pd.DataFrame:
    """Return the probes on which yaw is assessed: those whose pitch is level (near 0), unknown, or the smallest."""
    max_pitch = max(_MAX_LEVEL_PITCH_DEGREES, probes.pitch.abs().min())
    return probes[~(probes.pitch.abs() > max_pitch)]
