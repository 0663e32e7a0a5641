"""Finding the images from which a frontalizer cannot generate a face, before it runs.

A frontalizer may declare a `check` function, which returns a reason for each such image, for example that it found no
landmarks. The check can be as slow as the model, so its answers are cached like the values of any other measure.

A frontalizer generates a frontal face from an aligned face image (crop). A *measure* computes one array per image. A
*row* is one image of the dataset. A *rank* is one process of a torchrun job.
"""

from typing import override

import numpy as np

from m2fpa_bench.inference.batch import ORIGINAL, InferenceBatch
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.lazy_runner import LazyRunner
from m2fpa_bench.inference.measures import Measure
from m2fpa_bench.inference.pipeline import BatchConfig, run_measures
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.runtime.distributed import gather_from_ranks
from m2fpa_bench.runtime.ranks import get_cpu_count

# A longer reason is truncated to 160 characters.
_REASON_DTYPE = np.dtype("U160")
_BATCH_SIZE = 8


class _FailureReasonMeasure(Measure):
    """The reason for each image as uint32 code points, because the cache holds only numbers."""

    def __init__(self, model: Frontalizer, model_cache_key: str | None, inputs: ImageSet) -> None:
        super().__init__(f"{model.name}, its failures", inputs, ["failures", model_cache_key], model.needs)
        self._model = model

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        reasons = self._model.find_failure_reasons(batch.images[ORIGINAL], batch.conditions)
        return np.array(reasons, _REASON_DTYPE)[:, None].view(np.uint32)


def find_generation_failures(
    lazy_runner: LazyRunner, crop_reader: CropReader, inputs: ImageSet, local_only: bool
) -> dict[int, str]:
    """Return the reason for each row from which a frontalizer cannot generate a face.

    Args:
        lazy_runner: The frontalizer.
        crop_reader: Reads the crops.
        inputs: The crops to check.
        local_only: Whether this process checks all of them itself. Otherwise the ranks of a torchrun job share the
            work, every rank must make this call, and each gets the whole result.
    """
    model = lazy_runner.model
    if not (isinstance(model, Frontalizer) and model.check):
        return {}
    worker_count = get_cpu_count() if getattr(model.network, "thread_safe", False) else 1
    measure = _FailureReasonMeasure(model, lazy_runner.cache_key, inputs)
    config = BatchConfig(_BATCH_SIZE, worker_count)
    code_points = run_measures(crop_reader, [], [measure], Engine(), config, local_only)[measure]
    failure_reasons = {}
    if code_points.unique_values.size:
        # There is one reason for each distinct image, and `slots` maps each row to its index. An empty reason means
        # success.
        unique_reasons = code_points.unique_values.view(_REASON_DTYPE)[:, 0]
        reasons = np.where(code_points.has_value, unique_reasons[code_points.slots], "")
        failure_reasons = {row: f"{model.name}: {reasons[row]}" for row in np.flatnonzero(reasons != "").tolist()}
    # Only the first rank has the values of all rows.
    return failure_reasons if local_only else gather_from_ranks(failure_reasons)[0]
