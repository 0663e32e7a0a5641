"""The notes of a comparison: what a reader must know before trusting its tables and verdicts.

A method (`SeedGroup`) is one result, or a group of results that differ only in their training seeds. A pair
(`RowPair`) is a candidate's table row with its reference row in the baseline.

The baseline is the first method, and a candidate is a later one. A row is a (recognizer, scoring) key of
`Result.methods`, whose value is a table with one row for each probe. There, `failure` is empty unless the image gave no
face to compare. A method's `degraded` holds its results under `--degrade`, such as `blur=2`.
"""

from collections.abc import Iterator, Sequence

from m2fpa_bench.core.diagnostic_codes import Severity
from m2fpa_bench.core.diagnostics import format_texts
from m2fpa_bench.core.errors import format_truncated_list
from m2fpa_bench.metrics.thresholds import MIN_FALSE_MATCH_COUNT
from m2fpa_bench.results.comparison.pairs import RowPair
from m2fpa_bench.results.comparison.seeds import SeedGroup
from m2fpa_bench.results.record import find_recognizers_used_in_training
from m2fpa_bench.results.reporting.presenter import TaskPresenter
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.result import Result

_MAX_LISTED_NAME_COUNT = 10


def collect_comparison_notes(
    task: TaskPresenter, methods: Sequence[SeedGroup], pairs: Sequence[RowPair], view: ReportView
) -> list[str]:
    """Return the distinct notes on failed probes, on how the tests were run, and on differences between the setups."""
    notes: list[str] = []
    for method in methods:
        for name, result in method.results_by_name.items():
            notes += _describe_failed_probes(task, name, result)
    for method in methods:
        summary = method.pooled_result.summary
        diagnostics = find_recognizers_used_in_training(summary.frontalizer, summary.recognizers)
        notes += format_texts(diagnostics, Severity.NOTE)
    notes += _describe_seed_groups(methods)
    notes += _describe_test_limitations(pairs)
    notes += _describe_setup_differences(methods, view)
    return list(dict.fromkeys(notes))


def _describe_failed_probes(task: TaskPresenter, result_name: str, result: Result) -> Iterator[str]:
    """Yield a note for each distinct count of failed probes. It names the rows unless all have that count."""
    failed_counts = {
        f"{result.summary.get_recognizer_display_name(recognizer)} {scoring}": (probes.failure != "").sum()
        for (recognizer, scoring), probes in result.methods.items()
    }
    distinct_counts = set(failed_counts.values())
    total_count = result.summary.data.probes
    for count in sorted(distinct_counts - {0}):
        row_labels = ", ".join(label for label, row_count in failed_counts.items() if row_count == count)
        location = result_name if len(distinct_counts) == 1 else f"{result_name} ({row_labels})"
        yield f"In {location}, {count:,} of {total_count:,} {task.row_noun} failed, and are {task.failure_treatment}."


def _describe_seed_groups(methods: Sequence[SeedGroup]) -> Iterator[str]:
    descriptions = [
        f"{method.name} is {format_truncated_list(method.results_by_name, _MAX_LISTED_NAME_COUNT)}"
        for method in methods
        if len(method.results_by_name) > 1
    ]
    if descriptions:
        yield (
            "Over seeds, figures are the mean ± the standard deviation, counts are totals, and DET curves are the "
            f"first seed's: {'; '.join(descriptions)}."
        )


def _describe_test_limitations(pairs: Sequence[RowPair]) -> Iterator[str]:
    """Yield notes on tests that ignore a threshold's uncertainty, and on metrics with too few false matches."""
    if any(pair.has_fixed_thresholds for pair in pairs):
        yield (
            "An older result lacks the impostor scores that show how its thresholds would move, so the tests of FNMR "
            "hold them fixed, and may be too sure. Run `evaluate` again."
        )
    unsupported_labels = dict.fromkeys(
        pair.metrics[name].label for pair in pairs for name in pair.tests.metric[~pair.tests.is_supported]
    )
    if unsupported_labels:
        yield (
            f"These rest on fewer than {MIN_FALSE_MATCH_COUNT} false matches, so they decide no verdict and no gate: "
            f"{format_truncated_list(unsupported_labels, _MAX_LISTED_NAME_COUNT)}."
        )


def _describe_setup_differences(methods: Sequence[SeedGroup], view: ReportView) -> Iterator[str]:
    if len({tuple(method.degraded) for method in methods}) > 1:
        yield "The results have different degradations, and only those that one shares with the first are tested."
    if view.has_different_operating_points:
        yield (
            "The results were evaluated at different thresholds, rates or ranks; each is shown at its own, and only "
            "the rates that they share are tested."
        )
    data_records = [result.summary.data for method in methods for result in method.results_by_name.values()]
    if len({data.crops_hash for data in data_records}) > 1:
        # Without the photographs' hashes, only their names are known to be equal.
        has_photo_hashes = all(data.photos_hash for data in data_records)
        yield f"The results were made from different crops of the same {'images' if has_photo_hashes else 'names'}."
