"""The reader for Multi-PIE. File names are `SUBJECT_SESSION_RECORDING_CAMERA_LIGHT`, in any directory structure.

A scene is a capture condition whose images differ only in pose. Here it is the session, the recording (an expression)
and the light. The gallery is the set of enrolled images.
"""

import re

from m2fpa_bench.dataset.pose import list_grid_poses
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import Samples, validate_unique_images
from m2fpa_bench.dataset.tree import FileTree

# The cameras at head height, from yaw -90 to +90. Images of the two elevated cameras are not used.
CAMERA_IDS = ("110", "120", "090", "080", "130", "140", "051", "050", "041", "190", "200", "010", "240")
_EXAMPLE_PATH = "001_01_01_051_06.png"
_IMAGE_PATTERN = re.compile(
    r"(?:^|/)(?P<subject>\d{3})_(?P<session>0[1-4])_(?P<recording>\d\d)_(?P<camera>\d{3})_(?P<light>[01]\d)(?!\d)[^/]*$"
)
# Paths that identify a copy of the dataset in which no image matches `_IMAGE_PATTERN`, for an error message.
_REMNANT_PATTERN = re.compile(r"session0[1-4]/multiview/", re.IGNORECASE)


def read_multipie(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index the images in `tree`. The dataset has no list files, so `list_tree` is unused."""
    images = tree.parse(_IMAGE_PATTERN)
    yaw_by_camera = {
        camera_id: pose.yaw for camera_id, pose in zip(CAMERA_IDS, list_grid_poses("multipie"), strict=True)
    }
    table = images[images.camera.isin(yaw_by_camera)]
    # `visit` numbers the sessions that a subject attended, from 1. Protocols take the gallery from the first visit.
    visit_numbers = table.session.astype(int).groupby(table.subject).rank(method="dense")
    table = table.assign(
        pitch=0.0,
        yaw=table.camera.map(yaw_by_camera),
        visit=visit_numbers.astype(int).astype(str),
        scene=table.session + "/" + table.recording + "/" + table.light,
    )
    validate_unique_images(table, ["subject", "scene", "camera"])
    return Samples(
        layout="multipie",
        dataset="multipie",
        root=tree.root,
        table=table,
        breakdowns=["session", "light"],
        diagnostics=tree.report_unread_files(images.path),
    )


# Papers on Multi-PIE use either of two lights for the gallery.
READER = Reader(read_multipie, _IMAGE_PATTERN, _EXAMPLE_PATH, _REMNANT_PATTERN, has_selectable_gallery_light=True)
