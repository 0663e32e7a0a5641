"""The settings (hyperparameters) of a training method, and their text form on the command line.

A dotted key names a setting at any depth, as in `--set augmentation.mirror=0.5`.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from itertools import batched
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from m2fpa_bench.core import limits
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.records import StrictModel
from m2fpa_bench.training.augment import Augmentation

_KEYWORD_VALUES = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
    "none": None,
    "null": None,
}
# Matches `,name=`, and captures the name. Other commas belong to a value.
_ARGUMENT_NAME_PATTERN = r",\s*([A-Za-z_][\w-]*)\s*="


class Settings(StrictModel):
    """The settings of every method. A method may subclass this, to add settings or to change the defaults.

    Attributes:
        batch: The batch size: the number of images in a step, summed over all training processes.
        rate: The peak learning rate.
        steps: The length of the learning rate schedule, in training steps.
        ema: The decay of an exponential moving average of the weights, or 0 for none.
        augmentation: The data augmentation.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    batch: int = 16
    rate: float = 1e-3
    steps: int = 1000
    ema: float = 0
    augmentation: Augmentation = Augmentation()

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        """Check the bounds here, because a subclass that changes a default would drop the bounds of a `Field`."""
        for name, maximum in (("batch", limits.MAX_TRAINING_BATCH_SIZE), ("steps", limits.MAX_TRAINING_STEPS)):
            value = getattr(self, name)
            if not 1 <= value <= maximum:
                raise ValueError(f"{name} must be from 1 to {maximum:,}, got {value:,}")
        if self.rate < 0:
            raise ValueError(f"rate must be 0 or more, got {self.rate}")
        if not 0 <= self.ema < 1:
            raise ValueError(f"ema must be a decay below 1, such as 0.999, or 0 for no average, got {self.ema}")
        return self


def _parse_literal(text: str) -> Any:
    """Parse a number, a list, a boolean or `none`. Any other text is returned without surrounding whitespace."""
    text = text.strip()
    if text.lower() in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text.lower()]
    try:
        # The round trip turns tuples into lists, and rejects what `run.json` could not store.
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of the nested mappings or pydantic models in `values`."""
    for key, value in values.items():
        plain_value = value.model_dump() if isinstance(value, BaseModel) else value
        if isinstance(plain_value, Mapping) and plain_value:
            yield from flatten_settings(plain_value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", plain_value


def normalize_key(key: str) -> str:
    """Return `key` in lower case, without surrounding whitespace, and with underscores for hyphens."""
    return key.strip().lower().replace("-", "_")


def _list_candidate_values(current_value: Any, override: Any) -> list[Any]:
    """Return the values that `override` may stand for. The first has the type of `current_value`, where possible."""
    if not isinstance(override, str):
        return [override]
    literal = _parse_literal(override)
    text_items = [item.strip() for item in re.split("[,:]", override.strip("[]() ")) if item.strip()]
    list_candidates = [[_parse_literal(item) for item in text_items], text_items]
    if isinstance(current_value, list | tuple):
        return [literal, *list_candidates] if isinstance(literal, list) else [*list_candidates, literal]
    if isinstance(current_value, str) and literal is not None:
        return [override, literal, *list_candidates]
    return [literal, override, *list_candidates]


def _locate_leaves(values: dict[Any, Any], prefix: str = "") -> dict[str, tuple[dict[Any, Any], Any]]:
    """Map the normalised dotted key of each leaf to the dictionary that contains it and its key there."""
    locations: dict[str, tuple[dict[Any, Any], Any]] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            locations |= _locate_leaves(value, f"{prefix}{key}.")
        else:
            locations[normalize_key(f"{prefix}{key}")] = (values, key)
    return locations


def _is_valid(settings_class: type[Settings], values: dict[str, Any]) -> bool:
    try:
        settings_class.model_validate(values)
    except ValidationError:
        return False
    return True


def apply_overrides[S: Settings](settings: S, overrides: Mapping[str, Any]) -> S:
    """Return a copy of `settings` with `overrides`, which maps dotted keys to values or to their text.

    The keys must have passed `normalize_key`. Text is tried as a literal, a string and a list, and the first reading
    that the settings accept is used.

    Raises:
        UserError: If a key is unknown or a value is invalid.
    """
    values = settings.model_dump()
    locations = _locate_leaves(values)
    for dotted_key, override in overrides.items():
        if dotted_key not in locations:
            raise UserError(f"This method has no setting {dotted_key!r}. Its keys are {', '.join(locations)}.")
        parent, key = locations[dotted_key]
        candidates = _list_candidate_values(parent[key], override)
        for candidate in candidates:
            parent[key] = candidate
            if _is_valid(type(settings), values):
                break
        else:
            parent[key] = candidates[0]  # No candidate is valid, and the first gives the clearest error.
    return settings.from_user_data(values, "A setting")


def _format_value(value: Any) -> str:
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return ",".join(map(_format_value, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def format_settings(settings: Settings) -> list[str]:
    """Return a `key=value` line for each setting, in the form that `--set` accepts."""
    return [f"{key}={_format_value(value)}" for key, value in flatten_settings(settings.model_dump(mode="json"))]


def parse_source_and_arguments(text: str) -> tuple[str, dict[str, Any]]:
    """Split `module:build,skip=false` into `module:build` and the keyword arguments `{"skip": False}`."""
    source, *names_and_values = re.split(_ARGUMENT_NAME_PATTERN, text)
    arguments = {name.replace("-", "_"): _parse_literal(value) for name, value in batched(names_and_values, 2)}
    return source.strip(), arguments
