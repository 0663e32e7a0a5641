"""The outcomes of a candidate's and a baseline's seeds, aligned row by row for the paired tests.

The baseline is the first method of a comparison, and a candidate is a later one. Each has one entry (a recognizer and
scoring of a result) for each training seed. An outcome holds one metric's value for each probe. Strangers are probes
of subjects who are not enrolled. The headline metric is the task's primary one, such as Rank-1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.metric import FAILED, Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.results.comparison.operating_points import ThresholdTest
from m2fpa_bench.results.comparison.pairing import align_probe_rows
from m2fpa_bench.results.reporting.presenter import TaskPresenter
from m2fpa_bench.results.reporting.view import ReportEntry


@dataclass(frozen=True)
class PairedSample:
    """The probes, or the strangers, of both sides.

    `tables` and each list in `outcomes` have one item for each seed, all in the same row order. The first
    `candidate_count` items are the candidate's.
    """

    tables: list[pd.DataFrame]
    outcomes: dict[Metric, list[ProbeOutcomes]]
    candidate_count: int

    @property
    def rows(self) -> pd.DataFrame:
        """The table of the baseline's first seed, which supplies each row's subject and pose."""
        return self.tables[self.candidate_count]

    def get_values(self, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidate's and the baseline's values of `metric`, each (seeds, rows)."""
        values = np.array([outcome.values for outcome in self.outcomes[metric]])
        return values[: self.candidate_count], values[self.candidate_count :]

    def sum_by_unit(self, metric: Metric, column: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sum `metric` by unit (a subject or a fold, in `column`), over the rows that have a value in every seed.

        Returns:
            The candidate's and the baseline's sums, each (seeds, units), and each unit's row count.
        """
        values = np.concatenate(self.get_values(metric))
        is_valid = ~np.isnan(values).any(axis=0)
        codes, _ = pd.factorize(self.rows[column][is_valid])
        sums = np.array([np.bincount(codes, seed_values[is_valid]) for seed_values in values])
        return sums[: self.candidate_count], sums[self.candidate_count :], np.bincount(codes)

    def is_identical(self) -> bool:
        """Return whether both sides have the same scores and the same outcomes, with their seeds in any order."""
        digests = []
        for index, table in enumerate(self.tables):
            # These types are the scores, the hits and the ranks (`Int32`).
            scores = table.select_dtypes(["floating", "bool", "Int32"]).drop(columns=["pitch", "yaw"])
            values = pd.DataFrame({metric.name: outcomes[index].values for metric, outcomes in self.outcomes.items()})
            row_hashes = pd.util.hash_pandas_object(pd.concat([scores, values], axis=1), index=False)
            digests.append(row_hashes.to_numpy().tobytes())
        return sorted(digests[: self.candidate_count]) == sorted(digests[self.candidate_count :])


def _align_tables(tables: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Return `tables` in the row order of the last one, each with a default index."""
    reference = tables[-1].reset_index(drop=True)
    aligned_tables = []
    for table in tables[:-1]:
        sorted_table, sorted_reference = align_probe_rows(table, reference)
        aligned_tables.append(sorted_table.iloc[sorted_reference.index.argsort()].reset_index(drop=True))
    return [*aligned_tables, reference]


def _compute_outcomes(task: TaskPresenter, entry: ReportEntry, probes: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
    """Return the task's outcomes. Means exclude failed rows, so a task of means also gets the failure rate."""
    outcomes = task.compute_outcomes(entry, probes)
    return outcomes if task.headline.is_rate else outcomes | {FAILED: ProbeOutcomes(FAILED.compute_values(probes))}


def _select_shared_outcomes(
    task: TaskPresenter, seed_outcomes: Sequence[Mapping[Metric, ProbeOutcomes]]
) -> tuple[dict[Metric, list[ProbeOutcomes]], list[Metric]]:
    """Return the outcomes of the metrics that all seeds have, and the metrics that the last seed has and others lack.

    The last seed is one of the baseline's.
    """
    shared_outcomes = {}
    missing_metrics = []
    for metric in seed_outcomes[-1]:
        has_values = [metric in seed and not np.isnan(seed[metric].values).all() for seed in seed_outcomes]
        if metric is FAILED and not any(seed[metric].values.any() for seed in seed_outcomes):
            continue
        if metric is task.headline or all(has_values):
            shared_outcomes[metric] = [seed[metric] for seed in seed_outcomes]
        elif has_values[-1]:
            missing_metrics.append(metric)
    return shared_outcomes, missing_metrics


def build_paired_samples(
    task: TaskPresenter,
    candidates: Sequence[ReportEntry],
    baselines: Sequence[ReportEntry],
    threshold_tests: Sequence[ThresholdTest],
) -> tuple[list[PairedSample], list[Metric]]:
    """Compute the outcomes of the task's metrics and of `threshold_tests`, with one entry for each seed of each side.

    Returns:
        The probes' sample, then the strangers' if every entry has strangers and there are `threshold_tests` (the
        regression gate's tests at fixed thresholds); and the baseline's metrics that the candidate lacks.
    """
    entries = [*candidates, *baselines]
    tables = _align_tables([entry.probes for entry in entries])
    seed_outcomes = [_compute_outcomes(task, entry, table) for entry, table in zip(entries, tables, strict=True)]
    outcomes, missing_metrics = _select_shared_outcomes(task, seed_outcomes)
    for test in threshold_tests:
        outcomes |= test.compute_outcomes(tables)
    samples = [PairedSample(tables, outcomes, len(candidates))]
    optional_strangers = [entry.get_extra_table("strangers") for entry in entries]
    strangers = [table for table in optional_strangers if table is not None]
    if threshold_tests and len(strangers) == len(entries):
        strangers = _align_tables(strangers)
        stranger_outcomes: dict[Metric, list[ProbeOutcomes]] = {}
        for test in threshold_tests:
            stranger_outcomes |= test.compute_stranger_outcomes(strangers)
        samples.append(PairedSample(strangers, stranger_outcomes, len(candidates)))
    return samples, missing_metrics
