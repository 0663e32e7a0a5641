"""The `role` column of a user's own images, and the automatic choice of a gallery where the user gave none.

The roles are "train", "gallery" (enrolled), "probe" (matched against the gallery), "stranger" (a probe whose subject is
not enrolled), `TEST_ROLE` and `UNUSED_ROLE`. A track is a group of rows that are frames of one video.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from m2fpa_bench.dataset.samples import Samples, compute_degrees_from_frontal
from m2fpa_bench.dataset.tracks import is_track_frame

# A test image that `resolve_test_roles` has yet to assign to the gallery, the probes or the strangers.
TEST_ROLE = "test"
# An image that the user reserved for validation.
UNUSED_ROLE = "unused"
# Column names under which a CSV may give its train/test split.
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_SYNONYMS_BY_ROLE = {
    "train": ("train", "training"),
    "gallery": ("gallery", "galleries"),
    "probe": ("probe", "probes", "query", "queries"),
    "stranger": ("stranger", "strangers"),
    TEST_ROLE: ("test", "testing", "eval", "evaluation"),
    UNUSED_ROLE: ("val", "valid", "validation", "dev"),
}
ROLE_BY_SYNONYM = {synonym: role for role, synonyms in _SYNONYMS_BY_ROLE.items() for synonym in synonyms}
# It matches `strangers2` and `not enrolled`. It does not match `visitor 1`, which is one person.
_STRANGER_GROUP_NAME = re.compile(
    r"[_#@]*(?:(?:stranger|unknown|visitor|guest|other|impost[eo]r|intruder|distractor)(?:s[ _-]?\d*)?[ _-]?"
    r"|(?:unidentified|unlabell?ed|(?:un|not?n?[ _-]?)enrolled)[ _-]?){1,2}(?:people|persons|faces)?",
    re.IGNORECASE,
)
# Added to a video frame's cost, so that any usable still image is enrolled in preference to it.
_TRACK_FRAME_PENALTY = 1000


def is_stranger_group(name: str) -> bool:
    """Return whether a directory or subject `name`, up to its first slash, denotes strangers and not one person."""
    return bool(_STRANGER_GROUP_NAME.fullmatch(name.partition("/")[0]))


def assign_gallery_roles(table: pd.DataFrame, cost: pd.Series) -> pd.DataFrame:
    """Return `table` with each subject's lowest-cost enrollable image as its gallery, and the other ones as probes.

    A track is enrolled with all its frames, and only for a subject who has no still image with a finite `cost`.

    Args:
        table: A sample table with the boolean column `enrollable`. Rows where it is false keep their role.
        cost: How unsuitable each row is for the gallery, such as its angle from frontal. NaN is the highest cost.
    """
    is_frame = is_track_frame(table)
    candidates = table.assign(cost=cost + _TRACK_FRAME_PENALTY * is_frame)[table.enrollable]
    best_candidates = candidates.sort_values(["cost", "path"]).drop_duplicates("subject")
    is_gallery = table.index.isin(best_candidates.index)
    if is_frame.any():
        enrolled_tracks = table.track[is_gallery & is_frame]
        is_gallery |= table.track.isin(enrolled_tracks).to_numpy()
    return table.assign(role=np.where(table.enrollable, np.where(is_gallery, "gallery", "probe"), table.role))


def resolve_test_roles(samples: Samples) -> Samples:
    """Return `samples` with each `TEST_ROLE` replaced by "gallery", "probe" or "stranger".

    A subject without a gallery image gets a provisional one, chosen by the labelled angles. That subject's rows are
    marked as `enrollable` (candidates for the gallery), so that `prepare` can choose again after it has analysed the
    images.
    """
    table = samples.table
    is_unresolved = table.role == TEST_ROLE
    has_gallery = table.subject.isin(table.subject[table.role == "gallery"])
    stranger_groups = list(filter(is_stranger_group, table.subject.unique()))
    is_probe = is_unresolved & has_gallery
    is_stranger = is_unresolved & ~has_gallery & table.subject.isin(stranger_groups)
    is_enrollable = is_unresolved & ~has_gallery & ~is_stranger
    table = table.assign(role=table.role.mask(is_probe, "probe").mask(is_stranger, "stranger"))
    if is_enrollable.any():
        table = assign_gallery_roles(table.assign(enrollable=is_enrollable), compute_degrees_from_frontal(table))
    return replace(samples, table=table)
