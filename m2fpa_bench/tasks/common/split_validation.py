"""Checks of a split (a gallery, its probes and strangers) for anything that would inflate the metrics.

These are probes that are copies of a gallery image, and failed probes that `--pitch` excludes because they have no
pose. A row number is a position in the index of the prepared set. A track is a sequence of frames that counts as one
image, under the row number of its leading frame.

The gallery is the enrolled images, probes are searched for in it, and strangers are probes of subjects who are not
enrolled. A role says which of these an image is. The prepared set is the face crops that `prepare` wrote, and a failed
image gave it no face. A track's leading frame is its most frontal one that did not fail.
"""

from dataclasses import replace

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, report_items
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.split import Split
from m2fpa_bench.dataset.tracks import expand_to_track_frames, find_representative_frames
from m2fpa_bench.store.prepared import PreparedDataset

_MAX_EXAMPLES_IN_NOTE = 1000
_MAX_EXAMPLES_IN_WARNING = 3


def find_gallery_copies(prepared: PreparedDataset, candidate_rows: pd.Index, gallery_rows: pd.Index) -> pd.Series:
    """Find the `candidate_rows` that are copies of one of `gallery_rows`. A track is a copy if any of its frames is.

    Returns:
        The row number of the gallery image, indexed by the row number of its copy.
    """
    index = prepared.index
    candidate_frames = index.loc[expand_to_track_frames(index, candidate_rows)]
    gallery_frames = index.loc[expand_to_track_frames(index, gallery_rows)]
    copies = prepared.find_copies(candidate_frames, gallery_frames)
    return copies.groupby(find_representative_frames(index)[copies.index.to_numpy(int)]).first()


def validate_split(prepared: PreparedDataset, split: Split, has_pitch_filter: bool) -> tuple[Split, list[Diagnostic]]:
    """Return the split to score, and its diagnostics.

    Failed gallery images are dropped. A copy of a gallery image is dropped only if the gallery was chosen
    automatically. If the user gave the roles, the copy is scored, with a warning.

    Args:
        prepared: The prepared set.
        split: The protocol's split of it.
        has_pitch_filter: Whether `--pitch` restricts the probes.

    Raises:
        UserError: If every probe is a copy that is dropped.
    """
    index = prepared.index
    failed_gallery = split.gallery.query("failure != ''")
    split = replace(split, gallery=split.gallery.drop(failed_gallery.index))
    failure_descriptions = failed_gallery.path + " (" + failed_gallery.failure + ")"
    diagnostics = report_items(Code.FAILED_GALLERY_IMAGES, failure_descriptions, _MAX_EXAMPLES_IN_NOTE)

    copies = find_gallery_copies(prepared, split.probes.index.union(split.strangers.index), split.gallery.index)
    # An image is `enrollable` if the user gave it no role, so that `prepare` chose one.
    if "enrollable" in index and "role" in split.protocol.gallery:
        has_automatic_roles = index.enrollable[copies.index].to_numpy() & index.enrollable[copies].to_numpy()
        if has_automatic_roles.any():
            split, skipped_diagnostics = _drop_copies(split, copies[has_automatic_roles], index.path)
            diagnostics += skipped_diagnostics
            copies = copies[~has_automatic_roles]
    diagnostics += report_items(Code.GALLERY_COPIES, index.path[copies.index], _MAX_EXAMPLES_IN_WARNING)
    diagnostics += report_items(Code.GALLERY_COPIES_SCORED, _describe_copies(index.path, copies), _MAX_EXAMPLES_IN_NOTE)

    if has_pitch_filter:
        hidden_failures = prepared.create_split(split.protocol).probes.query("failure != '' and pitch.isna()")
        diagnostics += report_items(
            Code.FAILED_PROBES_WITHOUT_POSE, hidden_failures.path, probe_count=len(split.probes)
        )
    return split, diagnostics


def _drop_copies(split: Split, copies: pd.Series, paths: pd.Series) -> tuple[Split, list[Diagnostic]]:
    """Return `split` without the probes in `copies`, and the note that names them."""
    split = replace(split, probes=split.probes.drop(copies.index))
    diagnostics = report_items(Code.GALLERY_COPIES_SKIPPED, _describe_copies(paths, copies), _MAX_EXAMPLES_IN_NOTE)
    if split.probes.empty:
        raise UserError(f"{diagnostics[0].format_text()} No probe remains, so add other photographs of these people.")
    return split, diagnostics


def _describe_copies(paths: pd.Series, copies: pd.Series) -> list[str]:
    return [f"{paths[copy_row]} (of {paths[gallery_row]})" for copy_row, gallery_row in copies.items()]
