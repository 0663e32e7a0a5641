"""Whether two results can be compared by paired tests, and which of their rows are the same probe.

A paired test needs both results to have scored the same photographs. The gallery holds the enrolled images, the probes
are searched for in it, and strangers are probes of subjects who are not enrolled. A result identifies photographs by
their names, by the hashes of their files (the column `photo`), and by the hashes of their pixels (`pixel_hash`). Older
results lack the hashes.

`Result.methods` maps each (recognizer, scoring) to a table with one row for each probe. There, `failure` is empty
unless the image gave no face to compare. A crop is the aligned face that `prepare` cut from a photograph, and
`DataRecord.prepared` holds that command's settings. Each `_find_*_mismatches` function returns clauses for the error
message, and none if the results agree.
"""

from dataclasses import replace
from typing import Any

import pandas as pd

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.results.record import DataRecord
from m2fpa_bench.results.reporting.presenter import TaskPresenter
from m2fpa_bench.results.result import Result

# Ground-truth labels, such as angles in degrees, count as equal within this. It allows for rounding to one decimal.
_LABEL_TOLERANCE = 0.06
# The values of `prepare --landmarks` for images that were already cropped elsewhere.
_PRECROPPED_LANDMARK_MODES = ("none", "aligned112")
_MAX_EXAMPLE_COUNT = 3
# The position of the column that names a probe in `Result.probes`, after the recognizer and the scoring.
_PROBE_NAME_COLUMN_INDEX = 2


def _get_probes(result: Result) -> pd.DataFrame:
    """Return one row for each probe: those of the first recognizer and scoring."""
    return next(iter(result.methods.values()))


def _collect_photographs(result: Result) -> pd.DataFrame:
    """Return the probes and the strangers, with each file hash (`photo`) prefixed by the subject's name."""
    rows = _get_probes(result)
    if "strangers" in result.extras:
        rows = pd.concat([rows, result.extras["strangers"].drop_duplicates("path")])
    if "subject" in rows:
        rows = rows.assign(photo=rows.subject + "/" + rows.photo)
    return rows


def _get_alignment_settings(data: DataRecord) -> dict[str, Any]:
    """Return the settings and weights of `prepare` that determine the crops. The face parser `bisenet` does not."""
    settings = {key: data.prepared[key] for key in ("size", "landmarks", "alignment")}
    weights = {name: value for name, value in data.prepared["weights"].items() if name != "bisenet"}
    return settings | weights


def _is_precropped(data: DataRecord) -> bool:
    return data.prepared["landmarks"] in _PRECROPPED_LANDMARK_MODES


def _find_hash_mismatches(first: Result, second: Result) -> list[str]:
    """Compare the contents of photographs that have the same names, by their hashes."""
    first_data = first.summary.data
    second_data = second.summary.data
    # A copy that was cropped elsewhere has other hashes, but a dataset's published list still identifies its images.
    if _is_precropped(first_data) != _is_precropped(second_data) and not first_data.is_user_listed:
        return []
    if first_data.gallery_photos_hash != second_data.gallery_photos_hash:
        return ["the gallery's photographs differ"]
    first_rows = _collect_photographs(first)
    second_rows = _collect_photographs(second)
    only_in_first = first_rows[(first_rows.failure == "") & ~first_rows.photo.isin(second_rows.photo)]
    only_in_second = second_rows[(second_rows.failure == "") & ~second_rows.photo.isin(first_rows.photo)]
    # A photograph that failed in one result may be any of those that only the other has.
    first_failed_count = (first_rows.failure != "").sum()
    second_failed_count = (second_rows.failure != "").sum()
    if len(only_in_first) <= second_failed_count and len(only_in_second) <= first_failed_count:
        return []
    names = pd.concat([only_in_first, only_in_second]).iloc[:, _PROBE_NAME_COLUMN_INDEX].unique()
    return [f"other photographs lie under the same names ({format_truncated_list(names, _MAX_EXAMPLE_COUNT)})"]


def _find_crop_mismatches(first: Result, second: Result) -> list[str]:
    """Compare a user's photographs without their hashes: the same settings must have produced the same crops."""
    first_data = first.summary.data
    second_data = second.summary.data
    has_failures = any((_get_probes(result).failure != "").any() for result in (first, second))
    expects_equal_crops = (
        not has_failures
        and first_data.is_user_listed
        # Landmarks that the user supplied may differ between two runs, and change the crops.
        and first_data.prepared["landmarks"] != "given"
        and _get_alignment_settings(first_data) == _get_alignment_settings(second_data)
        and first.summary.versions == second.summary.versions
    )
    if expects_equal_crops and first_data.crops_hash != second_data.crops_hash:
        return ["the same settings gave other crops, so the photographs differ"]
    return []


def _format_unshared_examples(first: Result, second: Result) -> str:
    """Return a clause with some subjects, or else paths, that only one result has. It is empty if there are none."""
    for column in ("subject", "path"):
        unshared_values = set(first.probes.get(column, ())) ^ set(second.probes.get(column, ()))
        if unshared_values:
            return f"; {column}s in only one: {format_truncated_list(sorted(unshared_values), _MAX_EXAMPLE_COUNT)}"
    return ""


def _find_name_mismatches(first: Result, second: Result) -> list[str]:
    first_data = first.summary.data
    second_data = second.summary.data
    mismatches = []
    if first_data.probes_hash != second_data.probes_hash:
        examples = _format_unshared_examples(first, second)
        mismatches.append(f"the probes differ ({first_data.probes:,} and {second_data.probes:,}{examples})")
    if first_data.gallery_hash != second_data.gallery_hash:
        mismatches.append(f"the galleries differ ({first_data.subjects:,} and {second_data.subjects:,} subjects)")
    return mismatches


def _find_file_mismatches(first: Result, second: Result) -> list[str]:
    """Compare the photographs by their files' hashes, and if those are not all equal, by their names and contents."""
    first_data = first.summary.data
    second_data = second.summary.data
    has_hashes = first_data.photos_hash and second_data.photos_hash
    if (
        has_hashes
        and first_data.photos_hash == second_data.photos_hash
        and first_data.gallery_photos_hash == second_data.gallery_photos_hash
    ):
        return []
    name_mismatches = _find_name_mismatches(first, second)
    if name_mismatches:
        return name_mismatches
    return _find_hash_mismatches(first, second) if has_hashes else _find_crop_mismatches(first, second)


def _replace_file_hashes(result: Result) -> Result:
    """Return a copy of `result` with the hashes of its photographs' pixels instead of those of their files."""

    def replace_hash_column(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(photo=table.pixel_hash) if "pixel_hash" in table else table

    data = result.summary.data
    data = data.model_copy(update={"photos_hash": data.pixels_hash, "gallery_photos_hash": data.gallery_pixels_hash})
    return replace(
        result,
        summary=result.summary.model_copy(update={"data": data}),
        probes=replace_hash_column(result.probes),
        extras={name: replace_hash_column(table) for name, table in result.extras.items()},
    )


def _find_photograph_mismatches(first: Result, second: Result) -> list[str]:
    """Compare the photographs by their files, and then by their pixels, since files may differ only in metadata."""
    mismatches = _find_file_mismatches(first, second)
    if mismatches and first.summary.data.pixels_hash and second.summary.data.pixels_hash:
        return _find_file_mismatches(_replace_file_hashes(first), _replace_file_hashes(second))
    return mismatches


def _find_label_mismatches(task: TaskPresenter, first: Result, second: Result) -> list[str]:
    """Compare the ground truth against which the probes were scored."""
    first_probes, second_probes = align_probe_rows(_get_probes(first), _get_probes(second))
    for column in task.label_columns:
        if column not in first_probes or column not in second_probes:
            continue
        is_different = abs(first_probes[column].to_numpy() - second_probes[column].to_numpy()) > _LABEL_TOLERANCE
        if is_different.any():
            examples = format_truncated_list(first_probes.path[is_different], _MAX_EXAMPLE_COUNT)
            return [f"they were scored against other labels ({column} of {examples})"]
    return []


def _find_setup_mismatches(first: Result, second: Result) -> list[str]:
    """Compare the task, the dataset and the protocol."""
    first_data = first.summary.data
    second_data = second.summary.data
    mismatches = []
    if first.summary.task != second.summary.task:
        mismatches.append(f"the tasks are {first.summary.task} and {second.summary.task}")
    if first_data.dataset != second_data.dataset:
        mismatches.append(f"the datasets are {first_data.dataset} and {second_data.dataset}")
    # Two versions of a protocol are comparable if they selected the same photographs, which is checked separately.
    is_other_version = (
        first_data.protocol == second_data.protocol and first_data.protocol_version != second_data.protocol_version
    )
    if first_data.protocol_hash != second_data.protocol_hash and not is_other_version:
        lights = (first.summary.settings.gallery_light, second.summary.settings.gallery_light)
        light_clause = f", with the gallery lights {format_truncated_list(lights)}" if lights[0] != lights[1] else ""
        mismatches.append(f"the protocols are {first_data.protocol} and {second_data.protocol}{light_clause}")
    return mismatches


def validate_results_comparable(
    task: TaskPresenter, first_name: str, first: Result, second_name: str, second: Result
) -> None:
    """Raise `UserError` unless two results have the same task, dataset, protocol, photographs and ground truth."""
    mismatches = (
        _find_setup_mismatches(first, second)
        or _find_photograph_mismatches(first, second)
        or _find_label_mismatches(task, first, second)
    )
    if mismatches:
        raise UserError(f"{first_name} and {second_name} cannot be compared: {'; '.join(mismatches)}.")


def _select_hash_column(*tables: pd.DataFrame) -> str | None:
    """Return the best column of hashes that all `tables` have filled, or None."""
    for column in ("pixel_hash", "photo"):
        if all(column in table and (table[column] != "").any() for table in tables):
            return column
    return None


def _get_content_keys(table: pd.DataFrame, hash_column: str | None) -> pd.Series:
    return table.subject.astype(str) + "/" + (table[hash_column] if hash_column else "")


def align_probe_rows(first: pd.DataFrame, second: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Reorder two tables of the same probes so that each position holds the same probe. Their index labels are kept.

    Photographs that both tables have equally often are matched by their hashes, and the others by their names. Tables
    of image pairs, which have no `path`, are returned unchanged: they are already in the order of their list.
    """
    if "path" not in first:
        return first, second
    hash_column = _select_hash_column(first, second)
    identity_columns = ["path", hash_column] if hash_column else ["path"]
    if all(first[column].array.equals(second[column].array) for column in identity_columns):
        return first, second

    first_keys = _get_content_keys(first, hash_column)
    second_keys = _get_content_keys(second, hash_column)
    first_counts = first_keys.value_counts()
    second_counts = second_keys.value_counts().reindex(first_counts.index)
    shared_keys = first_counts.index[first_counts == second_counts]
    # If the two copies name their files differently, the pose is a more reliable order than the path.
    name_columns = ["path"] if set(first.path) == set(second.path) else ["pitch", "yaw", "path"]

    def sort_rows(table: pd.DataFrame, keys: pd.Series) -> pd.DataFrame:
        keyed_table = table.assign(content=keys.where(keys.isin(shared_keys), ""))
        return keyed_table.sort_values(["subject", "content", *name_columns])

    return sort_rows(first, first_keys), sort_rows(second, second_keys)
