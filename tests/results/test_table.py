"""The terminal and LaTeX forms of a `Table`, and its notes."""

import copy
from dataclasses import replace
from pathlib import Path

import pandas as pd

from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.table import CompoundNote, Table
from m2fpa_bench.results.reporting.text import append_table_notes, remove_repeated_notes
from tests.support import compile_latex


def create_table(label, column_count=1):
    values = pd.DataFrame({f"column {index}": [1.0] for index in range(column_count)}, pd.Index([label], name="method"))
    return Table("name", "Title", values)


def test_terminal_aligns_labels_left_and_values_right():
    assert create_table("a", 2).format_terminal().splitlines() == [
        "Title",
        "method  column 0  column 1",
        "a            1.0       1.0",
    ]


def test_terminal_does_not_interpret_markup():
    label = "[bold]a[/red] :smile:"
    assert label in create_table(label).format_terminal()


def test_terminal_splits_wide_table_into_blocks():
    lines = create_table("label", 10).format_terminal().splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split() for line in lines[2::2]] == [["label", *["1.0"] * 7], ["label", *["1.0"] * 3]]


def test_terminal_keeps_both_ends_of_long_label():
    row = create_table(f"start{'-' * 100}end").format_terminal().splitlines()[-1]
    assert len(row) == 80
    assert row.replace("-", "").split() == ["start...end", "1.0"]


def test_latex_compiles_greek_letters():
    Path("greek.tex").write_text(create_table("β-VAE").format_latex())
    assert "all.pdf" in compile_latex(".")


def test_repeated_note_parts_stay_under_first_table():
    first = replace(create_table("a"), note="Shared by Smith et al. in 2020.")
    second = append_table_notes(first, ["Only here."])
    sections = remove_repeated_notes([Section("One", [first]), Section("Two", [second, second])])
    notes = [table.note for section in sections for table in section.tables]
    assert notes == ["Shared by Smith et al. in 2020.", "Only here.", ""]


def test_compound_note_survives_deep_copy():
    assert copy.deepcopy(CompoundNote(["One.", "", "Two."])).parts == ("One.", "Two.")
