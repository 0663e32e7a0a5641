"""Parsing and formatting of a model's declaration on the command line.

A declaration describes the input that a network expects. It is a list of settings after the model's name or file, as in
`net.onnx,size=112,channels=rgb,range=-1:1`. Once parsed, it is a dict of arguments for `Model`.

`range` is the values of black and white. `crop` names the region of the aligned face that the network gets, and
`template` defines that region by five landmark positions instead. `mirror` adds the mirror image's embedding. `needs`
names the inputs besides the images, `output` selects one of several outputs, and `angles` is a pose estimator's
convention. `like` copies the declaration of a published model, one whose record ships with this package.
"""

import re
from pathlib import Path
from typing import Any

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.rotations import ANGLE_CONVENTIONS
from m2fpa_bench.core.weights import PUBLISHED_MODELS

# The declaration of each published recognizer, by its name.
PUBLISHED_DECLARATIONS = {name: dict(record.input) for name, record in PUBLISHED_MODELS.items() if record.input}
_BOOLEAN_WORDS = {"yes": True, "true": True, "no": False, "false": False}
# A number that is not part of a word, so that a heading such as `x1` does not match.
_NUMBER_PATTERN = re.compile(r"(?<![\w.])[+-]?\d+\.?\d*(?:e[+-]?\d+)?", re.IGNORECASE)
_TEMPLATE_COORDINATE_COUNT = 10


def _parse_numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(":")]


def _parse_size(text: str) -> int | list[int]:
    """Parse a side such as `112`, or a height and a width such as `112x96`."""
    sides = [int(side) for side in re.split("[x\N{MULTIPLICATION SIGN}]", text)]
    return sides[0] if len(sides) == 1 else sides


def _read_lines(file_name: str) -> list[str]:
    """Return the stripped lines of a text file, without empty lines and `#` comments."""
    from m2fpa_bench.core.text import read_list_lines

    return [line for _, line in read_list_lines(Path(file_name).expanduser())]


def _parse_template(value: str) -> list[float]:
    """Return the coordinates of five landmarks. `value` is numbers with colons between them, or a text file's name."""
    if re.fullmatch(r"[\d\s.:+-]+", value):
        return _parse_numbers(value)
    coordinates = [float(number) for line in _read_lines(value) for number in _NUMBER_PATTERN.findall(line)]
    if len(coordinates) != _TEMPLATE_COORDINATE_COUNT:
        raise UserError(
            f"{value} holds {len(coordinates)} numbers. A template is x and y of five points, with decimal points."
        )
    return coordinates


def _read_training_subjects(file_name: str) -> list[str]:
    subjects = {line.strip('"') for line in _read_lines(file_name)}
    if not subjects:
        raise UserError(f"{file_name} lists no training subjects. Write one dataset/id on each line.")
    return sorted(subjects)


def _parse_value(key: str, value: str) -> Any:
    """Return the value of the setting `key`. Raise a KeyError or a ValueError if either is invalid."""
    lowercase_value = value.strip().lower()
    match key:
        case "like":
            return PUBLISHED_DECLARATIONS[lowercase_value]
        case "size":
            return _parse_size(lowercase_value)
        case "channels":
            return lowercase_value.replace("gray", "grey")
        case "range" | "mean" | "std":
            return _parse_numbers(value)
        case "crop":
            return lowercase_value
        case "angles" if lowercase_value in ANGLE_CONVENTIONS:
            return lowercase_value
        case "template":
            return _parse_template(value)
        case "mirror":
            return _BOOLEAN_WORDS[lowercase_value]
        case "needs":
            return lowercase_value.split(":")
        case "output":
            return int(value) if lowercase_value.isdecimal() else value.strip()
        case "trained-on":
            return _read_training_subjects(value)
    raise KeyError(key)


def parse_setting(key: str, value: str) -> dict[str, Any]:
    """Parse one `key=value` setting into a dict with one entry.

    The entry is an argument of `Model`, except for `like`, whose value is a published model's whole declaration.
    """
    key = key.lower().replace("_", "-")
    try:
        return {key.replace("-", "_"): _parse_value(key, value)}
    except (KeyError, ValueError):
        raise UserError(
            f"Cannot use {key}={value}. A declaration looks like size=112 (or 112x96),channels=rgb,range=-1:1. Its "
            "other keys are mean=R:G:B, std=R:G:B, crop=NAME, template=FILE, mirror=yes|no, needs=pose:landmarks, "
            f"output=NAME, angles=aflw, trained-on=FILE, and like=NAME with one of {', '.join(PUBLISHED_DECLARATIONS)}."
        ) from None


def _format_value(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        separator = "x" if key == "size" else ":"
        return separator.join(_format_value(key, element) for element in value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_declaration(declaration: dict[str, Any]) -> str:
    """Return a parsed declaration in the command line's syntax, such as `channels=rgb,range=-1:1`."""
    return ",".join(f"{key}={_format_value(key, value)}" for key, value in declaration.items())
