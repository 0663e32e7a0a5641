"""Copies of training photographs are refused, other photographs are not, and checkpoints show no photograph.

A signature is a perceptual hash of a photograph, which a checkpoint stores for each one that it was trained on.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.inference.leaks import validate_photos_unseen
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.onnx_export import export_to_onnx
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.store.signatures import HASH_BITS, MAX_HAMMING_DISTANCE, compute_hamming_distances, compute_signatures
from m2fpa_bench.training.data import MIN_MEAN_FACE_SUBJECTS, DatasetPart, TrainingData
from tests.support import (
    MINIMAL_TRAINING_OPTIONS,
    REPOSITORY_ROOT,
    UNALIGNED_OPTIONS,
    collapse_whitespace,
    run_command,
    run_failing_command,
    write_random_image,
)

RECOGNIZER_TRAINING = ("--method", "recognizer", "--recognizer", "demo-ir", "--batch-size", 2)
LANDMARK_COLUMNS = [f"{axis}{number}" for number in range(1, 6) for axis in "xy"]
PHOTO_COUNT = 12


def read_source_table(release, prepared, split):
    """Return the paths, subjects and source landmarks of 3 photographs per synthetic subject in `split`."""
    rows = PreparedDataset(prepared).index.query("split == @split and yaw in (-45, 0, 30) and light == 'above'")
    landmarks = []
    for points, placement in zip(rows.points, rows.placement, strict=True):
        matrix = placement[:6].reshape(2, 3)
        landmarks.append(np.linalg.solve(matrix[:, :2], (points.reshape(5, 2) - matrix[:, 2]).T).T.ravel())
    table = pd.DataFrame({"path": [release / path for path in rows.path], "subject": rows.subject, "yaw": rows.yaw})
    table[LANDMARK_COLUMNS] = landmarks
    assert len(table) == PHOTO_COUNT
    return table


def write_copies(table, directory, suffix=".jpg", quality=75, scale=1.0, mirrored=False):
    """Re-encode the photographs of `table` under other subject names, with landmark jitter. Return their table."""
    directory.mkdir(parents=True)
    copies = table.assign(path=[directory / f"{index}{suffix}" for index in table.index], subject="x" + table.subject)
    for source_path, copy_path in zip(table.path, copies.path, strict=True):
        image = Image.open(source_path)
        image = image.resize((round(scale * image.width), round(scale * image.height)))
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image
        image.save(copy_path, quality=quality)
    points = table[LANDMARK_COLUMNS].to_numpy().reshape(-1, 5, 2)
    points = scale * (points + 0.5 + np.random.default_rng(0).normal(0, 0.5, points.shape)) - 0.5
    if mirrored:
        points = (points * (-1, 1) + (image.width - 1, 0))[:, [1, 0, 2, 4, 3]]
    copies[LANDMARK_COLUMNS] = points.reshape(-1, 10)
    return copies


def prepare_table(table, output_directory, size=64, role=None):
    """Prepare the photographs of `table`. Without a `role`, frontal ones are the gallery and the others probes."""
    roles = role or np.where(table.yaw == 0, "gallery", "probe")
    csv_path = output_directory.with_suffix(".csv")
    table.assign(role=roles).to_csv(csv_path, index=False)
    run_command("prepare", csv_path, "--parser", "none", "--size", size, "--workers", 1, "--out", output_directory)
    return output_directory


def assert_refused_as_leak(model_path, test_set):
    message = collapse_whitespace(run_failing_command("evaluate", test_set, "--recognizer", model_path))
    assert f"trained on {PHOTO_COUNT} of the test photographs" in message


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("leaks")


@pytest.fixture(scope="module")
def training_table(release, prepared):
    return read_source_table(release, prepared, "train")


@pytest.fixture(scope="module")
def training_set(training_table, module_directory):
    return prepare_table(training_table, module_directory / "training", role="train")


@pytest.fixture(scope="module")
def unrelated_table(release, prepared):
    return read_source_table(release, prepared, "test")


@pytest.fixture(scope="module")
def unrelated_set(unrelated_table, module_directory):
    return prepare_table(unrelated_table, module_directory / "unrelated", role="train")


@pytest.fixture(scope="module")
def copied_set(training_table, module_directory):
    return prepare_table(write_copies(training_table, module_directory / "copies"), module_directory / "copied")


@pytest.fixture(scope="module")
def recognizer_path(training_set, module_directory):
    run_command("train", training_set, *RECOGNIZER_TRAINING, "--steps", 1, "--out", module_directory / "run")
    return module_directory / "run/ckpt.pt"


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"quality": 60}, 64),
        ({"suffix": ".png"}, 128),
        ({"suffix": ".webp", "quality": 90}, 64),
        ({"scale": 0.8, "quality": 90}, 64),
        ({"scale": 2.0, "mirrored": True}, 256),
    ],
)
def test_evaluate_refuses_copies_of_training_photographs(training_table, recognizer_path, tmp_path, options, size):
    copies = write_copies(training_table, tmp_path / "copies", **options)
    assert_refused_as_leak(recognizer_path, prepare_table(copies, tmp_path / "test", size))


def test_evaluate_accepts_other_subjects(unrelated_table, recognizer_path, tmp_path):
    run_command("evaluate", prepare_table(unrelated_table, tmp_path / "test"), "--recognizer", recognizer_path)
    assert len(pd.read_parquet("results/probes.parquet")) == 8


def test_cached_model_description_keeps_signatures(recognizer_path, copied_set):
    for _ in range(2):
        assert_refused_as_leak(recognizer_path, copied_set)


def test_onnx_export_keeps_signatures(recognizer_path, copied_set):
    Path("model.onnx").write_bytes(export_to_onnx(load_model(recognizer_path, Recognizer)))
    assert_refused_as_leak("model.onnx", copied_set)


def test_continued_run_keeps_signatures_of_deleted_start_checkpoint(recognizer_path, unrelated_set, copied_set):
    shutil.copyfile(recognizer_path, "start.pt")
    run_command("train", unrelated_set, *RECOGNIZER_TRAINING, "--steps", 1, "--start", "start.pt")
    Path("start.pt").unlink()
    run_command("train", unrelated_set, "--steps", 2)
    assert len(torch.load("run/ckpt.pt")["trained_signatures"]) == 2 * PHOTO_COUNT
    assert_refused_as_leak("run/ckpt.pt", copied_set)


def test_frontalizer_inherits_signatures_of_identity_recognizer(recognizer_path, unrelated_set, copied_set):
    options = ("--preset", "small", "--without", "adv2", "--batch-size", 2, "--steps", 1)
    options += ("--set", "width=2", "--set", "critic_width=1")
    run_command("train", unrelated_set, *options, "--identity", recognizer_path)
    message = collapse_whitespace(
        run_failing_command("evaluate", copied_set, "--model", "run/ckpt.pt", "--recognizer", "demo-ir")
    )
    assert f"trained on {PHOTO_COUNT} of the test photographs" in message


def test_validate_refuses_copies_of_training_photographs(training_set, training_table, tmp_path):
    one_subject = training_table[training_table.subject == training_table.subject.iloc[0]]
    table = pd.concat([one_subject, write_copies(one_subject, tmp_path / "copies")])
    prepared = prepare_table(table, tmp_path / "duplicated", role="train")
    message = collapse_whitespace(
        run_failing_command("train", prepared, *MINIMAL_TRAINING_OPTIONS, "--steps", 1, "--validate", 1)
    )
    assert "The model was trained on 3 of the validation photographs" in message


def test_validate_refuses_copies_that_start_checkpoint_was_trained_on(recognizer_path, training_table, tmp_path):
    prepared = prepare_table(write_copies(training_table, tmp_path / "copies"), tmp_path / "copied", role="train")
    options = ("--steps", 1, "--validate", 2, "--start", recognizer_path)
    assert "on 6 of the validation photographs" in collapse_whitespace(
        run_failing_command("train", prepared, *RECOGNIZER_TRAINING, *options)
    )


def test_continued_run_without_signatures_gains_them_with_held_out_photographs(training_set, copied_set):
    run_command("train", training_set, *RECOGNIZER_TRAINING, "--steps", 1, "--validate", 2, "--validate-every", 1)
    state = torch.load("run/state.pt")
    del state["trained_signatures"]
    del state["candidates"][1]["trained_signatures"]
    state["scores"][0]["margin"] = 2.0  # The maximum, so the candidate of step 1 stays the best.
    torch.save(state, "run/state.pt")
    Path("run/best.pt").unlink()
    run_command("train", training_set, "--steps", 2)
    assert torch.load("run/best.pt")["training"]["steps"] == 1
    assert_refused_as_leak("run/best.pt", copied_set)


def test_checkpoint_without_signatures_keeps_exact_check(recognizer_path, training_table, copied_set, tmp_path):
    contents = torch.load(recognizer_path)
    del contents["trained_signatures"]
    torch.save(contents, "old.pt")
    renamed_set = prepare_table(training_table.assign(subject="x" + training_table.subject), tmp_path / "renamed")
    assert_refused_as_leak("old.pt", renamed_set)
    run_command("evaluate", copied_set, "--recognizer", "old.pt")


@pytest.mark.parametrize("format_number", [1, 2, 3])
def test_signatures_need_prepared_format_3(format_number):
    prepared = PreparedDataset(REPOSITORY_ROOT / f"tests/formats/{format_number}/prepared")
    rows = prepared.index.query("failure == ''")
    distances = compute_hamming_distances(prepared, rows, compute_signatures(prepared, rows))
    assert set((distances <= MAX_HAMMING_DISTANCE).tolist()) == {format_number == 3}


def test_stored_signature_still_matches_its_photograph():
    """Users' checkpoints hold signatures, so the layout, the projections and the features must not change."""
    signature_hex = "f3fb03e62b13f8f313ea31340436a9286e39a9a804368238e0dccfc195609bfbf0de54ebce7cd2b84da09738d5068fd7"
    signatures = np.frombuffer(bytes.fromhex(signature_hex), np.uint8)[None]
    prepared = PreparedDataset(REPOSITORY_ROOT / "tests/formats/3/prepared")
    assert compute_hamming_distances(prepared, prepared.index[:1], signatures)[0] <= 2


@pytest.mark.parametrize("signatures", [np.zeros((2, 47), np.uint8), np.zeros((2, 48)), np.full((2, 48), 255, "u1")])
def test_damaged_signatures_are_refused(training_set, signatures):
    prepared = PreparedDataset(training_set)
    with pytest.raises(UserError, match="trained_signatures are damaged"):
        validate_photos_unseen("model", None, signatures, prepared, prepared.index)


def test_face_hash_separates_small_faces_on_identical_background(training_table, tmp_path):
    """The faces cover 0.4% of the photographs, so the scene projections cannot separate them."""
    background = Image.fromarray(write_random_image(tmp_path / "background.png", 0, 1280))
    table = training_table.query("yaw == 0").copy()
    for index, source_path in table.path.items():
        background.paste(Image.open(source_path), (600, 600))
        table.loc[index, "path"] = tmp_path / f"{index}.jpg"
        background.save(table.path[index])
    table[LANDMARK_COLUMNS] += 600
    prepared = PreparedDataset(prepare_table(table, tmp_path / "scenes"))
    distances = compute_hamming_distances(
        prepared, prepared.index[2:], compute_signatures(prepared, prepared.index[:2])
    )
    assert distances.min() > 1.5 * MAX_HAMMING_DISTANCE
    assert distances.max() < HASH_BITS  # Every row had a candidate.


@pytest.mark.parametrize("fixture_name", ["prepared", "london", "pointing04"])
def test_no_subject_matches_another_subject(request, fixture_name):
    prepared = PreparedDataset(request.getfixturevalue(fixture_name))
    for subject, rows in prepared.index.groupby("subject"):
        other_rows = prepared.index[prepared.index.subject != subject]
        distances = compute_hamming_distances(prepared, other_rows, compute_signatures(prepared, rows))
        assert distances.min() > 1.5 * MAX_HAMMING_DISTANCE


def test_other_photographs_of_training_subjects_are_not_copies(prepared):
    data = PreparedDataset(prepared)
    signatures = compute_signatures(data, data.index.query("light == 'above'"))
    assert compute_hamming_distances(data, data.index.query("light == 'left'"), signatures).min() > MAX_HAMMING_DISTANCE


def test_face_hashes_of_similar_faces_are_uncorrelated(prepared):
    """An inversion from a similar face needs a Hamming distance below chance, which is half of the bits."""
    data = PreparedDataset(prepared)
    hashes = compute_signatures(data, data.index.query("yaw == 0 and light == 'above'"))[:, -HASH_BITS // 8 :]
    first_indices, second_indices = np.triu_indices(len(hashes), 1)
    distances = np.bitwise_count(hashes[first_indices] ^ hashes[second_indices]).sum(axis=1)
    assert distances.mean() == pytest.approx(HASH_BITS / 2, abs=6)


def test_checkpoint_of_few_subjects_has_no_mean_face(narrow_gan_checkpoint):
    assert torch.load(narrow_gan_checkpoint)["mean_face"] is None


def test_mean_face_requires_small_weight_for_every_subject(training_set):
    images = [write_random_image(Path(f"{seed}.png"), seed) for seed in range(MIN_MEAN_FACE_SUBJECTS)]
    table = pd.DataFrame({"subject": range(len(images)), "role": "train", "yaw": 0})
    table.assign(path=table.subject.astype(str) + ".png").to_csv("many.csv", index=False)
    run_command("prepare", "many.csv", *UNALIGNED_OPTIONS, "--workers", 1)
    mean_face = TrainingData([DatasetPart("prepared")], paired=True).compute_mean_face()
    np.testing.assert_allclose(mean_face, np.mean(images, axis=0), atol=0.5)
    assert TrainingData([DatasetPart("prepared"), DatasetPart(training_set)], paired=True).compute_mean_face() is None
