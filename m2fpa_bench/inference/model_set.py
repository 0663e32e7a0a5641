"""The models of one evaluation, each either a network to run or a file of precomputed outputs.

The *scored* models are those whose outputs the task scores: recognizers, which compute face embeddings, or pose
estimators. The optional *frontalizer* generates a frontal face from each image, on which the scored models also run.

A *prepared set* is the dataset of aligned face images (crops) that `prepare` writes, and a *row* is one image in its
index. A `ModelSpec` says where a model is and how to load it. Its *label* is the display name of a training run's
checkpoint, such as `gan/best`.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.inference.lazy_runner import LazyRunner
from m2fpa_bench.inference.leaks import validate_photos_unseen
from m2fpa_bench.inference.stored_outputs import StoredOutputs
from m2fpa_bench.models import provenance
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.interface import Model, validate_training_subjects
from m2fpa_bench.models.kinds import Frontalizer
from m2fpa_bench.models.loading.spec import ModelSpec
from m2fpa_bench.results.record import ModelRecord, TrainingRecord
from m2fpa_bench.store.prepared import PreparedDataset


class LoadedModel:
    """One model of an evaluation. Exactly one of `lazy_runner` and `stored_outputs` is set.

    Args:
        model_or_spec: A `Model`, or the `ModelSpec` that says how to load one.
        kind: The expected subclass of `Model`.
        engine: The device and precision.
        seed: The seed of the random numbers that the network may draw.

    Attributes:
        name: The name under which its results are stored.
        display_name: Its name in tables and messages.
        lazy_runner: Runs its network.
        stored_outputs: The file or directory of outputs that another program computed.
        output_declaration: What the user declared about those outputs: `angles`, the sign and order convention of a
            file of head poses.
        training_subjects: The subjects that it was trained on, as `dataset/subject`, or None if they are unknown.
        validation_subjects: The subjects that its training run held out, in the same form.
        record: Its entry in `result.json`, as far as that is known before inference.
    """

    def __init__(self, model_or_spec: Any, kind: type[Model], engine: Engine, seed: int = 0) -> None:
        spec = model_or_spec if isinstance(model_or_spec, ModelSpec) else None
        self.lazy_runner: LazyRunner | None = None
        self.stored_outputs: StoredOutputs | None = None
        declaration = spec.declared if spec else {}
        self.output_declaration = {key: value for key, value in declaration.items() if key == "angles"}
        if spec and spec.form == kind.STORED_OUTPUT_FORM:
            self.name = spec.name
            self.training_subjects = declaration.get("trained_on")
            self.stored_outputs = StoredOutputs(spec.file.path if spec.file else Path(spec.source))
            validate_training_subjects(self.name, self.training_subjects)
        else:
            self.lazy_runner = LazyRunner(model_or_spec, kind, engine, seed)
            self.name = self.lazy_runner.name
            self.training_subjects = self.lazy_runner.model.trained_on
        self.validation_subjects = self.model.held_out if self.model else ()
        self.record = self._create_record(spec, engine)
        self.display_name = self.record.display_name

    @property
    def model(self) -> Model | None:
        """The model, or None for stored outputs."""
        return self.lazy_runner.model if self.lazy_runner else None

    def validate_no_training_overlap(
        self, prepared: PreparedDataset, rows: pd.DataFrame, is_validation: bool = False
    ) -> None:
        """Raise `UserError` if the model was trained on a subject or a photograph in `rows`.

        Args:
            prepared: The prepared set that holds `rows`.
            rows: The rows of its index that will be scored.
            is_validation: Whether to allow the subjects that the model's own training run held out.
        """
        if is_validation:
            subjects = f"{prepared.manifest.dataset}/" + rows.subject
            rows = rows[~subjects.isin(self.validation_subjects)]
        provenance.validate_no_subject_overlap(self.display_name, self.training_subjects, prepared.list_subjects(rows))
        model = self.model
        if model:
            validate_photos_unseen(self.display_name, model.trained_photos, model.trained_signatures, prepared, rows)

    def _create_record(self, spec: ModelSpec | None, engine: Engine) -> ModelRecord:
        model = self.model
        source = spec.source if spec else "a Python object"
        if self.stored_outputs:
            source = self.stored_outputs.path.name
        return ModelRecord(
            name=self.name,
            label=spec.label if spec else None,
            source=source,
            sha256=(spec and spec.sha256) or (model and model.fingerprint) or None,
            code=model.code if model else None,
            input=model.input if model else self.output_declaration or None,
            precision=engine.get_model_precision(model) if model else None,
            trained_on=provenance.describe_training_subjects(self.training_subjects),
            training=TrainingRecord.from_user_data(model.training, f"{model.name}'s run")
            if model and model.training
            else None,
            caveat=model.caveat if model else "",
        )


def _rename_duplicate_specs(models: Sequence[object]) -> list[object]:
    """Name the specs that share a name, such as two files `ckpt.pt`, after their labels."""
    names = [getattr(model, "name", "") for model in models]
    return [
        replace(model, name=model.display_name)
        if isinstance(model, ModelSpec) and names.count(model.name) > 1
        else model
        for model in models
    ]


def _validate_unique_names(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise UserError(f"Two recognizers are called {max(names, key=names.count)}. Name each one, as NAME=FILE.")


def _validate_unconditioned(models: Sequence[LoadedModel]) -> None:
    """Raise `UserError` if one of `models` takes a pose or landmarks, which are unknown for generated faces."""
    for loaded_model in models:
        if loaded_model.model and loaded_model.model.needs:
            raise UserError(
                f"{loaded_model.display_name} needs {loaded_model.model.needs[0]}, which a generated face lacks. "
                "Drop --model."
            )


class ModelSet:
    """All models of one evaluation.

    Args:
        scored_models: The recognizers or pose estimators, each a `Model` or a `ModelSpec`.
        kind: Their expected subclass of `Model`.
        frontalizer: The frontalizer in the same form, or None.
        engine: The device and precision.
        seed: The seed of the random numbers that the frontalizer may draw.

    Attributes:
        all_models: The scored models, followed by the frontalizer if there is one.
    """

    def __init__(
        self,
        scored_models: Sequence[object],
        kind: type[Model],
        frontalizer: object | None,
        engine: Engine,
        seed: int = 0,
    ) -> None:
        self.scored_models = [LoadedModel(model, kind, engine) for model in _rename_duplicate_specs(scored_models)]
        self.frontalizer = None if frontalizer is None else LoadedModel(frontalizer, Frontalizer, engine, seed)
        self.all_models = list(self.scored_models)
        _validate_unique_names([model.name for model in self.scored_models])
        _validate_unique_names([model.display_name for model in self.scored_models])
        if self.frontalizer:
            _validate_unconditioned(self.scored_models)
            self.all_models.append(self.frontalizer)

    def find_validation_subjects(self, dataset: str) -> list[str]:
        """Return the subjects of `dataset` held out in training by the first model that has any, frontalizer first."""
        candidates = [self.frontalizer, *self.scored_models] if self.frontalizer else self.scored_models
        for model in candidates:
            subjects = [subject for subject in model.validation_subjects if subject.startswith(f"{dataset}/")]
            if subjects:
                return subjects
        raise UserError(
            f"--split validation needs a checkpoint whose run held out subjects of {dataset}. Train with --validate N."
        )
