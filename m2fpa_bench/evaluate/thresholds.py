"""Decision thresholds that the user supplies: with `--threshold`, or from another result with `--threshold-from`.

A threshold is the cosine similarity from which two faces count as a match. It belongs to one recognizer and one
*scoring*, which says whose embeddings are compared: the original images', the generated ones', or both fused.

This module is imported before a run is known to have work to do, so it loads pandas only in `import_thresholds`.

A result's thresholds are those that reach its false accept rates (FARs): the fractions of *impostor* pairs, which show
different people, that are accepted. A *declaration* is a model's input specification: size, channel order, value range
and crop. `ModelRecord.input` holds it, and `ModelRecord.code` is the hash of the user's source code for the model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, report_items
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.numbers import parse_number
from m2fpa_bench.results.record import EvaluationSettings, ModelRecord
from m2fpa_bench.results.scoring import Scoring

if TYPE_CHECKING:
    from m2fpa_bench.metrics.metric import Metric
    from m2fpa_bench.results.reporting.view import ReportView

# One recognizer's thresholds by scoring.
type ScoringThresholds = dict[str, list[float]]

# The keys of thresholds that apply to every recognizer, and to every scoring of one recognizer.
ALL_RECOGNIZERS = ""
_ALL_SCORINGS = ""
_FRONTALIZER_SCORINGS = (Scoring.GENERATED, Scoring.GENERATED_PROBE, Scoring.FUSED)
# Tables label a threshold with six decimal places.
_ROUNDING_SCALE = 1e6


@dataclass(frozen=True)
class ImportedThresholds:
    """Thresholds from another result.

    Attributes:
        source: That result's directory, or None if nothing was read from one.
        thresholds: The thresholds by this evaluation's recognizer names.
        dimensions: The embedding dimension that each recognizer had in `source`, or None if it is not recorded.
        diagnostics: Notes that say where each threshold came from.
    """

    source: Path | None = None
    thresholds: Mapping[str, ScoringThresholds] = field(default_factory=dict)
    dimensions: Mapping[str, int | None] = field(default_factory=dict)
    diagnostics: Sequence[Diagnostic] = ()

    def validate_dimensions(self, actual_dimensions: Mapping[str, int | None]) -> None:
        """Raise a UserError if a recognizer's embeddings have another dimension than they had in `source`."""
        for name, expected in self.dimensions.items():
            actual = actual_dimensions[name]
            if expected and actual and expected != actual:
                raise UserError(
                    f"{name} has embeddings of dimension {actual} here and {expected} in {self.source}, so it is "
                    f"another model and those thresholds do not apply. To try one anyway, give --threshold {name}=T."
                )


def parse_thresholds(specifications: Sequence[float | str]) -> dict[str, list[float]]:
    """Parse values of the forms `T` and `NAME=T`.

    Returns:
        The distinct thresholds by recognizer name, in their given order. Unnamed ones are under `ALL_RECOGNIZERS`.
    """
    thresholds_by_name: dict[str, list[float]] = {}
    for specification in specifications:
        name, _, number_text = str(specification).rpartition("=")
        threshold = parse_number(number_text)
        if math.isnan(threshold):
            raise UserError(f"--threshold must be a number or NAME=NUMBER, got {specification!r}.")
        if not -1 <= threshold <= 1:
            raise UserError(
                f"--threshold is a cosine similarity, from -1 to 1, got {threshold:g}. "
                "For a cosine distance d, give 1 - d."
            )
        thresholds = thresholds_by_name.setdefault(name.strip(), [])
        if threshold not in thresholds:
            thresholds.append(threshold)
    return thresholds_by_name


def _resolve_recognizer_name(name: str, records: Sequence[ModelRecord]) -> str:
    """Return the stored name of the recognizer whose stored or displayed name is `name`. Exact case is tried first."""
    for normalize in (str, str.casefold):
        for record in records:
            if normalize(name) in (normalize(record.name), normalize(record.display_name)):
                return record.name
    raise UserError(
        f"--threshold names {name}, "
        f"and the recognizers are {format_truncated_list(record.display_name for record in records)}."
    )


def _is_network(record: ModelRecord) -> bool:
    """Return whether `record` is that of a model that was run. Precomputed outputs have no precision."""
    return bool(record.precision)


def _find_source_record(record: ModelRecord, candidates: Sequence[ModelRecord], source: Path) -> ModelRecord:
    """Return the one of the `candidates` in the result `source` that is the same recognizer as `record`.

    Networks are matched by their weights. Files of embeddings differ between datasets, so they are matched by name.
    """
    for candidate in candidates:
        if record.sha256 and (candidate.sha256, candidate.input) == (record.sha256, record.input):
            return candidate
    same_name = next((candidate for candidate in candidates if candidate.name == record.name), None)
    if same_name is None:
        names = format_truncated_list(candidate.display_name for candidate in candidates)
        raise UserError(
            f"{source} has no thresholds of {record.display_name}. It scored {names}; give yours the same name, "
            "as NAME=FILE."
        )
    is_identical = (same_name.sha256, same_name.code, same_name.input) == (record.sha256, record.code, record.input)
    if _is_network(record) and _is_network(same_name) and not is_identical:
        raise UserError(
            f"{record.display_name} has other weights, code or declarations in {source}, "
            "so its thresholds may not fit. To "
            f"try one anyway, give it as --threshold {record.name}=T."
        )
    return same_name


def _validate_same_frontalizer(actual: ModelRecord | None, expected: ModelRecord | None, source: Path) -> None:
    """Compare networks by their weights, code and declaration, and directories of images by their names."""
    if actual is None or expected is None:
        return
    compared_fields = {"sha256", "code", "input"}
    if not (_is_network(actual) and _is_network(expected)):
        compared_fields = {"name"}
    elif not (actual.sha256 or actual.code):
        compared_fields.add("name")
    if actual.model_dump(include=compared_fields) != expected.model_dump(include=compared_fields):
        raise UserError(
            f"The frontalizer {actual.display_name} is not the one that {source} scored ({expected.display_name}), "
            "so its "
            "thresholds for generated faces do not apply. To try one anyway, give it as --threshold T."
        )


def _list_threshold_metrics(view: "ReportView", fars: Sequence[float], source: Path) -> list["Metric"]:
    """Return the metrics that hold a result's thresholds, with that of its main false accept rate (FAR) first.

    The second is the *safe* threshold of that FAR, whose population FAR is at most that with 95% confidence. Those of
    the other `fars` follow.
    """
    from m2fpa_bench.metrics.error_rates import SAFE_SUFFIX, create_operating_point_metric
    from m2fpa_bench.tasks.common.stored_thresholds import get_headline_far

    main_far = get_headline_far(view)
    if not main_far:
        raise UserError(f"{source} has no threshold: its task has none, or it had too few impostor pairs.")
    # An entry is one pair of a recognizer and a scoring. The enrolment task has no `original` scoring.
    if not any(entry.scoring == Scoring.ORIGINAL for entry in view.entries):
        raise UserError(f"{source} has a threshold for each way of enrolling. Give the one you use as --threshold T.")
    metrics = [
        create_operating_point_metric("threshold", "far", main_far),
        create_operating_point_metric(f"threshold{SAFE_SUFFIX}", "far", main_far),
    ]
    return metrics + [create_operating_point_metric("threshold", "far", far) for far in fars if far != main_far]


def _round_thresholds_up(thresholds_by_label: Mapping[str, float]) -> dict[str, float]:
    """Drop NaN, and round up to the digits of a label, so that a threshold still rejects the impostor that set it."""
    return {
        label: math.ceil(_ROUNDING_SCALE * threshold) / _ROUNDING_SCALE
        for label, threshold in thresholds_by_label.items()
        if not math.isnan(threshold)
    }


def import_thresholds(
    source_directory: str | Path, records: Sequence[ModelRecord], frontalizer: ModelRecord | None
) -> ImportedThresholds:
    """Read another result's thresholds for this evaluation's recognizers.

    Args:
        source_directory: The other result.
        records: This evaluation's recognizers.
        frontalizer: This evaluation's frontalizer, or None to skip the scorings of generated faces.

    Raises:
        UserError: If that result has no thresholds, or scored other models.
    """
    from m2fpa_bench.results.reporting.view import ReportView
    from m2fpa_bench.results.result import Result

    source = Path(source_directory)
    result = Result.read(source)
    view = ReportView.from_result(result)
    _validate_same_frontalizer(frontalizer, result.summary.frontalizer, source)
    metrics = _list_threshold_metrics(view, result.summary.settings.fars, source)
    entries = [entry for entry in view.entries if frontalizer or entry.scoring not in _FRONTALIZER_SCORINGS]
    thresholds: dict[str, ScoringThresholds] = {}
    dimensions = {}
    diagnostics = []
    for record in records:
        source_record = _find_source_record(record, result.summary.recognizers, source)
        dimensions[record.name] = source_record.output_dimension
        is_same_file = record.sha256 is not None and record.sha256 == source_record.sha256
        if source_record.output_dimension is None and not is_same_file:
            diagnostics.append(
                create_diagnostic(Code.DIMENSION_UNCHECKED, result=str(source), recognizer=record.display_name)
            )
        for entry in entries:
            if entry.recognizer != source_record.name:
                continue
            thresholds_by_label = _round_thresholds_up(
                {metric.label: entry.get_overall_value(metric) for metric in metrics}
            )
            thresholds.setdefault(record.name, {})[entry.scoring] = list(thresholds_by_label.values())
            descriptions = [f"{threshold:g} is its {label}" for label, threshold in thresholds_by_label.items()]
            parameters = {"result": source.resolve().name, "recognizer": record.display_name, "scoring": entry.scoring}
            diagnostics += report_items(Code.IMPORTED_THRESHOLDS, descriptions, None, **parameters)
    return ImportedThresholds(source, thresholds, dimensions, diagnostics)


def add_recognizer_thresholds(
    settings: EvaluationSettings,
    specifications: Sequence[float | str],
    imported: ImportedThresholds,
    records: Sequence[ModelRecord],
) -> EvaluationSettings:
    """Return a copy of `settings` whose `own_thresholds` are those that apply to one recognizer only.

    Args:
        settings: The settings, which already hold the thresholds for all recognizers.
        specifications: The values of `--threshold`, of which those of the form `NAME=T` are added.
        imported: The thresholds from another result.
        records: This evaluation's recognizers.
    """
    thresholds = {name: dict(by_scoring) for name, by_scoring in imported.thresholds.items()}
    for name, values in parse_thresholds(specifications).items():
        if name != ALL_RECOGNIZERS:
            by_scoring = thresholds.setdefault(_resolve_recognizer_name(name, records), {})
            by_scoring[_ALL_SCORINGS] = list(dict.fromkeys([*by_scoring.get(_ALL_SCORINGS, []), *values]))
    return settings.model_copy(update={"own_thresholds": thresholds})
