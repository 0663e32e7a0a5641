"""Reading the frontal photographs from which the `profiles` command renders other views.

They come from CelebA-HQ, from any directory of images, or from the frontal images of a dataset that has a reader.

A layout is the arrangement and naming of a dataset's files, and is named like its reader.
"""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from m2fpa_bench.core import fingerprint, text
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import create_diagnostic
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.dataset.reader import RENDERED_LAYOUT
from m2fpa_bench.dataset.readers import detect_layouts, read_dataset
from m2fpa_bench.dataset.samples import MAX_FRONTAL_DEGREES, Samples, compute_degrees_from_frontal
from m2fpa_bench.dataset.tree import FileTree, get_lowercase_stem, require_single_list_file

# The dataset names of CelebA-HQ and of any other directory of images.
CELEBA_HQ = "celeba-hq"
_UNLABELLED_DATASET = "faces"
# The first file maps a CelebA-HQ image to a CelebA image, and the second maps that to an identity.
_MAPPING_FILE_NAME = "CelebA-HQ-to-CelebA-mapping.txt"
_IDENTITY_FILE_NAME = "identity_CelebA.txt"
_DELIMITER = r'["\s,;|]+'
_MAPPING_LINE = re.compile(
    rf'^"?(?P<hq_number>\d{{1,9}}){_DELIMITER}\d+{_DELIMITER}(?P<celeba_number>\d{{1,9}})\.[a-z]+"?$', re.IGNORECASE
)
_IDENTITY_LINE = re.compile(
    rf'^"?(?P<celeba_number>\d{{1,9}})\.[a-z]+{_DELIMITER}(?P<identity>\d{{1,9}})"?$', re.IGNORECASE
)
# Without identities, each image's subject is this many hexadecimal digits of its hash.
_SUBJECT_HASH_LENGTH = 16


def read_frontal_images(data: str | Path, dataset: str | None = None, lists: str | Path | None = None) -> Samples:
    """Index the photographs to render from.

    Args:
        data: A directory of images, or anything that `read_dataset` takes.
        dataset: A reader's name, or `celeba-hq` for a copy of CelebA-HQ that lacks its identity files.
        lists: The directory of the dataset's list files or identity files, if they are outside `data`.
    """
    path = Path(data).expanduser().resolve()
    if path.is_dir():
        tree = FileTree.from_directory(path)
        if dataset == CELEBA_HQ or not (dataset or detect_layouts(tree)):
            return _read_image_collection(tree, lists, is_celeba_hq=dataset == CELEBA_HQ)
    return _select_frontal_samples(path, dataset, lists)


def _select_frontal_samples(path: Path, dataset: str | None, lists: str | Path | None) -> Samples:
    """Read a dataset with its reader, and keep the images whose pose is frontal or unknown."""
    samples = read_dataset(path, dataset, lists)
    if samples.pairs is not None:
        raise UserError(f"{path} is a test set for verification, so no training pairs are made from it.")
    is_non_frontal = compute_degrees_from_frontal(samples.table) > MAX_FRONTAL_DEGREES
    # Without the `enrollable` column, no gallery is chosen when the crops are stored.
    return replace(samples, table=samples.table[~is_non_frontal].drop(columns="enrollable", errors="ignore"))


def _read_image_collection(tree: FileTree, lists: str | Path | None, is_celeba_hq: bool) -> Samples:
    """Index all images in `tree`. Without CelebA's identity files, each image is its own subject."""
    # CelebAMask-HQ keeps its parsing annotations beside the photographs.
    table = pd.DataFrame({"path": [path for path in tree.images if "mask-anno/" not in path.lower()]})
    if table.empty:
        raise UserError(f"{tree.root} holds no images.")
    list_tree = FileTree.from_directory(Path(lists)) if lists else tree
    mapping_matches = list_tree.find_files(re.escape(_MAPPING_FILE_NAME))
    identity_matches = list_tree.find_files(re.escape(_IDENTITY_FILE_NAME))
    notes = []
    if identity_matches:
        mapping_path = require_single_list_file(mapping_matches, _MAPPING_FILE_NAME, list_tree.root)
        identity_path = require_single_list_file(identity_matches, _IDENTITY_FILE_NAME, list_tree.root)
        subjects = _read_celeba_identities(table.path, mapping_path, identity_path)
    else:
        subjects = [fingerprint.hash_file(tree.root / path)[:_SUBJECT_HASH_LENGTH] for path in table.path]
        notes.append(create_diagnostic(Code.UNKNOWN_IDENTITIES))
    return Samples(
        layout=RENDERED_LAYOUT,
        dataset=CELEBA_HQ if is_celeba_hq or mapping_matches else _UNLABELLED_DATASET,
        root=tree.root,
        table=table.assign(subject=subjects),
        diagnostics=notes,
    )


def _read_celeba_identities(image_paths: pd.Series, mapping_path: Path, identity_path: Path) -> list[str]:
    """Return the identity of each CelebA-HQ image, whose file name is its number."""
    celeba_numbers = {
        int(match["hq_number"]): int(match["celeba_number"])
        for _, match in text.parse_list_entries(mapping_path, _MAPPING_LINE, "0 119613 119614.jpg")
    }
    celeba_identities = {
        int(match["celeba_number"]): str(int(match["identity"]))
        for _, match in text.parse_list_entries(identity_path, _IDENTITY_LINE, "000001.jpg 2880")
    }
    hq_identities = {hq_number: celeba_identities.get(number, "") for hq_number, number in celeba_numbers.items()}
    file_stems = map(get_lowercase_stem, image_paths)
    subjects = [hq_identities.get(int(file_stem), "") if file_stem.isdecimal() else "" for file_stem in file_stems]
    if unidentified_paths := [path for path, subject in zip(image_paths, subjects, strict=True) if not subject]:
        examples = format_truncated_list(unidentified_paths)
        raise UserError(f"{mapping_path.name} and {identity_path.name} give no identity for {examples}.")
    return subjects
