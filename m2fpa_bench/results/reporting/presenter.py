"""The interface through which reports and comparisons use a task, and the lookup of the task that a result names.

A task, such as identification or head-pose estimation, defines what `evaluate` scores and how a result is presented.
The package `tasks` imports this one, so this one knows tasks only through `TaskPresenter` and entry points.

A view (`ReportView`) holds the rows that a report shows, and each of its entries is one recognizer and scoring.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pandas as pd

from m2fpa_bench.core.plugins import is_import_path, load_plugin, validate_code_allowed
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.results.record import TASK_ENTRY_POINT_GROUP, Summary
from m2fpa_bench.results.reporting.charts import Chart
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.results.result import Result


@dataclass(frozen=True)
class Section:
    """One part of a report. Its tables and charts are also exported for a paper.

    Attributes:
        heading: The heading in the HTML report.
        in_terminal: Whether its tables are also printed in the terminal.
        summary_sentences: Sentences that it contributes to the opening of the whole report.
    """

    heading: str
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()
    in_terminal: bool = True
    summary_sentences: Sequence[str] = ()


class TaskPresenter(Protocol):
    """The part of a task that presents and compares its results."""

    # The heading of the column of model names, such as "recognizer".
    model_column: str
    # The plural noun for the rows of `Result.probes`, such as "probes" or "pairs".
    row_noun: str
    # How failed rows are counted, to complete "They failed, and are ...", such as "left out".
    failure_treatment: str
    # The column whose groups are the independent units of a paired test: "subject" or "fold".
    pairing_column: str
    # The columns of ground truth in which two results must agree to be compared.
    label_columns: Sequence[str]
    # The task's metrics, with the headline metric first.
    metrics: ClassVar[Sequence[Metric]]

    @property
    def headline(self) -> Metric:
        """The task's primary metric."""

    def format_title(self, result: Result) -> str:
        """Return the title of the report of `result`."""

    def sections(self, view: ReportView) -> list[Section]:
        """Build the tables and charts of `view`. The first section holds the main metrics."""

    def compute_outcomes(self, entry: ReportEntry, probes: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
        """Compute each tested metric for each of `probes`, which are those of `entry` in the order that pairs them."""

    def create_csv_table(self, result: Result) -> tuple[str, pd.DataFrame]:
        """Return the file name and the rows of the CSV of `result`."""

    def load_published_figures(self, view: ReportView) -> pd.DataFrame | None:
        """Return the published metric values that are comparable with `view`, as `read_cited_figures` does, if any."""


def find_task(name: str) -> Any:
    """Return an instance of the task `name`, which is the name of an entry point or `package.module:Task`."""
    plugin = load_plugin(name, TASK_ENTRY_POINT_GROUP, "task")
    return plugin() if isinstance(plugin, type) else plugin


def load_result_task(summary: Summary, allow_code: bool) -> TaskPresenter:
    """Return the task of a stored result.

    Raises:
        UserError: The task is named as `package.module:Task`, which would import code, and `allow_code` is false.
    """
    if is_import_path(summary.task):
        validate_code_allowed("this result", f"the code {summary.task}", allow_code)
    return find_task(summary.task)
