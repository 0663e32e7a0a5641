"""The images that a run writes: previews of a frontalizer's output, and the curves of losses and validation metrics.

A frontalizer generates a frontal view of a face, and a face's target is the real frontal image of the same subject
under the same conditions. A prepared set holds the aligned face crops, and its index is a table with one row for each.
`best.pt` is the checkpoint with the best validation result.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.evaluate.pictures import draw_comparison_grid, select_rows_across_subjects
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.models.interface import Model
from m2fpa_bench.results.reporting.figures import use_chart_style
from m2fpa_bench.results.reporting.strings import replace_control_characters
from m2fpa_bench.training.validation import FRONTAL_COLUMN, run_model, sample_across_poses

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PREVIEW_FACE_COUNT = 8

_MAX_CURVE_POINTS = 200
_MIN_POINTS_WITHOUT_MARKERS = 10
_MAX_PANELS = 24
_MAX_PANEL_COLUMNS = 4
_MAX_TITLE_LENGTH = 40
_PANEL_WIDTH_INCHES = 2.3
_PANEL_HEIGHT_INCHES = 1.7
_LOSS_COLOUR = "#0072B2"
_VALIDATION_COLOUR = "#D55E00"


class PreviewRenderer:
    """Renders a frontalizer's output for a fixed selection of non-frontal faces, sorted by yaw.

    Args:
        originals: The reader of the prepared set's crops.
        rows: The rows of the prepared set's index to select from.
        device: The device on which the frontalizer runs.
    """

    def __init__(self, originals: CropReader, rows: pd.DataFrame, device: str) -> None:
        # `target_rows` holds the index row of each row's target, or -1 if it has none.
        # A frontal image is its own target.
        non_frontal_rows = rows[originals.target_rows[rows.index] != rows.index]
        if len(non_frontal_rows):
            rows = non_frontal_rows
        if rows.subject.nunique() >= _PREVIEW_FACE_COUNT:
            rows = select_rows_across_subjects(rows)
        else:
            rows = sample_across_poses(rows, _PREVIEW_FACE_COUNT)
        self._rows = rows.sort_values("yaw", kind="stable")
        self._originals = originals
        self._device = device

    def render_png(self, model: Model) -> bytes:
        """Return a PNG with a row for each face: the input, the output of `model` and, if all have one, the target."""
        row_indices = self._rows.index.to_numpy()
        inputs = self._originals.read_model_inputs(row_indices, model.needs)
        target_indices = self._originals.target_rows[row_indices]
        columns = [("input", inputs["original"]), ("output", run_model(model, inputs, self._device))]
        if (target_indices >= 0).all():
            columns.append(("frontal", self._originals.prepared.read_crops(target_indices)))
        return encode_image(draw_comparison_grid(self._rows, columns), ".png")


class _CurvePanel(NamedTuple):
    """One panel of the figure. `values` is indexed by step."""

    title: str
    values: pd.Series
    is_validation: bool


def _create_history_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows) if rows else pd.DataFrame(rows, columns=["step"])


def _create_panels(
    loss_history: Sequence[Mapping[str, float]], validation_history: Sequence[Mapping[str, Any]]
) -> list[_CurvePanel]:
    """Return a panel for each validation metric, preceded by as many losses as `_MAX_PANELS` allows."""
    losses = _create_history_table(loss_history)
    # Consecutive rows are averaged, so that a curve has at most `_MAX_CURVE_POINTS` points.
    bin_indices = np.arange(len(losses)) * _MAX_CURVE_POINTS // max(len(losses), 1)
    binned_losses = losses.groupby(bin_indices).mean().set_index("step")
    metrics = _create_history_table(validation_history).set_index("step")
    # That column is a pass or a fail, which has no curve.
    metrics = metrics.drop(columns=FRONTAL_COLUMN, errors="ignore").dropna(axis=1, how="all")

    loss_panels = [_CurvePanel(f"loss: {name}", values, False) for name, values in binned_losses.items()]
    validation_panels = [_CurvePanel(f"validation: {name}", values, True) for name, values in metrics.items()]
    return loss_panels[: _MAX_PANELS - len(validation_panels)] + validation_panels


def _draw_panel(axes: "Axes", panel: _CurvePanel, best_step: int | None) -> None:
    values = panel.values.dropna()
    has_markers = panel.is_validation or len(values) < _MIN_POINTS_WITHOUT_MARKERS
    colour = _VALIDATION_COLOUR if panel.is_validation else _LOSS_COLOUR
    axes.plot(values.index, values, marker="o" if has_markers else "", color=colour, linewidth=1.2, markersize=3.5)
    if panel.is_validation and best_step and best_step in values.index:
        axes.plot(best_step, values[best_step], "k*", markersize=8, markerfacecolor="black")
    axes.set_title(replace_control_characters(panel.title)[:_MAX_TITLE_LENGTH], size=8)
    axes.set_xlabel("step (the star is best.pt)" if panel.is_validation else "step")
    axes.locator_params(nbins=4)
    axes.grid(True, axis="y")


def render_curves_png(
    loss_history: Sequence[Mapping[str, float]], validation_history: Sequence[Mapping[str, Any]], best_step: int | None
) -> bytes:
    """Return a PNG with a panel for each loss and each validation metric.

    Args:
        loss_history: One row for each logged step, with `step` and the losses by name.
        validation_history: One row for each validation, with `step` and the metrics by name.
        best_step: The step of `best.pt`, which is marked with a star.
    """
    from matplotlib.figure import Figure

    panels = _create_panels(loss_history, validation_history)
    column_count = max(1, min(_MAX_PANEL_COLUMNS, len(panels)))
    row_count = max(1, math.ceil(len(panels) / _MAX_PANEL_COLUMNS))
    buffer = io.BytesIO()
    with use_chart_style():
        figure = Figure((_PANEL_WIDTH_INCHES * column_count, _PANEL_HEIGHT_INCHES * row_count))
        # The margins are fractions of one panel.
        grid = figure.add_gridspec(
            row_count,
            column_count,
            left=0.25 / column_count,
            right=1 - 0.06 / column_count,
            bottom=0.25 / row_count,
            top=1 - 0.16 / row_count,
        )
        grid.update(wspace=0.38, hspace=0.68)
        for index, panel in enumerate(panels):
            _draw_panel(figure.add_subplot(grid[index]), panel, best_step)
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
