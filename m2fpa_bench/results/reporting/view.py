"""`ReportView`: the labelled rows of one result or of several, so that the same code builds tables for both cases.

Terms:
    scoring: Which images' embeddings are compared. `original` uses the unchanged images, `generated` the
        frontalized ones, and `fused` the mean of both scores.
    failed probe: One that could not be read, aligned or frontalized. Its `failure` column has the reason.
    method: In a label, the name of the frontalizer or result that a row comes from.
    entry: One (recognizer, scoring) combination of one result. It is one row of most tables.
    operating point: A rank, a false accept rate, a false positive identification rate or a threshold.
    degradation: A change to the probes, such as `blur=2`.
    cited figures: Metric values from papers, which are shown beside the measured ones.
    frontalizer: A model that generates a frontal view of a face.
    `Result.methods`: A dict from each (recognizer, scoring) to its table, which has one row for each probe. Only
        here does "method" mean that pair.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from m2fpa_bench.core.weights import PUBLISHED_MODELS
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.groups import group_probes
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.results.result import Result
from m2fpa_bench.results.scoring import Scoring

_OPERATING_POINT_FIELDS = ("ranks", "fars", "fpirs", "thresholds")
# Results of earlier versions have no labels, so they name every trained frontalizer after its file, `ckpt.pt`.
_UNLABELLED_CHECKPOINT_NAME = "ckpt"


@dataclass(frozen=True, eq=False)
class ReportEntry:
    """One recognizer and scoring of a result.

    Attributes:
        recognizer: The name under which the result stores its rows.
        labels: The two labels of its table row, the recognizer's and the method's, such as ("SFace", "warp3d, fused").
        equivalent_results: Other results that have the same scores for this row. They add their operating points.
        method_name: The name that precedes the scoring in the second label, such as "warp3d", if there is one.
    """

    result: Result
    recognizer: str
    scoring: str
    labels: tuple[str, str]
    equivalent_results: list[Result] = field(default_factory=list)
    method_name: str | None = None

    @property
    def probes(self) -> pd.DataFrame:
        """Its rows of `Result.probes`."""
        return self.result.methods[self.recognizer, self.scoring]

    @property
    def settings(self) -> EvaluationSettings:
        """The result's settings, with the thresholds that apply to this entry."""
        return self.result.summary.settings.with_method_thresholds(self.recognizer, self.scoring)

    @property
    def label(self) -> str:
        """Both labels as one string."""
        return ", ".join(self.labels)

    def with_method_name(self, method_name: str | None) -> "ReportEntry":
        """Return a copy whose second label is `method_name` and the scoring, or only the scoring for None."""
        method_label = self.scoring if method_name is None else f"{method_name}, {self.scoring}"
        return replace(self, labels=(self.labels[0], method_label), method_name=method_name)

    def _select_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[(table.recognizer == self.recognizer) & (table.scoring == self.scoring)]

    @cached_property
    def statistics(self) -> pd.DataFrame:
        """Its rows of `Result.statistics`, and those of any further metrics that `equivalent_results` have."""
        rows = self._select_rows(self.result.statistics)
        for result in self.equivalent_results:
            other_rows = self._select_rows(result.statistics)
            rows = pd.concat([rows, other_rows[~other_rows.metric.isin(rows.metric)]])
        return rows

    @cached_property
    def _overall_values(self) -> dict[str, float]:
        rows = self.statistics[self.statistics.by == "all"].drop_duplicates("metric")
        return dict(zip(rows.metric, rows.value, strict=True))

    def get_overall_value(self, metric: Metric) -> float:
        """Return the value of `metric` over all probes, or NaN if the entry has none."""
        return float(self._overall_values.get(metric.name, math.nan))

    def get_extra_table(self, name: str) -> pd.DataFrame | None:
        """Return its rows of the table `Result.extras[name]`, or None if the result has no such table."""
        if name not in self.result.extras:
            return None
        return self._select_rows(self.result.extras[name])


def get_recognizer_title(recognizer: str) -> str:
    """Return the title of a published model, such as `SFace` for `sface`. Any other name is returned unchanged."""
    return PUBLISHED_MODELS[recognizer].title if recognizer in PUBLISHED_MODELS else recognizer


def _create_empty_cited_table() -> pd.DataFrame:
    return pd.DataFrame(columns=["metric", "pitch", "yaw", "value"])


@dataclass(frozen=True, eq=False)
class ReportView:
    """The rows that a report or a comparison shows.

    Attributes:
        entries: The measured rows, in display order.
        index: The headings of the two label columns.
        is_comparison: Whether the view is for `compare`, and not for the report of one result.
        cited: One row for each cited value, with the columns in `index` and `metric`, `pitch`, `yaw` and `value`. A
            row without a yaw is a value over all probes.
    """

    entries: Sequence[ReportEntry]
    index: list[str]
    is_comparison: bool = False
    cited: pd.DataFrame = field(default_factory=_create_empty_cited_table)

    @classmethod
    def from_result(cls, result: Result, model_column: str = "recognizer") -> "ReportView":
        """Create the view of the clean images of one result. `model_column` is the heading of the first label."""
        result = result.clean
        entries = [
            ReportEntry(result, recognizer, scoring, (result.summary.get_recognizer_display_name(recognizer), scoring))
            for recognizer, scoring in result.methods
        ]
        return cls(entries, [model_column, "scoring"])

    @classmethod
    def from_named_results(
        cls, results_by_name: Mapping[str, Result], model_column: str = "recognizer"
    ) -> "ReportView":
        """Create the view of a comparison. `model_column` is the heading of the first label.

        Each recognizer's entries are adjacent. An `original` row that several results share is one entry.
        """
        entries = []
        for recognizer_entries in _create_entries_by_recognizer(results_by_name).values():
            original_count = sum(entry.scoring == Scoring.ORIGINAL for entry in recognizer_entries)
            for entry in recognizer_entries:
                is_only_original = entry.scoring == Scoring.ORIGINAL and original_count == 1
                entries.append(entry.with_method_name(None) if is_only_original else entry)
        return cls(entries, [model_column, "method"], is_comparison=True)

    def find_entry(self, result: Result, recognizer: str, scoring: str) -> ReportEntry:
        """Return the entry that shows a row of `result`. A shared `original` row may belong to another result."""
        entries = [entry for entry in self.entries if (entry.recognizer, entry.scoring) == (recognizer, scoring)]
        for entry in entries:
            if entry.result is result:
                return entry
        key = _compute_original_scores_key(result, recognizer)
        return next(entry for entry in entries if _compute_original_scores_key(entry.result, recognizer) == key)

    def select_degradation(self, degradation: str) -> "ReportView":
        """Return the view of one degradation, with only the entries that were scored under it and no cited values."""
        entries = []
        for entry in self.entries:
            degraded_result = entry.result.degraded.get(degradation)
            if degraded_result and (entry.recognizer, entry.scoring) in degraded_result.methods:
                entries.append(replace(entry, result=degraded_result, equivalent_results=[]))
        return replace(self, entries=entries, cited=self.cited[:0])

    def split_by_recognizer(self) -> dict[str, "ReportView"]:
        """Return one view for each recognizer, by the recognizer's label."""
        views = {}
        for label in dict.fromkeys(entry.labels[0] for entry in self.entries):
            entries = [entry for entry in self.entries if entry.labels[0] == label]
            cited = self.cited[self.cited[self.index[0]] == label] if len(self.cited) else self.cited
            views[label] = replace(self, entries=entries, cited=cited)
        return views

    @cached_property
    def results(self) -> list[Result]:
        """The distinct results that the entries show."""
        return list(
            dict.fromkeys(result for entry in self.entries for result in (entry.result, *entry.equivalent_results))
        )

    @cached_property
    def settings(self) -> EvaluationSettings:
        """The first result's settings, with the operating points of all results."""
        method_settings = [
            result.summary.settings.with_method_thresholds(recognizer, scoring)
            for result in self.results
            for recognizer, scoring in result.methods
        ]
        operating_points = {}
        for field_name in _OPERATING_POINT_FIELDS:
            values = [value for settings in method_settings for value in getattr(settings, field_name)]
            operating_points[field_name] = list(dict.fromkeys(values))
        return method_settings[0].model_copy(update=operating_points)

    @property
    def has_different_operating_points(self) -> bool:
        """Whether any two of the results were evaluated at different operating points."""
        first_settings = self.results[0].summary.settings
        return any(
            set(getattr(result.summary.settings, field_name)) != set(getattr(first_settings, field_name))
            for result in self.results
            for field_name in _OPERATING_POINT_FIELDS
        )

    @cached_property
    def peer_groups(self) -> dict[tuple[str, str], object]:
        """A key for each row, by its labels. Among rows with equal keys, a column's best value is bold.

        Without frontalizers, all recognizers compete. Otherwise the frontalizers compete within each recognizer and
        scoring, and a sole frontalizer competes with the original. Cited rows count as `fused`, since papers report
        that scoring.
        """
        cited_labels = list(self.cited[self.index].itertuples(index=False, name=None)) if len(self.cited) else []
        if all(entry.scoring == Scoring.ORIGINAL for entry in self.entries):
            return dict.fromkeys([*(entry.labels for entry in self.entries), *cited_labels], "all")
        keys = {entry.labels: (entry.labels[0], entry.scoring) for entry in self.entries}
        entry_counts = Counter(keys.values())
        keys |= {labels: (labels[0], Scoring.FUSED.value) for labels in cited_labels}
        return {
            labels: key if entry_counts[key] > 1 else (labels[0], Scoring.ORIGINAL.value)
            for labels, key in keys.items()
        }

    @cached_property
    def _labelled_statistics_cache(self) -> dict[str, pd.DataFrame]:
        return {}

    def _get_labelled_statistics(self, by: str) -> pd.DataFrame:
        """Return all entries' statistics of one grouping. They are cached, because many tables select from them."""
        if by not in self._labelled_statistics_cache:
            tables = []
            for entry in self.entries:
                rows = entry.statistics[entry.statistics.by == by].drop(columns=["recognizer", "scoring"])
                label_columns = dict(zip(self.index, entry.labels, strict=True))
                tables.append(rows.assign(**label_columns, failed=_count_failed_probes(entry.probes, by, rows.group)))
            self._labelled_statistics_cache[by] = pd.concat(tables, ignore_index=True)
        return self._labelled_statistics_cache[by]

    def collect_statistics(self, metrics: Sequence[Metric], by: str = "all") -> pd.DataFrame:
        """Collect the statistics of every entry and the cited figures, with one row for each metric value.

        Args:
            metrics: The metrics to include.
            by: The grouping of the probes: `all`, `pitch`, `yaw`, `pose` or a breakdown such as `light`.

        Returns:
            The columns of `Result.statistics`, with the label columns in `index` instead of the recognizer and the
            scoring. `failed` counts a group's failed probes (0 for `all`), and `column` is the metric's heading. Each
            recognizer's rows are adjacent, with its cited rows last.
        """
        headings = {metric.name: metric.heading for metric in metrics}
        measured = self._get_labelled_statistics(by)
        tables = [measured[measured.metric.isin(headings)]]
        cited = self.cited[self.cited.metric.isin(headings) & (self.cited.yaw.isna() == (by == "all"))]
        if by in ("all", "pose") and len(cited):
            tables.append(cited.assign(failed=0, note=""))

        rows = pd.concat(tables, ignore_index=True)
        for metric in metrics:
            if metric.rounds_up:
                rows["value"] = rows.value.mask(
                    rows.metric == metric.name, rows.value.map(metric.apply_display_rounding)
                )
        recognizer_codes, _ = pd.factorize(rows[self.index[0]])
        rows = rows.iloc[recognizer_codes.argsort(kind="stable")]
        return rows.assign(column=rows.metric.map(headings))


def choose_method_names(results_by_name: Mapping[str, Result]) -> dict[str, str]:
    """Map each result's name to the name that labels its frontalized rows.

    That is its frontalizer's name, unless that is `ckpt` or also names another result or frontalizer. Otherwise it is
    the result's name.
    """
    frontalizer_names = {
        name: result.summary.frontalizer.display_name
        for name, result in results_by_name.items()
        if result.summary.frontalizer
    }
    name_counts = Counter(frontalizer_names.values())
    name_counts.update(name for name in results_by_name if frontalizer_names.get(name) != name)
    method_names = {name: name for name in results_by_name}
    for name, frontalizer_name in frontalizer_names.items():
        if name_counts[frontalizer_name] == 1 and frontalizer_name != _UNLABELLED_CHECKPOINT_NAME:
            method_names[name] = frontalizer_name
    return method_names


def _choose_recognizer_labels(results_by_name: Mapping[str, Result]) -> dict[tuple[str, str], str]:
    """Map each (result name, recognizer name) to the first label of its rows.

    Frontalizers are comparable only under the same recognizer. If there are any, different recognizers that have the
    same name therefore get different labels, which name the first result that has each.
    """
    # By a recognizer's display name and then by its identity, the name of the first result that has it.
    first_result_names: dict[str, dict[object, str]] = {}
    origins = {}
    for result_name, result in results_by_name.items():
        for record in result.summary.recognizers:
            # The hashes of the weights and of the source code, and the declared input format.
            identity = (record.sha256, record.code, str(record.input))
            first_result_name = first_result_names.setdefault(record.display_name, {}).setdefault(identity, result_name)
            origins[result_name, record.name] = (record.display_name, first_result_name)

    has_frontalizer = any(result.summary.frontalizer for result in results_by_name.values())
    labels = {}
    for key, (recognizer_name, first_result_name) in origins.items():
        labels[key] = get_recognizer_title(recognizer_name)
        if has_frontalizer and len(first_result_names[recognizer_name]) > 1:
            labels[key] += f" of {first_result_name}"
    return labels


def _create_entries_by_recognizer(results_by_name: Mapping[str, Result]) -> dict[str, list[ReportEntry]]:
    """Return the entries of each recognizer label. An `original` row that equals an earlier one joins its entry."""
    method_names = choose_method_names(results_by_name)
    recognizer_labels = _choose_recognizer_labels(results_by_name)
    entries_by_label: dict[str, list[ReportEntry]] = {}
    original_entries: dict[tuple[object, ...], ReportEntry] = {}
    for result_name, result in results_by_name.items():
        for recognizer, scoring in result.methods:
            label = recognizer_labels[result_name, recognizer]
            is_original = scoring == Scoring.ORIGINAL
            method_name = result_name if is_original else method_names[result_name]
            entry = ReportEntry(result, recognizer, scoring, (label, scoring)).with_method_name(method_name)
            if is_original:
                key = (label, _compute_original_scores_key(result, recognizer))
                if key in original_entries:
                    original_entries[key].equivalent_results.append(result)
                    continue
                original_entries[key] = entry
            entries_by_label.setdefault(label, []).append(entry)
    return entries_by_label


def _compute_original_scores_key(result: Result, recognizer: str) -> tuple[object, ...]:
    """Return a key of everything that determines the `original` rows of `recognizer`. Equal keys mean equal rows."""
    record = next(record for record in result.summary.recognizers if record.name == recognizer)
    weights_key = record.sha256 or _compute_outcomes_key(result, recognizer)
    settings = result.summary.settings
    # The seed affects these rows only through the degradations.
    seed = settings.seed if settings.degradations else 0
    settings_key = (settings.template, *settings.degradations, seed)
    return result.summary.data.crops_hash, weights_key, record.code, str(record.input), record.precision, settings_key


def _compute_outcomes_key(result: Result, recognizer: str) -> tuple[object, ...]:
    """Identify a recognizer without a weights hash by the hits, ranks and first statistic of its `original` rows."""
    outcome_texts = []
    for condition_result in (result, *result.degraded.values()):
        probes = condition_result.methods[recognizer, Scoring.ORIGINAL]
        outcome_texts.append(probes.select_dtypes(["bool", "Int32"]).to_csv())
    statistics = result.statistics
    is_original = (statistics.recognizer == recognizer) & (statistics.scoring == Scoring.ORIGINAL.value)
    first_figure = statistics.value[is_original & (statistics.by == "all")].iloc[0]
    return tuple(outcome_texts), first_figure


def _count_failed_probes(probes: pd.DataFrame, by: str, group_labels: pd.Series) -> pd.Series | int:
    """Return the number of failed probes in each of `group_labels`, or 0 if there is no count to show."""
    if by == "all" or group_labels.empty:
        return 0
    is_failed = probes.failure != ""
    if not is_failed.any():
        return 0
    group_indices, groups = group_probes(probes, by)
    return group_labels.map(Counter(groups.group.to_numpy()[group_indices[is_failed]]))
