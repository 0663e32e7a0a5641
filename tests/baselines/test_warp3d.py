"""`warp3d` and `warp3d-net` on real photographs, and the frontality check that they must pass."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from m2fpa_bench.baselines import shipped
from m2fpa_bench.baselines.train import train
from m2fpa_bench.baselines.warp3d.network import MAX_LOG_GAIN, MAX_RETOUCH
from m2fpa_bench.core import frame
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.image_arrays import resize_square_image
from m2fpa_bench.core.images import read_image
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.prepare.dataset import FrontalPairs
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import collapse_whitespace, create_coarse_recognizer, create_frontalizer, run_command


@pytest.fixture(scope="module", params=["warp3d", "warp3d-net"])
def run_model(request):
    return create_runner(load_model(request.param, Frontalizer), Engine())


def load_faces(prepared_directory, yaw):
    """Return the frames, poses and landmarks of the first six faces at `yaw`."""
    prepared = PreparedDataset(prepared_directory)
    rows = prepared.index.index[prepared.index.yaw == yaw][:6]
    return prepared.read_crops(rows), prepared.get_poses(rows), prepared.get_landmarks(rows)


def find_frontality_warnings(result):
    return [diagnostic for diagnostic in result.summary.diagnostics if diagnostic.has_code(Code.NOT_FRONTAL)]


def test_frontal_faces_are_unchanged(london, run_model):
    frames, pose, landmarks = load_faces(london, yaw=0)
    assert np.array_equal(run_model(frames, pose=pose, landmarks=landmarks), frames)


def test_mirrored_profiles_give_mirrored_faces(london, run_model):
    frames, pose, landmarks = load_faces(london, yaw=90)
    faces = run_model(frames, pose=pose, landmarks=landmarks)
    mirrored_pose = pose * np.array([1, -1], np.float32)
    mirrored_landmarks = (landmarks[:, frame.MIRRORED_LANDMARK_ORDER] * (-1, 1) + (127, 0)).astype(np.float32)
    mirrored_faces = run_model(frames[:, :, ::-1].copy(), pose=mirrored_pose, landmarks=mirrored_landmarks)
    assert abs(mirrored_faces[:, :, ::-1].astype(int) - faces).max() <= 2


def test_larger_frames_give_same_faces(london, run_model):
    frames, pose, landmarks = load_faces(london, yaw=90)
    faces = run_model(frames, pose=pose, landmarks=landmarks)
    large_faces = run_model(frames.repeat(2, axis=1).repeat(2, axis=2), pose=pose, landmarks=2 * landmarks + 0.5)
    downscaled_faces = np.array([resize_square_image(face, 128) for face in large_faces], int)
    assert abs(downscaled_faces - faces).mean() < 2.5


@pytest.mark.parametrize("yaw", [-90, 45])
def test_background_does_not_leak_into_face(london, run_model, yaw):
    frames, pose, landmarks = load_faces(london, yaw)
    faces = run_model(frames, pose=pose, landmarks=landmarks)
    corner_ahead_of_face = frames[:, :40, -3:] if yaw > 0 else frames[:, :40, :3]
    background_colours = corner_ahead_of_face.mean(axis=(1, 2), keepdims=True)
    colour_distances = abs(faces[:, 28:108, 48:80] - background_colours).max(axis=3)
    assert (colour_distances < 12).mean() < 0.01


def test_shipped_checkpoint_is_small_and_has_no_mean_face():
    assert torch.load(shipped.WARP3D_NET_PATH)["mean_face"] is None
    assert shipped.WARP3D_NET_PATH.stat().st_size < 8_000_000


@pytest.mark.parametrize(("dataset", "test_subject_modulus"), [("london", 3), ("pointing04", 2)])
def test_shipped_network_was_not_trained_on_test_subjects(dataset, test_subject_modulus):
    subjects = torch.load(shipped.WARP3D_NET_PATH)["trained_on"]
    subject_numbers = [int(name.removeprefix(f"{dataset}/")) for name in subjects if name.startswith(f"{dataset}/")]
    assert all(number % test_subject_modulus != 0 for number in subject_numbers)


def test_shipped_network_draws_no_face_on_blank_input():
    network = load_model("warp3d-net", Frontalizer).network
    template = torch.tensor(frame.get_landmark_template()[None]).float()
    faces = network(torch.zeros(1, 3, 128, 128), torch.tensor([[0.0, 90]]), template)
    assert faces[..., 45:100, 42:86].abs().max() <= np.expm1(MAX_LOG_GAIN) + MAX_RETOUCH


@pytest.fixture(scope="module")
def run_without_covers(prepared, tmp_path_factory):
    """A directory with a one-step `run` and its `stored.pt`, as a release without the setting `covers` wrote them."""
    directory = tmp_path_factory.mktemp("without-covers")
    options = {"identity": ["demo-ir"], "batch_size": 2, "settings": {"covers": False}, "precision": "float32"}
    checkpoint_path = train(prepared, directory / "run", method="warp3d-net", steps=1, **options)
    record_path = directory / "run/run.json"
    record = json.loads(record_path.read_text())
    del record["settings"]["covers"]
    record_path.write_text(json.dumps(record))
    contents = torch.load(checkpoint_path)
    del contents["arguments"]["covers"]
    assert contents["state_dict"]["retouch.last.weight"].shape == (4, 32, 3, 3)
    torch.save(contents, directory / "stored.pt")
    return directory


def test_run_without_covers_setting_continues(prepared, run_without_covers):
    checkpoint_path = train(prepared, run_without_covers / "run", steps=2)
    assert torch.load(checkpoint_path)["training"]["steps"] == 2


def test_checkpoint_without_covers_argument_evaluates(prepared, run_without_covers):
    result = load(
        evaluate(prepared, model=run_without_covers / "stored.pt", recognizers=[create_coarse_recognizer()], sample=1)
    )
    assert "generated" in set(result.probes.scoring)


@pytest.mark.slow
def test_profile_inside_frontal_outline_is_flagged_but_warp_is_not(london, weights_directory):
    mean_face = FrontalPairs(london, protocol="london-split").compute_mean_face().transpose(2, 0, 1) / 255
    y, x = np.mgrid[:128, :128]
    is_inside_face = np.hypot((x - 64) / 42, (y - 66) / 58) < 1
    outline_model = create_frontalizer(lambda images: np.where(is_inside_face, images, mean_face), size=128)
    options = {"protocol": "london-split", "recognizers": [create_coarse_recognizer()]}
    outline_result = load(evaluate(london, "outline", model=outline_model, **options))
    warp_result = load(evaluate(london, "warp", model="warp3d", **options))
    assert find_frontality_warnings(outline_result)
    assert not warp_result.summary.warnings
    assert set(warp_result.frontality.images_of) == {"frontal", "input", "generated"}

    run_command("report", "outline")
    reports = [Path("outline", name).read_text() for name in ("tables.txt", "report.html", "paper/rank1-pitch0.tex")]
    reports.append(run_command("compare", "warp", "outline"))
    for report in reports:
        assert "mine does not make profiles frontal" in collapse_whitespace(report)


def test_unchanged_profiles_are_flagged_by_estimated_yaw_without_detector(prepared):
    result = load(
        evaluate(
            prepared,
            model=create_frontalizer(lambda images: images),
            recognizers=[create_coarse_recognizer()],
            sample=2,
        )
    )
    assert "estimated yaw" in find_frontality_warnings(result)[0].parameters["measure"]


def test_demo_frontalizer_is_not_flagged_without_detector(prepared):
    result = load(evaluate(prepared, model="demo-frontalizer", recognizers=[create_coarse_recognizer()], sample=2))
    assert not result.summary.warnings


def test_frontalize_has_default_model(weights_directory, find_photograph):
    run_command("frontalize", find_photograph(2, 0, 60), "--out", "faces", "--size", 256)
    assert read_image(next(Path("faces").glob("*.png"))).shape == (256, 256, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_name", "min_rank1_at_45", "min_rank1_at_90", "max_template_distance"),
    [("warp3d", 97, 70, 5), ("warp3d-net", 99, 80, 4)],
)
def test_london_split_figures_reach_minimums(
    shared_data_directory, sface_options, model_name, min_rank1_at_45, min_rank1_at_90, max_template_distance
):
    run_command(
        "prepare",
        shared_data_directory / "data/london",
        "--parser",
        "none",
        "--protocol",
        "london-split",
        "--split",
        "test",
    )
    run_command("evaluate", "--protocol", "london-split", *sface_options, "--model", model_name)
    result = load("results")
    rank1_at_45, rank1_at_90 = result.metric("rank1", "yaw").query("scoring == 'generated'").value
    assert rank1_at_45 >= min_rank1_at_45
    assert rank1_at_90 >= min_rank1_at_90
    profile_frontality = result.frontality.query("images_of == 'generated' and yaw == 90")
    assert profile_frontality.template_distance.item() <= max_template_distance
    if model_name == "warp3d-net":
        assert result.metric("l1").value.iloc[1] < 0.09
