"""The LaTeX form of a table, for the booktabs package, sized to fit the page of an article.

Columns that do not fit across the page, even in small type, go into further `tabular` blocks. Blocks that do not fit
down the page go into further floats. All widths are estimates, in characters.

The functions take `rows`: the header and then each row, as formatted cells. The first `label_count` columns label the
rows, and the others hold the values.

A float is a LaTeX `table` environment, or a `table*` that spans both columns of a two-column page.
"""

import re
from collections.abc import Sequence
from itertools import batched

from m2fpa_bench.results.reporting.strings import replace_control_characters

BOLD_TEMPLATE = r"\textbf{{{}}}"

# The widths that fit across one column of a two-column page, and across a whole page in each font size.
_TEXT_COLUMN_WIDTH = 42
_NORMAL_PAGE_WIDTH = 60
_SMALL_PAGE_WIDTH = 68
_SCRIPTSIZE_PAGE_WIDTH = 86
_TINY_PAGE_WIDTH = 124
_PAGE_LINE_COUNT = 44
_CELL_PADDING = 2
# The lines that the rules and the space of one `tabular` take.
_TABULAR_EXTRA_LINE_COUNT = 2
# A table whose labels wrap is set in tiny type if its values take this fraction of `_SCRIPTSIZE_PAGE_WIDTH`.
_MAX_VALUE_WIDTH_FRACTION = 0.7
# Fractions of `\textwidth`.
_USABLE_WIDTH_FRACTION = 0.96
_MIN_LABEL_WIDTH_FRACTION = 0.08

_SMALL = r"\small"
_SCRIPTSIZE = r"\scriptsize\setlength{\tabcolsep}{3pt}"
_TINY = r"\tiny\setlength{\tabcolsep}{2pt}"

_MATH_SYMBOLS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ≤≥≈"
_MATH_SYMBOL_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega leq geq approx"
)
_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    **{character: "\\" + character for character in "&%$#_{}"},
    **{symbol: f"$\\{command}$" for symbol, command in zip(_MATH_SYMBOLS, _MATH_SYMBOL_COMMANDS.split(), strict=True)},
}


def escape_latex(text: str) -> str:
    """Return LaTeX source that prints `text` literally."""
    return "".join(_ESCAPES.get(character, character) for character in text)


def format_latex_floats(
    *,
    name: str,
    title: str,
    note: str,
    rows: list[list[str]],
    unescaped_rows: list[list[str]],
    label_count: int,
    keeps_columns_together: bool,
) -> str:
    """Return the LaTeX source of one table, as one or more floats.

    Args:
        name: The table's label for cross-references is `tab:` and this name.
        title: The start of the caption, unescaped.
        note: The rest of the caption, unescaped.
        rows: The header and then each row, as LaTeX source.
        unescaped_rows: The same cells as plain text, from which the widths are estimated.
        label_count: The number of leading columns that label the rows.
        keeps_columns_together: Whether all columns must be in one block. The labels then wrap if necessary.
    """
    widths = [max(map(len, column)) + _CELL_PADDING for column in zip(*unescaped_rows, strict=True)]
    total_width = sum(widths)
    if keeps_columns_together and total_width > _SCRIPTSIZE_PAGE_WIDTH:
        font_size, label_specifier = _choose_wrapped_label_layout(sum(widths[label_count:]), label_count)
        rows = [[cell.replace(r" $\pm$ ", r"$\pm$") for cell in row] for row in rows]
    else:
        font_size = _choose_font_size(total_width)
        label_specifier = "l"

    tabulars = []
    for columns in _partition_columns(widths, label_count, keeps_columns_together):
        block_rows = [[row[column] for column in columns] for row in rows]
        tabulars.append(_format_tabular(block_rows, label_count, label_specifier))

    environment = "table*" if total_width > _TEXT_COLUMN_WIDTH else "table"
    tabulars_per_float = max(1, _PAGE_LINE_COUNT // (len(rows) + _TABULAR_EXTRA_LINE_COUNT))
    lines = []
    for index, float_tabulars in enumerate(batched(tabulars, tabulars_per_float)):
        is_first = index == 0
        float_title = title if is_first else f"{title} (continued)"
        caption = escape_latex(replace_control_characters(f"{float_title}. {note}").strip())
        lines += [rf"\begin{{{environment}}}", r"\centering", rf"\caption{{{caption}}}"]
        if is_first:
            label = re.sub("[^A-Za-z0-9.+-]", "-", name)
            lines.append(rf"\label{{tab:{label}}}")
        if font_size:
            lines.append(font_size)
        lines.append("\n\\par\\medskip\n".join(float_tabulars))
        lines.append(rf"\end{{{environment}}}")
    return "\n".join([*lines, ""])


def _choose_font_size(total_width: int) -> str:
    """Return the command that sets the font size, or an empty string for the normal size."""
    if total_width > _SMALL_PAGE_WIDTH:
        return _SCRIPTSIZE
    if total_width > _NORMAL_PAGE_WIDTH:
        return _SMALL
    return ""


def _choose_wrapped_label_layout(value_width: int, label_count: int) -> tuple[str, str]:
    """Return the font size command and a column specifier that wraps the labels in the width that the values leave."""
    if value_width < _MAX_VALUE_WIDTH_FRACTION * _SCRIPTSIZE_PAGE_WIDTH:
        font_size = _SCRIPTSIZE
        page_width = _SCRIPTSIZE_PAGE_WIDTH
    else:
        font_size = _TINY
        page_width = _TINY_PAGE_WIDTH
    label_fraction = max(_MIN_LABEL_WIDTH_FRACTION, (_USABLE_WIDTH_FRACTION - value_width / page_width) / label_count)
    return font_size, rf"p{{{label_fraction:.2f}\textwidth}}"


def _partition_columns(widths: Sequence[int], label_count: int, keeps_columns_together: bool) -> list[list[int]]:
    """Return the column indices of each block that fits across the page. Every block starts with the labels."""
    blocks: list[list[int]] = []
    for column in range(label_count, len(widths)):
        fits_last_block = bool(blocks) and (
            keeps_columns_together or sum(widths[index] for index in (*blocks[-1], column)) <= _SCRIPTSIZE_PAGE_WIDTH
        )
        if not fits_last_block:
            blocks.append(list(range(label_count)))
        blocks[-1].append(column)
    return blocks


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_tabular(rows: list[list[str]], label_count: int, label_specifier: str) -> str:
    """Return one `tabular`. Consecutive rows that share their first label show it once, and are set off by rules."""
    header, *body = rows
    has_row_groups = label_count > 1 and len({row[0] for row in body}) < len(body)
    specifiers = label_specifier * label_count + "r" * (len(header) - label_count)
    lines = [rf"\begin{{tabular}}{{{specifiers}}}", r"\toprule", _format_row(header), r"\midrule"]
    previous_label = None
    for first_label, *other_cells in body:
        is_repeated = has_row_groups and first_label == previous_label
        if has_row_groups and not is_repeated and previous_label is not None:
            lines.append(r"\midrule")
        lines.append(_format_row(["" if is_repeated else first_label, *other_cells]))
        previous_label = first_label
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])
