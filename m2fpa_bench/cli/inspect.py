"""The `inspect` command, which checks a copy of a dataset against its protocol without decoding any image.

A protocol says which subjects and images are used for training and testing, and how many to expect.
"""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("inspect")
@options.data_argument
@options.dataset
@options.lists
@options.protocol
@options.tracks
def command(**arguments: Any) -> None:
    """Count a dataset's images, and list what is missing."""
    from m2fpa_bench.dataset.inspect import inspect
    from m2fpa_bench.results.reporting.inspection import format_inspection

    output.print_text(format_inspection(inspect(**arguments)))
