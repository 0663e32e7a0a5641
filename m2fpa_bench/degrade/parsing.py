"""Parsing and validation of the values of `--degrade`.

A degradation is a kind of image corruption, such as `blur`, at a level: its strength in that kind's own unit.
"""

import re
from collections.abc import Sequence

from m2fpa_bench.core.errors import UserError, validate_choices
from m2fpa_bench.degrade.degradation import Degradation
from m2fpa_bench.degrade.kinds import KINDS

_ALL_KINDS = "all"
_MAX_DEGRADATION_COUNT = 100
_NUMBER_PATTERN = re.compile(r"-?(?:\d+\.?\d*|\.\d+)")
_TOKEN_PATTERN = re.compile(r"[^\s,;]+")
# A separator before a letter starts the next kind. One before a digit only separates levels.
_KIND_SEPARATOR_PATTERN = re.compile(r"[\s,;]+(?=[a-z])")


def parse_degradations(option_values: str | Sequence[str]) -> list[Degradation]:
    """Parse values such as `blur`, `blur=1,2.5`, `jpeg,noise=9` and `all`.

    A kind without levels gets its default levels.

    Returns:
        The distinct degradations, in the order of `KINDS`, and mildest first within a kind.

    Raises:
        UserError: If a kind or a level is invalid, or there are too many levels.
    """
    if isinstance(option_values, str):
        option_values = [option_values]
    degradations: set[Degradation] = set()
    for option_value in option_values:
        for specification in _KIND_SEPARATOR_PATTERN.split(option_value.strip().lower()):
            degradations.update(_parse_specification(specification))
    if len(degradations) > _MAX_DEGRADATION_COUNT:
        raise UserError(
            f"--degrade takes at most {_MAX_DEGRADATION_COUNT} levels in all, got {len(degradations):,}. "
            "Divide them among several runs."
        )
    kind_order = list(KINDS)
    return sorted(degradations, key=lambda degradation: (kind_order.index(degradation.name), degradation.severity))


def _parse_specification(specification: str) -> list[Degradation]:
    """Parse `KIND`, `KIND=LEVELS` or `all`."""
    name, equals_sign, levels_text = specification.partition("=")
    name = name.strip()
    if equals_sign:
        validate_choices([name], list(KINDS), "Unknown degradation")
        return [Degradation(name, level) for level in _parse_levels(name, levels_text.strip())]
    validate_choices([name], [*KINDS, _ALL_KINDS], "Unknown degradation")
    kind_names = list(KINDS) if name == _ALL_KINDS else [name]
    return [Degradation(kind_name, level) for kind_name in kind_names for level in KINDS[kind_name].default_levels]


def _parse_levels(name: str, levels_text: str) -> list[float]:
    """Parse and validate a list of levels of the kind `name`."""
    kind = KINDS[name]
    tokens = _TOKEN_PATTERN.findall(levels_text)
    if not tokens or not all(_NUMBER_PATTERN.fullmatch(token) for token in tokens):
        example = ",".join(map(str, kind.default_levels))
        raise UserError(f"Write the levels of {name} as numbers, like {name}={example}; got {levels_text!r}.")
    # Levels are rounded to the digits that a label keeps, so that a label parses to the same level.
    levels = [float(f"{float(token):g}") for token in tokens]
    min_level, max_level = kind.level_range
    if not all(min_level <= level <= max_level for level in levels):
        raise UserError(
            f"A level of {name} ({kind.unit}) must be from {min_level:g} to {max_level:g}, got {levels_text}."
        )
    if kind.has_integer_levels and any(level % 1 for level in levels):
        raise UserError(f"A level of {name} ({kind.unit}) must be a whole number, got {levels_text}.")
    return levels
