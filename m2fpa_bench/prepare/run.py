"""The `prepare` command: turn a dataset into a prepared set, a directory of aligned face crops with their index.

A protocol divides a dataset into training images, the gallery (the enrolled images), probes (the queries) and
strangers (queries of subjects who are not enrolled). An image's target is the frontal image of the same subject and
scene, which training uses as the desired output. A track is the frames of one video, or a burst of stills.

A scene is one capture condition, such as one expression under one light. The *sample table*, `samples.table`, has one
row for each image or video, and the *layout* is the name of the reader that parsed the dataset's directory.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import create_diagnostic
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.files import validate_output_directory
from m2fpa_bench.core.video import is_video
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.pose import parse_angle
from m2fpa_bench.dataset.protocol import Protocol, load_protocol
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.dataset.samples import Samples, find_frontal_targets
from m2fpa_bench.dataset.split import Split
from m2fpa_bench.dataset.tracks import expand_to_track_frames, is_track_frame
from m2fpa_bench.prepare.build import build_prepared_set
from m2fpa_bench.prepare.cropper import DEFAULT_FPS, Cropper
from m2fpa_bench.prepare.video.tracklet import MAX_FRAME_COUNT
from m2fpa_bench.store.manifest import Manifest

_MAX_FPS = 240


def prepare(
    data: str | Path,
    out: str | Path = "prepared",
    *,
    size: int = 128,
    landmarks: str | None = None,
    parser: str = "bisenet",
    dataset: str | None = None,
    lists: str | Path | None = None,
    protocol: str | Path | None = None,
    split: str | None = None,
    pitches: Sequence[float | str] = (),
    fps: float = DEFAULT_FPS,
    tracks: bool = False,
    device: str | None = None,
    workers: int | None = None,
) -> Path:
    """Align every image of a dataset, segment its frontal targets, and estimate the angles that the data lacks.

    Running it again resumes an interrupted run, and recomputes the subjects whose images have changed.

    Args:
        data: The dataset's directory or file.
        out: The directory of the prepared set.
        size: The side of a crop in pixels: 64, 128, 256 or 512.
        landmarks: The alignment method, `NAME` or `NAME=FILE`. The default is `aligned112` for a `.bin` pack of crops,
            `given` for a CSV file with landmark columns, and otherwise `yunet`.
        parser: The segmentation method, `NAME` or `NAME=PATH`.
        dataset: The name of the data's layout. By default it is detected.
        lists: The directory of the dataset's protocol lists, if they are not inside `data`.
        protocol: The protocol that defines `split` and `pitches`: a shipped one's name, or a file.
        split: "train" or "test", to prepare only that split. Its gallery and targets are always included.
        pitches: Prepare only these pitches, in degrees. The gallery and the targets are always included.
        fps: The number of frames to crop from each second of a video.
        tracks: Whether each directory of stills below a subject's directory is one track.
        device: The torch device, for the methods that use torch. The default is a GPU if there is one.
        workers: The number of parallel workers. The default is the number of cores.

    Returns:
        The directory of the prepared set.
    """
    output_directory = Path(out)
    validate_output_directory(output_directory, Manifest.FILE)
    if not 0 < fps <= _MAX_FPS:
        raise UserError(f"--fps must be above 0, and at most {_MAX_FPS}, got {fps:g}.")
    samples = read_dataset(data, dataset, lists, tracks)
    if any(map(is_video, samples.table.path[is_track_frame(samples.table)])):
        samples.diagnostics.append(create_diagnostic(Code.VIDEO_SAMPLING, fps=fps, max_frames=MAX_FRAME_COUNT))
    resolved_protocol = load_protocol(protocol, samples.layout)
    selected_pitches = _parse_pitches(pitches, samples.table, resolved_protocol)
    table = _select_rows(samples, resolved_protocol, split, selected_pitches)
    samples = replace(samples, table=table.assign(target=_find_targets(table) if samples.has_targets else -1))

    is_target = np.isin(np.arange(len(samples.table)), samples.table.target)
    cropper = Cropper(samples, is_target, size, landmarks, parser, device, estimate_poses=True, fps=fps)
    split_description = f"{split} of {resolved_protocol.name}" if split else None
    manifest = cropper.create_manifest(data, layout=samples.layout, split=split_description, pitches=selected_pitches)
    build_prepared_set(
        output_directory,
        manifest,
        samples,
        cropper.stamps,
        lambda row_indices: cropper.generate_crops(row_indices, workers),
    )
    return output_directory


def _parse_pitches(pitches: Sequence[float | str], table: pd.DataFrame, protocol: Protocol) -> list[float]:
    """Return the distinct `pitches` in degrees, sorted. Raise a UserError for one that `table` does not have."""
    if pitches and table.pitch.isna().all():
        raise UserError(
            "This data gives no pitch. Prepare all of it; `evaluate --pitch` then selects by the estimates."
        )
    valid_pitches = set(bin_poses(table, protocol.bin).pitch.unique())
    return sorted({parse_angle(pitch, valid_pitches) for pitch in pitches})


def _select_rows(samples: Samples, protocol: Protocol, split_name: str | None, pitches: list[float]) -> pd.DataFrame:
    """Return the rows of `samples.table` to prepare. A dataset of verification pairs is always prepared whole."""
    if split_name not in (None, "train", "test"):
        raise UserError(f"The split must be train or test, not {split_name!r}.")
    table = samples.table
    if samples.pairs is not None:
        if split_name == "train":
            raise UserError(f"{samples.layout} has no training split. Omit --split.")
    elif split_name or pitches:
        table = _filter_by_split(table, protocol, split_name, pitches)
    if table.empty:
        raise UserError(f"{samples.root} holds no image that the protocol {protocol.name} uses.")
    return table


def _filter_by_split(
    table: pd.DataFrame, protocol: Protocol, split_name: str | None, pitches: list[float]
) -> pd.DataFrame:
    """Return the rows of one split, or of both, at `pitches`, with the gallery, their tracks and their targets."""
    split = Split.from_protocol(table, protocol, pitches)
    test_indices = split.probes.index.union(split.strangers.index)
    indices_by_split = {"train": split.train.index, "test": test_indices, None: split.train.index.union(test_indices)}
    split_indices = indices_by_split[split_name]
    if split_indices.empty:
        raise UserError(
            f"The protocol {protocol.name} has no {split_name or 'such'} images in this copy. "
            "`m2fpa-bench inspect` shows what it holds, and --protocol names another protocol."
        )
    row_indices = expand_to_track_frames(table, split_indices.union(split.gallery.index)).to_numpy()
    target_indices = find_frontal_targets(table)[row_indices]
    return table.iloc[np.union1d(row_indices, target_indices[target_indices >= 0])].reset_index(drop=True)


def _find_targets(table: pd.DataFrame) -> np.ndarray:
    """Return the row index of each row's target, or -1. A video's yaw is set to NaN, so it is never a target."""
    is_video_row = is_track_frame(table)
    # Every video is a track, so the paths are checked only if there is a track.
    if is_video_row.any():
        is_video_row = table.path.map(is_video)
    return find_frontal_targets(table.assign(yaw=table.yaw.mask(is_video_row)))
