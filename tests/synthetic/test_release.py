from contextlib import chdir

import numpy as np
import pytest

from m2fpa_bench.core.images import read_image
from m2fpa_bench.dataset import labels
from m2fpa_bench.dataset.inspect import inspect
from m2fpa_bench.dataset.pose import Pose, compute_camera_axes
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.synthetic import raster
from m2fpa_bench.synthetic.demo import create_small_prepared_set
from m2fpa_bench.synthetic.paint import build_textured_mesh
from m2fpa_bench.synthetic.person import Expression, Person
from m2fpa_bench.synthetic.render import RasterizedMesh
from tests.support import run_command, run_failing_command

FEATURES_CHANNEL = 2


@pytest.fixture(scope="module")
def complete_release(tmp_path_factory):
    """Every image of one subject."""
    directory = tmp_path_factory.mktemp("complete") / "faces"
    run_command("synth", directory, "--subjects", 1, "--size", 80, "--workers", 1)
    return directory


def test_synth_renders_all_m2fpa_images_of_subject(complete_release):
    expected_counts = {"images": 1736, "subjects": 1, "training images": 0, "gallery images": 1, "probes": 1568}
    assert inspect(complete_release).counts == expected_counts


def test_synth_writes_all_protocol_lists(complete_release):
    assert len(list((complete_release / "M2FPA_test_protocol").iterdir())) == 31


def test_synth_image_is_independent_of_selection(complete_release, release):
    relative_path = "0001/White/Normal/left4-3.jpg"
    assert (complete_release / relative_path).read_bytes() == (release / relative_path).read_bytes()


def test_synth_rejects_directory_of_other_seed(complete_release):
    assert "other settings" in run_failing_command(
        "synth", complete_release, "--subjects", 1, "--size", 80, "--seed", 1
    )


def test_negative_yaw_points_nose_to_image_left():
    image_right, _, _ = compute_camera_axes(Pose(0, -45))
    assert image_right @ (0, 0, 1) < 0


def test_positive_pitch_puts_camera_above_head():
    _, _, to_camera = compute_camera_axes(Pose(30, 0))
    assert to_camera @ (0, 1, 0) > 0


def test_profile_hides_far_eye():
    mesh, _ = build_textured_mesh(Person.from_seed(0, 2), Expression(), 256)

    def sample_eye_texture_columns(yaw):
        """Return the texture's u at each visible pixel of an eye. One eye lies on each side of u = 128."""
        rasterized_mesh = RasterizedMesh(mesh, Pose(0, yaw), np.array([[0.5, 0, 80], [0, 0.5, 80]]), 160)
        texture_columns = rasterized_mesh._geometry_buffer[raster.TEXTURE_U_PLANE, ::2, ::2]
        return texture_columns[rasterized_mesh.render_labels() == labels.EYE]

    left_profile_columns = sample_eye_texture_columns(-90)
    assert left_profile_columns.size > 5
    assert (left_profile_columns > 128).all()
    assert (sample_eye_texture_columns(90) <= 128).all()


def test_eye_and_nose_landmarks_lie_on_feature_mask(prepared):
    dataset = PreparedDataset(prepared)
    for row_index in dataset.index.index[dataset.index.mask_slot >= 0]:
        x, y = np.round(dataset.index.points[row_index].reshape(5, 2)[:3]).astype(int).T
        assert (dataset.read_masks([row_index])[0][y, x].argmax(axis=1) == FEATURES_CHANNEL).all()


@pytest.fixture(scope="module")
def thirty_subject_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("thirty_subjects")
    return PreparedDataset(
        create_small_prepared_set(
            directory, seed=5, subject_count=30, test_subject_count=30, scene_count=1, pitches=[0.0]
        )
    )


@pytest.mark.parametrize("region", [np.s_[:, :, :], np.s_[:, -24:-20, :2]], ids=["whole crop", "background"])
def test_mean_color_does_not_identify_subject(thirty_subject_dataset, region):
    split = thirty_subject_dataset.create_split(thirty_subject_dataset.resolve_protocol())
    gallery_colors = thirty_subject_dataset.read_crops(split.gallery.index)[region].mean(axis=(1, 2))
    probe_colors = thirty_subject_dataset.read_crops(split.probes.index)[region].mean(axis=(1, 2))
    nearest_indices = np.linalg.norm(probe_colors[:, None] - gallery_colors, axis=2).argmin(axis=1)
    rank1_rate = (split.gallery.subject.to_numpy()[nearest_indices] == split.probes.subject).mean()
    assert rank1_rate < 0.2


@pytest.fixture(scope="module")
def demo_result_and_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    with chdir(directory):
        return directory / "demo/results", run_command("demo", "--seed", 11)


@pytest.mark.slow
def test_demo_prints_chance_level_and_next_steps(demo_result_and_output):
    _, output = demo_result_and_output
    for phrase in ("chance: 2.1%", "synthetic", "report.html", "m2fpa-bench prepare"):
        assert phrase in output


@pytest.mark.slow
def test_demo_shows_gain_of_frontalization_in_profile(demo_result_and_output):
    result_directory, _ = demo_result_and_output
    rows = load(result_directory).metric("rank1", "pose").query("pitch == 0")
    rates = rows.set_index(["recognizer", "scoring", "yaw"]).value
    for recognizer in ("demo-lightcnn", "demo-ir"):
        assert rates[recognizer, "original", 15] >= 95
        assert rates[recognizer, "original", 90] < 70
        assert rates[recognizer, "fused", 90] - rates[recognizer, "original", 90] >= 16


@pytest.mark.slow
def test_demo_writes_sheet_of_faces(demo_result_and_output):
    result_directory, _ = demo_result_and_output
    assert read_image(result_directory / "faces.jpg").shape == (730, 930, 3)
