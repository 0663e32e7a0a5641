"""The data of one paired comparison: a candidate's row against its reference row in the baseline.

Terms:
    method: One result, or a group of results that differ only in their training seeds (`SeedGroup`).
    baseline: The first method of a comparison. The later ones are candidates.
    row: A key of `Result.methods`, which maps each (recognizer, scoring) to its table of probes. The scoring says which
        images' embeddings are compared, such as `original` or `fused`.
    degradation: A change to the probes, such as `blur=2`, or `none` (`CLEAN_LABEL`).
    gate: The pass-or-fail decision of `compare --fail-if-worse` or `--margin`.
    strangers: Probes of subjects who are not enrolled.
    headline metric: The task's primary metric, such as Rank-1.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.comparison.collapsed_seeds import CollapsedSeed
from m2fpa_bench.results.comparison.counterparts import Row
from m2fpa_bench.results.comparison.operating_points import ThresholdTest
from m2fpa_bench.results.comparison.paired_samples import PairedSample
from m2fpa_bench.results.comparison.seeds import SeedGroup
from m2fpa_bench.results.reporting.charts import PoseMap
from m2fpa_bench.results.reporting.view import ReportEntry
from m2fpa_bench.results.scoring import Scoring

# The value of the column `pose` in a test over all probes.
ALL_POSES = "all"
# A test over seeds needs this many on each side that has more than one.
MIN_SEED_COUNT = 3


@dataclass(frozen=True)
class PairSide:
    """One row of one method.

    Attributes:
        display_entry: The entry that shows this row in the comparison's tables, pooled over the seeds.
    """

    method: SeedGroup
    recognizer: str
    scoring: str
    display_entry: ReportEntry

    @property
    def row(self) -> Row:
        """The key of the row in `Result.methods`."""
        return self.recognizer, self.scoring

    @cached_property
    def seed_entries(self) -> list[ReportEntry]:
        """The row in each seed's result, or only in the first if the seed does not affect it."""
        entries = [
            ReportEntry(result, self.recognizer, self.scoring, self.display_entry.labels)
            for result in self.method.results
        ]
        # The pooled result has several seeds' probes only in the rows that vary.
        varies_with_seed = len(self.method.pooled_result.methods[self.row]) > len(entries[0].probes)
        return entries if varies_with_seed else entries[:1]

    @property
    def trained_model_ids(self) -> set[str]:
        """The hashes, or else the names, of the row's models that came from a seeded training run."""
        summary = self.method.results[0].summary
        models = [record for record in summary.recognizers if record.name == self.recognizer]
        if summary.frontalizer and self.scoring != Scoring.ORIGINAL:
            models.append(summary.frontalizer)
        return {model.sha256 or model.display_name for model in models if model.training}


@dataclass(eq=False)
class RowPair:
    """A candidate's row, its reference row, and the tests of their difference.

    Attributes:
        samples: The aligned outcomes of the probes, and then those of the strangers if they are tested.
        missing_metric_labels: The metrics that only the baseline has.
        threshold_tests: The gate's tests at fixed thresholds. Empty without a gate.
        tests: One row for each `metric` and `pose`, with these further columns:
            `value`, `low`, `high`: The candidate's value minus the baseline's, and its 95% confidence interval.
            `p`: The p-value of this test alone.
            `z`: The test statistic. A higher one is stronger evidence.
            `resolution`: The percentage points by which one more subject could change a rate, and 0 for other metrics.
            `is_supported`: Whether the data has enough false matches for the metric's operating point.
            `differs`: Whether the difference is significant, after the correction for all tests of the comparison.
        gain_maps: The heat map by pose of the candidate's gain in the headline metric. Empty under a degradation, or
            without known poses.
        is_identical: Whether both sides have exactly the same scores.
        null_distributions: One list for the overall tests and, if poses are tested, one for those. Each has an array
            for each supported metric, with the largest `z` of each permutation. Empty for a test over seeds.
        collapsed_seeds: The candidate's seeds that are far worse than all of the baseline's. Empty without a gate.
    """

    candidate: PairSide
    baseline: PairSide
    degradation: str
    samples: list[PairedSample]
    missing_metric_labels: list[str]
    threshold_tests: list[ThresholdTest]
    tests: pd.DataFrame
    gain_maps: list[PoseMap]
    is_identical: bool
    null_distributions: list[list[np.ndarray]]
    collapsed_seeds: list[CollapsedSeed] = field(default_factory=list)

    @property
    def seed_counts(self) -> tuple[int, int]:
        """The number of seeds of the candidate and of the baseline."""
        return len(self.candidate.seed_entries), len(self.baseline.seed_entries)

    @property
    def metrics(self) -> dict[str, Metric]:
        """The tested metrics by their names, with the task's headline metric first."""
        return {metric.name: metric for sample in self.samples for metric in sample.outcomes}

    @property
    def has_several_seeds(self) -> bool:
        """Whether the pair is tested over seeds, and not by a permutation test of two single results."""
        return max(self.seed_counts) > 1

    @property
    def has_too_few_seeds(self) -> bool:
        """Whether a side has several seeds, but too few to estimate their variance."""
        return any(1 < count < MIN_SEED_COUNT for count in self.seed_counts)

    @property
    def has_fixed_thresholds(self) -> bool:
        """Whether a permutation test ignores a threshold's uncertainty, because an old result lacks the data for it."""
        if self.has_several_seeds:
            return False
        return any(
            outcome.has_fixed_threshold for outcomes in self.samples[0].outcomes.values() for outcome in outcomes
        )

    @property
    def identifiers(self) -> dict[str, str]:
        """The values that identify this pair in `Comparison.tests` and in its verdict."""
        return {
            "result": self.candidate.method.name,
            "recognizer": self.candidate.recognizer,
            "scoring": self.candidate.scoring,
            "against": f"{self.baseline.method.name} {self.baseline.recognizer} {self.baseline.scoring}",
            "degradation": self.degradation,
        }

    def compute_losses(self) -> pd.DataFrame:
        """Return the supported `tests` of the metrics that have a better direction, with two more columns.

        `loss` is how much worse the candidate is, so an improvement is negative. `max_loss` is the upper end of its
        confidence interval.
        """
        metrics = self.metrics
        has_direction = [metrics[name].higher_is_better is not None for name in self.tests.metric]
        tests = self.tests[has_direction]
        tests = tests[tests.is_supported]
        signs = tests.metric.map({name: -1 if metric.higher_is_better else 1 for name, metric in metrics.items()})
        signs = signs.astype(float)
        return tests.assign(loss=signs * tests.value, max_loss=np.maximum(signs * tests.low, signs * tests.high))
