"""The operating points of a comparison: which ones the data supports, and the gate's tests at fixed thresholds.

Terms:
    operating point: A false accept rate (FAR), a false positive identification rate (FPIR) or a threshold.
    baseline: The first method of a comparison. A candidate is a later one.
    entry: One recognizer and scoring of a result. Each side has one for each training seed.
    gate: The pass-or-fail decision of `compare --fail-if-worse` or `--margin`.
    strangers: Probes of subjects who are not enrolled.
    side: The candidate or the baseline of one test.
    genuine, impostor: A row's score with its own subject; its highest score with another subject.
    FNMR: The false non-match rate, which is the percentage of genuine scores that a threshold rejects.
    outcome: One value for each row: 100 for an error, 0 for none, and NaN if it does not apply.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import compute_rejections, count_allowed_errors, create_operating_point_metric
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.metrics.thresholds import MIN_FALSE_MATCH_COUNT, select_headline_far
from m2fpa_bench.results.reporting.view import ReportEntry

# The name of the test in which both sides use the baseline's threshold.
BASELINE_THRESHOLD = "baseline_threshold"
# Above this percentage of searches with a false match, a higher FAR hardly raises the percentage.
_SATURATION_PERCENT = 50
# The quantile of the impostor scores that is used as a threshold if no other is usable.
_TAIL_QUANTILE = 0.9
# The names of a threshold test's metrics start with these.
_FNMR = "fnmr"
_FALSE_MATCH = "false_match"
_FPIR = "fpir"


@dataclass(frozen=True)
class ThresholdTest:
    """A test of the error rates at fixed thresholds, with one threshold for each seed of each side.

    `name` and `label` are the suffixes of its metrics' names and labels.
    """

    name: str
    label: str
    candidate_thresholds: list[float]
    baseline_thresholds: list[float]

    @property
    def metric_names(self) -> set[str]:
        """The names of all metrics that this test may compute."""
        return {
            self._format_metric_name(rate_name, has_offset)
            for rate_name in (_FNMR, _FALSE_MATCH, _FPIR)
            for has_offset in (False, True)
        }

    def _format_metric_name(self, rate_name: str, has_offset: bool = False) -> str:
        return f"{rate_name}@{self.name}+offset" if has_offset else f"{rate_name}@{self.name}"

    def compute_outcomes(self, tables: Sequence[pd.DataFrame]) -> dict[Metric, list[ProbeOutcomes]]:
        """Return the false non-matches and the false matches of `tables`, the candidate's seeds first."""
        genuine_scores, impostor_scores = zip(*map(_get_scores, tables), strict=True)
        thresholds = [*self.candidate_thresholds, *self.baseline_thresholds]
        metric = Metric(self._format_metric_name(_FNMR), f"FNMR at {self.label}", "%", False)
        outcomes = [
            ProbeOutcomes(compute_rejections(scores, threshold))
            for scores, threshold in zip(genuine_scores, thresholds, strict=True)
        ]
        return {metric: outcomes} | self._compute_false_matches(impostor_scores, _FALSE_MATCH, "False matches")

    def compute_stranger_outcomes(self, tables: Sequence[pd.DataFrame]) -> dict[Metric, list[ProbeOutcomes]]:
        """Return the false positive identifications in the strangers' `tables`, the candidate's seeds first."""
        scores = [table.impostor.fillna(-np.inf).to_numpy() for table in tables]
        return self._compute_false_matches(scores, _FPIR, "FPIR")

    def _compute_false_matches(
        self, scores: Sequence[np.ndarray], rate_name: str, rate_label: str
    ) -> dict[Metric, list[ProbeOutcomes]]:
        """Return which rows of each seed have an impostor score above that seed's threshold.

        In a large gallery nearly every search has one, whatever the FAR. A second metric then raises all thresholds
        by one offset, at which a tenth of the baseline's searches have one.
        """
        thresholds = [*self.candidate_thresholds, *self.baseline_thresholds]

        def compute_at_offset(offset: float) -> list[ProbeOutcomes]:
            pairs = zip(scores, thresholds, strict=True)
            return [ProbeOutcomes(100 - compute_rejections(values, threshold + offset)) for values, threshold in pairs]

        label = f"{rate_label} at {self.label}"
        outcomes = {Metric(self._format_metric_name(rate_name), label, "%", False): compute_at_offset(0)}
        baseline_pairs = zip(scores[len(self.candidate_thresholds) :], self.baseline_thresholds, strict=True)
        excess = np.concatenate([values[np.isfinite(values)] - threshold for values, threshold in baseline_pairs])
        if 100 * np.count_nonzero(excess > 0) > _SATURATION_PERCENT * len(excess):
            offset = float(np.quantile(excess, _TAIL_QUANTILE))
            offset_name = self._format_metric_name(rate_name, has_offset=True)
            outcomes[Metric(offset_name, f"{label} + {offset:.3f}", "%", False)] = compute_at_offset(offset)
        return outcomes


def _has_scores(table: pd.DataFrame) -> bool:
    """Return whether `table` has match scores: those of identification's probes, or of verification's pairs."""
    return {"genuine", "impostor"} <= set(table) or {"same", "score"} <= set(table)


def _get_scores(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's genuine score and highest impostor score: -inf if the row failed, NaN if it has none."""
    if "impostor" in table:
        return table.genuine.fillna(-np.inf).to_numpy(), table.impostor.fillna(-np.inf).to_numpy()
    scores = table.score.fillna(-np.inf)
    return scores.where(table.same).to_numpy(), scores.mask(table.same).to_numpy()


def _count_impostor_pairs(entry: ReportEntry) -> int:
    """Return the number of impostor scores, or 0 for a result of format 1, which has no FAR thresholds."""
    histogram = entry.get_extra_table("histogram")
    return 0 if histogram is None else int(histogram.impostor.sum())


def find_unsupported_metrics(entry: ReportEntry) -> set[str]:
    """Return the names of the metrics of `entry` whose FAR or FPIR allows fewer than `MIN_FALSE_MATCH_COUNT` errors."""
    strangers = entry.get_extra_table("strangers")
    # An unmated search is one for a subject who is not enrolled. Without strangers, each probe serves as one.
    unmated = entry.probes if strangers is None else strangers
    search_count = int(unmated.impostor.count()) if "impostor" in unmated else 0
    operating_points = [
        ("fnmr", "far", entry.settings.fars, _count_impostor_pairs(entry)),
        ("fnir", "fpir", entry.settings.fpirs, search_count),
    ]
    return {
        create_operating_point_metric(name, target, rate).name
        for name, target, rates, count in operating_points
        for rate in rates
        if count_allowed_errors(rate, count) < MIN_FALSE_MATCH_COUNT
    }


def _get_deployed_threshold(entry: ReportEntry) -> float:
    """Return the first `--threshold` of `entry`, else the threshold of the FAR that its report summarizes.

    A result with neither gets the threshold that a tenth of its stored impostor scores exceed, or NaN without any.
    """
    if entry.settings.thresholds:
        return entry.settings.thresholds[0]
    far = select_headline_far(entry.settings.fars, _count_impostor_pairs(entry))
    if far:
        return entry.get_overall_value(create_operating_point_metric("threshold", "far", far))
    _, impostor_scores = _get_scores(entry.probes)
    return float(pd.Series(impostor_scores[np.isfinite(impostor_scores)]).quantile(_TAIL_QUANTILE))


def select_threshold_tests(
    candidates: Sequence[ReportEntry], baselines: Sequence[ReportEntry], keeps_threshold: bool
) -> list[ThresholdTest]:
    """Return the gate's tests at fixed thresholds, or none for a task without match scores.

    Args:
        candidates: The candidate's row, one entry for each seed.
        baselines: The baseline's row, one entry for each seed.
        keeps_threshold: Whether the candidate will run at the baseline's threshold, the mean over its seeds.
    """
    if not all(_has_scores(entry.probes) for entry in (*candidates, *baselines)):
        return []
    baseline_thresholds = [_get_deployed_threshold(entry) for entry in baselines]
    shared_threshold = float(np.mean(baseline_thresholds))
    if np.isnan(shared_threshold):
        return []

    def create_test(name: str, label: str, candidate_threshold: float, baseline_threshold: float) -> ThresholdTest:
        """Return a test in which all seeds of a side have the same threshold."""
        return ThresholdTest(
            name, label, [candidate_threshold] * len(candidates), [baseline_threshold] * len(baselines)
        )

    tests = []
    has_thresholds = any(entry.settings.thresholds for entry in candidates)
    # A seed without a `--threshold` must not exempt those of the other seeds from the test.
    candidate_thresholds = [
        shared_threshold if keeps_threshold and not entry.settings.thresholds else _get_deployed_threshold(entry)
        for entry in candidates
    ]
    if has_thresholds:
        tests.append(ThresholdTest("threshold", "your threshold", candidate_thresholds, baseline_thresholds))
    is_unchanged = has_thresholds and len({*candidate_thresholds, *baseline_thresholds}) == 1
    if keeps_threshold and not is_unchanged:
        label = f"the baseline's threshold of {shared_threshold:.4f}"
        tests.append(create_test(BASELINE_THRESHOLD, label, shared_threshold, shared_threshold))
    # Further thresholds are tested only where one was replaced by another value.
    new_values = candidates[0].settings.thresholds
    old_values = baselines[0].settings.thresholds
    added = [value for value in new_values[1:] if value not in old_values]
    removed = [value for value in old_values[1:] if value not in new_values]
    for new_value, old_value in zip(added, removed, strict=False):
        label = f"the threshold that replaces {old_value:g}"
        tests.append(create_test(f"threshold={old_value:g}", label, new_value, old_value))
    return tests
