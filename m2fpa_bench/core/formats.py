"""Validation of the format version that each stored record and checkpoint carries."""

from pathlib import Path

from m2fpa_bench import __version__
from m2fpa_bench.core.errors import UserError


def validate_format_version(kind: str, stored_version: object, max_version: int, path: Path) -> None:
    """Raise a UserError unless `stored_version` is an integer from 1 to `max_version`.

    Args:
        kind: What the file is, for the message, such as "checkpoint".
        stored_version: The version as read from the file.
        max_version: The newest version that this release reads.
        path: The file, for the message.
    """
    if not isinstance(stored_version, int) or not 1 <= stored_version <= max_version:
        raise UserError(
            f"{path} is a {kind} of format {stored_version}, and m2fpa-bench {__version__} reads formats up to "
            f"{max_version}. Upgrade m2fpa-bench."
        )
