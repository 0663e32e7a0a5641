"""The errors of a head pose estimator, and checks that it uses the same angle convention as the labels.

All angles are in degrees. An estimator's outputs are (pitch, yaw, roll) for each aligned face crop, and labels are
(pitch, yaw). Where the dataset also labels roll, errors are also given in the Euler angles of the AFLW dataset.

Pitch and yaw give the camera's direction as seen from the head: positive pitch is from above, and with negative yaw the
nose points to the image's left. A probe is an evaluated image. A reversed angle has the opposite sign to its label.
"""

import numpy as np

from m2fpa_bench.core.diagnostic_codes import ANGLE_CONVENTION_HINT, Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.rotations import wrap_degrees
from m2fpa_bench.dataset.samples import ROLL_COLUMN
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.metrics.angles import (
    EULER_ERRORS,
    MEAN_EULER_ERROR,
    compute_euler_errors,
    compute_pose_errors,
    detect_convention_error,
)
from m2fpa_bench.tasks.common.selection import Selection

EULER_METRICS = (*EULER_ERRORS, MEAN_EULER_ERROR)
# With fewer subjects, one reversed angle may be a mistake in their labels, so it gets a warning and not an error.
_MIN_SUBJECTS_FOR_REVERSAL_ERROR = 3
_MESSAGES_BY_MISMATCH = {
    "radians": (
        f"The estimator's answers look like radians. Make it return degrees, and mind that {ANGLE_CONVENTION_HINT}"
    ),
    "radian labels": "The labels look like radians. Name their columns yaw_rad and pitch_rad, and run `prepare` again.",
    "swapped": (
        "The estimator's yaw follows the labels' pitch, or its pitch their yaw. Return yaw, then pitch, then roll, or "
        "give the outputs those names."
    ),
}


def measure_pose_errors(selection: Selection, estimator_outputs: RowValues) -> dict[str, np.ndarray]:
    """Return the true angles, the estimated ones and their errors for each probe, by column name.

    Raises:
        UserError: If the estimates are in other units than the labels, swapped or reversed.
    """
    probes = selection.probes
    estimated = _get_estimated_angles(selection, estimator_outputs)
    true = selection.prepared.get_poses(probes.index)
    _validate_angle_convention(estimated, true, probes.subject.nunique())
    columns = {
        "true_pitch": true[:, 0],
        "true_yaw": true[:, 1],
        "estimated_pitch": estimated[:, 0],
        "estimated_yaw": estimated[:, 1],
    }
    columns |= compute_pose_errors(estimated, true)
    if ROLL_COLUMN not in probes:
        return columns
    # The label is the roll in the photograph, so the clockwise rotation that alignment applied is subtracted.
    estimated_roll = wrap_degrees(estimated[:, 2] - selection.prepared.get_alignment_rotation_degrees(probes.index))
    true_roll = probes[ROLL_COLUMN].to_numpy()
    columns |= {"estimated_roll": estimated_roll, "true_roll": true_roll}
    estimated_with_roll = np.column_stack([estimated[:, :2], estimated_roll])
    return columns | compute_euler_errors(estimated_with_roll, np.column_stack([true, true_roll]))


def diagnose_estimates(selection: Selection, estimator_outputs: RowValues) -> list[Diagnostic]:
    """Return a warning for a reversed angle that `measure_pose_errors` accepted, and a note on missing estimates."""
    estimated = _get_estimated_angles(selection, estimator_outputs)
    diagnostics = []
    reversed_angle = detect_convention_error(estimated, selection.prepared.get_poses(selection.probes.index))
    if reversed_angle:
        diagnostics.append(create_diagnostic(Code.REVERSED_ANGLE, angle=reversed_angle))
    failure_count = np.isnan(estimated[:, 0]).sum()
    if failure_count:
        diagnostics.append(
            create_diagnostic(Code.FAILED_POSE_ESTIMATES, count=failure_count, image_count=len(estimated))
        )
    return diagnostics


def _get_estimated_angles(selection: Selection, estimator_outputs: RowValues) -> np.ndarray:
    """Return (probes, 3), with NaN for a probe without an estimate."""
    row_numbers = selection.probes.index
    # If no probe has an estimate, the outputs have a single column.
    return np.broadcast_to(estimator_outputs.get_values_or_nan(row_numbers), (len(row_numbers), 3))


def _validate_angle_convention(estimated: np.ndarray, true: np.ndarray, subject_count: int) -> None:
    # A mismatch is a key of `_MESSAGES_BY_MISMATCH`, or else names the reversed angles.
    mismatch = detect_convention_error(estimated, true)
    if not mismatch:
        return
    if mismatch in _MESSAGES_BY_MISMATCH:
        raise UserError(_MESSAGES_BY_MISMATCH[mismatch])
    is_single_angle = mismatch in ("yaw", "pitch")
    if not is_single_angle or subject_count >= _MIN_SUBJECTS_FOR_REVERSAL_ERROR:
        raise UserError(create_diagnostic(Code.REVERSED_ANGLE, angle=mismatch).format_text())
