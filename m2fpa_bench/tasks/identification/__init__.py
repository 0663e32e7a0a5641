"""The identification task: each probe image is searched for in a gallery of enrolled subjects."""

from m2fpa_bench.tasks.identification.task import Identification

__all__ = ["Identification"]
