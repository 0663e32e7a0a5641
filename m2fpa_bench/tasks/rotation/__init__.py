"""The rotation task: a model turns each frontal image to other poses, and is compared with real photographs of them."""

from m2fpa_bench.tasks.rotation.task import Rotation

__all__ = ["Rotation"]
