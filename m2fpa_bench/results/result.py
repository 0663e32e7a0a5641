"""`Result`: the output of `evaluate` as DataFrames.

Terms:
    probe: An image, or a pair of images, that is scored.
    scoring: Which images' embeddings are compared, such as the original or the generated ones. See `Scoring`.
    method: One (recognizer, scoring) combination.
    breakdown: A column of labels, such as `light`, by which the probes are grouped.
    degradation: A change to the probes that `--degrade` applied, such as `blur=2`. The unchanged images are "clean".
    hit: A probe whose own subject is the best match, or for Rank-k is among the k best.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from m2fpa_bench.core.errors import UserError, validate_choices
from m2fpa_bench.degrade import CLEAN_LABEL
from m2fpa_bench.metrics import frontality
from m2fpa_bench.metrics.intervals import SubjectClusters
from m2fpa_bench.metrics.ranks import create_rank_metric
from m2fpa_bench.results import result_directory
from m2fpa_bench.results.record import Summary

METHOD_COLUMNS = ["recognizer", "scoring"]
DEGRADATION_COLUMN = "degradation"
_RANK1_INTERVAL_DECIMALS = 3


@dataclass(frozen=True, eq=False)
class Result:
    """The record and the tables of one evaluation.

    After `--degrade`, `probes` and `statistics` have a column `degradation`. The methods and properties of this class
    then describe the clean images, and `under` returns the result of one degradation.

    Attributes:
        summary: The contents of `result.json`.
        probes: One row for each probe and method. Every rate is a group-by over it.
        statistics: One row for each method, metric and group, with its 95% confidence interval as `low` and `high`.
        extras: The task's additional tables, by their file names without `.parquet`.
        pictures: The report's JPEG images, by their file names.
        degraded: The result of each degradation, by its label. It is filled only in the result that `clean` returns.
    """

    summary: Summary
    probes: pd.DataFrame
    statistics: pd.DataFrame
    extras: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    pictures: Mapping[str, bytes] = field(default_factory=dict)
    degraded: Mapping[str, "Result"] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Result":
        """Read the result in the directory `path`. A picture that is missing or was changed is omitted.

        Raises:
            UserError: A table is missing or was changed.
        """
        summary = Summary.read(path)
        # An edited record must not cause anything outside the directory to be read.
        file_names = [name for name in summary.files if name == Path(name).name]
        table_files = [result_directory.PROBES_FILE, result_directory.STATISTICS_FILE]
        table_files += [name for name in file_names if name.endswith(".parquet")]
        tables = {}
        for name in dict.fromkeys(table_files):
            if not result_directory.is_intact(path, summary, name):
                raise UserError(f"{path / name} is missing or was changed. Run the same `evaluate` again.")
            tables[Path(name).stem] = pd.read_parquet(path / name)
        pictures = {
            name: (path / name).read_bytes()
            for name in file_names
            if name.endswith(".jpg") and result_directory.is_intact(path, summary, name)
        }
        probes = tables.pop("probes")
        statistics = tables.pop("statistics")
        return cls(summary, probes, statistics, extras=tables, pictures=pictures)

    @cached_property
    def clean(self) -> "Result":
        """This result with only the clean images' rows in its tables, and with the other rows in `degraded`."""
        if DEGRADATION_COLUMN not in self.statistics:
            return self
        statistics_by_label = _split_by_degradation(self.statistics)
        results_by_label = {
            label: replace(self, probes=probes.reset_index(drop=True), statistics=statistics_by_label[label])
            for label, probes in _split_by_degradation(self.probes).items()
        }
        clean_result = results_by_label.pop(CLEAN_LABEL)
        return replace(clean_result, degraded=results_by_label)

    def under(self, degradation: str) -> "Result":
        """Return the result of one `degradation`, such as `blur=2`. Its thresholds and `extras` are the clean ones."""
        results_by_label = {CLEAN_LABEL: self.clean, **self.clean.degraded}
        validate_choices([degradation], list(results_by_label), "This result has no degradation")
        return results_by_label[degradation]

    @cached_property
    def frontality(self) -> pd.DataFrame:
        """Metrics of how frontal the faces are, such as the yaw that a pose estimator finds in them.

        The frontalizer's inputs and its generated faces each have a row for each pitch and absolute yaw. The true
        frontal images have one row.
        """
        if "frontality" not in self.extras:
            raise UserError("This result has no frontality. Run `evaluate` with a frontalizer as --model.")
        sample = self.extras["frontality"]
        return frontality.summarize_frontality(sample.assign(yaw=sample.yaw.abs()), ["images_of", "pitch", "yaw"])

    @cached_property
    def methods(self) -> dict[tuple[str, str], pd.DataFrame]:
        """A dict from each (recognizer, scoring) to its table of probes, in the order of evaluation.

        Each table is that method's rows of `probes`, with one row for each clean probe.
        """
        return dict(iter(self.clean.probes.groupby(METHOD_COLUMNS, sort=False)))

    def metric(self, name: str, by: str = "all") -> pd.DataFrame:
        """Return the rows of `statistics` for one metric.

        Args:
            name: The metric's name, such as `rank1` or `fnmr@far=0.001`.
            by: The grouping: `all`, `pitch`, `yaw` (absolute), `pose` or a breakdown.
        """
        statistics = self.clean.statistics
        validate_choices([name], list(statistics.metric.unique()), "This result has no metric")
        validate_choices([by], list(statistics.by.unique()), "This result has no split")
        return statistics[(statistics.metric == name) & (statistics.by == by)]

    def _resolve_group_columns(self, by: str | Sequence[str]) -> list[str]:
        """Return `by` as a list, after checking that the probes have ranks and these columns."""
        if "rank" not in self.probes:
            raise UserError("This result has no ranks. Its figures are in `statistics`.")
        columns = [by] if isinstance(by, str) else list(by)
        validate_choices(
            columns, ["abs_yaw", *self.clean.probes.columns.drop(METHOD_COLUMNS)], "This result has no column"
        )
        return columns

    def rates(self, by: str | Sequence[str] = (), rank: int = 1) -> pd.DataFrame:
        """Compute the Rank-k identification rate of each method and group.

        Args:
            by: The columns that define the groups: any of `probes`, where `yaw` is signed, or `abs_yaw`.
            rank: The k of Rank-k.

        Returns:
            The counts `hits`, `probes` and `failed`; the rate in percent, in a column such as `rank1`; and its 95%
            confidence interval as `low` and `high`.
        """
        group_columns = self._resolve_group_columns(by)
        tables = []
        for (recognizer, scoring), probes in self.methods.items():
            hit_percent = create_rank_metric(rank).compute_values(probes)
            outcomes = probes.assign(abs_yaw=probes.yaw.abs(), hit=hit_percent > 0, failed=probes.failure != "")
            # The constant `recognizer` gives one group if `group_columns` is empty.
            grouping = outcomes.groupby(["recognizer", *group_columns], dropna=False)
            counts = grouping.agg(hits=("hit", "sum"), probes=("hit", "size"), failed=("failed", "sum")).reset_index()
            counts.insert(1, "scoring", scoring)
            estimate = SubjectClusters(probes.subject, grouping.ngroup().to_numpy()).estimate_rate(hit_percent)
            rate_columns = {f"rank{rank}": estimate.value, "low": estimate.low, "high": estimate.high}
            tables.append(counts.assign(recognizer=recognizer, **rate_columns))
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def rank1(self) -> pd.DataFrame:
        """The contents of `rank1.csv`: one row for each method, pitch and signed yaw."""
        table = self.rates(["pitch", "yaw"])
        table = table[[*METHOD_COLUMNS, "pitch", "yaw", "hits", "probes", "rank1", "low", "high", "failed"]]
        table = table.round({"low": _RANK1_INTERVAL_DECIMALS, "high": _RANK1_INTERVAL_DECIMALS})
        return table.assign(dataset=self.summary.data.dataset, comparable=table.pitch.map(self.summary.is_comparable))

    def cmc(self, ranks: int = 20, by: str | Sequence[str] = ()) -> pd.DataFrame:
        """Compute the cumulative match curve.

        Args:
            ranks: The highest rank.
            by: The columns that define the groups, as in `rates`.

        Returns:
            Percentages, with one row for each method and group and one column for each rank from 1.
        """
        group_columns = self._resolve_group_columns(by)
        probes = self.clean.probes.assign(abs_yaw=self.clean.probes.yaw.abs())
        hit_percent = pd.DataFrame(
            {rank: create_rank_metric(rank).compute_values(probes) for rank in range(1, ranks + 1)}, probes.index
        )
        keys = [probes[column] for column in (*METHOD_COLUMNS, *group_columns)]
        return hit_percent.groupby(keys, sort=False, dropna=False).mean()


def _split_by_degradation(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of each degradation by its label, without that column."""
    grouping = table.groupby(DEGRADATION_COLUMN, sort=False)
    return {label: rows.drop(columns=DEGRADATION_COLUMN) for label, rows in grouping}
