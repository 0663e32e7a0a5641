"""Grouping of probes for tables: by pose, or by a breakdown.

A probe is an image that is searched for or scored. A breakdown is a column of labels, such as `light` or `age`. A
numeric breakdown with many distinct values is grouped into bins.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from m2fpa_bench.core.numbers import parse_number_column
from m2fpa_bench.dataset.pose import format_absolute_angle, format_signed_angle

_MAX_UNBINNED_VALUE_COUNT = 12
# The number of bins that the values may span, apart from the outliers.
_MAX_BIN_COUNT = 8
# A bin's width is a power of ten times one of these.
_BIN_WIDTH_FACTORS = (1, 2, 5, 10, 20)
# A number with a leading zero, like Multi-PIE's light 07, is a label and not a quantity.
_ZERO_PADDED_PATTERN = r"\s*[-+]?0\d"
# This fraction of a numeric column's distinct values may be text, such as `65+`, or outliers, such as 999.
_OUTLIER_FRACTION = 0.05
# This many distinct values may be text, however short the column is.
_ALLOWED_TEXT_VALUE_COUNT = 3
# Quotients are rounded to this many decimals, so that 0.3 / 0.1 falls into bin 3 and not into bin 2.
_QUOTIENT_DECIMALS = 9
_MISSING_VALUE_LABEL = "unknown"
_ANGLE_FORMATTERS: dict[str, Callable[[Any], str]] = {"pitch": format_signed_angle, "yaw": format_absolute_angle}


def _parse_distinct_numbers(column: pd.Series) -> pd.Series:
    """Return the number that each distinct value of `column` denotes, or NaN. The distinct values are the index."""
    distinct_values = column.dropna().unique()
    texts = pd.Series(distinct_values, distinct_values).astype(str)
    numbers = pd.Series(parse_number_column(texts), texts.index, dtype=float)
    return numbers.mask(texts.str.match(_ZERO_PADDED_PATTERN))


def _should_bin(distinct_numbers: pd.Series) -> bool:
    """Return whether `distinct_numbers` has too many numbers for one group each, and few text values (NaN)."""
    max_text_count = max(_ALLOWED_TEXT_VALUE_COUNT, _OUTLIER_FRACTION * len(distinct_numbers))
    return distinct_numbers.nunique() > _MAX_UNBINNED_VALUE_COUNT and distinct_numbers.isna().sum() <= max_text_count


def _choose_bin_width(span: float) -> float:
    """Return the smallest round width at which `_MAX_BIN_COUNT` bins cover `span`."""
    power = 10 ** np.floor(np.log10(span / _MAX_BIN_COUNT))
    return float(next(power * factor for factor in _BIN_WIDTH_FACTORS if span <= _MAX_BIN_COUNT * power * factor))


def _label_bins(numbers: pd.Series, reference_numbers: pd.Series) -> pd.Series:
    """Return the label of the bin of each of `numbers`, such as `20 to 29`, or NaN for NaN.

    `reference_numbers`, which has no NaN, determines the bins. Its outliers share one open-ended bin on each side.
    """
    quantiles = [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]
    # Numbers outside these two quantiles may be outliers, so they do not determine the width.
    low, high = reference_numbers.drop_duplicates().quantile(quantiles, interpolation="nearest")
    width = _choose_bin_width(high - low)
    first_bin = np.floor(low / width) - 1
    last_bin = np.floor(high / width) + 1
    has_fractions = (reference_numbers % 1).any()
    # A bin of integers is labelled with its last member, as `20 to 29`, and not with the start of the next bin.
    label_span = width if has_fractions else width - 1

    def format_bin(bin_index: float) -> str:
        return f"{bin_index * width:.10g} to {bin_index * width + label_span:.10g}"

    # Adding 0.0 turns -0.0 into 0.0.
    bin_indices = np.floor((numbers / width).round(_QUOTIENT_DECIMALS)) + 0.0
    labels = bin_indices.map(format_bin, na_action="ignore").astype(object)
    if np.floor(reference_numbers.min() / width) < first_bin:
        labels = labels.mask(bin_indices <= first_bin, f"under {(first_bin + 1) * width:.10g}")
    if np.floor(reference_numbers.max() / width) > last_bin:
        labels = labels.mask(bin_indices >= last_bin, f"{last_bin * width:.10g} and over")
    return labels


def bin_numeric_values(values: pd.Series, reference: pd.Series | None = None) -> pd.Series:
    """Replace the values of a numeric column that has over 12 distinct numbers with the labels of their bins.

    Args:
        values: A column of numbers or text.
        reference: Another column that determines the bins, so that `values` gets the same bins as that column.

    Returns:
        An ordered categorical, in which a text value is its own label and a missing value is `unknown`. Any column
        that needs no bins is returned unchanged.
    """
    reference_numbers = _parse_distinct_numbers(values if reference is None else reference)
    if not _should_bin(reference_numbers):
        return values
    numbers = reference_numbers if reference is None else _parse_distinct_numbers(values)
    labels = _label_bins(numbers.sort_values(), reference_numbers.dropna())
    text_labels = labels.index.to_series().astype(str).str.strip().replace("", _MISSING_VALUE_LABEL)
    labels = labels.fillna(text_labels)
    dtype = pd.CategoricalDtype(list(dict.fromkeys([*labels, _MISSING_VALUE_LABEL])), ordered=True)
    return values.map(labels).fillna(_MISSING_VALUE_LABEL).astype(dtype)


def _select_key_columns(probes: pd.DataFrame, by: str) -> dict[str, pd.Series]:
    """Return the one or two columns whose values define the groups of `by`."""
    if by == "pose":
        return {"pitch": probes.pitch, "yaw": probes.yaw.abs()}
    if by == "pitch":
        return {"pitch": probes.pitch}
    if by == "yaw":
        return {"yaw": probes.yaw.abs()}
    if by == "all":
        return {"name": pd.Series("all", probes.index, "category")}
    return {"name": bin_numeric_values(probes[by])}


def group_probes(probes: pd.DataFrame, by: str) -> tuple[np.ndarray, pd.DataFrame]:
    """Assign each probe to a group.

    Args:
        probes: One row for each probe.
        by: `all`, `pitch`, `yaw` (absolute), `pose` (both angles) or the name of a breakdown column.

    Returns:
        Each probe's group index from 0, with shape (probes,); and one row for each group, with its `pitch` and absolute
        `yaw` in degrees (NaN unless grouped by them), its count of `probes`, `by`, and its label as `group`.
    """
    key_columns = _select_key_columns(probes, by)
    grouping = pd.DataFrame(key_columns).groupby(list(key_columns), dropna=False, observed=True)
    keys = grouping.size().rename("probes").reset_index()
    formatted_columns = [map(_ANGLE_FORMATTERS.get(name, str), keys[name]) for name in key_columns]
    labels = [" / ".join(parts) for parts in zip(*formatted_columns, strict=True)]
    groups = keys.reindex(columns=["pitch", "yaw", "probes"]).assign(by=by, group=labels)
    return grouping.ngroup().to_numpy(), groups
