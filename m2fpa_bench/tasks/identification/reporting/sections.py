"""The sections of an identification report, and their order.

An entry is one recognizer and scoring of a result, and a view is the entries that one report shows: those of a single
result, or those of a comparison of several. An entry's primary operating point is the user's first threshold, or else
the lowest target rate of false matches (FAR) that the data supports.

A probe's genuine score is that with its own subject, and a `hit` is a probe whose subject is ranked first. The scoring
`fused` averages the similarities of the original and of the frontalized images. In the open set, a search may be for a
subject who is not enrolled: FPIR is the rate at which those match, and FNIR the rate at which other searches miss.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import EER, create_operating_point_metric
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.ranks import RANK1, create_rank_metric
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.charts import Line, LineChart, PoseMap
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.strings import to_file_name
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.results.result import METHOD_COLUMNS
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.common.generated_faces import create_generated_faces_section
from m2fpa_bench.tasks.common.operating_points import OperatingPoint, create_points
from m2fpa_bench.tasks.common.stored_thresholds import group_by_primary_point
from m2fpa_bench.tasks.common.summary_sentences import create_summary_sentences
from m2fpa_bench.tasks.common.threshold_charts import create_det_charts, create_histogram_charts
from m2fpa_bench.tasks.common.threshold_tables import create_point_tables, create_threshold_tables
from m2fpa_bench.tasks.identification.reporting.degradations import create_degradation_section
from m2fpa_bench.tasks.identification.reporting.discard import create_discard_section
from m2fpa_bench.tasks.identification.reporting.groups import compute_error_percent, create_group_error_tables
from m2fpa_bench.tasks.identification.reporting.tracks import create_track_section

_MAX_CMC_RANK = 20
# Up to this rank, the cumulative match curve has a tick at every rank.
_MAX_FULLY_TICKED_RANK = 10
_RANK_TICK_STEP = 5
# The rows of the confusion table are divided among the entries.
_CONFUSION_ROW_COUNT = 10
_MIN_CONFUSIONS_PER_ENTRY = 3


def create_sections(view: ReportView, image_metrics: Sequence[Metric], failure_treatment: str) -> list[Section]:
    """Return every section but the list of failures. One that does not apply to `view` is empty.

    Args:
        view: The entries to show.
        image_metrics: The metrics of generated images.
        failure_treatment: The words for how failed probes are counted.
    """
    views_by_point = group_by_primary_point(view)
    return [
        _create_threshold_section(view, views_by_point),
        create_degradation_section(view),
        create_discard_section(view),
        create_track_section(view),
        _create_error_section(view, views_by_point),
        _create_rank1_section(view, failure_treatment),
        create_generated_faces_section(view, image_metrics),
        _create_all_metrics_section(view),
        Section("Confusions", [] if view.is_comparison else _create_confusion_tables(view), in_terminal=False),
    ]


def _create_threshold_section(view: ReportView, views_by_point: Mapping[OperatingPoint, ReportView]) -> Section:
    name = "overall" if view.is_comparison else "rank1"
    title = f"All {view.results[0].summary.data.probes:,} probes, with 95% intervals"
    tables = [*layouts.build_overall_table(view, name, title, [RANK1]), *create_threshold_tables(view)]
    charts: list[PoseMap] = []
    if not view.is_comparison:
        for point, point_view in views_by_point.items():
            for entry in point_view.entries:
                charts += _create_rejection_maps(entry, point)
    # The sentences that open the report.
    lead = create_summary_sentences(view, _get_genuine_comparisons)
    return Section("The threshold, and where it fails", tables, charts, summary_sentences=lead)


def _get_genuine_comparisons(entry: ReportEntry) -> pd.DataFrame:
    return entry.probes[["pitch", "yaw"]].assign(score=entry.probes.genuine)


def _create_rejection_maps(entry: ReportEntry, point: OperatingPoint) -> Iterator[PoseMap]:
    """Yield the heat map of the false non-match rate by pitch and yaw, if the poses are known."""
    threshold_metric = point.create_metric("threshold")
    threshold = threshold_metric.apply_display_rounding(entry.get_overall_value(threshold_metric))
    origin = "your threshold" if point.is_user_threshold else f"the threshold of FAR {point.value:g}"
    title = f"Rejected (%) at {origin}, {threshold:.4f}: {entry.label}"
    get_errors = partial(compute_error_percent, point=point)
    error_count_without_pose = (get_errors(entry)[entry.probes.yaw.isna()] > 0).sum()
    if error_count_without_pose:
        title += f"; {error_count_without_pose:,} more have no pose"
    for chart in layouts.build_pose_maps([entry], point.create_metric("fnmr"), values=get_errors):
        yield replace(chart, name=to_file_name(f"rejections-map-{'-'.join(entry.labels)}"), title=title)


def _create_error_section(view: ReportView, views_by_point: Mapping[OperatingPoint, ReportView]) -> Section:
    tables: list[Table] = []
    for point, point_view in views_by_point.items():
        tables += create_group_error_tables(point_view, point)
    user_points = create_points("threshold", view.settings.thresholds)
    user_title = "Open set, at your threshold"
    tables += create_point_tables(view, "open-set-your-threshold", user_title, user_points, ("fnir", "fpir"))
    fpir_points = create_points("fpir", view.settings.fpirs)
    fpir_title = "Open set: thresholds, and the probes that are not both first and accepted"
    tables += create_point_tables(view, "open-set", fpir_title, fpir_points, ("threshold", "fnir"))
    histograms = [] if view.is_comparison else list(create_histogram_charts(view.entries))
    return Section("Errors at that threshold", tables, [*create_det_charts(view), *histograms])


def _create_rank1_section(view: ReportView, failure_treatment: str) -> Section:
    tables = [*layouts.build_pitch_tables(view, RANK1, failure_treatment), *layouts.build_breakdown_tables(view, RANK1)]
    pose_maps = (
        [] if view.is_comparison else [*_create_fusion_gain_maps(view), *layouts.build_pose_maps(view.entries, RANK1)]
    )
    return Section(
        "Rank-1 by pose", tables, [*layouts.build_yaw_chart(view, RANK1), _create_cmc_chart(view), *pose_maps]
    )


def _create_fusion_gain_maps(view: ReportView) -> Iterator[PoseMap]:
    """Yield, for each recognizer, the heat map of the Rank-1 that `fused` gains over `original`."""
    for entry in view.entries:
        if entry.scoring == Scoring.FUSED:
            original_probes = entry.result.methods[entry.recognizer, Scoring.ORIGINAL]
            gains = RANK1.compute_values(entry.probes) - RANK1.compute_values(original_probes)
            yield from layouts.build_gain_map(entry, entry.probes, gains, RANK1, "the original")


def _create_cmc_chart(view: ReportView) -> LineChart:
    """Return the cumulative match characteristic: the proportion of probes whose subject is within each rank."""
    max_rank = max(2, min(_MAX_CMC_RANK, view.results[0].summary.data.subjects))
    ranks = range(1, max_rank + 1)
    lines = [
        Line(
            entry.label,
            np.array(ranks),
            np.array([create_rank_metric(rank).compute_values(entry.probes).mean() for rank in ranks]),
        )
        for entry in view.entries
    ]
    ticks = list(ranks)
    if max_rank > _MAX_FULLY_TICKED_RANK:
        ticks = [rank for rank in ranks if rank in (1, max_rank) or rank % _RANK_TICK_STEP == 0]
    return LineChart("cmc", "Cumulative match curve", "rank", "probes matched (%)", lines, ticks)


def _create_all_metrics_section(view: ReportView) -> Section:
    metrics = [
        *map(create_rank_metric, view.settings.ranks),
        EER,
        *(create_operating_point_metric("tar", "far", far) for far in view.settings.fars),
    ]
    if view.is_comparison:
        tables = list(layouts.build_overall_table(view, "all-metrics", "All probes", metrics, with_intervals=False))
    else:
        title = f"All {view.results[0].summary.data.probes:,} probes (%), with 95% intervals"
        tables = [layouts.build_metrics_as_rows_table(view, "overall", title, metrics, RANK1.digits)]
    return Section("All metrics", [*tables, _create_error_count_table(view)])


def _create_error_count_table(view: ReportView) -> Table:
    counts = [
        (*entry.labels, (~entry.probes.hit).sum(), len(entry.probes), (entry.probes.failure != "").sum())
        for entry in view.entries
    ]
    rows = pd.DataFrame(counts, columns=[*view.index, "errors", "probes", "failed"]).set_index(view.index)
    return Table("errors", "Rank-1 errors, and the failed probes among them", rows)


def _create_confusion_tables(view: ReportView) -> list[Table]:
    """Return the table of the most frequent (subject, wrong match) pairs, or an empty list if there is none."""
    result = view.results[0]
    probes = result.probes
    mismatches = probes[[*METHOD_COLUMNS, "subject", "match"]][~probes.hit & (probes.failure == "")]
    display_names = {record.name: record.display_name for record in result.summary.recognizers}
    mismatches = mismatches.assign(recognizer=mismatches.recognizer.map(display_names))
    counts = mismatches.groupby(list(mismatches)).size().rename("probes").rename_axis(index={"match": "taken for"})
    rows_per_entry = max(_MIN_CONFUSIONS_PER_ENTRY, _CONFUSION_ROW_COUNT // len(view.entries))
    top_counts = counts.sort_values(ascending=False, kind="stable").groupby(METHOD_COLUMNS).head(rows_per_entry)
    if top_counts.empty:
        return []
    rows = top_counts.sort_index(level=METHOD_COLUMNS, sort_remaining=False).to_frame()
    return [Table("confusions", "The worst confusions", rows)]
