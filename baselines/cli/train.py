"""The command `train`.

A prepared set is the directory of aligned faces that `prepare` writes, and a protocol selects its training subjects. A
run is the output directory, from which training can continue. A preset is a named set of default settings, and a rank
is one process of a torchrun job. `baselines.train.train` documents each option.
"""

from inspect import signature
from typing import Any

import click

from m2fpa_bench.cli import options, output

from .training_options import compile_option, precision_option


def _parse_setting_assignments(
    context: click.Context, parameter: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, str]:
    """Convert the values of `--set`, each KEY=VALUE, to a dict. This is the option's click callback."""
    settings = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise click.BadParameter(f"Write KEY=VALUE, not {assignment!r}. `train --settings` lists the keys.")
        settings[key] = value.strip()
    return settings


@click.command("train")
@options.prepared_argument
@options.create_out_option("run")
@click.option(
    "--method",
    metavar="NAME",
    help="m2fpa-gan (the default), dr-gan, tp-gan, ff-gan, capg-gan, warp3d-net, head-pose, recognizer, "
    "or module:factory.",
)
@click.option("--preset", type=click.Choice(["paper", "small"], case_sensitive=False), help="The default is paper.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    callback=_parse_setting_assignments,
    metavar="KEY=VALUE",
    help="Change a setting, like rate=1e-4, weights.ip=0.5 or steps=20000; may be repeated.",
)
@click.option("--settings", "should_list_settings", is_flag=True, help="List the method's settings, and train nothing.")
@click.option(
    "--generator", metavar="MODULE:BUILD[,KEY=VALUE]", help="Your own network in place of the paper's generator."
)
@click.option("--recognizer", metavar="NAME[=FILE]", help="The recognizer that `--method recognizer` fine-tunes.")
@click.option(
    "--without",
    multiple=True,
    type=str.lower,
    metavar="LOSS",
    help="Drop one of a GAN's losses, such as adv2 or ip; may be repeated.",
)
@options.protocol
@click.option(
    "--steps", type=options.POSITIVE_INTEGER, help="Stop at this step. `--set steps=N` changes the schedule's length."
)
@click.option(
    "--identity",
    multiple=True,
    metavar="NAME[=FILE]",
    help="The identity loss's recognizer; may be repeated. The default is sface if the protocol uses it, "
    "else lightcnn29v2.",
)
@click.option("--start", metavar="FILE", help="Start from this checkpoint's weights.")
@click.option(
    "--batch-size", type=options.POSITIVE_INTEGER, help="The batch size over all ranks. The default is the method's."
)
@click.option(
    "--validate", type=options.POSITIVE_INTEGER, metavar="N", help="Hold out N training subjects, and keep best.pt."
)
@click.option(
    "--validate-every",
    type=options.POSITIVE_INTEGER,
    metavar="STEPS",
    help="By default a schedule has 5 to 20 validations.",
)
@click.option("--keep-every", type=options.POSITIVE_INTEGER, metavar="STEPS", help="Keep numbered checkpoints.")
@click.option("--seed", type=int, help="The default is 0.")
@click.option(
    "--save-every",
    type=options.POSITIVE_INTEGER,
    metavar="STEPS",
    help="By default, saving takes about 2% of the time.",
)
@options.allow_code
@options.device
@precision_option
@compile_option
def command(should_list_settings: bool, **arguments: Any) -> None:
    """Train the paper's GAN or another method, or continue a run."""
    from m2fpa_bench.training.record import BEST_CHECKPOINT_FILE
    from m2fpa_bench.training.settings import format_settings

    from ..train import method_settings, train

    if should_list_settings:
        # `method_settings` takes only the options that affect the settings.
        settings_arguments = {name: arguments[name] for name in signature(method_settings).parameters}
        output.print_text("\n".join(format_settings(method_settings(**settings_arguments))))
        return
    checkpoint_path = train(**arguments)
    output.print_text(f"Checkpoint: {checkpoint_path}")
    best_checkpoint_path = checkpoint_path.with_name(BEST_CHECKPOINT_FILE)
    if best_checkpoint_path.exists():
        output.print_text(f"Best in validation: {best_checkpoint_path}")
