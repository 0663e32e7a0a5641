"""`run_measures`: one pass over a prepared set that computes every measure, with all values cached by content.

A *measure* computes one array per image, such as an embedding. Each batch is read once and passes through all of them.
On the CPU, each thread takes a small batch from start to end (`host_executor`). With a GPU, threads read and finish the
batches, and the calling thread launches them (`device_executor`).

A *prepared set* is the dataset of aligned face images (crops) that `prepare` writes, and a *row* is one image in its
index. A row is *pending* if one of its values is not cached. A row's *target* is the real photograph that a generated
face should resemble. A *rank* is one process of a torchrun job.
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.host_executor import BatchOutputs, HostExecutor
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measure_cache import MeasureCache
from m2fpa_bench.inference.measures import Measure
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.models.backends.compiling import configure_compile_cache, should_use_kernels
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.interface import Model
from m2fpa_bench.runtime.pools import map_in_threads
from m2fpa_bench.runtime.ranks import RankInfo, get_cpu_count

# Image sides in pixels.
_SMALL_SIDE = 64
_STANDARD_SIDE = 128
# For images up to the standard side. With larger ones, a batch has the same number of pixels.
_GPU_BATCH_SIZE = 256
_MIN_GPU_BATCH_SIZE = 8
_MAX_GPU_WORKER_COUNT = 6
_MIN_CPU_BATCH_SIZE = 4
_MAX_CPU_BATCH_SIZE = 16
# The CPU's batch size grows only as long as this many batches remain to share among its threads.
_MIN_CPU_BATCH_COUNT = 64


@dataclass(frozen=True)
class BatchConfig:
    """How the rows are processed. It does not affect the cache keys.

    Attributes:
        batch_size: The number of rows in a batch.
        worker_count: The number of threads.
        compile: True uses `torch.compile`, and False compiles nothing. With None, a GPU uses only a fused Triton
            kernel (`Model.backends`), and only if enough images are pending to amortize its build time.
    """

    batch_size: int
    worker_count: int
    compile: bool | None = None


def choose_batch_config(engine: Engine, crop_side: int, models: Sequence[Model], row_count: int) -> BatchConfig:
    """Return the default configuration for running `models` on `row_count` crops of `crop_side` pixels."""
    max_side = max([crop_side, *(max(model.shape) for model in models)])
    if engine.device != "cpu":
        batch_size = _GPU_BATCH_SIZE * _STANDARD_SIDE**2 // max(max_side, _STANDARD_SIDE) ** 2
        return BatchConfig(max(_MIN_GPU_BATCH_SIZE, batch_size), min(_MAX_GPU_WORKER_COUNT, get_cpu_count()))
    # On the CPU a larger batch amortizes the overhead of a call, unless a large network runs image by image anyway.
    if max_side <= _SMALL_SIDE:
        return BatchConfig(_MAX_CPU_BATCH_SIZE, get_cpu_count())
    # `backends` lists the optimizations that a network opts in to, such as `ncnn`. `shape` is its input's (height,
    # width).
    has_large_network = any(model.backends and max(model.shape) > _SMALL_SIDE for model in models)
    if max_side > _STANDARD_SIDE or has_large_network:
        return BatchConfig(_MIN_CPU_BATCH_SIZE, get_cpu_count())
    batch_size = max(_MIN_CPU_BATCH_SIZE, row_count // _MIN_CPU_BATCH_COUNT)
    return BatchConfig(min(batch_size, _MAX_CPU_BATCH_SIZE), get_cpu_count())


def _configure_compilation(engine: Engine, compile_option: bool | None, pending_row_count: int) -> Engine:
    """Return `engine` with the compilation that `compile_option` selects; see `BatchConfig.compile`."""
    if engine.device == "cpu" or compile_option is False:
        return replace(engine, compile=bool(compile_option))
    configure_compile_cache()
    if compile_option:
        return replace(engine, compile=True)
    return replace(engine, kernels=should_use_kernels(pending_row_count))


def _start_batches(
    host_executor: HostExecutor, row_batches: Sequence[np.ndarray], engine: Engine, config: BatchConfig
) -> Generator[BatchOutputs, None, None]:
    """Load the models before any thread starts, and return a generator of each batch's new values."""
    engine = _configure_compilation(engine, config.compile, sum(map(len, row_batches)))
    device_generators = {}
    for images in host_executor.derived_images:
        if images.generator and images.generator.start_runner(engine):
            device_generators[images] = images.generator.runner
    device_measures = [cache for cache in host_executor.measure_caches if cache.measure.load_resources(engine)]
    has_device_network = bool(device_generators) or any(cache.measure.has_network for cache in device_measures)
    if engine.device == "cpu" or not has_device_network:
        return map_in_threads(host_executor.compute_batch, row_batches, config.worker_count)

    from m2fpa_bench.inference.device_executor import DeviceExecutor  # It imports torch.

    padded_batch_size = max(map(len, row_batches))
    executor = DeviceExecutor(host_executor, device_generators, device_measures, engine.device, padded_batch_size)
    return executor.compute_batches(row_batches, config.worker_count)


def _compute_pending_rows(host_executor: HostExecutor, engine: Engine, config: BatchConfig) -> None:
    """Compute the values that the executor's measure caches lack, and add them to those caches."""
    pending_rows = np.flatnonzero(np.any([cache.pending_mask for cache in host_executor.measure_caches], axis=0))
    row_batches = [np.array(rows) for rows in batched(pending_rows.tolist(), config.batch_size)]
    with ExitStack() as stack:
        # The caches are also flushed after an error or an interrupt, so that the next run continues from there.
        for cache in host_executor.measure_caches:
            stack.callback(cache.close)
        for images in host_executor.derived_images:
            if images.image_cache:
                stack.callback(images.image_cache.close)
        all_outputs = stack.enter_context(closing(_start_batches(host_executor, row_batches, engine, config)))
        advance_progress = stack.enter_context(track_progress("Running the models", len(pending_rows)))
        for rows, batch_outputs in zip(row_batches, all_outputs, strict=True):
            for output in batch_outputs:
                output.measure_cache.add_values(output.rows, output.values)
            advance_progress(len(rows))


def run_measures(
    crop_reader: CropReader,
    derived_images: Sequence[ImageSet],
    measures: Sequence[Measure],
    engine: Engine,
    config: BatchConfig,
    local_only: bool = False,
) -> dict[Measure, RowValues]:
    """Compute `measures` for all their rows, reading cached values first.

    Args:
        crop_reader: Reads the crops of the prepared set.
        derived_images: The image sets that the measures read besides the crops and their targets.
        measures: The measures.
        engine: The device and precision.
        config: The batch size, thread count and compilation.
        local_only: Whether this process computes all rows itself. Otherwise batches are sharded across the ranks of a
            torchrun job, every rank must make this call, and only the first gets the values of all rows.

    Returns:
        The values of each measure.
    """
    ranks = RankInfo() if local_only else RankInfo.from_environment()
    batch_numbers = np.arange(len(crop_reader.input_hashes)) // config.batch_size
    shard_mask = batch_numbers % ranks.world_size == ranks.rank
    measure_caches = [MeasureCache(measure, shard_mask) for measure in measures]
    incomplete_caches = [cache for cache in measure_caches if cache.pending_mask.any()]
    if incomplete_caches:
        _compute_pending_rows(HostExecutor(crop_reader, derived_images, incomplete_caches), engine, config)
    return {cache.measure: cache.gather_values(ranks) for cache in measure_caches}
