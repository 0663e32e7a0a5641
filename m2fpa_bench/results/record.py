"""The schema of `result.json`: what was evaluated, on which data, and whether it compares with published results.

Terms:
    recognizer: The model that is scored. In the head-pose task it is a pose estimator.
    frontalizer: The optional model that turns faces frontal before they reach the recognizer.
    scoring: Which images' embeddings are compared, such as the original or the generated ones. See `Scoring`.
    method: One (recognizer, scoring) combination.
    prepared set: The aligned face crops that `prepare` stores.
    departure: A diagnostic that says why a result is not comparable with published results.
    caveat: A short sentence that must be shown with each table or chart of a result.
    probe, gallery: An image that is evaluated; the enrolled images with which it is compared.

The field names are keys of a stored file, so they never change.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Self, override

from pydantic import Field

from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, filter_by_severity, format_texts
from m2fpa_bench.core.records import DirectoryRecord, StrictModel
from m2fpa_bench.results.arguments import Arguments
from m2fpa_bench.results.migrations import migrate_summary

TASK_ENTRY_POINT_GROUP = "m2fpa_bench.tasks"
# The key in `EvaluationSettings.own_thresholds[recognizer]` of the thresholds that apply to every scoring.
_ALL_SCORINGS = ""
# The value that a record stores as `prepared["layout"]` for a user's photographs, which follow no dataset's layout.
_STORED_USER_LAYOUT = "own"


class EvaluationSettings(StrictModel):
    """The resolved settings of one evaluation. Most fields are the options of `evaluate` with the same name.

    Attributes:
        ranks: The values of k for Rank-k.
        fars: The false accept rates of the verification operating points, as fractions.
        pitches: The pitches in degrees that `--pitch` selected, or none for all.
        faces: Whether the report shows face images, or None for the default of the dataset.
        gallery_light: The lighting condition of the gallery images, if the user chose one.
        fpirs: The false positive identification rates of the open-set operating points, as fractions.
        thresholds: The user's thresholds on cosine similarity, for every method.
        real_gallery: Whether frontalized probes are also scored against the original gallery.
        perceptual: The hash of the weights of each perceptual metric, by the metric's name.
        sample: The maximum number of probes of each pose, or None for all.
        own_thresholds: The user's thresholds for single methods, by recognizer and then by scoring. Those under the
            empty scoring name apply to every scoring of the recognizer, and replace `thresholds`.
        degradations: The image corruptions that were applied to the probes, such as `blur=2`.
        quality: The image quality columns by which probes are discarded in error-versus-discard curves.
        template: How a subject's gallery images are combined: by highest score (`max`) or `mean` embedding.
    """

    ranks: list[int]
    fars: list[float]
    pitches: list[str]
    faces: bool | None
    gallery_light: str | None
    device: str
    precision: str
    fpirs: list[float] = Field(default_factory=list)
    thresholds: list[float] = Field(default_factory=list)
    real_gallery: bool = False
    perceptual: dict[str, str] = Field(default_factory=dict)
    split: str = "test"
    sample: int | None = None
    seed: int = 0
    own_thresholds: dict[str, dict[str, list[float]]] = Field(default_factory=dict)
    degradations: list[str] = Field(default_factory=list)
    quality: list[str] = Field(default_factory=list)
    template: str = "max"

    def with_method_thresholds(self, recognizer: str, scoring: str) -> Self:
        """Return a copy whose `thresholds` are those that apply to the method (`recognizer`, `scoring`)."""
        thresholds_by_scoring = self.own_thresholds.get(recognizer, {})
        recognizer_thresholds = thresholds_by_scoring.get(_ALL_SCORINGS, self.thresholds)
        scoring_thresholds = thresholds_by_scoring.get(scoring, [])
        unique_thresholds = list(dict.fromkeys([*recognizer_thresholds, *scoring_thresholds]))
        return self.model_copy(update={"thresholds": unique_thresholds})


class TrainingRecord(StrictModel):
    """The training run that produced a checkpoint.

    Attributes:
        method: The name of the training method.
        code: The hash of the method's source files, if it is a user's code.
        step: The training step at which the checkpoint was saved.
        held_out: The training subjects that the run reserved for validation.
        taught_by: The hashes and published names of the models that its losses used.
        validated_by: The hashes and published names of the models that selected its checkpoints.
    """

    method: str
    settings: dict[str, Any]
    seed: int
    step: int
    precision: str | None = None
    code: str | None = None
    held_out: list[str] = Field(default_factory=list)
    taught_by: list[str] = Field(default_factory=list)
    validated_by: list[str] = Field(default_factory=list)


class ModelRecord(StrictModel):
    """One model of an evaluation.

    Attributes:
        name: The key of its rows in the result's tables.
        source: The file, directory or code that it was loaded from.
        sha256: The hash of its weights or stored outputs, if known.
        input: Its declared input format, such as the crop and the channel order.
        precision: The floating-point type that it ran in, or None for stored outputs.
        trained_on: A description of its training data.
        code: The hash of its source files, if it is a user's code.
        label: The name to display, if that differs from `name`.
        caveat: A sentence to show with every table that includes this model.
        output_dimension: The length of its output vector, such as an embedding, if known.
    """

    name: str
    source: str
    sha256: str | None
    input: dict[str, Any] | None
    precision: str | None
    trained_on: str
    code: str | None = None
    label: str | None = None
    training: TrainingRecord | None = None
    caveat: str = ""
    output_dimension: int | None = None

    @property
    def display_name(self) -> str:
        """The name to display in tables and messages."""
        return self.label or self.name


def find_recognizers_used_in_training(
    frontalizer: ModelRecord | None, recognizers: Sequence[ModelRecord]
) -> list[Diagnostic]:
    """Return a note for each of `recognizers` that was in a loss of `frontalizer` or selected its checkpoint."""
    if not (frontalizer and frontalizer.training):
        return []
    model_ids_by_code = {
        Code.RECOGNIZER_TAUGHT_MODEL: frontalizer.training.taught_by,
        Code.RECOGNIZER_VALIDATED_MODEL: frontalizer.training.validated_by,
    }
    diagnostics = []
    for recognizer in recognizers:
        recognizer_ids = {recognizer.sha256 or recognizer.code, recognizer.name}
        for code, model_ids in model_ids_by_code.items():
            if recognizer_ids & set(model_ids):
                diagnostics.append(
                    create_diagnostic(code, recognizer=recognizer.display_name, frontalizer=frontalizer.display_name)
                )
    return diagnostics


class DataRecord(StrictModel):
    """The data of an evaluation, with hashes that tell whether two results used the same images.

    Attributes:
        prepared: The settings with which the prepared set was made.
        crops_hash: The hash of the crops' pixels.
        gallery_hash: The hash of the gallery images' names.
        probes_hash: The hash of the probes' names.
        subjects: The number of subjects in the gallery.
        probes: The number of probes.
        breakdowns: The columns, such as `light`, by which the statistics are also grouped.
        photos_hash: The hash of the probes' source files, whatever their names. None for a prepared set of format 1.
        gallery_photos_hash: The same for the gallery.
        pixels_hash: The hash of the probes' source pixels, without the files' metadata. None before format 3.
        gallery_pixels_hash: The same for the gallery.
    """

    dataset: str
    synthetic: bool
    protocol: str
    protocol_version: int
    protocol_hash: str
    prepared: dict[str, Any]
    crops_hash: str
    gallery_hash: str
    probes_hash: str
    subjects: int
    probes: int
    breakdowns: list[str]
    photos_hash: str | None = None
    gallery_photos_hash: str | None = None
    pixels_hash: str | None = None
    gallery_pixels_hash: str | None = None

    @property
    def is_user_listed(self) -> bool:
        """Whether the user chose the images, so that no published list says which image each name stands for."""
        return self.prepared.get("layout") == _STORED_USER_LAYOUT


class Summary(DirectoryRecord):
    """The record of one evaluation, which is stored as `result.json`.

    Attributes:
        task_code: The hash of the task's source files, if it is a user's code.
        departures: The messages of the `diagnostics` of that severity, for display only. So are `notes` and `warnings`.
        comparable_pitches: The pitches whose tables are comparable with published results despite `departures`.
        versions: The versions of this package and of its main dependencies.
        poses_estimated: Whether any probe's pose is a model's estimate, and not a label.
        inputs: A hash of everything that determines the result, if that is known.
        command: The command line that reproduces the result.
        directory: The working directory of `command`, relative to the result's directory.
        files: The SHA-256 of each other file of the result, by its name. `report.html` and `paper/` have none.
    """

    FILE: ClassVar[str] = "result.json"
    KIND: ClassVar[str] = "result"

    format: int = 4
    task: str
    task_code: str | None = None
    data: DataRecord
    recognizers: list[ModelRecord]
    frontalizer: ModelRecord | None
    settings: EvaluationSettings
    diagnostics: list[Diagnostic] = Field(default_factory=list)
    departures: list[str] = Field(default_factory=list)
    comparable_pitches: list[float]
    notes: list[str] = Field(default_factory=list)
    versions: dict[str, str]
    warnings: list[str] = Field(default_factory=list)
    poses_estimated: bool = False
    inputs: str | None = None
    command: str | None = None
    arguments: Arguments | None = None
    directory: str | None = None
    files: dict[str, str] = Field(default_factory=dict)

    @classmethod
    @override
    def migrate_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        return migrate_summary(data)

    def with_diagnostics(self, diagnostics: Sequence[Diagnostic]) -> Self:
        """Return a copy with these `diagnostics`, and with their messages as its notes, warnings and departures."""
        messages_by_field = {f"{severity}s": format_texts(diagnostics, severity) for severity in Severity}
        return self.model_copy(update={"diagnostics": list(diagnostics), **messages_by_field})

    def is_comparable(self, pitch: float | None = None) -> bool:
        """Return whether the whole result, or else its table of `pitch`, is comparable with published results."""
        return not self.departures or pitch in self.comparable_pitches

    @property
    def models(self) -> list[ModelRecord]:
        """The frontalizer, if there is one, and then the recognizers."""
        if self.frontalizer:
            return [self.frontalizer, *self.recognizers]
        return list(self.recognizers)

    def get_recognizer_display_name(self, recognizer: str) -> str:
        """Return the display name of the recognizer whose rows are stored under the name `recognizer`."""
        for record in self.recognizers:
            if record.name == recognizer:
                return record.display_name
        return recognizer

    @property
    def subset_caveat(self) -> str:
        """The sentences that say that the user chose the validation split or a sample. Empty for the full test set."""
        sentences = []
        if self.settings.split == "validation":
            sentences.append("Validation subjects, not the test's.")
        if self.settings.sample and any(diagnostic.has_code(Code.PROBE_SAMPLE) for diagnostic in self.diagnostics):
            sentences.append(f"A subset of at most {self.settings.sample:,} probes a pose.")
        return " ".join(sentences)

    @property
    def is_user_data(self) -> bool:
        """Whether the images are the user's real photographs, which nobody compares with published results."""
        return self.data.is_user_listed and not self.data.synthetic

    def format_comparability_caveat(self, pitch: float | None = None) -> str:
        """Return the sentences that say that the result, or its table of `pitch`, is not comparable. May be empty."""
        if self.is_user_data:
            return self.subset_caveat
        if self.is_comparable(pitch):
            return ""
        sentences = []
        if self.data.synthetic:
            sentences.append("Synthetic faces.")
        if self.subset_caveat:
            sentences.append(self.subset_caveat)
        sentences.append("Not comparable with published figures.")
        return " ".join(sentences)

    @property
    def table_notes(self) -> list[str]:
        """The caveats on poses and models. A report shows them once, and an exported table repeats them."""
        notes = ["Poses are estimates."] if self.poses_estimated else []
        notes += [model.caveat for model in self.models if model.caveat]
        return list(dict.fromkeys(notes))

    @property
    def warning_headlines(self) -> list[str]:
        """The one-sentence form of each warning."""
        return [warning.format_headline() for warning in filter_by_severity(self.diagnostics, Severity.WARNING)]

    def list_caveats(self, pitch: float | None = None, include_warnings: bool = True) -> list[str]:
        """Return every caveat that must be shown with a table.

        Args:
            pitch: The table's pitch in degrees, or None if it is not limited to one.
            include_warnings: False omits `warning_headlines`, for a caller that shows the full warnings.
        """
        caveats = [self.format_comparability_caveat(pitch), *self.table_notes]
        if include_warnings:
            caveats += self.warning_headlines
        return [caveat for caveat in caveats if caveat]
