"""The kinds of chart in a report. Each holds its data, and draws itself on matplotlib axes.

Every chart has a `name`, which is the stem of its exported files, a `title`, which is shown as a caption outside the
image, and a `height` in inches. The module `figures` sets the style and renders the files.

A probe is an evaluated image, and a failed one gave no face to compare. Angles are in degrees. A genuine score compares
two images of one subject, and an impostor score images of two subjects.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from m2fpa_bench.dataset.pose import format_signed_angle
from m2fpa_bench.results.reporting.strings import replace_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The colors of a heat map of rates, and of one of gains over a reference. Both run from orange for bad to blue for
# good. The first also runs from dark to light.
RATE_COLOR_RAMP = ("#7F2704", "#E6782B", "#F3D9A0", "#C6E2F5")
GAIN_COLOR_RAMP = ("#B35806", "#F7F7F7", "#2166AC")

# Okabe and Ito's palette, whose colors color-blind readers can distinguish.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv"
# A line with more points than this has markers only at intervals of `_MARKER_SPACING` of the axes' diagonal.
_MAX_MARKER_COUNT = 13
_MARKER_SPACING = 0.3
_MAX_LEGEND_LABEL_LENGTH = 90
# A logarithmic axis of percentages has a margin below its minimum and above 100.
_LOG_AXIS_MIN_FACTOR = 0.85
_LOG_AXIS_MAX = 115

# A pose map's cell with fewer probes than this is too noisy for a color, and is gray.
_MIN_CELL_PROBE_COUNT = 5
_SPARSE_CELL_RGBA = (0.86, 0.86, 0.86, 1)
_SPARSE_CELL_TEXT_COLOR = "#666666"
_RGB_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_DARK_LUMA = 0.5
# A pose map's sizes in inches.
_MAP_BASE_HEIGHT = 0.15
_MAP_ROW_HEIGHT = 0.34
_MAP_MAX_HEIGHT = 6
# Font sizes in points. Each budget is divided by the number of columns, so that text fits its cell. Each scale is
# relative to the font size of a cell's value.
_MAX_VALUE_FONT_SIZE = 8
_VALUE_FONT_BUDGET = 105
_MAX_COUNT_FONT_SIZE = 5.5
_COUNT_FONT_SCALE = 0.7
_COUNT_CHARACTER_FONT_BUDGET = 560
_TICK_FONT_SCALE = 0.95
# Offsets from the top left corner of a cell, as fractions of its size.
_CELL_CENTER = 0.5
_VALUE_OFFSET = 0.36
_COUNT_OFFSET = 0.76

# Half the width of a histogram's bar, as a fraction of its bin.
_BAR_HALF_WIDTH = 0.44


@dataclass(frozen=True)
class PoseMap:
    """A heat map of a value by pose.

    Attributes:
        values: One row for each pitch from the highest, and one column for each signed yaw. NaN leaves a cell empty.
        low: The value at the start of `color_ramp`.
        high: The value at the end of `color_ramp`.
        probe_counts: The number of probes in each cell, in the shape of `values`.
        failed_counts: The number of those that failed.
        axes: The labels of the x and y axes. With other labels, `values` may have other angles, or names for its rows.
    """

    name: str
    title: str
    values: pd.DataFrame
    low: float
    high: float
    color_ramp: Sequence[str]
    probe_counts: pd.DataFrame | None = None
    failed_counts: pd.DataFrame | None = None
    axes: tuple[str, str] = ("yaw (degrees)", "pitch")
    # A class attribute, and not a field: the caption's explanation of a cell.
    legend = (
        "Under each figure of a map is its number of probes, and in brackets those among them that gave no face to "
        f"compare. Cells of under {_MIN_CELL_PROBE_COUNT} probes are grey."
    )

    @property
    def height(self) -> float:
        """The height of the axes in inches."""
        return min(_MAP_MAX_HEIGHT, _MAP_BASE_HEIGHT + _MAP_ROW_HEIGHT * len(self.values))

    @property
    def _font_size(self) -> float:
        return min(_MAX_VALUE_FONT_SIZE, _VALUE_FONT_BUDGET / self.values.shape[1])

    def _format_value(self, value: float) -> str:
        """Format a cell's value as an integer, or with two decimals on a scale of at most 1."""
        if self.high <= 1:
            return f"{value:z.2f}"
        # A scale that extends below 0 shows differences, which are signed as angles are.
        if self.low < 0:
            return format_signed_angle(round(value))
        is_percentage = self.high == 100
        if is_percentage and value not in (0, 100):
            # 0 and 100 are reserved for rates that are exactly so.
            return str(min(max(round(value), 1), 99))
        return str(round(value))

    def _to_count_array(self, counts: pd.DataFrame | None) -> np.ndarray:
        return np.zeros(self.values.shape) if counts is None else counts.to_numpy(float)

    def draw(self, axes: "Axes") -> None:
        """Draw the colored cells, their values and counts, and the ticks."""
        from matplotlib.colors import LinearSegmentedColormap

        values = self.values.to_numpy(float)
        probe_counts = self._to_count_array(self.probe_counts)
        failed_counts = self._to_count_array(self.failed_counts)
        colormap = LinearSegmentedColormap.from_list("", self.color_ramp)
        colors = colormap((values - self.low) / (self.high - self.low or 1))
        is_sparse = (probe_counts > 0) & (probe_counts < _MIN_CELL_PROBE_COUNT)
        colors[is_sparse] = _SPARSE_CELL_RGBA
        axes.pcolormesh(colors, edgecolors="white", linewidth=0.5)
        for row, column in zip(*np.nonzero(~np.isnan(values)), strict=True):
            cell = (row, column)
            text_color = _choose_text_color(colors[cell], is_sparse[cell])
            self._draw_cell_text(axes, cell, values[cell], probe_counts[cell], failed_counts[cell], text_color)
        self._draw_ticks(axes)

    def _draw_cell_text(
        self, axes: "Axes", cell: tuple[int, int], value: float, probe_count: float, failed_count: float, color: str
    ) -> None:
        """Draw the `value` of the cell at (row, column), and below it the counts if they are known."""
        row, column = cell

        def draw_text(offset: float, text: str, size: float) -> None:
            axes.text(
                column + _CELL_CENTER, row + offset, text, color=color, ha="center", va="center_baseline", size=size
            )

        if not probe_count:
            draw_text(_CELL_CENTER, self._format_value(value), self._font_size)
            return
        draw_text(_VALUE_OFFSET, self._format_value(value), self._font_size)
        count_text = f"{probe_count:.0f} ({failed_count:.0f})" if failed_count else f"{probe_count:.0f}"
        fitting_size = _COUNT_CHARACTER_FONT_BUDGET / self.values.shape[1] / len(count_text)
        count_size = min(_MAX_COUNT_FONT_SIZE, _COUNT_FONT_SCALE * self._font_size, fitting_size)
        draw_text(_COUNT_OFFSET, count_text, count_size)

    def _draw_ticks(self, axes: "Axes") -> None:
        row_count, column_count = self.values.shape
        column_labels = [format_signed_angle(angle) for angle in self.values.columns]
        row_labels = [format_signed_angle(label) if isinstance(label, float) else label for label in self.values.index]
        axes.set_xticks(np.arange(column_count) + _CELL_CENTER, column_labels, size=_TICK_FONT_SCALE * self._font_size)
        axes.set_yticks(np.arange(row_count) + _CELL_CENTER, row_labels)
        x_label, y_label = self.axes
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(row_count, 0), frame_on=False)


def _choose_text_color(background_rgba: np.ndarray, is_sparse: bool) -> str:
    if background_rgba[:3] @ _RGB_LUMA_WEIGHTS < _DARK_LUMA:
        return "white"
    return _SPARSE_CELL_TEXT_COLOR if is_sparse else "black"


@dataclass(frozen=True)
class Line:
    """One curve of a `LineChart`. `low` and `high` bound an optional confidence band. All arrays are (points,)."""

    label: str
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


@dataclass(frozen=True)
class LineChart:
    """A chart of curves. Each has its own style and is thinner than the previous, so that equal ones stay visible.

    Attributes:
        x_ticks: The positions of the ticks on the x axis. They are automatic if this is empty.
        log_x_min: If set, the x axis is logarithmic from this percentage to 100. Lower values are drawn at its edge.
        log_y_min: The same for the y axis.
    """

    name: str
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    x_ticks: Sequence[float] = ()
    log_x_min: float | None = None
    log_y_min: float | None = None
    height = 2.6

    def draw(self, axes: "Axes") -> None:
        """Draw the curves, the axes and the grid."""
        for index, line in enumerate(self.lines):
            self._draw_line(axes, index, line)
        if self.log_x_min:
            axes.set(xscale="log", xlim=(_LOG_AXIS_MIN_FACTOR * self.log_x_min, _LOG_AXIS_MAX))
            axes.xaxis.set_major_formatter("{x:g}")
        if self.log_y_min:
            axes.set(yscale="log", ylim=(_LOG_AXIS_MIN_FACTOR * self.log_y_min, _LOG_AXIS_MAX))
            axes.yaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        if self.x_ticks:
            axes.set_xticks(self.x_ticks)
        axes.minorticks_off()
        axes.grid(True, "major", "both" if self.log_x_min else "y")

    def _draw_line(self, axes: "Axes", index: int, line: Line) -> None:
        color = _COLORS[index % len(_COLORS)]
        if line.low is not None and line.high is not None:
            axes.fill_between(line.x, line.low, line.high, color=color, alpha=0.1, linewidth=0)
        # 0 for the first curve, and 1 for the last.
        relative_index = index / max(1, len(self.lines) - 1)
        # Each curve's markers start at another offset, so that they do not cover those of an equal curve.
        marker_offset = _MARKER_SPACING * (index + 0.5) / len(self.lines)
        axes.plot(
            np.clip(line.x, self.log_x_min or -np.inf, None),
            np.clip(line.y, self.log_y_min or -np.inf, None),
            label=replace_control_characters(line.label)[:_MAX_LEGEND_LABEL_LENGTH],
            color=color,
            linestyle=_LINE_STYLES[index % len(_LINE_STYLES)],
            linewidth=2.1 - 1.1 * relative_index,
            marker=_MARKERS[index % len(_MARKERS)],
            markersize=7 - 3.5 * relative_index,
            markevery=None if len(line.x) <= _MAX_MARKER_COUNT else (marker_offset, _MARKER_SPACING),
        )


@dataclass(frozen=True)
class Histogram:
    """Overlaid distributions of cosine similarities.

    Attributes:
        counts: One column for each kind of score, such as genuine and impostor, and one row for each bin. The index
            holds the bins' centers, which are evenly spaced.
        thresholds: The positions of vertical lines, by their labels.
    """

    name: str
    title: str
    counts: pd.DataFrame
    thresholds: Mapping[str, float] = field(default_factory=dict)
    height = 2.0

    def draw(self, axes: "Axes") -> None:
        """Draw each kind of score in percent of its total, and the thresholds."""
        bin_centers = self.counts.index.to_numpy(float)
        bin_width = bin_centers[1] - bin_centers[0]
        # One outline that drops to zero between the bars is drawn much faster than one patch for each bar.
        edges = (bin_centers[:, None] + np.array([-_BAR_HALF_WIDTH, _BAR_HALF_WIDTH]) * bin_width).ravel()
        for color, (score_kind, counts) in zip(_COLORS, self.counts.items(), strict=False):
            percentages = 100 * counts / counts.sum()
            step_heights = np.column_stack([percentages, np.zeros(len(counts))]).ravel()[:-1]
            axes.stairs(step_heights, edges, fill=True, color=color, alpha=0.65, linewidth=0, label=score_kind)
        for index, (label, threshold) in enumerate(self.thresholds.items()):
            line_style = _LINE_STYLES[index % len(_LINE_STYLES)]
            axes.axvline(threshold, color="black", linewidth=1, linestyle=line_style, label=label)
        axes.set(xlabel="cosine similarity", ylabel=f"scores in a bin of {bin_width:.2f} (%)")
        axes.grid(True, axis="y")


Chart = PoseMap | LineChart | Histogram
