"""The reader for M2FPA, and for the synthetic datasets that `synth` writes in its layout.

An image's path is `SUBJECT/White/ATTRIBUTE/LIGHTCAMERA.jpg`. An attribute is an expression or glasses. A camera such as
`4-7` is the rig's layer and the camera's number in it. Whether a subject is for training or testing comes from the
list files `gallery0.txt`, `probe_*.txt` and `*train*.txt`, and from `Train/` and `Test/` directories.

`White` is a fixed directory name. A layer is a row of cameras at one pitch. The `scene` column is the attribute and the
light. The gallery is the set of enrolled images, and probes are matched against it. A departure is a deviation from the
published protocol.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from m2fpa_bench.core import text
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.dataset.pose import load_pose_grids
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import Samples, validate_unique_images
from m2fpa_bench.dataset.tree import FileTree

ATTRIBUTES = ("Normal", "Happy", "Surprise", "WearGlasses")
LIGHTS = ("above", "ahead", "aheadabove", "behind", "below", "left", "right")
POSE_BY_CAMERA = {
    f"{layer}-{number}": pose
    for layer, layer_poses in enumerate(load_pose_grids()["m2fpa-cameras"], 1)
    for number, pose in enumerate(layer_poses, 1)
}
# The file in which `synth` records its seed.
SYNTHETIC_RECORD_NAME = "synthetic.json"

_EXAMPLE_PATH = "0001/White/Normal/above4-7.jpg"
# The attribute, light and camera of the official gallery.
_STANDARD_GALLERY_CONDITION = ("normal", "above", "4-7")
_GALLERY_LIST_NAME = r"gallery\d*\.txt"
_PROBE_LIST_NAME = r"probe_[^/]*\.txt"
_TRAINING_LIST_NAME = r"[^/]*train[^/]*\.txt"

_PATH_SEPARATOR = r"[/\\]+"
_IMAGE_REGEX = (
    rf"(?:white{_PATH_SEPARATOR})?(?P<attribute>{'|'.join(ATTRIBUTES)}){_PATH_SEPARATOR}"
    rf"(?P<light>{'|'.join(LIGHTS)})(?P<camera>\d-\d\d?)\.[a-z][a-z0-9]*"
)
_IMAGE_PATTERN = re.compile(rf"(?:^|/)(?:(?P<split>train|test)/)?(?P<subject>\d+)/{_IMAGE_REGEX}$", re.IGNORECASE)
# What may follow the path in a list file: a quote, a numeric id and a comment.
_LINE_END_REGEX = r"""["']?(?:[\s,;|]+["']?(?P<id>\d{1,9})(?:[.,]0+)?["']?)?(?:\s+#.*)?$"""
_LIST_LINE = re.compile(
    rf"(?:\b(?P<subject>\d{{1,9}}){_PATH_SEPARATOR})?{_IMAGE_REGEX}{_LINE_END_REGEX}", re.IGNORECASE
)
# Paths that identify a copy of the dataset in which no image matches `_IMAGE_PATTERN`, for an error message.
_REMNANT_PATTERN = re.compile(
    r"/white/(normal|happy|surprise|wearglasses)/|m2fpa_test_protocol/|(^|/)gallery0\.txt$", re.IGNORECASE
)


class _ListEntry(NamedTuple):
    """An image that a list file names. `subject` has four digits, and the other fields are in lower case."""

    subject: str
    attribute: str
    light: str
    camera: str


def read_m2fpa(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index the images in `tree`, and split their subjects by the list files in `list_tree` and by directory."""
    table = _parse_image_paths(tree)
    root_name = tree.root.name.lower()
    if root_name in ("train", "test") and not list_tree.find_files(_GALLERY_LIST_NAME):
        # The root itself is the Train or Test directory, so its name is the split of the images that have none.
        table["split"] = table.split.mask(table.split == "", root_name)
    validate_unique_images(table, ["subject", "scene", "camera"])
    gallery_entries = _read_list_entries(list_tree.find_files(_GALLERY_LIST_NAME))
    gallery_subjects = {entry.subject for entry in gallery_entries}
    stated_splits = _collect_stated_splits(table, list_tree, gallery_subjects)
    split_by_subject = _assign_remaining_subjects(stated_splits, set(table.subject.unique()), gallery_subjects)
    table["split"] = table.subject.map(split_by_subject).fillna("")
    return Samples(
        layout="m2fpa",
        dataset=_read_dataset_name(tree),
        root=tree.root,
        table=table,
        breakdowns=["attribute", "light"],
        diagnostics=_find_gallery_departures(gallery_entries) + tree.report_unread_files(table.path),
    )


def _parse_image_paths(tree: FileTree) -> pd.DataFrame:
    """Return the sample table. Its `split` is "" for an image outside a `Train/` or `Test/` directory."""
    table = tree.parse(_IMAGE_PATTERN)
    table = table[table.camera.isin(POSE_BY_CAMERA)]
    table = table.assign(
        subject=table.subject.str.lstrip("0").str.zfill(4),
        attribute=table.attribute.str.lower().map({attribute.lower(): attribute for attribute in ATTRIBUTES}),
        light=table.light.str.lower(),
        split=table.split.str.lower(),
        pitch=table.camera.map({camera_name: pose.pitch for camera_name, pose in POSE_BY_CAMERA.items()}),
        yaw=table.camera.map({camera_name: pose.yaw for camera_name, pose in POSE_BY_CAMERA.items()}),
    )
    table["scene"] = table.attribute + "/" + table.light
    return table


def _read_dataset_name(tree: FileTree) -> str:
    """Return "synthetic-SEED" if `tree` or its parent directory has the record of `synth`, and otherwise "m2fpa"."""
    record_paths = tree.find_files(re.escape(SYNTHETIC_RECORD_NAME))
    record_paths = record_paths or list(tree.root.parent.glob(SYNTHETIC_RECORD_NAME))
    try:
        seeds = {int(json.loads(path.read_bytes())["seed"]) for path in record_paths}
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{format_truncated_list(record_paths)} is damaged. Run `synth` again into a new directory."
        ) from None
    if len(seeds) > 1:
        raise UserError(f"{tree.root} holds several synthetic releases. Point at one of them.")
    return f"synthetic-{seeds.pop()}" if seeds else "m2fpa"


def _read_list_entries(list_paths: list[Path]) -> set[_ListEntry]:
    """Return the entries of all `list_paths`. A line's id is its subject only if its path has no subject."""
    entries = set()
    for list_path in list_paths:
        for line_number, match in text.parse_list_entries(list_path, _LIST_LINE, f"{_EXAMPLE_PATH} 1"):
            subject = match["subject"] or match["id"]
            if not subject or match["camera"] not in POSE_BY_CAMERA:
                raise UserError(
                    f"{list_path}, line {line_number}: {match.string[:80]!r} names no subject or no known camera."
                )
            entries.add(
                _ListEntry(f"{int(subject):04d}", match["attribute"].lower(), match["light"].lower(), match["camera"])
            )
    return entries


def _collect_stated_splits(table: pd.DataFrame, list_tree: FileTree, gallery_subjects: set[str]) -> dict[str, str]:
    """Return "train" or "test" for each subject that a list file or a directory assigns. Conflicts are errors."""
    probe_entries = _read_list_entries(list_tree.find_files(_PROBE_LIST_NAME))
    training_entries = _read_list_entries(list_tree.find_files(_TRAINING_LIST_NAME))
    test_subjects = set(table.subject[table.split == "test"].unique())
    test_subjects |= gallery_subjects | {entry.subject for entry in probe_entries}
    training_subjects = set(table.subject[table.split == "train"].unique())
    training_subjects |= {entry.subject for entry in training_entries}
    if conflicting_subjects := sorted(training_subjects & test_subjects):
        examples = format_truncated_list(conflicting_subjects)
        raise UserError(f"The lists and directories put these subjects in both training and test: {examples}.")
    if not training_subjects and not test_subjects:
        raise UserError(
            f"Nothing says which subjects are tested: {list_tree.root} has neither the official lists (gallery0.txt "
            "and probe_*.txt, in M2FPA_test_protocol/) nor Train/ and Test/ directories. Name the lists' directory "
            "with --lists."
        )
    unenrolled_subjects = sorted(test_subjects - gallery_subjects)
    if gallery_subjects and unenrolled_subjects:
        examples = format_truncated_list(unenrolled_subjects)
        raise UserError(f"Test/ or the probe lists hold subjects that the gallery list lacks: {examples}.")
    return dict.fromkeys(training_subjects, "train") | dict.fromkeys(test_subjects, "test")


def _assign_remaining_subjects(
    stated_splits: dict[str, str], present_subjects: set[str], gallery_subjects: set[str]
) -> dict[str, str]:
    """Return `stated_splits` with the `present_subjects` that it lacks, as "train" or, if they are unused, as ""."""
    unassigned_subjects = sorted(present_subjects - set(stated_splits))
    if unassigned_subjects and not gallery_subjects:
        raise UserError(
            f"Nothing says whether these subjects train or are tested: {format_truncated_list(unassigned_subjects)}. "
            "Add the official gallery0.txt, or move them into Train/ or Test/."
        )
    # The gallery list names every test subject, so the others train, unless the training subjects are stated too.
    default_split = "" if "train" in stated_splits.values() else "train"
    return stated_splits | dict.fromkeys(unassigned_subjects, default_split)


def _find_gallery_departures(gallery_entries: set[_ListEntry]) -> list[Diagnostic]:
    nonstandard_count = sum(
        (entry.attribute, entry.light, entry.camera) != _STANDARD_GALLERY_CONDITION for entry in gallery_entries
    )
    return [create_diagnostic(Code.NONSTANDARD_GALLERY_LIST, count=nonstandard_count)] if nonstandard_count else []


READER = Reader(
    read_m2fpa,
    _IMAGE_PATTERN,
    _EXAMPLE_PATH,
    _REMNANT_PATTERN,
    has_equal_image_counts=True,
    expected_column_values={"attribute": ATTRIBUTES, "light": LIGHTS},
)
