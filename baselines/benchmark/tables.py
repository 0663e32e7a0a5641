"""The benchmark's tables, built from `figures`: the long table of `figures.py`, with one metric value in each row.

A scoring says which images a recognizer compares: the `original` ones, the `generated` ones, or both `fused` (the mean
of the two similarities). A row's `by` is `all` if it covers every probe (test image), and `pose` if it covers one pitch
and yaw. Rank-1 is the percentage of probes whose best match is the correct subject, and `FAILED` the percentage that
could not be processed.

The identification task scores frontalized faces, and the rotation task scores frontal faces turned to other poses.
"""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from m2fpa_bench.dataset.pose import format_absolute_angle, format_signed_angle
from m2fpa_bench.metrics.frontality import REMAINING_YAW
from m2fpa_bench.metrics.image_quality import IDENTITY_SIMILARITY, L1, L1_MEAN_FACE, SSIM
from m2fpa_bench.metrics.metric import FAILED, Metric
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.table_cells import pivot_preserving_order
from m2fpa_bench.results.reporting.text import append_table_notes
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.rotation.scoring import POSE_ERROR, REAL_POSE_ERROR

from .figures import RANK1_TO_45

_ORIGINAL_ROW_NAME = "(original images)"
_MEAN_FACE_ROW_NAME = "(mean training face)"
_RECOGNIZER_AND_METHOD = ["recognizer", "method"]
# A table with more columns may be split to fit a page.
_MAX_UNSPLIT_COLUMN_COUNT = 7


def _create_table(
    name: str, title: str, figures: pd.DataFrame, row_keys: list[str], metrics: Sequence[Metric]
) -> Table:
    """Return a table whose cells are means over the seeds, each with its standard deviation if there are several.

    Args:
        name: The stem of the table's file names.
        title: The table's title.
        figures: The rows to show, each with its heading in the extra column `column`.
        row_keys: The columns of `figures` that identify a row of the table. Rows are grouped by the first.
        metrics: The metrics that occur in `figures`.
    """
    cells = figures.groupby([*row_keys, "column"], sort=False).value.agg(["mean", "std"]).reset_index()
    cells = pd.concat(group for _, group in cells.groupby(row_keys[0], sort=False))
    metrics_by_name = {metric.name: metric for metric in metrics}
    metrics_by_heading = dict(zip(figures.column, figures.metric.map(metrics_by_name), strict=True))
    deviation_texts = [
        "" if pd.isna(deviation) else f"± {deviation:.{metrics_by_heading[heading].digits}f}"
        for deviation, heading in zip(cells["std"], cells.column, strict=True)
    ]
    headings = list(metrics_by_heading)
    return Table(
        name,
        title,
        pivot_preserving_order(cells, row_keys, "column", cells["mean"])[headings],
        pivot_preserving_order(cells, row_keys, "column", deviation_texts)[headings],
        [metric.digits for metric in metrics_by_heading.values()],
        higher_is_better=[metric.higher_is_better for metric in metrics_by_heading.values()],
    )


def _select_scoring_with_original(figures: pd.DataFrame, scoring: Scoring) -> pd.DataFrame:
    """Return the rows of `scoring`, preceded by those of the original images as a method of their own.

    Every result has the original images' rows. They are taken from the method that failed on the fewest probes.
    """
    failure_figures = figures[(figures.metric == FAILED.name) & (figures.scoring == Scoring.GENERATED)]
    source_method = failure_figures.method[failure_figures.value.idxmin()]
    is_original = (figures.scoring == Scoring.ORIGINAL) & (figures.method == source_method) & (figures.seed == 0)
    return pd.concat([figures[is_original].assign(method=_ORIGINAL_ROW_NAME), figures[figures.scoring == scoring]])


def _select_overall_columns(figures: pd.DataFrame, metrics: Sequence[Metric], heading_prefix: str = "") -> pd.DataFrame:
    """Return the rows of `metrics` over all probes, each with its heading in the extra column `column`."""
    overall_figures = figures[figures.by == "all"]
    return pd.concat(
        overall_figures[overall_figures.metric == metric.name].assign(column=heading_prefix + metric.heading)
        for metric in metrics
    )


def _select_first_recognizer(figures: pd.DataFrame) -> pd.DataFrame:
    """Return one recognizer's rows, for the metrics that are equal for all recognizers."""
    return figures[figures.recognizer == figures.recognizer.iloc[0]]


def _create_overall_table(generated_figures: pd.DataFrame, fused_figures: pd.DataFrame) -> Table:
    metrics = [RANK1_TO_45, RANK1]
    generated_columns = _select_overall_columns(generated_figures, metrics)
    fused_column = _select_overall_columns(fused_figures, [RANK1], heading_prefix="Fused ")
    title = "Rank-1 of the generated faces, and fused"
    return _create_table(
        "overall", title, pd.concat([generated_columns, fused_column]), _RECOGNIZER_AND_METHOD, metrics
    )


def _create_image_quality_table(generated_figures: pd.DataFrame) -> Table:
    metrics = (L1, SSIM, REMAINING_YAW, FAILED)
    figures = _select_first_recognizer(generated_figures)
    # The mean training face is a trivial output to beat. It is the same for every GAN that has one, so it gets one row.
    mean_face_figure = figures[(figures.metric == L1_MEAN_FACE.name) & (figures.seed == 0)][-1:]
    figures = pd.concat([figures, mean_face_figure.assign(metric=L1.name, method=_MEAN_FACE_ROW_NAME)])
    table = _create_table(
        "faces", "The generated faces", _select_overall_columns(figures, metrics), ["method"], metrics
    )
    note = "L1 and SSIM are against the true frontal image. Failed probes are left out, so such a row does not compare."
    return append_table_notes(table, [note])


def _create_pose_tables(pose_figures: pd.DataFrame, scoring: Scoring) -> list[Table]:
    """Return one table of Rank-1 by yaw for each pitch, the highest first."""
    tables = []
    for pitch, pitch_figures in reversed(list(pose_figures.dropna(subset="yaw").groupby("pitch"))):
        table = _create_table(
            f"{scoring}-pitch{format_signed_angle(pitch)}",
            f"Rank-1 (%) by yaw at pitch {format_signed_angle(pitch)}, {scoring}",
            pitch_figures.assign(column=pitch_figures.yaw.map(format_absolute_angle)),
            _RECOGNIZER_AND_METHOD,
            [RANK1],
        )
        tables.append(
            replace(table, pitch=pitch, keeps_columns_together=table.values.shape[1] <= _MAX_UNSPLIT_COLUMN_COUNT)
        )
    return tables


def create_identification_tables(figures: pd.DataFrame, published_figures: pd.DataFrame) -> list[Table]:
    """Return the tables of the identification task's `figures`. The fused ones also show any `published_figures`."""
    generated_figures = _select_scoring_with_original(figures, Scoring.GENERATED)
    fused_figures = _select_scoring_with_original(figures, Scoring.FUSED)
    fused_pose_figures = fused_figures[fused_figures.by == "pose"]
    if len(published_figures):
        fused_pose_figures = pd.concat([fused_pose_figures, published_figures])
    return [
        _create_overall_table(generated_figures, fused_figures),
        _create_image_quality_table(generated_figures),
        *_create_pose_tables(generated_figures[generated_figures.by == "pose"], Scoring.GENERATED),
        *_create_pose_tables(fused_pose_figures, Scoring.FUSED),
    ]


def create_rotation_table(figures: pd.DataFrame) -> Table:
    """Return the table of the rotation task's `figures`, with one identity column for each recognizer."""
    generated_figures = _select_scoring_with_original(figures, Scoring.GENERATED)
    first_recognizer_figures = _select_first_recognizer(generated_figures)
    image_metrics = (L1, SSIM, POSE_ERROR)
    image_columns = _select_overall_columns(first_recognizer_figures, image_metrics)
    identity_columns = _select_overall_columns(generated_figures, [IDENTITY_SIMILARITY])
    identity_columns = identity_columns.assign(column=identity_columns.column + ", " + identity_columns.recognizer)
    table = _create_table(
        "rotation",
        "Frontal faces turned to every other pose",
        pd.concat([image_columns, identity_columns]),
        ["method"],
        (*image_metrics, IDENTITY_SIMILARITY),
    )
    # `REAL_POSE_ERROR` is the pose estimator's error on the true images, in degrees.
    estimator_error = _select_overall_columns(first_recognizer_figures, [REAL_POSE_ERROR]).value.iloc[0]
    note = f"On the real photographs, the estimator's own pose error is {estimator_error:.1f} degrees."
    return append_table_notes(table, [note])
