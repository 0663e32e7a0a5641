"""The tables that the head pose task adds to a task's default report.

A view is the estimators that one report shows: those of a single result, or of several side by side.

The yaw bias is the mean signed error, which is positive if estimates are too far from frontal. The Euler errors are
those of the three Euler angles in the convention of the AFLW dataset, which papers report.
"""

from collections.abc import Sequence
from dataclasses import replace

from m2fpa_bench.metrics.angles import PITCH_ERROR, YAW_BIAS, YAW_ERROR
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.tasks.head_pose.scoring import EULER_METRICS


def with_separate_euler_table(overall_section: Section, view: ReportView, metrics: Sequence[Metric]) -> Section:
    """Return `overall_section` with its table of `metrics` split in two, so that the Euler errors have their own."""
    main_metrics = [metric for metric in metrics if metric not in EULER_METRICS]
    euler_title = "Mean errors in AFLW's Euler angles, as papers give them"
    tables = [
        *layouts.build_overall_table(view, "overall", overall_section.tables[0].title, main_metrics),
        *layouts.build_overall_table(view, "euler", euler_title, EULER_METRICS),
    ]
    return replace(overall_section, tables=tables)


def create_angle_section(view: ReportView) -> Section:
    """Return the tables of the yaw error and bias by yaw, and of the pitch error by pitch."""
    tables = [
        *layouts.build_group_table(view, YAW_ERROR, "yaw"),
        *layouts.build_group_table(view, YAW_BIAS, "yaw"),
        *layouts.build_group_table(view, PITCH_ERROR, "pitch"),
    ]
    return Section("Each angle", tables)
