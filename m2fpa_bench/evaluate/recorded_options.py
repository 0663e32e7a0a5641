"""The forms in which `result.json` records the options of an evaluation.

- `arguments` holds the options as they were given, so that `verify` can repeat the run.
- `command` is the equivalent command line, and `directory` is where it ran.
- `settings` holds the resolved values that tasks read while scoring: defaults filled in, lists sorted.

An *operating point* is a value at which errors are counted: an identification rank (the k of Rank-k), a false accept
rate (FAR), a false positive identification rate (FPIR), or a threshold. Rates are fractions, not percentages. A
threshold is a cosine similarity: `--threshold T` applies to all recognizers, and `--threshold NAME=T` to one.
"""

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.degrade import parse_degradations
from m2fpa_bench.evaluate.options import EvaluateOptions, get_option_declarations
from m2fpa_bench.evaluate.thresholds import ALL_RECOGNIZERS, parse_thresholds
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.kinds import Recognizer
from m2fpa_bench.results.arguments import Arguments
from m2fpa_bench.results.record import EvaluationSettings


@dataclass(frozen=True)
class Invocation:
    """How to repeat an evaluation.

    Attributes:
        arguments: Its options.
        command: The equivalent command line.
        directory: The working directory, relative to the result directory.
    """

    arguments: Arguments
    command: str
    directory: str


def list_recognizers(options: EvaluateOptions) -> list[object]:
    """Return `options.recognizers` as a list, also if a single recognizer was given."""
    recognizers = options.recognizers
    return [recognizers] if isinstance(recognizers, str | Path | Recognizer) else list(recognizers)


def _format_path_or_object(value: object) -> str:
    return os.fspath(value) if isinstance(value, str | Path) else "a Python object"


def _list_strings(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _normalize_thresholds(threshold: Any) -> list[float | str]:
    """Return any form of the option `threshold` as a list of numbers and `NAME=T` strings, spelled canonically."""
    if threshold is None:
        specifications = []
    elif isinstance(threshold, Mapping):
        specifications = [f"{name}={value}" for name, value in threshold.items()]
    elif isinstance(threshold, str) or not isinstance(threshold, Iterable):
        specifications = [threshold]
    else:
        specifications = list(threshold)
    return [
        value if name == ALL_RECOGNIZERS else f"{name}={value}"
        for name, values in parse_thresholds(specifications).items()
        for value in values
    ]


def create_arguments(options: EvaluateOptions) -> Arguments:
    """Convert `options` to JSON values, and validate their types and ranges."""
    values = {name: getattr(options, name) for name in Arguments.model_fields}
    values["prepared"] = _format_path_or_object(options.prepared)
    for name in ("model", "protocol", "threshold_from"):
        values[name] = values[name] and _format_path_or_object(values[name])
    for name in ("degrade", "quality", "perceptual"):
        values[name] = _list_strings(values[name])
    for name in ("ranks", "fars", "fpirs"):
        values[name] = list(values[name])
    values["recognizers"] = [_format_path_or_object(recognizer) for recognizer in list_recognizers(options)]
    values["pitches"] = [pitch if isinstance(pitch, str) else f"{pitch:g}" for pitch in options.pitches]
    values["threshold"] = _normalize_thresholds(options.threshold)
    return Arguments.from_user_data(values, "An argument")


def format_command(arguments: Arguments) -> str:
    """Return the shell command for `arguments`, without the options that have their default."""
    declarations = get_option_declarations()
    words = ["m2fpa-bench", "evaluate"]
    for name, value in arguments.model_dump().items():
        declaration = declarations[name]
        flag = declaration.get_flag(name)
        if declaration.is_positional:
            words.append(value)
        elif value == declaration.default:
            continue
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            for item in value if declaration.is_repeatable else [value]:
                words += [f"--{flag}", str(item)]
    return shlex.join(words)


def create_invocation(options: EvaluateOptions, arguments: Arguments) -> Invocation | None:
    """Return how to repeat the evaluation, or None if that cannot be recorded.

    No command can name a model that was given as an object, and no JSON file can hold a path that is not UTF-8.
    """
    if not all(isinstance(model, str | Path | None) for model in (options.model, *list_recognizers(options))):
        return None
    command = format_command(arguments)
    try:
        directory = os.path.relpath(Path.cwd(), Path(options.out).resolve())
        (command + directory).encode()
    except ValueError:  # It includes UnicodeError.
        return None
    return Invocation(arguments, command, Path(directory).as_posix())


def _validate_operating_points(arguments: Arguments, thresholds: Mapping[str, list[float]]) -> None:
    """Raise `UserError` if a rank or rate is out of range, or two values would get the same label in a table."""
    for rank in arguments.ranks:
        if rank < 1:
            raise UserError(f"--rank must be 1 or more, got {rank}.")
    for flag, rates in (("--far", arguments.fars), ("--fpir", arguments.fpirs)):
        for rate in rates:
            if not 0 < rate < 1:
                raise UserError(f"{flag} must lie between 0 and 1, got {rate:g}.")
    value_groups = [("--threshold", set(values)) for values in thresholds.values()]
    value_groups += [("--far", set(arguments.fars)), ("--fpir", set(arguments.fpirs))]
    for flag, values in value_groups:
        if len({f"{value:g}" for value in values}) < len(values):
            raise UserError(
                f"Tables show six digits, in which some values of {flag} are equal: "
                f"{format_truncated_list(sorted(values))}. Drop one."
            )


def create_settings(
    arguments: Arguments, protocol: Protocol, engine: Engine, perceptual_weights: Mapping[str, WeightsFile]
) -> EvaluationSettings:
    """Resolve `arguments` to the settings that tasks read.

    Only the thresholds for all recognizers are set here. Those of the form `NAME=T` need the recognizers' names, so
    `thresholds.add_recognizer_thresholds` adds them once the models are loaded.

    Args:
        arguments: The validated options.
        protocol: The protocol, with `--gallery-light` applied: the illumination, such as `above`, under which its
            gallery (enrolled) images were photographed.
        engine: The chosen device and precision.
        perceptual_weights: The weights file of each requested perceptual image metric, `lpips` or `fid`.
    """
    thresholds = parse_thresholds(arguments.threshold)
    _validate_operating_points(arguments, thresholds)
    values = arguments.model_dump(include=set(EvaluationSettings.model_fields))
    values.update(
        ranks=sorted({1, *arguments.ranks}),
        fars=sorted(set(arguments.fars), reverse=True),
        fpirs=sorted(set(arguments.fpirs), reverse=True),
        thresholds=thresholds.get(ALL_RECOGNIZERS, []),
        perceptual={metric: file.sha256 for metric, file in perceptual_weights.items()},
        gallery_light=str(protocol.gallery["light"]) if "light" in protocol.gallery else None,
        device=engine.device_type,
        precision=engine.precision,
        degradations=[str(degradation) for degradation in parse_degradations(arguments.degrade)],
    )
    return EvaluationSettings(**values)
