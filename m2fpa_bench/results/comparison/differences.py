"""The significance tests of `compare`: each row of each candidate against its reference row in the baseline.

Two single results are compared by a paired permutation test over subjects, overall and at each pose. If either side
has several training seeds, they are compared by a t test over seeds and subjects, overall only.

A method is one result or a group of seeds. The baseline is the first method, and the candidates are the later ones. A
row is a (recognizer, scoring) key. The headline metric is the task's primary one, such as Rank-1. The gate is the
pass-or-fail decision of `--fail-if-worse` or `--margin`.

A side (`PairSide`) is one row of one method, and a pair is a candidate's side with the baseline's. A sample holds both
sides' per-probe values. A unit is a group of probes that is independent of the others: a subject, or a fold in
verification. A level is a significance level. A degradation is a change to the probes, such as `blur=2`, and the
unchanged images are "clean". Strangers are probes of subjects who are not enrolled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from m2fpa_bench.degrade import CLEAN_LABEL
from m2fpa_bench.metrics.paired import PairedPermutationTest, apply_westfall_young_correction
from m2fpa_bench.metrics.seed_comparison import compare_means_over_seeds
from m2fpa_bench.results.comparison.collapsed_seeds import CollapsedSeed, find_collapsed_seed
from m2fpa_bench.results.comparison.counterparts import Row, find_internal_reference_row, find_reference_row
from m2fpa_bench.results.comparison.operating_points import (
    ThresholdTest,
    find_unsupported_metrics,
    select_threshold_tests,
)
from m2fpa_bench.results.comparison.paired_samples import PairedSample, build_paired_samples
from m2fpa_bench.results.comparison.pairs import ALL_POSES, PairSide, RowPair
from m2fpa_bench.results.comparison.seeds import SeedGroup
from m2fpa_bench.results.groups import group_probes
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.charts import PoseMap
from m2fpa_bench.results.reporting.presenter import TaskPresenter
from m2fpa_bench.results.reporting.view import ReportView

# If all methods are equal, this is the probability that any test of a comparison is marked as significant.
_FAMILYWISE_ERROR_RATE = 0.05
# Over seeds, the headline metric gets this fraction of a pair's level, so other metrics must differ grossly.
_HEADLINE_LEVEL_FRACTION = 0.8
# A rate is in percent, so each probe contributes either this value or 0.
_PERCENT = 100


def run_paired_tests(
    task: TaskPresenter,
    methods: Sequence[SeedGroup],
    view: ReportView,
    *,
    is_gated: bool = False,
    recalibrate: bool = False,
) -> list[RowPair]:
    """Test each row of each later method against the first method, and mark the significant differences.

    A sole method is tested against its own `original` rows.

    Args:
        task: The task of all results.
        methods: The baseline and then the candidates.
        view: The labelled rows of the methods' results, each pooled over its seeds.
        is_gated: Whether to add the gate's tests at fixed thresholds, and for collapsed seeds (those that are far worse
            than every seed of the baseline).
        recalibrate: Whether to omit the tests at the baseline's threshold, because a new one will be deployed.

    Returns:
        The pairs of the clean images, and then those under each degradation.
    """
    pairs = []
    for degradation, candidate, baseline in _match_all_sides(task, methods, view):
        threshold_tests = []
        if is_gated:
            # A recognizer that has the baseline's name is assumed to replace it at the deployed threshold.
            keeps_threshold = candidate.recognizer == baseline.recognizer and not recalibrate
            threshold_tests = select_threshold_tests(candidate.seed_entries, baseline.seed_entries, keeps_threshold)
        pairs.append(_test_pair(task, candidate, baseline, threshold_tests, degradation))
    _mark_significant_differences(task, pairs, is_gated)
    return pairs


def _create_side(method: SeedGroup, row: Row, view: ReportView) -> PairSide:
    recognizer, scoring = row
    return PairSide(method, recognizer, scoring, view.find_entry(method.pooled_result, recognizer, scoring))


def _match_sides(methods: Sequence[SeedGroup], view: ReportView) -> Iterator[tuple[PairSide, PairSide]]:
    """Yield each row of each later method with its reference in the first. A sole method is its own reference."""
    baseline, *candidates = methods
    baseline_result = baseline.results[0]
    if not candidates:
        for row in baseline_result.methods:
            reference_row = find_internal_reference_row(row, baseline_result)
            if reference_row != row:
                yield _create_side(baseline, row, view), _create_side(baseline, reference_row, view)
    for candidate in candidates:
        for row in candidate.results[0].methods:
            reference_row = find_reference_row(row, candidate.results[0], baseline_result)
            yield _create_side(candidate, row, view), _create_side(baseline, reference_row, view)


def _match_all_sides(
    task: TaskPresenter, methods: Sequence[SeedGroup], view: ReportView
) -> Iterator[tuple[str, PairSide, PairSide]]:
    """Yield (degradation, candidate, baseline) for the clean images, then for each degradation of the baseline."""
    for candidate, baseline in _match_sides(methods, view):
        yield CLEAN_LABEL, candidate, baseline
    for label in methods[0].degraded:
        degraded_methods = [method.degraded[label] for method in methods if label in method.degraded]
        is_only_in_baseline = len(degraded_methods) == 1 and len(methods) > 1
        if is_only_in_baseline:
            continue
        results_by_name = {method.name: method.pooled_result for method in degraded_methods}
        degraded_view = ReportView.from_named_results(results_by_name, task.model_column)
        for candidate, baseline in _match_sides(degraded_methods, degraded_view):
            yield label, candidate, baseline


def _run_permutation_tests(
    task: TaskPresenter, samples: Sequence[PairedSample], unsupported_names: set[str]
) -> tuple[pd.DataFrame, list[list[np.ndarray]]]:
    """Test two single results, overall and at each pose. Return `RowPair.tests` and `RowPair.null_distributions`.

    The metrics in `unsupported_names` have too few false matches, so they add no null distribution.
    """
    is_paired_by_subject = task.pairing_column == "subject"
    grouping_names = ("all", "pose") if is_paired_by_subject else ("all",)
    tables = []
    null_distributions: list[list[np.ndarray]] = [[] for _ in grouping_names]
    for sample in samples:
        groupings = [group_probes(sample.rows, name) for name in grouping_names]
        group_indices = [indices for indices, _ in groupings]
        all_outcomes = [outcome for outcomes in sample.outcomes.values() for outcome in outcomes]
        paired_test = PairedPermutationTest(sample.rows[task.pairing_column], all_outcomes)
        for metric, (candidate, baseline) in sample.outcomes.items():
            is_binary = metric.has_binary_outcomes(abs(candidate.values - baseline.values))
            probe_value = _PERCENT if is_binary else 0
            test_results = paired_test(candidate, baseline, group_indices, probe_value)
            for test_result, (_, groups), family in zip(test_results, groupings, null_distributions, strict=True):
                if metric.name not in unsupported_names:
                    family.append(test_result.null_max_z)
                unit_counts = test_result.subject_counts if is_paired_by_subject else groups.probes
                columns = {
                    "metric": metric.name,
                    "pose": groups.group,
                    **test_result.estimate._asdict(),
                    "p": test_result.p,
                    "z": test_result.z,
                    "resolution": probe_value / np.maximum(unit_counts, 1),
                }
                tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True), null_distributions


def _run_seed_tests(
    task: TaskPresenter, samples: Sequence[PairedSample], candidate: PairSide, baseline: PairSide
) -> pd.DataFrame:
    """Test two sides over their seeds, overall only. Return `RowPair.tests`."""
    # A side with one seed is a fixed model, unless it has a trained model of its own. Another seed would then have
    # given another result, so it is assumed to have the other side's variance over seeds.
    if len(candidate.seed_entries) == 1:
        borrows_variance = bool(candidate.trained_model_ids - baseline.trained_model_ids)
    else:
        borrows_variance = bool(baseline.trained_model_ids - candidate.trained_model_ids)
    rows = []
    for sample in samples:
        for metric in sample.outcomes:
            candidate_sums, baseline_sums, unit_sizes = sample.sum_by_unit(metric, task.pairing_column)
            row = {"metric": metric.name, "pose": ALL_POSES} | dict.fromkeys(["value", "low", "high", "p", "z"], np.nan)
            if len(unit_sizes):
                estimate, p_value = compare_means_over_seeds(
                    candidate_sums, baseline_sums, unit_sizes, borrows_variance
                )
                limit = _PERCENT if metric.is_rate else np.inf
                row |= {name: np.clip(value, -limit, limit) for name, value in estimate._asdict().items()}
                # Here `z` serves only to sort the tests by the strength of their evidence.
                row |= {"p": p_value, "z": -p_value}
            unit_count = len(unit_sizes) if task.pairing_column == "subject" else unit_sizes.sum()
            resolution = _PERCENT / max(1, unit_count) if metric.is_rate else 0.0
            rows.append(row | {"resolution": resolution})
    return pd.DataFrame(rows)


def _disambiguate_label(candidate: PairSide, baseline: PairSide) -> PairSide:
    """Add the method's name to the labels of `candidate` if its table row is shared with a result that differs."""
    entry = candidate.display_entry
    has_other_thresholds = candidate.seed_entries[0].settings.thresholds != entry.settings.thresholds
    if entry is baseline.display_entry or has_other_thresholds:
        return replace(candidate, display_entry=entry.with_method_name(candidate.method.name))
    return candidate


def _build_gain_maps(
    task: TaskPresenter, sample: PairedSample, candidate: PairSide, baseline: PairSide
) -> list[PoseMap]:
    """Return the heat map by pose of the candidate's gain in the headline metric, or no map without known poses."""
    candidate_values, baseline_values = sample.get_values(task.headline)
    differences = candidate_values.mean(axis=0) - baseline_values.mean(axis=0)
    baseline_label = baseline.display_entry.label
    return list(
        layouts.build_gain_map(candidate.display_entry, sample.rows, differences, task.headline, baseline_label)
    )


def _test_pair(
    task: TaskPresenter, candidate: PairSide, baseline: PairSide, threshold_tests: list[ThresholdTest], degradation: str
) -> RowPair:
    """Run all tests of one pair. `_mark_significant_differences` adds their column `differs` later."""
    unsupported_names = find_unsupported_metrics(baseline.seed_entries[0])
    samples, missing_metrics = build_paired_samples(
        task, candidate.seed_entries, baseline.seed_entries, threshold_tests
    )
    if degradation != CLEAN_LABEL:
        # A result stores the strangers' scores only for the clean images.
        samples = samples[:1]
    is_identical = all(sample.is_identical() for sample in samples)
    if not is_identical:
        candidate = _disambiguate_label(candidate, baseline)

    null_distributions: list[list[np.ndarray]] = []
    if len(candidate.seed_entries) > 1 or len(baseline.seed_entries) > 1:
        tests = _run_seed_tests(task, samples, candidate, baseline)
    else:
        tests, null_distributions = _run_permutation_tests(task, samples, unsupported_names)
    tests["is_supported"] = ~tests.metric.isin(unsupported_names)

    pair = RowPair(
        candidate=candidate,
        baseline=baseline,
        degradation=degradation,
        samples=samples,
        missing_metric_labels=[metric.label for metric in missing_metrics if metric.name not in unsupported_names],
        threshold_tests=threshold_tests,
        tests=tests,
        gain_maps=_build_gain_maps(task, samples[0], candidate, baseline) if degradation == CLEAN_LABEL else [],
        is_identical=is_identical,
        null_distributions=null_distributions,
    )
    if pair.has_too_few_seeds:
        pair.tests[["low", "high", "p"]] = np.nan
    return pair


def _mark_significant_differences(task: TaskPresenter, pairs: Sequence[RowPair], is_gated: bool) -> None:
    """Set the column `differs` of each pair's tests and, with a gate, its `collapsed_seeds`.

    Each pair that is not identical gets an equal part of `_FAMILYWISE_ERROR_RATE`. The pairs of single results pool
    their parts.
    """
    for pair in pairs:
        pair.tests["differs"] = False
    changed_pairs = [pair for pair in pairs if not pair.is_identical]
    pair_level = _FAMILYWISE_ERROR_RATE / max(1, len(changed_pairs))

    permutation_pairs = [pair for pair in changed_pairs if not pair.has_several_seeds]
    _mark_permutation_tests(permutation_pairs, pair_level * len(permutation_pairs))
    for pair in changed_pairs:
        if pair.has_several_seeds:
            levels = _compute_seed_levels(task, pair, pair_level)
            pair.tests["differs"] = pair.tests.p <= pair.tests.metric.map(levels)
            if is_gated:
                pair.collapsed_seeds = list(_find_collapsed_seeds(task, pair, levels))


def _mark_permutation_tests(pairs: Sequence[RowPair], level: float) -> None:
    """Set `differs` by Westfall and Young's correction across all `pairs`.

    The overall tests are one family and the tests of poses are another. They divide the significance `level` equally.
    """
    for pair in pairs:
        tests = pair.tests
        family_count = len(pair.null_distributions)
        family_masks = [tests.pose == ALL_POSES, tests.pose != ALL_POSES][:family_count]
        for family_index, is_in_family in enumerate(family_masks):
            null_distributions = [
                distribution for other_pair in pairs for distribution in other_pair.null_distributions[family_index]
            ]
            is_tested = is_in_family & tests.is_supported
            tests.loc[is_tested, "differs"] = apply_westfall_young_correction(
                tests.z[is_tested], null_distributions, level / family_count
            )


def _compute_seed_levels(task: TaskPresenter, pair: RowPair, level: float) -> pd.Series:
    """Divide the significance `level` among the supported metrics of a pair of seed groups, indexed by their names."""
    names = pair.tests.metric[pair.tests.is_supported]
    other_fraction = (1 - _HEADLINE_LEVEL_FRACTION) / max(1, len(names) - 1)
    return pd.Series(level * np.where(names == task.headline.name, _HEADLINE_LEVEL_FRACTION, other_fraction), names)


def _find_collapsed_seeds(task: TaskPresenter, pair: RowPair, levels: pd.Series) -> Iterator[CollapsedSeed]:
    """Yield the candidate's worst seed for each metric in `levels` on which it is far worse than the baseline."""
    for sample in pair.samples:
        for metric in sample.outcomes:
            if metric.name not in levels or metric.higher_is_better is None:
                continue
            candidate_sums, baseline_sums, unit_sizes = sample.sum_by_unit(metric, task.pairing_column)
            # The gate's other tests also use only one side of their two-sided level.
            one_sided_level = levels[metric.name] / 2
            collapsed_seed = find_collapsed_seed(
                metric, candidate_sums, baseline_sums, unit_sizes, one_sided_level, is_headline=metric is task.headline
            )
            if collapsed_seed:
                yield collapsed_seed
