"""One training loop for any trainable method.

A user subclasses `Method`, which defines networks, one training step and the exported model. `run.run_training` starts
or resumes a run of it, `loop` iterates over the steps, and `run_directory` writes the checkpoints.
"""

from m2fpa_bench.training.augment import Augmentation
from m2fpa_bench.training.method import Export, Method
from m2fpa_bench.training.settings import Settings

__all__ = ["Augmentation", "Export", "Method", "Settings"]
