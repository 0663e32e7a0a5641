"""The steady-state time of one batch, for the plain PyTorch loops and for the package.

As a script it times one workload on the CPU in its own process, and prints the seconds:

    python -m benchmarks.steps plain-evaluation REPEATS
    python -m benchmarks.steps plain-training REPEATS PRESET
    python -m benchmarks.steps training REPEATS PRESET PREPARED default|float32
    python -m benchmarks.steps recognizer REPEATS RECOGNIZER

The package's modules are imported inside the functions, so that a plain loop's start-up does not include them.
"""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import plain_torch
from m2fpa_bench.baselines.m2fpa_gan.presets import create_preset_settings

_CPU_WARM_UP_COUNT = 1
_GPU_WARM_UP_COUNT = 5


def generate_images(count: int, seed: int = 0) -> np.ndarray:
    """Return seeded images of random 8-pixel blocks, uint8 (count, 128, 128, 3)."""
    blocks = np.random.default_rng(seed).integers(0, 256, (count, 16, 16, 3), np.uint8)
    return blocks.repeat(8, axis=1).repeat(8, axis=2)


def generate_training_batch(batch_size: int) -> dict[str, torch.Tensor]:
    """Return seeded inputs, targets and masks, each uint8 (batch_size, 3, 128, 128)."""
    return {
        key: torch.from_numpy(generate_images(batch_size, seed)).permute(0, 3, 1, 2)
        for seed, key in enumerate(("input", "target", "masks"))
    }


def _synchronize_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def measure_mean_seconds(
    function: Callable[[], object], repeat_count: int, warm_up_count: int = _CPU_WARM_UP_COUNT
) -> float:
    """Return the mean seconds of `repeat_count` calls of `function`, after `warm_up_count` untimed calls."""
    for _ in range(warm_up_count):
        function()
    _synchronize_gpu()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    _synchronize_gpu()
    return (time.perf_counter() - start_time) / repeat_count


def _get_warm_up_count(device: str) -> int:
    return _CPU_WARM_UP_COUNT if device == "cpu" else _GPU_WARM_UP_COUNT


def time_plain_evaluation(device: str, repeat_count: int) -> float:
    """Return the seconds that the plain evaluation loop takes for a batch of `plain_torch.BATCH_SIZE` images."""
    embed_batch = plain_torch.create_evaluation_step(device)
    images = generate_images(plain_torch.BATCH_SIZE)
    return measure_mean_seconds(lambda: embed_batch(images), repeat_count, _get_warm_up_count(device))


def time_plain_training(device: str, repeat_count: int, preset: str = "paper") -> float:
    """Return the seconds of one step of the plain training loop, with the settings of the GAN's `preset`."""
    settings = create_preset_settings(preset, 128)
    train_on_batch = plain_torch.create_training_step(settings, device)
    batch = generate_training_batch(settings.batch)
    return measure_mean_seconds(lambda: train_on_batch(batch), repeat_count, _get_warm_up_count(device))


def measure_eager_throughput(
    method_name: str, prepared: Path, device: str, repeat_count: int, options: Mapping[str, Any]
) -> float:
    """Return the images a second of a GAN's step, eager and in float32, on a batch that is already on the device."""
    from m2fpa_bench.core.plugins import load_plugin
    from m2fpa_bench.models.engine import Engine
    from m2fpa_bench.prepare.dataset import to_channels_first
    from m2fpa_bench.training.data import DatasetPart
    from m2fpa_bench.training.setup import TrainingSetup

    setup = TrainingSetup([DatasetPart(prepared)], Engine(device), options=options)
    method = load_plugin(method_name, "m2fpa_bench.methods", "method")(setup)
    batch = to_channels_first({key: torch.from_numpy(array).to(device) for key, array in method.load_arrays(0).items()})
    warm_up_count = min(_GPU_WARM_UP_COUNT, repeat_count)
    seconds = measure_mean_seconds(lambda: method.run_step(batch)["loss/critics"].item(), repeat_count, warm_up_count)
    return method.batch_size / seconds


def time_package_training(repeat_count: int, preset: str, prepared: str, precision: str) -> float:
    """Return the seconds of one step of the package's loop on the CPU, with all five of the GAN's losses.

    Unlike the plain loop's time, it includes reading and augmenting the batch.
    """
    from m2fpa_bench.baselines.m2fpa_gan.method import M2fpaGan
    from m2fpa_bench.training.data import DatasetPart
    from m2fpa_bench.training.engine import create_training_engine
    from m2fpa_bench.training.loop import iterate_training_steps
    from m2fpa_bench.training.setup import TrainingSetup

    engine = create_training_engine("cpu", None if precision == "default" else precision)
    setup = TrainingSetup(
        [DatasetPart(prepared, "london-split")], engine, options={"preset": preset, "identity": ["lightcnn29v2"]}
    )
    with closing(iterate_training_steps(M2fpaGan(setup), range(_CPU_WARM_UP_COUNT + repeat_count))) as step_results:
        return measure_mean_seconds(lambda: next(step_results), repeat_count)


def time_recognizer(repeat_count: int, recognizer: str) -> float:
    """Return the seconds that `recognizer` takes for one image, on every core, as `evaluate` runs it."""
    from m2fpa_bench.models import Recognizer
    from m2fpa_bench.models.backends.runner_factory import create_runner
    from m2fpa_bench.models.engine import Engine
    from m2fpa_bench.models.loading.load import load_model
    from m2fpa_bench.runtime.pools import map_in_threads

    batch_size = 4
    batches = [generate_images(batch_size)] * 32
    runner = create_runner(load_model(recognizer, Recognizer), Engine())
    return measure_mean_seconds(lambda: list(map_in_threads(runner, batches)), repeat_count) / (
        batch_size * len(batches)
    )


_WORKLOADS: dict[str, Callable[..., float]] = {
    "plain-evaluation": partial(time_plain_evaluation, "cpu"),
    "plain-training": partial(time_plain_training, "cpu"),
    "training": time_package_training,
    "recognizer": time_recognizer,
}

if __name__ == "__main__":
    workload_name, repeat_count_text, *workload_arguments = sys.argv[1:]
    print(_WORKLOADS[workload_name](int(repeat_count_text), *workload_arguments))
