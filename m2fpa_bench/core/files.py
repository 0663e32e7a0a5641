"""Atomic file writes, and the validation and locking of output directories.

A marker is a file that a command writes first into its output directory. It shows that the command may write there
again, for example to resume.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from m2fpa_bench.core.errors import UserError, format_truncated_list

LOCK_FILE_NAME = ".m2fpa-bench.lock"
_TEMPORARY_FILE_PREFIX = ".partial-"
# What operating systems, archivers and file servers create, in lower case.
_SYSTEM_FILE_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "lost+found", "system volume information"),
    *("@eadir", "@__thumb", "@tmp", "@transcode", "#snapshot", "@recently-snapshot", "temporary items"),
    *("#recycle", "@recycle", "$recycle.bin", "recycler", "recycle bin", "network recycle bin", "network trash folder"),
    *("_thumbs", "thumbs", "thumbnails", "_thumbnails", "recycled"),
}


def flush_to_disk(path: Path) -> None:
    """Block until the content of the file at `path` is on the storage device."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` only if the block succeeds.

    Args:
        path: The destination. Its parent directories are created, and an OSError names it.
        durable: Whether to flush the file to disk before the rename.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{_TEMPORARY_FILE_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        if durable:
            flush_to_disk(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def is_system_file(name: str) -> bool:
    """Return whether the file or directory `name` is hidden, or comes from a file manager, archiver or file server."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def validate_output_directory(directory: Path, *marker_names: str) -> None:
    """Raise a UserError unless `directory` is new, is empty apart from system files, or has one of `marker_names`."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise UserError(f"{directory} is a file. Name a directory for the output.")
    if any((directory / name).exists() for name in marker_names):
        return
    unrelated_names = [path.name for path in sorted(directory.iterdir()) if not is_system_file(path.name)]
    if unrelated_names:
        raise UserError(
            f"{directory} holds files that this command did not write ({format_truncated_list(unrelated_names)}). "
            "Choose a new or empty output directory."
        )


def _remove_temporary_files(directory: Path) -> None:
    """Delete what interrupted atomic writes left in `directory` and in its direct subdirectories."""
    for pattern in (f"{_TEMPORARY_FILE_PREFIX}*", f"*/{_TEMPORARY_FILE_PREFIX}*"):
        for path in directory.glob(pattern):
            if path.is_file():
                path.unlink()


@contextmanager
def lock_output_directory(directory: Path, *marker_names: str) -> Iterator[None]:
    """Validate, create and lock `directory`, and delete the temporary files that a killed run left in it.

    Raises:
        UserError: If another process holds the lock, or `validate_output_directory` fails.
    """
    validate_output_directory(directory, *marker_names)
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another run is writing to {directory}. Wait for it, or choose another output directory."
        ) from None
    try:
        _remove_temporary_files(directory)
        yield
    finally:
        lock.release()


def write_or_verify_text(marker_path: Path, text: str) -> None:
    """Write `text` to `marker_path`, or raise a UserError if that file exists with other text.

    `text` identifies the inputs of the directory's content. Line endings are ignored.
    """
    if not marker_path.exists():
        write_text(marker_path, text)
    elif marker_path.read_bytes().replace(b"\r", b"") != text.encode().replace(b"\r", b""):
        raise UserError(f"{marker_path.parent} holds the output of other data or another model. Choose another --out.")
