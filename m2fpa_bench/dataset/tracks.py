"""Tracks in a sample table, which has one row per image.

A track is the frames of one video, or a burst of still images, and is scored as one sample. Its rows have the same
name in the optional column `track`, which is empty for other rows. Its representative frame is its most frontal frame
that did not fail. That row stands for the track in splits and results. A failed frame has no face crop, and has the
reason in the column `failure`.
"""

import numpy as np
import pandas as pd

from m2fpa_bench.core.numbers import is_missing_value

# A frame's cost is its angle from frontal in degrees, and the lowest is chosen. A frame of unknown pose sorts after any
# known pose, and a failed frame after both.
_UNKNOWN_POSE_COST = 360
_FAILED_FRAME_COST = 720


def is_track_frame(table: pd.DataFrame) -> pd.Series:
    """Return whether each row of `table` belongs to a track."""
    return table.track != "" if "track" in table else pd.Series(False, table.index)


def clear_placeholder_tracks(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with an empty `track` in place of names such as `SUBJECT/na`. The rows are kept.

    Earlier releases made such a name from a missing value in a CSV. A track from a real directory of that name stays.
    """
    frames = table[is_track_frame(table)]
    is_placeholder = [
        track.startswith(f"{subject}/")
        and is_missing_value(track.removeprefix(f"{subject}/"))
        and not path.startswith(f"{track}/")
        for track, subject, path in zip(frames.track, frames.subject, frames.path, strict=True)
    ]
    if not any(is_placeholder):
        return table
    return table.assign(track=table.track.mask(table.index.isin(frames.index[is_placeholder]), ""))


def find_representative_frames(table: pd.DataFrame) -> np.ndarray:
    """Return for each row the position in `table` of its track's representative frame, or its own without a track."""
    positions = np.arange(len(table))
    is_frame = is_track_frame(table).to_numpy()
    if is_frame.any():
        frames = table[is_frame].set_axis(positions[is_frame])
        has_failed = frames.get("failure", "") != ""
        costs = np.hypot(frames.pitch, frames.yaw).fillna(_UNKNOWN_POSE_COST) + _FAILED_FRAME_COST * has_failed
        positions[is_frame] = costs.groupby(frames.track).transform("idxmin")
    return positions


def expand_to_track_frames(table: pd.DataFrame, row_index: pd.Index) -> pd.Index:
    """Return `row_index` with each representative frame expanded to its whole track, in the order of `table`.

    `table` must be the complete sample table, whose index labels equal its row positions.
    """
    return table.index[np.isin(find_representative_frames(table), row_index)]


def replace_paths_with_track_names(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with the `path` of each track frame replaced by its track's name."""
    is_frame = is_track_frame(rows)
    return rows.assign(path=rows.path.mask(is_frame, rows.track)) if is_frame.any() else rows
