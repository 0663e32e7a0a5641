"""`python -m benchmarks [CASE]...`: run the CPU benchmarks, and print a Markdown table. Use an idle machine."""

import os
import tempfile
from pathlib import Path

import click

from benchmarks.cases import CASES
from benchmarks.inputs import BenchmarkInputs
from benchmarks.timing import BenchmarkRow

_TABLE_HEADER = "| Work | Seconds | Baseline | Ratio | Target | Peak GB |\n|:--|--:|--:|--:|--:|--:|"


def format_table_row(row: BenchmarkRow) -> str:
    """Return `row` as a line of the Markdown table."""
    baseline = f"{row.baseline_seconds:.1f}" if row.baseline_seconds else ""
    speedup = f"{row.baseline_seconds / row.seconds:.2f}x" if row.baseline_seconds else ""
    memory = f"{row.peak_gigabytes:.1f}" if row.peak_gigabytes else ""
    return f"| {row.description} | {row.seconds:.2f} | {baseline} | {speedup} | {row.target} | {memory} |"


@click.command()
@click.argument("case_names", nargs=-1, type=click.Choice(list(CASES)))
@click.option(
    "--data",
    "data_directory",
    envvar="M2FPA_BENCH_TEST_DATA",
    required=True,
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
)
def main(case_names: tuple[str, ...], data_directory: Path) -> None:
    """Time each CASE, or all cases, against its baseline."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The baselines run on the CPU, so the package must too.
    click.echo(_TABLE_HEADER)
    with tempfile.TemporaryDirectory() as work_directory:
        inputs = BenchmarkInputs(Path(work_directory), data_directory)
        for case_name in case_names or CASES:
            for row in CASES[case_name](inputs):
                click.echo(format_table_row(row))


main()
