"""The argument of a method's constructor: the user's options, and the stored settings of a run that is resumed.

A teacher is a model that a run learns from, such as an identity recognizer or the `--start` checkpoint. Teachers are
loaded through the setup, so that their training subjects are recorded as seen by the trained model too.

An identity recognizer is the face recognizer in a loss. A role is what a teacher is used for: `identity`, `start` (the
initial weights) or `validation`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from torch import nn

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models.backends.runner_factory import convert_to_torch
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.loading.spec import resolve_model_spec
from m2fpa_bench.models.loading.tensors import restore_trainable_parameters
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.settings import flatten_settings, normalize_key

# Every method accepts these options: `--batch-size`, `--set` and `--start`.
_COMMON_OPTIONS = ("batch_size", "settings", "start")


@dataclass
class TrainingSetup:
    """What a method is built from, and the teachers that it has loaded.

    Attributes:
        parts: The training data. A part is the training split of one directory that `prepare` wrote.
        engine: The device, the precision and whether to compile.
        seed: The run's seed.
        options: The options that the user gave, by name. Options that were left at their defaults are absent.
        stored_settings: The settings of a resumed run, or None for a new one.
        stored_teacher_sources: The names or paths of a resumed run's teachers, by role.
        allow_code: Whether loading a checkpoint may import the code that it names.
        validation_subject_count: The number of subjects to hold out.
        teachers: The models that `load_teachers` has loaded, by role.
        teacher_sources: Their names or paths, by role.
        has_unknown_subjects: Whether training starts from a model that does not declare its training subjects.
    """

    parts: Sequence[DatasetPart]
    engine: Engine
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    stored_settings: Mapping[str, Any] | None = None
    stored_teacher_sources: Mapping[str, list[str]] = field(default_factory=dict)
    allow_code: bool = False
    validation_subject_count: int = 0
    teachers: dict[str, list[Model]] = field(default_factory=dict)
    teacher_sources: dict[str, list[str]] = field(default_factory=dict)
    has_unknown_subjects: bool = False

    def validate_options_supported(self, method_options: Collection[str]) -> None:
        """Raise a `UserError` if the user gave an option that is neither common nor in `method_options`."""
        supported_options = [*_COMMON_OPTIONS, *method_options]
        if self.validation_subject_count:
            supported_options.append("identity")  # Validation evaluates generated faces with this recognizer.
        for name in self.options:
            if name not in supported_options:
                raise UserError(f"This method has no use for --{name.replace('_', '-')}. Leave it out.")

    def collect_overrides(self, **implied_settings: Any) -> dict[str, Any]:
        """Return the settings that the user gave, by dotted key.

        Args:
            **implied_settings: The settings that options other than `--set` stand for, or None where such an option was
                not given. `--batch-size` is always included.

        Raises:
            UserError: If `--set` gives one of them another value.
        """
        overrides = {normalize_key(key): value for key, value in flatten_settings(self.options.get("settings", {}))}
        implied_settings["batch"] = self.options.get("batch_size")
        for key, value in implied_settings.items():
            if value is None:
                continue
            overrides.setdefault(key, value)
            if str(overrides[key]) != str(value):
                raise UserError(f"--set {key}={overrides[key]} contradicts another option, which sets it to {value}.")
        return overrides

    def load_teachers(
        self,
        option: str,
        model_class: type[Model],
        default_sources: Sequence[str] = (),
        is_starting_point: bool = False,
        role: str = "",
    ) -> list[Any]:
        """Load the models that `option` names as torch models, and record them as teachers.

        It replaces the role's entries in `teachers` and `teacher_sources`. The parameters that loading froze are
        trainable again, so a caller that needs a frozen network must freeze it.

        Args:
            option: The option's name, such as `identity`. If it was not given, a resumed run loads its stored teachers.
            model_class: The kind of model to expect.
            default_sources: The names to load if neither the option nor a stored run gives any.
            is_starting_point: Whether training starts from these weights. If such a model does not declare its
                training subjects, those of the trained model are marked as incomplete.
            role: The key in `teachers`. The default is `option`.
        """
        role = role or option
        requested = self.options.get(option) or self.stored_teacher_sources.get(role) or default_sources
        sources = [requested] if isinstance(requested, str | Path | Model) else list(requested)
        specs = [
            source if isinstance(source, Model) else resolve_model_spec(source, self.allow_code) for source in sources
        ]
        # Code is imported only if the user names it, never because a file does.
        if option not in self.options and any(getattr(spec, "form", "") == "code" for spec in specs):
            raise UserError(f"This run began with your own code as its --{option}, so name it again: {sources[0]}.")

        self.teacher_sources[role] = [str(source) for source in sources if not isinstance(source, Model)]
        models = [convert_to_torch(load_model(spec, model_class)) for spec in specs]
        self.teachers[role] = models
        for model in models:
            restore_trainable_parameters(cast(nn.Module, model.network))
            if is_starting_point and model.trained_on is None:
                self.has_unknown_subjects = True
        return models
