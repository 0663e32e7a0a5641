"""The reader for the verification pairs of LFW (Labeled Faces in the Wild).

The first line of `pairs.txt` gives the number of folds and the number of matched pairs per fold. Each fold then lists
its matched pairs as `NAME 1 4`, followed by as many mismatched pairs as `NAME 1 OTHER_NAME 2`.

A matched pair shows one person twice, and the numbers are those of that person's images. The folds are for
cross-validation.
"""

import re
from pathlib import Path

from m2fpa_bench.core import text
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.pairs import ImagePair, create_pair_samples
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import Samples, validate_unique_images
from m2fpa_bench.dataset.tree import FileTree, require_single_list_file

_EXAMPLE_PATH = "Abel_Pacheco/Abel_Pacheco_0001.jpg"
_IMAGE_PATTERN = re.compile(r"(?:^|/)(?P<subject>[^/]+)/(?P=subject)_(?P<number>\d{4})\.\w+$")
# Paths that identify a copy of the dataset in which no image matches `_IMAGE_PATTERN`, for an error message.
_REMNANT_PATTERN = re.compile(r"(^|/)pairs(dev\w+)?\.txt$", re.IGNORECASE)

_DELIMITER = r'["\s,;|]+'
_NUMBER = r"\d{1,9}"
_SUBJECT = r'[^"\s,;|/\\]+'
_HEADER_REGEX = rf"(?P<fold_count>{_NUMBER}){_DELIMITER}(?P<matched_count>{_NUMBER})"
_PAIR_REGEX = (
    rf"(?P<first_subject>{_SUBJECT}){_DELIMITER}(?P<first_number>{_NUMBER}){_DELIMITER}"
    rf"(?:(?P<second_subject>{_SUBJECT}){_DELIMITER})?(?P<second_number>{_NUMBER})"
)
_LIST_LINE = re.compile(rf'^"?(?:{_HEADER_REGEX}|{_PAIR_REGEX})"?$')


def _format_image_name(subject: str, number: str) -> str:
    return f"{subject}/{subject}_{int(number):04d}"


def _read_pairs(list_path: Path) -> list[ImagePair]:
    (_, header), *pair_entries = text.parse_list_entries(list_path, _LIST_LINE, "Abel_Pacheco 1 4")
    fold_count = int(header["fold_count"] or 0)
    matched_count = int(header["matched_count"] or 0)
    if fold_count < 2 or not matched_count:
        raise UserError(f"{list_path} must start with its numbers of folds and of matched pairs a fold, like '10 300'.")
    fold_size = 2 * matched_count
    if len(pair_entries) != fold_count * fold_size:
        raise UserError(f"{list_path} declares {fold_count * fold_size:,} pairs and holds {len(pair_entries):,}.")
    pairs = []
    for index, (line_number, match) in enumerate(pair_entries):
        fold_index, index_in_fold = divmod(index, fold_size)
        is_same_subject = match["second_subject"] is None
        if not match["first_subject"] or is_same_subject != (index_in_fold < matched_count):
            raise UserError(
                f"{list_path}, line {line_number}: each fold must hold {matched_count} matched pairs, "
                f"then {matched_count} others."
            )
        first_name = _format_image_name(match["first_subject"], match["first_number"])
        second_name = _format_image_name(match["second_subject"] or match["first_subject"], match["second_number"])
        pairs.append(ImagePair(first_name, second_name, is_same_subject, fold_index + 1))
    return pairs


def read_lfw(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index the images in `tree` and the pairs that `pairs.txt` in `list_tree` defines."""
    list_matches = list_tree.find_files(r"pairs\.txt")
    if not list_matches:
        raise UserError(
            f"{tree.root} is named like LFW, and pairs.txt is missing from {list_tree.root}. Put it there, or name its "
            "directory with --lists. If these are your own people, add --dataset folders."
        )
    pairs = _read_pairs(require_single_list_file(list_matches, "pairs.txt", list_tree.root))
    images = tree.parse(_IMAGE_PATTERN)
    validate_unique_images(images, ["subject", "number"])
    path_by_name = {
        _format_image_name(subject, number).lower(): path for path, subject, number in images.itertuples(index=False)
    }
    return create_pair_samples("lfw", tree, pairs, path_by_name)


READER = Reader(read_lfw, _IMAGE_PATTERN, _EXAMPLE_PATH, _REMNANT_PATTERN)
