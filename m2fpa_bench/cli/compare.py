"""The `compare` command: paired significance tests between results, and the regression gate for CI.

A result is a directory that `evaluate` wrote, and the first one is the baseline. The *gate* is the pass or fail that
`--fail-if-worse` or `--margin` requests. A *scoring* says which images were embedded: the original ones, a
frontalizer's, or both (`fused`). A *method* is one model, whose runs with different seeds are pooled.
"""

import sys
from pathlib import Path
from typing import Any

import click

from m2fpa_bench.cli import options, output
from m2fpa_bench.cli.errors import CHECK_FAILED_EXIT_CODE


@click.command("compare")
@click.argument("results", nargs=-1, required=True, metavar="[NAME=]RESULTS[,RESULTS...]...")
@click.option(
    "--fail-if-worse", is_flag=True, help="Exit with 3 if a result is significantly worse than the first on any metric."
)
@click.option(
    "--margin",
    type=float,
    metavar="POINTS",
    help="Exit with 3 unless every metric is shown to be at most this many percentage points worse.",
)
@click.option(
    "--recalibrate",
    is_flag=True,
    help="A gate also tests each result at the first one's similarity threshold. Omit that test, "
    "because you will deploy a new threshold.",
)
@click.option(
    "--scoring",
    "scorings",
    multiple=True,
    metavar="NAME",
    help="Compare only this scoring, such as fused; may be repeated.",
)
@click.option("--out", type=options.PATH, help="Also write the tables and plots to this directory.")
@click.option("--cite", type=options.PATH, metavar="CSV", help="Metric values from other papers, to show beside these.")
@options.as_json
@options.allow_code
def command(out: Path | None, as_json: bool, **arguments: Any) -> None:
    """Test which results are better or worse than the first.

    Runs that differ only in their seed are one method, and NAME=A,B,C groups any others.
    """
    from m2fpa_bench.results.compare import compare

    comparison = compare(**arguments)
    if out:
        comparison.save(out)
    if as_json:
        output.print_json(comparison.data())
    else:
        output.print_text(comparison.format_text())
    if comparison.gate and not comparison.gate.passed:
        sys.exit(CHECK_FAILED_EXIT_CODE)
