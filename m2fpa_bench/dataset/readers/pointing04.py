"""The reader for the Pointing'04 head pose database, which has two series of images per subject.

A file name holds the subject, the series, an image number, the tilt and the pan. Both angles have the opposite sign of
this package's pitch and yaw.

A series is one recording of all poses. It serves as the `scene`, the group of images that differ only in pose. The
table holds the negated tilt and pan, and `camera_angles` later converts them to the direction of the camera.
"""

import re

from m2fpa_bench.dataset.pose import convert_pan_tilt_to_camera_angles
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import Samples, validate_unique_images
from m2fpa_bench.dataset.tree import FileTree

_EXAMPLE_PATH = "Person08/person08123-30+45.jpg"
_IMAGE_PATTERN = re.compile(
    r"(?:^|/)person(?:ne)?(?P<subject>\d\d)(?P<series>[12])\d\d(?P<tilt>[+-]\d+)(?P<pan>[+-]\d+)\.\w+$",
    re.IGNORECASE,
)
# Paths that identify a copy of the dataset in which no image matches `_IMAGE_PATTERN`, for an error message.
_REMNANT_PATTERN = re.compile(r"(^|/)person(ne)?\d{3,5}[+-]\d+[+-]\d+", re.IGNORECASE)


def read_pointing04(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index the images in `tree`. The dataset has no list files, so `list_tree` is unused."""
    images = tree.parse(_IMAGE_PATTERN)
    # The directory Front/ has additional frontal images, which would duplicate a pose of each series.
    table = images[~images.path.str.contains(r"(?:^|/)front/[^/]*$", case=False)]
    table = table.assign(pitch=-table.tilt.astype(float), yaw=-table.pan.astype(float), scene=table.series)
    validate_unique_images(table, ["subject", "series", "pitch", "yaw"])
    return Samples(
        layout="pointing04",
        dataset="pointing04",
        root=tree.root,
        table=table.drop(columns=["tilt", "pan"]),
        breakdowns=["series"],
        diagnostics=tree.report_unread_files(images.path),
    )


READER = Reader(
    read_pointing04,
    _IMAGE_PATTERN,
    _EXAMPLE_PATH,
    _REMNANT_PATTERN,
    camera_angles=convert_pan_tilt_to_camera_angles,
    has_public_faces=True,
    has_equal_image_counts=True,
)
