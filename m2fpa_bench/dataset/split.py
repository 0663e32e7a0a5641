"""Applying a protocol to a sample table, which has one row per image.

The gallery is the enrolled images, and probes are matched against it. Strangers are probes whose subjects are not
enrolled. A track is the frames of one video, of which one representative frame stands for all. A departure is a
difference from the protocol that makes a result incomparable with published results.

A row's role is the set that it is assigned to: training, gallery, probes or strangers. A user's own data states it in a
`role` column (see `dataset.roles`). A usable row has an empty `failure` column, so its face was cropped.
`representatives` gives for each row the position of its track's representative frame, or else its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, report_items
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.pose import Pose, format_signed_angle, list_grid_poses
from m2fpa_bench.dataset.protocol import Protocol, RowFilter
from m2fpa_bench.dataset.roles import SPLIT_COLUMNS, UNUSED_ROLE
from m2fpa_bench.dataset.row_filters import match_rows
from m2fpa_bench.dataset.samples import compute_degrees_from_frontal
from m2fpa_bench.dataset.sampling import sample_per_pose
from m2fpa_bench.dataset.tracks import find_representative_frames


@dataclass(frozen=True)
class _RoleMasks:
    """Boolean masks over the rows of a sample table. `gallery` and `probes` are subsets of `test`."""

    train: np.ndarray
    test: np.ndarray
    gallery: np.ndarray
    probes: np.ndarray
    strangers: np.ndarray


def _remove_role_condition(row_filter: RowFilter) -> RowFilter:
    return {name: condition for name, condition in row_filter.items() if name.lower() != "role"}


def _find_eligible_rows(binned_table: pd.DataFrame, representatives: np.ndarray, protocol: Protocol) -> np.ndarray:
    """Return a mask of the still images and representative frames that `protocol` may assign a role to."""
    is_eligible = representatives == np.arange(len(binned_table))
    if protocol.poses:
        row_poses = pd.MultiIndex.from_frame(binned_table[["pitch", "yaw"]])
        is_eligible &= row_poses.isin(list_grid_poses(protocol.poses))
    # A user's validation images are excluded, unless the protocol selects its test rows by role or split itself.
    has_split_condition = any(name.lower() in ("role", *SPLIT_COLUMNS) for name in protocol.test)
    if "role" in binned_table and not has_split_condition:
        is_eligible &= (binned_table.role != UNUSED_ROLE).to_numpy()
    return is_eligible


def _assign_roles(table: pd.DataFrame, is_eligible: np.ndarray, protocol: Protocol) -> _RoleMasks:
    """Apply the row filters of `protocol` to the eligible rows."""
    is_stranger = np.zeros(len(table), bool)
    if "role" in table:
        is_stranger = is_eligible & (table.role == "stranger").to_numpy()
    is_train = is_eligible & ~is_stranger & match_rows(table, protocol.train, protocol)
    is_test = is_eligible & ~is_stranger & match_rows(table, protocol.test, protocol)
    is_gallery = is_test & match_rows(table, protocol.gallery or None, protocol)
    is_probe = is_test & match_rows(table, protocol.probes, protocol)
    is_excluded = match_rows(table, protocol.not_probes, protocol)
    if is_stranger.any():
        # Strangers must meet the same conditions as probes, apart from their role.
        for row_filter in (protocol.test, protocol.probes):
            is_stranger &= match_rows(table, _remove_role_condition(row_filter), protocol)
    return _RoleMasks(is_train, is_test, is_gallery, is_probe & ~is_excluded, is_stranger & ~is_excluded)


def _select_validation_gallery(table: pd.DataFrame, is_validation: np.ndarray, protocol: Protocol) -> np.ndarray:
    """Return a mask of each validation subject's usable gallery images, or else of its most frontal usable image."""
    if not protocol.gallery:
        return np.zeros(len(table), bool)
    is_usable = is_validation & (table.failure == "").to_numpy()
    is_gallery = is_usable & match_rows(table, protocol.gallery, protocol)
    unenrolled_rows = table[is_usable & ~table.subject.isin(table.subject[is_gallery])]
    degrees = compute_degrees_from_frontal(unenrolled_rows).fillna(np.inf)
    most_frontal_index = degrees.groupby(unenrolled_rows.subject).idxmin()
    return is_gallery | table.index.isin(most_frontal_index)


def _assign_validation_roles(
    table: pd.DataFrame, is_eligible: np.ndarray, is_train: np.ndarray, protocol: Protocol
) -> _RoleMasks:
    """Move the subjects `protocol.held_out` out of the training rows, and test them in place of the test subjects."""
    is_candidate = is_eligible if protocol.train is None else is_train
    is_validation = is_candidate & table.subject.isin(protocol.held_out).to_numpy()
    is_gallery = _select_validation_gallery(table, is_validation, protocol)
    is_probe = is_validation & ~is_gallery & match_rows(table, _remove_role_condition(protocol.probes), protocol)
    is_probe &= ~match_rows(table, protocol.not_probes, protocol)
    return _RoleMasks(is_train & ~is_validation, is_validation, is_gallery, is_probe, np.zeros(len(table), bool))


def _exclude_gallery_from_probes(masks: _RoleMasks, protocol: Protocol, has_pitch_filter: bool) -> _RoleMasks:
    """Remove gallery images from the probes, since they would match themselves.

    They stay if the protocol explicitly selects no other probes, which serves as a sanity check of a recognizer. That
    exception does not apply with `has_pitch_filter`. They also stay if the protocol's `probes` and `gallery` filters
    are equal.
    """
    is_other_probe = masks.probes & ~masks.gallery
    selects_only_gallery = protocol.probes and not has_pitch_filter and not is_other_probe.any()
    if selects_only_gallery or protocol.probes == protocol.gallery:
        return masks
    return replace(masks, probes=is_other_probe)


def _validate_disjoint_subjects(table: pd.DataFrame, masks: _RoleMasks, protocol: Protocol) -> None:
    """Raise a UserError if a training subject is tested, or a stranger is enrolled."""

    def find_common_subjects(first_mask: np.ndarray, second_mask: np.ndarray) -> list[str]:
        return sorted(set(table.subject[first_mask].unique()) & set(table.subject[second_mask].unique()))

    if not protocol.trains_on_test:
        leaked_subjects = find_common_subjects(masks.train, masks.test | masks.strangers)
        if leaked_subjects:
            examples = format_truncated_list(leaked_subjects)
            raise UserError(f"The protocol {protocol.name} both trains on and tests these subjects: {examples}.")
    if enrolled_strangers := find_common_subjects(masks.strangers, masks.gallery):
        examples = format_truncated_list(enrolled_strangers)
        raise UserError(f"These strangers have a gallery image: {examples}. Give their images the role probe.")


@dataclass(frozen=True)
class Split:
    """The rows of a sample table by role. They keep their index, and their angles are binned as `protocol` says.

    A track has the role of its representative frame. Only `train` also contains its other frames.

    Attributes:
        protocol: The protocol that was applied.
        train: The training rows.
        gallery: The enrolled rows.
        probes: The rows to match against the gallery.
        strangers: The rows to match against the gallery whose subjects are not in it.
        is_sample: Whether `protocol.sample`, the maximum number of probes per pose, removed any probes or strangers.
    """

    protocol: Protocol
    train: pd.DataFrame
    gallery: pd.DataFrame
    probes: pd.DataFrame
    strangers: pd.DataFrame
    is_sample: bool = False

    @classmethod
    def from_protocol(cls, table: pd.DataFrame, protocol: Protocol, pitches: Sequence[float] = ()) -> Self:
        """Split `table` by `protocol`.

        Args:
            table: The complete sample table. With `protocol.held_out`, it needs a prepared dataset's `failure` column.
            protocol: The protocol.
            pitches: If not empty, rows at other pitches are dropped, except from the gallery. No row changes its role.
        """
        binned_table = bin_poses(table, protocol.bin)
        representatives = find_representative_frames(table)
        is_eligible = _find_eligible_rows(binned_table, representatives, protocol)
        masks = _assign_roles(table, is_eligible, protocol)
        if protocol.held_out:
            masks = _assign_validation_roles(table, is_eligible, masks.train, protocol)
        masks = _exclude_gallery_from_probes(masks, protocol, has_pitch_filter=bool(pitches))
        _validate_disjoint_subjects(table, masks, protocol)

        has_selected_pitch = binned_table.pitch.isin(pitches).to_numpy() if pitches else True
        all_probes = binned_table[masks.probes & has_selected_pitch]
        all_strangers = binned_table[masks.strangers & has_selected_pitch]
        probes = sample_per_pose(all_probes, protocol.sample)
        strangers = sample_per_pose(all_strangers, protocol.sample)
        return cls(
            protocol=protocol,
            train=binned_table[(masks.train & has_selected_pitch)[representatives]],
            gallery=binned_table[masks.gallery],
            probes=probes,
            strangers=strangers,
            is_sample=len(probes) < len(all_probes) or len(strangers) < len(all_strangers),
        )

    def get_test_index(self) -> pd.Index:
        """Return the union of the indices of the gallery, the probes and the strangers."""
        return self.gallery.index.union(self.probes.index).union(self.strangers.index)

    def find_subjects_without_gallery(self) -> list[str]:
        """Return the subjects that have probes and no gallery image. It is empty if the protocol has no gallery."""
        if not self.protocol.gallery:
            return []
        return sorted(set(self.probes.subject.unique()) - set(self.gallery.subject))

    def find_complete_pitches(self) -> list[float]:
        """Return the pitches at which the gallery and the probes have exactly the counts that the protocol expects."""
        expected = self.protocol.expected
        if len(self.gallery) != expected.gallery or self.is_sample or self.protocol.held_out:
            return []
        if not expected.probes_per_pose:
            return sorted(set(self.probes.pitch.dropna())) if len(self.probes) == expected.probes else []
        expected_pitches = {pose.pitch for pose in self._list_expected_probe_poses()}
        incomplete_pitches = {pose.pitch for pose in self._find_incomplete_poses()}
        return sorted(expected_pitches - incomplete_pitches)

    def find_departures(self) -> list[Diagnostic]:
        """Return how the gallery and the probes depart from the protocol. Only the most general cause is reported.

        The causes are, in order: validation subjects or sampling, wrong total counts, and wrong counts per pose.
        """
        return self._report_subset_options() or self._report_total_counts() or self._report_incomplete_poses()

    def _list_expected_probe_poses(self) -> list[Pose]:
        """Return the poses of the protocol's grid that `not_probes` does not exclude. Without a grid, it is empty."""
        grid_poses = list_grid_poses(self.protocol.poses) if self.protocol.poses else []
        pose_table = pd.DataFrame(grid_poses, columns=["pitch", "yaw"])
        exclusion_filter = self.protocol.not_probes
        if exclusion_filter and set(exclusion_filter) <= {"pitch", "yaw"}:
            pose_table = pose_table[~match_rows(pose_table, exclusion_filter, self.protocol)]
        return [Pose(*pose) for pose in pose_table.itertuples(index=False)]

    def _find_incomplete_poses(self) -> list[Pose]:
        """Return the poses whose number of probes differs from `expected.probes_per_pose`."""
        expected_count = self.protocol.expected.probes_per_pose
        if not expected_count:
            return []
        probe_counts = self.probes.groupby(["pitch", "yaw"]).size()
        return [pose for pose in self._list_expected_probe_poses() if probe_counts.get(pose, 0) != expected_count]

    def _report_subset_options(self) -> list[Diagnostic]:
        departures = []
        if self.protocol.held_out:
            departures.append(create_diagnostic(Code.VALIDATION_SPLIT, count=len(self.protocol.held_out)))
        if self.is_sample:
            departures.append(create_diagnostic(Code.PROBE_SAMPLE, max_count=self.protocol.sample))
        return departures

    def _report_total_counts(self) -> list[Diagnostic]:
        protocol = self.protocol
        departures = []
        for role, count, expected_count in (
            ("gallery images", len(self.gallery), protocol.expected.gallery),
            ("probes", len(self.probes), protocol.expected.probes),
        ):
            if expected_count is not None and count != expected_count:
                code = Code.TOO_FEW_IMAGES if count < expected_count else Code.TOO_MANY_IMAGES
                departures.append(
                    create_diagnostic(code, count=count, role=role, protocol=protocol.name, expected=expected_count)
                )
        return departures

    def _report_incomplete_poses(self) -> list[Diagnostic]:
        pose_names = [
            f"pitch {format_signed_angle(pose.pitch)} yaw {format_signed_angle(pose.yaw)}"
            for pose in self._find_incomplete_poses()
        ]
        return report_items(Code.INCOMPLETE_POSES, pose_names, expected=self.protocol.expected.probes_per_pose)


def find_pair_departures(pairs: pd.DataFrame, protocol: Protocol) -> list[Diagnostic]:
    """Return a departure if the number of verification `pairs` is not the one that `protocol` expects."""
    expected_count = protocol.expected.pairs
    if expected_count in (None, len(pairs)):
        return []
    return [
        create_diagnostic(Code.PAIR_COUNT_DIFFERS, count=len(pairs), protocol=protocol.name, expected=expected_count)
    ]
