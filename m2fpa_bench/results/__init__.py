"""Stored results of `evaluate`: `result.json` and tables, reports (`reporting`) and comparisons (`comparison`)."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from m2fpa_bench.results.result import Result


def load(folder: str | Path) -> "Result":
    """Read the result that `evaluate` wrote to the directory `folder`. It needs neither the models nor the images."""
    # Imported here, so that importing this package does not import pandas.
    from m2fpa_bench.results.result import Result

    return Result.read(Path(folder))
