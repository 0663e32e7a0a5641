import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core.numbers import find_invalid_number, parse_number, parse_number_column


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["34,125", "20,500"], [34.125, 20.5]),
        (["0", "45", "22,500", "1,125", "90"], [0, 45, 22.5, 1.125, 90]),
        (["1,250", "0,5"], [1.25, 0.5]),
        (["950", "870", "1,200"], [950, 870, 1200]),
        (["1,200", "2,500,000"], [1200, 2_500_000]),
        (["1,200.5", "3.5"], [1200.5, 3.5]),
        (["\u22120.5", "007", "+30°", "1e-3"], [-0.5, 7, 30, 0.001]),
        (["#N/A", "NA", "-", "", "2"], [math.nan] * 4 + [2]),
    ],
)
def test_parse_number_column_reads_spreadsheet_formats(cells, expected):
    values = parse_number_column(cells)
    assert values == pytest.approx(expected, nan_ok=True)
    assert find_invalid_number(cells, values) is None


@pytest.mark.parametrize("cell", ["high", "inf", "1e999", "1_0", "1,250"])
def test_find_invalid_number_reports_text_and_ambiguity(cell):
    cells = ["2.5", cell]
    assert find_invalid_number(cells, parse_number_column(cells))[0] == 1


@given(st.lists(st.integers(-(10**7), 10**7), min_size=1))
def test_parse_number_column_round_trips_three_decimals_with_comma(thousandths):
    expected = [value / 1000 for value in thousandths]
    assert parse_number_column(f"{value:.3f}".replace(".", ",") for value in expected) == expected


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_parse_number_round_trips_repr(value):
    assert parse_number(repr(value).replace("-", "\u2212")) == value
