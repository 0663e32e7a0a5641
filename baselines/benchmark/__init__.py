"""`reproduce benchmark`: the published frontalization methods, trained and evaluated under equal conditions."""

from .run import reproduce_benchmark

__all__ = ["reproduce_benchmark"]
