"""Readers for the head pose datasets AFLW2000 and 300W-LP.

Each image has a .mat file of the same name with its Euler angles and landmarks. Neither dataset labels identities, so
each original photograph counts as one subject.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import create_diagnostic
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.rotations import convert_from_aflw
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import FACE_BOX_COLUMNS, LANDMARK_COLUMNS, ROLL_COLUMN, Samples, validate_unique_images
from m2fpa_bench.dataset.tree import FileTree

_AFLW2000_IMAGE_PATTERN = re.compile(r"(?:^|/)(?P<subject>image\d{5})\.\w+$", re.IGNORECASE)
# All rotated and mirrored versions of one photograph have the same subject.
_300W_LP_IMAGE_PATTERN = re.compile(r"(?:^|/)(?P<subject>(?:AFW|HELEN|IBUG|LFPW)_[^/]+)_\d+\.\w+$", re.IGNORECASE)
_LABEL_SUFFIX = ".mat"
# Papers exclude the images with a larger Euler angle. The column `within_99` is true for the others, and the protocols
# select on it.
_MAX_EULER_DEGREES = 99
# Indices in the 68-point landmark scheme. Left and right are the image's.
_LEFT_EYE_POINTS = slice(36, 42)
_RIGHT_EYE_POINTS = slice(42, 48)
_NOSE_TIP_AND_MOUTH_CORNERS = [30, 48, 54]
# The coordinate of an occluded point in `pt2d`.
_OCCLUDED_COORDINATE = -1


def _read_label_file(path: Path) -> np.ndarray:
    """Return 16 values: 3 Euler angles in degrees, the face box's x, y and side, and 10 landmark coordinates or NaN.

    The box is the square around all points, given by its centre, in pixels. The landmarks are the eyes, the nose tip
    and the mouth corners, and are NaN for a file without `pt3d_68`.
    """
    from scipy.io import loadmat

    try:
        # `Pose_Para` starts with pitch, yaw and roll in radians. `pt3d_68` holds 68 3-D points, and `pt2d` 2-D ones.
        variables = loadmat(path, variable_names=("Pose_Para", "pt3d_68", "pt2d"))
        euler_angles = np.degrees(variables["Pose_Para"].astype(float).ravel()[[0, 1, 2]])
        if "pt3d_68" in variables:
            points = variables["pt3d_68"][:2].T.astype(float)
            eye_centres = [points[_LEFT_EYE_POINTS].mean(axis=0), points[_RIGHT_EYE_POINTS].mean(axis=0)]
            landmarks = np.ravel([*eye_centres, *points[_NOSE_TIP_AND_MOUTH_CORNERS]])
        else:
            points = variables["pt2d"][:2].T.astype(float)
            points = points[points[:, 0] != _OCCLUDED_COORDINATE]
            landmarks = np.full(len(LANDMARK_COLUMNS), np.nan)
        top_left = points.min(axis=0)
        bottom_right = points.max(axis=0)
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(f"{path} is damaged, or lacks Pose_Para and the landmarks: {error!r:.200}") from None
    box_centre = (top_left + bottom_right) / 2
    box_side = (bottom_right - top_left).max()
    return np.concatenate([euler_angles, box_centre, [box_side], landmarks])


def _read_labelled_images(tree: FileTree, image_pattern: re.Pattern[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the table of the images that have a label file, and their (N, 10) landmark coordinates."""
    images = tree.parse(image_pattern)
    label_paths = images.path.map(lambda path: tree.find_sidecar(path, _LABEL_SUFFIX))
    has_labels = label_paths != ""
    labels = np.array([_read_label_file(tree.root / path) for path in label_paths[has_labels]])
    euler_angles, face_boxes, landmarks = np.split(labels, [3, 6], axis=1)
    pitch, yaw, roll = convert_from_aflw(euler_angles).T
    table = images[has_labels].assign(
        subject=images.subject.str.lower(),
        pitch=pitch,
        yaw=yaw,
        within_99=(abs(euler_angles) <= _MAX_EULER_DEGREES).all(axis=1),
    )
    table[ROLL_COLUMN] = roll
    table[FACE_BOX_COLUMNS] = face_boxes
    return table, landmarks


def _create_samples(layout: str, tree: FileTree, table: pd.DataFrame) -> Samples:
    """Return the samples. `has_targets` is false, since no frontal image serves as ground truth for the others."""
    notes = tree.report_unread_files(table.path)
    if extreme_count := (~table.within_99).sum():
        notes.append(
            create_diagnostic(Code.EXTREME_ANGLES_SKIPPED, count=extreme_count, max_degrees=_MAX_EULER_DEGREES)
        )
    return Samples(layout=layout, dataset=layout, root=tree.root, table=table, diagnostics=notes, has_targets=False)


def read_aflw2000(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index AFLW2000 in `tree`, with its landmarks. It has no list files, so `list_tree` is unused."""
    table, landmarks = _read_labelled_images(tree, _AFLW2000_IMAGE_PATTERN)
    validate_unique_images(table, ["subject"])
    table[LANDMARK_COLUMNS] = landmarks
    return _create_samples("aflw2000", tree, table)


def read_300w_lp(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index 300W-LP in `tree`. It has no list files, so `list_tree` is unused."""
    table, _ = _read_labelled_images(tree, _300W_LP_IMAGE_PATTERN)
    return _create_samples("300w-lp", tree, table)


READER = Reader(read_aflw2000, _AFLW2000_IMAGE_PATTERN, "image00050.jpg, beside its .mat", sidecar_suffix=_LABEL_SUFFIX)
# The reader of 300W-LP, "300 Faces in the Wild across Large Poses".
LARGE_POSES = Reader(
    read_300w_lp, _300W_LP_IMAGE_PATTERN, "AFW_134212_1_0.jpg, beside its .mat", sidecar_suffix=_LABEL_SUFFIX
)
