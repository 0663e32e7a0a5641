"""Detection of one photograph, or one person, under two names."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.images import Photo
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    UNALIGNED_OPTIONS,
    collapse_whitespace,
    prepare_with_embeddings,
    run_command,
    run_failing_command,
    write_random_image,
    write_subjects_csv,
)
from tests.tasks.helpers import copy_to_working_directory, enter_temporary_directory, get_diagnostics

EXIF_IMAGE_DESCRIPTION = 0x010E
JPEG_COMMENT_SEGMENT = b"\xff\xfe\x00\x07rated"
JPEG_END_MARKER = b"\xff\xd9"


def encode_with_pillow(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def add_jpeg_comment(path):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:2] + JPEG_COMMENT_SEGMENT + data[2:])


def write_photographs(edit_image):
    """Write `0.jpg`, `1.jpg` and `0-edited.jpg`, which is `edit_image` of the first, for each of three people."""
    for seed, name in enumerate(("ann", "bob", "cy")):
        for visit in range(2):
            write_random_image(Path(f"photos/{name}/{visit}.jpg"), seed, 128, visit)
        edit_image(Image.open(f"photos/{name}/0.jpg")).save(f"photos/{name}/0-edited.jpg", quality=70)


def write_csv_with_roles():
    """List the photographs in `set.csv`, with each `0.jpg` as the gallery image."""
    rows = [
        (path, path.parent.name, "gallery" if path.name == "0.jpg" else "probe") for path in Path("photos").glob("*/*")
    ]
    pd.DataFrame(rows, columns=["path", "subject", "role"]).assign(yaw=0).to_csv("set.csv", index=False)


@given(st.integers(0, 99), st.binary(max_size=40), st.booleans())
def test_pixel_hash_depends_on_pixels_and_not_on_metadata(seed, metadata, is_progressive):
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    image = Image.fromarray(pixels)
    changed_pixels = pixels.copy()
    changed_pixels[-1] = 0
    changed_image = Image.fromarray(changed_pixels)
    exif = Image.Exif()
    exif[EXIF_IMAGE_DESCRIPTION] = metadata.hex()
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("note", metadata.hex())
    jpeg_metadata = {"exif": exif, "comment": JPEG_END_MARKER + metadata, "dpi": (300, 300)}
    for image_format, options, metadata_options in (
        ("JPEG", {"progressive": is_progressive}, jpeg_metadata),
        ("PNG", {}, {"pnginfo": png_info, "compress_level": 1}),
    ):
        expected_hash = Photo(encode_with_pillow(image, image_format, **options)).compute_pixel_hash()
        tagged_file = encode_with_pillow(image, image_format, **options, **metadata_options) + metadata
        assert Photo(tagged_file).compute_pixel_hash() == expected_hash
        assert Photo(encode_with_pillow(changed_image, image_format, **options)).compute_pixel_hash() != expected_hash


def test_pixel_hash_does_not_decode_jpeg(monkeypatch):
    jpeg_photo = Photo(encode_with_pillow(Image.new("RGB", (64, 64)), "JPEG"))
    monkeypatch.setattr(Photo, "_decode_at_reduction", lambda *_: pytest.fail("The JPEG was decoded."))
    assert len(jpeg_photo.compute_pixel_hash()) == 32


def test_photo_rejects_truncated_jpeg():
    with pytest.raises(BadImageError):
        Photo(b"\xff\xd8\xff")


def test_copies_of_automatic_gallery_are_skipped():
    write_photographs(lambda image: image.resize((96, 96)))
    rows = [(path, path.parent.name, 0 if path.name == "0.jpg" else 30) for path in Path("photos").glob("*/*.jpg")]
    pd.DataFrame(rows, columns=["path", "subject", "yaw"]).to_csv("set.csv", index=False)
    run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)
    expected_example = "photos/bob/0-edited.jpg (of photos/bob/0.jpg)"
    assert expected_example in collapse_whitespace(run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS))
    result = load("results")
    (parameters,) = get_diagnostics(result, Code.GALLERY_COPIES_SKIPPED)
    assert expected_example in parameters["examples"]
    assert [Path(path).name for path in result.probes.path] == ["1.jpg"] * 3
    assert not result.summary.warnings


@pytest.fixture(scope="module")
def mirrored_copies_directory(tmp_path_factory):
    """An evaluation, its paper files and a comparison, where the user's probes include mirrored gallery images."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        write_photographs(lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
        write_csv_with_roles()
        run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)
        run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS)
        run_command("report")
        Path("compare-output.txt").write_text(run_command("compare", "results", "--out", "comparison"))
    return directory


def test_copies_with_given_roles_are_scored(mirrored_copies_directory):
    result = load(mirrored_copies_directory / "results")
    assert len(result.probes) == 6
    assert [parameters["count"] for parameters in get_diagnostics(result, Code.GALLERY_COPIES)] == [3]


def test_copies_warning_appears_in_every_output(mirrored_copies_directory):
    paths = [mirrored_copies_directory / name for name in ("compare-output.txt", "results/rank1.csv")]
    paths.append(mirrored_copies_directory / "results/report.html")
    for name in ("comparison", "results/paper"):
        paths += [
            path for path in (mirrored_copies_directory / name).iterdir() if path.suffix in (".md", ".tex", ".csv")
        ]
    for path in paths:
        assert "3 probes are copies of a gallery image (photos/ann/0-edited.jpg" in collapse_whitespace(
            path.read_text()
        ), path


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    """Nine photographs, their prepared set `trained`, and `run/ckpt.pt`, which was trained on them."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        write_photographs(lambda image: image.rotate(90))
        rows = [(path, path.parent.name[0], "train", 0) for path in Path("photos").glob("*/*.jpg")]
        pd.DataFrame(rows, columns=["path", "subject", "role", "yaw"]).to_csv("train.csv", index=False)
        run_command("prepare", "train.csv", *UNALIGNED_OPTIONS, "--out", "trained")
        run_command(
            "train", "trained", "--method", "recognizer", "--recognizer", "demo-ir", "--steps", 1, "--batch-size", 2
        )
    return directory


def test_leak_check_accepts_file_hashes_of_old_checkpoint(trained_directory):
    copy_to_working_directory(trained_directory)
    file_hashes = np.array([int(digest[:16], 16) for digest in PreparedDataset("trained").index.photo], np.uint64)
    torch.save(torch.load("run/ckpt.pt") | {"trained_photos": torch.tensor(file_hashes.view(np.int64))}, "older.pt")
    run_command("prepare", "photos", *UNALIGNED_OPTIONS)
    assert "9 of the test photographs" in run_failing_command("evaluate", "--recognizer", "older.pt")


def test_leak_check_finds_training_photographs_with_changed_metadata(trained_directory):
    copy_to_working_directory(trained_directory)
    run_command("prepare", "photos", *UNALIGNED_OPTIONS)
    for path in Path("photos").glob("*/*.jpg"):
        add_jpeg_comment(path)
    run_command("prepare", "photos", *UNALIGNED_OPTIONS)
    assert "9 of the test photographs" in run_failing_command("evaluate", "--recognizer", "run/ckpt.pt")


def test_compare_pairs_renamed_photographs_by_pixels():
    write_photographs(lambda image: image.rotate(90))
    write_csv_with_roles()
    run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)
    run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--out", "first")
    for subject_directory in Path("photos").iterdir():
        second_visit_bytes = (subject_directory / "1.jpg").read_bytes()
        (subject_directory / "1.jpg").write_bytes((subject_directory / "0-edited.jpg").read_bytes())
        (subject_directory / "0-edited.jpg").write_bytes(second_visit_bytes)
        add_jpeg_comment(subject_directory / "1.jpg")
    run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)
    run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--out", "second")
    assert load("first").probes.hit.tolist() != load("second").probes.hit.tolist()
    assert compare(["first", "second"]).differences.high.iloc[0] == compare(["first"] * 2).differences.high.iloc[0]


def test_copy_detection_separates_london_copies_from_smiling_photographs(shared_data_directory, weights_directory):
    rows = []
    originals = sorted((shared_data_directory / "data/london").glob("neutral*/*.jpg"))[::8]
    for subject, path in enumerate(originals):
        reduced_image = Image.open(path).resize((270, 270))
        if subject % 2:
            reduced_image = reduced_image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        reduced_image.save(f"{subject}.jpg", quality=60)
        smiling_path = next(Path(str(path.parent).replace("neutral", "smiling")).glob(f"{path.name[:3]}_*"))
        rows += [(path, subject, "gallery"), (f"{subject}.jpg", subject, "probe"), (smiling_path, subject, "probe")]
    pd.DataFrame(rows, columns=["path", "subject", "role"]).assign(yaw=0).to_csv("set.csv", index=False)
    run_command("prepare", "set.csv", "--parser", "none")
    dataset = PreparedDataset("prepared")
    copies = dataset.find_copies(dataset.index, dataset.index.query("role == 'gallery'"))
    assert len(copies) >= 0.95 * len(originals)
    assert dataset.index.path[copies.index].tolist() == (dataset.index.subject[copies] + ".jpg").tolist()


def test_copy_detection_finds_none_in_pointing04(pointing04):
    dataset = PreparedDataset(pointing04)
    photograph_numbers = dataset.index.groupby("subject").cumcount().to_numpy()
    for bit in range(8):  # Any two of a person's 186 photographs differ in one of these bits.
        has_bit = (photograph_numbers >> bit) & 1 == 1
        assert dataset.find_copies(dataset.index[has_bit], dataset.index[~has_bit]).empty


def evaluate_ten_subjects(has_duplicate):
    """Evaluate random embeddings. With `has_duplicate`, Robert and Bobby are one person."""
    rng = np.random.default_rng(0)
    names = [*"abcdefgh", "Robert", "Bobby"]
    centers = rng.normal(size=(10, 64))
    if has_duplicate:
        centers[9] = centers[8]
    roles = ["gallery", "probe", "probe", "probe"] * 10
    table = pd.DataFrame({"subject": np.repeat(names, 4), "role": roles, "yaw": 0})
    prepare_with_embeddings(table, mine=centers.repeat(4, axis=0) + rng.normal(0, 0.6, (40, 64)))
    run_command("evaluate", "--recognizer", "mine.npz")
    return load("results")


def test_duplicate_subject_warning_appears_beside_thresholds():
    result = evaluate_ten_subjects(has_duplicate=True)
    assert get_diagnostics(result, Code.DUPLICATE_SUBJECTS) == [{"count": 1, "examples": ["Bobby and Robert"]}]
    assert len(result.summary.warnings) == 1
    run_command("report")
    assert "(Bobby and Robert)" in Path("results/paper/operating-points.md").read_text()


def test_duplicate_subject_warning_is_absent_for_distinct_people():
    result = evaluate_ten_subjects(has_duplicate=False)
    assert not get_diagnostics(result, Code.DUPLICATE_SUBJECTS)
    assert not result.summary.warnings


def test_pitch_filter_warns_about_failed_probes_without_pose(tmp_path):
    csv_path = write_subjects_csv(tmp_path / "in")
    pd.read_csv(csv_path).drop(columns="yaw").to_csv(csv_path, index=False)
    (tmp_path / "in/p1-2.png").write_bytes(b"")
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    binned_pitch = 15 * round(PreparedDataset("prepared").index.pitch[0] / 15)
    run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--pitch", binned_pitch)
    (parameters,) = get_diagnostics(load("results"), Code.FAILED_PROBES_WITHOUT_POSE)
    assert parameters["count"] == 1
    assert "1 more probes failed and have no pose" in pd.read_csv("results/rank1.csv").warning[0]
