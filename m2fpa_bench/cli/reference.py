"""Render docs/commands.md, the command-line reference, from the commands' own declarations.

`make command-reference` runs this module, and a test fails if the page is out of date.
"""

import inspect
from collections.abc import Iterator

import click

from m2fpa_bench.cli.group import main

_INTRODUCTION = """\
# Command-line reference

`make command-reference` generates this page from the commands, and `m2fpa-bench COMMAND --help` prints the same text.
Tables go to stdout, and progress goes to stderr. The exit code is 1 for invalid input, 2 for wrong usage, and 3 for a
failed regression gate or a result that does not verify.
"""


def _iter_contexts(context: click.Context) -> Iterator[click.Context]:
    """Yield `context`, and then one for each command below it, in the order of `--help`."""
    yield context
    if not isinstance(context.command, click.Group):
        return
    for name in context.command.list_commands(context):
        subcommand = context.command.get_command(context, name)
        if subcommand and not subcommand.hidden:
            yield from _iter_contexts(click.Context(subcommand, info_name=name, parent=context))


def _render_option_table(context: click.Context) -> str:
    """Return a Markdown table of the command's options, or "" if it has none."""
    rows = []
    for parameter in context.command.params:
        help_record = parameter.get_help_record(context) if isinstance(parameter, click.Option) else None
        if help_record:
            syntax, description = (" ".join(text.split()).replace("|", r"\|") for text in help_record)
            rows.append(f"| `{syntax}` | {description} |")
    if not rows:
        return ""
    return "\n".join(["| Option | Meaning |", "|:--|:--|", *rows])


def _render_section(context: click.Context) -> str:
    usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
    paragraphs = [
        f"## {context.command_path}",
        f"`{usage}`",
        inspect.cleandoc(context.command.help or ""),
        _render_option_table(context),
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def render_reference() -> str:
    """Return the Markdown page that lists every installed command with its options."""
    root_context = click.Context(main, info_name="m2fpa-bench", show_default=True)
    sections = [_render_section(context) for context in _iter_contexts(root_context)]
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    click.echo(render_reference(), nl=False)
