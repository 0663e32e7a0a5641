"""The `weights` commands, which list and download the published model weights."""

import click

from m2fpa_bench.cli import output


@click.group("weights")
def command() -> None:
    """List or fetch the published weights."""


@command.command("list")
def list_weights() -> None:
    """Show each file's state, and how to get those that are missing."""
    from m2fpa_bench.core import weights

    for name, published in weights.MODELS_WITH_WEIGHTS.items():
        # `ok`, `missing`, `damaged`, or `present` if there is no published hash to check. `terms` is the licence.
        state = weights.state(name)
        output.print_text(f"{name:13} {state:8} {published.file} ({published.terms})")
        if state in ("missing", "damaged"):
            output.print_text(f"  {weights.format_download_hint(name)}")


@command.command("fetch")
@click.argument("names", nargs=-1)
def fetch_weights(names: tuple[str, ...]) -> None:
    """Download the named files, or all that have a URL, and check their hashes."""
    from m2fpa_bench.core import weights

    weights.fetch(names)
