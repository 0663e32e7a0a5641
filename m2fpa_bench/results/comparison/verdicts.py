"""The verdict on each row of a comparison: better, worse or undecided, with a sentence that gives the evidence.

A pair (`RowPair`) is a candidate's table row with its reference row in the baseline. A collapsed seed is a training
seed of the candidate that is far worse than every seed of the baseline.

The baseline is the first method of a comparison, and a candidate is a later one. A row is a recognizer with a scoring,
which says which images' embeddings are compared. In a table of tests, `differs` marks a significant difference, a
positive `loss` means that the candidate is worse, and `is_supported` means that the data has enough false matches for
the metric.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from m2fpa_bench.degrade import CLEAN_LABEL
from m2fpa_bench.results.comparison.pairs import ALL_POSES, MIN_SEED_COUNT, RowPair
from m2fpa_bench.results.comparison.phrases import (
    format_candidate,
    format_collapse,
    format_difference,
    format_evidence,
    format_side,
)

VerdictValue = Literal["better", "worse", "undecided"]


@dataclass(frozen=True)
class ComparisonVerdict:
    """The verdict on one row of one candidate. The field names are keys of `compare --json`.

    Attributes:
        result: The name of the candidate method.
        against: The baseline's name, recognizer and scoring.
        seeds: The number of seeds of the candidate and of the baseline.
        verdict: A candidate that is significantly better in one test and worse in another is `worse`.
        text: The verdict and its evidence, as sentences.
        degradation: The change to the probes under which both were scored, such as `blur=2`.
    """

    result: str
    recognizer: str
    scoring: str
    against: str
    seeds: tuple[int, int]
    verdict: VerdictValue
    text: str
    degradation: str = CLEAN_LABEL


def decide_verdict(pair: RowPair) -> ComparisonVerdict:
    """Return the verdict that follows from the tests of `pair`."""
    tests = pair.compute_losses()
    worse_tests = tests[tests.differs & (tests.loss > 0)]
    better_tests = tests[tests.differs & (tests.loss < 0)]
    candidate = format_candidate(pair)
    baseline = format_side(pair.baseline)

    verdict: VerdictValue
    if not worse_tests.empty:
        verdict = "worse"
        text = f"{candidate} is worse than {baseline}: {format_evidence(pair, worse_tests)}."
        if not better_tests.empty:
            text += f" Yet it is also better: {format_evidence(pair, better_tests)}."
    elif pair.collapsed_seeds:
        verdict = "worse"
        text = f"{candidate} is worse than {baseline}: {format_collapse(pair)}."
    elif not better_tests.empty:
        verdict = "better"
        text = f"{candidate} is better than {baseline}: {format_evidence(pair, better_tests)}."
    else:
        verdict = "undecided"
        text = f"{candidate} against {baseline} is undecided: {_format_undecided_evidence(pair)}."

    seed_caveat = _format_seed_caveat(pair)
    if seed_caveat:
        text += f" {seed_caveat}"
    return ComparisonVerdict(**pair.identifiers, seeds=pair.seed_counts, verdict=verdict, text=text)


def _format_undecided_evidence(pair: RowPair) -> str:
    """Describe the overall test that is closest to significance."""
    if pair.is_identical:
        return "their scores are identical"
    overall_tests = pair.tests[(pair.tests.pose == ALL_POSES) & pair.tests.is_supported]
    strongest_test = overall_tests.loc[overall_tests.p.fillna(1).idxmin()]
    text = format_difference(pair, strongest_test)
    if strongest_test.value and not np.isnan(strongest_test.p):
        text += ", which may be chance"
    # Such a test is significant alone, and not after the correction for multiple tests.
    interval_excludes_zero = strongest_test.low * strongest_test.high > 0
    if interval_excludes_zero:
        text += " among all the tests"
    return text


def _format_seed_caveat(pair: RowPair) -> str:
    """Return a sentence on what the number of seeds lets the verdict say, or an empty string."""
    if pair.has_too_few_seeds:
        return f"A test over seeds needs {MIN_SEED_COUNT} of them."
    if pair.has_several_seeds:
        candidate_count, baseline_count = pair.seed_counts
        return f"That is over {candidate_count} and {baseline_count} seeds, and no single pose is tested."
    candidate_models = pair.candidate.trained_model_ids
    baseline_models = pair.baseline.trained_model_ids
    # If each side has a trained model of its own, another seed could give another verdict.
    if candidate_models - baseline_models and baseline_models - candidate_models:
        return "With one seed each, that is about these two files, not their methods."
    return ""
