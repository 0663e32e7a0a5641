"""Accuracy for each pair of a gallery pose and a probe pose, on data where everybody has the same poses.

One image of each person is enrolled at each pose in turn, and all other images are probes. Each gallery pose gets its
own threshold for the report's target rate of false matches (FAR). FNMR is the proportion of probes that it does not
accept.

A pose is a (pitch, yaw) in degrees, and the column `estimated` marks one that is a model's estimate and not a label. A
still image belongs to no `track` (video). A scene is a subject's images that differ only in pose. `comparisons` holds
one recognizer's embeddings.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.error_rates import count_allowed_errors, is_accepted
from m2fpa_bench.metrics.thresholds import select_headline_far
from m2fpa_bench.tasks.common.operating_points import HISTOGRAM_TABLE, count_impostor_pairs
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes, Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.task import ScoresByMethod
from m2fpa_bench.tasks.enrolment.configurations import SINGLE_VIEW_SCORING
from m2fpa_bench.tasks.identification.search import GallerySearch

POSE_PAIRS_TABLE = "pose_pairs"
# A pose is used if at least this proportion of the enrolled subjects have an image at it.
_MIN_SUBJECT_COVERAGE = 0.9
_POSE_COLUMNS = ["pitch", "yaw"]


def create_pose_pairs_table(
    selection: Selection, predictions: Predictions, scores_by_method: ScoresByMethod
) -> pd.DataFrame | None:
    """Return `pose_pairs.parquet`: Rank-1 and FNMR for each recognizer, gallery pose and probe pose.

    It is None if fewer than two gallery poses have enough impostor pairs for a threshold.
    """
    tables = []
    for recognizer, _, comparisons in predictions.iter_scorings(real_gallery=False):
        # The FAR is chosen as in the report: from the impostor pairs with one gallery image for each person.
        histogram = scores_by_method[recognizer, SINGLE_VIEW_SCORING].extras[HISTOGRAM_TABLE]
        far = select_headline_far(selection.settings.fars, count_impostor_pairs(histogram))
        gallery_pose_tables = _score_gallery_poses(selection, comparisons, far) if far else []
        if len(gallery_pose_tables) > 1:
            table = pd.concat(gallery_pose_tables, ignore_index=True)
            tables.append(table.assign(recognizer=recognizer, scoring=SINGLE_VIEW_SCORING))
    return pd.concat(tables) if tables else None


def _select_common_pose_images(selection: Selection) -> pd.DataFrame:
    """Return the still images at labelled poses that nearly all subjects have, at the pitch or the yaw nearest to 0."""
    images = selection.rows[~selection.rows.estimated & (selection.rows.track == "")].dropna(subset=_POSE_COLUMNS)
    images = images[images.subject.isin(selection.gallery.subject)]
    subject_counts = images.groupby(_POSE_COLUMNS).subject.transform("nunique")
    images = images[subject_counts >= _MIN_SUBJECT_COVERAGE * selection.gallery.subject.nunique()]
    central_pitch = min(images.pitch, key=abs, default=0)
    central_yaw = min(images.yaw, key=abs, default=0)
    return images[(images.pitch == central_pitch) | (images.yaw == central_yaw)]


def _score_gallery_poses(
    selection: Selection, comparisons: Sequence[GalleryAndProbes], far: float
) -> list[pd.DataFrame]:
    """Return, for each gallery pose that has a threshold for `far`, a table with a row for each probe pose."""
    images = _select_common_pose_images(selection)
    # Where a subject has several images at a pose, that from the scene of their first gallery image is enrolled.
    first_scenes = selection.gallery.drop_duplicates("subject").set_index("subject").scene
    candidates = images[comparisons[0].gallery.has_value[images.index]]
    candidates = candidates.iloc[np.argsort(candidates.scene != candidates.subject.map(first_scenes), kind="stable")]

    tables = []
    for (pitch, yaw), pose_candidates in candidates.groupby(_POSE_COLUMNS):
        gallery = pose_candidates.drop_duplicates("subject")
        probes = images[images.subject.isin(gallery.subject) & ~images.index.isin(gallery.index)]
        search = GallerySearch(comparisons, gallery, probes)
        ranked_probes = search.rank_probes()
        impostors = search.collect_impostor_scores()
        allowed_count = count_allowed_errors(far, impostors.count)
        if not allowed_count:
            continue
        # Only scores above the threshold are accepted, so at most `allowed_count` impostor scores are.
        (threshold,) = impostors.find_kth_highest([allowed_count + 1])
        is_rejected = ~is_accepted(ranked_probes.genuine.to_numpy(), threshold)
        by_probe_pose = probes.assign(rank1=100 * ranked_probes.hit, fnmr=100 * is_rejected).groupby(_POSE_COLUMNS)
        table = by_probe_pose.agg(probes=("path", "size"), rank1=("rank1", "mean"), fnmr=("fnmr", "mean"))
        tables.append(table.reset_index().assign(gallery_pitch=pitch, gallery_yaw=yaw, far=far, threshold=threshold))
    return tables
