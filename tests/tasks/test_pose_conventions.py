"""Head pose angles from other tools and datasets: their signs, units, ranges and column names."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.io import loadmat, savemat

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.rotations import convert_from_aflw, convert_to_aflw
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.models import PoseEstimator
from m2fpa_bench.prepare.pose import estimate_poses
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import UNALIGNED_OPTIONS, collapse_whitespace, run_command, run_failing_command, write_random_image
from tests.tasks.helpers import (
    copy_to_working_directory,
    enter_temporary_directory,
    get_diagnostics,
    get_overall_values,
    skip_html_report,
)

TASK_OPTIONS = ("--task", "head-pose")
AFLW2000_PATH = "data/aflw2000/AFLW2000"


@pytest.fixture(scope="module")
def labelled_directory(tmp_path_factory):
    """`set.csv` and its prepared set. Each image has 128 plus its yaw as red, and 128 plus its pitch as green."""
    poses = [(subject, yaw, pitch) for subject in "abc" for yaw in range(-60, 61, 30) for pitch in (-30, 0, 15)]
    table = pd.DataFrame(poses, columns=["subject", "yaw", "pitch"])
    table["path"] = [f"{index}.png" for index in table.index]
    with enter_temporary_directory(tmp_path_factory) as directory:
        for row in table.itertuples():
            image = write_random_image(Path(row.path), row.Index)
            image[..., 0] = 128 + row.yaw
            image[..., 1] = 128 + row.pitch
            Image.fromarray(image).save(row.path)
        table.to_csv("set.csv", index=False)
        run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)
    return directory


@pytest.fixture
def labels(labelled_directory):
    """The table of `labelled_directory`, whose files are copied to the working directory."""
    copy_to_working_directory(labelled_directory)
    return pd.read_csv("set.csv")


def create_estimator(format_output, **declarations):
    """Return an estimator that reads the true angles from the pixels, and outputs `format_output(yaw, pitch)`."""

    def estimate_angles(images):
        return format_output(images[:, 0, 9, 9] - 128, images[:, 1, 9, 9] - 128)

    return PoseEstimator("mine", estimate_angles, size=64, channels="rgb", range=(0, 255), **declarations)


def evaluate_estimator(model, prepared_directory="prepared"):
    """Write `results`, and return its overall values by metric name."""
    return get_overall_values(load(evaluate(prepared_directory, task="head-pose", model=model)))


def to_euler_angles(yaw, pitch):
    """Return AFLW's (yaw, pitch, roll) of heads that have a roll of 25 degrees."""
    return convert_to_aflw(np.column_stack([pitch, yaw, 0 * yaw + 25]))[:, [1, 0, 2]]


@pytest.mark.parametrize(
    ("format_output", "expected_message"),
    [
        (lambda yaw, pitch: np.c_[-yaw, -pitch], "yaw and pitch and the labels run against.*angles=aflw"),
        (lambda yaw, pitch: np.c_[yaw, -pitch], "estimated pitch and the labels run against"),
        (to_euler_angles, "angles=aflw"),
        (lambda yaw, pitch: np.radians(np.c_[yaw, pitch]), "radians. Make it return degrees"),
        (lambda yaw, pitch: np.radians(np.c_[yaw, pitch] % 360), "radians. Make it return degrees"),
        (lambda yaw, pitch: -0.3 * np.c_[yaw, pitch], "run against"),
        (lambda yaw, pitch: np.c_[pitch, yaw], "Return yaw, then pitch"),
        (lambda yaw, pitch: (np.zeros((len(yaw), 66)),) * 3, "bins"),
    ],
)
def test_undeclared_angle_convention_is_rejected_with_remedy(labels, format_output, expected_message):
    with pytest.raises(UserError, match=expected_message):
        evaluate_estimator(create_estimator(format_output))


@pytest.mark.parametrize(
    ("format_output", "convention"),
    [
        (to_euler_angles, "aflw"),
        (lambda yaw, pitch: np.c_[yaw, pitch] % 360, "m2fpa"),
        (lambda yaw, pitch: {"Roll": 0 * yaw, "pitch": pitch, "yaw_out": yaw}, "m2fpa"),
        (lambda yaw, pitch: (yaw[:, None], pitch[:, None]), "m2fpa"),
        (lambda yaw, pitch: {"angle_p_fc": pitch[:, None], "angle_r_fc": 0 * yaw, "angle_y_fc": yaw}, "m2fpa"),
        (lambda yaw, pitch: np.c_[yaw, pitch, np.nan * yaw], "m2fpa"),
    ],
)
def test_exact_estimates_in_any_output_format_have_no_error(labels, format_output, convention):
    values = evaluate_estimator(create_estimator(format_output, angles=convention))
    assert values[["error", "pitch_error"]].max() < 1e-3


def test_inaccurate_estimator_is_scored(labels):
    assert evaluate_estimator(create_estimator(lambda yaw, pitch: np.c_[yaw * 0.05 + 1, 0 * pitch])).error > 30


def test_onnx_estimator_may_have_one_output_per_angle(labels):
    class Network(torch.nn.Module):
        def forward(self, images):
            return 128 - images[:, 1, 9, 9], 0 * images[:, 0, 9, 9], 128 - images[:, 0, 9, 9]

    output_names = ["pitch", "roll", "yaw"]
    inputs = (torch.zeros(1, 3, 64, 64),)
    torch.onnx.export(Network().eval(), inputs, "estimator.onnx", output_names=output_names, verbose=False)
    assert evaluate_estimator("estimator.onnx,channels=rgb,range=0:255,angles=aflw").error < 1e-3
    assert load("results").summary.recognizers[0].input["angles"] == "aflw"


def test_within15_includes_error_of_exactly_15_degrees(labels):
    labels.assign(pitch=labels.pitch + 15).to_csv("mine.csv", index=False)
    assert evaluate_estimator("mine.csv").within15 == 100


def omit_yaw_60(yaw, pitch):
    return np.c_[np.where(yaw == 60, np.nan, yaw), pitch]


def test_nan_estimate_is_failure_in_evaluation(labels):
    values = evaluate_estimator(create_estimator(omit_yaw_60))
    assert values[["error", "within15"]].tolist() == pytest.approx([0, 80], abs=1e-3)
    assert get_diagnostics(load("results"), Code.FAILED_POSE_ESTIMATES) == [{"count": 9, "image_count": 45}]


def test_nan_estimate_is_failure_in_estimate_poses(labels):
    table = estimate_poses(["0.png", "14.png"], model=create_estimator(omit_yaw_60), landmarks="none")
    assert table.failure.tolist() == ["", "the estimator gave no answer"]


@pytest.mark.parametrize(("yaw_column", "pitch_column"), [("pred_yaw", "pred_pitch"), ("Yaw (estimated)", "pitchPred")])
def test_csv_prediction_columns_take_precedence_over_labels(labels, yaw_column, pitch_column):
    labels.assign(**{yaw_column: labels.yaw + 7, pitch_column: labels.pitch}).to_csv("mine.csv", index=False)
    assert evaluate_estimator("mine.csv").yaw_error == pytest.approx(7)


def test_csv_with_ambiguous_yaw_columns_is_rejected(labels):
    labels.assign(hopenet_yaw=1).to_csv("mine.csv", index=False)
    assert "pred_yaw" in run_failing_command("evaluate", *TASK_OPTIONS, "--model", "mine.csv")


def test_csv_with_labels_and_unrecognized_prediction_columns_is_rejected(labels):
    labels.assign(y_hat=labels.yaw + 7, p_hat=labels.pitch).to_csv("mine.csv", index=False)
    assert "are the labels" in run_failing_command("evaluate", *TASK_OPTIONS, "--model", "mine.csv")


def test_labels_may_be_declared_as_euler_angles(labels):
    yaw, pitch, roll = to_euler_angles(labels.yaw, labels.pitch).T
    euler_labels = labels.assign(yaw=yaw, pitch=pitch, roll=roll)
    euler_labels.to_csv("euler.csv", index=False)
    run_command("prepare", "euler.csv,angles=aflw", *UNALIGNED_OPTIONS, "--out", "declared")
    exact_values = evaluate_estimator(create_estimator(to_euler_angles, angles="aflw"), "declared")
    assert exact_values[["error", "euler_error"]].max() < 1e-3
    euler_labels.assign(roll=roll + 6).to_csv("mine.csv", index=False)
    shifted_values = evaluate_estimator("mine.csv,angles=aflw", "declared")
    actual = shifted_values[["euler_yaw_error", "euler_roll_error", "euler_error"]].tolist()
    assert actual == pytest.approx([0, 6, 2], abs=1e-3)


@pytest.fixture(scope="module")
def exact_result_directory(labelled_directory, tmp_path_factory):
    """The result of scoring the labels against themselves."""
    with enter_temporary_directory(tmp_path_factory) as directory, skip_html_report():
        run_command(
            "evaluate", labelled_directory / "prepared", *TASK_OPTIONS, "--model", labelled_directory / "set.csv"
        )
    return directory / "results"


def test_compare_rejects_results_with_different_labels(labels, exact_result_directory):
    labels.assign(pitch=labels.pitch + 2).to_csv("other.csv", index=False)
    run_command("prepare", "other.csv", *UNALIGNED_OPTIONS, "--out", "other")
    run_command("evaluate", "other", *TASK_OPTIONS, "--model", "set.csv", "--out", "on-other")
    assert "other labels (true_pitch" in run_failing_command("compare", exact_result_directory, "on-other")


def test_cite_reads_error_columns_as_metrics(exact_result_directory):
    Path("rows.csv").write_text("method,yaw_error,pitch_error,error\nTheirs,6.5,5.1,8.2\n")
    overall_values = compare([exact_result_directory], cite="rows.csv").tables[0].values
    assert overall_values.iloc[-1, :3].tolist() == [8.2, 6.5, 5.1]


def test_cite_rejects_errors_named_like_angles(exact_result_directory):
    Path("rows.csv").write_text("method,yaw,pitch,error\nTheirs,6.5,5.1,8.2\n")
    assert "angular errors to yaw_error" in run_failing_command("compare", exact_result_directory, "--cite", "rows.csv")


def test_cite_accepts_one_column_per_yaw(exact_result_directory):
    Path("rows.csv").write_text("method,10,40\nTheirs,6.5,8.2\n")
    assert "Theirs (cited)" in compare([exact_result_directory], cite="rows.csv").format_text()


def test_training_rejects_angle_assumed_to_be_zero(labels):
    labels.drop(columns="pitch").assign(role="train").to_csv("train.csv", index=False)
    run_command("prepare", "train.csv", *UNALIGNED_OPTIONS, "--out", "training-set")
    assert "gives no pitch to learn" in run_failing_command(
        "train", "training-set", "--method", "head-pose", "--steps", 1
    )


@pytest.fixture(scope="module")
def aflw2000_directory(shared_data_directory, tmp_path_factory):
    """Eight images of AFLW2000 as the set `prepared`, and their labels as estimates in `labels.csv`."""
    with enter_temporary_directory(tmp_path_factory) as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_WEIGHTS", str(shared_data_directory / "models"))
        run_command("prepare", shared_data_directory / AFLW2000_PATH)
        rows = [
            (path.with_suffix(".jpg").name, *np.degrees(loadmat(path)["Pose_Para"][0, :3]))
            for path in (shared_data_directory / AFLW2000_PATH).glob("*.mat")
        ]
        pd.DataFrame(rows, columns=["path", "pitch", "yaw", "roll"]).to_csv("labels.csv", index=False)
    return directory


def test_aflw2000_labels_as_estimates_have_no_error(aflw2000_directory):
    copy_to_working_directory(aflw2000_directory)
    assert evaluate_estimator("labels.csv,angles=aflw")[["error", "euler_error"]].max() < 1e-3


def test_aflw2000_labels_as_estimates_need_declaration(aflw2000_directory):
    copy_to_working_directory(aflw2000_directory)
    assert "angles=aflw" in run_failing_command("evaluate", "--model", "labels.csv")


def test_shipped_estimator_follows_aflw2000_roll(aflw2000_directory):
    assert "Euler roll error" in run_command("evaluate", aflw2000_directory / "prepared")
    probes = load("results").probes.query("abs(yaw) <= 45")
    assert probes.estimated_roll.to_numpy() == pytest.approx(probes.true_roll.to_numpy(), abs=7)


def test_estimated_roll_accounts_for_alignment_rotation(aflw2000_directory):
    alignment_degrees = PreparedDataset(aflw2000_directory / "prepared").get_alignment_rotation_degrees(range(8))
    assert abs(alignment_degrees).max() > 5
    estimator = create_estimator(lambda yaw, _: np.tile([0.0, 0, 10], (len(yaw), 1)))
    evaluate_estimator(estimator, aflw2000_directory / "prepared")
    assert load("results").probes.estimated_roll.to_numpy() == pytest.approx(10 - alignment_degrees, abs=1e-3)


def test_prepare_takes_labelled_face_and_not_largest(shared_data_directory, weights_directory, aflw2000_directory):
    shutil.copytree(shared_data_directory / AFLW2000_PATH, "AFLW2000")
    scene = Image.new("RGB", (1350, 900))
    scene.paste(Image.open("AFLW2000/image00050.jpg"))
    scene.paste(Image.open("AFLW2000/image01322.jpg").resize((900, 900)), (450, 0))
    scene.save("AFLW2000/image00050.jpg", quality=95)
    run_command("prepare", "AFLW2000")
    expected_frame = PreparedDataset(aflw2000_directory / "prepared").read_crops([0])
    assert abs(PreparedDataset("prepared").read_crops([0]).astype(int) - expected_frame).mean() < 12


@pytest.fixture
def large_pose_dataset(shared_data_directory, weights_directory):
    """Four images in the layout of 300W-LP, of which the last has a yaw of 120 degrees."""
    source_path = shared_data_directory / AFLW2000_PATH / "image00050.jpg"
    landmarks = loadmat(source_path.with_suffix(".mat"))["pt3d_68"][:2]
    yaws_by_name = {"AFW/AFW_1_1_0": 10, "AFW/AFW_1_1_12": 40, "AFW_Flip/AFW_1_1_0": -10, "IBUG/IBUG_x_2": 120}
    for name, yaw in yaws_by_name.items():
        path = Path("300W_LP", f"{name}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source_path, path)
        savemat(path.with_suffix(".mat"), {"Pose_Para": np.radians([[5.0, yaw, 8, 0, 0, 0, 0]]), "pt2d": landmarks})
    return Path("300W_LP")


def test_300w_lp_reader_gives_subjects_and_converted_angles(large_pose_dataset):
    table = read_dataset(large_pose_dataset).table
    assert table.subject.tolist() == ["afw_1_1"] * 3 + ["ibug_x"]
    assert table[["pitch", "yaw"]].iloc[1].tolist() == pytest.approx(convert_from_aflw(np.array([[5.0, 40, 8]]))[0, :2])


def test_300w_lp_evaluation_omits_angles_past_99_degrees(large_pose_dataset):
    assert "1 images have an angle past 99" in collapse_whitespace(run_command("prepare", large_pose_dataset))
    assert re.search("300w-lp: 3 images.*Euler yaw error", run_command("evaluate"), re.S)


def test_300w_lp_checkpoint_is_rejected_on_its_training_subjects(large_pose_dataset):
    run_command("prepare", large_pose_dataset)
    run_command("train", "--method", "head-pose", "--steps", 1, "--batch-size", 2)
    assert "trained on these test subjects" in run_failing_command("evaluate", "--model", "run/ckpt.pt")


def test_300w_lp_reader_names_damaged_label_file(large_pose_dataset):
    (large_pose_dataset / "IBUG/IBUG_x_2.mat").write_text("truncated")
    assert "IBUG_x_2.mat is damaged" in run_failing_command("inspect", large_pose_dataset)
