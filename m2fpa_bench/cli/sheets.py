"""The `sheets` command, which draws grids of input faces beside frontalizers' outputs, as in the M2FPA paper."""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("sheets")
@options.prepared_argument
@click.option(
    "--model",
    "models",
    multiple=True,
    required=True,
    metavar="[NAME=]FILE|DIR",
    help="A frontalizer or a directory of its outputs; may be repeated.",
)
@options.create_out_option("sheets")
@click.option(
    "--subject", multiple=True, help="A subject to show; may be repeated. The default is the first test subjects."
)
@click.option("--yaw", "yaws", multiple=True, metavar="DEGREES", help="Show each subject at this yaw; may be repeated.")
@options.pitch
@options.protocol
@options.allow_code
@options.device
def command(**arguments: Any) -> None:
    """Draw grids of input faces and frontalized outputs."""
    from m2fpa_bench.evaluate.sheets import write_sheets

    output.print_text(f"Sheets: {write_sheets(**arguments)}")
