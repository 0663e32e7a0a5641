"""`reproduce table4`: train and evaluate the five arms of the M2FPA paper's ablation, on equal data, seeds and steps.

An arm is the paper's GAN without some of its losses. At the scale `paper`, each trains from scratch. At the reduced
scales `london`, `small` and `ci` (see `reproduction.py`), the networks are narrower, and all arms continue from one
shared warm start: a run with the pixel loss only.

A prepared set is the directory of aligned faces that `prepare` writes. A preset is a named set of a GAN's default
settings. A trial is a run that `--steps` shortens, and `trial_steps` is that value, or None. A rank is one process of a
torchrun job.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from m2fpa_bench.core.errors import validate_choices
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.results.record import Summary
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.runtime.distributed import wait_for_all_ranks
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.setup import TrainingSetup

from .gan.settings import PAPER_EPOCH_COUNT, PAPER_IMAGE_SIZE
from .m2fpa_gan.method import M2fpaGan
from .m2fpa_gan.presets import OPTIONAL_LOSS_NAMES, create_preset_settings
from .reproduction import ReproductionContext, ReproductionRecord, SyntheticSet
from .table4 import Table4Checks, Table4Report, write_table4
from .table4_arms import ARM_NAMES, DROPPED_LOSSES_BY_ARM, get_result_directory, get_run_directory
from .time_estimate import create_run_engine, log_time_estimate, measure_step_seconds
from .train import train

logger = get_logger(__name__)


@dataclass(frozen=True)
class _AblationScale:
    """A reduced scale: the steps of the shared warm start and of each arm, and the subjects to render, if any."""

    warm_start_steps: int
    arm_steps: int
    synthetic_set: SyntheticSet | None = None


_REDUCED_SCALES = {
    "ci": _AblationScale(
        warm_start_steps=900,
        arm_steps=100,
        synthetic_set=SyntheticSet(subject_count=300, test_subject_count=60, scene_count=2, pitches=[0.0]),
    ),
    "small": _AblationScale(
        warm_start_steps=3500,
        arm_steps=1000,
        synthetic_set=SyntheticSet(subject_count=800, test_subject_count=100, scene_count=3, pitches=[0.0]),
    ),
    "london": _AblationScale(warm_start_steps=1500, arm_steps=400),
}
_REDUCED_ARM_LEARNING_RATE = 2e-4
_SCHEDULE_STAGE_COUNT = 10


class Table4Record(ReproductionRecord):
    """The record of an output directory of `reproduce table4`."""

    FILE: ClassVar[str] = "table4.json"
    KIND: ClassVar[str] = "reproduction of Table 4"


@dataclass(frozen=True)
class _ArmSchedule:
    """How each arm trains: the step at which it stops, its changes to the preset, and the checkpoint it starts from."""

    steps: int
    settings: dict[str, Any]
    start_checkpoint: Path | None


def _create_schedule_settings(steps: int) -> dict[str, Any]:
    """Return the settings of ten equal learning-rate stages that cover `steps`, as in the paper.

    `ema` at 0 turns off the moving average of the weights.
    """
    return {"steps": _SCHEDULE_STAGE_COUNT * math.ceil(steps / _SCHEDULE_STAGE_COUNT), "ema": 0}


def _train_warm_start(
    context: ReproductionContext, scale: _AblationScale, trial_steps: int | None, train_options: dict[str, Any]
) -> _ArmSchedule:
    """Train the warm start of a reduced scale, and return the schedule on which the arms continue from it."""
    warm_start_steps = min(scale.warm_start_steps, trial_steps or scale.warm_start_steps)
    with context.lock_shared_files():
        checkpoint_path = train(
            context.data.prepared.directory,
            context.output_directory / "warm-start",
            settings=_create_schedule_settings(warm_start_steps),
            without=OPTIONAL_LOSS_NAMES,
            steps=warm_start_steps,
            **train_options,
        )
    arm_steps = trial_steps or scale.arm_steps
    # The setting `rate` is the learning rate.
    settings = _create_schedule_settings(arm_steps) | {"rate": _REDUCED_ARM_LEARNING_RATE}
    return _ArmSchedule(arm_steps, settings, checkpoint_path)


def _create_paper_schedule(
    context: ReproductionContext, trial_steps: int | None, batch_size: int | None
) -> _ArmSchedule:
    """Return the paper's ten epochs. Unlike the `paper` preset's schedule, this one has no minimum length."""
    batch_size = batch_size or create_preset_settings("paper", context.data.prepared.size).batch
    schedule_steps = PAPER_EPOCH_COUNT * max(1, len(context.data) // batch_size)
    return _ArmSchedule(trial_steps or schedule_steps, {"steps": schedule_steps}, start_checkpoint=None)


def _log_remaining_time(
    context: ReproductionContext, arms: Sequence[str], steps: int, train_options: dict[str, Any]
) -> None:
    """Time the full model's step, and log an estimate for those of `arms` that have no result yet."""
    pending_arms = [
        arm for arm in arms if not (get_result_directory(context.output_directory, arm) / Summary.FILE).exists()
    ]
    if not pending_arms:
        return
    device = train_options["device"]
    engine = create_run_engine(steps, device, train_options["precision"], train_options["compile"])
    method_options = {
        "preset": context.preset,
        "batch_size": train_options["batch_size"],
        # The recognizer of the identity loss.
        "identity": context.recognizers[:1],
    }
    parts = [DatasetPart(context.data.prepared.directory, context.protocol)]
    step_seconds = measure_step_seconds(M2fpaGan(TrainingSetup(parts, engine, train_options["seed"], method_options)))
    log_time_estimate(step_seconds * steps * len(pending_arms), device, f"{len(pending_arms)} arms of {steps:,} steps")


def _train_and_evaluate_arm(
    context: ReproductionContext, arm: str, schedule: _ArmSchedule, train_options: dict[str, Any]
) -> None:
    logger.info(f"Arm: {arm}")
    prepared_directory = context.data.prepared.directory
    checkpoint_path = train(
        prepared_directory,
        get_run_directory(context.output_directory, arm),
        settings=schedule.settings,
        without=DROPPED_LOSSES_BY_ARM[arm],
        steps=schedule.steps,
        identity=context.recognizers[:1],
        start=schedule.start_checkpoint,
        **train_options,
    )
    evaluate(
        prepared_directory,
        get_result_directory(context.output_directory, arm),
        model=f"{arm}={checkpoint_path}",
        recognizers=context.recognizers,
        protocol=context.protocol,
        pitches=[0],
        device=train_options["device"],
    )


def _select_checks(context: ReproductionContext, is_trial: bool, batch_size: int | None) -> Table4Checks:
    """Return the checks that apply. A trial, which `--steps` shortened, is expected to pass none of them."""
    data = context.data
    has_paper_settings = context.scale == "paper" and batch_size is None and data.prepared.size == PAPER_IMAGE_SIZE
    # `expected.train` is the number of training images that the protocol declares, and `excluded_count` the number that
    # failed alignment or lack a frontal image.
    has_whole_training_set = len(data) + data.excluded_count == data.protocol.expected.train
    is_synthetic = not context.prepared
    return Table4Checks(
        should_match_paper=not is_trial and has_paper_settings and has_whole_training_set,
        should_learn=not is_trial and is_synthetic,
        should_have_no_warnings=not is_trial and (is_synthetic or context.scale == "london"),
    )


def reproduce_table4(
    prepared: str | Path | None = None,
    out: str | Path = "table4",
    *,
    scale: str = "paper",
    recognizers: Sequence[str] = (),
    arms: Sequence[str] = (),
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | None = None,
    precision: str | None = None,
    compile: bool | None = None,
) -> Table4Report | None:
    """Train and evaluate the arms, continuing where an earlier run stopped, and write Table 4.

    Args:
        prepared: The prepared set. The default is `prepared`, or synthetic subjects at the scales `small` and `ci`.
        out: The output directory.
        scale: `paper`, `london`, `small` or `ci`. `london` uses the protocol `london-split`.
        recognizers: The recognizers that score the arms. The first also serves the identity loss.
        arms: Only these arms are run, and no table is written, so that each can be a job of its own.
        steps: The steps of each arm, for a trial. Such a table is not compared with the paper's.
        batch_size: A batch size other than the preset's. Such a table is not compared with the paper's either.
        seed: The seed of every arm, and of the synthetic subjects.
        device: A torch device. The default is a GPU if there is one.
        precision: `float32` or `bfloat16`, for training.
        compile: Whether training uses `torch.compile`. By default, a long run on a GPU does.

    Returns:
        The table with its failed checks, or None if `arms` is given or this process is not the job's main rank.
    """
    device = resolve_device(device)
    validate_choices(arms, ARM_NAMES, "Unknown arm")
    context = ReproductionContext(Table4Record, Path(out), scale, prepared, recognizers)
    context.validate_has_masks("The ablation")
    reduced_scale = _REDUCED_SCALES.get(scale)
    context.initialize_output_directory(steps, batch_size, seed, reduced_scale.synthetic_set if reduced_scale else None)
    train_options: dict[str, Any] = {
        "seed": seed,
        "device": device,
        "precision": precision,
        "compile": compile,
        "protocol": context.protocol,
        "preset": context.preset,
        "batch_size": batch_size,
    }
    if reduced_scale:
        schedule = _train_warm_start(context, reduced_scale, steps, train_options)
    else:
        schedule = _create_paper_schedule(context, steps, batch_size)

    selected_arms = arms or ARM_NAMES
    _log_remaining_time(context, selected_arms, schedule.steps, train_options)
    for arm in selected_arms:
        _train_and_evaluate_arm(context, arm, schedule, train_options)
    wait_for_all_ranks()
    if arms or not RankInfo.from_environment().is_main:
        return None
    checks = _select_checks(context, is_trial=bool(steps), batch_size=batch_size)
    with context.lock_shared_files():
        return write_table4(context.output_directory, context.data, device, checks)
