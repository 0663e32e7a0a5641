"""The command `rebuild`, which trains again one of the two models for real faces that come with the package.

`head-pose` estimates a head's pose, and `warp3d-net` generates frontal faces. The London Set and Pointing'04 are the
face datasets that they train on. The identity loss, which only `warp3d-net` has, compares a recognizer's embeddings.
"""

from typing import Any

import click

from m2fpa_bench.cli import options, output

from .training_options import precision_option


@click.command("rebuild")
@click.argument("model", type=click.Choice(["head-pose", "warp3d-net"]))
@click.option("--london", type=options.PATH, required=True, help="A copy of the London Set.")
@click.option("--pointing04", type=options.PATH, required=True, help="A copy of Pointing'04.")
@options.create_out_option(None)
@click.option("--identity", default="sface", metavar="NAME[=FILE]", help="The identity loss's recognizer.")
@click.option("--steps", type=options.POSITIVE_INTEGER, help="Stop early, for a trial.")
@precision_option
def command(**arguments: Any) -> None:
    """Train a shipped model for real faces from scratch."""
    from ..rebuild import rebuild

    model_path = rebuild(**arguments)
    output.print_text(str(model_path))
