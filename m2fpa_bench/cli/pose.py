"""The `pose` command, which writes the estimated head pose of each input photograph to a CSV file."""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("pose")
@options.images_argument
@options.create_out_option("poses.csv", "The CSV to write.")
@options.create_model_option("The head-pose estimator.", "head-pose")
@options.image_landmarks
@options.allow_code
@options.workers
def command(**arguments: Any) -> None:
    """Estimate the yaw, pitch and roll of photographs."""
    from m2fpa_bench.core.logging import get_logger
    from m2fpa_bench.core.outputs import is_stream
    from m2fpa_bench.prepare.pose import estimate_poses

    poses = estimate_poses(**arguments)
    failure_count = (poses.failure != "").sum()
    message = f"Wrote {len(poses) - failure_count:,} poses to {arguments['out']}; {failure_count:,} photographs failed."
    if is_stream(arguments["out"]):  # The CSV may be going to stdout, so the message goes to stderr.
        get_logger(__name__).info(message)
    else:
        output.print_text(message)
