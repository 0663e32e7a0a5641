"""The sentences that open a report: which recognizer and threshold to use, what it rejects, and at which poses.

An entry is one recognizer and scoring of a result, and a view is the entries that one report shows. A genuine
comparison is one of two images of the same person, and FNMR is the proportion of those that are not accepted. FAR is
the target proportion of accepted impostor comparisons. At a FAR's safe threshold, that proportion is no higher on
subjects outside this sample, with 95% confidence.

An operating point is a FAR or a threshold that the user gave. The headline FAR is the lowest that the data supports. A
pose limit is the largest angle up to which the error rate is acceptable (see `pose_limits`).
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.dataset.pose import format_absolute_angle, format_signed_angle
from m2fpa_bench.metrics.error_rates import compute_rejections
from m2fpa_bench.metrics.thresholds import MIN_FALSE_MATCH_COUNT
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView, get_recognizer_title
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.common.operating_points import SAFE_FNMR, SAFE_THRESHOLD, OperatingPoint
from m2fpa_bench.tasks.common.pose_limits import (
    BASE_TOLERANCE_PERCENT,
    MIN_PROBES_PER_POSE,
    compute_tolerance,
    find_pose_limit,
    select_level_probes,
)
from m2fpa_bench.tasks.common.stored_thresholds import count_false_matches, get_headline_far

# A recognizer with a higher FNMR is not recommended.
_MAX_USABLE_FNMR_PERCENT = 50
# Pitch is assessed on the probes up to this absolute yaw.
_MAX_NEAR_FRONTAL_YAW_DEGREES = 30


def format_percent(value: float) -> str:
    """Format a percentage as a whole number, or with two significant digits if it is under 10."""
    return f"{value:.0f}%" if value >= 10 or not value else f"{value:.2g}%"


def format_recognizer_name(entry: ReportEntry) -> str:
    """Return the name of the entry's recognizer as a sentence shows it."""
    # `labels[0]` is the recognizer's display name.
    return get_recognizer_title(entry.labels[0])


def create_summary_sentences(
    view: ReportView, get_genuine_comparisons: Callable[[ReportEntry], pd.DataFrame]
) -> list[str]:
    """Return the opening sentences for the original images of a single result. A comparison gets none.

    Args:
        view: The result's entries.
        get_genuine_comparisons: Returns an entry's genuine comparisons, with the columns `pitch`, `yaw` and `score`.
            The score of a comparison with a failed image is NaN.
    """
    entries = [entry for entry in view.entries if entry.scoring == Scoring.ORIGINAL]
    if view.is_comparison or not entries:
        return []
    if all(get_genuine_comparisons(entry).score.isna().all() for entry in entries):
        return ["No probe gave a face to compare, so there is no threshold. The failures are listed below."]

    far = get_headline_far(view)
    # If the user gave thresholds for some recognizers, only those are considered.
    candidates = [entry for entry in entries if entry.settings.thresholds] or entries
    best_entry, ranking_sentences = _select_best_entry(candidates, far)
    comparisons = get_genuine_comparisons(best_entry)
    if best_entry.settings.thresholds:
        point = OperatingPoint("threshold", best_entry.settings.thresholds[0])
        return [
            _describe_user_threshold(best_entry, point),
            *_describe_errors(best_entry, point, comparisons),
            *ranking_sentences,
        ]
    if not far:
        return ["There are too few impostor pairs to set a threshold. Add more people."]
    point = OperatingPoint("far", far)
    return [
        _describe_far_threshold(best_entry, point),
        *_describe_errors(best_entry, point, comparisons),
        *_describe_safe_threshold(best_entry, point),
        *ranking_sentences,
    ]


def _select_best_entry(entries: Sequence[ReportEntry], far: float | None) -> tuple[ReportEntry, list[str]]:
    """Return the entry with the lowest FNMR at `far`, and a sentence on the runner-up if there is one."""
    if not far or len(entries) == 1:
        return entries[0], []
    fnmr_metric = OperatingPoint("far", far).create_metric("fnmr")
    best_entry, runner_up, *_ = sorted(entries, key=lambda entry: entry.get_overall_value(fnmr_metric))
    sentence = (
        f"At a FAR of {100 * far:g}% it turns away {format_percent(best_entry.get_overall_value(fnmr_metric))} in all, "
        f"and {format_recognizer_name(runner_up)} {format_percent(runner_up.get_overall_value(fnmr_metric))}."
    )
    return best_entry, [sentence]


def _describe_user_threshold(entry: ReportEntry, point: OperatingPoint) -> str:
    fmr = entry.get_overall_value(point.create_metric("fmr"))
    clause = "meets no impostor" if np.isnan(fmr) else f"accepts {format_percent(fmr)} of the impostors"
    return f"At your threshold of {point.value:g}, {format_recognizer_name(entry)} {clause}."


def _describe_far_threshold(entry: ReportEntry, point: OperatingPoint) -> str:
    name = format_recognizer_name(entry)
    threshold_metric = point.create_metric("threshold")
    threshold = threshold_metric.apply_display_rounding(entry.get_overall_value(threshold_metric))
    far_percent = 100 * point.value
    if entry.get_overall_value(point.create_metric("fnmr")) > _MAX_USABLE_FNMR_PERCENT:
        return f"{name} serves badly with a threshold of {threshold:.4f}, which a FAR of {far_percent:g}% needs."
    false_match_count = count_false_matches(entry, point.value)
    caveat = ""
    if false_match_count and false_match_count < MIN_FALSE_MATCH_COUNT:
        caveat = f", though its false matches number only {false_match_count}"
    return f"Use {name} with a threshold of {threshold:.4f}, for a FAR of {far_percent:g}%{caveat}."


def _describe_safe_threshold(entry: ReportEntry, point: OperatingPoint) -> Iterator[str]:
    """Yield one sentence, or none for an old result that has no safe threshold."""
    metric = point.create_metric(SAFE_THRESHOLD)
    for row in entry.statistics[entry.statistics.metric == metric.name].itertuples():
        if row.note:
            yield f"On other people its FAR may be higher: a safe threshold {row.note}."
        else:
            fnmr = format_percent(entry.get_overall_value(point.create_metric(SAFE_FNMR)))
            safe_threshold = metric.apply_display_rounding(row.value)
            yield f"To keep that FAR on other people, set {safe_threshold:.4f}, which turns away {fnmr}."


def _describe_errors(entry: ReportEntry, point: OperatingPoint, comparisons: pd.DataFrame) -> list[str]:
    """Return a sentence on the overall error rate at `point`, and one on the poses at which it is too high."""
    threshold = entry.get_overall_value(point.create_metric("threshold"))
    # Each of these is 0 or 100 for a comparison. One that failed has no score, and does not count as rejected.
    rejected_percent = np.nan_to_num(compute_rejections(comparisons.score.to_numpy(), threshold))
    failed_percent = 100.0 * comparisons.score.isna()
    errors = comparisons.assign(
        rejected_percent=rejected_percent,
        failed_percent=failed_percent,
        error_percent=rejected_percent + failed_percent,
    )
    sentence = f"It rejects {format_percent(rejected_percent.mean())} of the {len(errors):,} genuine comparisons"
    if failed_percent.any():
        sentence += f", and {format_percent(failed_percent.mean())} more fail because no face was found or read"
    return [f"{sentence}.", _describe_failing_poses(errors)]


def _describe_failing_poses(errors: pd.DataFrame) -> str:
    """Name the pose limits, or else the worst pose. `errors` is the table that `_describe_errors` builds."""
    errors = errors.dropna(subset="yaw")
    if errors.empty:
        return "The poses are unknown, so this does not show where it fails."
    limit_clauses = list(_describe_pose_limits(errors))
    if limit_clauses:
        return f"It fails {'; and '.join(limit_clauses)}."

    by_pose = errors.groupby(["pitch", errors.yaw.abs()], dropna=False)
    pose_groups = [group for _, group in by_pose if len(group) >= MIN_PROBES_PER_POSE]
    if not pose_groups:
        return "Each pose has too few probes to show where it fails."
    worst_group = max(pose_groups, key=lambda group: group.error_percent.mean())
    worst_rates = _format_error_rates(worst_group)
    if worst_group.error_percent.mean() > BASE_TOLERANCE_PERCENT:
        pitch, yaw = worst_group[["pitch", "yaw"]].iloc[0]
        pose_text = f"yaw {format_absolute_angle(yaw)} and pitch {format_signed_angle(pitch)}"
        return f"It fails most at {pose_text}, where it {worst_rates}."
    max_yaw = max(abs(group.yaw.iloc[0]) for group in pose_groups)
    return f"It fails at no pose here, up to a yaw of {format_absolute_angle(max_yaw)}: at the worst it {worst_rates}."


def _describe_pose_limits(errors: pd.DataFrame) -> Iterator[str]:
    """Yield a clause for each direction that has a limit: yaw, positive pitch (camera above) and negative pitch."""
    near_frontal = errors[errors.yaw.abs() <= _MAX_NEAR_FRONTAL_YAW_DEGREES]
    # Yaw has the sign 0, since left and right are assessed together.
    directions = (
        ("yaw", 0, select_level_probes(errors)),
        ("pitch", 1, near_frontal[near_frontal.pitch >= 0]),
        ("pitch", -1, near_frontal[near_frontal.pitch <= 0]),
    )
    for angle_name, sign, rows in directions:
        angles = rows[angle_name].abs()
        limit = find_pose_limit(angles, rows.error_percent, compute_tolerance(angles, rows.error_percent))
        if limit is None:
            continue
        limit_text = format_signed_angle(sign * limit) if sign else format_absolute_angle(limit)
        rates_beyond = _format_error_rates(rows[angles > limit])
        rate_within = format_percent(rows.error_percent[angles <= limit].mean())
        yield f"beyond a {angle_name} of {limit_text}, where it {rates_beyond}, against {rate_within} within"


def _format_error_rates(errors: pd.DataFrame) -> str:
    clause = f"rejects {format_percent(errors.rejected_percent.mean())}"
    if errors.failed_percent.any():
        clause += f" and has no face for {format_percent(errors.failed_percent.mean())}"
    return clause
