"""The report's section on `--degrade`: error rates under each degradation, and the yaw up to which recognition works.

A degradation is one kind of image corruption at one level, with a label such as `blur=2`. An entry is one recognizer
and scoring of a result, and a view is the entries that one report shows. An operating point is a target rate of false
matches, or a threshold that the user gave. A probe is an error if it is rejected at that point; without one, if it is a
Rank-1 miss. In the report's words, a yaw "holds" if its error rate is within the tolerance: twice the clean images'
rate at the most frontal yaw, limited to between 5% and 25%. The clean images are those without a degradation, and a
level pitch is one near 0.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd

from m2fpa_bench.dataset.pose import format_absolute_angle
from m2fpa_bench.degrade import CLEAN_LABEL, Degradation
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.charts import RATE_COLOR_RAMP, PoseMap
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.strings import to_file_name
from m2fpa_bench.results.reporting.table import CompoundNote, Table
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.common.operating_points import OperatingPoint
from m2fpa_bench.tasks.common.pose_limits import (
    compute_error_rate_by_angle,
    compute_tolerance,
    find_pose_limit,
    select_level_probes,
)
from m2fpa_bench.tasks.common.stored_thresholds import group_by_primary_point
from m2fpa_bench.tasks.common.summary_sentences import format_percent, format_recognizer_name
from m2fpa_bench.tasks.identification.reporting.groups import compute_error_percent

_HEADING = "How bad the image may be"
# The tolerance grows with the error rate of the clean images, but not beyond this.
_MAX_TOLERANCE_PERCENT = 25
_CLEAN_GALLERY_NOTE = "The gallery and the thresholds are those of the clean images."


@dataclass(frozen=True)
class _DegradationErrors:
    """One entry's errors under every degradation.

    Attributes:
        entry: The entry of the clean images.
        point: The operating point, or None if errors are Rank-1 misses.
        probes_by_label: For the clean images and then each degradation, the probes at a level pitch that have a yaw.
            Their column `error_percent` is 100 for an error, and otherwise 0.
    """

    entry: ReportEntry
    point: OperatingPoint | None
    probes_by_label: Mapping[str, pd.DataFrame]

    @property
    def clean_probes(self) -> pd.DataFrame:
        return self.probes_by_label[CLEAN_LABEL]

    @property
    def error_name(self) -> str:
        return "Rejected" if self.point else "Missed at Rank-1"

    @cached_property
    def tolerance_percent(self) -> float:
        """The highest error rate at which a yaw holds."""
        tolerance = compute_tolerance(self.clean_probes.yaw.abs(), self.clean_probes.error_percent)
        return min(tolerance, _MAX_TOLERANCE_PERCENT)

    @cached_property
    def degradations_by_kind(self) -> list[list[Degradation]]:
        """A list for each kind, with its levels from the mildest."""
        degradations = [Degradation.from_label(label) for label in self.probes_by_label if label != CLEAN_LABEL]
        return [list(levels) for _, levels in groupby(degradations, lambda degradation: degradation.name)]


def create_degradation_section(view: ReportView) -> Section:
    """Return the section, which is empty without `--degrade`. Its sentences are on the most accurate recognizer."""
    view = replace(view, entries=[entry for entry in view.entries if entry.result.degraded])
    if not view.entries:
        return Section(_HEADING)
    views_by_point: list[tuple[OperatingPoint | None, ReportView]] = list(group_by_primary_point(view).items())
    tables: list[Table] = []
    charts: list[PoseMap] = []
    # For each recognizer, its error rate on the clean images and the sentences that would open the report.
    lead_candidates: list[tuple[float, list[str]]] = []
    for point, point_view in views_by_point or [(None, view)]:
        tables += _create_overall_tables(point_view, point)
        if view.is_comparison:
            continue
        for entry in point_view.entries:
            errors = _collect_errors(entry, point)
            if not errors.degradations_by_kind or errors.clean_probes.empty:
                continue
            tables.append(_create_yaw_table(errors))
            charts += _create_heat_maps(errors)
            if entry.scoring == Scoring.ORIGINAL:
                lead_candidates.append((errors.clean_probes.error_percent.mean(), _create_opening_sentences(errors)))
    lead = min(lead_candidates)[1] if lead_candidates else []
    return Section(_HEADING, tables, charts, summary_sentences=lead)


def _collect_errors(entry: ReportEntry, point: OperatingPoint | None) -> _DegradationErrors:
    probes_by_label = {}
    for label, result in {CLEAN_LABEL: entry.result, **entry.result.degraded}.items():
        if (entry.recognizer, entry.scoring) not in result.methods:
            continue
        degraded_entry = replace(entry, result=result)
        probes = degraded_entry.probes
        error_percent = compute_error_percent(degraded_entry, point) if point else 100 - RANK1.compute_values(probes)
        probes = probes[["pitch", "yaw", "failure"]].assign(error_percent=error_percent)
        probes_by_label[label] = select_level_probes(probes.dropna(subset="yaw"))
    return _DegradationErrors(entry, point, probes_by_label)


def _create_overall_tables(view: ReportView, point: OperatingPoint | None) -> Iterator[Table]:
    """Yield the table over all probes, with a row for each degradation and entry."""
    labels = dict.fromkeys(label for entry in view.entries for label in entry.result.degraded)
    views_by_label = {CLEAN_LABEL: view} | {label: view.select_degradation(label) for label in labels}
    entries = [
        replace(entry, labels=(label, entry.label))
        for label, label_view in views_by_label.items()
        for entry in label_view.entries
    ]
    stacked_view = replace(view, entries=entries, index=["degradation", "method"], cited=view.cited[:0])
    metrics = [RANK1, point.create_metric("fnmr"), point.create_metric("fmr")] if point else [RANK1]
    name = (
        to_file_name(f"degradations-threshold-{point.value:g}") if point and point.is_user_threshold else "degradations"
    )
    title = "All probes under each degradation"
    for table in layouts.build_overall_table(stacked_view, name, title, metrics, with_intervals=False):
        yield replace(table, note=CompoundNote([_CLEAN_GALLERY_NOTE, table.note]))


def _create_yaw_table(errors: _DegradationErrors) -> Table:
    """Return the error rates with a row for each degradation, a column for each absolute yaw, and the yaw limit."""
    rates_by_label = {
        label: probes.error_percent.groupby(probes.yaw.abs()).mean() for label, probes in errors.probes_by_label.items()
    }
    rates = pd.DataFrame(rates_by_label).T.rename(columns=format_absolute_angle)
    rates = rates.assign(advice=[_format_yaw_advice(errors, label) for label in rates_by_label])
    name = to_file_name(f"degradations-by-yaw-{'-'.join(errors.entry.labels)}")
    title = f"{errors.error_name} (%) by degradation and yaw, at a level pitch: {errors.entry.label}"
    return Table(name, title, rates.rename_axis(index="degradation", columns=None), keeps_columns_together=True)


def _create_heat_maps(errors: _DegradationErrors) -> Iterator[PoseMap]:
    """Yield, for each kind, the error rates with a row for each level and a column for each signed yaw."""
    for degradations in errors.degradations_by_kind:
        level_names = {CLEAN_LABEL: "clean"}
        level_names |= {str(degradation): f"{degradation.level:g}" for degradation in degradations}
        probes = pd.concat(errors.probes_by_label[label].assign(level=name) for label, name in level_names.items())
        cells = probes.assign(failed=probes.failure != "").groupby(["level", "yaw"])
        row_order = list(level_names.values())
        error_rates = cells.error_percent.mean().unstack().loc[row_order]
        probe_counts = cells.size().unstack().loc[row_order]
        failure_counts = cells.failed.sum().unstack().loc[row_order]

        kind_name = degradations[0].name
        name = to_file_name(f"degradation-map-{kind_name}-{'-'.join(errors.entry.labels)}")
        title = f"{errors.error_name} (%) under {kind_name} ({degradations[0].kind.unit}): {errors.entry.label}"
        axis_labels = ("yaw (degrees)", kind_name)
        yield PoseMap(
            name, title, error_rates, 0, 100, RATE_COLOR_RAMP[::-1], probe_counts, failure_counts, axis_labels
        )


def _create_opening_sentences(errors: _DegradationErrors) -> list[str]:
    """Return a sentence that defines the tolerance, and one for each kind. Levels with the same advice are merged."""
    verb = "rejects" if errors.point else "misses"
    sentences = [
        f"On poor images, a yaw holds while {format_recognizer_name(errors.entry)} {verb} at most "
        f"{format_percent(errors.tolerance_percent)} there. The detector is not tested."
    ]
    for degradations in errors.degradations_by_kind:
        clauses: list[str] = []
        for advice, group in groupby(degradations, lambda degradation: _format_yaw_advice(errors, str(degradation))):
            levels = [f"{degradation.level:g}" for degradation in group]
            level_range = levels[0] if len(levels) == 1 else f"{levels[0]} to {levels[-1]}"
            template = "at {}" if clauses else degradations[0].kind.sentence_template
            clauses.append(f"{template.format(level_range)}, {advice}")
        sentences.append(f"{'; '.join(clauses)}.")
    return sentences


def _format_yaw_advice(errors: _DegradationErrors, label: str) -> str:
    """Return a clause on the largest yaw that holds under the degradation `label`."""
    probes = errors.probes_by_label[label]
    yaws = probes.yaw.abs()
    assessed_yaws = compute_error_rate_by_angle(yaws, probes.error_percent).index
    if assessed_yaws.empty:
        return "each yaw has too few probes to tell"
    limit = find_pose_limit(yaws, probes.error_percent, errors.tolerance_percent)
    if limit is None and probes.error_percent.mean() <= errors.tolerance_percent:
        max_yaw = assessed_yaws[-1]
        return (
            f"every yaw holds, as far as {format_absolute_angle(max_yaw)}"
            if max_yaw
            else "yaw 0, the only one judged, holds"
        )
    if limit is None or np.isnan(limit):
        min_yaw = assessed_yaws[0]
        return f"not even {format_absolute_angle(min_yaw)} holds" if min_yaw else "no yaw holds"
    return f"keep within {format_absolute_angle(limit)}" if limit else "keep frontal"
