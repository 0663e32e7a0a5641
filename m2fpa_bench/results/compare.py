"""`compare`: several results side by side, with a statistical verdict on each.

Terms:
    method: One result, or a group of results that differ only in their training seeds.
    baseline: The first method. The later ones are candidates, and are tested against it.
    scoring: Which images' embeddings are compared, such as `original` or `fused`. See `Scoring`.
    row: One recognizer and scoring of a method.
    headline metric: The task's primary metric, such as Rank-1.
    degradation: A change to the probes, such as `blur=2`. The unchanged images are "clean".
    gate: One pass-or-fail decision on all candidates, for use in CI.
    pair: A candidate's row with its reference row in the baseline (`RowPair`).
    view: The labelled rows that the tables show (`ReportView`). Each of them is an entry.
    figure: In names, a metric value. It never means a chart.

The steps are in the package `comparison`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.files import lock_output_directory, write_text
from m2fpa_bench.core.outputs import move_to_backup_directory, write_output
from m2fpa_bench.degrade import CLEAN_LABEL
from m2fpa_bench.results.comparison.difference_tables import build_degradation_table, build_difference_tables
from m2fpa_bench.results.comparison.differences import run_paired_tests
from m2fpa_bench.results.comparison.gate import Gate, decide_gate
from m2fpa_bench.results.comparison.loading import ResultsArgument, load_methods
from m2fpa_bench.results.comparison.notes import collect_comparison_notes
from m2fpa_bench.results.comparison.pairing import validate_results_comparable
from m2fpa_bench.results.comparison.pairs import RowPair
from m2fpa_bench.results.comparison.seeds import SeedGroup, filter_methods_by_scoring
from m2fpa_bench.results.comparison.verdicts import ComparisonVerdict, decide_verdict
from m2fpa_bench.results.record import Summary
from m2fpa_bench.results.reporting.charts import Chart, LineChart
from m2fpa_bench.results.reporting.cited import label_cited_figures, read_cited_figures
from m2fpa_bench.results.reporting.json_output import JSON_FORMAT_VERSION, to_json_records
from m2fpa_bench.results.reporting.presenter import Section, TaskPresenter, load_result_task
from m2fpa_bench.results.reporting.strings import to_file_name, wrap_text
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.text import format_terminal_tables, format_warning_banners
from m2fpa_bench.results.reporting.view import ReportView, choose_method_names
from m2fpa_bench.results.result import DEGRADATION_COLUMN, Result
from m2fpa_bench.results.write import render_paper_files

# With more curves than this in one chart, each recognizer also gets a chart of its own.
_MAX_CURVE_COUNT = 8
# The terminal output. It also marks a directory as one that `compare` wrote.
_TEXT_FILE = "comparison.txt"
# The names of the files that the last comparison wrote to a directory.
_MANIFEST_FILE = ".m2fpa-bench-files"
_TEST_COLUMNS = [
    "result",
    "recognizer",
    "scoring",
    "against",
    "metric",
    "pose",
    "value",
    "low",
    "high",
    "p",
    "differs",
    "is_supported",
]
_METRIC_VALUE_COLUMNS = ["result", "recognizer", "scoring", "metric", "value", "low", "high", "deviation"]


@dataclass(frozen=True)
class Comparison:
    """The return value of `compare`.

    Attributes:
        verdicts: One verdict for each tested row and degradation.
        gate: The gate's decision, or None if no gate was requested.
        tests: One row for each tested row, metric and pose. `pose` is `all` for the test over all probes. `value` is
            the candidate's metric value minus the baseline's, with its 95% confidence interval as `low` and `high`. `p`
            is the p-value of that test alone. `differs` marks the significant tests, with a probability of at most 5%
            that any is marked wrongly. A test is never marked unless the data has enough false matches for its
            operating point (`is_supported`).
        figures: Each method's metric values over all probes. A method with several seeds has their mean as `value` and
            their standard `deviation`.
        section_factory: A function that builds `sections`.
        notes: Sentences that are shown with the tables.
        summaries: Each method's `result.json`, for its warnings and its caveats (sentences such as "Synthetic faces.").
    """

    verdicts: list[ComparisonVerdict]
    gate: Gate | None
    tests: pd.DataFrame
    figures: pd.DataFrame
    section_factory: Callable[[], list[Section]] = field(repr=False)
    notes: list[str]
    summaries: list[Summary]

    @cached_property
    def sections(self) -> list[Section]:
        """The tables and charts. They are built on first use, because they take longer than the tests."""
        return self.section_factory()

    @property
    def differences(self) -> pd.DataFrame:
        """The `tests` of the headline metric, which is the metric of the first test."""
        return self.tests[self.tests.metric.isin(self.tests.metric[:1])].reset_index(drop=True)

    @property
    def tables(self) -> list[Table]:
        """The tables of all sections."""
        return [table for section in self.sections for table in section.tables]

    @property
    def _caveats(self) -> list[str]:
        caveats = [caveat for summary in self.summaries for caveat in summary.list_caveats(include_warnings=False)]
        return list(dict.fromkeys(caveats))

    @property
    def _warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for summary in self.summaries for warning in summary.warnings))

    def _list_verdict_texts(self) -> list[str]:
        """Return the text of each verdict, except that the undecided ones under degradations are only counted."""
        texts = [
            verdict.text
            for verdict in self.verdicts
            if verdict.degradation == CLEAN_LABEL or verdict.verdict != "undecided"
        ]
        omitted_count = len(self.verdicts) - len(texts)
        if omitted_count:
            texts.append(f"Undecided under a degradation: {omitted_count:,} of {len(self.verdicts):,} verdicts.")
        return texts

    def format_text(self) -> str:
        """Return the terminal output. The gate's decision and the warnings come both before and after the tables."""
        opening = [wrap_text(text) for text in (*self._list_verdict_texts(), *self._caveats, *self.notes)]
        banners = format_warning_banners(self._warnings)
        paragraphs = [*opening, *banners, *format_terminal_tables(self.sections), *banners]
        if self.gate:
            status = self.gate.format_status()
            reasons = [wrap_text(reason) for reason in self.gate.reasons]
            paragraphs = [status, *reasons, *paragraphs, *reasons, status]
        return "\n\n".join(paragraphs) + "\n"

    def data(self) -> dict[str, Any]:
        """Return the object that `compare --json` prints."""
        return {
            "format": JSON_FORMAT_VERSION,
            "verdicts": [asdict(verdict) for verdict in self.verdicts],
            "gate": asdict(self.gate) if self.gate else None,
            "tests": to_json_records(self.tests),
            "figures": to_json_records(self.figures),
            "caveats": [*self._caveats, *self.notes, *self._warnings],
        }

    def save(self, out: str | Path) -> None:
        """Write each table as Markdown, LaTeX and CSV, and each chart as PDF and PNG, to the directory `out`."""
        directory = Path(out)
        files = render_paper_files(self.sections, self.summaries, self.notes)
        with lock_output_directory(directory, _TEXT_FILE):
            _move_stale_files(directory, files)
            write_output(directory, _TEXT_FILE, self.format_text())
            write_text(directory / _MANIFEST_FILE, "\n".join(files))
            for name, contents in files.items():
                write_output(directory, name, contents)


def _move_stale_files(directory: Path, new_files: Mapping[str, bytes]) -> None:
    """Move the previous comparison's files that are not in `new_files` to the backup directory, as they are stale."""
    manifest_path = directory / _MANIFEST_FILE
    previous_names = manifest_path.read_text().splitlines() if manifest_path.exists() else []
    for path in sorted(directory.iterdir()):
        if path.name in previous_names and path.name not in new_files:
            move_to_backup_directory(directory, path.name)


def compare(
    results: ResultsArgument,
    *,
    scorings: Sequence[str] = (),
    fail_if_worse: bool = False,
    margin: float | None = None,
    recalibrate: bool = False,
    cite: str | Path | None = None,
    allow_code: bool = False,
) -> Comparison:
    """Test each method against the first. A sole method is tested against its own `original` scoring.

    Args:
        results: A sequence of result directories, or of strings like `mine=a,b,c`. Directories whose runs differ only
            in their seeds form one method. Alternatively, a mapping from each method's name to its result or results.
        scorings: The scorings to keep, such as `fused`. By default all are kept.
        fail_if_worse: Whether to set `Comparison.gate`, which fails if any candidate is significantly worse.
        margin: If given, the gate passes only if every candidate is shown to be within this many points of the
            baseline. A point is a percentage point for a rate, one unit (such as a degree) for another metric, and 0.01
            for a metric without a unit.
        recalibrate: A gate also tests a recognizer that has the baseline's name at the baseline's threshold. True omits
            those tests, because a new threshold will be deployed.
        cite: A CSV of metric values from other papers, which are shown beside the results and marked as cited.
        allow_code: Whether to import the results' task if it was named as `package.module:Task`.

    Raises:
        UserError: An argument is invalid, or the results were not made from the same photographs.
    """
    is_gated = fail_if_worse or margin is not None
    if margin is not None and not 0 <= margin < math.inf:
        raise UserError(f"--margin must be 0 or more and finite, got {margin:g}.")
    methods = load_methods(results, requires_two_methods=is_gated)
    if is_gated and len(methods) == 1:
        raise UserError("--fail-if-worse and --margin test later results against the first, so name at least two.")
    task = load_result_task(next(iter(methods[0].results_by_name.values())).summary, allow_code)
    _validate_methods_comparable(task, methods)
    if scorings:
        methods = filter_methods_by_scoring(methods, [scorings] if isinstance(scorings, str) else scorings)

    pooled_results = {method.name: method.pooled_result for method in methods}
    view = _add_cited_figures(task, ReportView.from_named_results(pooled_results, task.model_column), cite)
    pairs = run_paired_tests(task, methods, view, is_gated=is_gated, recalibrate=recalibrate)
    distinct_pairs = _select_distinct_pairs(pairs)
    has_degradations = any(result.degraded for result in pooled_results.values())
    return Comparison(
        verdicts=[decide_verdict(pair) for pair in distinct_pairs or pairs],
        gate=decide_gate(pairs, methods, margin) if is_gated else None,
        tests=_collect_tests(pairs, has_degradations),
        figures=_collect_metric_values(pooled_results, has_degradations),
        section_factory=partial(_build_sections, task, view, distinct_pairs),
        notes=collect_comparison_notes(task, methods, pairs, view),
        summaries=_collect_summaries(pooled_results),
    )


def _validate_methods_comparable(task: TaskPresenter, methods: Sequence[SeedGroup]) -> None:
    """Raise `UserError` unless every result can be paired with the first."""
    named_results = [(name, result) for method in methods for name, result in method.results_by_name.items()]
    first_name, first_result = named_results[0]
    for name, result in named_results[1:]:
        validate_results_comparable(task, first_name, first_result, name, result)


def _add_cited_figures(task: TaskPresenter, view: ReportView, cited_path: str | Path | None) -> ReportView:
    """Return `view` with the task's published metric values that are comparable with it, and those in `cited_path`."""
    tables = [task.load_published_figures(view)]
    if cited_path:
        tables.append(read_cited_figures(Path(cited_path), *task.metrics))
    nonempty_tables = [table for table in tables if table is not None and len(table)]
    return replace(view, cited=label_cited_figures(nonempty_tables, view)) if nonempty_tables else view


def _select_distinct_pairs(pairs: Sequence[RowPair]) -> list[RowPair]:
    """Return one pair for each two distinct table rows. Several results may share a row, such as `original`."""
    pairs_by_entries = {
        (pair.candidate.display_entry, pair.baseline.display_entry): pair
        for pair in pairs
        if pair.candidate.display_entry is not pair.baseline.display_entry
    }
    return list(pairs_by_entries.values())


def _collect_tests(pairs: Sequence[RowPair], has_degradations: bool) -> pd.DataFrame:
    tables = [pair.tests.assign(**pair.identifiers) for pair in pairs]
    tests = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return tests.reindex(columns=[*_TEST_COLUMNS, DEGRADATION_COLUMN] if has_degradations else _TEST_COLUMNS)


def _collect_metric_values(results_by_name: Mapping[str, Result], has_degradations: bool) -> pd.DataFrame:
    tables = []
    for name, result in results_by_name.items():
        for label, condition_result in {CLEAN_LABEL: result, **result.degraded}.items():
            statistics = condition_result.statistics
            tables.append(statistics[statistics.by == "all"].assign(result=name, degradation=label))
    figures = pd.concat(tables, ignore_index=True)
    return figures.reindex(
        columns=[*_METRIC_VALUE_COLUMNS, DEGRADATION_COLUMN] if has_degradations else _METRIC_VALUE_COLUMNS
    )


def _collect_summaries(results_by_name: Mapping[str, Result]) -> list[Summary]:
    """Return each result's record, with diagnostics that name its frontalizer as the tables do."""
    summaries = []
    for name, method_name in choose_method_names(results_by_name).items():
        summary = results_by_name[name].summary
        diagnostics = [diagnostic.rename_frontalizer(method_name) for diagnostic in summary.diagnostics]
        summaries.append(summary.with_diagnostics(diagnostics))
    return summaries


def _build_sections(task: TaskPresenter, view: ReportView, pairs: Sequence[RowPair]) -> list[Section]:
    """Return the task's sections, with the paired differences after the first and the recognizers' charts last."""
    task_sections = []
    for section in task.sections(view):
        tables = [replace(table, peer_groups=view.peer_groups) for table in section.tables]
        task_sections.append(replace(section, tables=tables))
    clean_pairs = [pair for pair in pairs if pair.degradation == CLEAN_LABEL]
    difference_section = Section(
        "Paired differences",
        tables=[*build_difference_tables(clean_pairs, view.index), *build_degradation_table(pairs)],
        charts=[chart for pair in clean_pairs for chart in pair.gain_maps],
    )
    recognizer_section = Section("Each recognizer", charts=list(_build_recognizer_charts(task, view)))
    return [task_sections[0], difference_section, *task_sections[1:], recognizer_section]


def _build_recognizer_charts(task: TaskPresenter, view: ReportView) -> Iterator[Chart]:
    """Yield each line chart for each recognizer alone, if the curves of all recognizers are too many for one chart."""
    views_by_recognizer = view.split_by_recognizer()
    if len(views_by_recognizer) == 1 or len(view.entries) <= _MAX_CURVE_COUNT:
        return
    for recognizer_label, recognizer_view in views_by_recognizer.items():
        for section in task.sections(recognizer_view):
            for chart in section.charts:
                if isinstance(chart, LineChart):
                    yield replace(chart, name=to_file_name(f"{chart.name}-{recognizer_label}"))
