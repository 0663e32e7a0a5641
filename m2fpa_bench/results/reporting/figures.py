"""Rendering of charts in one style: as SVG for the HTML report, and as PDF and PNG for a paper.

The same chart always gives the same bytes. matplotlib is imported inside the functions, because its import is slow.

Here a figure is a matplotlib `Figure`. `is_synthetic` means that the evaluated faces are computer-generated.
"""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from m2fpa_bench.core.errors import format_truncated_list
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.results.reporting.charts import Chart, LineChart
from m2fpa_bench.runtime.pools import map_in_processes
from m2fpa_bench.runtime.ranks import get_cpu_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = get_logger(__name__)

_STYLE = {
    "font.size": 8,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e0e4e9",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.markerfacecolor": "white",
    "legend.frameon": False,
    "legend.handlelength": 3.5,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # TrueType. Publishers reject Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "m2fpa-bench",
}
# None removes an entry, such as the date, that would differ between runs.
_METADATA_BY_FORMAT: dict[str, Any] = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": {"CreationDate": None},
}
# Forking a worker for fewer files takes longer than it saves.
_MIN_FILES_PER_WORKER = 16
# A legend with a longer label, in characters, has one column instead of two.
_MAX_TWO_COLUMN_LABEL_LENGTH = 36

# Sizes in inches. Fixed margins avoid the second pass over every label that an automatic layout needs.
_FIGURE_WIDTH = 5.5
_LEFT_MARGIN = 0.6
_RIGHT_MARGIN = 0.1
_BOTTOM_MARGIN = 0.42
_TOP_MARGIN = 0.18
_LEGEND_ROW_HEIGHT = 0.17
_LEGEND_PADDING = 0.1
_SYNTHETIC_MARK_TOP_MARGIN = 0.03


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply this package's matplotlib style inside the block, whatever the user's matplotlib settings are."""
    from matplotlib import rc_context, rcParamsDefault

    style: Any = {key: value for key, value in rcParamsDefault.items() if key != "backend"} | _STYLE
    with rc_context(style), warnings.catch_warnings():
        # `_warn_about_missing_glyphs` replaces matplotlib's many warnings with one.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def _build_figure(chart: Chart, is_synthetic: bool) -> "Figure":
    """Draw `chart` on a new figure, with its legend below it."""
    from matplotlib.figure import Figure

    figure = Figure()
    axes = figure.add_subplot()
    chart.draw(axes)

    # An automatic legend would omit a model whose name starts with an underscore.
    artists = [*axes.patches, *axes.lines]
    labels = [str(artist.get_label()) for artist in artists]
    legend_column_count = 1 if max(map(len, labels), default=0) > _MAX_TWO_COLUMN_LABEL_LENGTH else 2
    bottom_margin = _BOTTOM_MARGIN
    if labels:
        legend_row_count = math.ceil(len(labels) / legend_column_count)
        bottom_margin = _BOTTOM_MARGIN + _LEGEND_ROW_HEIGHT * legend_row_count + _LEGEND_PADDING

    height = bottom_margin + chart.height + _TOP_MARGIN
    right_edge = 1 - _RIGHT_MARGIN / _FIGURE_WIDTH
    figure.set_size_inches(_FIGURE_WIDTH, height)
    figure.subplots_adjust(
        left=_LEFT_MARGIN / _FIGURE_WIDTH, bottom=bottom_margin / height, right=right_edge, top=1 - _TOP_MARGIN / height
    )
    if labels:
        figure.legend(artists, labels, loc="lower center", ncols=legend_column_count, borderaxespad=0)
    if is_synthetic:
        mark_top = 1 - _SYNTHETIC_MARK_TOP_MARGIN / height
        figure.text(right_edge, mark_top, "synthetic faces", size=6, color="grey", ha="right", va="top")
    return figure


def _render_chart(chart: Chart, file_formats: Sequence[str], is_synthetic: bool) -> dict[str, bytes]:
    figure = _build_figure(chart, is_synthetic)
    images = {}
    for file_format in file_formats:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, metadata=_METADATA_BY_FORMAT.get(file_format))
        images[file_format] = buffer.getvalue()
    return images


def _warn_about_missing_glyphs(charts: Sequence[Chart]) -> None:
    """Log one warning if the embedded font lacks any character of the curves' labels."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    labels = [line.label for chart in charts if isinstance(chart, LineChart) for line in chart.lines]
    missing_characters = sorted(
        character for character in set("".join(labels)) if not font.get_char_index(ord(character))
    )
    if missing_characters:
        logger.warning(
            f"The plots' font lacks {format_truncated_list(missing_characters)}, which are drawn as boxes. "
            "Rename the model, as NAME=FILE."
        )


def render_charts(charts: Sequence[Chart], file_formats: Sequence[str], is_synthetic: bool) -> list[dict[str, bytes]]:
    """Render each chart in each format, in several processes if there are many.

    Args:
        charts: The charts.
        file_formats: Any of `svg`, `pdf` and `png`.
        is_synthetic: Whether to mark each image with the words "synthetic faces".

    Returns:
        For each chart, the contents of its files by their formats.
    """
    if not charts:
        return []
    render_chart = partial(_render_chart, file_formats=file_formats, is_synthetic=is_synthetic)
    worker_count = min(get_cpu_count(), 1 + len(charts) * len(file_formats) // _MIN_FILES_PER_WORKER)
    with use_chart_style():
        # SVG needs no check, because a browser finds a suitable font.
        if "pdf" in file_formats:
            _warn_about_missing_glyphs(charts)
        # The first chart is rendered in this process, so that forked workers inherit matplotlib and its loaded fonts.
        first_images = render_chart(charts[0])
        return [first_images, *map_in_processes(render_chart, charts[1:], worker_count)]
