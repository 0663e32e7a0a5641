"""`Table`: a titled table of a report, and its terminal, Markdown, LaTeX and CSV forms.

Labels may be users' text, so each form escapes them: they are never interpreted as markup.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from m2fpa_bench.core.text import format_csv
from m2fpa_bench.results.reporting import latex_table
from m2fpa_bench.results.reporting.strings import TERMINAL_WIDTH, replace_control_characters, to_file_name, wrap_text
from m2fpa_bench.results.reporting.terminal_table import format_terminal_lines

_MARKDOWN_BOLD_TEMPLATE = "**{}**"


class CompoundNote(str):
    """A table's note that consists of independent statements. As a string, it is these `parts` joined with spaces.

    A report shows each statement only under the first table that has it. An ordinary string is one statement.
    """

    parts: tuple[str, ...]

    def __new__(cls, notes: Iterable[str]) -> Self:
        """Join `notes`, which may themselves be compound. Empty ones are omitted."""
        parts = tuple(part for note in notes for part in get_note_parts(note))
        compound_note = super().__new__(cls, " ".join(parts))
        compound_note.parts = parts
        return compound_note

    def __reduce__(self) -> tuple[type[Self], tuple[tuple[str, ...]]]:
        # By default, `copy` and `pickle` would pass the joined text to `__new__`.
        return type(self), (self.parts,)


def get_note_parts(note: str) -> tuple[str, ...]:
    """Return the independent statements of `note`: the parts of a `CompoundNote`, or else the note unless empty."""
    if isinstance(note, CompoundNote):
        return note.parts
    return (note,) if note else ()


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)


def _format_value(value: object, digits: int) -> str:
    if pd.isna(value):
        return "-"
    if isinstance(value, float):
        return f"{value:z.{digits}f}"
    return replace_control_characters(value)


@dataclass(frozen=True)
class Table:
    """A table of metric values for display.

    Attributes:
        name: The stem of its exported files.
        title: The caption.
        values: The cells. The levels of its index are the columns that label the rows.
        annotations: Text that follows each value, such as its confidence interval, with the labels of `values`.
        digits: The number of decimals, for all columns or for each.
        note: Text below the table. Pass a `CompoundNote` if other tables share some of its sentences.
        higher_is_better: For each column, whether its best value is the highest, or None if it has no best value. In
            Markdown and LaTeX, the best value of each group of competing rows is bold.
        pitch: The pitch in degrees, if the table covers only one. A result may be comparable with published ones at
            some pitches only, so it determines the caveats that an exported table gets.
        keeps_columns_together: Whether a wide table is compressed instead of being split into blocks of columns.
        peer_groups: A key for each row, by the row's labels. Rows with equal keys compete for the bold value. By
            default, a row's key is its first label. With only one label column, all rows compete.
    """

    name: str
    title: str
    values: pd.DataFrame
    annotations: pd.DataFrame | None = None
    digits: int | Sequence[int] = 1
    note: str = ""
    higher_is_better: Sequence[bool | None] | None = None
    pitch: float | None = None
    keeps_columns_together: bool = False
    peer_groups: Mapping[Any, object] = field(default_factory=dict)

    @property
    def aligned_annotations(self) -> pd.DataFrame:
        """`annotations` with exactly the rows and columns of `values`, and NaN for a cell that has none."""
        cell_annotations = self.values[:0] if self.annotations is None else self.annotations
        return cell_annotations.reindex_like(self.values)

    @property
    def label_count(self) -> int:
        """The number of columns that label the rows."""
        return self.values.index.nlevels

    @property
    def _column_digits(self) -> Sequence[int]:
        return [self.digits] * self.values.shape[1] if isinstance(self.digits, int) else self.digits

    def _find_best_cells(self) -> np.ndarray:
        """Return a (rows, columns) mask of the best values in each peer group that has at least two values."""
        is_best = np.zeros(self.values.shape, bool)
        if self.label_count > 1:
            peer_keys = np.array([str(self.peer_groups.get(labels, labels[0])) for labels in self.values.index])
        else:
            peer_keys = np.full(len(self.values), "")
        for column, (is_higher_better, digits) in enumerate(
            zip(self.higher_is_better or (), self._column_digits, strict=False)
        ):
            if is_higher_better is None:
                continue
            # Values are compared as they are printed, so that all of those that look equal are bold.
            printed_values = self.values.iloc[:, column].astype(float).round(digits)
            grouping = printed_values.groupby(peer_keys)
            best_values = grouping.transform("max" if is_higher_better else "min")
            is_best[:, column] = (printed_values == best_values) & (grouping.transform("count") > 1)
        return is_best

    def format_cells(self, escape: Callable[[str], str] = str, bold_template: str | None = None) -> list[list[str]]:
        """Format every cell as text without control characters.

        Args:
            escape: A function that escapes text for the output format.
            bold_template: A `str.format` template that makes a best value bold, or None to mark none.

        Returns:
            The header and then each row. The first `label_count` cells of a row are its labels.
        """
        shape = self.values.shape
        is_bold = self._find_best_cells() if bold_template else np.zeros(shape, bool)
        cell_annotations = np.full(shape, "") if self.annotations is None else self.aligned_annotations.to_numpy(object)
        column_digits = self._column_digits
        rows = [
            [
                escape(replace_control_characters(heading))
                for heading in (*self.values.index.names, *self.values.columns)
            ]
        ]
        for row_index, (index_value, *values) in enumerate(self.values.itertuples(name=None)):
            labels = index_value if self.label_count > 1 else [index_value]
            row = [escape(replace_control_characters(label)) for label in labels]
            for column, (value, digits) in enumerate(zip(values, column_digits, strict=True)):
                cell = escape(_format_value(value, digits))
                if bold_template and is_bold[row_index, column]:
                    cell = bold_template.format(cell)
                annotation = cell_annotations[row_index, column]
                if isinstance(annotation, str) and annotation:
                    cell += f" {escape(replace_control_characters(annotation))}"
                row.append(cell)
            rows.append(row)
        return rows

    def format_terminal(self, max_width: int = TERMINAL_WIDTH) -> str:
        """Return the title, the cells and the note as plain text. Columns beyond `max_width` continue below."""
        lines = [wrap_text(self.title)]
        lines += format_terminal_lines(self.format_cells(), self.label_count, max_width, self.keeps_columns_together)
        if self.note.strip():
            lines.append(wrap_text(self.note))
        return "\n".join(lines)

    def format_markdown(self) -> str:
        """Return a paragraph with the title and the note, and then a Markdown table."""
        header, *rows = self.format_cells(_escape_markdown, _MARKDOWN_BOLD_TEMPLATE)
        alignments = [":--" if column < self.label_count else "--:" for column in range(len(header))]
        lines = [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
        caption = _escape_markdown(replace_control_characters(f"{self.title}. {self.note}")).strip()
        return "\n".join([caption, "", *lines, ""])

    def format_latex(self) -> str:
        """Return LaTeX floats that fit the page of an article. They need the booktabs package."""
        return latex_table.format_latex_floats(
            name=self.name,
            title=self.title,
            note=self.note,
            rows=self.format_cells(latex_table.escape_latex, latex_table.BOLD_TEMPLATE),
            unescaped_rows=self.format_cells(),
            label_count=self.label_count,
            keeps_columns_together=self.keeps_columns_together,
        )

    def format_csv(self) -> str:
        """Return the unrounded values as CSV, with further columns for the annotations and for the note."""
        table = self.values
        if self.annotations is not None:
            is_annotated_column = (self.annotations.fillna("") != "").any()
            table = pd.concat([table, self.annotations.loc[:, is_annotated_column].add_suffix(" (detail)")], axis=1)
        table = table.reset_index(allow_duplicates=True)
        if self.note:
            table = table.assign(note=str(self.note))
        return format_csv(table)

    def render_files(self) -> dict[str, bytes]:
        """Return the contents of the table's Markdown, LaTeX and CSV files, by their file names."""
        texts_by_suffix = {".md": self.format_markdown(), ".tex": self.format_latex(), ".csv": self.format_csv()}
        return {to_file_name(self.name) + suffix: text.encode() for suffix, text in texts_by_suffix.items()}
