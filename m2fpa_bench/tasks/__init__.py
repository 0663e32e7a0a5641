"""The evaluation tasks, one package each, and the classes that a user's task builds on.

A task selects the images to evaluate, scores the models' outputs for them, and creates the report's tables and charts.
"""

from m2fpa_bench.inference.source import Source
from m2fpa_bench.tasks.common.predictions import Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.task import Scores, Task

__all__ = ["Predictions", "Scores", "Selection", "Source", "Task"]
