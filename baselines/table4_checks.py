"""The checks of a reproduction of Table 4. Each returns one sentence for each failure, and an empty list if it passes.

`cells` has a row for each recognizer, arm (column `method`), scoring and absolute yaw, with its `rank1` in percent. A
scoring says which images are compared: the `original` ones, the `generated` ones, or both `fused`.

Table 4 is the M2FPA paper's ablation. An arm is its GAN trained without some losses, and the full model is the arm with
all of them. Rank-1 is the percentage of probes (test images) whose best match is the correct subject. `published` is
the paper's value, and yaws are in degrees.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from m2fpa_bench.results.reporting.published import load_published_table
from m2fpa_bench.results.scoring import Scoring

from .m2fpa_gan.presets import LOSS_NAMES
from .table4_arms import ARM_NAMES, DROPPED_LOSSES_BY_ARM, FULL_ARM

# The allowed differences from the paper's Rank-1, in percentage points, up to this yaw and beyond it.
_MAX_YAW_FOR_TIGHT_TOLERANCE = 60
_TIGHT_TOLERANCE = 1
_LOOSE_TOLERANCE = 3
# Differences are rounded, so that floating-point error does not fail a cell that is exactly at the tolerance.
_DIFFERENCE_DECIMALS = 6
_MAX_YAW_FOR_CHANCE_CHECK = 45
_MIN_MULTIPLE_OF_CHANCE = 10


class L1Distances(NamedTuple):
    """The mean L1 from the true frontal image to the full model's output, its input, and the mean training face.

    L1 is the mean absolute pixel error, from 0 to 1. The last two are the trivial outputs that the model must beat.
    """

    output: float
    input: float
    mean_training_face: float


def find_deviations_from_paper(cells: pd.DataFrame) -> list[str]:
    """Report each cell of the paper that our fused Rank-1 lacks, or misses by more than the tolerance."""
    fused_cells = cells[cells.scoring == Scoring.FUSED].drop(columns="published")
    paired_cells = load_published_table("table4").merge(fused_cells, how="left", on=["recognizer", "method", "yaw"])
    differences = (paired_cells.rank1 - paired_cells.published).abs().round(_DIFFERENCE_DECIMALS)
    tolerances = paired_cells.yaw.map(
        lambda yaw: _TIGHT_TOLERANCE if yaw <= _MAX_YAW_FOR_TIGHT_TOLERANCE else _LOOSE_TOLERANCE
    )
    # A missing cell's difference is NaN, which is not within any tolerance.
    is_within_tolerance = differences <= tolerances
    return [
        f"{cell.recognizer} {cell.method} at ±{cell.yaw:g} is {cell.rank1:.1f}, and the paper has {cell.published:.1f}."
        for cell in paired_cells[~is_within_tolerance].itertuples()
    ]


def find_procedure_errors(losses_by_arm: Mapping[str, list[str]], weights_hashes: Mapping[str, str]) -> list[str]:
    """Report each arm that trained with the wrong losses, and each pair of arms that ended with equal weights.

    Args:
        losses_by_arm: The names of the losses that each arm's last step summed.
        weights_hashes: A hash of each arm's trained weights.
    """
    errors = []
    for arm, dropped_losses in DROPPED_LOSSES_BY_ARM.items():
        if set(losses_by_arm[arm]) != set(LOSS_NAMES) - set(dropped_losses):
            errors.append(f"The arm {arm} trained with the losses {', '.join(losses_by_arm[arm])}.")
    for first_arm, second_arm in combinations(ARM_NAMES, 2):
        if weights_hashes[first_arm] == weights_hashes[second_arm]:
            errors.append(f"The arms {first_arm} and {second_arm} ended with equal weights.")
    return errors


def find_learning_failures(cells: pd.DataFrame, chance_percent: float, l1_distances: L1Distances) -> list[str]:
    """Report where the full model is under ten times chance up to ±45, or its L1 is no better than a trivial output's.

    Args:
        cells: The table's cells.
        chance_percent: The Rank-1 of random guessing, in percent.
        l1_distances: The full model's distances.
    """
    is_checked = (
        (cells.method == FULL_ARM) & (cells.scoring == Scoring.GENERATED) & (cells.yaw <= _MAX_YAW_FOR_CHANCE_CHECK)
    )
    # Each comparison tests for a pass and is then negated, so that a NaN fails.
    is_above_chance = cells.rank1 >= _MIN_MULTIPLE_OF_CHANCE * chance_percent
    failures = [
        f"The full model's generated score with {cell.recognizer} at ±{cell.yaw:g}, {cell.rank1:.1f}, "
        f"is under ten times chance ({chance_percent:.1f})."
        for cell in cells[is_checked & ~is_above_chance].itertuples()
    ]
    trivial_distances = {"input": l1_distances.input, "mean training face": l1_distances.mean_training_face}
    for name, distance in trivial_distances.items():
        if not l1_distances.output < distance:
            failures.append(
                f"The full model's L1, {l1_distances.output:.4f}, does not beat the {name}'s, {distance:.4f}."
            )
    return failures
