"""The reader for a user's own images that are listed in a CSV (the layout `own`).

The columns `path` and `subject` are required. Angles, landmarks, `role`, a split, `scene`, `track` and `dataset` are
optional. Results are broken down by every other column. A track is a group of frames that is scored as one sample.
Tables in this module are indexed by the CSV's line numbers, and `csv_path` serves in error messages.

A role assigns an image to training, the gallery (the enrolled images), the probes (the queries) or the strangers
(queries of persons who are not enrolled); see `dataset.roles`. A split is a column of `SPLIT_COLUMNS`, with values such
as `train` and `test`. Images of one subject and `scene` differ only in pose. `dataset` names the namespace of the
subject ids. A breakdown is a column by which results are grouped.
"""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import pandas as pd

from m2fpa_bench.core import text
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.numbers import is_missing_value
from m2fpa_bench.core.video import is_video
from m2fpa_bench.dataset.angles import ANGLE_NAMES, convert_angle_table, read_angles
from m2fpa_bench.dataset.landmarks import parse_landmark_columns
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.roles import ROLE_BY_SYNONYM, SPLIT_COLUMNS, TEST_ROLE, UNUSED_ROLE, resolve_test_roles
from m2fpa_bench.dataset.samples import LANDMARK_COLUMNS, RESERVED_COLUMNS, ROLL_COLUMN, USER_COLUMN_SUFFIX, Samples

_LAYOUT = "own"
# The columns that have a built-in meaning, and so are not breakdowns.
_STANDARD_COLUMNS = {
    *("path", "subject", "pitch", "yaw", "role", "scene", "dataset", "track"),
    ROLL_COLUMN,
    *LANDMARK_COLUMNS,
}


def read_csv_dataset(csv_path: Path, convention: str = "m2fpa") -> Samples:
    """Index the images that a CSV lists.

    Args:
        csv_path: The CSV. The image paths in it are relative to its directory.
        convention: The convention of its angles, "m2fpa" or "aflw" (see `core.rotations`).
    """
    table = text.read_table(csv_path, ["path", "subject"])
    for column in ("path", "subject"):
        text.reject_invalid_rows(table[column] == "", csv_path, f"the {column} is empty")
    table["path"] = _resolve_path_spellings(csv_path.parent, map(_normalize_path, table.path))
    table["subject"] = table.subject.map(text.normalize_name)
    _validate_unique_paths(table.path, csv_path)
    _validate_subject_case(table.subject, csv_path)
    _validate_any_image_exists(table.path, csv_path)

    # A user's column gets a suffix if this package uses its name. `track` has the same meaning in both.
    table = table.rename(columns={name: name + USER_COLUMN_SUFFIX for name in RESERVED_COLUMNS if name != "track"})
    if convention == "aflw":
        table, notes = _convert_euler_angle_columns(table, csv_path)
    else:
        table, notes = _parse_angle_columns(table, csv_path)
    if set(LANDMARK_COLUMNS) & set(table):
        table[LANDMARK_COLUMNS] = parse_landmark_columns(table, csv_path)
    table["role"] = _parse_roles(table, csv_path)
    table["track"] = _parse_tracks(table, csv_path)
    if unused_count := (table.role == UNUSED_ROLE).sum():
        notes.append(create_diagnostic(Code.VALIDATION_IMAGES_UNUSED, count=unused_count))
    samples = Samples(
        layout=_LAYOUT,
        dataset=_parse_dataset_name(table, csv_path),
        root=csv_path.parent,
        table=table.drop(columns="dataset", errors="ignore"),
        breakdowns=[column for column in table if column not in _STANDARD_COLUMNS],
        diagnostics=notes,
    )
    return resolve_test_roles(samples)


def _normalize_path(path: str) -> str:
    """Return `path` with forward slashes and without redundant components such as `./`."""
    return Path(os.path.normpath(path.replace("\\", "/"))).as_posix()


def _resolve_path_spellings(root: Path, paths: Iterable[str]) -> list[str]:
    """Return `paths` as they are spelled under `root`, where an accent or a space may have another Unicode form."""

    @cache
    def list_names_by_normal_form(directory: str) -> dict[str, str]:
        try:
            return {text.normalize_name(name): name for name in os.listdir(root / directory)}
        except (OSError, ValueError):
            return {}

    def resolve_spelling(path: str) -> str:
        if (path.isascii() and " " not in path) or os.path.exists(root / path):
            return path
        directory, separator, name = path.rpartition("/")
        resolved_directory = resolve_spelling(directory) + separator
        return resolved_directory + list_names_by_normal_form(resolved_directory).get(text.normalize_name(name), name)

    return list(map(resolve_spelling, paths))


def _validate_unique_paths(paths: pd.Series, csv_path: Path) -> None:
    is_duplicate = paths.duplicated()
    if is_duplicate.any():
        line_number = is_duplicate.idxmax()
        raise UserError(f"{csv_path}, line {line_number}: {paths[line_number]} is listed twice.")


def _validate_subject_case(subjects: pd.Series, csv_path: Path) -> None:
    """Raise a UserError for subjects such as `Ann` and `ann`, which could be one person or two."""
    names = subjects.drop_duplicates()
    is_case_variant = names.str.casefold().duplicated()
    if is_case_variant.any():
        line_number = is_case_variant.idxmax()
        raise UserError(
            f"{csv_path}, line {line_number}: the subject {names[line_number]!r} is also spelled in another letter "
            "case. Spell one person one way, and give different people different names."
        )


def _validate_any_image_exists(paths: pd.Series, csv_path: Path) -> None:
    if not any((csv_path.parent / path).is_file() for path in paths):
        examples = format_truncated_list(paths, 2)
        raise UserError(f"None of the images in {csv_path} exists. Paths start from the CSV's directory: {examples}.")


def _parse_dataset_name(table: pd.DataFrame, csv_path: Path) -> str:
    """Return the one name in the column `dataset`, or the layout's name if there is none."""
    names = set(table["dataset"]) - {""} if "dataset" in table else set()
    if len(names) > 1:
        raise UserError(
            f"{csv_path}: the dataset column must hold one name, not {format_truncated_list(sorted(names))}."
        )
    return names.pop() if names else _LAYOUT


def _normalize_roles(cells: pd.Series, column: str, csv_path: Path) -> pd.Series:
    """Map the `cells` of `column`, which may be synonyms such as `Query`, to role names."""
    roles = cells.str.lower().map(ROLE_BY_SYNONYM)
    is_unknown = roles.isna()
    if is_unknown.any():
        line_number = is_unknown.idxmax()
        raise UserError(
            f"{csv_path}, line {line_number}: the {column} {cells[line_number]!r} is not train, test, gallery, probe "
            "or stranger."
        )
    return roles


def _find_split_column(table: pd.DataFrame) -> str | None:
    """Return the first of `SPLIT_COLUMNS` in which `table` has a role's name."""
    for column in SPLIT_COLUMNS:
        if column in table and table[column].str.lower().isin(ROLE_BY_SYNONYM).any():
            return column
    return None


def _parse_roles(table: pd.DataFrame, csv_path: Path) -> pd.Series:
    """Return each row's role, from the column `role`, a split column or both. Without either it is `TEST_ROLE`."""
    split_column = _find_split_column(table)
    if split_column is None:
        return _normalize_roles(table.role, "role", csv_path) if "role" in table else pd.Series(TEST_ROLE, table.index)
    splits = _normalize_roles(table[split_column], split_column, csv_path)
    if "role" not in table:
        return splits
    # The split decides for training and validation rows. For test rows, the role may refine it.
    roles = _normalize_roles(table.role.mask(table.role == "", splits), "role", csv_path)
    is_tested = ~splits.isin(["train", UNUSED_ROLE])
    is_refinement = (splits == TEST_ROLE) & (roles != "train")
    has_conflict = is_tested & (roles != splits) & ~is_refinement
    text.reject_invalid_rows(has_conflict, csv_path, f"the role and the {split_column} disagree")
    return roles.where(is_tested, splits)


def _parse_tracks(table: pd.DataFrame, csv_path: Path) -> pd.Series:
    """Return each row's track: `SUBJECT/NAME` if the column `track` names one, a video's path, or else ""."""
    track_names = table.track.str.strip().str.casefold() if "track" in table else pd.Series("", table.index)
    video_paths = table.path.where(table.path.map(is_video), "")
    tracks = (table.subject + "/" + track_names).mask(track_names.map(is_missing_value), video_paths)
    first_roles = table.role.groupby(tracks).transform("first")
    has_conflicting_role = (tracks != "") & (table.role != first_roles)
    text.reject_invalid_rows(
        has_conflicting_role,
        csv_path,
        "the role differs from that of the track's first line, and a track is never split",
    )
    return tracks


def _parse_angle_columns(table: pd.DataFrame, csv_path: Path) -> tuple[pd.DataFrame, list[Diagnostic]]:
    """Return `table` with numeric `pitch` and `yaw` in place of its angle columns, and notes on how they were read."""
    angles, source_columns = read_angles(table, csv_path)
    notes = [
        create_diagnostic(Code.ANGLE_COLUMN_READ, column=column, angle=angle_name)
        for angle_name, column in source_columns.items()
        if column != angle_name
    ]
    if len(source_columns) == 1:
        (present_angle,) = source_columns
        missing_angle = "pitch" if present_angle == "yaw" else "yaw"
        angles[missing_angle] = 0 * angles[present_angle]  # It is NaN where the other angle is.
        notes.append(create_diagnostic(Code.ANGLE_ASSUMED_ZERO, angle=missing_angle))
    table = table.drop(columns=list(source_columns.values()))
    return table.assign(**angles.reindex(columns=["pitch", "yaw"])), notes


def _convert_euler_angle_columns(table: pd.DataFrame, csv_path: Path) -> tuple[pd.DataFrame, list[Diagnostic]]:
    """Return `table` with its AFLW angles converted, and a note. It gets a roll column only if the CSV has one."""
    angles, source_columns = read_angles(table, csv_path, ANGLE_NAMES)
    pitch, yaw, roll = convert_angle_table(angles, "aflw", csv_path).T
    table = table.drop(columns=list(source_columns.values())).assign(pitch=pitch, yaw=yaw)
    if "roll" in source_columns:
        table[ROLL_COLUMN] = roll
    return table, [create_diagnostic(Code.EULER_ANGLES_CONVERTED)]


READER = Reader(read_csv_dataset, suffixes=(".csv", ".tsv", ".txt"), is_user_data=True)
