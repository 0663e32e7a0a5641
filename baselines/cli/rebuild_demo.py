"""The command `rebuild-demo`, which trains the two recognizers and the frontalizer of `demo` on synthetic faces."""

from pathlib import Path

import click

from m2fpa_bench.cli import options, output


@click.command("rebuild-demo")
@click.argument("out", type=options.PATH)
def command(out: Path) -> None:
    """Train the demo's three models from scratch."""
    from ..rebuild import rebuild_demo

    model_paths = rebuild_demo(out)
    output.print_text("\n".join(map(str, model_paths)))
