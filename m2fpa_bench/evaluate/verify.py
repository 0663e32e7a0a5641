"""The command `verify`: repeat the evaluation that a result records, and check that the two results agree.

The recorded paths are looked up relative to the directory in which the evaluation ran, and the user can override each.

A *prepared set* is the dataset of aligned faces that `prepare` writes. A model's *declaration* is the `key=value`
settings after its file name. A result *names code* if a model or the task is given as `module:attribute`, which would
be imported and run.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.plugins import is_import_path, validate_code_allowed
from m2fpa_bench.core.user_directories import CACHE_ENVIRONMENT_VARIABLE
from m2fpa_bench.dataset.protocol import load_builtin_protocols, load_protocol
from m2fpa_bench.evaluate.options import EvaluateOptions
from m2fpa_bench.evaluate.run import run_evaluation
from m2fpa_bench.models.loading.spec import ModelArgument, is_installed_model
from m2fpa_bench.results import result_directory
from m2fpa_bench.results.arguments import Arguments
from m2fpa_bench.results.comparison import agreement
from m2fpa_bench.results.record import ModelRecord, Summary
from m2fpa_bench.results.result import Result
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.store.manifest import load_complete_manifest

_OVERRIDE_HINT = "--prepared, --model, --recognizer NAME=FILE and --protocol say where its files are on this machine."
# The keys of a model's declaration (`FILE,key=value`) whose values are paths.
_PATH_DECLARATION_KEYS = ("template", "trained-on", "trained_on")


@dataclass(frozen=True)
class ResultVerification:
    """The outcome of `verify`.

    Attributes:
        agrees: Whether the inputs are the same, and all metric values agree within the tolerance for the
            floating-point precision of the runs.
        reasons: Sentences that say how close the metric values are, or what differs.
    """

    agrees: bool
    reasons: list[str]

    def format_text(self) -> str:
        """Return the conclusion and the reasons, one per line."""
        conclusion = "Verified: the figures agree." if self.agrees else "Not verified."
        return "\n".join([conclusion, *self.reasons])


class _InputMismatchError(Exception):
    """The data or the models are not the recorded ones. Its arguments are the differences, as sentences."""


@dataclass(frozen=True)
class _PathResolver:
    """Resolves recorded paths against `directory`, where the evaluation ran, or else against the current directory."""

    directory: Path

    def resolve_path(self, recorded_path: str) -> str:
        """Return `recorded_path` under `directory` if it exists there, and unchanged otherwise."""
        candidate = self.directory / Path(recorded_path).expanduser()
        return os.path.normpath(candidate) if recorded_path and os.path.exists(candidate) else recorded_path

    def resolve_protocol(self, name_or_path: str) -> str:
        """Resolve a protocol's file, and leave the name of a built-in protocol unchanged."""
        return name_or_path if name_or_path.lower() in load_builtin_protocols() else self.resolve_path(name_or_path)

    def resolve_perceptual_metric(self, specification: str) -> str:
        """Resolve the file in `NAME[=FILE]`."""
        name, separator, path = specification.partition("=")
        return name + separator + self.resolve_path(path)

    def resolve_model(self, specification: str, override: str | Path | None) -> str:
        """Resolve the files in a model's `[NAME=]SOURCE[,key=value]...`.

        An `override` in the same form replaces the source, and those keys of the declaration that it repeats.
        """
        recorded = ModelArgument.parse(specification, lambda text: os.path.exists(self.resolve_path(text)))
        declaration = {
            key: self.resolve_path(value) if key in _PATH_DECLARATION_KEYS else value
            for key, value in recorded.declared.items()
        }
        if override is not None:
            new = ModelArgument.parse(str(override))
            return str(ModelArgument(recorded.name or new.name, new.source, declaration | new.declared))
        source_path = self.resolve_path(recorded.source)
        is_name = is_import_path(recorded.source) or (
            is_installed_model(recorded.source) and not os.path.isfile(source_path)
        )
        return str(replace(recorded, source=recorded.source if is_name else source_path, declared=declaration))


def _match_recognizer_overrides(
    overrides: Sequence[str | Path], records: Sequence[ModelRecord]
) -> list[str | Path | None]:
    """Return the override that names each of `records`, or None. That of a single recognizer needs no name."""
    matched_overrides: list[str | Path | None] = [None] * len(records)
    for override in overrides:
        name = ModelArgument.parse(str(override)).name.casefold()
        indices = [
            index
            for index, record in enumerate(records)
            if name in (record.name.casefold(), record.display_name.casefold())
        ]
        if not indices and (name or len(records) > 1):
            names = format_truncated_list(record.display_name for record in records)
            raise UserError(f"Write --recognizer NAME=FILE with one of the result's recognizers: {names}.")
        matched_overrides[indices[0] if indices else 0] = override
    return matched_overrides


def _resolve_arguments(
    summary: Summary,
    resolver: _PathResolver,
    prepared: str | Path | None,
    model: str | Path | None,
    recognizers: Sequence[str | Path],
    protocol: str | Path | None,
) -> Arguments:
    """Return the arguments in `summary` with their paths resolved, or replaced by the last four parameters."""
    recorded = summary.arguments
    if recorded is None:
        raise UserError(
            "This result records no command: a model was a Python object, or an earlier release made it. Run "
            "`evaluate` again with the models as files or as module:callable."
        )
    if model and not recorded.model:
        raise UserError("This result was made without a --model, so leave that out.")
    recognizer_specifications = recorded.recognizers
    if recognizers and not recognizer_specifications:
        # The protocol chose the recognizers. They are spelled out, so that they can be overridden.
        recognizer_specifications = tuple(record.name for record in summary.recognizers)
    recognizer_overrides = _match_recognizer_overrides(recognizers, summary.recognizers)
    recorded_protocol = recorded.protocol and resolver.resolve_protocol(recorded.protocol)
    return recorded.model_copy(
        update={
            "prepared": str(prepared or resolver.resolve_path(recorded.prepared)),
            "protocol": str(protocol) if protocol else recorded_protocol,
            "model": recorded.model and resolver.resolve_model(recorded.model, model),
            "threshold_from": None,  # The result records the thresholds that it applied.
            "recognizers": tuple(map(resolver.resolve_model, recognizer_specifications, recognizer_overrides)),
            "perceptual": tuple(map(resolver.resolve_perceptual_metric, recorded.perceptual)),
        }
    )


def _validate_code_allowed(arguments: Arguments) -> None:
    """Raise `UserError` if `arguments` name code without `allow_code`.

    `evaluate` runs any code that its arguments name, because its user wrote them. Here they come from a file.
    """
    protocol = load_protocol(arguments.protocol, load_complete_manifest(Path(arguments.prepared)).layout)
    models = [arguments.model or "", *(arguments.recognizers or protocol.recognizers)]
    sources = [arguments.task or "", *(ModelArgument.parse(model).source for model in models)]
    for source in filter(is_import_path, sources):
        validate_code_allowed("this result", f"the code {source}", arguments.allow_code)


@contextmanager
def _isolate_evaluation(module_directory: Path | None) -> Iterator[Path]:
    """Yield a temporary result directory, while the cache is empty and `module_directory` is on the import path.

    It changes `os.environ` and `sys.path` for the whole process, and restores them on exit.
    """
    previous_cache = os.environ.get(CACHE_ENVIRONMENT_VARIABLE)
    previous_import_path = list(sys.path)
    with tempfile.TemporaryDirectory(prefix="m2fpa-verify-") as temporary_directory:
        os.environ[CACHE_ENVIRONMENT_VARIABLE] = os.path.join(temporary_directory, "cache")
        if module_directory:
            sys.path.append(str(module_directory))
        try:
            yield Path(temporary_directory, "results")
        finally:
            sys.path[:] = previous_import_path
            if previous_cache is None:
                del os.environ[CACHE_ENVIRONMENT_VARIABLE]
            else:
                os.environ[CACHE_ENVIRONMENT_VARIABLE] = previous_cache


def _find_modified_files(directory: Path, summary: Summary) -> list[str]:
    """Return the names of the result's files whose hash is not the recorded one. A deleted file does not count."""
    # A name with a directory part is skipped, so that no file outside `directory` is read.
    names = [name for name in summary.files if name == Path(name).name and (directory / name).exists()]
    return [name for name in names if not result_directory.is_intact(directory, summary, name)]


def _validate_same_inputs(expected: Summary, actual: Summary) -> None:
    differences = list(agreement.find_input_differences(expected, actual))
    if differences:
        raise _InputMismatchError(*differences)


def _repeat_evaluation(summary: Summary, arguments: Arguments, working_directory: Path) -> Result:
    """Evaluate `arguments` with an empty cache, and return the result.

    Raises:
        _InputMismatchError: If the data or the models are not those of `summary`.
    """
    _validate_code_allowed(arguments)
    # `own_thresholds` are the decision thresholds that apply to one recognizer only, including imported ones.
    thresholds = [summary.settings.own_thresholds.get(record.name, {}) for record in summary.recognizers]
    with _isolate_evaluation(working_directory if arguments.allow_code else None) as output_directory:
        options = EvaluateOptions(out=output_directory, **arguments.model_dump())
        run_evaluation(options, lambda inputs: _validate_same_inputs(summary, inputs), thresholds)
        result = Result.read(output_directory)
    # The hash of a directory of generated images is known only after inference.
    _validate_same_inputs(summary, result.summary)
    return result


def verify(
    results: str | Path = "results",
    *,
    prepared: str | Path | None = None,
    model: str | Path | None = None,
    recognizers: Sequence[str | Path] = (),
    protocol: str | Path | None = None,
    allow_code: bool = False,
    device: str | None = None,
) -> ResultVerification:
    """Run a result's `evaluate` again, in a temporary directory with an empty cache, and compare the metric values.

    Args:
        results: The result directory. Nothing in it changes.
        prepared: The prepared set's directory, if it is not at the recorded path.
        model: The same for the file of `--model`.
        recognizers: The same for recognizers, each as `NAME=FILE`.
        protocol: The same for the protocol's file.
        allow_code: Whether to run the code that the result names. The value that the result records is ignored.
        device: `cpu`, `cuda` or `cuda:N`. The default is the fastest one available.
    """
    directory = Path(results)
    summary = Summary.read(directory)
    if RankInfo.from_environment().world_size > 1:
        raise UserError("Run `verify` as one process, without torchrun.")
    modified_files = _find_modified_files(directory, summary)
    if modified_files:
        reason = f"These files were changed after `evaluate` wrote them: {format_truncated_list(modified_files)}."
        return ResultVerification(False, [reason])
    recorded_result = Result.read(directory)

    resolver = _PathResolver(directory.resolve() / (summary.directory or "."))
    recognizer_overrides = [recognizers] if isinstance(recognizers, str | Path) else recognizers
    arguments = _resolve_arguments(summary, resolver, prepared, model, recognizer_overrides, protocol)
    device = resolve_device(device)
    # Another kind of device keeps its own default precision, and the tolerance is that of the lower of the two.
    precision = summary.settings.precision if device.startswith(summary.settings.device) else arguments.precision
    arguments = arguments.model_copy(update={"allow_code": allow_code, "device": device, "precision": precision})
    try:
        repeated_result = _repeat_evaluation(summary, arguments, resolver.directory)
    except _InputMismatchError as mismatch:
        return ResultVerification(False, list(mismatch.args))
    except UserError as error:
        raise UserError(f"{error}\nThe result's command was: {summary.command}\n{_OVERRIDE_HINT}") from None
    return ResultVerification(*agreement.check_result_agreement(recorded_result, repeated_result))
