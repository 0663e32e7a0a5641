"""Everything that depends on the earlier format versions of a prepared set (the directory that `prepare` writes).

Stored files are never rewritten on reading: the index (the table with one row per image) and its metadata are converted
in memory. A shard holds one subject's crops, with a record for each image (see `store.shard`).
"""

from typing import Any

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Severity
from m2fpa_bench.core.legacy_sentences import DATASET_SENTENCES, parse_sentences
from m2fpa_bench.dataset.samples import RESERVED_COLUMNS, USER_COLUMN_SUFFIX
from m2fpa_bench.dataset.tracks import clear_placeholder_tracks

# The columns that format 1 lacked, each with the value that means "unknown". `photo` is the source file's hash,
# `estimated` marks a pose from an estimator, and `track` names a video. `store.shard.Crop` describes the others.
_ADDED_COLUMN_DEFAULTS: dict[str, object] = {
    "photo": "",
    "estimated": False,
    "pixel_hash": "",
    "miniature": "",
    "placement": None,
    "sharpness": np.nan,
    "track": "",
}


def migrate_index_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata of `index.parquet` with `diagnostics`. Formats 1 to 3 stored sentences instead.

    They were two lists: `notes`, and `departures`, the deviations from the dataset's evaluation protocol.
    """
    if "diagnostics" in metadata:
        return metadata
    diagnostics = parse_sentences(metadata["departures"], Severity.DEPARTURE, DATASET_SENTENCES)
    diagnostics += parse_sentences(metadata["notes"], Severity.NOTE, DATASET_SENTENCES)
    return metadata | {"diagnostics": [diagnostic.model_dump(mode="json") for diagnostic in diagnostics]}


def migrate_index(index: pd.DataFrame, breakdowns: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Add the columns that an earlier format lacks, and rename a user's columns whose names are now reserved.

    Args:
        index: The contents of `index.parquet`.
        breakdowns: The names of the data's extra columns, by which results can be grouped.

    Returns:
        Both arguments in the current format.
    """
    new_names = {name: name + USER_COLUMN_SUFFIX for name in breakdowns if name in RESERVED_COLUMNS}
    index = index.rename(columns=new_names)
    missing_columns = {name: default for name, default in _ADDED_COLUMN_DEFAULTS.items() if name not in index}
    index = clear_placeholder_tracks(index.assign(**missing_columns))
    return index, [new_names.get(name, name) for name in breakdowns]


def get_best_available_hashes(rows: pd.DataFrame) -> pd.Series:
    """Return for each index row the first non-empty one of three hashes, since earlier formats lack the first two.

    They are `pixel_hash` (of the photograph's content), `photo` (of its file) and `crop` (of the aligned crop).
    """
    file_or_crop_hashes = rows.photo.where(rows.photo != "", rows.crop)
    return rows.pixel_hash.where(rows.pixel_hash != "", file_or_crop_hashes)


def is_outdated_shard(records: list[dict[str, Any]]) -> bool:
    """Return whether a shard's `records` lack the hashes of its photographs, so that `prepare` must rebuild it."""
    return "pixel_hash" not in records[0]
