"""The names of exported crops, and the matching of another program's outputs to the rows of a prepared set.

`export` writes each aligned face (crop) under a name such as `f0123456789abcdef012`. A file of outputs identifies each
of its *entries* by such a name, or by the path of the original photograph.

A prepared set is the dataset that `prepare` writes, and a row is one image in its index. The *frame* is the whole
stored crop, and a *window* is the region of it that a recognizer receives. A *degraded* crop is a corrupted copy, such
as a blurred one.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core import fingerprint, text
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, report_items
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.dataset.tree import get_lowercase_stem
from m2fpa_bench.degrade import KINDS

# A recognizer's window of the frame has its own prefix, since a frontalizer's output must be the whole frame.
_FRAME_PREFIX = "f"
_WINDOW_PREFIX = "w"
_HASH_DIGIT_COUNT = 19
CROP_NAME_PATTERN = rf"[{_FRAME_PREFIX}{_WINDOW_PREFIX}][0-9a-f]{{{_HASH_DIGIT_COUNT}}}"
_DEGRADED_CROP_NAME = re.compile(
    rf"(?P<name>{CROP_NAME_PATTERN})(?P<suffix>-(?:{'|'.join(KINDS)})-[\w-]+)(?:\.\w+)?$", re.IGNORECASE
)


def compute_crop_names(rows: pd.DataFrame, is_whole_frame: bool = True) -> list[str]:
    """Return the exported name of each of `rows`.

    A name hashes the crop's pixels, so outputs that were computed from other crops never match it.
    """
    prefix = _FRAME_PREFIX if is_whole_frame else _WINDOW_PREFIX
    return [
        prefix + fingerprint.hash_bytes(f"{path}\n{crop_hash}".encode())[:_HASH_DIGIT_COUNT]
        for path, crop_hash in zip(rows.path.tolist(), rows.crop.tolist(), strict=True)
    ]


def split_degradation_suffix(entry_name: str) -> tuple[str, str]:
    """Split a degraded crop's name into the clean crop's name and a suffix such as `-blur-2`, which may be empty."""
    match = _DEGRADED_CROP_NAME.search(entry_name) if "-" in entry_name else None
    if match is None:
        return entry_name, ""
    return match["name"], match["suffix"].lower()


def _find_entry_rows(entry_names: Sequence[str], index: pd.DataFrame) -> tuple[list[int], list[str]]:
    """Return each entry's row of `index` or -1, and each row's name for messages.

    The rows' names are their paths if all entries are named by path, and their exported names otherwise.

    An entry is looked up by its exact name, then by its lower-case file stem, then by its normalized path.
    """
    paths = index.path.tolist()
    row_by_name = {path: row for row, path in enumerate(paths)}
    if row_by_name.keys() >= set(entry_names):
        return [row_by_name[name] for name in entry_names], paths
    crop_names = compute_crop_names(index)
    for row, crop_name in enumerate(crop_names):
        row_by_name[crop_name] = row
        row_by_name[_WINDOW_PREFIX + crop_name.removeprefix(_FRAME_PREFIX)] = row
    entry_rows = [
        row_by_name[name] if name in row_by_name else row_by_name.get(get_lowercase_stem(name), -1)
        for name in entry_names
    ]
    if -1 in entry_rows:
        row_by_normalized_path = {text.normalize_name(path): row for row, path in enumerate(paths)}
        entry_rows = [
            row if row >= 0 else row_by_normalized_path.get(text.normalize_name(name), -1)
            for name, row in zip(entry_names, entry_rows, strict=True)
        ]
    return entry_rows, crop_names


def match_entries_to_rows(
    entry_names: Sequence[str], index: pd.DataFrame, required_mask: np.ndarray, outputs_path: Path, suffix: str = ""
) -> tuple[np.ndarray, list[Diagnostic]]:
    """Find each row's entry in a file or directory of outputs.

    Args:
        entry_names: The entries' names: exported names, with or without a directory and an extension, or paths.
        index: The index of the prepared set.
        required_mask: A boolean mask of the rows that should have an entry.
        outputs_path: The file or directory, for messages.
        suffix: The degradation's suffix that was removed from `entry_names`, for messages.

    Returns:
        Each row's index into `entry_names` or -1, and notes about missing and extra entries.

    Raises:
        UserError: If a row has several entries, or no entry matches any row.
    """
    entry_rows, row_names = _find_entry_rows(entry_names, index)
    paths = index.path.tolist()

    def describe_row(row: int) -> str:
        return f"{row_names[row]} ({paths[row]})"

    repeated_rows = [row for row, count in Counter(entry_rows).items() if count > 1 and row >= 0]
    if repeated_rows:
        raise UserError(
            f"{outputs_path} has several entries for {format_truncated_list(map(describe_row, repeated_rows))}. "
            "Keep one for each image."
        )
    # The extra element absorbs the entries whose row is -1.
    entry_indices = np.full(len(index) + 1, -1)
    entry_indices[entry_rows] = np.arange(len(entry_rows))
    entry_indices = entry_indices[:-1]
    if (entry_indices < 0).all():
        raise UserError(
            f"No entry of {outputs_path} ({format_truncated_list(entry_names, 2)}) names an image of this prepared "
            "set. Use its paths, "
            f"such as {paths[0]}, or the names in the manifest that `m2fpa-bench export` writes for it."
        )
    missing_entries = map(describe_row, np.flatnonzero(required_mask & (entry_indices < 0)).tolist())
    extra_entries = [name for name, row in zip(entry_names, entry_rows, strict=True) if row < 0]
    diagnostics = report_items(Code.MISSING_OUTPUTS, missing_entries, file=outputs_path.name, suffix=suffix or None)
    diagnostics += report_items(Code.EXTRA_OUTPUTS, extra_entries, file=outputs_path.name, suffix=suffix or None)
    return entry_indices, diagnostics
