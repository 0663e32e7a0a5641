"""HPEN and the method of Ferrari et al.: the head's fit, the landmark cache, and their faces on real photographs."""

from unittest.mock import Mock, patch

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.baselines.morphable.camera import Camera, compute_pose_rotation, estimate_camera
from m2fpa_bench.baselines.morphable.fit import fit_mode_coefficients
from m2fpa_bench.baselines.morphable.image_operations import inpaint_laplace
from m2fpa_bench.baselines.morphable.landmarks import CachedFaceMesh, FaceMesh, MeshDetection
from m2fpa_bench.core.images import read_image
from m2fpa_bench.dataset.pose import Pose
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.prepare.frontalize import frontalize
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import run_command, run_failing_command


@given(st.floats(-50, 50), st.floats(-80, 80), st.floats(1, 9), st.integers(0, 99))
def test_fit_recovers_camera_and_coefficients(pitch, yaw, scale, seed):
    rng = np.random.default_rng(seed)
    model_points = rng.normal(size=(68, 3)) * (4, 4, 2)
    modes = rng.normal(size=(5, 68, 3))
    expected_coefficients = rng.normal(size=5)
    true_camera = Camera(scale, compute_pose_rotation(Pose(pitch, yaw)), np.array([60.0, 70, 0]))

    camera = estimate_camera(model_points, true_camera.project_points(model_points)[:, :2])
    assert (*camera.pose, camera.scale) == pytest.approx((pitch, yaw, scale), abs=1e-6)

    image_points = true_camera.project_points(model_points + np.tensordot(expected_coefficients, modes, 1))[:, :2]
    coefficients = fit_mode_coefficients(camera, model_points, modes, image_points, penalty=0)
    assert coefficients == pytest.approx(expected_coefficients, abs=1e-5)


def test_inpaint_laplace_continues_gradient_across_hole():
    gradient_image = np.tile(np.arange(128, dtype=np.float32)[:, None], (128, 1, 3))
    known_mask = np.ones((128, 128), np.float32)
    known_mask[40:80, 30:90] = 0
    inpainted_image = inpaint_laplace(gradient_image * known_mask[..., None], known_mask)
    assert abs(inpainted_image - gradient_image)[8:-8, 8:-8].max() < 0.5


def test_cached_face_mesh_keeps_newest_stored_detections():
    face_mesh = Mock()
    face_mesh.detect_landmarks.side_effect = lambda image: MeshDetection(np.zeros((68, 2)), float(image.max()))
    cached_face_mesh = CachedFaceMesh(face_mesh, capacity=2)
    images = [np.full((8, 8, 3), value, np.uint8) for value in range(5)]
    for image in images:
        cached_face_mesh.detect_landmarks(image, should_store=True)
    face_mesh.detect_landmarks.reset_mock()

    detections = [cached_face_mesh.detect_landmarks(image.copy(), should_store=False) for image in images]
    assert [detection.face_logit for detection in detections] == [0, 1, 2, 3, 4]
    assert [call.args[0].max() for call in face_mesh.detect_landmarks.call_args_list] == [0, 1, 2]


def test_evaluate_names_missing_head_files(prepared):
    message = run_failing_command("evaluate", prepared, "--model", "hpen", "--recognizer", "demo-ir")
    assert "weights fetch ict" in message
    assert "weights fetch facemesh" in message


def load_neutral_faces(prepared_directory, yaw, count=6):
    """Return the frames and the landmarks of the first `count` neutral faces at `yaw`."""
    prepared = PreparedDataset(prepared_directory)
    rows = prepared.index.query(f"yaw == {yaw} and expression == 'neutral'").index[:count]
    return prepared.read_crops(rows), prepared.get_landmarks(rows)


def frontalize_frames(model, frames, landmarks):
    return create_runner(model, Engine())(frames, landmarks=landmarks).astype(float)


@pytest.mark.parametrize("model_name", ["hpen", "ferrari"])
def test_frontalizer_reuses_landmarks_from_its_check(london, head_model_files, model_name):
    model = load_model(model_name, Frontalizer)
    frames, landmarks = load_neutral_faces(london, yaw=45, count=1)
    expected_faces = frontalize_frames(model, frames, landmarks)
    with patch.object(FaceMesh, "detect_landmarks", autospec=True, side_effect=FaceMesh.detect_landmarks) as detector:
        assert model.check(frames, landmarks) == [""]
        faces = frontalize_frames(model, frames, landmarks)
    assert detector.call_count == 1
    assert np.array_equal(faces, expected_faces)


def test_hpen_barely_changes_frontal_faces(london, head_model_files):
    frames, landmarks = load_neutral_faces(london, yaw=0)
    faces = frontalize_frames(load_model("hpen", Frontalizer), frames, landmarks)
    assert abs(faces - frames).mean() < 2


def test_hpen_does_not_mirror_moles(london, head_model_files):
    frames, landmarks = load_neutral_faces(london, yaw=45)
    marked_frames = frames.copy()
    for marked_frame, (eye_x, eye_y) in zip(marked_frames, landmarks[:, 0], strict=True):
        near_cheek = (round(eye_x) - 10, round(eye_y) + 22)
        cv2.circle(marked_frame, near_cheek, radius=2, color=(0, 0, 255), thickness=cv2.FILLED)
    model = load_model("hpen", Frontalizer)
    changes = frontalize_frames(model, marked_frames, landmarks) - frontalize_frames(model, frames, landmarks)
    is_blue_mark = changes[..., 2] - changes[..., 0] > 60
    near_half, far_half = np.split(is_blue_mark, 2, axis=2)
    assert near_half.any(axis=(1, 2)).all()
    assert not far_half.any()


@pytest.mark.slow
@pytest.mark.parametrize(("model_name", "min_identity"), [("hpen", 0.58), ("ferrari", 0.5)])
def test_half_profiles_are_recognized_and_full_profiles_fail(london, sface_options, model_name, min_identity):
    output = run_command("evaluate", london, "--protocol", "london-split", "--model", model_name, *sface_options)
    assert "m2fpa-bench's implementation" in output
    probes = load("results").methods["sface", "generated"]
    half_profiles = probes[(probes.yaw.abs() == 45) & (probes.expression == "neutral")]
    assert half_profiles.hit.all()
    assert half_profiles.identity.mean() > min_identity
    assert probes.failure[probes.yaw.abs() == 90].str.contains("cannot be trusted").mean() > 0.8


@pytest.mark.slow
def test_frontalize_reports_which_photograph_failed(shared_data_directory, head_model_files):
    half_profile_path = next(shared_data_directory.glob("data/london/neutral_left_3quarter/*.jpg"))
    profile_path = next(shared_data_directory.glob("data/london/neutral_left_profile/*.jpg"))
    outcome = frontalize([half_profile_path, profile_path], "hpen", size=256)
    assert read_image(outcome.output_paths[half_profile_path]).shape == (256, 256, 3)
    assert "cannot be trusted" in outcome.failure_reasons[profile_path]
