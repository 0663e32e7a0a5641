"""Readers of a prepared set's crops, as batches of pixels and as `ImageSet`s of their hashes.

A prepared set is the dataset that `prepare` writes. It stores one *crop* per row: an aligned, square face image, also
called a frame. A row's *target* is the real photograph that a face generated from it should resemble.

A *scene* is one capture condition, such as one expression under one light. *Conditions* are a model's inputs besides
the image: poses and landmarks. A model lists those that it takes in `needs`. A `Source` is a seeded transformation of
each crop.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import override

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError, validate_choices
from m2fpa_bench.core.plugins import hash_function
from m2fpa_bench.degrade import Degradation
from m2fpa_bench.inference.batch import ORIGINAL, TARGET, InferenceBatch
from m2fpa_bench.inference.image_set import HASH_DTYPE, ImageSet, combine_row_hashes
from m2fpa_bench.inference.source import Source
from m2fpa_bench.models.interface import EXTRA_INPUT_NAMES
from m2fpa_bench.models.poses import fill_missing_poses, get_shipped_pose_runner
from m2fpa_bench.store.prepared import PreparedDataset

# The cache key of unchanged crops, which their row hashes identify completely.
_CROPS_CACHE_KEY = "crops"


class CropReader:
    """Reads each row's input and target from a prepared set.

    Normally a row's input is its own crop, and its target is the frontal image of the same scene. With `from_frontal`
    the two are swapped, for models that rotate a frontal face to the row's pose.

    Attributes:
        prepared: The prepared set.
        from_frontal: Whether inputs and targets are swapped.
        target_rows: The row of each row's target, or -1 if it has no usable one.
        input_hashes: The hash of each row's input crop, or an empty string if it has no usable one.
        target_hashes: The same for each row's target.
        export_suffix: The suffix that `export` appends to the names of these crops.
    """

    export_suffix = ""

    def __init__(self, prepared: PreparedDataset, from_frontal: bool = False) -> None:
        self.prepared = prepared
        self.from_frontal = from_frontal
        index = prepared.index
        # `crop` is the hash of a row's pixels, empty if alignment failed. `target` is the row of its frontal image, or
        # -1.
        crop_hashes = index.crop.to_numpy().astype(HASH_DTYPE)
        input_rows = np.arange(len(index))
        has_frontal = (index.target >= 0) & (crop_hashes[index.target] != b"")
        frontal_rows = np.where(has_frontal, index.target, -1)
        target_rows = frontal_rows
        if from_frontal:
            has_both_crops = (frontal_rows >= 0) & (crop_hashes != b"")
            input_rows = np.where(has_both_crops, frontal_rows, -1)
            target_rows = np.where(has_both_crops, np.arange(len(index)), -1)
        self._input_rows = input_rows
        self.target_rows = target_rows
        self.input_hashes = np.where(input_rows >= 0, crop_hashes[input_rows], b"")
        self.target_hashes = np.where(target_rows >= 0, crop_hashes[target_rows], b"")

    def create_input_mask(self, rows: Collection[int]) -> np.ndarray:
        """Return a boolean mask over the whole prepared set of those `rows` that have a usable input crop."""
        return self.prepared.index.index.isin(rows) & (self.input_hashes != b"")

    def create_input_images(self, row_mask: np.ndarray, needs: Sequence[str] = ()) -> ImageSet:
        """Return the image set of the input crops in the boolean `row_mask`.

        If a model `needs` conditions such as `pose`, the row hashes also cover the poses and landmarks.
        """
        row_hashes = np.where(row_mask, self.input_hashes, b"")
        cache_key = _CROPS_CACHE_KEY
        if needs:
            poses = self.prepared.get_poses(self._input_rows)
            landmarks = self.prepared.get_landmarks(self._input_rows).reshape(len(row_mask), -1)
            conditions = [poses, landmarks]
            if self.from_frontal:
                conditions.append(self._get_target_poses(np.arange(len(row_mask))))
            row_hashes = combine_row_hashes(row_hashes, *conditions)
            if "pose" in needs and np.isnan(poses[row_mask]).any():
                # Unknown poses are estimated when they are read, so the results depend on the estimator.
                cache_key += str(get_shipped_pose_runner().model.fingerprint)
        return ImageSet(ORIGINAL, cache_key, row_hashes, needs=needs)

    def create_target_images(self, row_mask: np.ndarray) -> ImageSet:
        """Return the image set of the targets of the rows in the boolean `row_mask`."""
        return ImageSet(TARGET, _CROPS_CACHE_KEY, self.target_hashes).select_rows(row_mask)

    def create_transformed_images(self, source: Source, row_mask: np.ndarray) -> ImageSet:
        """Return the image set that `source` makes from the input crops in the boolean `row_mask`."""
        validate_choices(source.needs, EXTRA_INPUT_NAMES, f"The source {source.name} cannot be given")
        inputs = self.create_input_images(row_mask, source.needs)
        code_hash = hash_function(source.change)

        def transform_batch(batch: InferenceBatch, rows: np.ndarray) -> np.ndarray:
            frames = []
            for index, row in enumerate(rows):
                conditions = {name: batch.conditions[name][index] for name in source.needs}
                frames.append(self._transform_frame(source, row, batch.images[ORIGINAL][index], conditions))
            return np.stack(frames)

        cache_key = code_hash and fingerprint.hash_values(code_hash, inputs.cache_key, source.recorded_settings)
        return replace(inputs, name=source.name, cache_key=cache_key, generate=transform_batch)

    def read_batch(self, rows: np.ndarray, array_names: Collection[str]) -> InferenceBatch:
        """Read the input frames of `rows`, and those conditions and targets that `array_names` lists.

        A pose that the dataset does not give is estimated here, with the built-in pose estimator.
        """
        input_rows = self._input_rows[rows]
        frames = self.prepared.read_crops(input_rows)
        conditions = {}
        if "pose" in array_names or "landmarks" in array_names:
            conditions["landmarks"] = self.prepared.get_landmarks(input_rows)
        if "pose" in array_names:
            conditions["pose"] = fill_missing_poses(
                self.prepared.get_poses(input_rows), frames, conditions["landmarks"]
            )
        if "target_pose" in array_names:
            conditions["target_pose"] = self._get_target_poses(rows)
        if TARGET not in array_names:
            return InferenceBatch({ORIGINAL: frames}, conditions)
        # A row without a target gets its own crop as a placeholder.
        target_rows = np.where(self.target_rows[rows] >= 0, self.target_rows[rows], rows)
        unique_rows, target_indices = np.unique(target_rows, return_inverse=True)
        return InferenceBatch({ORIGINAL: frames}, conditions, self.prepared.read_crops(unique_rows), target_indices)

    def read_model_inputs(self, rows: np.ndarray, needs: Collection[str]) -> dict[str, np.ndarray]:
        """Read the input frames of `rows` under the key `original`, and the conditions `needs` under their names."""
        batch = self.read_batch(rows, needs)
        return batch.images | batch.conditions

    def _get_target_poses(self, rows: np.ndarray) -> np.ndarray:
        """Return the pitch and yaw in degrees that a generated face should have, (len(rows), 2)."""
        return self.prepared.get_poses(rows) if self.from_frontal else np.zeros((len(rows), 2), np.float32)

    def _transform_frame(
        self, source: Source, row: int, frame: np.ndarray, conditions: dict[str, np.ndarray]
    ) -> np.ndarray:
        rng = np.random.default_rng([source.seed, int(self.input_hashes[row], 16)])
        image = source.change(frame, rng, **source.settings, **conditions)
        if getattr(image, "shape", None) != frame.shape or image.dtype != np.uint8:
            raise UserError(f"The source {source.name} must return uint8 pixels of the shape {frame.shape}.")
        return image


class DegradedCropReader(CropReader):
    """Applies a degradation, such as blur, to each input crop as it is read.

    Poses, landmarks and targets remain those of the clean crops.
    """

    def __init__(self, prepared: PreparedDataset, degradation: Degradation, seed: int) -> None:
        super().__init__(prepared)
        self.export_suffix = degradation.format_crop_suffix(seed)
        # An occlusion, such as sunglasses, is positioned on the face.
        self._degradation_needs = ("pose", "landmarks") if degradation.kind.is_occlusion else ()
        settings = {"level": degradation.level}
        source = Source(
            str(degradation), degradation.operation, settings, self._degradation_needs, degradation.resolve_seed(seed)
        )
        self._degraded_images = CropReader(prepared).create_transformed_images(source, self.input_hashes != b"")

    @override
    def create_input_images(self, row_mask: np.ndarray, needs: Sequence[str] = ()) -> ImageSet:
        inputs = super().create_input_images(row_mask, needs) if needs else self._degraded_images.select_rows(row_mask)
        cache_key = fingerprint.hash_values(inputs.cache_key, self._degraded_images.cache_key)
        return ImageSet(ORIGINAL, cache_key, inputs.row_hashes, needs=needs)

    @override
    def read_batch(self, rows: np.ndarray, array_names: Collection[str]) -> InferenceBatch:
        clean_batch = super().read_batch(rows, {*array_names, *self._degradation_needs})
        return clean_batch.with_images(ORIGINAL, self._degraded_images.generate(clean_batch, rows))

    def read_frames(self, rows: np.ndarray) -> np.ndarray:
        """Read the degraded frames of `rows`, uint8 (len(rows), side, side, 3)."""
        return self.read_batch(rows, ()).images[ORIGINAL]
