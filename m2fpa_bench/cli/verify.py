"""The `verify` command, which repeats the evaluation that a result records and compares the metric values."""

import sys
from typing import Any

import click

from m2fpa_bench.cli import options, output
from m2fpa_bench.cli.errors import CHECK_FAILED_EXIT_CODE


@click.command("verify")
@click.argument("results", type=options.PATH, default="results")
@click.option(
    "--prepared", type=options.PATH, metavar="DIR", help="The directory that `prepare` wrote, if it has moved."
)
@options.create_model_option("The model, if it has moved.")
@click.option(
    "--recognizer",
    "recognizers",
    multiple=True,
    metavar="NAME=FILE",
    help="A recognizer's file, if it has moved; may be repeated.",
)
@click.option("--protocol", metavar="FILE", help="The protocol file, if it has moved.")
@options.allow_code
@options.device
def command(**arguments: Any) -> None:
    """Run a result's command again, and check its metrics.

    It exits with 3 if an input differs, or if a metric differs by more than the tolerance of its precision.
    """
    from m2fpa_bench.evaluate.verify import verify

    verdict = verify(**arguments)
    output.print_text(verdict.format_text())
    if not verdict.agrees:
        sys.exit(CHECK_FAILED_EXIT_CODE)
