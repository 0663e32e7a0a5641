"""The warnings of `prepare` about videos that it could use, but that are damaged, in HDR, or show several people.

Their codes are stored beside each shard (the files of one subject's crops), so that a run which reuses the shard
repeats the warnings. HDR is high dynamic range.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, report_items
from m2fpa_bench.core.files import write_text
from m2fpa_bench.store.shard import Crop

DAMAGED = "damaged"
HDR = "hdr"
SEVERAL_PEOPLE = "several_people"
_DIAGNOSTIC_CODES = {
    SEVERAL_PEOPLE: Code.VIDEOS_WITH_SEVERAL_PEOPLE,
    DAMAGED: Code.DAMAGED_VIDEOS,
    HDR: Code.HDR_VIDEOS,
}


@dataclass(frozen=True)
class VideoCrop(Crop):
    """The first crop of a video, with the warning codes of its file."""

    warnings: tuple[str, ...] = ()


def _get_warnings_path(shard_directory: Path, shard_name: str) -> Path:
    return shard_directory / f"{shard_name}.warnings"


def record_warnings(
    shard_directory: Path, shard_name: str, paths: Sequence[str], crops: Iterable[Crop]
) -> Iterator[Crop]:
    """Yield `crops`, one for each of `paths`, and then store their warnings, before the shard is committed."""
    codes_by_path = {}
    for path, crop in zip(paths, crops, strict=True):
        if isinstance(crop, VideoCrop) and crop.warnings:
            codes_by_path[path] = crop.warnings
        yield crop
    if codes_by_path:
        write_text(_get_warnings_path(shard_directory, shard_name), json.dumps(codes_by_path))


def read_warnings(shard_directory: Path, shard_names: Iterable[str]) -> list[Diagnostic]:
    """Return one note for each code that the shards store, naming every video to which it applies."""
    codes_by_path: dict[str, list[str]] = {}
    for shard_name in shard_names:
        warnings_path = _get_warnings_path(shard_directory, shard_name)
        if warnings_path.exists():
            codes_by_path |= json.loads(warnings_path.read_bytes())
    notes = []
    for code, diagnostic_code in _DIAGNOSTIC_CODES.items():
        paths = sorted(path for path, codes in codes_by_path.items() if code in codes)
        notes += report_items(diagnostic_code, paths, max_examples=None)
    return notes
