"""Outputs that another program computed, which are scored in place of a model.

They are a .npz file of embeddings, a CSV file of head poses, or a directory of frontalized images. Their inputs are
usually the aligned faces (crops) that `export` wrote. Each *entry* is named after its crop or its photograph, and the
name of a degraded crop ends in a *suffix* such as `-blur-2`.

A prepared set is the dataset that `prepare` writes, and a row is one image in its index. A *frame* is a whole stored
crop, of which a recognizer receives only a region. *Clean* means not degraded.
"""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from m2fpa_bench.core import fingerprint, limits
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, report_items
from m2fpa_bench.core.errors import BadImageError, UserError, format_truncated_list
from m2fpa_bench.core.images import Photo, read_image
from m2fpa_bench.dataset.tree import FileTree, get_lowercase_stem
from m2fpa_bench.inference.crop_names import compute_crop_names, match_entries_to_rows, split_degradation_suffix
from m2fpa_bench.inference.image_set import HASH_DTYPE
from m2fpa_bench.inference.stored_poses import read_stored_poses
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.models.kinds import normalize_embeddings
from m2fpa_bench.store.prepared import PreparedDataset

_BYTES_PER_FLOAT64 = 8


class _Contents(NamedTuple):
    """The names of all entries, and their embeddings (entry count, dimension). A directory has no embeddings."""

    names: list[str]
    embeddings: np.ndarray


class _EntryGroup(NamedTuple):
    """The entries that have one suffix: their names without it, and their indices among all entries."""

    names: list[str]
    indices: list[int]


@dataclass(frozen=True)
class StoredImages:
    """The image files that belong to the rows of a prepared set.

    Attributes:
        row_hashes: The hash of each row's file, or an empty string if it has no readable one.
        read_frames: Reads the uint8 RGB images (N, side, side, 3) of the rows that it is given.
        diagnostics: Notes about missing, extra and unreadable files.
    """

    row_hashes: np.ndarray
    read_frames: Callable[[np.ndarray], np.ndarray]
    diagnostics: list[Diagnostic]


def _read_embeddings_file(path: Path) -> _Contents:
    """Read a .npz file with the arrays `names` and `embeddings`, and L2-normalize the latter."""
    try:
        with zipfile.ZipFile(path) as archive:
            uncompressed_bytes = sum(member.file_size for member in archive.infolist())
        if uncompressed_bytes > _BYTES_PER_FLOAT64 * limits.MAX_EMBEDDING_VALUES:
            raise UserError(f"{path} holds more than the limit of {limits.MAX_EMBEDDING_VALUES:,} values.")
        with np.load(path) as arrays:
            names = arrays["names"].astype(str)
            embeddings = arrays["embeddings"].astype(np.float32, copy=False)
        if names.ndim != 1 or embeddings.ndim != 2 or len(names) != len(embeddings) or not embeddings.size:
            raise ValueError(f"names has the shape {names.shape} and embeddings {embeddings.shape}")
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, EOFError, MemoryError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Write an .npz with numpy.savez(FILE, names=list(NAMES), embeddings=ARRAY)."
        ) from None
    return _Contents(names.tolist(), normalize_embeddings(embeddings, path.name))


def _list_image_files(directory: Path) -> list[str]:
    """Return the relative paths of the images in `directory`. A training run's sample pictures do not count."""
    checkpoint_path = directory / "ckpt.pt"
    is_training_run = (directory / "run.json").exists() and checkpoint_path.exists()
    file_names = [] if is_training_run else FileTree.from_directory(directory).images
    if not file_names:
        raise UserError(f"{directory} holds no frontalized images. For a training run, name its {checkpoint_path}.")
    return file_names


class StoredOutputs:
    """The file or directory of outputs at `path`. Embeddings and directory listings are read once, when first used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.has_embeddings = path.suffix.lower().startswith(".np")

    @cached_property
    def _contents(self) -> _Contents:
        if self.path.is_dir():
            return _Contents(_list_image_files(self.path), np.empty(0))
        return _read_embeddings_file(self.path)

    @cached_property
    def _groups_by_suffix(self) -> dict[str, _EntryGroup]:
        groups: dict[str, _EntryGroup] = {}
        for entry_index, entry_name in enumerate(self._contents.names):
            name, suffix = split_degradation_suffix(entry_name)
            if suffix not in groups:
                groups[suffix] = _EntryGroup([], [])
            groups[suffix].names.append(name)
            groups[suffix].indices.append(entry_index)
        return groups

    def validate_has_suffix(self, suffix: str) -> None:
        """Raise `UserError` unless some entry's name has `suffix`, which is empty for the clean crops."""
        if suffix not in self._groups_by_suffix:
            crops = f"crops named *{suffix}" if suffix else "clean crops"
            raise UserError(
                f"{self.path} has no outputs for the {crops}. Run your model on all that `m2fpa-bench export` writes, "
                "with the same --degrade and --seed as here."
            )

    def read_values(
        self, prepared: PreparedDataset, required_mask: np.ndarray, suffix: str = "", angles: str = "m2fpa"
    ) -> tuple[RowValues, list[Diagnostic]]:
        """Read a file of embeddings or poses.

        Args:
            prepared: The prepared set whose images the file names.
            required_mask: A boolean mask of the rows of `prepared` that should have an entry.
            suffix: Selects the embeddings of one degradation's crops.
            angles: For a file of poses, the name of its convention for the angles' signs and order.

        Returns:
            Each row's embedding or pose, and notes about the file.
        """
        if not self.has_embeddings:
            return read_stored_poses(self.path, prepared, required_mask, angles)
        index = prepared.index
        entry_indices, diagnostics = self._match_entries(index, required_mask, suffix)
        if not set(self._groups_by_suffix[suffix].names).isdisjoint(index.path.tolist()):
            diagnostics.append(create_diagnostic(Code.OUTPUTS_KEYED_BY_PATH, file=self.path.name))
        # Each row's index into the embeddings. A row whose alignment failed gets none, even if the file has an entry.
        slots = np.where(index.failure == "", entry_indices, -1)
        return RowValues(self._contents.embeddings, slots), diagnostics

    def find_images(self, index: pd.DataFrame, required_mask: np.ndarray, suffix: str = "") -> StoredImages:
        """Match, validate and hash a directory's frontalized images. An unreadable one counts as missing.

        Args:
            index: The index of the prepared set.
            required_mask: A boolean mask of the rows that should have an image.
            suffix: Selects the images that were generated from one degradation's crops.

        Raises:
            UserError: If the images are not squares of one size, or were not generated from whole frames.
        """
        directory = self.path
        file_names = self._contents.names
        if not suffix and set(map(get_lowercase_stem, file_names)) & set(
            compute_crop_names(index, is_whole_frame=False)
        ):
            raise UserError(
                f"{directory} was made from a recognizer's crops. For a frontalizer, export with --crop frame."
            )
        entry_indices, diagnostics = self._match_entries(index, required_mask, suffix)
        row_hashes = np.zeros(len(index), HASH_DTYPE)
        image_shapes = set()
        unreadable_files = []
        for row in np.flatnonzero(required_mask & (entry_indices >= 0)):
            file_name = file_names[entry_indices[row]]
            file_bytes = (directory / file_name).read_bytes()
            try:
                image_shapes.add(Photo(file_bytes).get_scaled_pixels()[0].shape[:2])
                row_hashes[row] = fingerprint.hash_bytes(file_bytes)
            except BadImageError as error:
                unreadable_files.append(f"{file_name} ({error})")
        if len(image_shapes) > 1 or any(height != width for height, width in image_shapes):
            raise UserError(
                f"The images in {directory} must be squares of one size, like the exported crops, "
                f"not {format_truncated_list(image_shapes)}."
            )
        diagnostics += report_items(Code.UNREADABLE_OUTPUTS, unreadable_files, file=directory.name)

        def read_frames(rows: np.ndarray) -> np.ndarray:
            return np.stack([read_image(directory / file_names[entry_index]) for entry_index in entry_indices[rows]])

        return StoredImages(row_hashes, read_frames, diagnostics)

    def _match_entries(
        self, index: pd.DataFrame, required_mask: np.ndarray, suffix: str
    ) -> tuple[np.ndarray, list[Diagnostic]]:
        """Return each row's index among all entries or -1, and notes. Only the entries with `suffix` are matched."""
        self.validate_has_suffix(suffix)
        group = self._groups_by_suffix[suffix]
        indices_in_group, diagnostics = match_entries_to_rows(group.names, index, required_mask, self.path, suffix)
        entry_indices = np.array([*group.indices, -1])  # The last element serves the index -1.
        return entry_indices[indices_in_group], diagnostics
