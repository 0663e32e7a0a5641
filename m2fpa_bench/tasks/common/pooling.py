"""Pooling of the embeddings of a track's frames into one embedding.

A track is a sequence of video frames of one person that counts as a single probe or gallery image. Its leading frame is
its most frontal one that did not fail. That frame's row represents the whole track, so the pooled embedding replaces
that row's. A row number is an image's position in the index that `prepare` wrote, and a source is a version of the
images, such as `original` or `generated`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.models.kinds import normalize_embeddings
from m2fpa_bench.tasks.common.predictions import GENERATED_SOURCE, Predictions
from m2fpa_bench.tasks.common.quality import compute_frame_weights
from m2fpa_bench.tasks.common.selection import Selection


def pool_tracks(
    selection: Selection, predictions: Predictions, frame_priorities: pd.Series | None = None
) -> Predictions:
    """Return a copy of `predictions` in which each track's leading frame has the track's embedding.

    Args:
        selection: Its `tracks` say which frames belong together.
        predictions: The embeddings of single frames. They are kept as `unpooled`.
        frame_priorities: A positive number for each frame, by row number. If given, a track takes the embedding of
            its frame with the highest. By default it takes the mean of its frames, weighted by their quality.
    """
    tracks = selection.tracks
    if tracks.empty:
        return predictions
    weights = compute_frame_weights(selection.prepared, tracks) if frame_priorities is None else frame_priorities
    use_single_frame = frame_priorities is not None
    outputs = {}
    for model_name, embeddings_by_source in predictions.outputs.items():
        outputs[model_name] = {
            source: _pool_embeddings(embeddings, tracks, weights, use_single_frame)
            for source, embeddings in embeddings_by_source.items()
        }
    # A row is declined if the frontalizer could generate no face from it. A track is declined only if every frame is.
    generated = next(iter(outputs.values())).get(GENERATED_SOURCE)
    declined = {
        row: reason for row, reason in predictions.declined.items() if generated and not generated.has_value[row]
    }
    return replace(predictions, outputs=outputs, declined=declined, unpooled=predictions)


def _pool_embeddings(embeddings: RowValues, tracks: pd.Series, weights: pd.Series, use_single_frame: bool) -> RowValues:
    """Pool one source's embeddings. Frames that have none are ignored."""
    weights = weights[embeddings.has_value[weights.index]]
    if weights.empty:
        return embeddings
    if use_single_frame:
        weights = weights[weights.groupby(tracks).idxmax()]
    leading_rows, track_indices = np.unique(tracks[weights.index], return_inverse=True)
    weighted_sums = np.zeros((len(leading_rows), embeddings.unique_values.shape[1]))
    np.add.at(weighted_sums, track_indices, weights.to_numpy()[:, None] * embeddings.get_unit_vectors(weights.index))
    track_embeddings = normalize_embeddings(weighted_sums, "A track").astype(np.float32)
    # The new embeddings are appended to the stored ones, and the leading rows' `slots` (indices) point to them.
    slots = embeddings.slots.copy()
    slots[leading_rows] = len(embeddings.unique_values) + np.arange(len(leading_rows))
    return RowValues(np.concatenate([embeddings.unique_values, track_embeddings]), slots)
