"""The report's section on the images that a frontalizer, or one of a task's image sources, generated.

Image quality compares each of them with the true frontal photograph. Frontality measures how frontal they look. An
entry is one recognizer and scoring of a result, and a view is the entries that one report shows.

A frontalizer generates a frontal view of a face, and an image source is another transformation of the probes. L1 is the
mean absolute pixel difference. An entry's `labels` are its recognizer's and its method's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from m2fpa_bench.dataset.pose import format_absolute_angle
from m2fpa_bench.metrics.frontality import FRONTALITY_METRICS, summarize_frontality
from m2fpa_bench.metrics.image_quality import EXTERNALLY_COMPUTED_METRICS, IDENTITY_SIMILARITY, L1, L1_MEAN_FACE
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.table_cells import format_deviations, pivot_preserving_order
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.scoring import Scoring

# A sentinel that replaces the absolute yaw of the true frontal images, so that they sort into the first column.
_TRUE_FRONTAL_YAW = -1


def create_generated_faces_section(view: ReportView, image_metrics: Sequence[Metric]) -> Section:
    """Return the section, which is empty if no images were generated."""
    tables = [
        *_create_image_quality_tables(view, [*image_metrics, *EXTERNALLY_COMPUTED_METRICS]),
        *_create_frontality_tables(view),
    ]
    # L1 does not depend on the recognizer.
    first_recognizer_view = next(iter(view.split_by_recognizer().values()))
    return Section("The generated faces", tables, list(layouts.build_yaw_chart(first_recognizer_view, L1)))


def _create_image_quality_tables(view: ReportView, metrics: Sequence[Metric]) -> Iterator[Table]:
    """Yield at most one table, with a row for each kind of image and a column for each metric.

    Only the identity similarity depends on the recognizer, so it has a column for each one. The L1 of the mean
    training face is a baseline, which gets the last row of the L1 column.
    """
    rows = view.collect_statistics(metrics).dropna(subset="value")
    if rows.empty:
        return
    model_column, method_column = view.index
    metrics_by_name = {metric.name: metric for metric in metrics} | {L1_MEAN_FACE.name: L1}
    rows = rows.assign(column=rows.metric.map(lambda name: metrics_by_name[name].heading))
    rows["column"] = rows.column.mask(rows.metric == IDENTITY_SIMILARITY.name, "identity, " + rows[model_column])
    rows[method_column] = rows[method_column].mask(rows.metric == L1_MEAN_FACE.name, "mean training face")
    rows = rows.drop_duplicates([method_column, "column"])
    rows = rows.sort_values("metric", key=lambda names: names == L1_MEAN_FACE.name, kind="stable")
    column_metrics = [metrics_by_name[name] for name in rows.drop_duplicates("column").metric]

    failure_sets = {tuple(np.flatnonzero(entry.probes.failure != "")) for entry in view.entries}
    has_same_failures = len(failure_sets) == 1
    note = "L1 is on a scale of 0 to 1; lower is nearer."
    if any(failure_sets):
        note += " This table leaves out failed probes"
        note += "." if has_same_failures else ", which differ among its rows, so the rows do not compare."
    should_mark_best = view.is_comparison and has_same_failures
    deviation_texts = format_deviations(rows, rows.metric.map(lambda name: metrics_by_name[name].digits))
    yield Table(
        "image-quality",
        "Nearness to the true frontal image",
        pivot_preserving_order(rows, [method_column], "column", rows.value),
        pivot_preserving_order(rows, [method_column], "column", deviation_texts),
        digits=[metric.digits for metric in column_metrics],
        note=note,
        higher_is_better=[metric.higher_is_better for metric in column_metrics] if should_mark_best else None,
    )


def _create_frontality_tables(view: ReportView) -> Iterator[Table]:
    """Yield a table for each metric, with a column for the true frontal images and one for each absolute yaw."""
    summaries_by_label = _summarize_frontality(view)
    if not summaries_by_label:
        return
    rows = pd.concat(summaries_by_label, names=["images"])
    # The row label `images` replaces the summaries' own column of that name, which counts the images.
    rows = rows.drop(columns="images").reset_index("images").reset_index(drop=True)
    rows["column"] = rows.yaw.map(format_absolute_angle).mask(rows.yaw == _TRUE_FRONTAL_YAW, "true frontal")
    column_order = rows.sort_values("yaw").column.unique()
    for metric in FRONTALITY_METRICS:
        if rows[metric.name].isna().all():
            continue
        values = pivot_preserving_order(rows, ["images"], "column", rows[metric.name])[column_order]
        title = f"{metric.heading} by yaw{'' if metric.is_rate else ', median'}"
        table = Table(f"frontality-{metric.name.replace('_', '-')}", title, values, digits=metric.digits)
        yield (
            replace(table, higher_is_better=[metric.higher_is_better] * values.shape[1])
            if view.is_comparison
            else table
        )


def _summarize_frontality(view: ReportView) -> dict[str, pd.DataFrame]:
    """Return the metrics by absolute yaw, for the real images (`input`) and for each frontalizer's, by row label."""
    summaries_by_label: dict[str, pd.DataFrame] = {}
    for entry in view.entries:
        # One row for each measured image. Its column `images_of` is `input`, `generated` or `frontal` (a real one).
        sample = entry.result.extras.get("frontality")
        if entry.scoring != Scoring.GENERATED or sample is None:
            continue
        yaws = sample.yaw.abs().mask(sample.images_of == "frontal", _TRUE_FRONTAL_YAW)
        summary = summarize_frontality(sample.assign(yaw=yaws), ["images_of", "yaw"])
        summaries_by_label.setdefault("input", summary[summary.images_of != "generated"])
        summaries_by_label[entry.labels[1]] = summary[summary.images_of == "generated"]
    return summaries_by_label
