"""The command `evaluate`, whose options are derived from the fields of `EvaluateOptions`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from m2fpa_bench.cli import options, output
from m2fpa_bench.core.logging import is_main_process
from m2fpa_bench.evaluate.options import OptionDeclaration, get_option_declarations


def _get_click_type(declaration: OptionDeclaration) -> Any:
    if declaration.choices:
        return click.Choice(declaration.choices, case_sensitive=False)
    if declaration.minimum is not None:
        return click.IntRange(min=declaration.minimum)
    return options.PATH if declaration.value_type is Path else declaration.value_type


def _create_click_decorator(name: str, declaration: OptionDeclaration) -> Callable[..., Any]:
    """Return the decorator that adds the field `name` of `EvaluateOptions` to a command."""
    default = declaration.default
    if declaration.is_positional:
        return click.argument(name, type=_get_click_type(declaration), default=default)
    if name == "model":
        # This shared option rejects a repeated --model, where click would silently keep the last.
        return options.create_model_option(declaration.help)
    flag = declaration.get_flag(name)
    if declaration.value_type is bool:
        # A default of None makes the flag three-valued: on, off, or decided by `evaluate`.
        flags = f"--{flag}/--no-{flag}" if default is None else f"--{flag}"
        return click.option(flags, name, is_flag=True, default=default, help=declaration.help)
    return click.option(
        f"--{flag}",
        name,
        type=_get_click_type(declaration),
        multiple=declaration.is_repeatable,
        default=default or () if declaration.is_repeatable else default,
        metavar=declaration.metavar,
        help=declaration.help,
    )


def _add_evaluate_options(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate `function` with every field of `EvaluateOptions`."""
    # Decorators apply from the bottom up, so this lists the options in the order of their declaration.
    for name, declaration in reversed(get_option_declarations().items()):
        function = _create_click_decorator(name, declaration)(function)
    return function


@click.command("evaluate")
@_add_evaluate_options
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Score recognizers, a frontalizer or a pose estimator."""
    from m2fpa_bench.evaluate import evaluate

    result_directory = evaluate(**arguments)
    if not as_json:
        output.print_result(result_directory)
    elif is_main_process():
        from m2fpa_bench.results.reporting.json_output import build_result_json

        output.print_json(build_result_json(result_directory))
