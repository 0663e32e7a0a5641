"""Recognizers, frontalizers and pose estimators: their interface, how they are loaded, and how they are run.

- `interface` and `kinds` define a model: a network together with a declaration of its input.
- `loading` turns a name or a file into a model, and `networks` holds the published architectures.
- `runner` and `preprocessor` apply a model to images, on one of the libraries in `backends`.

A recognizer maps a face to an embedding, a frontalizer generates a frontal view of a face, and a pose estimator returns
the head's angles. A declaration is the input's size, channel order and value range.
"""

from m2fpa_bench.models.interface import CroppingModel
from m2fpa_bench.models.kinds import Frontalizer, PoseEstimator, Recognizer

__all__ = ["CroppingModel", "Frontalizer", "PoseEstimator", "Recognizer"]
