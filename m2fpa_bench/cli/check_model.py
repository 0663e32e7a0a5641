"""The `check-model` command, which finds the input preprocessing under which a recognizer scores best."""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("check-model")
@options.prepared_argument
@click.option(
    "--recognizer",
    required=True,
    metavar="FILE[,key=value]",
    help="The model file. Preprocessing that you declare is compared with the alternatives.",
)
@options.allow_code
@options.device
def command(**arguments: Any) -> None:
    """Find a recognizer's pixel range, channel order and crop."""
    from m2fpa_bench.evaluate.check_model import check_model

    output.print_text(check_model(**arguments).format_text())
