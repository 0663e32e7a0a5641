"""Reading a prepared set, and writing its index.

A prepared set is the directory that `m2fpa-bench prepare` writes. Its shards hold the aligned face crops, one shard a
subject. Its index is a table with one row for each image: the data's columns (path, subject, pitch, yaw and others),
the shard's record of the image (see `store.shard`), and `target`, the row of the frontal image of the same subject and
scene, or -1. The `scene` column, which the dataset's reader sets, names the capture condition apart from pose: in
M2FPA, the attribute and the light. A row index is a position in the index.

A protocol divides the rows into training images, the gallery (the enrolled images) and probes (the queries). A failed
image has no crop, and the reason in its `failure` column. A layout is the name of a dataset's reader.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from m2fpa_bench.core import fingerprint, frame
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, DiagnosticTexts
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.files import write_atomically
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.pose import parse_angle
from m2fpa_bench.dataset.protocol import Protocol, load_protocol
from m2fpa_bench.dataset.reader import Reader, get_reader
from m2fpa_bench.dataset.row_filters import describe_unmet_conditions
from m2fpa_bench.dataset.samples import Samples
from m2fpa_bench.dataset.split import Split
from m2fpa_bench.store import shard
from m2fpa_bench.store.copies import find_near_copies
from m2fpa_bench.store.manifest import INDEX_FILE_NAME, PAIRS_FILE_NAME, SHARD_DIRECTORY_NAME, load_complete_manifest
from m2fpa_bench.store.migrations import get_best_available_hashes, migrate_index, migrate_index_metadata

RowIndices = Sequence[int] | np.ndarray
# The key of our JSON metadata in the Parquet schema of the index.
_METADATA_KEY = b"m2fpa-bench"
# A hash's 32 hexadecimal digits, as bytes.
_HASH_DTYPE = "S32"
_MEAN_FACE_BATCH_SIZE = 64


def write_index(directory: Path, index: pd.DataFrame, samples: Samples) -> None:
    """Write the index atomically, which marks the prepared set as complete.

    Args:
        directory: The prepared set's directory.
        index: One row for each image.
        samples: The source of `pairs`, `breakdowns` and `diagnostics` (see `PreparedDataset`), which are stored too.
    """
    pairs_hashes = []
    if samples.pairs is not None:
        with write_atomically(directory / PAIRS_FILE_NAME) as temporary_path:
            samples.pairs.to_parquet(temporary_path, index=False, write_page_checksum=True)
        pairs_hashes.append(fingerprint.hash_file(directory / PAIRS_FILE_NAME))
    metadata = {
        "breakdowns": samples.breakdowns,
        "diagnostics": [diagnostic.model_dump(mode="json") for diagnostic in samples.diagnostics],
        "pairs": pairs_hashes,
    }
    table = pa.Table.from_pandas(index, preserve_index=False)
    table = table.replace_schema_metadata({_METADATA_KEY: json.dumps(metadata)})
    with write_atomically(directory / INDEX_FILE_NAME) as temporary_path:
        pq.write_table(table, temporary_path, write_page_checksum=True)


def _read_pairs(directory: Path, metadata: dict[str, Any]) -> pd.DataFrame | None:
    """Return the verification pairs, if the set has any. Raise a ValueError if their hash is not the index's."""
    if not metadata["pairs"]:
        return None
    if fingerprint.hash_file(directory / PAIRS_FILE_NAME) != metadata["pairs"][0]:
        raise ValueError(f"{PAIRS_FILE_NAME} does not match the hash that the index records")
    return pd.read_parquet(directory / PAIRS_FILE_NAME)


class PreparedDataset(DiagnosticTexts):
    """Read-only access to a complete prepared set. It holds no open file, so it can be pickled for a worker.

    Attributes:
        directory: The set's directory.
        manifest: The settings with which it was prepared.
        size: The side of a crop, in pixels.
        index: The table of images.
        breakdowns: The columns of `index` by which results can be grouped.
        pairs: The verification pairs, for datasets that define them.
        diagnostics: The notes and departures that were recorded while the data was read. A departure is a deviation
            from the dataset's published protocol, such as missing images.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.manifest = load_complete_manifest(self.directory)
        self.size = self.manifest.size
        index_path = self.directory / INDEX_FILE_NAME
        try:
            table = pq.ParquetFile(index_path, page_checksum_verification=True).read()
            metadata = migrate_index_metadata(json.loads(table.schema.metadata[_METADATA_KEY]))
            self.diagnostics = [Diagnostic.model_validate(values) for values in metadata["diagnostics"]]
            self.pairs = _read_pairs(self.directory, metadata)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{index_path} is damaged ({error}). Run the same `prepare` again.") from None
        self.index, self.breakdowns = migrate_index(table.to_pandas(), metadata["breakdowns"])
        self._shard_index_by_row, self._shard_names = pd.factorize(self.index.shard)
        # A slot is an image's position in its shard's array, or -1. The columns `crop` and `mask` hold hashes.
        self._slots = {"crop": self.index.slot.to_numpy(), "mask": self.index.mask_slot.to_numpy()}
        self._hashes = {kind: self.index[kind].to_numpy().astype(_HASH_DTYPE) for kind in self._slots}

    @property
    def reader(self) -> Reader:
        """The reader of the source data's layout."""
        return get_reader(self.manifest.layout)

    @property
    def is_photographed(self) -> bool:
        """Whether each row is a photograph. If not, rendered views share the hashes of their source photograph."""
        return not self.reader.is_rendered

    def resolve_protocol(self, name_or_path: str | Path | None = None) -> Protocol:
        """Load a shipped protocol or a protocol file. None gives the default protocol of the set's layout."""
        return load_protocol(name_or_path, self.manifest.layout)

    def create_split(self, protocol: Protocol, pitches: Sequence[float | str] = ()) -> Split:
        """Divide the index by `protocol`. `pitches`, in degrees, restrict it; by default all that were prepared."""
        prepared_pitches = self.manifest.pitches
        valid_pitches = prepared_pitches or set(bin_poses(self.index, protocol.bin).pitch.unique())
        selected_pitches = [parse_angle(pitch, valid_pitches) for pitch in pitches]
        return Split.from_protocol(self.index, protocol, selected_pitches or prepared_pitches)

    def create_scorable_split(self, protocol: Protocol, pitches: Sequence[float | str] = ()) -> Split:
        """Return `create_split(protocol, pitches)`, or raise a UserError if it lacks probes or a usable gallery."""
        split = self.create_split(protocol, pitches)
        self._validate_has_probes(split, protocol)
        self._validate_gallery_complete(split, protocol)
        self._validate_gallery_has_crops(split)
        return split

    def _validate_has_probes(self, split: Split, protocol: Protocol) -> None:
        if not split.probes.empty:
            return
        sentences = [f"Under the protocol {protocol.name}, {self.directory} has no probes."]
        if self.manifest.split:
            sentences.append(f"It was prepared with --split {self.manifest.split}.")
        sentences += describe_unmet_conditions(self.index, protocol)
        raise UserError(" ".join(sentences))

    def _validate_gallery_complete(self, split: Split, protocol: Protocol) -> None:
        if not protocol.gallery:
            raise UserError(f"This task needs a gallery, and the protocol {protocol.name} has none.")
        missing_subjects = split.find_subjects_without_gallery()
        if not missing_subjects:
            return
        criteria = ", ".join(f"{column} {value}".removesuffix(".0") for column, value in protocol.gallery.items())
        if "role" in protocol.gallery and self.reader.is_user_data:
            remedy = "give their images the role stranger if they are not meant to be enrolled"
        elif "light" in protocol.gallery:
            remedy = "choose another --gallery-light"
        else:
            remedy = "remove their probes"
        raise UserError(
            f"These subjects have no gallery image ({criteria}): {format_truncated_list(missing_subjects)}. "
            f"Add the images, or {remedy}."
        )

    def _validate_gallery_has_crops(self, split: Split) -> None:
        """Reject any failed gallery image. In a user's own data, one usable image for each subject suffices."""
        failed_rows = split.gallery.query("failure != ''")
        if self.reader.is_user_data:
            enrolled_subjects = split.gallery.query("failure == ''").subject
            failed_rows = failed_rows[~failed_rows.subject.isin(enrolled_subjects)]
        if len(failed_rows):
            failures = format_truncated_list(failed_rows.path + " (" + failed_rows.failure + ")")
            raise UserError(
                f"A gallery image failed, so nothing can be scored: {failures}. "
                "Replace it, or try other --landmarks, and run `prepare` again."
            )

    def validate_angles_not_assumed(self, purpose: str) -> None:
        """Raise a UserError if the data lacked a pitch or yaw column, so that the angle was assumed to be 0.

        Args:
            purpose: Why true angles are needed, such as "to score against". It follows "gives no pitch" in the message.
        """
        for diagnostic in self.diagnostics:
            if diagnostic.has_code(Code.ANGLE_ASSUMED_ZERO):
                angle = diagnostic.parameters["angle"]
                raise UserError(
                    f"The data of {self.directory} gives no {angle} {purpose}. Add that column, with zeros if they are "
                    "true, and run `prepare` again."
                )

    def list_subjects(self, rows: pd.DataFrame) -> list[str]:
        """Return the distinct subjects of some `rows` of the index, sorted, as `dataset/id`."""
        return sorted(f"{self.manifest.dataset}/{subject}" for subject in rows.subject.unique())

    def get_content_hashes(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the hash of the source photograph of each of `rows`, as 32 bytes. It is empty for a failed image.

        It is the hash of the pixels. A set of an earlier format lacks that, and gives the hash of the source file, or
        else that of the crop.
        """
        return np.where(rows.failure != "", "", get_best_available_hashes(rows)).astype(_HASH_DTYPE)

    def find_copies(self, rows: pd.DataFrame, originals: pd.DataFrame) -> pd.Series:
        """Find the `rows` that show the same photograph as one of `originals`, even re-encoded, resized or mirrored.

        Args:
            rows: Rows of the index. Those that failed or are among `originals` are skipped.
            originals: Rows of the index.

        Returns:
            The row index of each copy's original, indexed by the copy's row index.
        """
        rows = rows[~rows.index.isin(originals.index) & (rows.failure == "")]
        if originals.empty or not self.is_photographed:
            return pd.Series(dtype=int)
        original_by_hash = dict(zip(self.get_content_hashes(originals).tolist(), originals.index, strict=True))
        original_indices = [
            original_by_hash.get(content_hash, -1) for content_hash in self.get_content_hashes(rows).tolist()
        ]
        exact_matches = pd.Series(original_indices, rows.index, int)
        near_matches = find_near_copies(rows[exact_matches < 0], originals, self.read_crops)
        return pd.concat([exact_matches[exact_matches >= 0], near_matches]).sort_index()

    def get_alignment_rotation_degrees(self, row_indices: RowIndices) -> np.ndarray:
        """Return the degrees, (N,), by which alignment rotated each photograph clockwise; 0 where that is unknown."""
        # A placement starts with the 2x3 matrix from the photograph's pixels to the crop's, row by row.
        placements = self.index.placement.to_numpy()[np.asarray(row_indices, int)]
        degrees = [
            0 if placement is None else frame.get_rotation_degrees(placement[:6].reshape(2, 3))
            for placement in placements
        ]
        return np.array(degrees, float)

    def get_poses(self, row_indices: RowIndices) -> np.ndarray:
        """Return the camera's unbinned (pitch, yaw) as seen from the head, (N, 2), in degrees; NaN where unknown.

        Positive pitch is from above, and with negative yaw the nose points to the image's left. The values are the
        index's `pitch` and `yaw` after the reader's `camera_angles`. Of the built-in readers, only Pointing'04's
        changes them, since its labels are the head's tilt and pan.
        """
        return self._camera_angles[np.asarray(row_indices, int)]

    def get_landmarks(self, row_indices: RowIndices) -> np.ndarray:
        """Return float32 (N, 5, 2), in the crops' pixels. Rows without landmarks get the alignment template's.

        The landmarks are the two eyes, the nose tip and the two mouth corners, as (x, y). The template holds their
        standard positions in an aligned crop.
        """
        return np.array([self._landmarks_by_row[index] for index in row_indices], np.float32).reshape(-1, 5, 2)

    @cached_property
    def _camera_angles(self) -> np.ndarray:
        return self.reader.camera_angles(self.index[["pitch", "yaw"]].to_numpy(float)).astype(np.float32)

    @cached_property
    def _landmarks_by_row(self) -> list[np.ndarray]:
        template = frame.get_landmark_template(self.size).ravel()
        return [points if isinstance(points, np.ndarray) else template for points in self.index.points.tolist()]

    def compute_mean_face(self, row_indices: RowIndices) -> np.ndarray:
        """Return the mean of the crops of `row_indices`, as uint8 RGB (size, size, 3)."""
        batches = np.array_split(np.asarray(row_indices), 1 + len(row_indices) // _MEAN_FACE_BATCH_SIZE)
        total = sum(self.read_crops(batch).sum(axis=0, dtype=np.int64) for batch in batches)
        return np.round(total / len(row_indices)).astype(np.uint8)

    def read_crops(self, row_indices: RowIndices) -> np.ndarray:
        """Return the crops as uint8 RGB, (N, size, size, 3). Each is verified against its hash."""
        return self._read_images(np.asarray(row_indices, int), "crop")

    def read_masks(self, row_indices: RowIndices) -> np.ndarray:
        """Return the segmentation masks, uint8 (N, size, size, 3). Only rows that are a `target` have one.

        The channels are the coverage, from 0 to 255, of hair, skin and facial features.
        """
        return self._read_images(np.asarray(row_indices, int), "mask")

    def _read_images(self, row_indices: np.ndarray, kind: Literal["crop", "mask"]) -> np.ndarray:
        slots = self._slots[kind][row_indices]
        if (slots < 0).any():
            raise UserError(f"{self.index.path.iloc[row_indices[slots.argmin()]]} has no {kind} in {self.directory}.")
        shard_indices = self._shard_index_by_row[row_indices]
        expected_hashes = self._hashes[kind][row_indices]
        images = np.empty((len(row_indices), self.size, self.size, 3), np.uint8)
        for shard_index in set(shard_indices):
            path = shard.get_pixels_path(self.directory / SHARD_DIRECTORY_NAME, self._shard_names[shard_index])
            output_indices = np.flatnonzero(shard_indices == shard_index)
            try:
                images[output_indices] = shard.read_slots(path, slots[output_indices], self.size)
                is_intact = all(
                    fingerprint.hash_bytes(images[index]).encode() == expected_hashes[index] for index in output_indices
                )
            except (FileNotFoundError, ValueError, IndexError):
                is_intact = False
            if not is_intact:
                raise UserError(f"The shard {path} is damaged or missing. Delete it and run the same `prepare` again.")
        return images
