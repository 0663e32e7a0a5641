"""The gallery and the probes of the enrolment task.

A view is one gallery image of a person. The task moves some of identification's probes into the gallery, until each
person has three or five views. An image is usable if `prepare` could read and align it.

The prepared set is the face crops that `prepare` wrote. A track is a sequence of video frames that counts as one image.
A departure is a deviation from the published protocol, and this task always reports one.
"""

from dataclasses import replace

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, report_items
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.pose import format_signed_angle
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.dataset.tracks import expand_to_track_frames, replace_paths_with_track_names
from m2fpa_bench.tasks.common.selection import Selection, with_tracks
from m2fpa_bench.tasks.common.split_validation import find_gallery_copies
from m2fpa_bench.tasks.enrolment.configurations import VIEW_COUNTS
from m2fpa_bench.tasks.enrolment.views import choose_views


def enroll_several_views(selection: Selection, protocol: Protocol) -> Selection:
    """Return a copy of identification's `selection` whose gallery has each person's views in the order of choice.

    A person with too few usable images for all views and one probe stays enrolled, but has no probes.

    Raises:
        UserError: If the data has too few images for three views, or no probe remains.
    """
    prepared = selection.prepared
    candidates = _list_candidate_images(selection, protocol)
    usable_images = pd.concat([selection.gallery, candidates]).query("failure == ''")
    usable_images = usable_images[~usable_images.index.duplicated()]
    image_counts = usable_images.subject.value_counts()[selection.probes.subject.unique()]
    view_count = _choose_view_count(image_counts)
    views = choose_views(selection.gallery, candidates, view_count)

    probes = selection.probes[~selection.probes.index.isin(views.index)]
    probes = probes[probes.subject.isin(image_counts.index[image_counts > view_count])]
    copies = find_gallery_copies(prepared, probes.index, views.index)
    probes = probes.drop(copies.index)
    if probes.empty:
        raise UserError("No probe remains beside the enrolled views. Leave out --pitch, or add photographs.")

    incomplete_subjects = image_counts.index[image_counts <= view_count]
    diagnostics = selection.diagnostics + _report_enrolment(views, incomplete_subjects, view_count, len(copies))
    row_numbers = expand_to_track_frames(prepared.index, selection.rows.index.union(views.index)).union(
        selection.rows.index
    )
    rows = bin_poses(prepared.index, protocol.bin).loc[row_numbers]
    return with_tracks(
        replace(selection, rows=rows, gallery=views, probes=probes, diagnostics=diagnostics, complete_pitches=[])
    )


def _list_candidate_images(selection: Selection, protocol: Protocol) -> pd.DataFrame:
    """Return all of the protocol's probes that are not copies of a gallery image, ignoring `--pitch` and `--sample`."""
    prepared = selection.prepared
    probes = replace_paths_with_track_names(prepared.create_split(protocol.model_copy(update={"sample": None})).probes)
    return probes.drop(find_gallery_copies(prepared, probes.index, selection.gallery.index).index)


def _choose_view_count(image_counts: pd.Series) -> int:
    """Return the largest number of views that leaves a probe for at least half of the people."""
    feasible_counts = [count for count in VIEW_COUNTS[1:] if 2 * (image_counts > count).sum() >= len(image_counts)]
    if not feasible_counts:
        raise UserError("To enrol three views and keep a probe, half of the people need four good images or more.")
    return max(feasible_counts)


def _report_enrolment(
    views: pd.DataFrame, incomplete_subjects: pd.Index, view_count: int, copy_count: int
) -> list[Diagnostic]:
    """Return the notes on the views' poses and on what was left out, and the departure from the protocol."""
    pose_names = []
    for _, nth_views in views.groupby(views.groupby("subject").cumcount()):
        pitch, yaw = nth_views[["pitch", "yaw"]].value_counts(dropna=False).idxmax()
        pose_names.append(f"{format_signed_angle(pitch)} / {format_signed_angle(yaw)}")
    diagnostics = report_items(Code.ENROLLED_VIEW_POSES, pose_names, max_examples=None)
    diagnostics += report_items(Code.TOO_FEW_VIEWS, incomplete_subjects, view_count=view_count)
    if copy_count:
        diagnostics.append(create_diagnostic(Code.ENROLLED_VIEW_COPIES, count=copy_count))
    return [*diagnostics, create_diagnostic(Code.ENROLMENT_SPLIT)]
