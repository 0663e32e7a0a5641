"""The arrays that pass through inference together.

A *frame* is an aligned, square face image: uint8 RGB of shape (side, side, 3). A row's *target* is the real photograph
that a generated face should resemble, usually the frontal image of the same subject and scene.

A *scene* is one capture condition, such as one expression under one light. A *prepared set* is the dataset of aligned
face images (crops) that `prepare` writes, and a *row* is one image in its index.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from m2fpa_bench.results.scoring import Scoring

# The built-in keys of `InferenceBatch.images`. The first two are also the names of their scorings in a result.
ORIGINAL = Scoring.ORIGINAL.value
GENERATED = Scoring.GENERATED.value
TARGET = "target"

# A numpy array on the host, or a torch tensor on a GPU. torch is not imported for this annotation.
type Array = Any


@dataclass(frozen=True)
class InferenceBatch:
    """The inputs of N rows of a prepared set.

    Attributes:
        images: Frames of shape (N, side, side, 3) by the name of their image set, such as `ORIGINAL`.
        conditions: The arrays that a model takes besides its image, by their names in `Model.needs`: `pose` (the
            input's) and `target_pose` (the one to generate), each (N, 2) pitch and yaw in degrees, and `landmarks`
            (N, 5, 2) in pixels of the frame.
        unique_targets: The rows' target frames without repeats, or None. Many rows share one target, so this saves
            reading and uploading it for each of them.
        target_indices: Each row's index into `unique_targets`, (N,), or None.
    """

    images: dict[str, Array]
    conditions: dict[str, Array] = field(default_factory=dict)
    unique_targets: Array | None = None
    target_indices: Array | None = None

    def get_conditions(self, names: Iterable[str]) -> dict[str, Array]:
        """Return the conditions called `names`, as keyword arguments for a model."""
        return {name: self.conditions[name] for name in names}

    def with_images(self, name: str, frames: Array) -> "InferenceBatch":
        """Return a copy that has `frames` as its images called `name`."""
        return replace(self, images=self.images | {name: frames})

    def expand_targets(self) -> "InferenceBatch":
        """Return a copy that has one target frame per row in `images[TARGET]`, or itself if it has no targets."""
        if self.unique_targets is None:
            return self
        return InferenceBatch(self.images | {TARGET: self.unique_targets[self.target_indices]}, self.conditions)

    def select_arrays(self, names: Collection[str]) -> "InferenceBatch":
        """Return a batch of only the images and conditions called `names`, which may include `TARGET`."""
        batch = self.expand_targets() if TARGET in names else self
        images = {name: frames for name, frames in batch.images.items() if name in names}
        conditions = {name: array for name, array in batch.conditions.items() if name in names}
        return InferenceBatch(images, conditions)

    def select_rows(self, selector: Array) -> "InferenceBatch":
        """Return a batch of the rows that `selector`, a boolean mask or a list of indices, selects."""
        return self.expand_targets().map_arrays(lambda array: array[selector])

    def map_arrays(self, function: Callable[[Array], Array]) -> "InferenceBatch":
        """Return a batch in which every array is replaced by `function(array)`."""
        images = {name: function(frames) for name, frames in self.images.items()}
        conditions = {name: function(array) for name, array in self.conditions.items()}
        if self.unique_targets is None:
            return InferenceBatch(images, conditions)
        return InferenceBatch(images, conditions, function(self.unique_targets), function(self.target_indices))
