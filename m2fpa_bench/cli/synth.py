"""The `synth` command, which renders a synthetic dataset with M2FPA's directory layout and poses.

An *attribute* is an expression or glasses, and a *scene* is one combination of an attribute and a light.
"""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("synth")
@click.argument("out", type=options.PATH)
@click.option("--subjects", default=10, help="The number of subjects.")
@click.option("--test-subjects", type=int, help="The number of test subjects. The default is M2FPA's proportion.")
@click.option("--seed", default=0, help="The seed of the subjects' faces.")
@click.option("--size", default=128, help="The side of the images in pixels, from 64 to 1024.")
@options.pitch
@click.option("--yaw", "yaws", multiple=True, metavar="DEGREES", help="Keep this yaw only; may be repeated.")
@click.option(
    "--attribute", "attributes", multiple=True, help="Normal, Happy, Surprise or WearGlasses; may be repeated."
)
@click.option(
    "--light", "lights", multiple=True, help="above, ahead, aheadabove, behind, below, left or right; may be repeated."
)
@click.option(
    "--scenes",
    type=options.POSITIVE_INTEGER,
    help="Render only this many combinations of attribute and light for each subject.",
)
@options.workers
def command(**arguments: Any) -> None:
    """Render synthetic people in M2FPA's layout."""
    from shlex import quote

    from m2fpa_bench.synthetic.release import synth

    release_directory = synth(**arguments)
    output.print_text(f"Next: m2fpa-bench prepare {quote(str(release_directory))} --landmarks given --parser given")
