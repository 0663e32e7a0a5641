"""Writing output files without losing a user's files.

An existing file is moved to the backup directory, `earlier/` in the output directory, instead of being overwritten. The
exception is an unmodified file that `VersionedFileWriter` wrote itself.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.files import flush_to_disk, write_atomically, write_text
from m2fpa_bench.core.logging import get_logger

logger = get_logger(__name__)

BACKUP_DIRECTORY_NAME = "earlier"
_REGISTRY_FILE_NAME = ".m2fpa-bench-written"
_STANDARD_DESCRIPTORS = {"stdout": "1", "stderr": "2"}


def move_to_backup_directory(directory: Path, name: str | Path) -> Path:
    """Move `directory / name` to the same relative path in the backup directory, and return its new path.

    If that path exists, the stem gets the suffix `-2`, `-3` and so on.
    """
    unnumbered_path = directory / BACKUP_DIRECTORY_NAME / name
    unnumbered_path.parent.mkdir(parents=True, exist_ok=True)
    backup_path = unnumbered_path
    copy_number = 1
    while backup_path.exists():
        copy_number += 1
        backup_path = unnumbered_path.with_stem(f"{unnumbered_path.stem}-{copy_number}")
    return (directory / name).rename(backup_path)


def _has_content(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a file descriptor, such as `/dev/stdout` redirected to a file."""
    parent = path.parent.resolve()
    is_descriptor = parent == Path("/dev") or (parent.name == "fd" and parent.parts[1] in ("dev", "proc"))
    return path.exists() and not path.is_dir() and (is_descriptor or not path.is_file())


def _write_to_stream(path: Path, data: bytes) -> None:
    destination: Path | int = path
    descriptor = _STANDARD_DESCRIPTORS.get(path.name, path.name)
    if path.is_file() and descriptor.isdigit():
        # Reopening a redirected descriptor would give a separate file offset, and later output would overwrite `data`.
        destination = os.dup(int(descriptor))
    with open(destination, "ab") as stream:
        stream.write(data)


def write_output(directory: Path, name: str | Path, data: bytes | str, durable: bool = True) -> Path | None:
    """Write `data` atomically to `directory / name`, unless the file already has that content.

    Args:
        directory: The output directory.
        name: The file's relative path. A stream (see `is_stream`) is appended to.
        data: The content. Text is encoded as UTF-8.
        durable: Whether to flush the file to disk. False is faster for many small files.

    Returns:
        The backup path of the file that was replaced, or None if none was.
    """
    path = directory / name
    content = data.encode() if isinstance(data, str) else data
    if is_stream(path):
        _write_to_stream(path, content)
        return None
    if _has_content(path, content):
        return None
    with write_atomically(path, durable=False) as temporary_path:
        temporary_path.write_bytes(content)
        if durable:
            flush_to_disk(temporary_path)
        # The existing file moves last, so that it stays in place if the disk is full.
        return move_to_backup_directory(directory, name) if path.exists() else None


class VersionedFileWriter:
    """Writes the files in `directory` that a command replaces repeatedly, such as training checkpoints.

    A registry file records the hash of what was written. A file with a recorded hash is overwritten. Any other file
    was changed or put there by the user, and is moved to the backup directory.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._registry_path = directory / _REGISTRY_FILE_NAME
        # File name -> SHA-256 -> version.
        self._registry: dict[str, dict[str, int]] = {}
        with suppress(OSError, ValueError):
            self._registry = json.loads(self._registry_path.read_bytes())

    def write(self, name: str, version: int, write_file: Callable[[Path], object]) -> None:
        """Replace the file `name` atomically, unless it already has `version`.

        Args:
            name: The file's name in the directory.
            version: A number that identifies the content, such as the training step.
            write_file: A function that writes the content to the temporary path that it is passed.
        """
        path = self._directory / name
        existing_hash = fingerprint.hash_file(path) if path.is_file() else None
        existing_entry = {
            file_hash: file_version
            for file_hash, file_version in self._registry.get(name, {}).items()
            if file_hash == existing_hash
        }
        if version in existing_entry.values():
            return
        with write_atomically(path) as temporary_path:
            write_file(temporary_path)
            # Both hashes are recorded before the rename, so the file is recognized whenever the process is killed.
            self._registry[name] = existing_entry | {fingerprint.hash_file(temporary_path): version}
            write_text(self._registry_path, json.dumps(self._registry))
            if path.exists() and existing_hash not in self._registry[name]:
                backup_path = move_to_backup_directory(self._directory, name)
                logger.warning(f"{path} is not as it was written, so it was moved to {backup_path}.")

    @property
    def names(self) -> list[str]:
        """The names of the recorded files that exist."""
        return [name for name in self._registry if (self._directory / name).is_file()]

    def move_all_to_backup_directory(self) -> None:
        """Move every recorded file to the backup directory."""
        for name in self.names:
            move_to_backup_directory(self._directory, name)
