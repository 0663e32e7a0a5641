"""A dataset of two subjects with two images each, which the tests of CSV files and of protocols share."""

import shutil

import pytest

from tests.support import UNALIGNED_OPTIONS, run_command, write_random_image

# As a German spreadsheet saves it: a byte order mark, a title, semicolons, decimal commas and backslashes.
SPREADSHEET_LINES = [
    "\ufeffMy faces;;;;",
    ";;;;",
    "Path;Subject;Yaw;Pitch;Camera",
    "a\\0.png;007;1,5;0;x",
    "a\\1.png;007;-37,4;8;y",
    "b\\0.png;7;-0;2;x",
    "b\\1.png;7;+22,5;-7,4;z",
    ";;;;",
]


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """A directory with `a/0.png`, `a/1.png`, `b/0.png`, `b/1.png` and `faces.csv`. Tests must not change it."""
    directory = tmp_path_factory.mktemp("images")
    for subject in "ab":
        for number in range(2):
            write_random_image(directory / subject / f"{number}.png", ord(subject), visit=number)
    (directory / "faces.csv").write_bytes("".join(f"{line}\r\n" for line in SPREADSHEET_LINES).encode())
    return directory


@pytest.fixture
def csv_path(image_directory, tmp_path):
    """The `faces.csv` of a copy of `image_directory` in the working directory. A test may overwrite it."""
    return shutil.copytree(image_directory, tmp_path, dirs_exist_ok=True) / "faces.csv"


@pytest.fixture(scope="session")
def prepared_spreadsheet(image_directory, tmp_path_factory):
    """The prepared dataset of the `faces.csv` in `image_directory`."""
    output_directory = tmp_path_factory.mktemp("spreadsheet") / "prepared"
    run_command("prepare", image_directory / "faces.csv", "--out", output_directory, *UNALIGNED_OPTIONS)
    return output_directory
