"""The command `reproduce`, with its subcommands `benchmark`, `table4` and `table5`.

The paper is the M2FPA paper. Its Table 4 is an ablation, in which each arm trains its GAN without some losses: `adv1`
and `adv2` are adversarial, `ip` is the identity loss, and `tv` total variation. Its Table 5 is face verification on
LFW. A frontalizer generates a frontal view of a face. A prepared set is the directory of aligned faces that `prepare`
writes. A rank is one process of a torchrun job.
"""

from typing import Any

import click

from m2fpa_bench.cli import options, output

from .training_options import compile_option, precision_option

_scale_option = click.option(
    "--scale",
    type=click.Choice(["paper", "london", "small", "ci"], case_sensitive=False),
    default="paper",
    help="london takes a prepared London Set. small and ci render synthetic subjects, and need no weights.",
)
_FRONTALIZER_NAMES = "warp3d, hpen, ferrari, dr-gan, tp-gan, ff-gan, capg-gan, m2fpa-gan"


@click.group("reproduce")
def command() -> None:
    """Reproduce the paper's comparison of methods, its Table 4 or its Table 5."""


@command.command("benchmark")
@click.argument("prepared", type=options.PATH, required=False)
@options.create_out_option("benchmark")
@_scale_option
@click.option(
    "--methods", multiple=True, metavar="NAME,...", help=f"Run only these of {_FRONTALIZER_NAMES} and render3d."
)
@click.option("--seeds", type=options.POSITIVE_INTEGER, default=1, help="The number of seeds to train each GAN with.")
@options.recognizers
@click.option(
    "--steps", type=options.POSITIVE_INTEGER, help="The steps of M2FPA's GAN. The other GANs see as many images."
)
@click.option(
    "--batch-size", type=options.POSITIVE_INTEGER, help="One batch size for every GAN, in place of each preset's."
)
@options.device
@precision_option
@compile_option
def run_benchmark(**arguments: Any) -> None:
    """Train the five GANs on equal data, and score them beside the 3-D methods."""
    from ..benchmark import reproduce_benchmark

    report = reproduce_benchmark(**arguments)
    if report is None:  # Only the main rank reports.
        return
    output.print_text(f"{report.text}\n\nFiles: benchmark.csv, methods.png and tables/ in {arguments['out']}")
    if report.failed_checks:
        raise click.ClickException("Not every GAN has learnt.\n" + "\n".join(report.failed_checks))


@command.command("table4")
@click.argument("prepared", type=options.PATH, required=False)
@options.create_out_option("table4")
@_scale_option
@options.recognizers
@click.option(
    "--arm",
    "arms",
    multiple=True,
    metavar="NAME",
    help="Run only full, without-adv1-adv2, without-tv, without-ip or without-adv2.",
)
@click.option(
    "--steps",
    type=options.POSITIVE_INTEGER,
    help="The steps of each arm, for a trial. The table is then not checked against the paper.",
)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0)
@click.option(
    "--batch-size",
    type=options.POSITIVE_INTEGER,
    help="A batch size other than the paper's. The table is then not checked against the paper.",
)
@options.device
@precision_option
@compile_option
def run_table4(**arguments: Any) -> None:
    """Train and score the five arms of the ablation."""
    from ..ablation import reproduce_table4

    report = reproduce_table4(**arguments)
    if report is None:  # `--arm` was given, or this is not the main rank.
        output.print_text("Done. When every arm is finished, run the same command without --arm for the table.")
        return
    output.print_text(f"{report.text}\n\nFiles: {arguments['out'] / 'table4'}.csv, .md, .tex and .png")
    if report.failed_checks:
        raise click.ClickException("Table 4 was not reproduced.\n" + "\n".join(report.failed_checks))


@command.command("table5")
@options.prepared_argument
@options.create_model_option("A frontalizer.")
@click.option("--methods", multiple=True, metavar="NAME,...", help=f"Any of {_FRONTALIZER_NAMES}.")
@click.option("--benchmark", type=options.PATH, default="benchmark", help="The directory that has the trained GANs.")
@options.create_out_option("table5")
@options.recognizers
@options.device
def run_table5(**arguments: Any) -> None:
    """Score frontalizers on LFW, beside the published rows."""
    from ..table5 import reproduce_table5

    table = reproduce_table5(**arguments)
    output.print_text(table.format_terminal())
