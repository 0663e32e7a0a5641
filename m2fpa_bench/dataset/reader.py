"""The `Reader` record, which describes a dataset to the rest of the package, and its lookup by entry point.

A layout is the arrangement and naming of a dataset's files. Each has one reader, whose entry point name is the layout's
name. Code that depends on the kind of dataset tests a reader's flags, never that name. List files are the text files
that define a dataset's protocol, such as LFW's `pairs.txt`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from re import Pattern

import numpy as np

from m2fpa_bench.dataset.samples import Samples
from m2fpa_bench.dataset.tree import FileTree

ENTRY_POINT_GROUP = "m2fpa_bench.datasets"
# The layout of the views that the `profiles` command renders from photographs. It has no entry point.
RENDERED_LAYOUT = "rendered"


@dataclass(frozen=True)
class Reader:
    """How to detect and read one layout. `camera_angles` and the later fields apply only to an installed entry point.

    The reason is that commands after `prepare` find the reader again by the layout's name, with `get_reader`.

    Attributes:
        read: Returns the dataset's `Samples`. It takes the `FileTree` of the data and that of its list files, or the
            path of one file if the reader has `suffixes`.
        image_pattern: Matches the relative paths of the layout's images, and thereby detects the layout.
        example: One such path, for error messages.
        remnant_pattern: Matches paths that still identify the dataset in a copy whose images were renamed. Such a copy
            raises an error, instead of being read as a user's own directories.
        sidecar_suffix: The suffix of a file that must accompany each image, such as ".mat".
        suffixes: The suffixes of the file that the reader takes in place of a directory.
        camera_angles: Converts the dataset's (N, 2) pitch and yaw labels to the convention of `pose.Pose`. The default,
            `np.asarray`, changes nothing.
        has_subject_identities: Whether the `subject` column identifies persons.
        has_public_faces: Whether the dataset's terms allow reports to show its faces by default.
        has_selectable_gallery_light: Whether a result stays comparable with published ones under any --gallery-light,
            the illumination of the enrolled images.
        is_user_data: Whether the images are a user's own collection, and not a published dataset.
        is_rendered: Whether the images are views that were rendered from photographs.
        has_equal_image_counts: Whether all subjects of a complete copy have the same number of images.
        expected_column_values: For some columns of the sample table, the values that a complete copy has.
    """

    read: Callable[..., Samples]
    image_pattern: Pattern[str] | None = None
    example: str = ""
    remnant_pattern: Pattern[str] | None = None
    sidecar_suffix: str = ""
    suffixes: Sequence[str] = ()
    camera_angles: Callable[[np.ndarray], np.ndarray] = np.asarray
    has_subject_identities: bool = True
    has_public_faces: bool = False
    has_selectable_gallery_light: bool = False
    is_user_data: bool = False
    is_rendered: bool = False
    has_equal_image_counts: bool = False
    expected_column_values: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)

    def matches_image(self, tree: FileTree, path: str) -> bool:
        """Return whether the image at `path` in `tree` belongs to this layout."""
        if self.image_pattern is None or not self.image_pattern.search(path):
            return False
        return not self.sidecar_suffix or bool(tree.find_sidecar(path, self.sidecar_suffix))


@cache
def load_installed_readers() -> dict[str, Reader]:
    """Return all installed readers, sorted by name."""
    sorted_entries = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name)
    return {entry.name: entry.load() for entry in sorted_entries}


@cache
def get_reader(layout: str) -> Reader:
    """Return the reader of `layout`, in order to test its flags.

    A prepared dataset may come from a reader that is not installed. The result then has the default flags, and its
    `read` is a placeholder.
    """
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=layout):
        return entry.load()
    return Reader(Samples, is_rendered=layout == RENDERED_LAYOUT)
