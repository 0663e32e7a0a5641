"""Building the samples of a verification dataset, such as LFW or CFP, from its list of image pairs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import report_items
from m2fpa_bench.dataset.samples import Samples
from m2fpa_bench.dataset.tree import FileTree


class ImagePair(NamedTuple):
    """One verification trial. The field names are the columns of `Samples.pairs`.

    Attributes:
        first: An image's name in the form `subject/...`, without a suffix.
        second: The other image's name.
        same: Whether both show the same subject.
        fold: The cross-validation fold, from 1.
    """

    first: str
    second: str
    same: bool
    fold: int


def create_pair_samples(
    layout: str, tree: FileTree, pairs: Sequence[ImagePair], path_by_name: Mapping[str, str]
) -> Samples:
    """Return the samples of the images in `pairs`. A missing image keeps its row, so that its pairs count as errors.

    Args:
        layout: The name of the reader and of the dataset.
        tree: The dataset's files.
        pairs: The verification trials.
        path_by_name: The relative path of each image in `tree`, keyed by its name in lower case.
    """
    pair_table = pd.DataFrame(pairs, columns=list(ImagePair._fields))
    image_names = sorted({*pair_table["first"], *pair_table["second"]})
    missing_names = [name for name in image_names if name.lower() not in path_by_name]
    # A missing image gets the nonexistent path `NAME.jpg`.
    paths = {name: path_by_name.get(name.lower(), f"{name}.jpg") for name in image_names}
    table = pd.DataFrame({"path": paths.values(), "subject": [name.partition("/")[0] for name in image_names]})
    diagnostics = report_items(Code.MISSING_PAIR_IMAGES, missing_names, max_examples=2)
    diagnostics += tree.report_unread_files(pd.Series(list(path_by_name.values())))
    return Samples(
        layout=layout,
        dataset=layout,
        root=tree.root,
        table=table.drop_duplicates("path"),
        pairs=pair_table.assign(first=pair_table["first"].map(paths), second=pair_table["second"].map(paths)),
        diagnostics=diagnostics,
        missing_paths=[paths[name] for name in missing_names],
    )
