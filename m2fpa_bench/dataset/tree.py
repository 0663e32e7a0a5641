"""A listing of all files under a dataset's directory, which is made once and then queried by the dataset readers.

A list file is a text file that comes with a dataset and defines its protocol, such as LFW's `pairs.txt`.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

import pandas as pd

from m2fpa_bench.core import limits
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, report_items
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.files import LOCK_FILE_NAME, is_system_file
from m2fpa_bench.core.image_decoding import has_image_header, list_image_suffixes
from m2fpa_bench.core.video import VIDEO_SUFFIXES, is_video
from m2fpa_bench.dataset.live_photos import exclude_live_photo_videos

# The suffix of a face segmentation mask that a user provides beside an image. Masks are not listed.
MASK_SUFFIX = ".mask.png"
# An output directory of m2fpa-bench has a name from each of the first two sets, or all names of the third.
_OUTPUT_MARKER_NAMES = {
    "prepared.json",
    "result.json",
    "run.json",
    "table4.json",
    "comparison.txt",
    "sheets.txt",
    ".m2fpa-bench-faces",
}
_OUTPUT_CONTENT_NAMES = {"shards", "probes.parquet", "ckpt.pt", "table4.png", LOCK_FILE_NAME}
_EXPORT_DIRECTORY_NAMES = {"manifest.csv", "crops", LOCK_FILE_NAME}
# Files with these suffixes are not opened to test whether they are images.
_NON_IMAGE_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".toml", ".xml", ".md", ".mat", ".npy", ".pts", ".tem", ".zip"),
    *VIDEO_SUFFIXES,
)
# Python represents the bytes of a file name that are not UTF-8 as surrogates.
_SURROGATE = re.compile("[\ud800-\udfff]")


def _is_output_directory(entry_names: set[str]) -> bool:
    """Return whether a directory that contains `entry_names` was written by m2fpa-bench."""
    if entry_names & _OUTPUT_MARKER_NAMES and entry_names & _OUTPUT_CONTENT_NAMES:
        return True
    return entry_names >= _EXPORT_DIRECTORY_NAMES


def _is_image_file(entry: os.DirEntry[str], lowercase_name: str) -> bool:
    """Decide by the suffix. A file with an unknown suffix is opened to test its header."""
    if lowercase_name.endswith(list_image_suffixes()):
        return True
    return not lowercase_name.endswith(_NON_IMAGE_SUFFIXES) and entry.is_file() and has_image_header(Path(entry))


def _validate_utf8_paths(root: Path, paths: Iterable[str]) -> None:
    invalid_paths = [path for path in paths if not path.isascii() and _SURROGATE.search(path)]
    if invalid_paths:
        raise UserError(
            f"Some names in {root} are not UTF-8: {format_truncated_list(map(ascii, invalid_paths))}. Rename them."
        )


@dataclass(frozen=True)
class FileTree:
    """The files under `root`, as sorted relative paths with forward slashes. Hidden and system files are omitted.

    Attributes:
        root: The directory.
        images: The still images.
        other_files: All other files, including videos.
        skipped_directories: The output directories of m2fpa-bench, whose files are not listed.
    """

    root: Path
    images: list[str]
    other_files: list[str]
    skipped_directories: list[str]

    @classmethod
    def from_directory(cls, root: Path) -> Self:
        """List the files under `root` recursively, following symbolic links."""
        images: list[str] = []
        other_files: list[str] = []
        skipped_directories: list[str] = []
        # Each item is a directory's relative path with a trailing slash, and the real paths from `root` down to it.
        pending_directories: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(root),))]
        while pending_directories:
            prefix, ancestors = pending_directories.pop()
            with os.scandir(root / prefix) as entry_iterator:
                entries = list(entry_iterator)
            if prefix and _is_output_directory({entry.name for entry in entries}):
                skipped_directories.append(prefix)
                continue
            for entry in entries:
                lowercase_name = entry.name.lower()
                if is_system_file(lowercase_name) or lowercase_name.endswith(MASK_SUFFIX):
                    continue
                if entry.is_dir():
                    is_link = entry.is_symlink()
                    real_path = os.path.realpath(entry) if is_link else os.path.join(ancestors[-1], entry.name)
                    if real_path not in ancestors:  # A link to an ancestor would be a cycle.
                        pending_directories.append((f"{prefix}{entry.name}/", (*ancestors, real_path)))
                elif _is_image_file(entry, lowercase_name):
                    images.append(prefix + entry.name)
                else:
                    other_files.append(prefix + entry.name)
            if len(images) + len(other_files) > limits.MAX_ROWS:
                raise UserError(f"{root} holds more than the limit of {limits.MAX_ROWS:,} files.")
        _validate_utf8_paths(root, [*images, *filter(is_video, other_files)])
        return cls(root, sorted(images), sorted(other_files), sorted(skipped_directories))

    @cached_property
    def videos(self) -> list[str]:
        """The videos, except those that belong to a phone's live photo and would only duplicate its still image."""
        return exclude_live_photo_videos(list(filter(is_video, self.other_files)), self.images)

    @cached_property
    def _other_files_by_lowercase_path(self) -> dict[str, str]:
        return {path.lower(): path for path in self.other_files}

    def parse(self, pattern: re.Pattern[str]) -> pd.DataFrame:
        """Return a table of strings with one row per image whose relative path matches `pattern`.

        Its columns are `path` and the groups of `pattern`, which must all be named. An unmatched group is "".
        """
        rows = [(path, *match.groups()) for path in self.images if (match := pattern.search(path))]
        return pd.DataFrame(rows, columns=["path", *pattern.groupindex], dtype="string").fillna("").astype(str)

    def find_files(self, name_pattern: str) -> list[Path]:
        """Return the non-image files whose last path components match the regex `name_pattern`, in any letter case."""
        pattern = re.compile(rf"(^|/){name_pattern}$", re.IGNORECASE)
        return [self.root / path for path in self.other_files if pattern.search(path)]

    def find_sidecar(self, image_path: str, suffix: str) -> str:
        """Return the relative path of the file that is named like `image_path` but has `suffix`, or ""."""
        return self._other_files_by_lowercase_path.get(os.path.splitext(image_path)[0].lower() + suffix, "")

    def report_unread_files(self, read_paths: pd.Series) -> list[Diagnostic]:
        """Return a note on the images that are not among a reader's `read_paths`, plus `report_skipped_files`."""
        unread_paths = sorted(set(self.images).difference(read_paths.tolist()))
        return report_items(Code.UNKNOWN_IMAGES_SKIPPED, unread_paths) + self.report_skipped_files(read_paths)

    def report_skipped_files(self, read_paths: Iterable[str] = ()) -> list[Diagnostic]:
        """Return notes on skipped output directories, and on the videos that are not among `read_paths`."""
        unread_videos = sorted(set(filter(is_video, self.other_files)).difference(read_paths))
        directory_notes = report_items(Code.OUTPUT_DIRECTORIES_SKIPPED, self.skipped_directories)
        return directory_notes + report_items(Code.VIDEOS_SKIPPED, unread_videos)


def get_lowercase_stem(path: str) -> str:
    """Return the file name of `path` in lower case and without its suffix. Backslashes are separators too."""
    return PurePosixPath(path.replace("\\", "/")).stem.lower()


def require_single_list_file(matches: list[Path], file_name: str, searched_directory: Path) -> Path:
    """Return the only one of `matches` for the list file `file_name`, or raise a UserError if there is not just one."""
    if not matches:
        raise UserError(
            f"{file_name} is missing from {searched_directory}. Put it there, or name its directory with --lists."
        )
    if len(matches) > 1:
        examples = format_truncated_list(matches)
        raise UserError(f"There are several copies of {file_name}: {examples}. Name the right directory with --lists.")
    return matches[0]
