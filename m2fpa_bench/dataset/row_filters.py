"""Evaluating a protocol's row filters, such as `gallery = { yaw = 0, light = "above" }`, on a sample table.

Text matches in any letter case, and the number 7 matches both `7` and `007`. A range applies to the exact pitch or yaw.
A listed angle also matches every angle in its bin, if the protocol bins poses.

A sample table has one row per image. A protocol's `test` and `probes` are the filters that select its test rows and,
among those, its queries. Its `bin` is the width in degrees to whose multiples angles are rounded.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.numbers import parse_number_column
from m2fpa_bench.dataset.binning import bin_angles
from m2fpa_bench.dataset.protocol import Condition, NumberRange, Protocol, RowFilter
from m2fpa_bench.dataset.samples import USER_COLUMN_SUFFIX


def _get_column(table: pd.DataFrame, name: str, protocol: Protocol) -> pd.Series:
    """Return the column `name`. A user's column takes precedence over a built-in one whose name it had.

    A user's column with a reserved name is stored with `USER_COLUMN_SUFFIX` appended.
    """
    for column in (name.lower() + USER_COLUMN_SUFFIX, name.lower()):
        if column in table:
            return table[column]
    raise UserError(f"The protocol {protocol.name} selects on the column {name!r}, which this data lacks.")


def _match_values(values: pd.Index, condition: Condition, bin_width: float | None) -> pd.Series:
    """Return whether each of a column's distinct `values` meets `condition`."""
    numeric_values = pd.Series(parse_number_column(map(str, values)), dtype=float)
    if isinstance(condition, NumberRange):
        return numeric_values.between(condition.min, condition.max)
    alternatives = condition if isinstance(condition, list) else [condition]
    alternatives = [str(item) if isinstance(item, bool) else item for item in alternatives]
    if values.dtype.kind == "f":
        alternatives = pd.to_numeric(pd.Series(alternatives), errors="coerce").dropna().tolist()
    accepted_texts = [item.casefold() for item in alternatives if isinstance(item, str)]
    accepted_numbers = [item for item in alternatives if not isinstance(item, str)]
    is_match = pd.Series(values).astype(str).str.casefold().isin(accepted_texts)
    is_match |= numeric_values.isin(accepted_numbers)
    if bin_width:
        is_match |= bin_angles(numeric_values, bin_width).isin(accepted_numbers)
    return is_match


def match_rows(table: pd.DataFrame, row_filter: RowFilter | None, protocol: Protocol) -> np.ndarray:
    """Return a boolean mask of the rows of `table` that meet all conditions of `row_filter`.

    Args:
        table: A sample table with exact angles.
        row_filter: The conditions. An empty filter matches every row, and None matches no row.
        protocol: The protocol that supplies the bin width, and its name for error messages.
    """
    if row_filter is None:
        return np.zeros(len(table), bool)
    is_match = np.ones(len(table), bool)
    for name, condition in row_filter.items():
        # Testing only the distinct values is much faster on a large table.
        value_indices, values = pd.factorize(_get_column(table, name, protocol), use_na_sentinel=False)
        bin_width = protocol.bin if name.lower() in ("pitch", "yaw") else None
        is_match &= _match_values(values, condition, bin_width).to_numpy()[value_indices]
    return is_match


def describe_unmet_conditions(table: pd.DataFrame, protocol: Protocol) -> Iterator[str]:
    """Yield a sentence for each `test` or `probes` condition of `protocol` that no row of `table` meets."""
    for name, condition in (*protocol.test.items(), *protocol.probes.items()):
        if not match_rows(table, {name: condition}, protocol).any():
            actual_values = format_truncated_list(_get_column(table, name, protocol).unique())
            yield f"No image has the {name} {condition}; its values are {actual_values}."
