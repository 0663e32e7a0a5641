"""The tables and charts of the verification task.

An entry is one recognizer and scoring of a result, and its `probes` are pairs here. A view is the entries that one
report shows: those of a single result, or those of a comparison of several.

A pair's column `same` says whether it shows one person, and `hit` whether it was decided correctly. Its yaw is that of
its less frontal image. FAR is the false accept rate, and TAR the true accept rate.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import AUC, EER, RocCurve, create_operating_point_metric
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.charts import Line, LineChart
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.published import load_published_table
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.result import METHOD_COLUMNS, Result
from m2fpa_bench.tasks.common.generated_faces import create_generated_faces_section
from m2fpa_bench.tasks.common.stored_thresholds import group_by_primary_point
from m2fpa_bench.tasks.common.summary_sentences import create_summary_sentences
from m2fpa_bench.tasks.common.threshold_charts import compute_log_axis_start, create_det_charts, create_histogram_charts
from m2fpa_bench.tasks.common.threshold_tables import create_threshold_tables
from m2fpa_bench.tasks.verification.scoring import ACCURACY, STANDARD_ERROR, split_scores

_LFW_PROTOCOL = "lfw"
_ROC_POINT_COUNT = 60
# The ROC's axis starts at the rate of one false accept among at least this many pairs.
_MIN_ROC_IMPOSTOR_COUNT = 10


def create_sections(
    view: ReportView, comparison_metrics: Sequence[Metric], image_metrics: Sequence[Metric]
) -> list[Section]:
    """Return every section but the list of failures.

    Args:
        view: The entries to show.
        comparison_metrics: The columns of a comparison's overall table. A single result shows more metrics.
        image_metrics: The metrics of generated images.
    """
    main_tables = [*_create_overall_tables(view, comparison_metrics), *create_threshold_tables(view)]
    # The sentences that open the report.
    lead = create_summary_sentences(view, lambda entry: entry.probes[entry.probes.same])
    histograms = [] if view.is_comparison else list(create_histogram_charts(view.entries))
    return [
        Section("Accuracy and thresholds", main_tables, summary_sentences=lead),
        Section("By the yaw of a pair's more turned image", _create_yaw_tables(view)),
        Section("Curves", [], [_create_roc_chart(view), *create_det_charts(view), *histograms]),
        create_generated_faces_section(view, image_metrics),
    ]


def create_summary_table(result: Result) -> pd.DataFrame:
    """Return `verification.csv`: for each recognizer and scoring, the counts of pairs and the overall metrics."""
    metric_values = (
        result.statistics.query("by == 'all'").set_index([*METHOD_COLUMNS, "metric"]).value.unstack(sort=False)
    )
    by_method = result.probes.assign(failed=result.probes.failure != "").groupby(METHOD_COLUMNS, sort=False)
    counts = by_method.agg(hits=("hit", "sum"), pairs=("hit", "size"), failed=("failed", "sum"))
    table = counts.join(metric_values).reset_index()
    return table.assign(dataset=result.summary.data.dataset, comparable=result.summary.is_comparable())


def load_published_lfw_figures(view: ReportView) -> pd.DataFrame | None:
    """Return the M2FPA paper's table 5 as `read_cited_figures` would, or None unless every result is full LFW."""
    for result in view.results:
        if result.summary.data.protocol != _LFW_PROTOCOL or not result.summary.is_comparable():
            return None
    rows = load_published_table("table5").melt("method", var_name="metric")
    return rows.assign(recognizer="", source="M2FPA's paper", pitch=np.nan, yaw=np.nan)


def _create_overall_tables(view: ReportView, comparison_metrics: Sequence[Metric]) -> list[Table]:
    title = f"All {view.results[0].summary.data.probes:,} pairs (%), with 95% intervals"
    if view.is_comparison:
        return list(layouts.build_overall_table(view, "overall", title, comparison_metrics))
    metrics = [
        ACCURACY,
        STANDARD_ERROR,
        AUC,
        EER,
        *(create_operating_point_metric("tar", "far", far) for far in view.settings.fars),
    ]
    return [layouts.build_metrics_as_rows_table(view, "overall", title, metrics, ACCURACY.digits)]


def _create_yaw_tables(view: ReportView) -> list[Table]:
    """Return the accuracy by yaw, and both error rates by yaw at the primary operating point.

    That is the user's first threshold, or else the lowest FAR that the data supports.
    """
    tables = list(layouts.build_group_table(view, ACCURACY, "yaw"))
    for point, point_view in group_by_primary_point(view).items():
        tables += layouts.build_group_table(point_view, point.create_metric("fnmr"), "yaw")
        tables += layouts.build_group_table(point_view, point.create_metric("fmr"), "yaw")
    return tables


def _create_roc_chart(view: ReportView) -> LineChart:
    impostor_count = (~view.entries[0].probes.same).sum()
    min_far_percent = compute_log_axis_start(100 / max(_MIN_ROC_IMPOSTOR_COUNT, impostor_count))
    far_percents = np.geomspace(min_far_percent, 100, _ROC_POINT_COUNT)
    lines = []
    for entry in view.entries:
        roc = RocCurve.from_scores(*split_scores(entry.probes))
        tar_percents = [
            100 * roc.find_best_tar(far_percent / 100 * roc.impostor_count)[0] for far_percent in far_percents
        ]
        lines.append(Line(entry.label, far_percents, np.array(tar_percents)))
    return LineChart("roc", "ROC", "false accept rate (%)", "true accept rate (%)", lines, log_x_min=min_far_percent)
