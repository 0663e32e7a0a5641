"""The `frontalize` command, which writes a frontal (or rotated) face for each input photograph."""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("frontalize")
@options.images_argument
@options.create_model_option("The frontalizer.", "warp3d-net")
@options.create_out_option("faces")
@click.option(
    "--size", type=int, help="The output size in pixels: 64, 128, 256 or 512, for a model that works at any size."
)
@click.option("--yaw", default=0.0, metavar="DEGREES", help="The target yaw, for a pose-conditioned model.")
@click.option(
    "--pitch", default=0.0, metavar="DEGREES", help="The target pitch; positive means a camera above the face."
)
@options.image_landmarks
@click.option("--pairs", is_flag=True, help="Show the aligned input beside each output.")
@options.allow_code
@options.device
@options.workers
def command(**arguments: Any) -> None:
    """Turn photographs into frontal faces."""
    from m2fpa_bench.prepare.frontalize import frontalize

    outcome = frontalize(**arguments)
    for source, reason in outcome.failure_reasons.items():
        click.echo(f"{source}: {reason}", err=True)
    if not outcome.output_paths:
        raise click.ClickException("No photograph gave a face. The reason for each is listed above.")
    output.print_text(
        f"Wrote {len(outcome.output_paths):,} faces to {arguments['out']}; {len(outcome.failure_reasons):,} failed."
    )
