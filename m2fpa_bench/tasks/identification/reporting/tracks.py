"""The report's section on tracks, which compares pooling all frames with using the best frame or a random one.

A track is a sequence of frames of one person that counts as a single probe. An entry is one recognizer and scoring of a
result, and a view is the entries that one report shows. FNMR is the proportion of tracks that are not accepted, at the
threshold for a target rate of false matches (FAR).

Pooling is the quality-weighted mean of the frames' embeddings. The best frame is the one with the highest weight.
"""

from collections.abc import Sequence
from dataclasses import replace

from m2fpa_bench.metrics.error_rates import create_operating_point_metric
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.metrics.thresholds import select_headline_far
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView, get_recognizer_title
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.common.stored_thresholds import get_thresholds
from m2fpa_bench.tasks.common.summary_sentences import format_percent
from m2fpa_bench.tasks.identification.tracks import ALL_FRAMES, BEST_FRAME, POOLING_COLUMN, POOLING_TABLE, RANDOM_FRAME

_HEADING = "Tracks"


def create_track_section(view: ReportView) -> Section:
    """Return the section, which is empty if no probe is a track."""
    entries = _create_strategy_entries(view)
    if not entries:
        return Section(_HEADING)
    track_count = int(entries[0].statistics.probes.iloc[0])
    far = _select_far(entries[0], track_count)
    metrics = (
        [
            RANK1,
            create_operating_point_metric("threshold", "far", far),
            create_operating_point_metric("fnmr", "far", far),
        ]
        if far
        else [RANK1]
    )
    title = f"The {track_count:,} probes that are tracks, each way at its own threshold, with 95% intervals"
    tables = list(
        layouts.build_overall_table(ReportView(entries, ["method", "embedding of"]), "pooling", title, metrics)
    )
    if view.is_comparison or not far:
        return Section(_HEADING, tables)
    return Section(_HEADING, tables, summary_sentences=[_describe_best_recognizer(entries, far)])


def _create_strategy_entries(view: ReportView) -> list[ReportEntry]:
    """Return a copy of each entry for each pooling strategy, with that strategy's statistics.

    A copy's `labels` are the entry's whole label and the strategy's name, such as `all frames`.
    """
    entries = []
    for entry in view.entries:
        table = entry.get_extra_table(POOLING_TABLE)
        if table is None:
            continue
        for strategy, statistics in table.groupby(POOLING_COLUMN, sort=False):
            result = replace(entry.result, statistics=statistics)
            entries.append(replace(entry, result=result, labels=(entry.label, strategy), equivalent_results=[]))
    return entries


def _select_far(entry: ReportEntry, track_count: int) -> float | None:
    """Return the lowest FAR that the tracks' impostor pairs support, or None if there are too few for any."""
    fars = list(get_thresholds(entry, "far", entry.settings.fars))
    # Each track is compared with every enrolled subject but its own.
    return select_headline_far(fars, track_count * (entry.result.summary.data.subjects - 1))


def _describe_best_recognizer(entries: Sequence[ReportEntry], far: float) -> str:
    """Return a sentence on each strategy's FNMR, for the recognizer that is best with all frames."""
    fnmr_metric = create_operating_point_metric("fnmr", "far", far)
    original_entries = [entry for entry in entries if entry.scoring == Scoring.ORIGINAL]
    all_frames_entries = [entry for entry in original_entries if entry.labels[1] == ALL_FRAMES]
    best_entry = min(all_frames_entries, key=lambda entry: entry.get_overall_value(fnmr_metric))
    fnmr_by_strategy = {
        entry.labels[1]: format_percent(entry.get_overall_value(fnmr_metric))
        for entry in original_entries
        if entry.recognizer == best_entry.recognizer
    }
    name = get_recognizer_title(best_entry.result.summary.get_recognizer_display_name(best_entry.recognizer))
    return (
        f"At a FAR of {100 * far:g}%, {name} turns away {fnmr_by_strategy[ALL_FRAMES]} of the tracks by all their "
        f"frames, {fnmr_by_strategy[BEST_FRAME]} by the best, and {fnmr_by_strategy[RANDOM_FRAME]} by a random one."
    )
