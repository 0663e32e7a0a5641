"""The `frontalize` command's handling of its input files and its output directory."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image, features

from m2fpa_bench.cli import main
from m2fpa_bench.core.images import read_image
from tests.support import run_command, run_failing_command

MODEL_OPTIONS = ("--model", "demo-frontalizer")
OUTPUT_OPTIONS = ("--out", "in/faces")


@pytest.fixture
def input_arguments(weights_directory, find_photograph):
    """Inputs with four faces, two of whose names collide, and an empty file. The output lies inside `in`."""
    Path("in/sub").mkdir(parents=True)
    for name in ("a.jpg", "a.jpeg", "sub/b.jpg"):
        shutil.copyfile(find_photograph(1, 0, 60), f"in/{name}")
    Path("in/empty.png").touch()
    return ("frontalize", "in", find_photograph(2), *MODEL_OPTIONS)


def test_frontalize_writes_same_faces_when_run_again(input_arguments):
    for _ in range(2):
        assert "Wrote 4 faces" in run_command(*input_arguments, *OUTPUT_OPTIONS)
    assert [read_image(path).shape for path in Path("in/faces").rglob("*.png")] == [(64, 64, 3)] * 4


def test_frontalize_rejects_output_directory_of_other_settings(input_arguments):
    run_command(*input_arguments, *OUTPUT_OPTIONS)
    assert "another --out" in run_failing_command(*input_arguments, *OUTPUT_OPTIONS, "--pairs")


def test_frontalize_rejects_output_directory_of_user_files(input_arguments):
    assert "did not write" in run_failing_command(*input_arguments, "--out", "in/sub")


def test_frontalize_keeps_faces_of_other_inputs(input_arguments, find_photograph):
    run_command(*input_arguments, *OUTPUT_OPTIONS)
    assert "Wrote 1 faces" in run_command("frontalize", find_photograph(3), *MODEL_OPTIONS, *OUTPUT_OPTIONS)
    run_command(*input_arguments, *OUTPUT_OPTIONS)
    assert len(list(Path("in/faces").glob("*.png"))) == 4


def test_frontalize_backs_up_earlier_face_of_failed_photograph(input_arguments):
    run_command(*input_arguments, *OUTPUT_OPTIONS)
    Path("in/sub/b.jpg").write_bytes(b"corrupt")
    run_command(*input_arguments, *OUTPUT_OPTIONS)
    assert list(Path("in/faces").rglob("b.png")) == [Path("in/faces/earlier/sub/b.png")]


@pytest.fixture(scope="module")
def mixed_formats_result(published_weights, find_photograph, tmp_path_factory):
    """The command's result for five readable images of unusual formats, and one truncated HEIC file."""
    directory = tmp_path_factory.mktemp("formats")
    (directory / "in/sub").mkdir(parents=True)
    (directory / "in/sub/result.json").write_text("{}")
    format_by_name = {"a.jfif": "JPEG", "b.gif": "GIF", "c.jp2": "JPEG2000", "sub/e": "JPEG"}
    format_by_name |= {"d.avif": "AVIF"} if features.check("avif") else {"d.tga": "TGA"}
    for name, image_format in format_by_name.items():
        Image.open(find_photograph(1)).save(directory / "in" / name, image_format)
    (directory / "in/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    arguments = ["frontalize", str(directory / "in"), *MODEL_OPTIONS, "--out", str(directory / "faces")]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_frontalize_reads_every_image_format(mixed_formats_result):
    assert "Wrote 5 faces" in mixed_formats_result.stdout


def test_frontalize_names_unreadable_image(mixed_formats_result):
    assert "phone.HEIC" in mixed_formats_result.stderr


def test_frontalize_warns_about_model_trained_on_synthetic_faces(mixed_formats_result):
    assert "knows only synthetic faces" in mixed_formats_result.stderr
