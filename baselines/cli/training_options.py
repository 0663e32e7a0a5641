"""The command-line options that the training commands share: the floating-point type, and `torch.compile`."""

import click

precision_option = click.option(
    "--precision", metavar="TYPE", help="float32 or bfloat16. A new run's default is bfloat16 where the device has it."
)
compile_option = click.option(
    "--compile/--no-compile", default=None, help="By default, a GPU run of 10,000 steps or more is compiled."
)
