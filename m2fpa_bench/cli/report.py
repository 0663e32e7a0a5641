"""The `report` command, which exports a stored result's tables and plots, and renders its HTML report again."""

from pathlib import Path

import click

from m2fpa_bench.cli import options, output


@click.command("report")
@click.argument("results", type=options.PATH, default="results")
@options.allow_code
def command(results: Path, allow_code: bool) -> None:
    """Write a result's tables and plots for a paper.

    Tables go to RESULTS/paper as Markdown, CSV and LaTeX, and plots as PDF and PNG. report.html is rendered again.
    """
    from m2fpa_bench.results.write import write_paper

    output.print_text(f"Tables and plots: {write_paper(results, allow_code)}")
