"""Writing the benchmark's files from every method that is finished: `benchmark.csv`, `methods.png` and `tables/`.

`figures` names the long table with one metric value in each row, which `figures.py` defines. A result is the output of
`evaluate` for one method, task and seed, and its summary is its record of the data, the models and the warnings. The
comparability caveat is the sentence that says that a result cannot be compared with published values, or is empty if it
can.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.core.text import format_csv
from m2fpa_bench.prepare.dataset import FrontalPairs
from m2fpa_bench.results import load
from m2fpa_bench.results.record import Summary
from m2fpa_bench.results.reporting.cited import label_cited_figures
from m2fpa_bench.results.reporting.strings import wrap_text
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.text import append_table_notes
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.result import Result
from m2fpa_bench.tasks.identification import Identification

from ..contact_sheet import render_contact_sheet
from .figures import BenchmarkResults, collect_metric_values, find_gan_learning_failures
from .methods import (
    ALL_METHODS,
    GAN_METHODS,
    IDENTIFICATION_TASK,
    ROTATION_TASK,
    format_model_argument,
    has_result,
    list_method_directories,
    list_tasks,
)
from .tables import create_identification_tables, create_rotation_table


@dataclass(frozen=True)
class BenchmarkReport:
    """The outcome of `reproduce benchmark`.

    Attributes:
        figures: The rows of `benchmark.csv`.
        tables: The tables that are written to `tables/`.
        text: The tables and their notes, for the terminal.
        failed_checks: One sentence for each failure. It is empty if every check passed.
    """

    figures: pd.DataFrame
    tables: list[Table]
    text: str
    failed_checks: list[str]


def _load_finished_results(output_directory: Path, seed_count: int) -> BenchmarkResults:
    """Load the results of each method that has finished all of its tasks with all seeds."""
    results = {}
    for method in ALL_METHODS:
        directories = list_method_directories(output_directory, method, seed_count)
        tasks = list_tasks(method)
        if all(has_result(directory, task) for directory, task in product(directories, tasks)):
            for task in tasks:
                results[task, method] = [load(directory / task) for directory in directories]
    return results


def _collect_published_metric_values(results_by_method: dict[str, Result]) -> pd.DataFrame:
    """Return the published metric values that these identification results are comparable with, which may be none."""
    comparison_view = ReportView.from_named_results(results_by_method)
    published_rows = Identification().load_published_figures(comparison_view)
    if published_rows is None or published_rows.empty:
        return pd.DataFrame()
    return label_cited_figures([published_rows], comparison_view)


def _format_training_notes(summaries: Sequence[Summary], training_image_count: int) -> list[str]:
    training_records = [
        summary.frontalizer.training for summary in summaries if summary.frontalizer and summary.frontalizer.training
    ]
    if not training_records:
        return []
    notes = [f"Each GAN trained on {training_image_count:,} images."]
    # `warm_up` is the fraction of a run, at its start, in which the generator has the pixel loss only.
    warm_up_fractions = {
        record.method: record.settings["warm_up"] for record in training_records if record.settings["warm_up"]
    }
    if warm_up_fractions:
        fractions_text = ", ".join(f"{method} {fraction:.0%}" for method, fraction in warm_up_fractions.items())
        notes.append(f"Share of the run that was a warm-up on the pixel loss: {fractions_text}.")
    return notes


def _has_identity_loss_recognizer(summary: Summary) -> bool:
    """Return whether a recognizer of the result also served the frontalizer's identity loss."""
    return any(diagnostic.has_code(Code.RECOGNIZER_TAUGHT_MODEL) for diagnostic in summary.diagnostics)


def _format_notes(results: BenchmarkResults, training_image_count: int) -> list[str]:
    """Return the sentences that go under every table."""
    summaries = [seed_results[0].summary for seed_results in results.values()]
    notes = ["Every method is m2fpa-bench's implementation, and these are not its authors' figures."]
    notes += _format_training_notes(summaries, training_image_count)
    if any(method == "ff-gan" for _, method in results):
        notes.append("ff-gan is a reconstruction from its abstract, with layers of our own.")
    if any(_has_identity_loss_recognizer(summary) for summary in summaries):
        notes.append(f"{summaries[0].recognizers[0].display_name} also taught the GANs that have an identity loss.")
    seed_count = max(len(seed_results) for seed_results in results.values())
    if seed_count > 1:
        notes.append(f"±: the standard deviation over {seed_count} seeds.")
    warnings = []
    for seed_results in results.values():
        for result in seed_results:
            warnings += result.summary.warning_headlines
    return [*notes, *dict.fromkeys(warnings)]


def _collect_gan_failures(results: BenchmarkResults, figures: pd.DataFrame, subject_count: int) -> list[str]:
    """Return the warnings of the GANs' results, and a sentence for each quality threshold that a GAN fails."""
    failed_checks = []
    for (_, method), seed_results in results.items():
        if method in GAN_METHODS:
            for result in seed_results:
                failed_checks += result.summary.warnings
    return failed_checks + find_gan_learning_failures(figures, chance_percent=100 / subject_count)


def _write_contact_sheet(output_directory: Path, methods: Sequence[str], data: FrontalPairs, device: str) -> None:
    """Write `methods.png`: a few test images beside the output of each of `methods`, for a GAN at seed 0."""
    models = []
    for method in methods:
        (first_seed_directory,) = list_method_directories(output_directory, method, seed_count=1)
        models.append(format_model_argument(first_seed_directory, method))
    probes = data.prepared.create_split(data.protocol).probes
    write_output(output_directory, "methods.png", render_contact_sheet(data.prepared, probes, models, device))


def _write_csv_and_tables(
    output_directory: Path, figures: pd.DataFrame, tables: Sequence[Table], summary: Summary, notes: Sequence[str]
) -> None:
    csv_note = " ".join(filter(None, [summary.format_comparability_caveat(), *notes]))
    write_output(output_directory, "benchmark.csv", format_csv(figures.assign(note=csv_note)))
    for table in tables:
        annotated_table = append_table_notes(table, [summary.format_comparability_caveat(table.pitch), *notes])
        for file_name, contents in annotated_table.render_files().items():
            write_output(output_directory, f"tables/{file_name}", contents)


def _format_text(tables: Sequence[Table], results: BenchmarkResults, summary: Summary, notes: Sequence[str]) -> str:
    lines = [summary.format_comparability_caveat(), *notes]
    finished_methods = {method for _, method in results}
    missing_methods = [method for method in ALL_METHODS if method not in finished_methods]
    if missing_methods:
        lines.append(f"Not in these tables: {', '.join(missing_methods)}.")
    footer = "\n".join(wrap_text(line) for line in lines if line)
    return "\n\n".join([*(table.format_terminal() for table in tables), footer])


def write_benchmark_report(
    output_directory: Path,
    data: FrontalPairs,
    seed_count: int,
    training_image_count: int,
    device: str,
    should_check_learning: bool,
) -> BenchmarkReport:
    """Write the benchmark's files from the results in `output_directory`, and return its report.

    Args:
        output_directory: The benchmark's directory, in which at least one method is finished.
        data: The training pairs. `methods.png` shows test images from the same prepared set of aligned faces.
        seed_count: The number of seeds that a GAN needs to count as finished.
        training_image_count: The number of images that each GAN saw in training, for a note.
        device: The torch device that generates the faces of `methods.png`.
        should_check_learning: Whether each GAN must meet the thresholds on Rank-1, L1 and pose error that were set
            for `--scale small`.
    """
    results = _load_finished_results(output_directory, seed_count)
    figures = collect_metric_values(results)
    identification_results = {
        method: seed_results[0] for (task, method), seed_results in results.items() if task == IDENTIFICATION_TASK
    }
    # The results of a task share their data, so any one's summary gives the caveat. Identification's is preferred.
    summary = next(iter(results.values()))[0].summary
    tables = []
    failed_checks = []
    if identification_results:
        summary = next(iter(identification_results.values())).summary
        published_figures = _collect_published_metric_values(identification_results)
        tables += create_identification_tables(figures[figures.task == IDENTIFICATION_TASK], published_figures)
        _write_contact_sheet(output_directory, list(identification_results), data, device)
        if should_check_learning:
            failed_checks = _collect_gan_failures(results, figures, summary.data.subjects)
    rotation_figures = figures[figures.task == ROTATION_TASK]
    if len(rotation_figures):
        tables.append(create_rotation_table(rotation_figures))

    notes = _format_notes(results, training_image_count)
    _write_csv_and_tables(output_directory, figures, tables, summary, notes)
    return BenchmarkReport(figures, tables, _format_text(tables, results, summary, notes), failed_checks)
