"""The tables, charts and sentences of the enrolment task.

An entry is one recognizer under one enrolment configuration, and a `view` argument is the entries that one report
shows. In the report's text, a view is one gallery image of a person. FNMR is the proportion of probes that are not
accepted, at the threshold for a target rate of false matches (FAR).

A configuration is a number of gallery images and a template, which combines them by their highest score or by their
mean embedding. Its name, such as `3-views-max`, is the entry's `scoring`. The headline FAR is the lowest that the data
supports.
"""

from collections.abc import Iterator

from m2fpa_bench.dataset.pose import format_signed_angle
from m2fpa_bench.metrics.error_rates import create_operating_point_metric
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.charts import RATE_COLOR_RAMP, PoseMap
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.strings import to_file_name
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.tasks.common.stored_thresholds import get_headline_far
from m2fpa_bench.tasks.common.summary_sentences import format_percent, format_recognizer_name
from m2fpa_bench.tasks.common.threshold_charts import create_det_charts
from m2fpa_bench.tasks.common.threshold_tables import create_threshold_tables
from m2fpa_bench.tasks.enrolment.configurations import CONFIGURATIONS_BY_SCORING, SINGLE_VIEW_SCORING
from m2fpa_bench.tasks.enrolment.pose_pairs import POSE_PAIRS_TABLE
from m2fpa_bench.tasks.enrolment.scoring import create_single_view_fmr_metric
from m2fpa_bench.tasks.identification.reporting.discard import create_discard_section
from m2fpa_bench.tasks.identification.search import MAX_TEMPLATE


def create_sections(view: ReportView) -> list[Section]:
    """Return every section but the list of failures."""
    pose_pair_maps: list[PoseMap] = []
    for entry in view.entries:
        if entry.scoring == SINGLE_VIEW_SCORING and not view.is_comparison:
            pose_pair_maps += _create_pose_pair_maps(entry)
    return [
        _create_view_count_section(view),
        Section("Gallery pose against probe pose", [], pose_pair_maps),
        create_discard_section(view),
        Section("Thresholds", create_threshold_tables(view), create_det_charts(view)),
    ]


def _create_view_count_section(view: ReportView) -> Section:
    far = get_headline_far(view)
    metrics = [RANK1]
    yaw_metric = RANK1
    if far:
        yaw_metric = create_operating_point_metric("fnmr", "far", far)
        metrics += [
            create_operating_point_metric("threshold", "far", far),
            yaw_metric,
            create_single_view_fmr_metric(far),
        ]
    title = "Each enrolment at its own threshold, with 95% intervals"
    tables = [
        *layouts.build_overall_table(view, "enrolment", title, metrics),
        *layouts.build_group_table(view, yaw_metric, "yaw"),
    ]
    # The sentences that open the report.
    lead = []
    if far and not view.is_comparison:
        for recognizer_view in view.split_by_recognizer().values():
            lead += _describe_best_configuration(recognizer_view, far)
    return Section(
        "How many views to enrol", tables, list(layouts.build_yaw_chart(view, yaw_metric)), summary_sentences=lead
    )


def _describe_best_configuration(recognizer_view: ReportView, far: float) -> list[str]:
    """Return the sentences that compare one recognizer's best configuration with a single gallery image."""
    fnmr_metric = create_operating_point_metric("fnmr", "far", far)
    # The single view is always the first configuration.
    single_entry, *other_entries = recognizer_view.entries
    best_entry = min(other_entries, key=lambda entry: entry.get_overall_value(fnmr_metric))
    opening = (
        f"At a FAR of {100 * far:g}%, {format_recognizer_name(single_entry)} turns away "
        f"{format_percent(single_entry.get_overall_value(fnmr_metric))} with one view a person"
    )
    if best_entry.get_overall_value(fnmr_metric) >= single_entry.get_overall_value(fnmr_metric):
        return [f"{opening}, and no fewer with more."]

    view_count, template = CONFIGURATIONS_BY_SCORING[best_entry.scoring]
    template_name = "best score" if template == MAX_TEMPLATE else "mean template"
    best_fnmr = format_percent(best_entry.get_overall_value(fnmr_metric))
    threshold_metric = create_operating_point_metric("threshold", "far", far)
    best_threshold = threshold_metric.apply_display_rounding(best_entry.get_overall_value(threshold_metric))
    single_threshold = threshold_metric.apply_display_rounding(single_entry.get_overall_value(threshold_metric))
    false_match_ratio = best_entry.get_overall_value(create_single_view_fmr_metric(far)) / (100 * far)
    return [
        f"{opening}, and {best_fnmr} with {view_count} views by their {template_name}.",
        f"Those need a threshold of {best_threshold:.4f}. At one view's {single_threshold:.4f} their false matches "
        f"would be {false_match_ratio:.1f} times as many.",
    ]


def _create_pose_pair_maps(entry: ReportEntry) -> Iterator[PoseMap]:
    """Yield heat maps of FNMR by the gallery's and the probe's yaw, and by their pitch, with the other angle near 0."""
    rows = entry.get_extra_table(POSE_PAIRS_TABLE)
    if rows is None or rows.empty:
        return
    recognizer_label = entry.labels[0]
    for varied_angle, fixed_angle in (("yaw", "pitch"), ("pitch", "yaw")):
        fixed_degrees = min(rows[fixed_angle], key=abs)
        cells = rows[(rows[fixed_angle] == fixed_degrees) & (rows[f"gallery_{fixed_angle}"] == fixed_degrees)]
        cells = cells.set_index([f"gallery_{varied_angle}", varied_angle])
        fnmr_grid = cells["fnmr"].unstack()
        if len(fnmr_grid) < 2:
            continue
        name = to_file_name(f"gallery-{varied_angle}-map-{recognizer_label}")
        title = (
            f"FNMR (%) at FAR {rows.far.iloc[0]:g} by the {varied_angle} of the one gallery image and of the probe, at "
            f"{fixed_angle} {format_signed_angle(fixed_degrees)}; each row at its own threshold: {recognizer_label}"
        )
        axis_labels = (f"probe {varied_angle} (degrees)", f"gallery {varied_angle}")
        yield PoseMap(
            name, title, fnmr_grid, 0, 100, RATE_COLOR_RAMP[::-1], cells["probes"].unstack(), axes=axis_labels
        )
