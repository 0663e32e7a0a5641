"""`SeedGroup`: the results of one method, with one result for each training seed.

In `compare`, a method is one result or a group of results that differ only in their seeds. `Result.methods` is another
concept: it maps each (recognizer, scoring) key, here called a row, to its table of probes. The scoring says which
images' embeddings were compared, such as `original` or `fused`. A degradation is a change to the probes, such as
`blur=2`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Severity
from m2fpa_bench.core.diagnostics import filter_by_severity, remove_duplicates
from m2fpa_bench.core.errors import UserError, format_truncated_list, validate_choices
from m2fpa_bench.results.record import Summary
from m2fpa_bench.results.result import METHOD_COLUMNS, Result
from m2fpa_bench.results.scoring import Scoring

# These columns identify a row of `Result.statistics`.
_STATISTIC_KEY_COLUMNS = [*METHOD_COLUMNS, "by", "group", "metric"]
# A smaller standard deviation over seeds is rounding error.
_MIN_DEVIATION = 1e-9


@dataclass(frozen=True, eq=False)
class SeedGroup:
    """One method of a comparison.

    Attributes:
        name: The method's name.
        results_by_name: One result for each seed, by the result's name.
        is_named_by_user: Whether the user chose `name`, as in `NAME=RESULTS`.
    """

    name: str
    results_by_name: Mapping[str, Result]
    is_named_by_user: bool = False

    @cached_property
    def results(self) -> list[Result]:
        """The results, all with the recognizer names of the first."""
        first, *others = self.results_by_name.values()
        return [first, *(_match_recognizer_names(result, first, self.name) for result in others)]

    @cached_property
    def pooled_result(self) -> Result:
        """One result that represents all seeds in tables and charts.

        Its statistics are the seeds' means, with the column `deviation`. Its probes are those of all seeds, except in
        rows that the seed does not affect. Its `extras`, from which curves are drawn, are the first seed's, except that
        `frontality` (how frontal the generated faces are) has all seeds' rows.
        """
        first = self.results[0]
        if len(self.results) == 1:
            return replace(first, summary=self._merge_summaries()) if self.is_named_by_user else first
        statistics, varying_rows = _average_statistics(self.results)
        probe_tables = []
        for row in first.methods:
            results = self.results if row in varying_rows else [first]
            probe_tables += [result.methods[row] for result in results]
        extras = dict(first.extras)
        if all("frontality" in result.extras for result in self.results):
            extras["frontality"] = pd.concat(result.extras["frontality"] for result in self.results)
        degraded = {label: group.pooled_result for label, group in self.degraded.items()}
        return Result(self._merge_summaries(), pd.concat(probe_tables), statistics, extras, degraded=degraded)

    @cached_property
    def degraded(self) -> dict[str, "SeedGroup"]:
        """The same method under each degradation that all its results have, by the degradation's label."""
        groups = {}
        for label in self.results[0].degraded:
            if all(label in result.degraded for result in self.results):
                degraded_results = {name: result.degraded[label] for name, result in self.results_by_name.items()}
                groups[label] = replace(self, results_by_name=degraded_results)
        return groups

    def _merge_summaries(self) -> Summary:
        """Return the first seed's record with all seeds' warnings.

        `name` becomes the label of the frontalizer or, without one, of a sole recognizer whose name differs among the
        seeds.
        """
        summaries = [result.summary for result in self.results_by_name.values()]
        diagnostics = list(summaries[0].diagnostics)
        for summary in summaries[1:]:
            diagnostics += filter_by_severity(summary.diagnostics, Severity.WARNING)
        diagnostics = remove_duplicates(diagnostic.rename_frontalizer(self.name) for diagnostic in diagnostics)
        merged = summaries[0].with_diagnostics(diagnostics)
        if merged.frontalizer:
            frontalizer = merged.frontalizer.model_copy(update={"label": self.name})
            return merged.model_copy(update={"frontalizer": frontalizer})
        recognizer_names = {summary.recognizers[0].display_name for summary in summaries}
        if len(merged.recognizers) == 1 and len(recognizer_names) > 1:
            recognizer = merged.recognizers[0].model_copy(update={"label": self.name})
            return merged.model_copy(update={"recognizers": [recognizer]})
        return merged

    def select_scorings(self, scorings: Sequence[str]) -> "SeedGroup":
        """Return a copy whose results have only the rows of `scorings`."""
        results_by_name = {
            name: _transform_tables(result, lambda table: table[table.scoring.isin(scorings)])
            for name, result in self.results_by_name.items()
        }
        return replace(self, results_by_name=results_by_name)


def _transform_tables(result: Result, transform: Callable[[pd.DataFrame], pd.DataFrame]) -> Result:
    """Return a copy of `result` with `transform` applied to each table that has a recognizer and a scoring."""
    extras = {
        name: transform(table) if set(METHOD_COLUMNS) <= set(table) else table for name, table in result.extras.items()
    }
    degraded = {label: _transform_tables(degraded, transform) for label, degraded in result.degraded.items()}
    return replace(
        result,
        probes=transform(result.probes),
        statistics=transform(result.statistics),
        extras=extras,
        degraded=degraded,
    )


def _rename_recognizers(result: Result, new_names: Mapping[str, str]) -> Result:
    """Return a copy of `result` in which each recognizer has the name `new_names[its old name]`."""
    summary = result.summary
    records = [record.model_copy(update={"name": new_names[record.name]}) for record in summary.recognizers]
    thresholds = {new_names[name]: values for name, values in summary.settings.own_thresholds.items()}
    settings = summary.settings.model_copy(update={"own_thresholds": thresholds})
    result = _transform_tables(result, lambda table: table.assign(recognizer=table.recognizer.map(new_names)))
    return replace(result, summary=summary.model_copy(update={"recognizers": records, "settings": settings}))


def _match_recognizer_names(result: Result, first: Result, method_name: str) -> Result:
    """Give the recognizers of `result` the names of those of `first`, by their order, if the names differ.

    Raises:
        UserError: The two results still have different rows.
    """
    actual_names = [record.name for record in result.summary.recognizers]
    expected_names = [record.name for record in first.summary.recognizers]
    if set(actual_names) != set(expected_names) and len(actual_names) == len(expected_names):
        result = _rename_recognizers(result, dict(zip(actual_names, expected_names, strict=True)))
    if set(result.methods) != set(first.methods):
        expected_rows = format_truncated_list(" ".join(row) for row in first.methods)
        actual_rows = format_truncated_list(" ".join(row) for row in result.methods)
        raise UserError(
            f"The results of {method_name} must have the same rows, and have {expected_rows} and {actual_rows}. "
            "Evaluate them with the same options."
        )
    return result


def _average_statistics(results: Sequence[Result]) -> tuple[pd.DataFrame, set[tuple[str, str]]]:
    """Average the statistics of several seeds.

    Returns:
        The statistics; and the rows in which any metric value varies with the seed. Those rows have a standard
        `deviation` instead of a confidence interval. A value that any seed lacks is NaN.
    """
    grouping = pd.concat(result.statistics for result in results).groupby(_STATISTIC_KEY_COLUMNS, sort=False).value
    aggregates = grouping.agg(mean="mean", deviation="std", seed_count="count")
    joined = results[0].statistics.join(aggregates, on=_STATISTIC_KEY_COLUMNS)
    is_varying = (
        joined.deviation.gt(_MIN_DEVIATION).groupby([joined[column] for column in METHOD_COLUMNS]).transform("any")
    )
    has_all_seeds = joined.seed_count == len(results)
    statistics = joined.assign(
        value=joined["mean"].where(has_all_seeds),
        deviation=joined.deviation.where(is_varying & has_all_seeds),
        low=joined.low.mask(is_varying),
        high=joined.high.mask(is_varying),
    )
    varying_rows = set(joined.loc[is_varying, METHOD_COLUMNS].itertuples(index=False, name=None))
    return statistics.drop(columns=["mean", "seed_count"]), varying_rows


def filter_methods_by_scoring(methods: Sequence[SeedGroup], scoring_options: Sequence[str]) -> list[SeedGroup]:
    """Keep only the rows of the scorings that `--scoring` selects.

    A method that has none of them keeps its `original` rows. So does a sole method, which is tested against those.

    Args:
        methods: The methods.
        scoring_options: Names of scorings, in any case. An item may list several, separated by commas.

    Raises:
        UserError: No method has one of the scorings.
    """
    scorings_by_method = [{scoring for _, scoring in method.results[0].methods} for method in methods]
    available_scorings = {
        scoring.casefold(): scoring for method_scorings in scorings_by_method for scoring in sorted(method_scorings)
    }
    requested_names = [name for option in scoring_options for name in option.split(",")]
    scorings = [available_scorings.get(name.strip().casefold(), name) for name in requested_names]
    validate_choices(scorings, list(available_scorings.values()), "These results have no scoring")
    filtered_methods = []
    for method, method_scorings in zip(methods, scorings_by_method, strict=True):
        keeps_original = len(methods) == 1 or method_scorings.isdisjoint(scorings)
        filtered_methods.append(
            method.select_scorings([*scorings, Scoring.ORIGINAL.value] if keeps_original else scorings)
        )
    return filtered_methods
