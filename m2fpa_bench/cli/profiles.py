"""The `profiles` command, which renders non-frontal training views from frontal photographs.

It writes them as a prepared set, the directory of aligned faces that training reads.
"""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("profiles")
@click.argument("data", type=options.PATH)
@options.create_out_option("prepared")
@options.size
@click.option("--views", default=56, help="The number of non-frontal poses to render for each photograph, of 56.")
@click.option(
    "--test-images",
    type=int,
    help="The number of photographs to hold out. The default is 3,451 for CelebA-HQ, else a tenth.",
)
@options.dataset_landmarks
@options.parser
@click.option(
    "--dataset",
    metavar="NAME",
    help="celeba-hq, for a copy without its identity files; or a name that `prepare` takes.",
)
@options.lists
@click.option("--seed", default=0, help="The seed that selects the poses and the held-out photographs.")
@options.device
@options.workers
def command(**arguments: Any) -> None:
    """Render training pairs from frontal photographs.

    DATA is CelebA-HQ, a directory of frontal faces, a CSV of them, or a dataset whose frontal images are taken.
    """
    from m2fpa_bench.synthetic.profiles import render_profiles

    output.print_prepared_summary(render_profiles(**arguments))
