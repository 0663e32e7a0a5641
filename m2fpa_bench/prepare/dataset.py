"""A torch `Dataset` over a prepared set (the aligned face crops that `m2fpa-bench prepare` writes).

An item pairs an input image with its target: the frontal image of the same subject and scene. A scene is one recording
condition, such as an expression under one light. An item index counts this dataset's items, and a row index is a
position in the prepared set's table of images.

A protocol divides the images into training images, the gallery (the enrolled images) and probes (the queries). *Binned*
angles are rounded to the step by which the protocol's tables group poses.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.protocol import load_builtin_protocols
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.preprocessor import PixelCropper
from m2fpa_bench.store.prepared import PreparedDataset, RowIndices

_IMAGE_KEYS = ("input", "target", "masks")


class FrontalPairBatch(TypedDict):
    """An item of `FrontalPairs`, or a batch of items, whose tensors then have a leading batch dimension.

    Attributes:
        input: uint8 RGB, (3, size, size).
        landmarks: float32 (5, 2), in the pixels of `input`.
        pose: float32 (pitch, yaw) in degrees, binned as in the protocol's tables.
        angles: float32 (pitch, yaw) of the camera's direction in degrees, unbinned.
        subject: The subject's index in `FrontalPairs.subjects`.
        target: The target image. It and the next three keys are absent if the dataset is not `paired`.
        target_landmarks: The target's `landmarks`.
        target_pose: The target's `pose`.
        target_angles: The target's `angles`.
        masks: The target's hair, skin and facial features as coverage from 0 to 255, uint8 (3, size, size). Absent
            if the set has no masks.
    """

    input: Tensor
    landmarks: Tensor
    pose: Tensor
    angles: Tensor
    subject: Tensor
    target: NotRequired[Tensor]
    target_landmarks: NotRequired[Tensor]
    target_pose: NotRequired[Tensor]
    target_angles: NotRequired[Tensor]
    masks: NotRequired[Tensor]


def to_channels_first(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `batch` with its `input`, `target` and `masks` permuted from (N, H, W, C) to (N, C, H, W)."""
    return {key: values.permute(0, 3, 1, 2) if key in _IMAGE_KEYS else values for key, values in batch.items()}


class FrontalPairs(Dataset[FrontalPairBatch]):
    """Each image of a protocol's split, with the frontal image of the same subject and scene.

    `FrontalPairBatch` lists the keys of an item. Images that failed alignment, or whose target is missing or failed,
    are excluded.

    Args:
        prepared: The prepared set's directory.
        split: "train", or "test" for the protocol's probes.
        protocol: A shipped protocol's name or a protocol file. None gives the default protocol of the data.
        crop: "frame" for the stored crops. A crop's name or a `Recognizer` gives that recognizer's crop instead.
        frontals: Whether the split's frontal targets and gallery images are inputs too.
        paired: Whether items have targets. If not, an image without a target is included.
        held_out: Subjects, as `dataset/id`, that leave the training split and form the test split.

    Attributes:
        prepared: The prepared set.
        protocol: The protocol, with the subjects of `held_out` moved.
        rows: The row of the prepared set's index for each item.
        subjects: The sorted subjects of the items, as `dataset/id`.
        labels: The index in `subjects` of each item's subject.
        paired: Whether items have targets.
        has_masks: Whether items have `masks`.
        excluded_count: The number of the split's images that were excluded.
    """

    def __init__(
        self,
        prepared: str | Path = "prepared",
        split: str = "train",
        protocol: str | Path | None = None,
        *,
        crop: str | Recognizer = "frame",
        frontals: bool = False,
        paired: bool = True,
        held_out: Sequence[str] = (),
    ) -> None:
        if split not in ("train", "test"):
            raise UserError(f"The split must be train or test, not {split!r}.")
        self.prepared = PreparedDataset(prepared)
        self.paired = paired
        self.protocol = self.prepared.resolve_protocol(protocol).with_validation_subjects(
            held_out, self.prepared.manifest.dataset
        )
        split_rows = self._select_split_rows(split, frontals)
        self.rows = self._drop_unusable_rows(split_rows)
        self.excluded_count = len(split_rows) - len(self.rows)
        if self.rows.empty:
            raise UserError(self._format_empty_split_message(prepared, split))
        self.subjects = self.prepared.list_subjects(self.rows)
        self.labels = pd.factorize(self.rows.subject, sort=True)[0]
        self.has_masks = paired and self.prepared.manifest.parser != "none"
        self._input_row_indices = self.rows.index.to_numpy()
        self._target_row_indices = self.rows.target.to_numpy()
        self._binned_poses = bin_poses(self.prepared.index[["pitch", "yaw"]], self.protocol.bin).to_numpy(np.float32)
        self._recognizer_cropper = None if crop == "frame" else PixelCropper(crop, self.prepared.size)

    def _select_split_rows(self, split_name: str, include_frontals: bool) -> pd.DataFrame:
        split = self.prepared.create_split(self.protocol)
        rows = split.train if split_name == "train" else split.probes
        if not include_frontals:
            return rows
        row_indices = rows.index.union(rows.target[rows.target >= 0].unique())
        if split_name == "test":
            row_indices = row_indices.union(split.gallery.index)
        return bin_poses(self.prepared.index, self.protocol.bin).loc[row_indices]

    def _drop_unusable_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        has_crop = (self.prepared.index.failure == "").to_numpy()
        is_usable = has_crop[rows.index]
        if self.paired:
            is_usable = is_usable & (rows.target >= 0) & has_crop[rows.target]
        return rows[is_usable]

    def _format_empty_split_message(self, directory: str | Path, split_name: str) -> str:
        message = f"Under the protocol {self.protocol.name}, {directory} has no {split_name} image"
        message += " with a frontal target." if self.paired else "."
        # A dataset that is used only for testing may ship a second protocol, which has a training split.
        alternative_name = f"{self.protocol.name}-split"
        if alternative_name in load_builtin_protocols():
            message += f" Try --protocol {alternative_name}."
        return message

    def __len__(self) -> int:
        return len(self._input_row_indices)

    def __getitem__(self, item_index: int) -> FrontalPairBatch:
        return self.__getitems__([item_index])[0]

    def __getitems__(self, item_indices: Sequence[int]) -> list[FrontalPairBatch]:
        """Return several items. `DataLoader` prefers this method, which opens each shard file only once."""
        batch = to_channels_first(
            {key: torch.from_numpy(array) for key, array in self.read_arrays(item_indices).items()}
        )
        return [
            cast(FrontalPairBatch, {key: values[offset].contiguous() for key, values in batch.items()})
            for offset in range(len(item_indices))
        ]

    def read_arrays(
        self, item_indices: RowIndices, target_row_indices: RowIndices | None = None
    ) -> dict[str, np.ndarray]:
        """Read several items as numpy arrays, for code that augments them and adds keys of its own.

        Args:
            item_indices: The items.
            target_row_indices: For each item, a row to use instead of its frontal target. There are then no `masks`,
                because only frontal targets have them.

        Returns:
            The keys of `FrontalPairBatch`, with images as (N, size, size, 3).
        """
        indices = np.asarray(item_indices)
        frontal_row_indices = self._target_row_indices[indices]
        arrays = self._read_rows(self._input_row_indices[indices], image_key="input", key_prefix="")
        if self.paired:
            row_indices = frontal_row_indices if target_row_indices is None else np.asarray(target_row_indices)
            arrays |= self._read_rows(row_indices, image_key="target", key_prefix="target_")
        if self.has_masks and target_row_indices is None:
            arrays["masks"] = self._apply_recognizer_crop(self.prepared.read_masks(frontal_row_indices))
        arrays["subject"] = self.labels[indices]
        return arrays

    def _apply_recognizer_crop(self, images: np.ndarray) -> np.ndarray:
        return self._recognizer_cropper(images) if self._recognizer_cropper else images

    def _read_rows(self, row_indices: np.ndarray, image_key: str, key_prefix: str) -> dict[str, np.ndarray]:
        landmarks = self.prepared.get_landmarks(row_indices)
        if self._recognizer_cropper:
            landmarks = self._recognizer_cropper.transform_landmarks(landmarks)
        return {
            image_key: self._apply_recognizer_crop(self.prepared.read_crops(row_indices)),
            f"{key_prefix}landmarks": landmarks,
            f"{key_prefix}pose": self._binned_poses[row_indices],
            f"{key_prefix}angles": self.prepared.get_poses(row_indices),
        }

    @cached_property
    def _item_indices_by_target(self) -> dict[int, np.ndarray]:
        """The items of each scene, by the row index of the scene's frontal target."""
        return pd.Series(self._target_row_indices).groupby(self._target_row_indices).indices

    def sample_target_row(self, item_index: int, other_view_probability: float, rng: np.random.Generator) -> int:
        """Draw the row index of a target for an item, for training that turns faces to any pose.

        With probability `other_view_probability` it is a random image of the item's scene other than its input, which
        may be the frontal one. Otherwise it is the frontal one.
        """
        frontal_row_index = self._target_row_indices[item_index]
        scene_row_indices = [
            *self._input_row_indices[self._item_indices_by_target[frontal_row_index]],
            frontal_row_index,
        ]
        other_row_indices = np.setdiff1d(scene_row_indices, self._input_row_indices[item_index])
        if len(other_row_indices) and rng.random() < other_view_probability:
            return int(rng.choice(other_row_indices))
        return int(frontal_row_index)

    def get_used_rows(self) -> pd.DataFrame:
        """Return the rows of the prepared set's index that are an input or a target of some item."""
        target_row_indices = self._target_row_indices if self.paired else self._input_row_indices
        return self.prepared.index.loc[np.union1d(self._input_row_indices, target_row_indices)]

    def compute_mean_face(self) -> np.ndarray:
        """Return the mean of the distinct targets, as uint8 RGB (size, size, 3)."""
        return self.prepared.compute_mean_face(np.unique(self._target_row_indices))
