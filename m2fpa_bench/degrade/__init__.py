"""Image degradations for `evaluate --degrade`, such as blur, noise and a face mask.

Importing this package does not import OpenCV: an image operation is loaded when it is first used.
"""

from m2fpa_bench.degrade.degradation import CLEAN_LABEL, Degradation
from m2fpa_bench.degrade.kinds import KINDS
from m2fpa_bench.degrade.parsing import parse_degradations

__all__ = ["CLEAN_LABEL", "KINDS", "Degradation", "parse_degradations"]
