"""The rows of `statistics.parquet`: each metric for each group of probes, with its 95% confidence interval.

The probes of one subject are not independent, so the intervals treat each subject as a cluster.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.intervals import Estimate, SubjectClusters
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.groups import group_probes

# `all` is a single group of all probes, `yaw` is the absolute yaw, and `pose` is pitch and absolute yaw together.
STANDARD_GROUPINGS = ("all", "pitch", "yaw", "pose")
# `by` names the grouping and `group` the group. `low` and `high` bound the interval, `probes` is the group's size, and
# `note` says why a row has no value.
_COLUMNS = ["by", "group", "pitch", "yaw", "metric", "value", "low", "high", "probes", "note"]
# Some rows of the table, as one array for each column. These are much cheaper to create than DataFrames.
StatisticRows = dict[str, np.ndarray]


@dataclass(frozen=True)
class Grouping:
    """One partition of the probes into groups.

    Attributes:
        by: What the probes are grouped by: one of `STANDARD_GROUPINGS`, or a metadata column.
        group_indices: The index of each probe's group.
        group_columns: The columns that describe the groups, with one entry for each group.
        clusters: The subjects within each group, from which confidence intervals are computed.
    """

    by: str
    group_indices: np.ndarray
    group_columns: StatisticRows
    clusters: SubjectClusters

    @property
    def group_count(self) -> int:
        """The number of groups."""
        return len(self.group_columns["by"])

    def create_rows(self, metric: Metric, estimate: Estimate, note: str | Sequence[str] = "") -> StatisticRows:
        """Return one row of `metric` for each group.

        Args:
            metric: The metric that names the rows.
            estimate: Each group's value and confidence interval.
            note: Why there is no value, for all groups or for each. A group with a note gets NaN.
        """
        notes = np.broadcast_to(np.array(note, object), self.group_count)
        figures = {name: np.where(notes == "", values, np.nan) for name, values in estimate._asdict().items()}
        return self.group_columns | figures | {"metric": np.full(len(notes), metric.name, object), "note": notes}

    def create_scalar_row(
        self, metric: Metric, value: float, note: str = "", interval: Sequence[float] = (np.nan, np.nan)
    ) -> StatisticRows:
        """Return the row of one `value`, by default without an interval. The grouping must be `all`."""
        low, high = interval
        return self.create_rows(metric, Estimate(np.array([value]), np.array([low]), np.array([high])), note)

    def summarize_values(self, metric: Metric, values: np.ndarray, note: str = "") -> StatisticRows:
        """Return each group's mean of `values`, which has one entry for each probe. NaN is excluded.

        A rate whose values are all 0 or 100 gets the confidence interval of a proportion.
        """
        estimate = (
            self.clusters.estimate_rate(values)
            if metric.has_binary_outcomes(values)
            else self.clusters.estimate_mean(values)
        )
        return self.create_rows(metric, estimate, note)


def create_groupings(probes: pd.DataFrame, subjects: pd.Series, breakdowns: Sequence[str] = ()) -> list[Grouping]:
    """Return the `STANDARD_GROUPINGS` of `probes`, so `all` is first, and then one for each of `breakdowns`.

    Args:
        probes: A table with `pitch`, `yaw` and the columns `breakdowns`.
        subjects: The subject of each probe.
        breakdowns: Metadata columns, such as lighting.
    """
    subject_indices = pd.factorize(subjects)[0]
    probe_groupings = []
    for by in (*STANDARD_GROUPINGS, *breakdowns):
        group_indices, group_table = group_probes(probes, by)
        group_columns = {name: group_table[name].to_numpy() for name in group_table}
        probe_groupings.append(
            Grouping(by, group_indices, group_columns, SubjectClusters(subject_indices, group_indices))
        )
    return probe_groupings


def summarize_metrics(
    probe_groupings: Sequence[Grouping], metrics: Iterable[Metric], probes: pd.DataFrame
) -> list[StatisticRows]:
    """Summarize, under every grouping, each of `metrics` for which `probes` has at least one value."""
    values_by_metric = {
        metric: metric.compute_values(probes) for metric in metrics if metric.value_function or metric.name in probes
    }
    return [
        grouping.summarize_values(metric, values)
        for grouping in probe_groupings
        for metric, values in values_by_metric.items()
        if not np.isnan(values).all()
    ]


def create_statistics_table(row_blocks: Sequence[StatisticRows]) -> pd.DataFrame:
    """Concatenate `row_blocks` into one table."""
    return pd.DataFrame({column: np.concatenate([block[column] for block in row_blocks]) for column in _COLUMNS})
