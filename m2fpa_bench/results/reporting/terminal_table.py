"""The terminal form of a table, as plain text without colors or borders.

`rich.table` aligns the cells. This module decides what to do with a table that is too wide, where rich would wrap or
cut its numbers: the columns are divided into blocks that are printed one below the other.

The functions take `rows`: the header and then each row, as formatted cells. The first `label_count` columns label the
rows, and the others hold the values. rich is imported inside the functions, so that commands that print no table do
not pay for it.
"""

from collections.abc import Sequence
from itertools import groupby

from m2fpa_bench.results.reporting.strings import wrap_text

# Spaces between two labels, and before each value.
_LABEL_GAP = 1
_VALUE_GAP = 2
_NARROW_VALUE_GAP = 1
_MIN_LABEL_WIDTH = 18
_ELLIPSIS = "..."


def format_terminal_lines(
    rows: list[list[str]], label_count: int, max_width: int, keeps_columns_together: bool
) -> list[str]:
    """Lay out a table for the terminal.

    Args:
        rows: The header and then each row.
        label_count: The number of leading columns that label the rows.
        max_width: The width of the terminal in characters.
        keeps_columns_together: Whether all values of a row must be on one line, even if that exceeds `max_width`.

    Returns:
        The lines of text.
    """
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if keeps_columns_together and _compute_line_width(widths[:label_count], widths[label_count:]) > max_width:
        return _format_under_headings(rows, widths, label_count, max_width)
    return _format_in_blocks(rows, widths, label_count, max_width)


def _compute_line_width(label_widths: Sequence[int], value_widths: Sequence[int]) -> int:
    gap_width = _LABEL_GAP * (len(label_widths) - 1) + _VALUE_GAP * len(value_widths)
    return sum(label_widths) + sum(value_widths) + gap_width


def _shorten_text(text: str, width: int) -> str:
    """Replace the middle of `text` with an ellipsis if it exceeds `width`. Labels often differ only at their ends."""
    if len(text) <= width:
        return text
    head_length = width // 3
    tail_length = width - head_length - len(_ELLIPSIS)
    return f"{text[:head_length]}{_ELLIPSIS}{text[-tail_length:]}"


def _render_grid(
    rows: list[list[str]], label_widths: Sequence[int], value_widths: Sequence[int], value_gap: int
) -> list[str]:
    """Return one line for each of `rows`, with its labels aligned left and its values aligned right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # The gaps are part of the columns' widths, because rich renders padded cells much more slowly.
    grid = Table.grid()
    for width in label_widths[:-1]:
        grid.add_column(width=width + _LABEL_GAP, no_wrap=True)
    grid.add_column(width=label_widths[-1], no_wrap=True)
    for width in value_widths:
        grid.add_column(width=value_gap + width, justify="right", no_wrap=True)

    widths = [*label_widths, *value_widths]
    for row in rows:
        # rich would parse markup and emoji codes in a `str`, and does not in a `Text`.
        grid.add_row(*(Text(_shorten_text(cell, width)) for cell, width in zip(row, widths, strict=True)))

    # With an explicit size, the output does not depend on the actual terminal.
    console = Console(width=sum(column.width or 0 for column in grid.columns), height=len(rows), legacy_windows=False)
    text = "".join(segment.text for segment in console.render(grid))
    return text.removesuffix("\n").split("\n")


def _shrink_widths(widths: Sequence[int], label_count: int, max_width: int) -> list[int]:
    """Narrow the widest columns until the labels and any one column of values fit in `max_width`."""
    widths = list(widths)
    while _compute_line_width(widths[:label_count], [max(widths[label_count:])]) > max_width:
        widths[widths.index(max(widths))] -= 1
    return widths


def _partition_value_columns(widths: Sequence[int], label_count: int, max_width: int) -> list[list[int]]:
    """Divide the indices of the value columns into blocks, each of which fits in `max_width` with the labels."""
    blocks: list[list[int]] = [[]]
    for column in range(label_count, len(widths)):
        value_widths = [widths[index] for index in (*blocks[-1], column)]
        if blocks[-1] and _compute_line_width(widths[:label_count], value_widths) > max_width:
            blocks.append([])
        blocks[-1].append(column)
    return blocks


def _format_in_blocks(rows: list[list[str]], widths: list[int], label_count: int, max_width: int) -> list[str]:
    """Return the lines of each block of columns. Every block repeats the labels."""
    widths = _shrink_widths(widths, label_count, max_width)
    lines = []
    for columns in _partition_value_columns(widths, label_count, max_width):
        block_rows = [row[:label_count] + [row[column] for column in columns] for row in rows]
        value_widths = [widths[column] for column in columns]
        lines += _render_grid(block_rows, widths[:label_count], value_widths, _VALUE_GAP)
    return lines


def _format_under_headings(rows: list[list[str]], widths: list[int], label_count: int, max_width: int) -> list[str]:
    """Save width by keeping only each row's last label beside its values. The others become headings between rows."""
    last_label = label_count - 1
    value_widths = widths[label_count:]
    # Each line is indented by one gap, so there are as many gaps as remaining columns.
    gap_count = 1 + len(value_widths)
    fits_with_wide_gaps = sum(widths[last_label:]) + _VALUE_GAP * gap_count <= max_width
    gap = _VALUE_GAP if fits_with_wide_gaps else _NARROW_VALUE_GAP
    available_label_width = max_width - sum(value_widths) - gap * gap_count
    label_width = min(widths[last_label], max(_MIN_LABEL_WIDTH, available_label_width))

    grid_lines = _render_grid([row[last_label:] for row in rows], [label_width], value_widths, gap)
    header_line, *row_lines = [" " * gap + line for line in grid_lines]
    headings = [", ".join(row[:last_label]) for row in rows[1:]]
    lines = [header_line]
    for heading, row_indices in groupby(range(len(row_lines)), headings.__getitem__):
        if heading.strip():
            lines.append(wrap_text(heading))
        lines += [row_lines[index] for index in row_indices]
    return lines
