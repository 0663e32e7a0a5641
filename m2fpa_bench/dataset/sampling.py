"""Deterministic sampling of images, stratified by pose and subject.

The order depends only on a hash of each image's subject, scene and file name. It needs no seed, and is the same on
every machine and in every copy of the dataset.

`rows` are rows of a sample table, which has one row per image. A pose is a (pitch, yaw) pair, and a scene is a capture
condition, such as one expression under one light. A rank is a position in the sampling order, from 0.
"""

import pandas as pd

from m2fpa_bench.core import fingerprint

# The columns of the result of `compute_sampling_order`.
HASH_COLUMN = "name_hash"
POSE_RANK_COLUMN = "pose_rank"


def compute_sampling_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a table with the index of `rows`, each row's hash, and its rank from 0 among the rows of its pose.

    Within a pose, every subject is ranked once before any is ranked again. Apart from that, the hash decides.
    """
    image_names = rows.subject + "/" + rows.scene + "/" + rows.path.str.rpartition("/")[2]
    order = rows[["subject", "pitch", "yaw"]].copy()
    order[HASH_COLUMN] = [fingerprint.hash_bytes(name.encode()) for name in image_names]
    order = order.sort_values(HASH_COLUMN, kind="stable")
    order["rank_in_subject"] = order.groupby(["pitch", "yaw", "subject"], dropna=False).cumcount()
    order = order.sort_values("rank_in_subject", kind="stable")
    order[POSE_RANK_COLUMN] = order.groupby(["pitch", "yaw"], dropna=False).cumcount()
    return order.loc[rows.index, [HASH_COLUMN, POSE_RANK_COLUMN]]


def sample_per_pose(rows: pd.DataFrame, max_count: int | None) -> pd.DataFrame:
    """Return at most `max_count` of `rows` for each pose, or all if it is None. Unusable images are sampled too."""
    if max_count is None or rows.empty:
        return rows
    return rows[compute_sampling_order(rows)[POSE_RANK_COLUMN] < max_count]
