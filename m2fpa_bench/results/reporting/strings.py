"""String helpers for reports. They make a user's text safe for a terminal or a file name."""

import re
import textwrap

TERMINAL_WIDTH = 80
_MAX_FILE_NAME_LENGTH = 120
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def replace_control_characters(text: object) -> str:
    """Return `text` as a string with a space for each control character, such as a line break or a terminal escape."""
    return _CONTROL_CHARACTER_PATTERN.sub(" ", str(text))


def wrap_text(text: str) -> str:
    """Wrap `text` as one paragraph to `TERMINAL_WIDTH`, with a hanging indent and without control characters."""
    return textwrap.fill(
        replace_control_characters(text), TERMINAL_WIDTH, subsequent_indent="  ", break_on_hyphens=False
    )


def to_file_name(text: str) -> str:
    """Return `text` with a hyphen for each run of characters that are unsafe in a file name, and of limited length."""
    return re.sub(r"[^\w.+-]+", "-", text)[:_MAX_FILE_NAME_LENGTH]
