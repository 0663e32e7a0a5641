"""Helpers that turn rows of statistics, with one row for each metric value, into the cells of a `Table`."""

import numpy as np
import pandas as pd


def pivot_preserving_order(rows: pd.DataFrame, index: list[str], column: str, values: pd.Series) -> pd.DataFrame:
    """Pivot `rows` into a grid. Unlike `DataFrame.pivot`, keep both axes in their order of first appearance.

    Args:
        rows: One row for each cell.
        index: The columns of `rows` that label the grid's rows.
        column: The column of `rows` that labels the grid's columns.
        values: The content of each cell, with the same index as `rows`.
    """
    grid = rows.assign(cell=values).pivot(index=index, columns=column, values="cell")
    row_order = rows.set_index(index).index.unique()
    column_order = rows[column].unique()
    return grid.reindex(index=row_order, columns=column_order).rename_axis(columns=None)


def format_intervals(rows: pd.DataFrame, digits: int | pd.Series = 1) -> pd.Series:
    """Format each row's confidence interval as `[low, high]`, or as an empty string if it has none.

    Args:
        rows: A table with the columns `low` and `high`.
        digits: The number of decimals, for all rows or for each.
    """
    texts = [
        "" if pd.isna(low) else f"[{low:z.{decimals}f}, {high:z.{decimals}f}]"
        for low, high, decimals in zip(rows.low, rows.high, np.broadcast_to(digits, len(rows)), strict=True)
    ]
    return pd.Series(texts, rows.index, object)


def format_deviations(rows: pd.DataFrame, digits: int | pd.Series = 1) -> pd.Series:
    """Format each row's standard deviation over training seeds as `± 1.2`, or as an empty string if it has none.

    Args:
        rows: A table that may have the column `deviation`.
        digits: The number of decimals, for all rows or for each.
    """
    values = rows.reindex(columns=["deviation"]).deviation
    texts = [
        "" if pd.isna(value) else f"± {value:.{decimals}f}"
        for value, decimals in zip(values, np.broadcast_to(digits, len(rows)), strict=True)
    ]
    return pd.Series(texts, rows.index, object)
