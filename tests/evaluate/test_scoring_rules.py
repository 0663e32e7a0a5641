"""The rules of scoring: failed images, ties, fusion, data leakage and comparability with published figures."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.diagnostics import filter_by_severity
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset import protocol
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from m2fpa_bench.store.prepared import PreparedDataset
from tests.evaluate.support import find_diagnostics
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    GIVEN_LANDMARKS_OPTIONS,
    SMALL_TRAINING_OPTIONS,
    UNALIGNED_OPTIONS,
    create_coarse_recognizer,
    create_frontalizer,
    read_rank1_csv,
    run_command,
    run_failing_command,
    write_image,
    write_subjects_csv,
)

BLANK_IMAGE = np.full((64, 64, 3), 200, np.uint8)
PROBE_PATH = "0006/White/Normal/left4-1.jpg"


def get_genuine_scores(result):
    """Return each probe's similarity to its own gallery image, by scoring."""
    return {scoring: probes.genuine.to_numpy() for (_, scoring), probes in result.methods.items()}


def mirror_images(images):
    return images[..., ::-1]


def flip_images_vertically(images):
    return images[:, :, ::-1]


@pytest.mark.usefixtures("full_report")
def test_gallery_copies_score_100_with_fewer_subjects_than_rank(tmp_path):
    run_command("prepare", write_subjects_csv(tmp_path / "in"), *UNALIGNED_OPTIONS)
    run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--rank", 50)
    assert (read_rank1_csv("results").rank1 == 100).all()
    assert load("results").metric("rank50").value.tolist() == [100]


@pytest.mark.usefixtures("full_report")
@pytest.mark.parametrize(
    ("damage_file", "reason"),
    [
        (lambda path: write_image(path, BLANK_IMAGE), "blank image"),
        (lambda path: path.write_bytes(b""), "empty or not an image"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "truncated or damaged"),
        (Path.unlink, "missing file"),
    ],
)
def test_unreadable_probe_is_a_listed_miss(tmp_path, damage_file, reason):
    csv_path = write_subjects_csv(tmp_path / "in", ("a", "b"), probes=5)
    damage_file(tmp_path / "in/p0-2.png")
    assert reason in run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    output = run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS)
    assert all(text in output for text in (reason, "p0-2.png", "50.0 (1)"))
    assert read_rank1_csv("results")[["hits", "probes", "failed"]].sum().tolist() == [9, 10, 1]


def test_blank_gallery_image_stops_the_run(tmp_path):
    csv_path = write_subjects_csv(tmp_path / "in")
    write_image(tmp_path / "in/p1-0.png", BLANK_IMAGE)
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    assert "p1-0.png (blank image)" in run_failing_command("evaluate", *COARSE_RECOGNIZER_OPTIONS)


@pytest.mark.usefixtures("full_report")
@pytest.mark.parametrize("scale", [0.0, 0.3])
def test_constant_embedding_scores_zero(prepared, scale):
    recognizer = replace(
        create_coarse_recognizer(), network=lambda images: np.tile(scale * np.arange(77), (len(images), 1))
    )
    assert read_rank1_csv(evaluate(prepared, recognizers=[recognizer])).hits.sum() == 0


@pytest.mark.usefixtures("full_report")
def test_identity_frontalizer_changes_no_score_and_is_reported(prepared):
    model = create_frontalizer(lambda images: images, channels="bgr", range=(-1, 1))
    result = load(evaluate(prepared, model=model, recognizers=["demo-ir"]))
    original, generated, fused = (probes[["rank", "genuine"]].to_numpy() for probes in result.methods.values())
    assert (original == generated).all()
    assert (original == fused).all()
    assert find_diagnostics(result, Code.UNCHANGED_OUTPUTS)


def test_fused_score_is_mean_of_original_and_generated(prepared):
    model = create_frontalizer(lambda images: mirror_images(images) ** 3)
    scores = get_genuine_scores(load(evaluate(prepared, model=model, recognizers=[create_coarse_recognizer()])))
    assert not np.allclose(scores["original"], scores["generated"])
    assert np.allclose(scores["fused"], (scores["original"] + scores["generated"]) / 2, atol=1e-6)


def test_generated_scoring_frontalizes_the_gallery_too(prepared):
    result = load(
        evaluate(prepared, model=create_frontalizer(flip_images_vertically), recognizers=[create_coarse_recognizer()])
    )
    scores = get_genuine_scores(result)
    assert np.allclose(scores["generated"], scores["original"], atol=1e-5)


def test_generated_probe_scoring_keeps_the_original_gallery(prepared):
    model = create_frontalizer(lambda images: 1 - images)
    scores = get_genuine_scores(
        load(evaluate(prepared, model=model, recognizers=[create_coarse_recognizer()], real_gallery=True))
    )
    assert scores["generated"] == pytest.approx(scores["original"], abs=1e-5)
    assert scores["generated-probe"] == pytest.approx(-scores["original"], abs=1e-5)


def test_image_metrics_match_direct_computation(prepared):
    result = load(
        evaluate(prepared, model=create_frontalizer(flip_images_vertically), recognizers=[create_coarse_recognizer()])
    )
    prepared_set = PreparedDataset(prepared)
    index = prepared_set.index
    generated_probes = result.methods["coarse", "generated"]
    rows = index.reset_index().set_index("path").loc[generated_probes.path]
    inputs = prepared_set.read_crops(rows["index"]).astype(float) / 255
    targets = prepared_set.read_crops(rows.target).astype(float) / 255
    target_embeddings = create_coarse_recognizer().network(targets.transpose(0, 3, 1, 2))
    for scoring, faces in (("original", inputs), ("generated", inputs[:, ::-1])):
        embeddings = create_coarse_recognizer().network(faces.transpose(0, 3, 1, 2))
        norm_products = np.linalg.norm(embeddings, axis=1) * np.linalg.norm(target_embeddings, axis=1)
        cosines = (embeddings * target_embeddings).sum(axis=1) / norm_products
        probes = result.methods["coarse", scoring]
        assert probes.identity.to_numpy() == pytest.approx(cosines, abs=1e-5)
        assert probes.l1.to_numpy() == pytest.approx(abs(faces - targets).mean(axis=(1, 2, 3)), abs=1e-5)
    mean_face = prepared_set.read_crops(index.target[index.split == "train"].unique()).mean(axis=0).round() / 255
    mean_face_errors = abs(mean_face - targets).mean(axis=(1, 2, 3))
    assert generated_probes.l1_mean_face.to_numpy() == pytest.approx(mean_face_errors, abs=1e-5)


def test_frontalizer_receives_the_pose_and_landmarks_that_it_needs(prepared):
    yaws = []
    nose_offsets = []

    def record_conditions(images, pose, landmarks):
        yaws.extend(pose[:, 1])
        nose_offsets.extend(landmarks[:, 2, 0] - landmarks[:, :2, 0].mean(axis=1))
        return images

    model = create_frontalizer(record_conditions, size=128, needs=["pose", "landmarks"])
    evaluate(prepared, model=model, recognizers=[create_coarse_recognizer()])
    assert set(yaws) == set(range(-90, 91, 15))
    assert np.corrcoef(np.sin(np.radians(yaws)), nose_offsets)[0, 1] > 0.9
    assert 10 < max(nose_offsets) < 30


def test_model_trained_on_test_subject_is_rejected(prepared):
    with pytest.raises(UserError, match="synthetic-0/0006"):
        evaluate(prepared, recognizers=[replace(create_coarse_recognizer(), trained_on=["Synthetic-0/6"])])


def test_same_subject_id_in_other_dataset_is_allowed_and_recorded(prepared):
    recognizer = replace(create_coarse_recognizer(), trained_on=["synthetic-1/0006", "m2fpa/0006"])
    (record,) = load(evaluate(prepared, recognizers=[recognizer])).summary.recognizers
    assert "1 subjects of m2fpa" in record.trained_on


def test_undeclared_training_data_is_recorded_as_unknown(prepared):
    (record,) = load(evaluate(prepared, recognizers=[create_coarse_recognizer()])).summary.recognizers
    assert record.trained_on == "unknown"


def test_probe_that_copies_gallery_image_is_reported(release_copy):
    gallery_path = "0005/White/Normal/above4-7.jpg"
    shutil.copyfile(release_copy / gallery_path, release_copy / PROBE_PATH)
    run_command("prepare", release_copy, *GIVEN_LANDMARKS_OPTIONS)
    (note,) = find_diagnostics(load(evaluate(recognizers=[create_coarse_recognizer()])), Code.GALLERY_COPIES_SCORED)
    assert note.parameters["examples"] == [f"{PROBE_PATH} (of {gallery_path})"]


def test_training_photograph_under_test_name_is_rejected(release_copy, checkpoint):
    shutil.copyfile(release_copy / "0001/White/Normal/left4-2.jpg", release_copy / PROBE_PATH)
    run_command("prepare", release_copy, *UNALIGNED_OPTIONS)
    run_command("export", "--model", checkpoint, "--out", "g.onnx")
    run_command(
        "train", checkpoint.parent.parent / "prepared", *SMALL_TRAINING_OPTIONS, "--steps", 1, "--start", checkpoint
    )
    for model in (checkpoint, "g.onnx", "run/ckpt.pt"):
        for _ in range(2):  # The second time, the model's description comes from the cache.
            assert PROBE_PATH in run_failing_command("evaluate", "--recognizer", "demo-ir", "--model", model)


@pytest.fixture(scope="module")
def unlabelled_release(release, tmp_path_factory):
    """A copy of the synthetic release that passes for M2FPA itself."""
    directory = shutil.copytree(release, tmp_path_factory.mktemp("unlabelled") / "faces")
    (directory / "synthetic.json").unlink()
    return directory


@pytest.fixture(scope="module")
def full_size_prepared(unlabelled_release):
    output_directory = unlabelled_release.parent / "prepared"
    run_command("prepare", unlabelled_release, "--landmarks", "given", "--parser", "given", "--out", output_directory)
    return output_directory


@pytest.fixture
def small_m2fpa_protocol(monkeypatch):
    """Make the protocol expect counts at which the release has all of pitch 0, and nothing of the other pitches."""
    protocols = dict(protocol.load_builtin_protocols())
    expected_counts = protocol.ExpectedCounts(gallery=4, probes=448, probes_per_pose=8)
    protocols["m2fpa"] = protocols["m2fpa"].model_copy(update={"expected": expected_counts})
    monkeypatch.setattr(protocol, "load_builtin_protocols", lambda: protocols)


@pytest.mark.usefixtures("small_m2fpa_protocol")
@pytest.mark.parametrize(
    ("prepare_options", "code", "parameters"),
    [
        (GIVEN_LANDMARKS_OPTIONS, Code.SMALL_CROPS, {"size": 64, "expected": 128}),
        (("--landmarks", "none", "--parser", "none"), Code.UNALIGNED_FACES, {}),
    ],
)
def test_nonstandard_crops_are_not_comparable(unlabelled_release, prepare_options, code, parameters):
    run_command("prepare", unlabelled_release, *prepare_options)
    summary = load(evaluate(recognizers=[create_coarse_recognizer()])).summary
    assert not summary.is_comparable(0)
    first_departure = filter_by_severity(summary.diagnostics, Severity.DEPARTURE)[0]
    assert first_departure.has_code(code)
    assert first_departure.parameters == parameters


@pytest.mark.usefixtures("small_m2fpa_protocol")
def test_complete_pitch_stays_comparable_and_gets_published_rows(full_size_prepared):
    summary = load(evaluate(full_size_prepared, recognizers=[replace(create_coarse_recognizer(), name="ir50")])).summary
    assert not summary.is_comparable()
    assert summary.comparable_pitches == [0]
    assert "55.8" in compare(["results"]).format_text()


@pytest.mark.usefixtures("small_m2fpa_protocol")
def test_other_gallery_light_makes_no_pitch_comparable(full_size_prepared):
    result = load(evaluate(full_size_prepared, recognizers=[create_coarse_recognizer()], gallery_light="left"))
    assert result.summary.comparable_pitches == []


@pytest.mark.usefixtures("full_report")
@pytest.mark.parametrize(("faces", "has_faces"), [(None, False), (True, True)])
def test_report_shows_real_faces_only_on_request(full_size_prepared, faces, has_faces):
    result = load(evaluate(full_size_prepared, recognizers=[create_coarse_recognizer()], faces=faces))
    assert bool(result.pictures) == has_faces
    assert ("data:image/jpeg" in Path("results/report.html").read_text()) == has_faces
