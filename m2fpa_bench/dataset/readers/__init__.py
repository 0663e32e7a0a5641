"""The built-in dataset readers, one per module, and `read_dataset`, which selects a reader and runs it.

A layout is the arrangement and naming of a dataset's files. List files are the text files that define a published
dataset's protocol, such as LFW's `pairs.txt`.

Two readers take a user's own images: the module `own` reads a CSV, and the module `folders` reads directories. A track
is a group of frames that is scored as one sample. An angle convention defines the signs and the order of head rotations
(see `core.rotations`).
"""

import re
from pathlib import Path

import numpy as np

from m2fpa_bench.core.errors import UserError, validate_choices
from m2fpa_bench.core.plugins import load_plugin
from m2fpa_bench.core.rotations import ANGLE_CONVENTIONS
from m2fpa_bench.dataset.containers import validate_no_containers
from m2fpa_bench.dataset.reader import ENTRY_POINT_GROUP, Reader, load_installed_readers
from m2fpa_bench.dataset.readers import folders, own
from m2fpa_bench.dataset.samples import Samples
from m2fpa_bench.dataset.tree import FileTree

# The approximate number of image paths from which a large dataset's layout is detected.
_DETECTION_SAMPLE_SIZE = 2000
_PATH_WITH_CONVENTION = re.compile(r"(?P<path>.+),\s*angles=(?P<convention>\w*)", re.IGNORECASE)
_TRACKS_UNSUPPORTED_MESSAGE = (
    "--tracks is for your own images, with one directory per person. In a CSV, name the tracks in a column `track`."
)


def detect_layouts(tree: FileTree) -> list[str]:
    """Return the names of the installed readers that match an image in an evenly spaced sample of `tree`."""
    sampled_paths = tree.images[:: max(1, len(tree.images) // _DETECTION_SAMPLE_SIZE)]
    return [
        name
        for name, reader in load_installed_readers().items()
        if any(reader.matches_image(tree, path) for path in sampled_paths)
    ]


def _parse_data_argument(data: str | Path) -> tuple[Path, str | None]:
    """Parse `PATH` or `PATH,angles=CONVENTION` into an absolute path and the angle convention, if one is stated."""
    match = _PATH_WITH_CONVENTION.fullmatch(str(data))
    if not match or Path(data).exists():
        return Path(data).expanduser().resolve(), None
    convention = match["convention"].lower()
    validate_choices([convention], ANGLE_CONVENTIONS, "Unknown angles")
    return Path(match["path"]).expanduser().resolve(), convention


def _load_named_reader(dataset: str) -> Reader:
    """Load the reader that the entry point name or import path `dataset` denotes."""
    reader = load_plugin(dataset if ":" in dataset else dataset.lower(), ENTRY_POINT_GROUP, "dataset")
    if not isinstance(reader, Reader):
        raise UserError(f"{dataset} must be a m2fpa_bench.dataset.reader.Reader.")
    # `camera_angles` is a function that converts the angle labels, and its default, `np.asarray`, changes nothing.
    # Later commands apply it, and they find a dataset's reader only through its entry point.
    if reader.camera_angles is not np.asarray and reader not in load_installed_readers().values():
        raise UserError(f"{dataset} has camera_angles, which only an entry point keeps. Convert them in its `read`.")
    return reader


def _detect_file_reader(path: Path) -> Reader | None:
    return next(
        (reader for reader in load_installed_readers().values() if path.suffix.lower() in reader.suffixes), None
    )


def _validate_not_damaged_dataset(tree: FileTree) -> None:
    """Raise a UserError if `tree`, whose images match no layout, has paths that identify a known dataset.

    A reader's `remnant_pattern` matches the paths that remain recognizable after its images were renamed, such as its
    list files and directory names.
    """
    paths = (*tree.other_files, *tree.images)
    for name, reader in load_installed_readers().items():
        if reader.remnant_pattern is None:
            continue
        if remnant_path := next(filter(reader.remnant_pattern.search, paths), None):
            raise UserError(
                f"{tree.root} looks like a damaged copy of {name}: it has {remnant_path}, but no image is named like "
                f"{reader.example}. Restore the names. If it has one directory per person, add --dataset folders."
            )


def _detect_directory_reader(tree: FileTree) -> Reader:
    """Return the reader whose layout matches `tree`, or else the reader of a user's own directories."""
    layouts = detect_layouts(tree)
    if len(layouts) > 1:
        raise UserError(f"{tree.root} holds several datasets ({', '.join(layouts)}). Choose one with --dataset.")
    if layouts:
        return load_installed_readers()[layouts[0]]
    _validate_not_damaged_dataset(tree)
    return folders.READER


def _read_dataset_file(path: Path, reader: Reader | None, convention: str | None, tracks: bool) -> Samples:
    """Read a CSV or a `.bin` pack. `reader` is None if no reader takes the suffix of `path`."""
    if tracks:
        raise UserError(_TRACKS_UNSUPPORTED_MESSAGE)
    if reader is None or not reader.suffixes:
        # RecordIO, TFRecord, LMDB and Parquet files get a more specific error.
        validate_no_containers(path.parent, [path.name])
        raise UserError(f"{path} is neither a CSV nor a .bin pack. Unpack an archive, or save a workbook as CSV.")
    return own.read_csv_dataset(path, convention) if convention else reader.read(path)


def _read_dataset_directory(
    directory: Path, reader: Reader | None, dataset: str | None, lists: str | Path | None, tracks: bool
) -> Samples:
    """Read `directory` with `reader`, which the user named as `dataset`, or with a detected reader if it is None."""
    if reader and reader.suffixes:
        raise UserError(f"--dataset {dataset} takes a file, and {directory} is a directory.")
    if lists and not Path(lists).is_dir():
        raise UserError(f"--lists takes a directory, and {lists} is not one.")
    tree = FileTree.from_directory(directory)
    if not (tree.images or tree.videos):
        validate_no_containers(directory, tree.other_files)
        notes = [note.format_text() for note in tree.report_skipped_files()]
        raise UserError(" ".join([f"{directory} holds no images.", *notes]))
    if reader is None:
        reader = _detect_directory_reader(tree)
    elif reader.image_pattern and not any(reader.matches_image(tree, path) for path in tree.images):
        raise UserError(f"No image in {directory} is named as in {dataset}, such as {reader.example}.")
    if tracks:
        if reader is not folders.READER:
            raise UserError(_TRACKS_UNSUPPORTED_MESSAGE)
        # The second argument is the tree of list files, which this reader ignores.
        return folders.read_image_directories(tree, tree, has_track_directories=True)
    list_tree = FileTree.from_directory(Path(lists)) if lists else tree
    return reader.read(tree, list_tree)


def read_dataset(
    data: str | Path, dataset: str | None = None, lists: str | Path | None = None, tracks: bool = False
) -> Samples:
    """Index a dataset without decoding its images.

    Args:
        data: A published dataset's directory, a directory or CSV of your own images, or an insightface `.bin` pack.
            `labels.csv,angles=aflw` states that a CSV holds AFLW's Euler angles.
        dataset: The reader's name, or `package.module:READER`. By default it is detected from the file names.
        lists: The directory of the dataset's list files, if they are outside `data`.
        tracks: Whether each subdirectory of a subject's directory holds the frames of one track.

    Returns:
        The samples, whose `table` has one row per image.
    """
    path, convention = _parse_data_argument(data)
    reader = _load_named_reader(dataset) if dataset else None
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if reader is None and path.is_file():
        reader = _detect_file_reader(path)
    if convention and reader is not own.READER:
        raise UserError(f"Only a CSV takes angles={convention}. A known dataset's angles are converted anyway.")
    if path.is_file():
        return _read_dataset_file(path, reader, convention, tracks)
    return _read_dataset_directory(path, reader, dataset, lists, tracks)
