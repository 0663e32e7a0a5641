"""What commands print to stdout. Under torchrun, only the main process (rank 0) prints."""

import json
import sys
from pathlib import Path

import click

from m2fpa_bench.core.logging import is_main_process


def print_text(text: str) -> None:
    """Print `text`, ending in exactly one newline."""
    if is_main_process():
        click.echo(text.rstrip("\n"))


def print_json(data: object) -> None:
    """Print `data` as strict JSON, in which NaN is an error."""
    print_text(json.dumps(data, indent=1, allow_nan=False))


def print_result(results_directory: Path) -> None:
    """Print what `evaluate` wrote: its one-screen summary to a terminal, or every table to a pipe."""
    from m2fpa_bench.results import result_directory

    if not is_main_process():
        return
    summary_path = results_directory / result_directory.SHORT_TEXT_FILE
    tables_path = results_directory / result_directory.TABLES_FILE
    if sys.stdout.isatty() and summary_path.exists():
        print_text(summary_path.read_text(encoding="utf-8"))
        print_text(f"\nAll tables: {tables_path}")
    else:
        print_text(tables_path.read_text(encoding="utf-8"))
        print_text("")
    print_text(f"Report: {results_directory / result_directory.REPORT_FILE}")


def print_prepared_summary(prepared_directory: Path) -> None:
    """Print how many images were aligned and how many failed, for the directory that `prepare` or `profiles` wrote."""
    from m2fpa_bench.prepare.summary import format_preparation_summary

    print_text(format_preparation_summary(prepared_directory))
