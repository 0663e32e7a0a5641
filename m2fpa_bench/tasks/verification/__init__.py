"""The verification task: whether the two images of each pair show the same person, as in the LFW benchmark."""

from m2fpa_bench.tasks.verification.task import Verification

__all__ = ["Verification"]
