"""The `inspect` command: counting the images in a copy of a dataset, and comparing them with a protocol.

A protocol selects the training images, the gallery (the enrolled images) and the probes (the queries), and states their
expected counts. A departure is a deviation from it. Strangers are searched persons who are not enrolled, and a track is
a group of frames that is scored as one sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, DiagnosticTexts, create_diagnostic
from m2fpa_bench.core.errors import format_truncated_list
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.pose import format_signed_angle, list_grid_poses
from m2fpa_bench.dataset.protocol import Protocol, load_protocol
from m2fpa_bench.dataset.reader import get_reader
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.dataset.samples import Samples, is_synthetic
from m2fpa_bench.dataset.split import Split, find_pair_departures
from m2fpa_bench.dataset.tracks import is_track_frame

# The number of images by (pitch, yaw).
_PoseCounts = dict[tuple[float, float], int]


@dataclass(frozen=True)
class Inspection(DiagnosticTexts):
    """The result of `inspect`.

    Attributes:
        dataset: The dataset's name.
        protocol: The protocol's name.
        counts: The numbers of images, subjects, probes and so on, by their display label.
        grid: The number of images by yaw (rows) and pitch (columns). It is NaN where neither the copy nor the protocol
            has the pose, and empty for a dataset of verification pairs.
        missing: One phrase for each kind of missing data, with a count and examples.
        diagnostics: The reader's notes, and the copy's departures from the protocol.
    """

    dataset: str
    protocol: str
    counts: dict[str, int]
    grid: pd.DataFrame
    missing: list[str]
    diagnostics: list[Diagnostic]


def inspect(
    data: str | Path,
    *,
    dataset: str | None = None,
    lists: str | Path | None = None,
    protocol: str | Path | None = None,
    tracks: bool = False,
) -> Inspection:
    """Index a copy of a dataset without decoding its images, and compare it with a protocol.

    Args:
        data: The dataset's directory, CSV file or `.bin` pack.
        dataset: The reader's name, if it cannot be detected.
        lists: The directory of the dataset's list files, if they are outside `data`.
        protocol: A built-in protocol's name or a TOML file. The default depends on the dataset.
        tracks: Whether each subdirectory of a subject's directory holds the frames of one track.
    """
    samples = read_dataset(data, dataset, lists, tracks)
    loaded_protocol = load_protocol(protocol, samples.layout)
    binned_table = bin_poses(samples.table, loaded_protocol.bin)
    missing_paths = _find_missing_paths(samples)
    counts = _count_images(binned_table[~binned_table.path.isin(missing_paths)])
    missing = _format_missing_items({"files": missing_paths})
    diagnostics = list(samples.diagnostics)
    if is_synthetic(samples.dataset):
        diagnostics.insert(0, create_diagnostic(Code.SYNTHETIC_FACES))

    if samples.pairs is not None:
        counts |= {"pairs": len(samples.pairs), "folds": samples.pairs.fold.nunique()}
        diagnostics += find_pair_departures(samples.pairs, loaded_protocol)
        grid = pd.DataFrame()
    else:
        split = Split.from_protocol(samples.table, loaded_protocol)
        counts |= _count_roles(split)
        diagnostics += split.find_departures() + _find_training_departures(split)
        pose_counts = _count_poses(binned_table, loaded_protocol)
        grid = _create_pose_grid(pose_counts)
        missing += _format_missing_items(_find_missing_items(samples, split, pose_counts))
    return Inspection(samples.dataset, loaded_protocol.name, counts, grid, missing, diagnostics)


def _find_missing_paths(samples: Samples) -> list[str]:
    """Return the listed images that do not exist. Only a user's own paths are tested on disk here."""
    if get_reader(samples.layout).is_user_data:
        return [path for path in samples.table.path if not (samples.root / path).is_file()]
    return samples.missing_paths


def _count_images(table: pd.DataFrame) -> dict[str, int]:
    counts = {"images": len(table), "subjects": table.subject.nunique()}
    is_frame = is_track_frame(table)
    if is_frame.any():
        counts["tracks"] = table.track[is_frame].nunique()
    return counts


def _count_roles(split: Split) -> dict[str, int]:
    counts = {"training images": len(split.train), "gallery images": len(split.gallery), "probes": len(split.probes)}
    if len(split.strangers):
        counts["images of strangers"] = len(split.strangers)
    return counts


def _find_training_departures(split: Split) -> list[Diagnostic]:
    expected_count = split.protocol.expected.train
    if expected_count in (None, len(split.train)):
        return []
    return [create_diagnostic(Code.TRAINING_COUNT_DIFFERS, count=len(split.train), expected=expected_count)]


def _count_poses(table: pd.DataFrame, protocol: Protocol) -> _PoseCounts:
    """Count the images of each pose, with 0 for a pose of `protocol` that `table` lacks."""
    protocol_poses = list_grid_poses(protocol.poses) if protocol.poses else []
    return dict.fromkeys(protocol_poses, 0) | table.groupby(["pitch", "yaw"]).size().to_dict()


def _create_pose_grid(pose_counts: _PoseCounts) -> pd.DataFrame:
    """Return a table with rows of ascending yaw and columns of descending pitch."""
    if not pose_counts:
        return pd.DataFrame()
    return pd.Series(pose_counts).unstack(0).sort_index().iloc[:, ::-1]


def _find_missing_items(samples: Samples, split: Split, pose_counts: _PoseCounts) -> dict[str, Sequence[str]]:
    """Return the affected items for each kind of missing data, keyed by its description."""
    table = samples.table
    reader = get_reader(samples.layout)
    empty_poses = [pose for pose, count in pose_counts.items() if count == 0]
    missing_items: dict[str, Sequence[str]] = {
        "poses (pitch/yaw) with no image": ["/".join(map(format_signed_angle, pose)) for pose in empty_poses],
        "subjects with no gallery image": split.find_subjects_without_gallery(),
    }
    for column, expected_values in reader.expected_column_values.items():
        missing_items[f"{column}s with no image"] = sorted(set(expected_values) - set(table[column].unique()))
    if reader.has_equal_image_counts:
        image_counts = table.groupby("subject").size()
        max_count = image_counts.max()
        missing_items["subjects with fewer images than others"] = [
            f"{subject} ({count:,} of {max_count:,})" for subject, count in image_counts.items() if count < max_count
        ]
    has_unknown_pose = table[["pitch", "yaw"]].isna().any(axis=1)
    if not has_unknown_pose.all():
        missing_items["images with no pose, which the grid leaves out"] = table.path[has_unknown_pose].tolist()
    return missing_items


def _format_missing_items(items_by_description: dict[str, Sequence[str]]) -> list[str]:
    return [
        f"{len(items):,} {description}: {format_truncated_list(items)}"
        for description, items in items_by_description.items()
        if items
    ]
