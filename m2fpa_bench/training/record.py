"""The record of a training run, `run.json`, and the names and readers of the run's other files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, override

from pydantic import Field

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.records import DirectoryRecord
from m2fpa_bench.models.loading.checkpoint import load_torch_file
from m2fpa_bench.training.method import Method
from m2fpa_bench.training.migrations import migrate_checkpoint_record, migrate_run_record, migrate_training_state

# The exported model of the latest saved step.
CHECKPOINT_FILE = "ckpt.pt"
# The exported model with the best validation score.
BEST_CHECKPOINT_FILE = "best.pt"
# Everything that resuming needs: all networks, their optimisers, and the history of losses and validations.
STATE_FILE = "state.pt"
VALIDATION_FILE = "validation.csv"
CURVES_FILE = "curves.png"


class RunRecord(DirectoryRecord):
    """Everything that determines a run's weights at a given step.

    A resumed run may change only the fields in `UNCOMPARED_FIELDS`.

    Attributes:
        format: The version of this file's format.
        method: The name of the training method, or its `module:factory`.
        dataset: The names of the datasets, separated by commas.
        protocol: The name of the first dataset's protocol, the rules that select its training subjects.
        data: A hash of the training images.
        size: The side of the crops, in pixels.
        settings: The method's settings.
        teachers: The hashes of the models that the run learns from, by role, such as `identity` (the face recognizer in
            a loss) or `start` (the initial weights). A hash is None for a model that has no fingerprint.
        sources: The names or paths by which the user gave those models, by role.
        seed: The seed of the initial weights, the batches and the augmentation.
        held_out: The validation subjects, as `dataset/id`.
        validate_every: The steps between validations.
        keep_every: The steps between numbered checkpoints, such as `step-001000.pt`, which are never replaced by later
            ones.
        precision: `float32` or `bfloat16`. Formats 1 and 2 do not have it.
        code: A hash of the user's code, as it last ran.
    """

    FILE: ClassVar[str] = "run.json"
    KIND: ClassVar[str] = "training run"
    UNCOMPARED_FIELDS: ClassVar[set[str]] = {"format", "sources", "keep_every", "precision", "code"}

    format: int = 3
    method: str
    dataset: str
    protocol: str
    data: str
    size: int
    settings: dict[str, Any]
    teachers: dict[str, list[str | None]]
    sources: dict[str, list[str]] = Field(default_factory=dict)
    seed: int
    held_out: list[str] = Field(default_factory=list)
    validate_every: int | None = None
    keep_every: int | None = None
    precision: str | None = None
    code: str | None = None

    @classmethod
    @override
    def migrate_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        return migrate_run_record(data)

    def matches_checkpoint(self, checkpoint: Mapping[str, Any], method: Method | None = None) -> bool:
        """Return whether this run wrote `checkpoint`, according to the copy of the record in it.

        Args:
            checkpoint: The contents of a checkpoint file, which may be anything.
            method: The run's method. If given, it normalises the checkpoint's settings, so that those of an earlier
                release compare equal.
        """
        try:
            checkpoint_record = migrate_checkpoint_record(checkpoint["training"])
            if method:
                checkpoint_record["settings"] = method.normalize_stored_settings(checkpoint_record["settings"])
        except (KeyError, TypeError, UserError):
            return False
        run_record = self.model_dump(mode="json", exclude=self.UNCOMPARED_FIELDS)
        has_same_teachers = checkpoint_record.get("teachers") == self.teachers
        return has_same_teachers and _is_equal_on_common_keys(checkpoint_record, run_record)


def _is_equal_on_common_keys(first: Any, second: Any) -> bool:
    """Compare two values recursively, ignoring the keys that only one of two mappings has."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return all(_is_equal_on_common_keys(first[key], second[key]) for key in first.keys() & second.keys())
    return bool(first == second)


def read_state(output_directory: Path) -> Mapping[str, Any]:
    """Return the migrated contents of the run's `state.pt`, or an empty mapping if it has none."""
    path = output_directory / STATE_FILE
    state = load_torch_file(path) if path.exists() else {}
    return migrate_training_state(state) if state else {}


def read_checkpoint(output_directory: Path) -> Mapping[str, Any]:
    """Return the contents of the run's `ckpt.pt`, or an empty mapping if it is missing or unreadable."""
    try:
        return load_torch_file(output_directory / CHECKPOINT_FILE)
    except UserError:
        return {}
