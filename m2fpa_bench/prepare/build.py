"""Writing a prepared set: a directory of aligned face crops, with a manifest of settings and an index of images.

The crops of one subject form a shard (see `store.shard`). Each shard is committed atomically, so an interruption loses
only the shards in progress. A shard's name is a hash of its images' paths and stamps, where a stamp is a string that
changes whenever the image's crop would. A later run therefore rebuilds exactly the shards whose inputs have changed.

Under torchrun the ranks (processes) divide the shards, and the main rank writes everything else.

The *sample table* is the input, with one row for each image or video. The *index* is the output: that table joined with
the shards' *records*, which hold each crop's metadata. The *contact sheet* is a preview image of the crops.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.outputs import BACKUP_DIRECTORY_NAME, move_to_backup_directory
from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.dataset.samples import FACE_BOX_COLUMNS, LANDMARK_COLUMNS, Samples
from m2fpa_bench.prepare.contact_sheet import write_contact_sheet
from m2fpa_bench.prepare.enrolment import select_gallery
from m2fpa_bench.prepare.video.warnings import read_warnings, record_warnings
from m2fpa_bench.runtime.distributed import lock_output_directory_for_job, wait_for_all_ranks
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.store import shard
from m2fpa_bench.store.manifest import INDEX_FILE_NAME, SHARD_DIRECTORY_NAME, Manifest
from m2fpa_bench.store.migrations import is_outdated_shard
from m2fpa_bench.store.prepared import PreparedDataset, write_index
from m2fpa_bench.store.shard import Crop

logger = get_logger(__name__)

# Takes row indices of the sample table, and yields one crop for each, in order.
CropGenerator = Callable[[np.ndarray], Generator[Crop, None, None]]
_SHARD_FILE_PATTERN = re.compile(r"[0-9a-f]{32}\.(u8|json|warnings)")


@dataclass(frozen=True, eq=False)
class _PlannedShard:
    """A shard's name, and the row indices and paths of its images in the sample table."""

    name: str
    row_indices: np.ndarray
    paths: list[str]


def build_prepared_set(
    output_directory: Path, manifest: Manifest, samples: Samples, stamps: Sequence[str], generate_crops: CropGenerator
) -> None:
    """Write the missing shards, and then the index and the contact sheet.

    Args:
        output_directory: The prepared set's directory. It may hold an earlier run with the same settings.
        manifest: The settings.
        samples: The images. Its table must have a `target` column: the row of each row's frontal image, or -1.
        stamps: The stamp of each row of `samples.table`.
        generate_crops: Computes the crops of the rows that are not stored yet.
    """
    ranks = RankInfo.from_environment()
    shard_directory = output_directory / SHARD_DIRECTORY_NAME
    plan = _plan_shards(samples.table, stamps)
    shard_names = [planned.name for planned in plan]
    with lock_output_directory_for_job(output_directory, Manifest.FILE):
        if ranks.is_main:
            _write_or_verify_manifest(manifest, output_directory)
            _restore_shards_from_backup(output_directory, set(shard_names))
        wait_for_all_ranks()
        pending_shards = [
            planned
            for planned in ranks.select_assigned_items(plan)
            if not _is_up_to_date(shard_directory, planned.name, manifest.size)
        ]
        if pending_shards:
            (output_directory / INDEX_FILE_NAME).unlink(missing_ok=True)  # It no longer describes the source data.
            _write_shards(shard_directory, pending_shards, generate_crops)
        wait_for_all_ranks()
        if ranks.is_main:
            index = _build_index(samples.table, plan, shard_directory, manifest.size)
            diagnostics = samples.diagnostics + read_warnings(shard_directory, shard_names)
            write_index(output_directory, index, replace(samples, diagnostics=diagnostics))
            _remove_unused_shards(output_directory, index, manifest.size)
            write_contact_sheet(PreparedDataset(output_directory))


def _plan_shards(table: pd.DataFrame, stamps: Sequence[str]) -> list[_PlannedShard]:
    paths = table.path.tolist()
    plan = []
    for row_indices in table.groupby("subject").indices.values():
        name = fingerprint.hash_values([(paths[index], stamps[index]) for index in row_indices])
        plan.append(_PlannedShard(name, row_indices, [paths[index] for index in row_indices]))
    return plan


def _write_or_verify_manifest(manifest: Manifest, output_directory: Path) -> None:
    """Write `manifest`, unless `output_directory` has one with other settings, which raises a UserError."""
    has_manifest = (output_directory / Manifest.FILE).exists()
    stored_manifest = Manifest.read(output_directory) if has_manifest else manifest
    if stored_manifest.landmarks == manifest.landmarks and stored_manifest.alignment != manifest.alignment:
        raise UserError(
            f"{output_directory} holds crops of an earlier release, which aligned and cropped faces differently, and "
            "one set never mixes two alignments. It can still be scored and trained on. To prepare again, choose "
            "another directory with --out."
        )
    manifest.write_or_verify(output_directory)
    if stored_manifest != manifest:  # They differ only in fields that may change, such as the format.
        manifest.write(output_directory)


def _is_up_to_date(shard_directory: Path, shard_name: str, size: int) -> bool:
    """Return whether the shard is complete and in the current format."""
    records = shard.read_records(shard_directory, shard_name, size)
    return bool(records and not is_outdated_shard(records))


def _report_progress(crops: Iterator[Crop], advance: Callable[[int], None]) -> Generator[Crop, None, None]:
    for crop in crops:
        advance(1)
        yield crop


def _write_shards(shard_directory: Path, plan: list[_PlannedShard], generate_crops: CropGenerator) -> None:
    """Divide one stream of crops among the shards, so that the workers stay busy from one shard to the next."""
    row_indices = np.concatenate([planned.row_indices for planned in plan])
    with track_progress("Preparing", len(row_indices)) as advance, closing(generate_crops(row_indices)) as crops:
        reported_crops = _report_progress(crops, advance)
        for planned in plan:
            shard_crops = islice(reported_crops, len(planned.paths))
            shard.write_shard(
                shard_directory,
                planned.name,
                record_warnings(shard_directory, planned.name, planned.paths, shard_crops),
            )


def _list_shard_files(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*.*") if _SHARD_FILE_PATTERN.fullmatch(path.name)]


def _restore_shards_from_backup(output_directory: Path, shard_names: set[str]) -> None:
    """Move back those of `shard_names` that an earlier run backed up, because their photographs were missing then."""
    for backup_path in _list_shard_files(output_directory / BACKUP_DIRECTORY_NAME / SHARD_DIRECTORY_NAME):
        shard_path = output_directory / SHARD_DIRECTORY_NAME / backup_path.name
        if backup_path.stem in shard_names and not shard_path.exists():
            backup_path.rename(shard_path)


def _remove_unused_shards(output_directory: Path, index: pd.DataFrame, size: int) -> None:
    """Delete the shards that `index` does not use, but back up any that holds the only crop of a photograph."""
    shard_directory = output_directory / SHARD_DIRECTORY_NAME
    used_shard_names = set(index.shard)
    paths_by_unused_shard: dict[str, list[Path]] = defaultdict(list)
    for path in _list_shard_files(shard_directory):
        if path.stem not in used_shard_names:
            paths_by_unused_shard[path.stem].append(path)

    cropped_file_hashes = set(index.photo[index.failure == ""])
    crop_hashes = set(index.crop)
    total_orphan_count = 0
    for shard_name, paths in paths_by_unused_shard.items():
        # An orphan is a stored crop (`slot` is -1 for a failure) whose source file and pixels both have hashes (`photo`
        # and `crop`) that the new index lacks.
        orphan_count = sum(
            record["slot"] >= 0 and record.get("photo") not in cropped_file_hashes and record["crop"] not in crop_hashes
            for record in shard.read_records(shard_directory, shard_name, size) or []
        )
        for path in paths:
            if orphan_count:
                move_to_backup_directory(output_directory, path.relative_to(output_directory))
            else:
                path.unlink()
        total_orphan_count += orphan_count
    if total_orphan_count:
        logger.warning(
            f"{total_orphan_count:,} photographs are gone from the source or were changed. "
            f"Their crops are kept in {output_directory / BACKUP_DIRECTORY_NAME}."
        )


def _iter_records(plan: Iterable[_PlannedShard], shard_directory: Path, size: int) -> Iterator[dict[str, Any]]:
    """Yield the record of every stored image, with the name of its `shard`."""
    for planned in plan:
        records = shard.read_records(shard_directory, planned.name, size)
        if not records:
            raise UserError(
                f"A shard is missing from {shard_directory}. Every rank must see the same data and output directory."
            )
        for record in records:
            yield record | {"shard": planned.name}


def _build_index(table: pd.DataFrame, plan: list[_PlannedShard], shard_directory: Path, size: int) -> pd.DataFrame:
    """Join the sample `table` with the shards' records, in the table's order.

    A video is one row of `table`, and gets one row of the index for each of its frames.
    """
    records = pd.DataFrame(_iter_records(plan, shard_directory, size)).astype({"confidence": float, "sharpness": float})
    # `follows` marks each frame of a video but its first. The two columns exist only if there is a video.
    video_columns = records.reindex(columns=["time", "follows"])
    starts_table_row = ~video_columns.follows.eq(True)
    table_indices = np.concatenate([planned.row_indices for planned in plan])[np.cumsum(starts_table_row) - 1]
    order = np.argsort(table_indices, kind="stable")
    table_indices = table_indices[order]
    frame_times = video_columns.time.iloc[order].reset_index(drop=True)
    records = records.drop(columns=list(video_columns), errors="ignore").iloc[order].reset_index(drop=True)

    index = (
        table.drop(columns=[*LANDMARK_COLUMNS, *FACE_BOX_COLUMNS], errors="ignore")
        .iloc[table_indices]
        .reset_index(drop=True)
    )
    index = index.join(records)
    # Convert rows of `table` to rows of the index, which differ once videos are expanded.
    index["target"] = np.where(index.target >= 0, np.searchsorted(table_indices, index.target), -1)
    is_video_frame = frame_times.notna()
    if is_video_frame.any():
        index.loc[is_video_frame, "path"] += frame_times[is_video_frame].map("#t={:.3f}".format)
    index = _fill_estimated_poses(index)
    # `enrollable` exists if the data names no gallery, and marks the candidates for it.
    return select_gallery(index) if "enrollable" in index else index


def _fill_estimated_poses(index: pd.DataFrame) -> pd.DataFrame:
    """Fill missing angles from `estimate`, a column of (pitch, yaw), and replace it by the flag `estimated`."""
    estimates = index.estimate.dropna()
    index = index.drop(columns="estimate").assign(estimated=index.index.isin(estimates.index))
    return index.fillna(pd.DataFrame(estimates.tolist(), estimates.index, ["pitch", "yaw"], float))
