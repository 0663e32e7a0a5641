"""Writing the files of a run: its state, checkpoints, validation table, previews and curves.

`state.pt` is always committed first. Every checkpoint and the validation table can be written again from it, so a run
that is killed at any moment can be repaired. Files that the run did not write are moved to `earlier/`, never replaced.

`state.pt` holds everything that resuming needs. `ckpt.pt` is the latest exported model, and `best.pt` is the one with
the best validation result. A preview is an image of sample outputs of a frontalizer, a model that generates frontal
faces. A teacher is a model that the run learns from, and a rank is one process of a torchrun job.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from m2fpa_bench import __version__
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.outputs import BACKUP_DIRECTORY_NAME, VersionedFileWriter, move_to_backup_directory
from m2fpa_bench.core.text import format_csv
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.loading.checkpoint import build_checkpoint, save_torch_file
from m2fpa_bench.models.provenance import PHOTO_FIELDS
from m2fpa_bench.training.figures import PreviewRenderer, render_curves_png
from m2fpa_bench.training.method import Method
from m2fpa_bench.training.migrations import migrate_best_candidates
from m2fpa_bench.training.provenance import collect_provenance
from m2fpa_bench.training.record import (
    BEST_CHECKPOINT_FILE,
    CHECKPOINT_FILE,
    CURVES_FILE,
    STATE_FILE,
    VALIDATION_FILE,
    RunRecord,
    read_checkpoint,
)
from m2fpa_bench.training.validation import FRONTAL_COLUMN, ValidationRow, Validator, compute_default_interval

logger = get_logger(__name__)

_PREVIEW_PREFIX = "samples/"
_VALIDATION_TABLE_DECIMALS = 6


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Format losses or validation metrics as one line for the terminal, without `step` and NaN values.

    `FRONTAL_COLUMN` holds whether the generated faces passed the frontality check, and is written as words.
    """
    phrases = []
    for name, value in metrics.items():
        if name == "step" or pd.isna(value):
            continue
        if name == FRONTAL_COLUMN:
            phrases.append("frontal" if value else "not frontal")
        else:
            phrases.append(f"{name} {value:.3g}")
    return ", ".join(phrases)


class RunDirectory:
    """Decides which files are due at a step, and writes them. A `step` here is the number of completed steps.

    Every rank of a torchrun job has an instance, to know what is due, and only the main rank calls the methods that
    write.

    A run whose `end_step` lies between two regular validations is validated there too. That irregular row of the
    validation table is dropped at the next validation, so that the step at which a run was paused never decides its
    best checkpoint.

    Args:
        output_directory: The run's directory.
        run: The run's record.
        method: The method that is trained.
        validator: The validator, if the run holds out subjects.
        end_step: The step at which this command stops.
        state: The contents of `state.pt`, which are empty for a new run.
        stored_provenance: The subjects, photographs and teachers that a resumed run has already recorded.
    """

    def __init__(
        self,
        output_directory: Path,
        run: RunRecord,
        method: Method,
        validator: Validator | None,
        end_step: int,
        state: Mapping[str, Any],
        stored_provenance: Mapping[str, Any],
    ) -> None:
        self.output_directory = output_directory
        self._run = run
        self._method = method
        self._validator = validator
        self._end_step = end_step
        self._step_interval = run.validate_every or compute_default_interval(method)
        self._provenance = collect_provenance(method, validator, stored_provenance)
        # Hashes of the training photographs, by which `evaluate` detects a checkpoint's overlap with test data.
        self._photo_fields = {key: self._provenance[key] for key in PHOTO_FIELDS}
        # It writes a file only if its version, here the step, has changed, and backs up a file that the user edited.
        self._tracked_files = VersionedFileWriter(output_directory)
        self._loss_history: list[dict[str, float]] = list(state.get("curve", ()))
        self._validation_history: list[ValidationRow] = list(state.get("scores", ()))
        # The checkpoints that are `best.pt` now or may be after the next validation, by step.
        self._best_candidates: dict[int, Mapping[str, Any]] = {}
        if state.get("candidates"):
            model = method.export().model
            self._best_candidates = migrate_best_candidates(state["candidates"], self._photo_fields, model)

    def is_preview_step(self, step: int) -> bool:
        """Return whether `step` gets a preview image and, if the run has a validator, a validation."""
        return self._is_regular_validation_step(step) or step == self._end_step

    def requires_save(self, step: int) -> bool:
        """Return whether `step` must be saved, whatever `--save-every` is."""
        return step == self._end_step or self._is_numbered_checkpoint_step(step) or self._is_validation_step(step)

    def record_losses(self, step: int, losses: Mapping[str, float]) -> None:
        """Append `losses` to the history that `curves.png` shows."""
        self._loss_history.append({**losses, "step": step})

    def recover_files(self, step: int, loss_names: list[str]) -> None:
        """Before training resumes from `step`, write what a killed run left unwritten.

        A `ckpt.pt` that this run did not write, or that was edited, is moved to `earlier/`. Checkpoints record
        `loss_names`.
        """
        checkpoint_path = self.output_directory / CHECKPOINT_FILE
        checkpoint_step = self._find_checkpoint_step(step)
        if checkpoint_path.exists() and not checkpoint_step:
            backup_path = move_to_backup_directory(self.output_directory, CHECKPOINT_FILE)
            logger.warning(f"{checkpoint_path} is not this run's, so it was moved to {backup_path}.")
        if not step:
            # A run that was killed before its first save has left only previews, which it will write again.
            if any(not name.startswith(_PREVIEW_PREFIX) for name in self._tracked_files.names):
                logger.warning(
                    f"The run has no {STATE_FILE} and starts again from step 0, so its files were moved to "
                    f"{self.output_directory / BACKUP_DIRECTORY_NAME}."
                )
                self._tracked_files.move_all_to_backup_directory()
            return
        if self._is_validation_pending(step):
            self.save_step(step, loss_names)
        else:
            self._write_derived_files(step, loss_names, should_write_latest=checkpoint_step != step)
        self.write_preview_if_due(step)

    def save_step(self, step: int, loss_names: list[str]) -> None:
        """Validate if that is due, write `state.pt`, and then write the checkpoints and the validation table."""
        if self._validator and self._is_validation_pending(step):
            self._run_validation(self._validator, step, loss_names)
        state = {
            "steps": step,
            "losses": loss_names,
            **self._method.trainer.state_dict(),
            **self._provenance,
            "curve": self._loss_history,
            "scores": self._validation_history,
            "candidates": self._best_candidates,
        }
        save_torch_file(self.output_directory / STATE_FILE, state)
        self._write_derived_files(step, loss_names, should_write_latest=True)

    def write_preview_if_due(self, step: int) -> None:
        """Write sample outputs to `samples/`, if `step` is a preview step and the model is a frontalizer."""
        if not self.is_preview_step(step):
            return
        with self._method.trainer.swap_in_ema_weights():
            model = self._method.export().model
            if isinstance(model, Frontalizer):
                self._tracked_files.write(
                    f"{_PREVIEW_PREFIX}step-{step:06d}.png",
                    step,
                    lambda path: path.write_bytes(self._preview_renderer.render_png(model)),
                )

    def finish_run(self) -> None:
        """Write `curves.png`, and log which step is `best.pt`."""
        best_row = self._find_best_row(self._validation_history)
        best_step = best_row["step"] if best_row else None
        self._tracked_files.write(
            CURVES_FILE,
            self._end_step,
            lambda path: path.write_bytes(render_curves_png(self._loss_history, self._validation_history, best_step)),
        )
        if not (best_row and self._validator):
            return
        logger.info(
            f"{self.output_directory / BEST_CHECKPOINT_FILE} is step {best_step:,}, "
            f"chosen by {self._validator.selection_metric.name}: "
            f"{format_metrics(best_row)}."
        )
        if not best_row.get(FRONTAL_COLUMN, True):
            logger.warning(
                "WARNING: The generated faces were not frontal at any validation. Look at samples/, and train longer."
            )

    @cached_property
    def _preview_renderer(self) -> PreviewRenderer:
        device = self._method.engine.device
        if self._validator:
            return PreviewRenderer(self._validator.originals, self._validator.probes, device)
        # The (input, frontal target) pairs of the first prepared set that the run trains on.
        pairs = self._method.data.part_datasets[0]
        return PreviewRenderer(CropReader(pairs.prepared), pairs.rows, device)

    def _is_regular_validation_step(self, step: int) -> bool:
        """Return whether `step` is regular: a multiple of the validation interval, or the end of the schedule."""
        return step % self._step_interval == 0 or step == self._method.steps

    def _is_numbered_checkpoint_step(self, step: int) -> bool:
        """Return whether `--keep-every` asks for a numbered checkpoint at `step`."""
        return bool(self._run.keep_every and step % self._run.keep_every == 0)

    def _is_validation_step(self, step: int) -> bool:
        return self._validator is not None and self.is_preview_step(step)

    def _is_validation_pending(self, step: int) -> bool:
        return self._is_validation_step(step) and all(row["step"] != step for row in self._validation_history)

    def _find_best_row(self, rows: list[ValidationRow]) -> ValidationRow | None:
        if self._validator is None:
            return None
        return max(rows, key=self._validator.get_sort_key, default=None)

    def _find_checkpoint_step(self, state_step: int) -> int:
        """Return the step of `ckpt.pt`, or 0 if it is missing, another run's, later than `state_step`, or edited."""
        checkpoint = read_checkpoint(self.output_directory)
        if not self._run.matches_checkpoint(checkpoint, self._method):
            return 0
        checkpoint_step = checkpoint["training"]["steps"]
        if not checkpoint_step or checkpoint_step > state_step:
            return 0
        if checkpoint_step < state_step:
            return checkpoint_step
        actual_weights = checkpoint["state_dict"]
        expected_weights = self._create_checkpoint(state_step, [])["state_dict"]
        if expected_weights.keys() != actual_weights.keys():
            return 0
        is_unedited = all(torch.equal(tensor, actual_weights[key]) for key, tensor in expected_weights.items())
        return checkpoint_step if is_unedited else 0

    def _create_checkpoint(self, step: int, loss_names: list[str]) -> dict[str, Any]:
        """Return the contents of a checkpoint of the exported model, with the moving average if one is kept."""
        training_record = self._run.model_dump(mode="json", exclude={"sources"})
        training_record |= {
            "steps": step,
            "losses": loss_names,
            "version": __version__,
            "taught_by": self._provenance["taught_by"],
        }
        if not self._method.trainer.has_used_autocast:
            training_record["precision"] = "float32"
        with self._method.trainer.swap_in_ema_weights():
            export = self._method.export()
            model = replace(export.model, trained_on=self._provenance["trained_on"])
            checkpoint = build_checkpoint(model, export.architecture, export.arguments, training_record)
        # The candidates in `state.pt` share the photographs' hashes, so the file stores them once.
        return checkpoint | self._photo_fields

    def _run_validation(self, validator: Validator, step: int, loss_names: list[str]) -> None:
        """Evaluate the exported model, and update the validation history and the candidates for `best.pt`."""
        with self._method.trainer.swap_in_ema_weights():
            metrics = validator.compute_metrics(self._method.export().model)
        new_row = {"step": step} | {name: np.asarray(value).item() for name, value in metrics.items()}
        logger.info(f"Validation at step {step:,}: {format_metrics(new_row)}")

        regular_rows = [
            row for row in (*self._validation_history, new_row) if self._is_regular_validation_step(row["step"])
        ]
        self._validation_history = regular_rows if self._is_regular_validation_step(step) else [*regular_rows, new_row]
        # If an irregular row is the best, the best regular checkpoint is needed again once that row is dropped.
        best_rows = [self._find_best_row(regular_rows), self._find_best_row(self._validation_history)]
        candidate_steps = {row["step"] for row in best_rows if row}
        self._best_candidates = {
            candidate_step: self._best_candidates.get(candidate_step) or self._create_checkpoint(step, loss_names)
            for candidate_step in candidate_steps
        }

    def _write_derived_files(self, step: int, loss_names: list[str], should_write_latest: bool) -> None:
        """Write what follows from `state.pt`: `ckpt.pt`, a numbered checkpoint, `best.pt` and the validation table."""
        if should_write_latest:
            save_torch_file(self.output_directory / CHECKPOINT_FILE, self._create_checkpoint(step, loss_names))
        if self._is_numbered_checkpoint_step(step):
            self._tracked_files.write(
                f"step-{step:06d}.pt",
                step,
                lambda path: save_torch_file(path, self._create_checkpoint(step, loss_names)),
            )
        best_row = self._find_best_row(self._validation_history)
        if best_row:
            best_step = best_row["step"]
            self._tracked_files.write(
                BEST_CHECKPOINT_FILE, best_step, lambda path: save_torch_file(path, self._best_candidates[best_step])
            )
            table = pd.DataFrame(self._validation_history).round(_VALIDATION_TABLE_DECIMALS)
            csv_bytes = format_csv(table).encode()
            last_step = self._validation_history[-1]["step"]
            self._tracked_files.write(VALIDATION_FILE, last_step, lambda path: path.write_bytes(csv_bytes))
