"""Reading the results that `compare` is given, and grouping them into named methods.

A method (`SeedGroup`) is one result, or several that differ only in their training seeds. The user may form such a
group explicitly, as `NAME=A,B,C`. Other results are grouped automatically, if their records (`result.json`) differ only
in the seeds.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.results.comparison.seeds import SeedGroup
from m2fpa_bench.results.record import Summary
from m2fpa_bench.results.result import Result

# A loaded result, or its directory.
ResultSource = Result | str | Path
# Arguments of the form `[NAME=]RESULTS[,RESULTS...]`, or each method's results by its name.
ResultsArgument = Sequence[str | Path] | Mapping[str, ResultSource | Sequence[ResultSource]]

# The number that `_name_results` puts before a name, or a seed at its end, as in `gan-1`, `gan_s1` or `gan-seed1`.
_NUMBERING_PATTERN = re.compile(r"^\d+:|[ _.-]*(?:seed|(?<![a-z])s)?[ _.-]*\d+$")
_BEST_CHECKPOINT_FILE = "best.pt"


def load_methods(results: ResultsArgument, requires_two_methods: bool) -> list[SeedGroup]:
    """Read `results` and group them into methods with distinct names. A mapping's groups are kept as they are.

    Args:
        results: The argument `results` of `compare`.
        requires_two_methods: Whether to skip the automatic grouping if it would leave only one method.

    Raises:
        UserError: There is no result, a result is unreadable, or the user gave two methods the same name.
    """
    listed_methods = _read_mapping(results) if isinstance(results, Mapping) else _read_arguments(results)
    if not listed_methods or not all(method.results_by_name for method in listed_methods):
        raise UserError("Name at least one result.")
    if isinstance(results, Mapping):
        return listed_methods
    methods = _merge_seeds(listed_methods)
    if requires_two_methods and len(methods) == 1:
        methods = listed_methods
    return _deduplicate_names(methods)


def _read_result(source: ResultSource) -> Result:
    """Return the result of the undegraded images, which holds those of `--degrade` in its attribute `degraded`."""
    result = source if isinstance(source, Result) else Result.read(Path(source))
    return result.clean


def _read_mapping(sources_by_name: Mapping[str, ResultSource | Sequence[ResultSource]]) -> list[SeedGroup]:
    """Return one method for each item. Several results of a method are named by their numbers, as `mine 1`."""
    methods = []
    for name, value in sources_by_name.items():
        sources = [value] if isinstance(value, Result | str | Path) else value
        results_by_name = {}
        for number, source in enumerate(sources, 1):
            result_name = f"{name} {number}" if len(sources) > 1 else name
            results_by_name[result_name] = _read_result(source)
        methods.append(SeedGroup(name, results_by_name))
    return methods


def _parse_argument(argument: str | Path) -> tuple[str, list[Path]]:
    """Split `[NAME=]RESULTS[,RESULTS...]` into the name, which may be empty, and the paths.

    The path of an existing directory is never split, even if it contains `=` or `,`.
    """
    if isinstance(argument, Path) or os.path.isdir(argument):
        return "", [Path(argument)]
    name = ""
    path_list = argument
    first_item = argument.split(",")[0]
    if "=" in first_item and not os.path.isdir(first_item):
        name, path_list = argument.split("=", 1)
    paths = [path_list] if os.path.isdir(path_list) else [path.strip() for path in path_list.split(",") if path.strip()]
    if not paths:
        raise UserError(f"{argument!r} names no result. Write RESULTS, or NAME=RESULTS,RESULTS.")
    return name.strip(), [Path(path).expanduser() for path in paths]


def _name_results(paths: Sequence[Path]) -> list[str]:
    """Return the directories' names if they are distinct, and otherwise their parents' names with numbers."""
    names = [path.resolve().name for path in paths]
    if len(set(names)) == len(names):
        return names
    return [f"{number}:{path.resolve().parent.name}" for number, path in enumerate(paths, 1)]


def _read_arguments(arguments: Sequence[str | Path]) -> list[SeedGroup]:
    """Return one method for each argument of the form `[NAME=]RESULTS[,RESULTS...]`."""
    if isinstance(arguments, str | Path):
        arguments = [arguments]
    parsed_arguments = [_parse_argument(argument) for argument in arguments]
    result_names = iter(_name_results([path for _, paths in parsed_arguments for path in paths]))
    methods = []
    for name, paths in parsed_arguments:
        if len({path.resolve() for path in paths}) < len(paths):
            raise UserError(
                f"One result is given twice among {format_truncated_list(paths)}, and would count as two seeds."
            )
        results_by_name = {next(result_names): _read_result(path) for path in paths}
        method_name = name or _derive_method_name(results_by_name)
        methods.append(SeedGroup(method_name, results_by_name, is_named_by_user=bool(name)))
    return methods


def _get_training_method(summary: Summary) -> str:
    """Return the training method of the first model that has a training record, or an empty string."""
    return next((model.training.method for model in summary.models if model.training), "")


def _derive_method_name(results_by_name: Mapping[str, Result]) -> str:
    """Name a method after its results: `gan-1` and `gan-2` give `gan`. Otherwise use their training method."""
    first_name = next(iter(results_by_name))
    if len(results_by_name) == 1:
        return first_name
    stems = {_NUMBERING_PATTERN.sub("", name) for name in results_by_name}
    training_methods = {_get_training_method(result.summary) for result in results_by_name.values()}
    for candidate_names in (stems, training_methods):
        if len(candidate_names) == 1 and "" not in candidate_names:
            return candidate_names.pop()
    return f"{first_name} and {len(results_by_name) - 1} more"


def _compute_configuration_key(summary: Summary) -> str:
    """Return a key of everything that determines a result, apart from its seeds."""
    model_keys = []
    for record in summary.models:
        # Each run reaches its best checkpoint at a different step.
        excluded_fields = {"seed", "step"} if record.source == _BEST_CHECKPOINT_FILE else {"seed"}
        training = record.training and record.training.model_dump(exclude=excluded_fields)
        model_keys.append((training or record.sha256 or record.name, record.code, record.input, record.trained_on))
    return str((summary.task, summary.data.crops_hash, summary.settings.model_dump(exclude={"seed"}), model_keys))


def _get_seeds(summary: Summary) -> tuple[int, ...]:
    """Return the seed of the evaluation, and then that of each trained model."""
    return (summary.settings.seed, *(model.training.seed for model in summary.models if model.training))


def _merge_seeds(methods: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Merge the methods that have the same configuration and different seeds. The user's groups are keyed by name."""
    # Each cluster is its key and its members by their seeds. A repeated seed starts another cluster of the same key.
    clusters: list[tuple[str, dict[tuple[int, ...], SeedGroup]]] = []
    for method in methods:
        summary = method.results[0].summary
        is_user_group = method.is_named_by_user or len(method.results_by_name) > 1
        key = method.name if is_user_group else _compute_configuration_key(summary)
        seeds = _get_seeds(summary)
        for cluster_key, members in clusters:
            if cluster_key == key and seeds not in members:
                members[seeds] = method
                break
        else:
            clusters.append((key, {seeds: method}))
    return [_merge_methods(list(members.values())) for _, members in clusters]


def _merge_methods(methods: Sequence[SeedGroup]) -> SeedGroup:
    if len(methods) == 1:
        return methods[0]
    results_by_name = {name: result for method in methods for name, result in method.results_by_name.items()}
    return SeedGroup(_derive_method_name(results_by_name), results_by_name)


def _deduplicate_names(methods: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Rename each method whose derived name is a duplicate to `FIRST_RESULT (POSITION)`, with positions from 1."""
    methods_by_name: dict[str, SeedGroup] = {}
    for method in methods:
        name = method.name
        if name in methods_by_name:
            if method.is_named_by_user:
                raise UserError(f"Two methods are called {name}. List its results together, as {name}=A,B.")
            first_result_name = next(iter(method.results_by_name))
            name = f"{first_result_name} ({len(methods_by_name) + 1})"
        methods_by_name[name] = replace(method, name=name)
    return list(methods_by_name.values())
