"""`reproduce table4`: its checks, its significance tests, and its files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.baselines import ablation
from m2fpa_bench.baselines.m2fpa_gan.presets import LOSS_NAMES
from m2fpa_bench.baselines.table4 import Table4Checks
from m2fpa_bench.baselines.table4_arms import ARM_NAMES, DROPPED_LOSSES_BY_ARM
from m2fpa_bench.baselines.table4_checks import (
    L1Distances,
    find_deviations_from_paper,
    find_learning_failures,
    find_procedure_errors,
)
from m2fpa_bench.baselines.table4_effects import compute_effects
from m2fpa_bench.core.images import read_image
from m2fpa_bench.results.reporting.published import load_published_table
from tests.support import collapse_whitespace, run_command, run_failing_command

CORRECT_LOSSES = {
    arm: [name for name in LOSS_NAMES if name not in dropped_losses]
    for arm, dropped_losses in DROPPED_LOSSES_BY_ARM.items()
}
DISTINCT_HASHES = {arm: arm for arm in ARM_NAMES}
PASSING_L1 = L1Distances(output=0.05, input=0.1, mean_training_face=0.09)
CHANCE_PERCENT = 2


def create_cells(offset=0, yaw=None, scoring="fused"):
    """Return cells with the paper's rates, plus `offset` at `yaw`, or at every yaw if it is None."""
    cells = load_published_table("table4").assign(scoring=scoring)
    offsets = offset if yaw is None else np.where(cells.yaw == yaw, offset, 0)
    return cells.assign(rank1=cells.published + offsets)


@pytest.mark.parametrize(
    ("offset", "yaw", "deviation_count"),
    [(0, None, 0), (-1, None, 0), (3, 75, 0), (-1.1, 60, 10), (-3.1, 90, 10), (-2, None, 40)],
)
def test_deviation_tolerance_depends_on_yaw(offset, yaw, deviation_count):
    assert len(find_deviations_from_paper(create_cells(offset, yaw))) == deviation_count


def test_missing_cell_counts_as_deviation():
    assert len(find_deviations_from_paper(create_cells()[1:])) == 1


@pytest.mark.parametrize(("offset", "is_significant"), [(-0.1, True), (0, False), (0.1, False)])
def test_effect_is_significant_only_for_consistent_drop(offset, is_significant):
    full_means = pd.DataFrame(dict.fromkeys(["identity", "relative_sharpness"], np.linspace(0.2, 0.9, 20)))
    ablated_means = full_means.add(offset + np.resize([0.02, -0.02], 20), axis=0)
    means_by_arm = dict.fromkeys(ARM_NAMES, ablated_means) | {"full": full_means}
    effects = compute_effects(pd.concat(means_by_arm, names=["method"]))
    assert [(effect.arm, effect.is_significant_drop) for effect in effects] == [
        ("without-ip", is_significant),
        ("without-adv1-adv2", is_significant),
    ]
    assert effects[0].arm_mean - effects[0].full_mean == pytest.approx(offset)


def test_procedure_check_passes_for_correct_arms():
    assert find_procedure_errors(CORRECT_LOSSES, DISTINCT_HASHES) == []


def test_procedure_check_reports_wrong_losses():
    (error,) = find_procedure_errors(CORRECT_LOSSES | {"without-tv": list(LOSS_NAMES)}, DISTINCT_HASHES)
    assert "without-tv trained with" in error


def test_procedure_check_reports_equal_weights():
    (error,) = find_procedure_errors(CORRECT_LOSSES, DISTINCT_HASHES | {"full": "without-ip"})
    assert "equal weights" in error


def test_learning_check_passes_for_published_rates():
    assert find_learning_failures(create_cells(scoring="generated"), CHANCE_PERCENT, PASSING_L1) == []


def test_learning_check_reports_rate_near_chance():
    cells = create_cells(offset=-85, yaw=45, scoring="generated")
    assert "ten times chance" in find_learning_failures(cells, CHANCE_PERCENT, PASSING_L1)[0]


@pytest.mark.parametrize(
    ("l1_distances", "expected_message"),
    [
        (PASSING_L1._replace(input=0.05), "the input's"),
        (PASSING_L1._replace(mean_training_face=0.04), "mean training face's"),
    ],
)
def test_learning_check_reports_l1_of_trivial_output(l1_distances, expected_message):
    (failure,) = find_learning_failures(create_cells(scoring="generated"), CHANCE_PERCENT, l1_distances)
    assert expected_message in failure


def assert_table_files_are_complete():
    table = pd.read_csv("table4/table4.csv")
    assert list(table) == ["recognizer", "method", "scoring", "yaw", "rank1", "published"]
    assert table.scoring.value_counts().to_dict() == {"generated": 60, "fused": 60}
    assert table.published.isna().all()
    # Row labels, then the input, the target and five arms, with gaps of 2 pixels.
    assert read_image(Path("table4/table4.png")).shape[1] == 74 + 7 * 66 - 2


@pytest.mark.slow
def test_table4_combines_arms_from_separate_jobs(prepared, monkeypatch):
    command = ("reproduce", "table4", prepared, "--scale", "ci", "--steps", 1)
    assert "without --arm" in run_command(*command, "--arm", "without-tv")
    checkpoint_path = Path("table4/without-tv/run/ckpt.pt")
    first_job_mtime = checkpoint_path.stat().st_mtime_ns

    assert "Synthetic faces" in collapse_whitespace(run_command(*command))
    assert checkpoint_path.stat().st_mtime_ns == first_job_mtime
    assert_table_files_are_complete()

    assert "other settings" in run_failing_command(*command, "--seed", 1)

    # A trial skips the learning checks. With them, the arms of one step must fail the command.
    learning_checks = Table4Checks(should_match_paper=False, should_learn=True, should_have_no_warnings=True)
    monkeypatch.setattr(ablation, "_select_checks", lambda *_, **__: learning_checks)
    assert "ten times chance" in run_failing_command(*command)
