import csv
import io
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core import text
from m2fpa_bench.core.errors import UserError

CELLS = st.text('abc019 ,;"é中=', min_size=1, max_size=6).map(str.strip).filter(bool)


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    preamble=st.sampled_from(["", "\ufeff", "My people\n\n", "sep=;\n", "Title,,\n,,\n"]),
    header=st.sampled_from([("path", "subject"), ("Path", " SUBJECT ")]),
)
def test_read_table_accepts_csv_dialects(rows, delimiter, line_ending, preamble, header):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=line_ending).writerows([header, *rows, ("", "")])
    Path("table.csv").write_bytes((preamble + file.getvalue()).encode())
    table = text.read_table(Path("table.csv"), ["path", "subject"])
    assert list(table.itertuples(index=False, name=None)) == rows


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"path,subject\na,b,c\n", "line 2: more cells"),
        (b'path,subject\n"a,b\n', "line 2"),
        (b"path,subject,Path\na,b,c\n", "twice"),
        (b"path,subject\n", "no rows"),
        (b"file,person\na,b\n", "header row"),
        ("path,subject\na,b\n".encode("utf-16"), "UTF-8"),
        ("path,subject\na,é\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_read_table_rejects_invalid_file(content, expected_message):
    Path("table.csv").write_bytes(content)
    with pytest.raises(UserError, match=expected_message):
        text.read_table(Path("table.csv"), ["path", "subject"])


def test_read_number_column_accepts_spreadsheet_notations():
    table = pd.DataFrame({"yaw": ["22.5", "+30", "-0.0", "22,5", "\u221215°", "1E1"]}, dtype=object)
    assert text.read_number_column(table, "yaw", Path("table.csv")).tolist() == [22.5, 30, 0, 22.5, -15, 10]


def test_format_csv_escapes_formulas_but_not_negative_numbers():
    table = pd.DataFrame({"name": ["=1+1", "@a"], "yaw": [-15, 3]})
    assert text.format_csv(table) == "name,yaw\n'=1+1,-15\n'@a,3\n"
