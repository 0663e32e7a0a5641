"""Writing a result's files, and exporting its tables and charts for a paper.

A task presents a result as sections of tables and charts. A caveat is a sentence, such as "Synthetic faces.", that
must be shown with each exported table or chart. A degradation is a change to the probes, such as `blur=2`.

The clean images are those without a degradation. A `Summary` is the contents of `result.json`. A picture is a JPEG of
faces.
"""

import hashlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.core.text import format_csv
from m2fpa_bench.degrade import CLEAN_LABEL
from m2fpa_bench.results import result_directory
from m2fpa_bench.results.record import Summary
from m2fpa_bench.results.reporting.charts import Chart, PoseMap
from m2fpa_bench.results.reporting.figures import render_charts
from m2fpa_bench.results.reporting.presenter import Section, TaskPresenter, load_result_task
from m2fpa_bench.results.reporting.report import render_report_html
from m2fpa_bench.results.reporting.strings import replace_control_characters
from m2fpa_bench.results.reporting.text import (
    SCREEN_LINE_COUNT,
    append_table_notes,
    format_full_text,
    format_short_text,
)
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.result import DEGRADATION_COLUMN, Result


def _encode_csv(table: pd.DataFrame, summary: Summary) -> bytes:
    """Return `table` as CSV, with a constant column for each kind of caveat that `summary` has."""
    caveats_by_column = {
        "subset": summary.subset_caveat,
        "warning": " ".join(summary.warning_headlines),
        "caveat": " ".join(dict.fromkeys(model.caveat for model in summary.models if model.caveat)),
    }
    caveat_columns = {column: text for column, text in caveats_by_column.items() if text}
    return format_csv(table.assign(**caveat_columns)).encode()


def _encode_parquet(clean_table: pd.DataFrame, degraded_tables: Mapping[str, pd.DataFrame]) -> bytes:
    """Return all tables as one Parquet file, with a column `degradation` if there are `degraded_tables`."""
    if not degraded_tables:
        return clean_table.to_parquet(index=False)
    schema = pa.Table.from_pandas(clean_table.assign(**{DEGRADATION_COLUMN: CLEAN_LABEL}), preserve_index=False).schema
    buffer = io.BytesIO()
    with pq.ParquetWriter(buffer, schema) as writer:
        # Writing one table at a time avoids a copy of all their rows.
        for label, table in {CLEAN_LABEL: clean_table, **degraded_tables}.items():
            rows = table.reindex(columns=clean_table.columns).assign(**{DEGRADATION_COLUMN: label})
            writer.write_table(pa.Table.from_pandas(rows, schema, preserve_index=False))
    return buffer.getvalue()


def _encode_data_files(result: Result, task: TaskPresenter) -> dict[str, bytes]:
    """Return the result's Parquet tables, its pictures and the task's CSV, by their file names."""
    degraded_probes = {label: degraded.probes for label, degraded in result.degraded.items()}
    degraded_statistics = {label: degraded.statistics for label, degraded in result.degraded.items()}
    files = {
        result_directory.PROBES_FILE: _encode_parquet(result.probes, degraded_probes),
        result_directory.STATISTICS_FILE: _encode_parquet(result.statistics, degraded_statistics),
    }
    files |= {f"{name}.parquet": table.to_parquet(index=False) for name, table in result.extras.items()}
    files |= result.pictures
    csv_name, csv_table = task.create_csv_table(result)
    files[csv_name] = _encode_csv(csv_table, result.summary)
    return files


def _encode_text_files(summary: Summary, title: str, sections: Sequence[Section]) -> dict[str, bytes]:
    """Return `tables.txt`, and `summary.txt` if the former is longer than one screen."""
    full_text = format_full_text(summary, title, sections)
    files = {result_directory.TABLES_FILE: full_text.encode()}
    if full_text.count("\n") > SCREEN_LINE_COUNT:
        files[result_directory.SHORT_TEXT_FILE] = format_short_text(summary, title, sections).encode()
    return files


def write_result(result: Result, task: TaskPresenter, out: Path) -> None:
    """Write all files of `result`, as `task` presents it, to the existing directory `out`.

    A different result that `out` already holds is moved to its subdirectory `earlier/`.
    """
    title = task.format_title(result)
    sections = task.sections(ReportView.from_result(result, task.model_column))
    files = _encode_data_files(result, task) | _encode_text_files(result.summary, title, sections)
    hashes = {name: hashlib.sha256(contents).hexdigest() for name, contents in files.items()}
    summary = result.summary.model_copy(update={"files": hashes})
    # The report has no recorded hash, because `write_paper` rewrites it.
    files[result_directory.REPORT_FILE] = render_report_html(result, title, sections).encode()
    result_directory.replace_result(out, summary, files)


def _format_caption(chart: Chart, caveats: Sequence[str]) -> str:
    legend = chart.legend if isinstance(chart, PoseMap) else ""
    sentences = [f"{chart.title}.", legend, *caveats]
    return replace_control_characters(" ".join(filter(None, sentences))) + "\n"


def render_paper_files(
    sections: Sequence[Section], summaries: Sequence[Summary], notes: Sequence[str] = ()
) -> dict[str, bytes]:
    """Render each table as Markdown, CSV and LaTeX, and each chart as PDF, PNG and a caption.

    Args:
        sections: The tables and charts.
        summaries: The records of the results that they show, whose caveats are added to each table and caption.
        notes: Further sentences for each table and caption.

    Returns:
        The contents of each file, by its name.
    """
    files: dict[str, bytes] = {}
    for section in sections:
        for table in section.tables:
            table_caveats = [caveat for summary in summaries for caveat in summary.list_caveats(table.pitch)]
            files |= append_table_notes(table, [*table_caveats, *notes]).render_files()

    charts = [chart for section in sections for chart in section.charts]
    result_caveats = [caveat for summary in summaries for caveat in summary.list_caveats()]
    chart_caveats = list(dict.fromkeys([*result_caveats, *notes]))
    is_synthetic = any(summary.data.synthetic for summary in summaries)
    for chart, images in zip(charts, render_charts(charts, ("pdf", "png"), is_synthetic), strict=True):
        files |= {f"{chart.name}.{file_format}": contents for file_format, contents in images.items()}
        files[f"{chart.name}.caption.txt"] = _format_caption(chart, chart_caveats).encode()
    return files


def write_paper(results: str | Path, allow_code: bool = False) -> Path:
    """Render a stored result's report again, and export its tables and charts to its subdirectory `paper/`.

    Tables are written as Markdown, CSV and booktabs LaTeX, and charts as PDF and PNG.

    Args:
        results: The output directory of `evaluate`.
        allow_code: Whether to import the result's task if it was named as `package.module:Task`.

    Returns:
        The path of `paper/`.
    """
    directory = Path(results)
    result = Result.read(directory)
    task = load_result_task(result.summary, allow_code)
    sections = task.sections(ReportView.from_result(result, task.model_column))
    write_output(
        directory, result_directory.REPORT_FILE, render_report_html(result, task.format_title(result), sections)
    )
    files = render_paper_files(sections, [result.summary])
    files["statistics.csv"] = _encode_csv(result.statistics.assign(dataset=result.summary.data.dataset), result.summary)
    for name, contents in files.items():
        write_output(directory, f"{result_directory.PAPER_DIRECTORY}/{name}", contents)
    return directory / result_directory.PAPER_DIRECTORY
