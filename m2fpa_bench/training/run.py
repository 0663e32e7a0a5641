"""Starting or resuming a training run.

A teacher is a model that the run learns from, such as an identity recognizer or the `--start` checkpoint. A rank is one
process of a torchrun job; every rank runs this module, and only the main one writes files.

An identity recognizer is the face recognizer in a loss. In a `RunRecord`, `teachers` holds the teachers' hashes and
`sources` their names, both by role. The provenance is the subjects and photographs that the model and its teachers have
seen. `ckpt.pt` is the exported model, and `state.pt` holds everything that resuming needs.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from m2fpa_bench.core import fingerprint, limits
from m2fpa_bench.core.errors import UserError, format_truncated_list, validate_range
from m2fpa_bench.core.files import validate_output_directory
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.plugins import hash_plugin_source
from m2fpa_bench.models.interface import ARCHITECTURE_ENTRY_POINT_GROUP
from m2fpa_bench.models.loading.spec import is_shipped_model
from m2fpa_bench.runtime.distributed import lock_output_directory_for_job, wait_for_all_ranks
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.training.engine import create_training_engine, should_compile_training
from m2fpa_bench.training.loop import run_training_loop
from m2fpa_bench.training.method import Method
from m2fpa_bench.training.migrations import has_teacher_names
from m2fpa_bench.training.provenance import read_provenance_to_skip_start_checkpoint
from m2fpa_bench.training.record import CHECKPOINT_FILE, STATE_FILE, RunRecord, read_checkpoint, read_state
from m2fpa_bench.training.request import METHOD_ENTRY_POINT_GROUP, TrainingRequest, create_method
from m2fpa_bench.training.run_directory import RunDirectory
from m2fpa_bench.training.validation import Validator, compute_default_interval, create_validator

logger = get_logger(__name__)


def run_training(
    request: TrainingRequest,
    *,
    steps: int | None = None,
    validate_every: int | None = None,
    keep_every: int | None = None,
    save_every: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    compile: bool | None = None,
) -> Path:
    """Train a new run, or resume the one in the request's output directory.

    Args:
        request: The data, the method and its options.
        steps: The step at which to stop, by default the end of the learning rate schedule. It does not change that
            schedule.
        validate_every: The steps between validations.
        keep_every: The steps between numbered checkpoints.
        save_every: The steps between saves. By default, elapsed time decides.
        device: A torch device. By default one is chosen.
        precision: `float32` or `bfloat16`.
        compile: Whether to use `torch.compile`. By default a long run on a GPU does.

    Returns:
        The path of `ckpt.pt`.
    """
    output_directory = request.output_directory
    validate_output_directory(output_directory, RunRecord.FILE)
    validate_range("--steps", steps, 1, limits.MAX_TRAINING_STEPS)
    validate_range("--validate-every", validate_every, 1, limits.MAX_TRAINING_STEPS)
    validate_range("--keep-every", keep_every, 1, limits.MAX_TRAINING_STEPS)
    validate_range("--save-every", save_every, 1, limits.MAX_TRAINING_STEPS)
    validate_range("--seed", request.seed, 0, limits.MAX_TRAINING_SEED)
    validate_range("--validate", request.validation_subject_count, 0, limits.MAX_ROWS)

    method_name, stored_run = request.resolve_method_and_run()
    stored_provenance = None
    if stored_run:
        stored_provenance = read_provenance_to_skip_start_checkpoint(
            output_directory, stored_run, request.options.get("start")
        )
        keep_every = keep_every or stored_run.keep_every
    should_load_start = stored_provenance is None

    def create_method_and_validator(should_compile: bool) -> tuple[Method, Validator | None]:
        engine = create_training_engine(device, precision, should_compile, stored_run)
        method = create_method(method_name, request.create_setup(engine, stored_run))
        if should_load_start:
            _load_start_checkpoint(method)
        return method, _create_validator_if_needed(method, validate_every, stored_run)

    method, validator = create_method_and_validator(bool(compile))
    end_step = steps or method.steps
    run = _create_run_record(method_name, method, validator, keep_every)
    if stored_run:
        run = _restore_teacher_hashes(run, stored_run, has_skipped_start=not should_load_start)

    with lock_output_directory_for_job(output_directory, RunRecord.FILE):
        _write_or_verify_record(output_directory, run, stored_run, method)
        state = read_state(output_directory)
        if not state and run.matches_checkpoint(read_checkpoint(output_directory), method):
            _validate_checkpoint_complete(output_directory, end_step)
            return output_directory / CHECKPOINT_FILE

        completed_steps = state["steps"] if state else 0
        if completed_steps > end_step:
            raise UserError(
                f"{output_directory} is already at step {completed_steps:,}. For step {end_step:,}, train into another "
                "output directory."
            )
        remaining_steps = range(completed_steps, end_step)
        # The method is built again, because its networks are compiled as they are added.
        if compile is None and should_compile_training(method.engine, len(remaining_steps)):
            method, validator = create_method_and_validator(True)
        if state:
            _load_training_state(method, state, output_directory)
        if RankInfo.from_environment().is_main and stored_run and remaining_steps:
            run.write(output_directory)  # Its precision and --keep-every may have changed.

        run_directory = RunDirectory(
            output_directory, run, method, validator, end_step, state, stored_provenance or state
        )
        _run_remaining_steps(method, run_directory, remaining_steps, state.get("losses", []), save_every)
    return output_directory / CHECKPOINT_FILE


def _load_start_checkpoint(method: Method) -> None:
    """Copy the weights of the `--start` checkpoint, if there is one, into the network that `method` exports."""
    model: Any = method.export().model
    for start_model in method.setup.load_teachers("start", type(model), is_starting_point=True):
        try:
            model.network.load_state_dict(start_model.network.state_dict())
        except RuntimeError:
            raise UserError(
                f"{start_model.name} is not a network of this method, preset and size, so training cannot start from "
                "it. Give --start a checkpoint that was trained with the same ones."
            ) from None


def _create_validator_if_needed(
    method: Method, validate_every: int | None, stored_run: RunRecord | None
) -> Validator | None:
    if not method.data.held_out:
        if validate_every:
            raise UserError("--validate-every needs subjects to validate on. Add --validate N.")
        return None
    stored_interval = stored_run.validate_every if stored_run else None
    return create_validator(method, validate_every or stored_interval or compute_default_interval(method))


def _create_run_record(
    method_name: str, method: Method, validator: Validator | None, keep_every: int | None
) -> RunRecord:
    setup = method.setup
    code_hashes = [
        hash_plugin_source(method_name, METHOD_ENTRY_POINT_GROUP),
        hash_plugin_source(method.export().architecture, ARCHITECTURE_ENTRY_POINT_GROUP),
    ]
    return RunRecord(
        method=method_name,
        dataset=method.data.dataset_names,
        protocol=method.data.protocol.name,
        data=method.data.compute_content_hash(),
        size=method.data.size,
        settings=method.settings.model_dump(mode="json"),
        teachers={role: [model.fingerprint for model in models] for role, models in setup.teachers.items() if models},
        sources={role: sources for role, sources in setup.teacher_sources.items() if sources},
        seed=setup.seed,
        held_out=method.data.held_out,
        validate_every=validator.step_interval if validator else None,
        keep_every=keep_every,
        precision=method.engine.precision,
        code=fingerprint.hash_values(*code_hashes) if any(code_hashes) else None,
    )


def _restore_teacher_hashes(run: RunRecord, stored_run: RunRecord, has_skipped_start: bool) -> RunRecord:
    """Return `run` with the stored hashes of the teachers that may be missing or changed when it resumes.

    These are the start checkpoint if `has_skipped_start`, and the models that ship with the package, whose weights a
    release may replace.
    """
    teachers = dict(run.teachers)
    sources = dict(run.sources)
    if has_skipped_start:
        teachers["start"] = stored_run.teachers["start"]
        sources["start"] = stored_run.sources.get("start", [])

    for role, hashes in run.teachers.items():
        names = run.sources.get(role, [])
        stored_hashes = stored_run.teachers.get(role, [])
        if not len(names) == len(hashes) == len(stored_hashes):
            continue
        if has_teacher_names(stored_run.format) and stored_run.sources.get(role) != names:
            continue
        changed_names = [
            name
            for name, current_hash, stored_hash in zip(names, hashes, stored_hashes, strict=True)
            if current_hash != stored_hash
        ]
        if changed_names and all(map(is_shipped_model, changed_names)):
            logger.warning(
                f"This run began with earlier weights of {format_truncated_list(changed_names)}, "
                "and continues with the new ones."
            )
            teachers[role] = stored_hashes
    return run.model_copy(update={"teachers": teachers, "sources": sources})


def _write_or_verify_record(
    output_directory: Path, run: RunRecord, stored_run: RunRecord | None, method: Method
) -> None:
    """Write `run` into a new directory, or raise a `UserError` if it differs from `stored_run`. All ranks wait."""
    if RankInfo.from_environment().is_main:
        if stored_run:
            stored_settings = method.normalize_stored_settings(stored_run.settings)
            stored_run = stored_run.model_copy(update={"settings": stored_settings})
        run.write_or_verify(output_directory, stored_run)
    wait_for_all_ranks()


def _validate_checkpoint_complete(output_directory: Path, end_step: int) -> None:
    """Raise a `UserError` unless the checkpoint of a run that has no `state.pt` has reached `end_step`."""
    if read_checkpoint(output_directory)["training"]["steps"] < end_step:
        raise UserError(
            f"{output_directory} cannot be continued without its {STATE_FILE}. Train into a new directory with "
            f"--start {output_directory / CHECKPOINT_FILE}."
        )


def _load_training_state(method: Method, state: Mapping[str, Any], output_directory: Path) -> None:
    try:
        method.trainer.load_state_dict(state)
    except (RuntimeError, KeyError, ValueError):
        raise UserError(
            f"The networks are no longer those of the run in {output_directory}. Undo the change to their code, or "
            "choose another output directory."
        ) from None


def _log_run_summary(method: Method, steps: range) -> None:
    data = method.data
    validation_clause = f", and {len(data.held_out):,} more to validate on" if data.held_out else ""
    logger.info(
        f"{len(data):,} images of {len(data.subjects):,} subjects{validation_clause}; step {steps.start:,} of "
        f"{steps.stop:,}, on {method.engine.device} in {method.engine.precision}."
    )
    if data.skipped_image_count:
        logger.warning(f"Left out {data.skipped_image_count:,} images that failed or have no frontal target.")
    for message in method.get_startup_messages():
        logger.info(message)


def _run_remaining_steps(
    method: Method, run_directory: RunDirectory, steps: range, stored_loss_names: list[str], save_every: int | None
) -> None:
    """Repair the files of an interrupted run, train on `steps`, which may be empty, and plot `curves.png`."""
    is_main_rank = RankInfo.from_environment().is_main
    _log_run_summary(method, steps)
    if is_main_rank:
        run_directory.recover_files(steps.start, stored_loss_names)
    wait_for_all_ranks()
    if steps:
        run_training_loop(method, steps, run_directory, save_every)
    if is_main_rank:
        run_directory.finish_run()
