"""The rotation task."""

import numpy as np
import pytest

from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    create_coarse_recognizer,
    create_frontalizer,
    run_command,
    run_failing_command,
)
from tests.tasks.helpers import enter_temporary_directory, skip_html_report

ROTATION_OPTIONS = ("--task", "rotation", *COARSE_RECOGNIZER_OPTIONS, "--sample", 2)


@pytest.fixture(scope="module")
def oracle_result(prepared, tmp_path_factory):
    """The result of a model that looks up the real photograph by the frontal image and the pose that it is given."""
    dataset = PreparedDataset(prepared)
    row_numbers = dataset.index.index
    frontal_frames = dataset.read_crops(dataset.index.target)
    real_frames = dataset.read_crops(row_numbers)
    frames_by_input = {
        (frontal_frames[row].tobytes(), *dataset.get_poses([row])[0]): real_frames[row] for row in row_numbers
    }

    def look_up_real_frames(images, target_pose):
        faces = images.round().astype(np.uint8).transpose(0, 2, 3, 1)
        frames = [frames_by_input[face.tobytes(), *pose] for face, pose in zip(faces, target_pose, strict=True)]
        return np.array(frames).transpose(0, 3, 1, 2)

    model = create_frontalizer(look_up_real_frames, range=(0, 255), needs=["target_pose"])
    with enter_temporary_directory(tmp_path_factory), skip_html_report():
        return load(evaluate(prepared, model=model, recognizers=[create_coarse_recognizer()], task="rotation"))


def test_rotation_gives_perfect_scores_to_real_photographs(oracle_result):
    probes = oracle_result.methods["coarse", "generated"]
    assert not probes.l1.any()
    assert probes.identity.tolist() == pytest.approx([1] * 96)
    assert probes.pose_error.equals(probes.real_pose_error)


def test_original_scoring_compares_frontal_image_with_target(prepared, oracle_result):
    probes = oracle_result.methods["coarse", "original"]
    assert probes.pose_error.mean() == pytest.approx(probes.yaw.abs().mean(), abs=5)
    dataset = PreparedDataset(prepared)
    row = dataset.index.path.tolist().index(probes.path.iloc[0])
    real_frame, frontal_frame = dataset.read_crops([row, dataset.index.target[row]]).astype(float)
    assert probes.l1.iloc[0] == pytest.approx(abs(real_frame - frontal_frame).mean() / 255)


@pytest.fixture(scope="module")
def render3d_result_directory(prepared, tmp_path_factory):
    with enter_temporary_directory(tmp_path_factory) as directory:
        run_command("evaluate", prepared, *ROTATION_OPTIONS, "--model", "render3d")
    return directory / "results"


def test_render3d_follows_pose_and_beats_frontal_image(render3d_result_directory):
    original_probes, generated_probes = load(render3d_result_directory).methods.values()
    assert generated_probes.pose_error.mean() < 15
    assert generated_probes.l1.mean() < 0.8 * original_probes.l1.mean()


def test_compare_tests_l1_of_rotation(render3d_result_directory):
    assert "Paired difference in L1" in run_command("compare", render3d_result_directory)


def test_rotation_rejects_model_that_only_frontalizes(prepared):
    assert "only frontal faces" in run_failing_command("evaluate", prepared, *ROTATION_OPTIONS, "--model", "warp3d")


def test_rotation_requires_model(prepared):
    assert "needs a --model" in run_failing_command("evaluate", prepared, *ROTATION_OPTIONS)
