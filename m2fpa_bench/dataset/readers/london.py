"""The reader for the Face Research Lab London Set, which shows each subject at five yaws with two expressions.

A scene is a capture condition whose images differ only in pose. Here it is the expression. Negative yaw means that the
nose points to the image's left.
"""

import re

from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import Samples, validate_unique_images
from m2fpa_bench.dataset.tree import FileTree

_EXAMPLE_PATH = "neutral_left_profile/001_01.jpg"
_YAW_BY_VIEW = {"left_profile": -90, "left_3quarter": -45, "front": 0, "right_3quarter": 45, "right_profile": 90}
_DIRECTORY_REGEX = rf"(?:^|/)(?P<expression>neutral|smiling)_(?P<view>{'|'.join(_YAW_BY_VIEW)})/"
_IMAGE_PATTERN = re.compile(rf"{_DIRECTORY_REGEX}(?P<subject>\d{{3}})_\d\d\.\w+$", re.IGNORECASE)
# Paths that identify a copy of the dataset in which no image matches `_IMAGE_PATTERN`, for an error message.
_REMNANT_PATTERN = re.compile(_DIRECTORY_REGEX, re.IGNORECASE)
# The dataset has no official split. The subjects whose id is a multiple of this are tested, and the others train.
_TEST_SUBJECT_INTERVAL = 3


def read_london(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index the images in `tree`. The dataset has no list files, so `list_tree` is unused."""
    images = tree.parse(_IMAGE_PATTERN)
    is_test = images.subject.astype(int) % _TEST_SUBJECT_INTERVAL == 0
    table = images.drop(columns="view").assign(
        expression=images.expression.str.lower(),
        scene=images.expression.str.lower(),
        pitch=0.0,
        yaw=images["view"].str.lower().map(_YAW_BY_VIEW),
        split=is_test.map({True: "test", False: "train"}),
    )
    validate_unique_images(table, ["subject", "expression", "yaw"])
    return Samples(
        layout="london",
        dataset="london",
        root=tree.root,
        table=table,
        breakdowns=["expression"],
        diagnostics=tree.report_unread_files(table.path),
    )


READER = Reader(read_london, _IMAGE_PATTERN, _EXAMPLE_PATH, _REMNANT_PATTERN)
