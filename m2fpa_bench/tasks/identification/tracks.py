"""The tables on tracks: each frame's weight, and the accuracy of pooling all frames against that of using one.

A track is a sequence of frames of one person that counts as a single probe or gallery image. Its embedding is pooled
from those of its frames, as their mean weighted by image quality. `unpooled` holds the frames' own embeddings. A method
is one recognizer under one scoring.
"""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from m2fpa_bench.core import fingerprint
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.tasks.common.pooling import pool_tracks
from m2fpa_bench.tasks.common.predictions import MISSING_OUTPUT_REASON, ORIGINAL_SOURCE, Predictions
from m2fpa_bench.tasks.common.quality import compute_frame_weights
from m2fpa_bench.tasks.common.selection import Selection
from m2fpa_bench.tasks.common.statistics import create_groupings, create_statistics_table, summarize_metrics
from m2fpa_bench.tasks.common.task import ScoresByMethod
from m2fpa_bench.tasks.identification.error_rates import compute_one_to_one_statistics
from m2fpa_bench.tasks.identification.search import GallerySearch

FRAMES_TABLE = "frames"
POOLING_TABLE = "pooling"
# The column of that table that names the strategy, and its three values.
POOLING_COLUMN = "pooling"
ALL_FRAMES = "all frames"
BEST_FRAME = "best frame"
RANDOM_FRAME = "random frame"
# An integer of this many hexadecimal digits is exact in a float64.
_HASH_DIGIT_COUNT = 12


def create_frames_table(selection: Selection, unpooled: Predictions) -> pd.DataFrame:
    """Return `frames.parquet`: one row per frame. A track's weights sum to 1; a frame without an embedding has 0.

    `weight` and `failure` are those of the first recognizer. Each further one adds a column `weight_NAME`.
    """
    tracks = selection.tracks
    table = selection.rows.loc[tracks.index, ["track", "path", "subject", "failure"]].astype({"failure": str})
    quality_weights = compute_frame_weights(selection.prepared, tracks)
    for index, (recognizer, outputs) in enumerate(unpooled.outputs.items()):
        has_embedding = outputs[ORIGINAL_SOURCE].has_value[tracks.index]
        weights = quality_weights.where(has_embedding, 0)
        normalized_weights = (weights / weights.groupby(tracks).transform("sum")).fillna(0)
        if index == 0:
            table["weight"] = normalized_weights
            table.loc[~has_embedding & (table.failure == ""), "failure"] = MISSING_OUTPUT_REASON
        else:
            table[f"weight_{recognizer}"] = normalized_weights
    return table


def with_pooling_statistics(
    selection: Selection, predictions: Predictions, scores_by_method: ScoresByMethod
) -> ScoresByMethod:
    """Return `scores_by_method` with the table `pooling` added to each, if any probe is a track.

    That table has the overall statistics of those probes under each pooling strategy. The gallery always uses all of
    its frames.
    """
    track_probes = selection.probes.query("track != ''")
    if track_probes.empty or not predictions.unpooled:
        return scores_by_method
    overall_groupings = create_groupings(track_probes, track_probes.subject)[:1]
    tables_by_method = defaultdict(list)
    for strategy, probe_predictions in _iter_pooling_strategies(selection, predictions, predictions.unpooled):
        all_inputs = probe_predictions.iter_scorings(selection.settings.real_gallery, gallery=predictions)
        for recognizer, scoring, comparisons in all_inputs:
            settings = selection.settings.with_method_thresholds(recognizer, scoring)
            search = GallerySearch(comparisons, selection.gallery, track_probes, settings.template)
            probe_table = search.rank_probes()
            error_rows, _ = compute_one_to_one_statistics(
                search, probe_table, selection.gallery, overall_groupings, settings
            )
            table = create_statistics_table([*summarize_metrics(overall_groupings, [RANK1], probe_table), *error_rows])
            tables_by_method[recognizer, scoring].append(table.assign(**{POOLING_COLUMN: strategy}))
    return {
        method: scores.with_extra(POOLING_TABLE, pd.concat(tables_by_method[method]))
        for method, scores in scores_by_method.items()
    }


def _iter_pooling_strategies(
    selection: Selection, pooled_predictions: Predictions, unpooled: Predictions
) -> Iterator[tuple[str, Predictions]]:
    """Yield each strategy's name and its embeddings of the tracks."""
    yield ALL_FRAMES, pooled_predictions
    yield BEST_FRAME, pool_tracks(selection, unpooled, compute_frame_weights(selection.prepared, selection.tracks))
    yield RANDOM_FRAME, pool_tracks(selection, unpooled, _draw_random_priorities(selection))


def _draw_random_priorities(selection: Selection) -> pd.Series:
    """Return a positive pseudo-random number for each frame, which depends only on its path and the seed.

    `pool_tracks` takes each track's frame with the highest number.
    """
    seed = selection.settings.seed
    paths = selection.rows.path[selection.tracks.index]
    return 1.0 + paths.map(lambda path: int(fingerprint.hash_values(path, seed)[:_HASH_DIGIT_COUNT], 16))
