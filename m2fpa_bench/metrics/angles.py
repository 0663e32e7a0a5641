"""Errors of estimated head poses.

An array of poses has one row for each image, with the columns pitch, yaw and optionally roll, in degrees. Pitch and
yaw are the camera's direction as seen from the head, and are both 0 for a frontal face. Roll is the image's clockwise
rotation. A label is an image's true pose, and an estimate follows a label if the two are clearly correlated.
"""

import numpy as np

from m2fpa_bench.core.rotations import convert_to_aflw, wrap_degrees
from m2fpa_bench.metrics.metric import Metric

ANGLE_ERROR = Metric("error", "Mean angle error", "degrees", higher_is_better=False)
YAW_ERROR = Metric("yaw_error", "Mean yaw error", "degrees", higher_is_better=False)
PITCH_ERROR = Metric("pitch_error", "Mean pitch error", "degrees", higher_is_better=False)
YAW_BIAS = Metric("yaw_bias", "Yaw bias, away from frontal", "degrees", higher_is_better=None)
# `probes` is the table with a row for each image, and `error` is its column of `ANGLE_ERROR`. The rounding keeps
# floating-point noise from pushing an error of exactly 15 over the limit.
WITHIN_15_DEGREES = Metric(
    "within15", "Within 15 degrees", "%", value_function=lambda probes: probes.error.round(3) <= 15
)
EULER_ERRORS = tuple(
    Metric(f"euler_{angle}_error", f"Euler {angle} error", "degrees", higher_is_better=False, digits=2)
    for angle in ("yaw", "pitch", "roll")
)
MEAN_EULER_ERROR = Metric("euler_error", "Mean of the three", "degrees", higher_is_better=False, digits=2)

_PITCH_INDEX = 0
_YAW_INDEX = 1
# From this absolute pitch on, the camera is straight above or below the head, where yaw is undefined.
_POLE_PITCH_DEGREES = 89.9

# Labels reveal an estimator's convention only if there are enough of them, and if they vary enough.
_MIN_LABEL_COUNT = 4
_MIN_LABEL_STD_DEGREES = 5
# A regression slope is used only above this absolute correlation.
_MIN_CORRELATION = 0.5
# Pitch and yaw are swapped if an estimate follows the other angle's labels, and none follows its own labels.
_MIN_SWAPPED_SLOPE = 0.6
_MAX_UNRELATED_SLOPE = 0.3
# An angle is reversed if its slope is below minus one of these. An untrained network may follow one angle a little by
# chance, so the smaller limit applies only if both angles follow their labels.
_MIN_REVERSED_SLOPE = 0.4
_MIN_REVERSED_SLOPE_IF_BOTH_FOLLOW = 0.2


def compute_camera_directions(poses: np.ndarray) -> np.ndarray:
    """Return (N, 3) unit vectors from the head toward the camera. Roll does not affect them."""
    pitch, yaw = np.radians(poses[:, :2].astype(float)).T
    return np.column_stack([np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)])


def compute_pose_errors(estimated_poses: np.ndarray, true_poses: np.ndarray) -> dict[str, np.ndarray]:
    """Return each image's errors in degrees, keyed by metric name.

    The angle error is the great-circle distance between the two camera directions, atan2(|a x b|, a . b). The yaw bias
    is the signed yaw error, positive away from frontal, and is NaN at a true yaw of 0. From straight above or below
    the head yaw is undefined, so there the yaw error and the bias are NaN.
    """
    estimated_directions = compute_camera_directions(estimated_poses)
    true_directions = compute_camera_directions(true_poses)
    sines = np.linalg.norm(np.cross(estimated_directions, true_directions), axis=1)
    cosines = (estimated_directions * true_directions).sum(axis=1)

    true_pitch = true_poses[:, _PITCH_INDEX]
    true_yaw = true_poses[:, _YAW_INDEX]
    has_yaw = abs(true_pitch) < _POLE_PITCH_DEGREES
    signed_yaw_errors = np.where(has_yaw, wrap_degrees(estimated_poses[:, _YAW_INDEX] - true_yaw), np.nan)
    return {
        ANGLE_ERROR.name: np.degrees(np.arctan2(sines, cosines)),
        YAW_ERROR.name: abs(signed_yaw_errors),
        PITCH_ERROR.name: abs(estimated_poses[:, _PITCH_INDEX] - true_pitch),
        YAW_BIAS.name: np.where(true_yaw != 0, signed_yaw_errors * np.sign(true_yaw), np.nan),
    }


def compute_euler_errors(estimated_poses: np.ndarray, true_poses: np.ndarray) -> dict[str, np.ndarray]:
    """Return each image's absolute errors in the Euler angles of the dataset AFLW2000, keyed by metric name.

    The Euler angles (pitch, yaw, roll) and (180 + pitch, 180 - yaw, 180 + roll) are the same rotation, so the triple
    that is nearer to the label is scored. Both arguments must have the roll column. Papers report these errors.
    """
    estimated_angles = convert_to_aflw(estimated_poses)
    true_angles = convert_to_aflw(true_poses)
    equivalent_angles = 180 + estimated_angles * (1, -1, 1)
    direct_errors = abs(wrap_degrees(estimated_angles - true_angles))
    equivalent_errors = abs(wrap_degrees(equivalent_angles - true_angles))
    is_equivalent_nearer = equivalent_errors.sum(axis=1) < direct_errors.sum(axis=1)
    pitch, yaw, roll = np.where(is_equivalent_nearer[:, None], equivalent_errors, direct_errors).T
    errors = {metric.name: values for metric, values in zip(EULER_ERRORS, (yaw, pitch, roll), strict=True)}
    errors[MEAN_EULER_ERROR.name] = (yaw + pitch + roll) / 3
    return errors


def _compute_regression_slope(estimates: np.ndarray, labels: np.ndarray) -> float:
    """Return the least-squares slope of `estimates` on `labels`, or NaN unless they are clearly correlated."""
    if len(labels) < _MIN_LABEL_COUNT or not labels.std() or not estimates.std():
        return np.nan
    correlation = np.corrcoef(estimates, labels)[0, 1]
    if abs(correlation) > _MIN_CORRELATION:
        return float(correlation * estimates.std() / labels.std())
    return np.nan


def _compute_regression_slopes(estimates: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return one slope for each row of the two (2, N) arrays."""
    return np.array([_compute_regression_slope(*rows) for rows in zip(estimates, labels, strict=True)])


def _is_in_radians(angles: np.ndarray, reference_degrees: np.ndarray) -> np.ndarray:
    """Return, for pitch and for yaw, whether `angles` follow the reference once they are converted from radians.

    Both arrays are (2, N). The radians may run from -π to π or from 0 to 2π, and the slope may be off by a factor of 2.
    """
    slopes = _compute_regression_slopes(wrap_degrees(np.degrees(angles)), reference_degrees)
    return (abs(angles).max() <= 2 * np.pi) & (abs(np.log2(abs(slopes))) < 1)


def detect_convention_error(estimated_poses: np.ndarray, true_poses: np.ndarray) -> str:
    """Detect that the estimates and the labels use different units, axes or signs, by linear regression.

    Returns:
        `radians` if the estimates are in radians, `radian labels` if the labels are, `swapped` if pitch and yaw are
        exchanged, or the angles whose sign is reversed: `yaw`, `pitch` or `yaw and pitch`. It is empty if the
        conventions agree, or if the estimator is merely inaccurate.
    """
    has_nan = np.isnan(estimated_poses[:, :2] + true_poses[:, :2]).any(axis=1)
    is_usable = ~has_nan & (abs(true_poses[:, _PITCH_INDEX]) < _POLE_PITCH_DEGREES)
    if not is_usable.any():
        return ""
    estimates = estimated_poses[is_usable, :2].T.astype(float)
    labels = true_poses[is_usable, :2].T.astype(float)
    has_varied_labels = labels.std(axis=1) >= _MIN_LABEL_STD_DEGREES

    if (has_varied_labels & _is_in_radians(estimates, labels)).any():
        return "radians"
    if _is_in_radians(labels, estimates).any():
        return "radian labels"

    slopes = _compute_regression_slopes(estimates, labels)
    swapped_slopes = _compute_regression_slopes(estimates[::-1], labels)
    follows_other_angle = has_varied_labels & (abs(swapped_slopes) > _MIN_SWAPPED_SLOPE)
    follows_same_angle = has_varied_labels & (abs(slopes) > _MAX_UNRELATED_SLOPE)
    if follows_other_angle.any() and not follows_same_angle.any():
        return "swapped"

    min_slope = _MIN_REVERSED_SLOPE
    if (abs(slopes) > _MIN_REVERSED_SLOPE_IF_BOTH_FOLLOW).all():
        min_slope = _MIN_REVERSED_SLOPE_IF_BOTH_FOLLOW
    is_reversed = has_varied_labels & (slopes < -min_slope)
    return " and ".join(name for name, index in (("yaw", _YAW_INDEX), ("pitch", _PITCH_INDEX)) if is_reversed[index])
