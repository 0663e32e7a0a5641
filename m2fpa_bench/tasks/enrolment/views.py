"""The choice of the images (views) of each person that are enrolled, so that they cover the poses of the probes.

A direction is the unit vector from the head toward the camera, whose z component is 1 for a frontal image. A scene is a
subject's photographs under the same conditions, which differ only in pose.
"""

import numpy as np
import pandas as pd

from m2fpa_bench.dataset.pose import Pose, compute_camera_axes

# Values are rounded before they are ordered, so that symmetric poses tie in spite of floating-point error.
_DIRECTION_DIGITS = 9
_ANGLE_DIGITS = 6


def choose_views(gallery: pd.DataFrame, probes: pd.DataFrame, view_count: int) -> pd.DataFrame:
    """Choose up to `view_count` images of each subject among those that did not fail.

    The first is the subject's most frontal gallery image. The others come from the gallery if it has enough, or else
    also from the first one's scene, or else from all images. For a subject who has probes, at least one image is not
    chosen.

    Returns:
        The chosen rows of `gallery` and `probes`, subject by subject, in the order of their choice.
    """
    images = pd.concat([gallery, probes[~probes.index.isin(gallery.index)]]).query("failure == ''")
    directions = _compute_directions(images)
    most_frontal_first = np.argsort(-directions[:, 2].round(_DIRECTION_DIGITS), kind="stable")
    images = images.iloc[most_frontal_first]
    directions = directions[most_frontal_first]
    is_gallery = images.index.isin(gallery.index)
    scene_indices = pd.factorize(images.scene)[0]
    pose_shares = probes[["pitch", "yaw"]].fillna(0).round().value_counts(normalize=True)
    probe_directions = _compute_directions(pose_shares.index.to_frame())

    # Every index below is a position in `images`.
    view_indices = []
    for subject_indices in images.groupby("subject").indices.values():
        is_subject_gallery = is_gallery[subject_indices]
        first_index = subject_indices[is_subject_gallery][0]
        is_same_scene = scene_indices[subject_indices] == scene_indices[first_index]
        preferred_pools = (subject_indices[is_subject_gallery], subject_indices[is_subject_gallery | is_same_scene])
        pool = next((pool for pool in preferred_pools if len(pool) >= view_count), subject_indices)
        reserved_probe_count = 0 if is_subject_gallery.all() else 1
        subject_view_count = min(view_count, max(1, len(subject_indices) - reserved_probe_count))
        pool_positions = _choose_covering_directions(
            directions[pool],
            pool.tolist().index(first_index),
            probe_directions,
            pose_shares.to_numpy(),
            subject_view_count,
        )
        view_indices += pool[pool_positions].tolist()
    return images.iloc[view_indices]


def _compute_directions(images: pd.DataFrame) -> np.ndarray:
    """Return the direction of each row as (rows, 3). An unknown angle counts as 0."""
    pose_indices, poses = pd.MultiIndex.from_frame(images[["pitch", "yaw"]].fillna(0)).factorize()
    return np.array([compute_camera_axes(Pose(*pose))[2] for pose in poses])[pose_indices]


def _choose_covering_directions(
    candidates: np.ndarray, first_index: int, probe_directions: np.ndarray, probe_shares: np.ndarray, count: int
) -> list[int]:
    """Greedily choose the candidates that minimize the mean angle from a probe to its nearest chosen candidate.

    Args:
        candidates: Directions as (candidates, 3). A tie goes to the earlier one.
        first_index: The candidate to start from.
        probe_directions: The probes' distinct directions as (poses, 3).
        probe_shares: The proportion of the probes at each of those.
        count: The number of candidates to choose, if there are so many.
    """
    angles = np.arccos((candidates @ probe_directions.T).clip(-1, 1))
    chosen_indices = [first_index]
    while len(chosen_indices) < min(count, len(candidates)):
        nearest_angles = angles[chosen_indices].min(axis=0)
        mean_angles = (np.minimum(angles, nearest_angles) @ probe_shares).round(_ANGLE_DIGITS)
        mean_angles[chosen_indices] = np.inf
        chosen_indices.append(int(mean_angles.argmin()))
    return chosen_indices
