"""Scoring models on a prepared set, which is the dataset of aligned faces that `prepare` writes.

Start reading at `run.run_evaluation`, which calls each stage in turn. The package also holds the commands that reuse
those stages or their inputs: `verify`, `check_model`, `export` and `sheets`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from m2fpa_bench.evaluate.run import evaluate

__all__ = ["evaluate"]


def __getattr__(name: str) -> Any:
    """Import `evaluate` on first use, so that `--help` can read the module `options` without numpy and pydantic."""
    if name != "evaluate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from m2fpa_bench.evaluate.run import evaluate

    return evaluate
