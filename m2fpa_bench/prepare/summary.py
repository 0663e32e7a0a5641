"""The text that `prepare` and `profiles` print about the prepared set (the directory of face crops) that they wrote.

The index has one row for each image. Its `failure` is empty if the face was aligned, `faces` is the number of faces in
the photograph, and `mask_slot` is -1 without a segmentation mask. `enrollable` marks the candidates for an
automatically chosen gallery (the enrolled images). A *stranger* is a test subject who is not enrolled. A *track* is the
frames of one video, named by its path, or a burst of stills.
"""

from pathlib import Path

import pandas as pd

from m2fpa_bench.core.errors import format_truncated_list
from m2fpa_bench.core.video import is_video
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.tracks import find_representative_frames, replace_paths_with_track_names
from m2fpa_bench.results.reporting.failures import build_failure_table
from m2fpa_bench.results.reporting.strings import wrap_text
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.store.manifest import CONTACT_SHEET_FILE_NAME
from m2fpa_bench.store.prepared import PreparedDataset

_MAX_LISTED_STRANGER_COUNT = 50


def _format_sentences(prepared: PreparedDataset) -> list[str]:
    """Return the counts of images, the notes about the data, and a sentence for each special kind of image."""
    index = prepared.index
    failed_count = (index.failure != "").sum()
    mask_count = (index.mask_slot >= 0).sum()
    mask_qualifier = " (approximate)" if prepared.manifest.approximate_masks else ""
    sentences = [
        f"Prepared {len(index) - failed_count:,} of {len(index):,} images of {index.subject.nunique():,} subjects, "
        f"with {mask_count:,} masks{mask_qualifier}; {failed_count:,} failed.",
        *prepared.notes,
    ]
    track_names = index.track[index.track != ""]
    if len(track_names):
        sentences.append(f"{len(track_names):,} of the images are the frames of {track_names.nunique():,} tracks.")
    # Videos with several faces have a note of their own.
    multiple_face_count = ((index.faces > 1) & ~index.track.map(is_video)).sum()
    if multiple_face_count:
        sentences.append(
            f"Images with more than one face: {multiple_face_count:,}. Of the large faces, the most central was taken."
        )
    estimated_count = index.estimated.sum()
    if estimated_count:
        sentences.append(
            f"The data gives no pose, or half of one, for {estimated_count:,} images, so theirs are estimates."
        )
    if "role" in index and (index.role == "stranger").any():
        strangers = index.subject[index.role == "stranger"]
        names = format_truncated_list(strangers.unique(), _MAX_LISTED_STRANGER_COUNT)
        sentences.append(f"{len(strangers):,} images show {strangers.nunique():,} strangers: {names}.")
    return sentences


def _create_enrolment_table(index: pd.DataFrame) -> Table:
    """Return the pose of each gallery image that was selected automatically. A track (a video's frames) is one row."""
    rows = replace_paths_with_track_names(index[find_representative_frames(index) == index.index])
    gallery = rows[rows.enrollable & (rows.role == "gallery")].set_index(["subject", "path"])
    estimate_marks = gallery.estimated.map({True: "~", False: ""})
    marks = pd.DataFrame({"yaw": estimate_marks, "pitch": estimate_marks})
    title = "No gallery was given, so each person's most frontal good photograph is enrolled"
    note = "Angles marked ~ are estimates." if gallery.estimated.any() else ""
    return Table("enrolled", title, gallery[["yaw", "pitch"]], marks, digits=0, note=note)


def format_preparation_summary(directory: Path) -> str:
    """Return the summary of the prepared set in `directory`, wrapped for a terminal."""
    prepared = PreparedDataset(directory)
    index = prepared.index
    failed_rows = index[index.failure != ""]
    paragraphs = ["\n".join(map(wrap_text, _format_sentences(prepared)))]
    if "enrollable" in index:
        paragraphs.append(_create_enrolment_table(index).format_terminal())
    if len(failed_rows):
        paragraphs.append(
            build_failure_table(bin_poses(failed_rows, prepared.resolve_protocol().bin)).format_terminal()
        )
    if len(failed_rows) < len(index):
        paragraphs.append(f"Contact sheet: {directory / CONTACT_SHEET_FILE_NAME}")
    return "\n\n".join(paragraphs)
