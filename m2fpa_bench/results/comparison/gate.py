"""The regression gate of `compare`: one pass-or-fail decision on all candidates, for use in CI.

With `--fail-if-worse`, a candidate fails if it is significantly worse than the baseline (the first method) in any
test. With `--margin`, it must be shown to be within that margin, which is a non-inferiority test. In both cases it
also fails if it lacks a row, a metric or a degradation (a change to the probes, such as `blur=2`) of the baseline.

A method is one result, or a group of results that differ only in their training seeds. A row is a (recognizer, scoring)
key, and a pair (`RowPair`) is a candidate's row with its reference row in the baseline. A loss is how much worse the
candidate's metric value is. A collapsed seed is far worse than every seed of the baseline. `RowPair.tests` and
`RowPair.compute_losses` document the columns that these functions read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.results.comparison.counterparts import find_missing_rows
from m2fpa_bench.results.comparison.operating_points import BASELINE_THRESHOLD
from m2fpa_bench.results.comparison.pairs import ALL_POSES, MIN_SEED_COUNT, RowPair
from m2fpa_bench.results.comparison.phrases import (
    format_candidate,
    format_collapse,
    format_evidence,
    format_magnitude,
    format_side,
)
from m2fpa_bench.results.comparison.seeds import SeedGroup

# A margin is in points: percentage points for a rate, the metric's unit (such as degrees) if it has another, and
# hundredths for a metric without a unit, such as L1.
_POINTS_PER_UNITLESS_VALUE = 100
_MAX_RATE_LOSS_POINTS = 100


@dataclass(frozen=True)
class Gate:
    """The gate's decision. The field names are keys of `compare --json`.

    Attributes:
        margin: The allowed loss in points, or None for `--fail-if-worse` alone.
        reasons: One sentence for each cause of failure.
    """

    passed: bool
    margin: float | None
    reasons: list[str]

    def format_status(self) -> str:
        """Return the decision as one sentence, without the reasons."""
        if not self.passed:
            return "The gate fails."
        if self.margin is None:
            return "The gate passes: nothing is worse beyond chance."
        return f"The gate passes: every overall figure is within the margin of {self.margin:g}."

    def format_text(self) -> str:
        """Return the decision and then the reasons, as one paragraph."""
        return " ".join([self.format_status(), *self.reasons])


def decide_gate(pairs: Sequence[RowPair], methods: Sequence[SeedGroup], margin: float | None) -> Gate:
    """Decide whether all candidates pass.

    Args:
        pairs: The result of `run_paired_tests` with `is_gated`.
        methods: The baseline and then the candidates.
        margin: The allowed loss in points, or None to fail on any significant loss.

    Raises:
        UserError: A method has several seeds, but too few for a test.
    """
    changed_pairs = [pair for pair in pairs if not pair.is_identical]
    if any(pair.has_too_few_seeds for pair in changed_pairs):
        raise UserError(
            f"A gate over seeds needs {MIN_SEED_COUNT} of each method, and one has 2. Add a seed, or give each result "
            "a name of its own, as NAME=RESULTS."
        )
    reasons: list[str] = []
    for candidate in methods[1:]:
        reasons += _find_missing_counterparts(candidate, methods[0])
    for pair in changed_pairs:
        reasons += _find_pair_failures(pair, margin)
    return Gate(passed=not reasons, margin=margin, reasons=list(dict.fromkeys(reasons)))


def _find_missing_counterparts(candidate: SeedGroup, baseline: SeedGroup) -> Iterator[str]:
    """Yield a reason for the degradations of `baseline` that `candidate` lacks, and one for the rows that it lacks."""
    missing_labels = [label for label in baseline.degraded if label not in candidate.degraded]
    if missing_labels:
        label_list = format_truncated_list(missing_labels)
        yield f"{candidate.name} was not scored under {label_list}, as the first was. Give it --degrade."
    groups_by_condition = {"": (candidate, baseline)}
    for label in baseline.degraded:
        if label in candidate.degraded:
            groups_by_condition[f" under {label}"] = (candidate.degraded[label], baseline.degraded[label])
    for condition, (candidate_group, baseline_group) in groups_by_condition.items():
        baseline_result = baseline_group.results[0]
        missing_rows = find_missing_rows(candidate_group.results[0], baseline_result)
        if missing_rows:
            summary = baseline_result.summary
            names = format_truncated_list(
                f"{summary.get_recognizer_display_name(recognizer)} ({scoring})" for recognizer, scoring in missing_rows
            )
            yield (
                f"{candidate.name} has no counterpart of {names} in {baseline.name}{condition}. Evaluate both with the "
                "same options, and give a replacement its predecessor's name, as --recognizer NAME=FILE."
            )
            return


def _find_pair_failures(pair: RowPair, margin: float | None) -> Iterator[str]:
    """Yield each reason why `pair` fails the gate."""
    if pair.missing_metric_labels:
        yield (
            f"{format_candidate(pair)} has no {format_truncated_list(pair.missing_metric_labels)}, as the first has. "
            "Evaluate both with the same options."
        )
    if margin is None:
        yield from _find_regressions(pair)
    else:
        yield from _find_margin_violations(pair, margin)


def _find_regressions(pair: RowPair) -> Iterator[str]:
    """Yield a reason if `pair` has a significant loss or a collapsed seed."""
    tests = pair.compute_losses()
    failed_tests = tests[tests.differs & (tests.loss > 0)]
    if not failed_tests.empty:
        evidence = format_evidence(pair, failed_tests)
    elif pair.collapsed_seeds:
        failed_tests = tests[tests.metric.isin([seed.metric.name for seed in pair.collapsed_seeds])]
        evidence = format_collapse(pair)
    else:
        return
    reason = f"{format_candidate(pair)} is worse than {format_side(pair.baseline)}: {evidence}."
    yield " ".join([reason, *_list_threshold_hints(pair, failed_tests)])


def _find_margin_violations(pair: RowPair, margin: float) -> Iterator[str]:
    """Yield the reasons why `pair` fails a gate with a `margin` in points.

    Over all probes, the upper confidence bound of each metric's loss must be within the margin. One pose, or the
    strangers (subjects who are not enrolled), may have too few subjects for that, so those fail only with a significant
    loss that exceeds the margin.
    """
    tests = pair.compute_losses()
    points_per_value = {name: 1 if metric.unit else _POINTS_PER_UNITLESS_VALUE for name, metric in pair.metrics.items()}
    tests = tests.assign(
        allowed_loss=margin / tests.metric.map(points_per_value),
        # The confidence interval is widened by the change that one more subject could make.
        loss_bound=(tests.loss + np.hypot(tests.max_loss - tests.loss, tests.resolution)).fillna(np.inf),
    )
    probe_metric_names = [metric.name for metric in pair.samples[0].outcomes]
    requires_bound = (tests.pose == ALL_POSES) & tests.metric.isin(probe_metric_names)

    unproven_tests = tests[requires_bound & (tests.loss_bound > tests.allowed_loss)]
    if not unproven_tests.empty:
        yield _format_unproven_margin(pair, margin, unproven_tests)
    worse_tests = tests[~requires_bound & tests.differs & (tests.loss > tests.allowed_loss)]
    if not worse_tests.empty:
        evidence = format_evidence(pair, worse_tests)
        reason = f"{format_candidate(pair)} is worse than {format_side(pair.baseline)} beyond the margin: {evidence}."
        hints = _list_threshold_hints(pair, worse_tests) if unproven_tests.empty else []
        yield " ".join([reason, *hints])


def _format_unproven_margin(pair: RowPair, margin: float, unproven_tests: pd.DataFrame) -> str:
    """Describe the one of `unproven_tests` whose `loss` exceeds its `allowed_loss` the most."""
    excess_losses = (unproven_tests.loss - unproven_tests.allowed_loss).fillna(np.inf)
    worst_test = unproven_tests.loc[excess_losses.idxmax()]
    metric = pair.metrics[worst_test.metric]
    loss_bound = min(worst_test.loss_bound, _MAX_RATE_LOSS_POINTS) if metric.is_rate else worst_test.loss_bound
    if np.isfinite(loss_bound):
        evidence = f"{metric.label} may be {format_magnitude(loss_bound, metric)} worse"
    else:
        evidence = f"{metric.label} cannot be bounded"
    baseline = format_side(pair.baseline)
    sentences = [f"{format_candidate(pair)} is not shown to be within {margin:g} of {baseline}: {evidence}."]
    if worst_test.loss <= worst_test.allowed_loss:
        sentences.append("More people or seeds would narrow that.")
    return " ".join([*sentences, *_list_threshold_hints(pair, unproven_tests)])


def _list_threshold_hints(pair: RowPair, failed_tests: pd.DataFrame) -> list[str]:
    """Return sentences that explain those of `failed_tests`, which is not empty, that are at a fixed threshold."""
    failed_metric_names = set(failed_tests.metric)
    hints = []
    for test in pair.threshold_tests:
        candidate_threshold = np.mean(test.candidate_thresholds)
        baseline_threshold = np.mean(test.baseline_thresholds)
        if failed_metric_names & test.metric_names and not np.isclose(candidate_threshold, baseline_threshold):
            hints.append(f"Its threshold is {candidate_threshold:g}, and the baseline's is {baseline_threshold:g}.")
    fails_only_at_baseline_threshold = any(
        test.name == BASELINE_THRESHOLD and failed_metric_names <= test.metric_names for test in pair.threshold_tests
    )
    if fails_only_at_baseline_threshold:
        hints.append("If it will be deployed with a new threshold, pass --recalibrate.")
    return hints
