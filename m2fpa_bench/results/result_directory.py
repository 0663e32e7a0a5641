"""The output directory of `evaluate`: its file names, whether it is up to date, and how it is safely replaced.

The directory's record, `result.json` (a `Summary`), lists the other files with their hashes.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.outputs import BACKUP_DIRECTORY_NAME, move_to_backup_directory, write_output
from m2fpa_bench.results.record import Summary

logger = get_logger(__name__)

PROBES_FILE = "probes.parquet"
STATISTICS_FILE = "statistics.parquet"
# The report's images of sample faces, of the worst-scoring probes, and of each image corruption of `--degrade`.
FACES_FILE = "faces.jpg"
WORST_PROBES_FILE = "worst.jpg"
DEGRADATIONS_FILE = "degradations.jpg"
# The terminal output in full, and its one-screen form.
TABLES_FILE = "tables.txt"
SHORT_TEXT_FILE = "summary.txt"
REPORT_FILE = "report.html"
# The tables and charts that `report` exports for a publication.
PAPER_DIRECTORY = "paper"
# This empty file shows that `evaluate` wrote the directory, even if it was killed before it wrote the record.
_OWNERSHIP_FILE = ".m2fpa-bench-result"
# A directory that holds either of these is a result.
MARKER_FILES = (_OWNERSHIP_FILE, Summary.FILE)
_BACKUP_ID_LENGTH = 8


def is_intact(directory: Path, summary: Summary, file_name: str) -> bool:
    """Return whether `file_name` exists in `directory` and has the hash that `summary` records for it."""
    path = directory / file_name
    return path.is_file() and fingerprint.hash_file(path) == summary.files.get(file_name)


def _read_summary_if_intact(directory: Path) -> Summary | None:
    """Return the record of `directory`, or None if it is unreadable or any file that it lists is missing or changed.

    Raises:
        UserError: `directory` holds a `result.json` that another program wrote.
    """
    try:
        summary = Summary.read(directory)
    except UserError:
        is_foreign = (directory / Summary.FILE).exists() and not (directory / _OWNERSHIP_FILE).exists()
        if is_foreign:
            raise
        return None
    if all(is_intact(directory, summary, file_name) for file_name in summary.files):
        return summary
    return None


def is_current(directory: Path, inputs_hash: str | None) -> bool:
    """Return whether `directory` holds a complete, unchanged result whose `Summary.inputs` is `inputs_hash`.

    That is a hash of everything that determines a result. If it is None, no result is current.
    """
    summary = _read_summary_if_intact(directory)
    if not inputs_hash or summary is None:
        return False
    return summary.inputs == inputs_hash and (directory / REPORT_FILE).is_file()


def replace_result(directory: Path, summary: Summary, files: Mapping[str, bytes]) -> None:
    """Write a result to `directory`, and move any different result to its subdirectory `earlier/`. Nothing is deleted.

    The record is moved last and written last, so a killed run leaves a directory that the next run can complete.

    Args:
        directory: An existing directory, which the caller has locked.
        summary: The new record.
        files: The contents of the other files, by their names.
    """
    is_unchanged = _read_summary_if_intact(directory) == summary
    (directory / _OWNERSHIP_FILE).touch()
    if not is_unchanged:
        if (directory / Summary.FILE).exists():
            _move_result_to_backup(directory)
        elif (directory / PAPER_DIRECTORY).exists():
            backup_path = move_to_backup_directory(directory, PAPER_DIRECTORY)
            logger.warning(f"The earlier tables were moved to {backup_path}.")
    for file_name, contents in files.items():
        write_output(directory, file_name, contents)
    summary.write(directory)


def _list_result_files(directory: Path) -> list[str]:
    """Return the names of the files that may belong to the result in `directory`, with the record last."""
    file_names = [PROBES_FILE, STATISTICS_FILE, TABLES_FILE, FACES_FILE, REPORT_FILE, PAPER_DIRECTORY]
    with suppress(UserError):
        for file_name in Summary.read(directory).files:
            # An edited record must not cause anything outside the directory to be moved.
            if file_name == Path(file_name).name and file_name.strip("."):
                file_names.append(file_name)
    return [*file_names, Summary.FILE]


def _get_backup_directory(directory: Path) -> Path:
    """Return a path that depends only on the record, so that an interrupted move resumes into the same backup."""
    record_path = directory / Summary.FILE
    status = record_path.stat()
    backup_id = fingerprint.hash_values(fingerprint.hash_file(record_path), status.st_mtime_ns)[:_BACKUP_ID_LENGTH]
    return directory / BACKUP_DIRECTORY_NAME / f"{datetime.fromtimestamp(status.st_mtime):%Y%m%d-%H%M%S}-{backup_id}"


def _move_result_to_backup(directory: Path) -> None:
    file_names = _list_result_files(directory)
    backup_directory = _get_backup_directory(directory)
    backup_directory.mkdir(parents=True, exist_ok=True)
    for file_name in file_names:
        if not (directory / file_name).exists():
            continue
        if (backup_directory / file_name).exists():
            move_to_backup_directory(directory, file_name)
        else:
            (directory / file_name).rename(backup_directory / file_name)
    logger.warning(f"The earlier result was moved to {backup_directory}.")
