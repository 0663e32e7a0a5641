"""The reader for the frontal-profile verification pairs of CFP (Celebrities in Frontal-Profile).

`Pair_list_F.txt` and `Pair_list_P.txt` number the frontal and the profile images. For each of ten cross-validation
folds, `Split/FP/NN/same.txt` and `diff.txt` list pairs of those numbers, which show the same person and different
persons. An image's name here is `subject/view/number`.
"""

import re
from collections.abc import Iterator

from m2fpa_bench.core import text
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.pairs import ImagePair, create_pair_samples
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import Samples, validate_unique_images
from m2fpa_bench.dataset.tree import FileTree, require_single_list_file

_EXAMPLE_PATH = "Data/Images/001/frontal/01.jpg"
_IMAGE_REGEX = r"(?P<subject>\d{3})[/\\](?P<view>frontal|profile)[/\\](?P<number>\d\d)\.\w+"
_IMAGE_PATTERN = re.compile(rf"(?:^|/){_IMAGE_REGEX}$", re.IGNORECASE)
_IMAGE_LIST_LINE = re.compile(rf'^(?:"?(?P<index>\d{{1,9}})["\s,;])?.*?{_IMAGE_REGEX}"?$', re.IGNORECASE)
_PAIR_LIST_LINE = re.compile(r'^"?(?P<frontal>\d{1,9})["\s,;|]+(?P<profile>\d{1,9})"?$')
# Paths that identify a copy of the dataset in which no image matches `_IMAGE_PATTERN`, for an error message.
_REMNANT_PATTERN = re.compile(r"(^|/)(pair|image)_list_[fp]\.txt$", re.IGNORECASE)
_FOLD_COUNT = 10


def _read_image_list(list_tree: FileTree, view_letter: str) -> dict[int, str]:
    """Return the image names of view "F" or "P" by index. In a list without indices, entries count from 1."""
    matches = list_tree.find_files(rf"Pair_list_{view_letter}\.txt")
    matches = matches or list_tree.find_files(rf"image_list_{view_letter}\.txt")
    list_path = require_single_list_file(matches, f"Pair_list_{view_letter}.txt", list_tree.root)
    entries = text.parse_list_entries(list_path, _IMAGE_LIST_LINE, f"1 ../{_EXAMPLE_PATH}")
    return {
        int(match["index"] or position): "/".join(match.group("subject", "view", "number")).lower()
        for position, (_, match) in enumerate(entries, 1)
    }


def _read_pairs(list_tree: FileTree) -> Iterator[ImagePair]:
    frontal_names = _read_image_list(list_tree, "F")
    profile_names = _read_image_list(list_tree, "P")
    for fold in range(1, _FOLD_COUNT + 1):
        for file_name, is_same_subject in (("same.txt", True), ("diff.txt", False)):
            relative_path = f"FP/{fold:02d}/{file_name}"
            matches = list_tree.find_files(re.escape(relative_path))
            list_path = require_single_list_file(matches, f"Split/{relative_path}", list_tree.root)
            for line_number, match in text.parse_list_entries(list_path, _PAIR_LIST_LINE, "5,97"):
                frontal_name = frontal_names.get(int(match["frontal"]))
                profile_name = profile_names.get(int(match["profile"]))
                if frontal_name is None or profile_name is None:
                    raise UserError(f"{list_path}, line {line_number}: {match[0]!r} is not in the Pair_list files.")
                yield ImagePair(frontal_name, profile_name, is_same_subject, fold)


def read_cfp(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index the images in `tree` and the pairs that the list files in `list_tree` define."""
    pairs = list(_read_pairs(list_tree))
    images = tree.parse(_IMAGE_PATTERN)
    images["name"] = (images.subject + "/" + images["view"] + "/" + images.number).str.lower()
    validate_unique_images(images, ["name"])
    path_by_name = dict(zip(images["name"], images.path, strict=True))
    return create_pair_samples("cfp", tree, pairs, path_by_name)


READER = Reader(read_cfp, _IMAGE_PATTERN, _EXAMPLE_PATH, _REMNANT_PATTERN)
