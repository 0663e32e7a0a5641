"""Content hashes in hexadecimal. They are cache keys and are stored in files, so the algorithms must never change."""

import hashlib
import json
from pathlib import Path
from typing import Any

# The number of hexadecimal digits in a SHA-256 that is truncated to 128 bits.
SHORT_HASH_LENGTH = 32


def hash_file(path: Path) -> str:
    """Return the full SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_bytes(data: Any) -> str:
    """Return a 128-bit hash of `data`, which is bytes or a contiguous array."""
    return hashlib.sha256(data).hexdigest()[:SHORT_HASH_LENGTH]


def hash_values(*values: object) -> str:
    """Return a 128-bit hash of JSON-serializable `values`. The order of a dictionary's keys does not matter."""
    return hash_bytes(json.dumps(values, sort_keys=True).encode())


def get_change_token(source: Path | bytes) -> str:
    """Return a string that changes whenever `source` does, or "" for an inaccessible file.

    A file is not read: its token consists of its size, mtime and ctime. The ctime detects a replacement by a copy
    that preserved the mtime.
    """
    if isinstance(source, bytes):
        return hash_bytes(source)
    try:
        status = source.stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
