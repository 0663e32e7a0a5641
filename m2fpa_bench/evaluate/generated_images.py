"""The image set of a frontalizer's outputs, whether it is a network or a directory of precomputed images.

A frontalizer is a model that generates a frontal face from each aligned face image (crop). The set is lazy:
an `ImageSet` describes the images, and produces them only for the batches whose measures are not cached. A measure
computes one array per image, such as an embedding. A row is one image in the index of the prepared set, which is the
dataset that `prepare` writes, and a `row_mask` is a boolean mask over all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.diagnostics import Diagnostic
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.inference.batch import GENERATED, ORIGINAL, InferenceBatch
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.generation_failures import find_generation_failures
from m2fpa_bench.inference.image_cache import GeneratedImageCache
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.lazy_runner import LazyRunner
from m2fpa_bench.inference.model_set import LoadedModel
from m2fpa_bench.inference.stored_outputs import StoredOutputs

_POSE_BIN_DEGREES = 7.5
# The number of images on which a model is tested for drawing random numbers.
_RANDOMNESS_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class GeneratedImages:
    """A frontalizer's images.

    Attributes:
        images: The image set.
        diagnostics: For a directory of images, notes about missing, extra and unreadable files.
        stored_images_hash: For a directory of images, a hash of those that belong to the requested rows.
    """

    images: ImageSet
    diagnostics: Sequence[Diagnostic] = ()
    stored_images_hash: str | None = None


def _sample_rows_across_poses(index: pd.DataFrame, rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` of `rows`, evenly spread over their distinct poses. Each unknown pose is distinct."""
    poses = bin_poses(index.loc[rows, ["yaw", "pitch"]], _POSE_BIN_DEGREES).sort_values(["yaw", "pitch"])
    candidates = poses.index[~poses.duplicated() | poses.yaw.isna()].to_numpy()
    return candidates[np.linspace(0, len(candidates) - 1, min(max_count, len(candidates))).astype(int)]


def _create_cache_key(model_key: str | None, inputs: ImageSet, seed: int) -> str | None:
    """Combine the keys of a model and its inputs. The seed 0 is left out, as for a model that needs no seed."""
    if not model_key:
        return None
    if seed:
        return fingerprint.hash_values(model_key, inputs.cache_key, seed)
    return fingerprint.hash_values(model_key, inputs.cache_key)


def _describe_stored_images(stored: StoredOutputs, crop_reader: CropReader, row_mask: np.ndarray) -> GeneratedImages:
    """Return the image set of a directory of precomputed images. Each required file is read once here, to hash it."""
    files = stored.find_images(crop_reader.prepared.index, row_mask, crop_reader.export_suffix)
    images = ImageSet(GENERATED, "image files", files.row_hashes, lambda batch, rows: files.read_frames(rows))
    return GeneratedImages(images, files.diagnostics, fingerprint.hash_bytes(np.sort(files.row_hashes[row_mask])))


def _describe_network_images(
    lazy_runner: LazyRunner, display_name: str, crop_reader: CropReader, row_mask: np.ndarray, local_only: bool
) -> GeneratedImages:
    """Return the image set of a network's outputs, without the rows that the model reports it cannot process.

    This runs the model's `check` function, if it has one. With a nonzero seed, it may also run the network on a few
    images, to detect whether it draws random numbers.
    """
    # The names of the model's inputs besides the image, such as `pose`.
    needs = lazy_runner.model.needs
    inputs = crop_reader.create_input_images(row_mask, needs)
    failure_reasons = find_generation_failures(lazy_runner, crop_reader, inputs, local_only)
    generated_mask = row_mask.copy()
    generated_mask[list(failure_reasons)] = False
    inputs = inputs.select_rows(generated_mask)

    def read_sample(rows: np.ndarray, max_count: int) -> tuple[np.ndarray, InferenceBatch]:
        sample_rows = _sample_rows_across_poses(crop_reader.prepared.index, rows, max_count)
        return sample_rows, crop_reader.read_batch(sample_rows, needs)

    def read_randomness_sample() -> InferenceBatch:
        _, batch = read_sample(np.flatnonzero(generated_mask), _RANDOMNESS_SAMPLE_COUNT)
        return batch

    def run_model(batch: InferenceBatch) -> np.ndarray:
        return lazy_runner.runner(batch.images[ORIGINAL], **batch.get_conditions(needs))

    seed = lazy_runner.resolve_seed(read_randomness_sample) if generated_mask.any() else 0
    # The exact key caches what is computed from the images, and is None for a model without a fingerprint. The images
    # themselves may also be cached under an approximate key, a hash of the model's code and weights.
    cache_key = _create_cache_key(lazy_runner.cache_key, inputs, seed)
    image_cache_key = _create_cache_key(lazy_runner.compute_approximate_cache_key(), inputs, seed)
    image_cache = None
    if image_cache_key:
        # Without an exact key, the cached images must be validated against the model.
        read_validation_sample = None if cache_key else read_sample
        image_cache = GeneratedImageCache(
            display_name, image_cache_key, inputs.row_hashes, run_model, read_validation_sample
        )

    def generate_images(batch: InferenceBatch, rows: np.ndarray) -> np.ndarray:
        return image_cache.get_or_generate(batch, rows) if image_cache else run_model(batch)

    images = replace(
        inputs,
        name=GENERATED,
        cache_key=cache_key,
        generate=generate_images,
        generator=lazy_runner,
        image_cache=image_cache,
        failure_reasons=failure_reasons,
    )
    return GeneratedImages(images)


def create_generated_images(
    frontalizer: LoadedModel, crop_reader: CropReader, rows: pd.Index, local_only: bool = False
) -> GeneratedImages:
    """Describe the images that `frontalizer` generates from the crops of `rows`.

    Args:
        frontalizer: A network, or a directory of its outputs.
        crop_reader: Reads the clean or degraded crops.
        rows: Rows of the prepared set. Those without a usable crop get no image.
        local_only: Whether this process works alone. Otherwise every process of a torchrun job must make this call.
    """
    row_mask = crop_reader.create_input_mask(rows)
    if frontalizer.stored_outputs:
        return _describe_stored_images(frontalizer.stored_outputs, crop_reader, row_mask)
    assert frontalizer.lazy_runner
    return _describe_network_images(
        frontalizer.lazy_runner, frontalizer.display_name, crop_reader, row_mask, local_only
    )
