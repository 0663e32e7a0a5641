"""The scores of faces that a model rotated from a frontal image to the pose of a real photograph, the target.

The scoring `generated` compares the rotated face with the target. `original` is a baseline that compares the unchanged
frontal image with it.

A probe is one target, with its pose. A source is a version of its image: `original`, `generated` or `target`. The
identity similarity is the cosine of a recognizer's embeddings of the scored image and of the target.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from m2fpa_bench.metrics.angles import ANGLE_ERROR, compute_pose_errors
from m2fpa_bench.metrics.image_quality import IDENTITY_SIMILARITY
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.common.predictions import GENERATED_SOURCE, ORIGINAL_SOURCE, TARGET_SOURCE, Predictions
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.statistics import create_groupings, create_statistics_table, summarize_metrics
from m2fpa_bench.tasks.common.task import Scores

# The angle between the requested pose and a pose estimator's estimate for the scored image.
POSE_ERROR = replace(ANGLE_ERROR, name="pose_error", label="Pose error")
# The same for the target photograph, which shows the estimator's own error.
REAL_POSE_ERROR = replace(ANGLE_ERROR, name="real_pose_error", label="Real", higher_is_better=None)
_SOURCES_BY_SCORING = {Scoring.ORIGINAL: ORIGINAL_SOURCE, Scoring.GENERATED: GENERATED_SOURCE}


def score_rotated_faces(
    selection: Selection, predictions: Predictions, metrics: Sequence[Metric]
) -> Iterator[tuple[str, str, Scores]]:
    """Yield the recognizer, the scoring and the tables of `metrics`.

    Both scorings cover the same probes: those for which the model generated a face.
    """
    probes = selection.probes
    probe_rows = probes.index.to_numpy()
    probe_groupings = create_groupings(probes, probes.subject, selection.breakdowns)
    pose_errors_by_source = _compute_pose_errors(selection, predictions)
    for recognizer, embeddings in predictions.outputs.items():
        is_scored = embeddings[GENERATED_SOURCE].has_value[probe_rows]
        for scoring, source in _SOURCES_BY_SCORING.items():
            image_quality = predictions.image_quality[source]
            measurements = {name: values.get_values_or_nan(probe_rows)[:, 0] for name, values in image_quality.items()}
            measurements[IDENTITY_SIMILARITY.name] = embeddings[source].cosines(
                probe_rows, embeddings[TARGET_SOURCE], probe_rows
            )
            measurements[POSE_ERROR.name] = pose_errors_by_source[source]
            measurements[REAL_POSE_ERROR.name] = pose_errors_by_source[TARGET_SOURCE]
            columns = {name: np.where(is_scored, values, np.nan) for name, values in measurements.items()}
            table = selection.create_result_rows(probes, is_scored, predictions).assign(**columns)
            statistics = create_statistics_table(summarize_metrics(probe_groupings, metrics, table))
            yield recognizer, scoring.value, Scores(table, statistics)


def _compute_pose_errors(selection: Selection, predictions: Predictions) -> dict[str, np.ndarray]:
    """Return, for each source of images, the degrees between each probe's pose and the estimate for its image."""
    probe_rows = selection.probes.index.to_numpy()
    requested_poses = selection.prepared.get_poses(probe_rows)
    errors_by_source = {}
    for source, poses in predictions.poses.items():
        # If no image has an estimate, the outputs have a single column.
        estimated_poses = np.broadcast_to(poses.get_values_or_nan(probe_rows), (len(probe_rows), 3))
        errors_by_source[source] = compute_pose_errors(estimated_poses, requested_poses)[ANGLE_ERROR.name]
    return errors_by_source
