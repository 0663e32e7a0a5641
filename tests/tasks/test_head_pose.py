"""The head pose task, the shipped estimator, and the command `pose`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from m2fpa_bench.baselines import shipped
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.models import PoseEstimator
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import UNALIGNED_OPTIONS, collapse_whitespace, run_command, run_failing_command, write_subjects_csv
from tests.tasks.helpers import (
    copy_to_working_directory,
    enter_temporary_directory,
    get_overall_values,
    skip_html_report,
)

TASK_OPTIONS = ("--task", "head-pose")


@pytest.fixture(scope="module")
def pointing04_result(pointing04, tmp_path_factory):
    """The shipped estimator on the people of Pointing'04 that it was not trained on."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        run_command("evaluate", pointing04, *TASK_OPTIONS, "--protocol", "pointing04-split")
    return load(directory / "results")


def test_shipped_estimator_is_accurate_on_unseen_people(pointing04_result):
    assert len(pointing04_result.probes) == 930
    # Its error is 11.5 degrees. The manual says that it misses the aim of 11.
    assert pointing04_result.metric("error").value.item() <= 11.8
    assert abs(pointing04_result.metric("yaw_bias", "yaw").set_index("yaw").value[45]) <= 5


def test_pointing04_labels_are_converted_to_camera_directions(pointing04_result):
    true_angles = pointing04_result.probes.query("pitch == 60 and yaw == 90")[["true_pitch", "true_yaw"]]
    assert true_angles.to_numpy() == pytest.approx(np.tile([0, 90], (10, 1)))


def test_shipped_estimator_file_is_small():
    assert shipped.HEAD_POSE_PATH.stat().st_size < 2_000_000


def test_shipped_estimator_is_rejected_on_its_training_subjects(london):
    assert "trained on these test subjects" in run_failing_command("evaluate", london, *TASK_OPTIONS)


@pytest.fixture(scope="module")
def csv_results_directory(prepared, tmp_path_factory):
    """Results of estimates in CSV files: `near` errs by 3 degrees of pitch, and `far` by 8 and lacks two images."""
    estimates = PreparedDataset(prepared).index.query("split == 'test'")[["path", "yaw"]].assign(pitch=3.0)
    far_pitches = estimates.pitch.mask(np.arange(len(estimates)) < 2) + 5
    with enter_temporary_directory(tmp_path_factory) as directory, skip_html_report():
        estimates.to_csv("near.csv", index=False, sep=";", decimal=",")
        estimates.assign(pitch=far_pitches).to_csv("far.csv", index=False)
        for name in ("near", "far"):
            output = run_command("evaluate", prepared, *TASK_OPTIONS, "--model", f"{name}.csv", "--out", name)
            Path(f"{name}-output.txt").write_text(output)
    return directory


def test_missing_csv_estimates_count_as_failures(csv_results_directory):
    assert "missing from the model's outputs" in collapse_whitespace(
        (csv_results_directory / "far-output.txt").read_text()
    )
    values = get_overall_values(load(csv_results_directory / "far"))
    actual = values[["error", "yaw_error", "pitch_error", "within15"]].tolist()
    assert actual == pytest.approx([8, 0, 8, 100 * 102 / 104], abs=1e-4)


def test_compare_gives_difference_of_pose_errors(csv_results_directory):
    comparison = compare([csv_results_directory / "near", csv_results_directory / "far"])
    assert comparison.differences.value.to_numpy() == pytest.approx(5, abs=1e-4)


def test_report_writes_pose_error_map(csv_results_directory):
    copy_to_working_directory(csv_results_directory)
    run_command("report", "far")
    assert Path("far/paper/error-map-far-original.pdf").exists()


def test_python_estimator_outputs_yaw_before_pitch(prepared):
    estimator = PoseEstimator(
        "mine", lambda images: np.tile([30.0, 5.0], (len(images), 1)), size=64, channels="rgb", range=(0, 1)
    )
    probes = load(evaluate(prepared, task="head-pose", model=estimator)).probes
    assert probes.yaw_error.tolist() == (probes.yaw - 30).abs().tolist()
    assert set(probes.pitch_error) == {5}


def test_checkpoint_and_onnx_export_give_same_errors(prepared):
    run_command("train", prepared, "--method", "head-pose", "--steps", 3, "--batch-size", 8)
    run_command("export", "--model", "run/ckpt.pt", "--out", "estimator.onnx")
    checkpoint_errors = load(evaluate(prepared, task="head-pose", model="run/ckpt.pt")).probes.error
    onnx_errors = load(evaluate(prepared, task="head-pose", model="estimator.onnx")).probes.error
    assert checkpoint_errors.to_numpy() == pytest.approx(onnx_errors.to_numpy(), abs=1e-2)


def test_head_pose_rejects_estimated_poses_as_labels(tmp_path):
    csv_path = write_subjects_csv(tmp_path / "in")
    pd.read_csv(csv_path).drop(columns="yaw").to_csv(csv_path, index=False)
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    assert "nothing to score against" in run_failing_command("evaluate", *TASK_OPTIONS)


def test_head_pose_rejects_angle_assumed_to_be_zero(tmp_path):
    run_command("prepare", write_subjects_csv(tmp_path / "in"), *UNALIGNED_OPTIONS)
    assert "gives no pitch to score against" in run_failing_command("evaluate", *TASK_OPTIONS)


def test_prepare_estimates_only_missing_angles(tmp_path):
    csv_path = write_subjects_csv(tmp_path / "in")
    table = pd.read_csv(csv_path)
    table.assign(pitch=np.where(table.yaw == 30, np.nan, 5)).to_csv(csv_path, index=False)
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    index = PreparedDataset("prepared").index
    assert index.yaw.tolist() == table.yaw.tolist()
    assert index.pitch.notna().all()
    assert index.estimated.tolist() == (table.yaw == 30).tolist()


def test_pose_command_labels_directory_of_photographs(weights_directory, find_photograph):
    Path("in/sub").mkdir(parents=True)
    for name, pitch, yaw, roll in (("left", 0, -60, 0), ("sub/above", 30, 0, 0), ("rolled", 0, 0, 100)):
        Image.open(find_photograph(2, pitch, yaw)).rotate(-roll, Image.Resampling.BICUBIC, expand=True).save(
            f"in/{name}.jpg"
        )
    Path("in/empty.jpg").touch()
    run_command("pose", "in", "--out", "poses.csv")
    table = pd.read_csv("poses.csv", index_col="path")
    assert list(table) == ["yaw", "pitch", "roll", "failure"]
    assert table.failure["empty.jpg"] == "empty or not an image"
    angles = table.loc[["left.jpg", "sub/above.jpg", "rolled.jpg"], ["yaw", "pitch", "roll"]].to_numpy()
    assert angles == pytest.approx(np.array([[-60, 0, 0], [0, 30, 0], [0, 0, 100]]), abs=18)
