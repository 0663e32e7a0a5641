"""The `prepare` command, which turns a dataset into a prepared set: aligned crops, masks and their index."""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("prepare")
@options.data_argument
@options.create_out_option("prepared")
@options.size
@options.dataset_landmarks
@options.parser
@options.dataset
@options.lists
@options.protocol
@click.option("--split", type=click.Choice(["train", "test"], case_sensitive=False), help="Keep this split only.")
@options.pitch
@click.option("--fps", type=float, default=2.0, help="The number of frames to sample from each second of a video.")
@options.tracks
@options.device
@options.workers
def command(**arguments: Any) -> None:
    """Align and parse a dataset's faces.

    DATA is a dataset's directory, a directory with a subdirectory for each subject, a CSV that lists your own images,
    or a .bin verification pack. It defaults to $M2FPA_ROOT.
    """
    from m2fpa_bench.prepare import prepare

    output.print_prepared_summary(prepare(**arguments))
