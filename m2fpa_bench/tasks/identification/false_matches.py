"""Counts of false matches in a gallery search: by subject, and by group of probes.

A false match is a score above the threshold between a probe and an enrolled subject who is another person. The false
match rate (FMR) is their proportion among all such impostor pairs, and FAR is a target for it.

A grouping is one partition of the probes, by pose or by a metadata column. A probe that is not scored (`is_scored`)
gave no face to compare, and is in no pair.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.metrics.impostors import ImpostorScores
from m2fpa_bench.metrics.intervals import Estimate
from m2fpa_bench.metrics.thresholds import SubjectFalseMatches, select_threshold_ranks
from m2fpa_bench.results.groups import bin_numeric_values
from m2fpa_bench.tasks.common.statistics import STANDARD_GROUPINGS, Grouping
from m2fpa_bench.tasks.identification.search import GallerySearch

# A column describes subjects (such as sex), and not images (such as lighting), if at least this proportion of the
# probes are in the same group as their subject's gallery image.
_MIN_SUBJECT_ATTRIBUTE_AGREEMENT = 0.8
# A false match involves the probe's subject and the enrolled one.
_SUBJECTS_PER_PAIR = 2


def count_false_matches_by_subject(
    search: GallerySearch, impostors: ImpostorScores, thresholds_by_far: Mapping[float, float]
) -> dict[float, SubjectFalseMatches]:
    """Count each subject's false matches at each FAR's threshold, and at a grid of thresholds around it.

    The counts give a threshold's confidence interval. `impostors` are the impostor scores of `search`.
    """
    if not thresholds_by_far:
        return {}
    threshold_grids = _create_threshold_grids(impostors, thresholds_by_far)
    all_thresholds = np.unique(np.concatenate(threshold_grids))
    counts = _count_above_thresholds(search, impostors, all_thresholds)

    # A subject is in the pairs of their own probes, and in one pair with every other subject's probe.
    subject_count = len(search.subjects)
    probe_counts = np.bincount(search.true_subject_indices[search.is_scored], minlength=subject_count)
    pair_counts = probe_counts * (subject_count - 1) + probe_counts.sum() - probe_counts

    false_matches_by_far = {}
    for far, grid in zip(thresholds_by_far, threshold_grids, strict=True):
        descending_grid = grid[::-1]
        grid_counts = counts[:, all_thresholds.searchsorted(descending_grid)]
        false_matches_by_far[far] = SubjectFalseMatches(
            far, descending_grid, search.subjects, grid_counts, pair_counts, _SUBJECTS_PER_PAIR
        )
    return false_matches_by_far


def estimate_fmr_by_group(
    search: GallerySearch,
    impostors: ImpostorScores,
    thresholds: Sequence[float],
    probe_groupings: Sequence[Grouping],
    probes: pd.DataFrame,
    gallery: pd.DataFrame,
) -> list[list[Estimate]]:
    """Return the groups' FMRs in percent, indexed by threshold and then by grouping.

    Under a grouping by an attribute of subjects, a probe is compared only with the enrolled subjects of its own group.
    Under any other, it is compared with the whole gallery.
    """
    subject_groups = {}
    for index, grouping in enumerate(probe_groupings):
        group_indices = _find_subject_groups(search, grouping, probes, gallery)
        if group_indices is not None:
            subject_groups[index] = group_indices

    # Each array of counts has the shape (thresholds, probes). One pass over the impostor scores fills them all.
    whole_gallery_counts = np.zeros((len(thresholds), len(probes)), np.int64)
    within_group_counts = {index: np.zeros_like(whole_gallery_counts) for index in subject_groups}
    if thresholds:
        for probe_indices, subject_indices, scores in impostors.iter_pairs_above(min(thresholds)):
            _accumulate_false_matches(whole_gallery_counts, thresholds, probe_indices, scores)
            for index, counts in within_group_counts.items():
                probe_groups = probe_groupings[index].group_indices[probe_indices]
                is_same_group = subject_groups[index][subject_indices] == probe_groups
                _accumulate_false_matches(counts, thresholds, probe_indices[is_same_group], scores[is_same_group])

    estimates_by_grouping = []
    for index, grouping in enumerate(probe_groupings):
        if index in subject_groups:
            counts = within_group_counts[index]
            pair_counts = _count_within_group_pairs(search, grouping, subject_groups[index])
            # Both subjects of a pair belong to the group, which the confidence interval must allow for.
            group_members_per_pair = _SUBJECTS_PER_PAIR
        else:
            counts = whole_gallery_counts
            pair_counts = search.impostor_pair_counts
            group_members_per_pair = 1
        estimates_by_grouping.append(
            [
                grouping.clusters.estimate_rare_event_rate(probe_counts, pair_counts, group_members_per_pair)
                for probe_counts in counts
            ]
        )
    return [list(estimates) for estimates in zip(*estimates_by_grouping, strict=True)]


def _create_threshold_grids(impostors: ImpostorScores, thresholds_by_far: Mapping[float, float]) -> list[np.ndarray]:
    """Return, for each FAR, its threshold and some impostor scores on either side of it, in ascending order."""
    # A rank is a position from 1 among the impostor scores in descending order.
    ranks_by_far = [select_threshold_ranks(far, impostors.count) for far in thresholds_by_far]
    # A single call finds the scores for all FARs, since each call is a pass over all impostor scores.
    scores = impostors.estimate_kth_highest(np.concatenate(ranks_by_far))
    scores_by_far = np.split(scores, np.cumsum([len(ranks) for ranks in ranks_by_far])[:-1])
    return [
        np.union1d(nearby_scores, np.float32(threshold))
        for nearby_scores, threshold in zip(scores_by_far, thresholds_by_far.values(), strict=True)
    ]


def _count_above_thresholds(search: GallerySearch, impostors: ImpostorScores, thresholds: np.ndarray) -> np.ndarray:
    """Return, as (subjects, thresholds), the false matches that involve each subject. `thresholds` must ascend."""
    counts = np.zeros((len(search.subjects), len(thresholds)), np.int64)
    for probe_indices, enrolled_indices, scores in impostors.iter_pairs_above(thresholds[0]):
        highest_passed_indices = np.searchsorted(thresholds, scores) - 1
        for subject_indices in (search.true_subject_indices[probe_indices], enrolled_indices):
            np.add.at(counts.ravel(), subject_indices * len(thresholds) + highest_passed_indices, 1)
    # A score that passes one threshold also passes all lower ones.
    return counts[:, ::-1].cumsum(axis=1)[:, ::-1]


def _accumulate_false_matches(
    counts: np.ndarray, thresholds: Sequence[float], probe_indices: np.ndarray, scores: np.ndarray
) -> None:
    """Add the impostor `scores` above each threshold to their probes' `counts`, in place."""
    for probe_counts, threshold in zip(counts, thresholds, strict=True):
        np.add.at(probe_counts, probe_indices[scores > np.float32(threshold)], 1)


def _find_subject_groups(
    search: GallerySearch, grouping: Grouping, probes: pd.DataFrame, gallery: pd.DataFrame
) -> np.ndarray | None:
    """Return each enrolled subject's group index (-1 for none), or None if `grouping` does not describe subjects."""
    if grouping.by in STANDARD_GROUPINGS:
        return None
    values = gallery.drop_duplicates("subject").set_index("subject")[grouping.by].reindex(search.subjects)
    group_names = bin_numeric_values(values, probes[grouping.by]).astype(str)
    subject_groups = pd.Index(grouping.group_columns["group"]).get_indexer(group_names)
    agreement = (subject_groups[search.true_subject_indices] == grouping.group_indices).mean()
    return subject_groups if agreement >= _MIN_SUBJECT_ATTRIBUTE_AGREEMENT else None


def _count_within_group_pairs(search: GallerySearch, grouping: Grouping, subject_groups: np.ndarray) -> np.ndarray:
    """Return, for each probe, the number of other enrolled subjects in its group, or 0 if it failed."""
    # The shift by 1 sets aside the subjects of group -1.
    group_sizes = np.bincount(subject_groups + 1, minlength=grouping.group_count + 1)[1:]
    is_true_subject_in_group = subject_groups[search.true_subject_indices] == grouping.group_indices
    return search.is_scored * (group_sizes[grouping.group_indices] - is_true_subject_in_group)
