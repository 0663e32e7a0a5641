"""The training images of a run, and the order in which they are sampled.

A prepared set is a directory of aligned face crops that `prepare` wrote, and a protocol defines its training split. An
item is one input image with its target (see `batch.TrainingItem`). The seed and the step number alone decide a batch,
so a run resumes exactly.

The target is the frontal image of the input's scene, which is a subject's images under the same conditions. A prepared
set's index is its table with one row for each image. There `crop` and `mask` are hashes of pixels, `photo` is the hash
of the source file, `target` is the target's row, and `failure` is empty unless `prepare` failed. A rank is one process
of a torchrun job.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models.provenance import truncate_hashes
from m2fpa_bench.prepare.dataset import FrontalPairs
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.store.signatures import compute_signatures, merge_signatures
from m2fpa_bench.training.augment import Augmentation
from m2fpa_bench.training.batch import TrainingItem

# The number of uniform random values that each item gets, for a method's own random choices.
DEFAULT_NOISE_COUNT = 16
# No subject weighs more than 1 / MIN_MEAN_FACE_SUBJECTS in a stored mean face, so that it reveals no identity.
MIN_MEAN_FACE_SUBJECTS = 20
# Appended to an item's seed, so that the choice of its target is independent of its augmentation.
_TARGET_SEED_SUFFIX = 1


@dataclass(frozen=True)
class DatasetPart:
    """One part of a run's training data: the training split of a prepared set.

    Attributes:
        prepared: The directory of the prepared set.
        protocol: A protocol's name or file, or None for the prepared set's default.
        repeats: How often each of its images occurs in one epoch.
    """

    prepared: str | Path
    protocol: str | Path | None = None
    repeats: int = 1

    def load_pairs(self, paired: bool, held_out: Sequence[str] = ()) -> FrontalPairs:
        """Open the training split without the subjects `held_out`. Unless `paired`, its items have no targets."""
        return FrontalPairs(self.prepared, "train", self.protocol, paired=paired, held_out=held_out)


def _select_validation_subjects(pairs: FrontalPairs, count: int) -> list[str]:
    """Return `count` subjects that have two images or more.

    The hashes of their names decide, so that every seed and method holds out the same subjects.
    """
    rows = pairs.prepared.create_split(pairs.protocol).train.query("failure == ''")
    eligible_subjects = pairs.prepared.list_subjects(rows[rows.subject.duplicated()])
    max_count = min(len(eligible_subjects), len(pairs.subjects) - 1)
    if count > max_count:
        raise UserError(
            f"Of {len(pairs.subjects):,} training subjects, --validate can hold out at most {max_count:,}, got "
            f"{count:,}. One subject must remain for training, and each held-out subject needs two images."
        )
    return sorted(sorted(eligible_subjects, key=fingerprint.hash_values)[:count])


def compute_photo_hashes(prepared: PreparedDataset, rows: pd.DataFrame) -> np.ndarray:
    """Return the sorted, distinct 64-bit hashes of the source photographs of the index rows `rows`.

    Each photograph contributes the hash of its content and that of its file's bytes, because a prepared set of an
    earlier format has only the latter. The value 0, which stands for a missing hash, is dropped.
    """
    hashes = truncate_hashes([*prepared.get_content_hashes(rows), *rows.photo.to_numpy("S32")])
    return np.setdiff1d(hashes, [0])


@lru_cache(maxsize=4)
def _get_epoch_permutation(seed: int, epoch: int, item_count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(item_count)


def sample_batch_indices(step: int, batch_size: int, item_count: int, seed: int) -> list[int]:
    """Return the item indices of the batch of the zero-based `step`, for all ranks together.

    Batches are consecutive slices of an endless sequence of shuffled epochs, so one batch may span two epochs.
    """
    item_indices = []
    for position in range(step * batch_size, (step + 1) * batch_size):
        epoch, offset = divmod(position, item_count)
        item_indices.append(int(_get_epoch_permutation(seed, epoch, item_count)[offset]))
    return item_indices


class TrainingData:
    """The items of one or more parts, concatenated and each repeated as its part specifies.

    Args:
        parts: The parts. Their crops must have one size.
        paired: Whether each item needs a frontal target.
        validation_subject_count: The number of the first part's subjects to hold out of all parts.

    Attributes:
        held_out: The validation subjects, as `dataset/id`.
        part_datasets: The dataset of each part.
        size: The side of the square crops, in pixels.
        protocol: The first part's protocol.
        subjects: The sorted training subjects, as `dataset/id`.
        has_masks: Whether every part has face-parsing masks.
        skipped_image_count: The number of images that failed in `prepare` or have no frontal target.
        angles: Each item's (pitch, yaw) in degrees, (N, 2).
        labels: The index in `subjects` of each item's subject, (N,).
    """

    def __init__(self, parts: Sequence[DatasetPart], paired: bool, validation_subject_count: int = 0) -> None:
        self.held_out: list[str] = []
        if validation_subject_count:
            self.held_out = _select_validation_subjects(parts[0].load_pairs(paired), validation_subject_count)
        self.part_datasets = [part.load_pairs(paired, self.held_out) for part in parts]
        sizes = [pairs.prepared.size for pairs in self.part_datasets]
        if len(set(sizes)) > 1:
            raise UserError(
                f"The prepared sets of one run must have one size, got {sizes}. Prepare them with the same --size."
            )
        self.size = sizes[0]
        self.protocol = self.part_datasets[0].protocol
        self.subjects = sorted({subject for pairs in self.part_datasets for subject in pairs.subjects})
        self.has_masks = all(pairs.has_masks for pairs in self.part_datasets)
        self.skipped_image_count = sum(pairs.excluded_count for pairs in self.part_datasets)

        labels_by_subject = {subject: label for label, subject in enumerate(self.subjects)}
        part_indices = []
        indices_in_part = []
        angles = []
        labels = []
        for part_index, (part, pairs) in enumerate(zip(parts, self.part_datasets, strict=True)):
            indices = np.tile(np.arange(len(pairs)), part.repeats)
            part_indices.append(np.full(len(indices), part_index))
            indices_in_part.append(indices)
            angles.append(pairs.prepared.get_poses(pairs.rows.index[indices]))
            subject_labels = np.array([labels_by_subject[subject] for subject in pairs.subjects])
            labels.append(subject_labels[pairs.labels][indices])
        self._part_indices = np.concatenate(part_indices)
        self._indices_in_part = np.concatenate(indices_in_part)
        self.angles = np.concatenate(angles)
        self.labels = np.concatenate(labels)

    def __len__(self) -> int:
        return len(self._indices_in_part)

    @property
    def dataset_names(self) -> str:
        """The distinct names of the parts' datasets, separated by commas."""
        return ", ".join(dict.fromkeys(pairs.prepared.manifest.dataset for pairs in self.part_datasets))

    def iterate_parts(self) -> Iterator[tuple[FrontalPairs, np.ndarray]]:
        """Yield each part with the indices of its items in it. Concatenated, they are this data's items in order."""
        for part_index, pairs in enumerate(self.part_datasets):
            yield pairs, self._indices_in_part[self._part_indices == part_index]

    def compute_content_hash(self) -> str:
        """Return a hash of the inputs, targets and masks, with which a resumed run detects changed data."""
        hashed_values: list[object] = []
        for pairs in self.part_datasets:
            target_rows = pairs.prepared.index.loc[pairs.rows.target if pairs.paired else []]
            hashed_values += [pairs.rows.crop.tolist(), target_rows.crop.tolist(), target_rows["mask"].tolist()]
        if len(self.part_datasets) > 1:
            hashed_values.append(np.bincount(self._part_indices).tolist())
        return fingerprint.hash_values(*hashed_values)

    def compute_photo_hashes(self) -> np.ndarray:
        """Return the sorted, distinct 64-bit hashes of all input and target photographs."""
        return np.unique(
            np.concatenate(
                [compute_photo_hashes(pairs.prepared, pairs.get_used_rows()) for pairs in self.part_datasets]
            )
        )

    def compute_signatures(self) -> np.ndarray:
        """Return the perceptual signatures of all input and target photographs, uint8 (N, 48).

        Unlike the hashes, they also match re-encoded, resized and mirrored copies.
        """
        return merge_signatures(
            compute_signatures(pairs.prepared, pairs.get_used_rows()) for pairs in self.part_datasets
        )

    def compute_mean_face(self) -> np.ndarray | None:
        """Return the mean training target as uint8 RGB, or None if a subject exceeds 1/20 of its weight.

        Each part has the same weight, and within a part each distinct target does.
        """
        subject_weights = []
        for pairs in self.part_datasets:
            subjects = pairs.prepared.index.subject[pairs.rows.target.unique()]
            dataset_prefix = f"{pairs.prepared.manifest.dataset}/"
            subject_weights.append(subjects.value_counts(normalize=True).add_prefix(dataset_prefix))
        max_weight = pd.concat(subject_weights).groupby(level=0).sum().max() / len(self.part_datasets)
        if round(1 / max_weight, 6) < MIN_MEAN_FACE_SUBJECTS:
            return None
        return np.mean([pairs.compute_mean_face() for pairs in self.part_datasets], axis=0).round().astype(np.uint8)

    def load_augmented_arrays(
        self,
        items: Sequence[int],
        seeds: Sequence[list[int]],
        augmentation: Augmentation,
        other_views: float = 0,
        noise_count: int = DEFAULT_NOISE_COUNT,
    ) -> dict[str, np.ndarray]:
        """Read and augment a batch.

        Args:
            items: The indices of the N items.
            seeds: The seed of each item's random generator, as a list of integers.
            augmentation: The augmentation to apply to each item.
            other_views: The probability that a target is any other view of the input's scene, not the frontal one.
            noise_count: The number of uniform random values that each item gets in `noise`.

        Returns:
            The keys of `batch.Batch` as numpy arrays, with the images as (N, S, S, 3).
        """
        has_augmentation = augmentation != Augmentation()
        augmented_items: list[dict[str, Any]] = []
        for item, seed in zip(self._read_items(np.asarray(items), seeds, other_views), seeds, strict=True):
            rng = np.random.default_rng(seed)
            augmented_item = augmentation(item, rng) if has_augmentation else item
            augmented_items.append({**augmented_item, "noise": rng.random(noise_count, np.float32)})
        return {key: np.stack([item[key] for item in augmented_items]) for key in augmented_items[0]}

    def _read_items(
        self, item_indices: np.ndarray, seeds: Sequence[list[int]], other_views: float
    ) -> list[TrainingItem]:
        """Return the items in the order of `item_indices`, with one read from each part."""
        items_by_position = {}
        part_indices = self._part_indices[item_indices]
        for part_index in np.unique(part_indices):
            pairs = self.part_datasets[part_index]
            positions = np.flatnonzero(part_indices == part_index).tolist()
            indices_in_part = self._indices_in_part[item_indices[positions]]
            target_rows = None
            if other_views:
                target_rows = []
                for index, position in zip(indices_in_part, positions, strict=True):
                    rng = np.random.default_rng([*seeds[position], _TARGET_SEED_SUFFIX])
                    target_rows.append(pairs.sample_target_row(index, other_views, rng))

            arrays = pairs.read_arrays(indices_in_part, target_rows)
            arrays["subject"] = self.labels[item_indices[positions]]
            arrays["item"] = item_indices[positions]
            if not self.has_masks:
                arrays.pop("masks", None)
            for offset, position in enumerate(positions):
                item = {key: values[offset] for key, values in arrays.items()}
                items_by_position[position] = cast(TrainingItem, item)
        return [items_by_position[position] for position in range(len(item_indices))]
