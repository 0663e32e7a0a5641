"""The `demo` command, which runs the whole pipeline on synthetic faces with the shipped demo models."""

from pathlib import Path

import click

from m2fpa_bench.cli import options, output


@click.command("demo")
@options.create_out_option("demo")
@click.option("--seed", default=0, help="The seed of the synthetic test subjects.")
def command(out: Path, seed: int) -> None:
    """Run the whole pipeline on synthetic faces, offline."""
    from m2fpa_bench.synthetic.demo import demo

    output.print_result(demo(out, seed))
    output.print_text("These faces and models are synthetic. Next, for real data:")
    output.print_text("  m2fpa-bench weights fetch\n  m2fpa-bench prepare PATH/TO/M2FPA\n  m2fpa-bench evaluate")
