"""The package's exceptions, and helpers that validate input and format error messages."""

import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

_MAX_LISTED_CHOICES = 30


class UserError(Exception):
    """A mistake in the input. The message names the cause and the remedy; the command line shows no traceback."""


class BadImageError(Exception):
    """One image or video is unusable. The command continues, and stores the message as that file's failure reason."""


def describe_exception(error: BaseException) -> str:
    """Return the repr of an exception from a user's code, with the file and line of its innermost frame.

    Frames of this package are skipped. So are those of the standard library and of installed packages, except the
    outermost of them if no other frame is left, as when the user's code is itself installed.
    """
    frames = [
        (frame.f_code.co_filename, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("m2fpa_bench.", "importlib", "pkgutil"))
    ]
    library_directories = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    user_frames = [
        (file_name, line_number)
        for file_name, line_number in frames
        if not any(map(Path(file_name).is_relative_to, library_directories)) and "site-packages" not in file_name
    ]
    description = f"{error!r:.500}"
    if not frames:
        return description
    file_name, line_number = user_frames[-1] if user_frames else frames[0]
    return f"{description} ({file_name}, line {line_number})"


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `items` with commas and count the others, as in `a, b and 3 more`."""
    names = [str(item) for item in items]
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text


def validate_choices(names: Iterable[str], choices: Collection[str], message_prefix: str) -> None:
    """Raise a UserError for the first of `names` that is not in `choices`.

    Args:
        names: The values to validate.
        choices: The valid values, which the message lists.
        message_prefix: The start of the message, such as "Unknown parser".
    """
    for name in names:
        if name not in choices:
            listed_choices = format_truncated_list(choices, _MAX_LISTED_CHOICES)
            raise UserError(f"{message_prefix} {name!r}. Choose from {listed_choices}.")


def validate_range(name: str, value: int | None, minimum: int, maximum: int) -> None:
    """Raise a UserError that starts with `name` unless `value` is None or from `minimum` to `maximum`."""
    if value is not None and not minimum <= value <= maximum:
        raise UserError(f"{name} must be from {minimum:,} to {maximum:,}, got {value}.")


def map_collecting_errors(function: Callable[[Any], Any], items: Iterable[object]) -> list[Any]:
    """Return `function(item)` for all `items`.

    Raises:
        UserError: After all items were tried, if any raised one. It has one line for each such item.
    """
    results = []
    error_messages = []
    for item in items:
        try:
            results.append(function(item))
        except UserError as error:
            error_messages.append(str(error))
    if error_messages:
        raise UserError("\n".join(error_messages))
    return results
