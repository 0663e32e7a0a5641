"""Reading list files and CSV tables as editors and spreadsheets save them, and writing CSV safely.

A list file has one entry a line. Both kinds of file are UTF-8 and may start with title lines. Line numbers start at 1,
and invalid content raises a UserError that names the file and the line.
"""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from m2fpa_bench.core import limits
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.numbers import find_invalid_number, parse_number_column

# The header or the first entry is searched for in about this many lines.
_MAX_TITLE_LINES = 30
_CSV_DELIMITERS = ",;\t|"
_DOS_END_OF_FILE = "\x1a"
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|tiff?|bmp)\b", re.IGNORECASE)
# A table for `str.translate` that deletes soft hyphens, zero-width characters and direction marks.
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def _iterate_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path`, and raise a UserError at the first that is not text or exceeds a limit."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            bounded_lines = iter(lambda: file.readline(limits.MAX_LINE_LENGTH + 2), "")
            for line_number, line in enumerate(bounded_lines, 1):
                if len(line.rstrip("\n")) > limits.MAX_LINE_LENGTH:
                    raise UserError(
                        f"{path}, line {line_number}: longer than the limit of {limits.MAX_LINE_LENGTH:,} characters."
                    )
                if line_number > limits.MAX_ROWS:
                    raise UserError(f"{path} has more than the limit of {limits.MAX_ROWS:,} lines.")
                if "\0" in line:  # UTF-16 without a byte order mark, or a binary file.
                    raise UnicodeError
                yield line
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
    except FileNotFoundError:
        raise UserError(f"The file {path} does not exist.") from None


def _read_validated_lines(path: Path) -> Iterator[str]:
    """Return an iterator over the lines of `path`. A first pass checks the limits before any line is kept or parsed."""
    for _ in _iterate_lines(path):
        pass
    return _iterate_lines(path)


def read_list_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and the stripped text of each line that is neither empty nor a `#` comment."""
    for line_number, line in enumerate(_read_validated_lines(path), 1):
        text = line.strip().strip(f",;\t {_DOS_END_OF_FILE}")
        if text and not text.startswith("#"):
            yield line_number, text


def parse_list_entries(path: Path, pattern: re.Pattern[str], example: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the line number and the match of each entry of a list file.

    Args:
        path: The file. Lines before the first entry are skipped as a title, unless they contain an image's name.
        pattern: The regular expression to search for in each line.
        example: A valid line, for error messages.
    """
    has_entries = False
    for line_number, text in read_list_lines(path):
        if match := pattern.search(text):
            has_entries = True
            yield line_number, match
        elif has_entries or line_number > _MAX_TITLE_LINES or _IMAGE_SUFFIX.search(text):
            raise UserError(f"{path}, line {line_number}: cannot read {text[:80]!r}. Expected a line like {example!r}.")
    if not has_entries:
        raise UserError(f"{path} has no entries. Expected lines like {example!r}.")


def normalize_name(name: str) -> str:
    """Return `name` in NFC with single spaces and no invisible characters, so that names that look equal are equal."""
    return " ".join(unicodedata.normalize("NFC", name).translate(_INVISIBLE_CHARACTERS).split())


def normalize_column_name(cell: str) -> str:
    """Return a header `cell` in snake case: `Yaw angle` becomes `yaw_angle`. A degree sign is kept."""
    return re.sub(r"[^\w°]+", "_", cell.strip().lower()).strip("_")


def _detect_delimiter(line: str, required_columns: Sequence[str]) -> str | None:
    """Return the delimiter that splits `line` into a header with all `required_columns`, or None."""
    for delimiter in _CSV_DELIMITERS:
        if set(required_columns) <= set(map(normalize_column_name, line.split(delimiter))):
            return delimiter
    return None


def read_table(path: Path, required_columns: Sequence[str]) -> pd.DataFrame:
    """Read a CSV file as a table of stripped strings, with normalized column names, indexed by line number.

    The header is the first line that has all `required_columns`. It also determines the delimiter.
    """
    file_lines = _read_validated_lines(path)
    for title_line_count, line in enumerate(islice(file_lines, _MAX_TITLE_LINES)):
        delimiter = _detect_delimiter(line, required_columns)
        if delimiter is None:
            continue
        reader = csv.reader(chain([line], file_lines), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            return _build_table(path, ((title_line_count + reader.line_num, row) for row in reader))
        except csv.Error as error:
            raise UserError(f"{path}, line {title_line_count + reader.line_num}: {error}. Check its quotes.") from None
    raise UserError(f"{path} needs a header row with the columns {', '.join(required_columns)}.")


def _validate_header(path: Path, header: list[str]) -> None:
    if len(header) > limits.MAX_COLUMNS:
        raise UserError(f"{path} has more than the limit of {limits.MAX_COLUMNS} columns.")
    if duplicate_names := {name for name in header if name and header.count(name) > 1}:
        raise UserError(f"{path} has the column {min(duplicate_names)!r} twice.")


def _is_blank_or_comment(cells: list[str]) -> bool:
    """Return whether all `cells` are empty, or the only non-empty one starts with `#`."""
    non_empty_cells = list(filter(None, cells))
    return not non_empty_cells or (len(non_empty_cells) == 1 and non_empty_cells[0].startswith("#"))


def _build_table(path: Path, numbered_rows: Iterator[tuple[int, list[str]]]) -> pd.DataFrame:
    """Build a table from (line number, cells) pairs, of which the first is the header. Unnamed columns are dropped."""
    _, header_cells = next(numbered_rows)
    header = [normalize_column_name(cell) for cell in header_cells]
    _validate_header(path, header)
    column_indices = [index for index, name in enumerate(header) if name]
    # Concatenated files repeat the header. Two cells suffice to recognize it.
    first_two_columns = slice(column_indices[0], column_indices[0] + 2)
    rows_by_line_number = {}
    for line_number, row in numbered_rows:
        cells = [cell.strip().strip(_DOS_END_OF_FILE) for cell in row]
        is_repeated_header = list(map(normalize_column_name, cells[first_two_columns])) == header[first_two_columns]
        if is_repeated_header or _is_blank_or_comment(cells):
            continue
        if any(cells[column_indices[-1] + 1 :]):
            raise UserError(
                f"{path}, line {line_number}: more cells than the header has. Quote text that holds the separator."
            )
        rows_by_line_number[line_number] = [cells[index] if index < len(cells) else "" for index in column_indices]
    if not rows_by_line_number:
        raise UserError(f"{path} has a header but no rows.")
    column_names = [header[index] for index in column_indices]
    return pd.DataFrame(
        list(rows_by_line_number.values()), index=list(rows_by_line_number), columns=column_names, dtype=object
    )


def reject_invalid_rows(is_invalid: pd.Series, path: Path, reason: str) -> None:
    """Raise a UserError for the first invalid row of a table from `read_table`, if there is one.

    Args:
        is_invalid: A boolean for each row, indexed by line number.
        path: The table's file, for the message.
        reason: What is wrong with such a row, without a full stop.
    """
    if is_invalid.any():
        raise UserError(f"{path}, line {is_invalid.idxmax()}: {reason}.")


def read_number_column(table: pd.DataFrame, column: str, path: Path) -> pd.Series:
    """Return a `column` of the `read_table` result for `path` as floats, with NaN for missing values."""
    cells = table[column].tolist()
    values = parse_number_column(cells)
    if invalid_cell := find_invalid_number(cells, values):
        index, reason = invalid_cell
        raise UserError(f"{path}, line {table.index[index]}: {column} is {reason}.")
    return pd.Series(values, table.index, dtype=float, name=column)


def _escape_csv_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV without its index. Text that a spreadsheet would run as a formula gets a leading `'`."""
    escaped_columns = {
        name: table[name].astype(object).map(_escape_csv_formula) for name in table if table[name].dtype.kind == "O"
    }
    escaped_table = table.assign(**escaped_columns).rename(columns=_escape_csv_formula)
    return escaped_table.to_csv(index=False, lineterminator="\n")
