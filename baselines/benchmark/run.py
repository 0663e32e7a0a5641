"""`reproduce benchmark`: train each GAN on an equal number of images of the same data, and evaluate every method.

The scale sets the size: `paper` trains full-size networks, and the reduced scales `london`, `small` and `ci` train
narrow ones (see `reproduction.py`). `methods.py` lists the methods, their tasks and the layout of the output directory.

A prepared set is the directory of aligned faces that `prepare` writes. A preset is a named set of a GAN's default
settings. A warm-up is the first part of a run, in which the generator has the pixel loss only. A rank is one process of
a torchrun job.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.results.record import Summary
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.runtime.distributed import wait_for_all_ranks
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.setup import TrainingSetup

from ..gan.settings import PAPER_EPOCH_COUNT, SMALL_PRESET_STEPS, SMALL_PRESET_WARM_UP
from ..reproduction import ReproductionContext, ReproductionRecord, SyntheticSet
from ..time_estimate import create_run_engine, log_time_estimate, measure_step_seconds
from ..train import train
from .methods import (
    ALL_METHODS,
    GAN_METHODS,
    IDENTIFICATION_TASK,
    RUN_DIRECTORY_NAME,
    format_model_argument,
    has_result,
    list_method_directories,
    list_tasks,
    select_methods,
)
from .report import BenchmarkReport, write_benchmark_report

logger = get_logger(__name__)


@dataclass(frozen=True)
class _BenchmarkScale:
    """A reduced scale: the steps of M2FPA's GAN, and the subjects to render, if any."""

    steps: int
    synthetic_set: SyntheticSet | None = None


_SYNTHETIC_PITCHES = [-30.0, 0.0, 30.0]
_REDUCED_SCALES = {
    "ci": _BenchmarkScale(
        steps=10,
        synthetic_set=SyntheticSet(subject_count=12, test_subject_count=4, scene_count=1, pitches=_SYNTHETIC_PITCHES),
    ),
    "small": _BenchmarkScale(
        steps=SMALL_PRESET_STEPS,
        synthetic_set=SyntheticSet(
            subject_count=600, test_subject_count=100, scene_count=2, pitches=_SYNTHETIC_PITCHES
        ),
    ),
    "london": _BenchmarkScale(steps=1500),
}
_MAX_SEED_COUNT = 100


class BenchmarkRecord(ReproductionRecord):
    """The record of an output directory of `reproduce benchmark`."""

    FILE: ClassVar[str] = "benchmark.json"
    KIND: ClassVar[str] = "reproduction of the benchmark"


@dataclass(frozen=True)
class _TrainingPlan:
    """How the GANs are trained.

    Attributes:
        image_count: The number of images that each GAN sees, counting repeats: its steps times its batch size.
        options_by_method: The keyword arguments of `train` that differ between the GANs.
        engine_options: The keyword arguments `device`, `precision` and `compile` of `train`.
    """

    image_count: int
    options_by_method: Mapping[str, Mapping[str, Any]]
    engine_options: Mapping[str, Any]


def _plan_training(
    context: ReproductionContext, steps: int | None, batch_size: int | None, engine_options: Mapping[str, Any]
) -> _TrainingPlan:
    """Give each GAN as many images as M2FPA's GAN sees in `steps`, whose default depends on the scale."""
    size = context.data.prepared.size
    batch_sizes = {
        method: batch_size or gan_class.create_preset(context.preset, size).batch
        for method, gan_class in GAN_METHODS.items()
    }
    reduced_scale = _REDUCED_SCALES.get(context.scale)
    if not steps and reduced_scale:
        steps = reduced_scale.steps
    image_count = steps * batch_sizes["m2fpa-gan"] if steps else PAPER_EPOCH_COUNT * len(context.data)

    options_by_method: dict[str, dict[str, Any]] = {}
    for method, gan_class in GAN_METHODS.items():
        options_by_method[method] = {
            "preset": context.preset,
            "batch_size": batch_sizes[method],
            "settings": {"steps": math.ceil(image_count / batch_sizes[method])},
        }
        # The option `identity` names the recognizer of the identity loss, which DR-GAN lacks.
        if "identity" in gan_class.options:
            options_by_method[method]["identity"] = context.recognizers[:1]
    if reduced_scale:
        # The other GANs' `small` presets set their own warm-up.
        options_by_method["m2fpa-gan"]["settings"]["warm_up"] = SMALL_PRESET_WARM_UP
    return _TrainingPlan(image_count, options_by_method, engine_options)


def _estimate_run_seconds(context: ReproductionContext, method: str, plan: _TrainingPlan) -> float:
    """Return an upper bound on the time of one run of the GAN `method`: that of a run without the faster warm-up."""
    options = plan.options_by_method[method]
    steps = options["settings"]["steps"]
    settings = {"steps": steps, **GAN_METHODS[method].main_phase_settings}
    parts = [DatasetPart(context.data.prepared.directory, context.protocol)]
    setup = TrainingSetup(
        parts, create_run_engine(steps, **plan.engine_options), options={**options, "settings": settings}
    )
    return steps * measure_step_seconds(GAN_METHODS[method](setup))


def _log_remaining_time(
    context: ReproductionContext, methods: Sequence[str], seed_count: int, plan: _TrainingPlan
) -> None:
    """Time each GAN among `methods` that has an unfinished run, and log an estimate for all such runs."""
    total_run_count = 0
    total_seconds = 0.0
    for method in methods:
        directories = list_method_directories(context.output_directory, method, seed_count)
        run_count = sum(not has_result(directory, IDENTIFICATION_TASK) for directory in directories)
        if method in GAN_METHODS and run_count:
            total_run_count += run_count
            total_seconds += run_count * _estimate_run_seconds(context, method, plan)
    if total_run_count:
        runs = "1 run" if total_run_count == 1 else f"{total_run_count} runs"
        log_time_estimate(total_seconds, plan.engine_options["device"], f"{runs} of {plan.image_count:,} images")


def _train_and_evaluate_method(context: ReproductionContext, method: str, seed_count: int, plan: _TrainingPlan) -> None:
    prepared_directory = context.data.prepared.directory
    for seed, method_directory in enumerate(list_method_directories(context.output_directory, method, seed_count)):
        if method in GAN_METHODS:
            logger.info(f"Method: {method}, seed {seed}")
            train(
                prepared_directory,
                method_directory / RUN_DIRECTORY_NAME,
                method=method,
                protocol=context.protocol,
                seed=seed,
                **plan.options_by_method[method],
                **plan.engine_options,
            )
        else:
            logger.info(f"Method: {method}")
        for task in list_tasks(method):
            evaluate(
                prepared_directory,
                method_directory / task,
                model=format_model_argument(method_directory, method),
                recognizers=context.recognizers,
                protocol=context.protocol,
                task=task,
                device=plan.engine_options["device"],
            )


def _read_evaluation_inputs(result_directory: Path) -> tuple[object, ...]:
    """Return values that identify the images and the recognizers of the result in `result_directory`."""
    summary = Summary.read(result_directory)
    # `code` is the hash of a user's source files, and `input` the recognizer's input format.
    recognizers = {record.name: (record.sha256, record.code, record.input) for record in summary.recognizers}
    return summary.data.crops_hash, summary.data.gallery_hash, summary.data.probes_hash, recognizers


def _validate_results_comparable(output_directory: Path, seed_count: int) -> None:
    """Raise a UserError if two finished results of one task have different test images or recognizers."""
    first_result_by_task: dict[str, tuple[Path, object]] = {}
    for method in ALL_METHODS:
        method_directories = list_method_directories(output_directory, method, seed_count)
        for method_directory, task in product(method_directories, list_tasks(method)):
            if not has_result(method_directory, task):
                continue
            result_directory = method_directory / task
            inputs = _read_evaluation_inputs(result_directory)
            first_directory, expected_inputs = first_result_by_task.setdefault(task, (result_directory, inputs))
            if inputs != expected_inputs:
                raise UserError(
                    f"{first_directory} and {result_directory} were scored on different images or with different "
                    "recognizers, so one table cannot rank both. Run both methods again, or choose another --out."
                )


def reproduce_benchmark(
    prepared: str | Path | None = None,
    out: str | Path = "benchmark",
    *,
    scale: str = "paper",
    methods: str | Sequence[str] = (),
    seeds: int = 1,
    recognizers: Sequence[str] = (),
    steps: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    compile: bool | None = None,
) -> BenchmarkReport | None:
    """Train and evaluate `methods`, continuing where an earlier run stopped, and write the tables.

    The tables hold every method that is finished in `out`, so each method can be a job of its own.

    Args:
        prepared: The prepared set. The default is `prepared`, or synthetic subjects at the scales `small` and `ci`.
        out: The output directory.
        scale: `paper`, `london`, `small` or `ci`. `london` uses the protocol `london-split`.
        methods: The names of the methods to run. The default is every method whose files are present.
        seeds: The number of times that each GAN is trained, with the seeds 0, 1 and so on.
        recognizers: The recognizers that score the methods. The first also serves the identity losses.
        steps: The steps of M2FPA's GAN. The other GANs see as many images.
        batch_size: One batch size for every GAN, in place of each preset's.
        device: A torch device. The default is a GPU if there is one.
        precision: `float32` or `bfloat16`, for training.
        compile: Whether training uses `torch.compile`. By default, a long run on a GPU does.

    Returns:
        The metric values, tables and failed checks, or None if this process is not the job's main rank.
    """
    output_directory = Path(out)
    device = resolve_device(device)
    selected_methods = select_methods(methods)
    if not 1 <= seeds <= _MAX_SEED_COUNT:
        raise UserError(f"--seeds must be from 1 to {_MAX_SEED_COUNT}, got {seeds}.")
    context = ReproductionContext(BenchmarkRecord, output_directory, scale, prepared, recognizers)
    if "m2fpa-gan" in selected_methods:
        context.validate_has_masks("m2fpa-gan")
    synthetic_set = _REDUCED_SCALES[scale].synthetic_set if scale in _REDUCED_SCALES else None
    context.initialize_output_directory(steps, batch_size, seed=0, synthetic_set=synthetic_set)

    plan = _plan_training(context, steps, batch_size, {"device": device, "precision": precision, "compile": compile})
    _log_remaining_time(context, selected_methods, seeds, plan)
    for method in selected_methods:
        _train_and_evaluate_method(context, method, seeds, plan)
    wait_for_all_ranks()
    if not RankInfo.from_environment().is_main:
        return None
    # The thresholds on Rank-1, L1 and pose error were set for the scale `small` with its own subjects and steps.
    should_check_learning = scale == "small" and not steps and not prepared
    with context.lock_shared_files():
        _validate_results_comparable(output_directory, seeds)
        return write_benchmark_report(
            output_directory, context.data, seeds, plan.image_count, device, should_check_learning
        )
