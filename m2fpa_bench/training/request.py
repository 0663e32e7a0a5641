"""What the user asked to train, and how that is combined with a run that the output directory already holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.plugins import is_import_path, load_plugin
from m2fpa_bench.dataset.protocol import load_builtin_protocols
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.training.data import DatasetPart, TrainingData
from m2fpa_bench.training.method import Method
from m2fpa_bench.training.record import RunRecord
from m2fpa_bench.training.settings import Settings
from m2fpa_bench.training.setup import TrainingSetup

logger = get_logger(__name__)

METHOD_ENTRY_POINT_GROUP = "m2fpa_bench.methods"


@dataclass(frozen=True)
class TrainingRequest:
    """The user's choices for a run. For a field that is None, a resumed run keeps its stored value.

    Attributes:
        parts: The training data. A part is the training split of one directory that `prepare` wrote.
        output_directory: The run's directory. If it holds a run, that run is resumed.
        method: The name of a `Method`, which defines the networks and the training step, or its `module:factory`.
        default_method: The method of a new run if `method` is None.
        options: The options that the user gave for the method, such as `preset`, or `settings` from `--set`.
        seed: The seed. The default of a new run is 0.
        validation_subject_count: The number of subjects to hold out. The default of a new run is 0.
        allow_code: Whether loading a checkpoint may import the code that it names.
    """

    parts: Sequence[DatasetPart]
    output_directory: Path
    method: str | None
    default_method: str
    options: Mapping[str, Any]
    seed: int | None = None
    validation_subject_count: int | None = None
    allow_code: bool = False

    def resolve_method_and_run(self, ignore_other_method: bool = False) -> tuple[str, RunRecord | None]:
        """Return the method's name, and the record of the run to resume or None.

        Args:
            ignore_other_method: Whether to ignore a stored run of another method, instead of raising a `UserError`.
        """
        if not (self.output_directory / RunRecord.FILE).exists():
            return self.method or self.default_method, None
        stored_run = RunRecord.read(self.output_directory)
        if self.method and self.method != stored_run.method:
            if ignore_other_method:
                return self.method, None
            raise UserError(
                f"{self.output_directory} holds a run of {stored_run.method}, but --method is {self.method}. "
                "Choose another output directory."
            )
        # Code is imported only if the user names it, never because a file does.
        if self.method is None and is_import_path(stored_run.method):
            raise UserError(
                f"The run in {self.output_directory} was trained by your own code, so name it again: "
                f"--method {stored_run.method}."
            )
        return stored_run.method, stored_run

    def create_setup(self, engine: Engine, stored_run: RunRecord | None) -> TrainingSetup:
        """Return the method's setup, in which `stored_run` supplies whatever the user did not give."""
        setup = TrainingSetup(self.parts, engine, self.seed or 0, self.options, allow_code=self.allow_code)
        if stored_run is None:
            return replace(setup, validation_subject_count=self.validation_subject_count or 0)

        stored_subject_count = len(stored_run.held_out)
        if self.validation_subject_count not in (None, stored_subject_count):
            raise UserError(
                f"{self.output_directory} has a run with {stored_subject_count:,} validation subjects, but --validate "
                f"is {self.validation_subject_count}. Choose another output directory."
            )
        parts = self.parts
        # The protocol selects the training subjects. The record has only its name, so only a built-in one can be
        # restored.
        if len(parts) == 1 and parts[0].protocol is None and stored_run.protocol in load_builtin_protocols():
            parts = [replace(parts[0], protocol=stored_run.protocol)]
        return replace(
            setup,
            parts=parts,
            seed=stored_run.seed if self.seed is None else self.seed,
            stored_settings=stored_run.settings,
            stored_teacher_sources=stored_run.sources,
            validation_subject_count=stored_subject_count,
        )


def create_method(method_name: str, setup: TrainingSetup) -> Method:
    """Instantiate the method `method_name`, which is an entry point's name or `module:factory`."""
    method = load_plugin(method_name, METHOD_ENTRY_POINT_GROUP, "method")(setup)
    if not isinstance(method, Method):
        raise UserError(
            f"--method {method_name} returned a {type(method).__name__}. It must return a m2fpa_bench.training.Method."
        )
    return method


def resolve_request_settings(request: TrainingRequest) -> Settings:
    """Return the settings that `request` would train with, without writing anything.

    If the training data cannot be read, it warns, and returns the settings for an unknown number of 128-pixel crops.
    """
    method_name, stored_run = request.resolve_method_and_run(ignore_other_method=True)
    factory = load_plugin(method_name, METHOD_ENTRY_POINT_GROUP, "method")
    setup = request.create_setup(Engine(), stored_run)
    if not (isinstance(factory, type) and issubclass(factory, Method)):
        return create_method(method_name, setup).settings

    setup.validate_options_supported(factory.options)
    try:
        data = TrainingData(setup.parts, factory.paired, setup.validation_subject_count)
    except UserError as error:
        logger.warning(f"These are the settings for a small set of {frame.DEFAULT_SIZE} pixels. {error}")
        return factory.resolve_settings(setup, 0, frame.DEFAULT_SIZE)
    return factory.resolve_settings(setup, len(data), data.size)
