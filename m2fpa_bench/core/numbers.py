"""The parser for numbers and missing values in tables and options."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence

_MISSING_VALUES = frozenset(
    (
        *("", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil"),
        *("-", "--", "---", "\u2013", "\u2014", "\u2212"),
        # The exports of Weka, of Stata and SAS, of MySQL and PostgreSQL, and of SPSS.
        *("?", ".", "\\n", "#null!"),
    )
)
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
# A number with thousands separators, such as `1,234,567.8`.
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
# A number whose comma may be a decimal comma or a thousands separator, such as `34,125`.
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is empty or a placeholder such as `NA`, `#N/A` or `-`."""
    return cell.strip().casefold() in _MISSING_VALUES


def _normalize_cell(cell: str) -> str:
    return cell.strip().rstrip("° ").replace("\u2212", "-")


def parse_number(cell: str) -> float:
    """Return the finite number in `cell`, or NaN. A decimal comma, a Unicode minus and a degree sign are accepted."""
    text = _normalize_cell(cell).replace(",", ".")
    value = float(text) if _NUMBER.fullmatch(text) else math.nan
    return value if math.isfinite(value) else math.nan


def _uses_thousands_separator(cells: Sequence[str]) -> bool:
    """Return whether the commas in a column of normalized `cells` group thousands.

    If every comma could be either, as in `34,125`, the cells without a comma decide: the reading whose order of
    magnitude is nearer to theirs is taken. It is a decimal comma if there are no such cells, or if their median is 1000
    or more, since those would have a separator too.
    """
    comma_cells = [cell for cell in cells if "," in cell]
    if not comma_cells or not all(map(_GROUPED_NUMBER.fullmatch, comma_cells)):
        return False
    if not all(map(_AMBIGUOUS_NUMBER.fullmatch, comma_cells)):
        return True
    magnitudes = [abs(parse_number(cell)) for cell in cells if "," not in cell]
    magnitudes = [magnitude for magnitude in magnitudes if magnitude > 0]
    if not magnitudes:
        return False
    median_as_decimal = statistics.median(abs(parse_number(cell)) for cell in comma_cells)
    return math.sqrt(1000) * median_as_decimal < statistics.median(magnitudes) < 1000


def parse_number_column(cells: Iterable[str]) -> list[float]:
    """Return one float per cell, with NaN for a missing value or text. All commas of the column are read alike."""
    normalized_cells = list(map(_normalize_cell, cells))
    if _uses_thousands_separator(normalized_cells):
        normalized_cells = [cell.replace(",", "") for cell in normalized_cells]
    return list(map(parse_number, normalized_cells))


def find_invalid_number(cells: Sequence[str], values: Sequence[float]) -> tuple[int, str] | None:
    """Return the index of the first unusable cell and the reason, or None.

    `values` is the result of `parse_number_column(cells)`. A missing value is valid. `1,250` is not valid in a column
    that also has decimal points, since it may come from another locale or group thousands.
    """
    has_decimal_points = any("." in cell and "," not in cell and not is_missing_value(cell) for cell in cells)
    for index, (cell, value) in enumerate(zip(cells, values, strict=True)):
        if math.isnan(value) and not is_missing_value(cell):
            return index, f"{cell!r}, which is not a number"
        if has_decimal_points and _AMBIGUOUS_NUMBER.fullmatch(_normalize_cell(cell)):
            return index, f"{cell!r}, which is ambiguous. Use a decimal point, without a thousands separator"
    return None
