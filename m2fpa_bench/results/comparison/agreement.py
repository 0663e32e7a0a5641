"""The checks of `verify`: whether a stored result agrees with a repetition of its command.

First the inputs must be the same: the prepared set (the stored face crops), the models and the task. Then the scores
and the statistics must agree, within a tolerance that depends on the floating-point precision.

A departure is a diagnostic that says why a result is not comparable with published results.

A probe is an evaluated image, and a statistic is one metric's value for one group of probes ("figure" in names and
messages). A model's declaration is its input specification: size, channel order and value range.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Severity
from m2fpa_bench.core.diagnostics import Diagnostic, filter_by_severity, format_texts
from m2fpa_bench.core.errors import format_truncated_list
from m2fpa_bench.core.records import describe_differences
from m2fpa_bench.results.record import DataRecord, ModelRecord, Summary
from m2fpa_bench.results.result import DEGRADATION_COLUMN, METHOD_COLUMNS, Result

# How far a score may change, as a fraction of its column's scale. The highest precision must come first.
TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
# The fraction of probes whose boolean outcome, such as `hit` (a Rank-1 match), may flip if any score changed.
_MAX_FLIPPED_FRACTION = 0.001
# A statistic may always differ by this much, for rounding in sums.
_ROUNDING_TOLERANCE = 1e-6
# With the recognizer and the scoring, these columns identify a row of `Result.statistics`.
_STATISTIC_KEY_COLUMNS = ["metric", "by", "group", "pitch", "yaw"]
# `statistics.parquet` stores no units. These keys there are neither rates nor means of a column of the probes.
_THRESHOLD_KEY_PREFIX = "threshold"
_FID_KEY = "fid"
_MAX_LISTED_COLUMN_COUNT = 30
_UNCHECKED_FILES_NOTE = (
    "report.html and paper/ were not checked; `m2fpa-bench report` draws them again from the checked files."
)


def _find_data_differences(stored: DataRecord, repeated: DataRecord) -> Iterator[str]:
    """Yield a sentence for the most fundamental difference between the data, if there is any."""

    def has_difference(*field_names: str) -> bool:
        return any(getattr(stored, name) != getattr(repeated, name) for name in field_names)

    if has_difference("dataset"):
        yield f"The prepared set differs: it holds {repeated.dataset}, and the result's held {stored.dataset}."
    elif has_difference("protocol_hash"):
        yield f"The protocol differs: {repeated.protocol} does not have the rules of the result's {stored.protocol}."
    elif has_difference("gallery_hash", "probes_hash"):
        yield (
            f"The prepared set differs: its gallery and {repeated.probes:,} probes are not the result's gallery and "
            f"{stored.probes:,} probes."
        )
    elif stored.pixels_hash and repeated.pixels_hash and has_difference("pixels_hash", "gallery_pixels_hash"):
        yield "The prepared set differs: it was made from other photographs under the same names."
    elif has_difference("crops_hash"):
        changed_settings = "; ".join(describe_differences(stored.prepared, repeated.prepared))
        detail = f" ({changed_settings})" if changed_settings else ""
        yield f"The prepared set differs: its crops have other pixels{detail}."


def _find_model_differences(stored: ModelRecord, repeated: ModelRecord) -> Iterator[str]:
    """Yield a sentence for the most fundamental difference between two records of a model, if there is any."""
    # A directory of generated faces has no precision, and no hash until it has been read, so it cannot be checked
    # before the run.
    if not (repeated.sha256 or repeated.precision):
        return
    training_fields = {"training", "trained_on"}
    input_changes = describe_differences(stored.input or {}, repeated.input or {})
    training_changes = describe_differences(
        stored.model_dump(include=training_fields), repeated.model_dump(include=training_fields)
    )
    name = stored.display_name
    if stored.sha256 != repeated.sha256:
        hashes = f"{(repeated.sha256 or 'none'):.12} here, and {(stored.sha256 or 'none'):.12} in the result"
        yield f"The model {name} differs: the hash of {repeated.source} is {hashes}."
    elif stored.code != repeated.code:
        yield f"The code of the model {name} differs: its source files have another hash than the result's."
    elif input_changes:
        yield f"The model {name} differs in its declaration: {'; '.join(input_changes)}."
    elif training_changes:
        change_list = format_truncated_list(training_changes)
        yield f"The result says other things of {name}'s training than its file does: {change_list}."


def find_input_differences(stored: Summary, repeated: Summary) -> Iterator[str]:
    """Yield a sentence for each difference between the data, the models and the task of two records."""
    yield from _find_data_differences(stored.data, repeated.data)
    if len(stored.models) != len(repeated.models):
        stored_names = format_truncated_list(model.display_name for model in stored.models)
        yield f"The models differ: the result has {stored_names}."
    for stored_model, repeated_model in zip(stored.models, repeated.models, strict=False):
        yield from _find_model_differences(stored_model, repeated_model)
    if stored.task_code != repeated.task_code:
        yield f"The code of the task {stored.task} differs: its source files have another hash than the result's."
    if stored.settings.perceptual != repeated.settings.perceptual:
        yield f"The weights of {format_truncated_list(stored.settings.perceptual)} differ from the result's."


def _compute_absolute_differences(stored: pd.Series, repeated: pd.Series) -> np.ndarray:
    """Return each pair's absolute difference: 0 if both values are missing, and infinity if only one is."""
    stored_values = stored.to_numpy(float, na_value=np.nan)
    repeated_values = repeated.to_numpy(float, na_value=np.nan)
    with np.errstate(invalid="ignore"):
        absolute_differences = np.nan_to_num(abs(stored_values - repeated_values), nan=np.inf, posinf=np.inf)
    is_equal = (stored_values == repeated_values) | (np.isnan(stored_values) & np.isnan(repeated_values))
    return np.where(is_equal, 0, absolute_differences)


def _compute_scale(values: pd.Series) -> float:
    """Return the largest finite magnitude in `values`, and at least 1."""
    finite_values = values[np.isfinite(values)]
    return max(1, abs(finite_values).max()) if len(finite_values) else 1


def _compare_probes(stored: pd.DataFrame, repeated: pd.DataFrame, tolerance: float) -> tuple[float, list[str]]:
    """Compare two tables of probes row by row.

    Returns:
        The largest change of any score, relative to its column's scale; and a sentence for each column that disagrees.
    """
    if len(stored) != len(repeated) or not set(stored) <= set(repeated):
        columns = format_truncated_list(stored, _MAX_LISTED_COLUMN_COUNT)
        return np.inf, [f"The result has {len(stored):,} rows of {columns}, and the new one {len(repeated):,}."]
    max_change = 0.0
    mismatches = []
    for column in stored.select_dtypes("floating"):
        change = _compute_absolute_differences(stored[column], repeated[column]).max() / _compute_scale(stored[column])
        max_change = max(max_change, change)
        if change > tolerance:
            mismatches.append(f"A probe's {column} moved by {change:.2g}.")
    max_flipped_count = math.ceil(_MAX_FLIPPED_FRACTION * len(stored)) if max_change else 0
    for column in stored.select_dtypes("bool"):
        flipped_count = (stored[column] != repeated[column]).sum()
        if flipped_count > max_flipped_count:
            mismatches.append(f"{flipped_count:,} of {len(stored):,} probes differ in their {column}.")
    return max_change, mismatches


def _join_statistics(stored: Result, repeated: Result) -> pd.DataFrame:
    """Return the stored statistics, with each one's repeated value as `value_repeated`."""
    # A recognizer may be stored under another name by now, so the recognizers are matched by their order.
    record_pairs = zip(stored.summary.recognizers, repeated.summary.recognizers, strict=True)
    stored_names = {repeated_record.name: stored_record.name for stored_record, repeated_record in record_pairs}
    repeated_statistics = repeated.statistics.assign(recognizer=repeated.statistics.recognizer.map(stored_names))
    key_columns = [*METHOD_COLUMNS, *_STATISTIC_KEY_COLUMNS]
    if DEGRADATION_COLUMN in stored.statistics and DEGRADATION_COLUMN in repeated_statistics:
        key_columns.append(DEGRADATION_COLUMN)
    return stored.statistics.merge(repeated_statistics, "left", key_columns, suffixes=("", "_repeated"))


def _compute_allowed_changes(statistics: pd.DataFrame, probes: pd.DataFrame, tolerance: float) -> pd.Series:
    """Return how far each statistic may change if scores changed. A rate may also change by the probes that flip."""
    is_mean = statistics.metric.isin(probes.select_dtypes("floating").columns)
    is_rate = ~(is_mean | statistics.metric.str.startswith(_THRESHOLD_KEY_PREFIX) | (statistics.metric == _FID_KEY))
    probe_counts = statistics.probes.clip(lower=1).to_numpy(float)
    flipped_percent = np.where(is_rate, 100 * np.ceil(_MAX_FLIPPED_FRACTION * probe_counts) / probe_counts, 0)
    metric_scales = statistics.value.abs().groupby(statistics.metric).transform("max").fillna(1).clip(lower=1)
    return flipped_percent + tolerance * metric_scales


def _compare_statistics(stored: Result, repeated: Result, tolerance: float, has_changed_scores: bool) -> list[str]:
    """Return one sentence with a count and an example if any statistics disagree, and otherwise none."""
    rows = _join_statistics(stored, repeated)
    allowed_changes = _compute_allowed_changes(rows, stored.probes, tolerance) if has_changed_scores else 0
    changes = _compute_absolute_differences(rows.value, rows.value_repeated)
    mismatched_rows = rows[changes > allowed_changes + _ROUNDING_TOLERANCE]
    if mismatched_rows.empty:
        return []
    # The example is the first statistic over all probes, if there is one.
    example = mismatched_rows.iloc[(mismatched_rows.by != "all").argmin()]
    return [
        f"{len(mismatched_rows):,} of {len(rows):,} figures differ. "
        f"{example.metric} of {stored.summary.get_recognizer_display_name(example.recognizer)}, {example.scoring}, "
        f"by {example.by}, "
        f"is {example.value:.6g} in the result and {example.value_repeated:.6g} here."
    ]


def _get_diagnostic_key(diagnostic: Diagnostic) -> object:
    """Return the part that must agree. A warning's numbers change with the scores, and examples depend on paths."""
    if diagnostic.severity == Severity.WARNING:
        return diagnostic.code
    return diagnostic.code, {name: value for name, value in diagnostic.parameters.items() if name != "examples"}


def _find_unreported_messages(stored: Summary, repeated: Summary, severity: Severity) -> list[str]:
    """Return the messages of the departures or warnings that `repeated` has and `stored` does not report.

    A stored diagnostic counts only if the record's list of messages has an entry for it, since readers see that list.
    """
    message_count = len(stored.departures if severity == Severity.DEPARTURE else stored.warnings)
    reported_diagnostics = filter_by_severity(stored.diagnostics, severity)[:message_count]
    reported_keys = [_get_diagnostic_key(diagnostic) for diagnostic in reported_diagnostics]
    unreported = [
        diagnostic for diagnostic in repeated.diagnostics if _get_diagnostic_key(diagnostic) not in reported_keys
    ]
    return format_texts(unreported, severity)


def _find_lowest_precision(*results: Result) -> str:
    precisions = {model.precision for result in results for model in result.summary.models}
    return next((precision for precision in reversed(TOLERANCES) if precision in precisions), "float32")


def check_result_agreement(stored: Result, repeated: Result) -> tuple[bool, list[str]]:
    """Check that two results of the same inputs agree, within the tolerance of the lowest precision that either used.

    Returns:
        Whether they agree, and sentences that say what was checked or what differs.
    """
    precision = _find_lowest_precision(stored, repeated)
    tolerance = TOLERANCES[precision]
    tolerance_sentence = f"The tolerance of {precision} is {tolerance:g}."

    max_change, mismatches = _compare_probes(stored.probes, repeated.probes, tolerance)
    mismatches += _compare_statistics(stored, repeated, tolerance, has_changed_scores=max_change > 0)
    unreported_departures = _find_unreported_messages(stored.summary, repeated.summary, Severity.DEPARTURE)
    if unreported_departures:
        mismatches.append(f"The result does not say why it is not comparable: {' '.join(unreported_departures)}")

    if mismatches:
        reasons = [f"The inputs have the result's hashes, and the outcome differs. {tolerance_sentence}", *mismatches]
        version_changes = describe_differences(stored.summary.versions, repeated.summary.versions)
        if version_changes:
            reasons.append(f"Versions differ: {'; '.join(version_changes)}.")
        return False, reasons

    if max_change:
        change_sentence = f"No score moved by more than {max_change:.2g}. {tolerance_sentence}"
    else:
        change_sentence = "Every score is the same."
    new_warnings = _find_unreported_messages(stored.summary, repeated.summary, Severity.WARNING)
    return True, [
        f"{len(stored.statistics):,} figures of {stored.summary.data.probes:,} probes were checked. {change_sentence}",
        *(f"Here it has another warning: {warning}" for warning in new_warnings),
        _UNCHECKED_FILES_NOTE,
    ]
