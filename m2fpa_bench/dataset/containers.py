"""Error messages for datasets whose images are packed in a container format that no reader opens, such as LMDB."""

from collections.abc import Iterable
from pathlib import Path, PurePath

from m2fpa_bench.core.errors import UserError

_EXTRACTION_HINT = "Extract its images as NAME/*.jpg, one directory per person."
_RECORD_IO_DIAGNOSIS = (
    f"an MXNet RecordIO file. {_EXTRACTION_HINT} insightface's rec2image.py does that; then prepare its aligned crops "
    "with --landmarks aligned112."
)
_DIAGNOSIS_BY_SUFFIX = {
    ".rec": _RECORD_IO_DIAGNOSIS,
    ".tfrecord": f"a TFRecord file. {_EXTRACTION_HINT}",
    ".tfrecords": f"a TFRecord file. {_EXTRACTION_HINT}",
    ".mdb": f"an LMDB database. {_EXTRACTION_HINT}",
    ".parquet": f"a Parquet file. {_EXTRACTION_HINT} A table of paths must be saved as CSV.",
}


def validate_no_containers(directory: Path, file_names: Iterable[str]) -> None:
    """Raise a UserError with the format and the remedy if one of `file_names` in `directory` is a known container.

    The known containers are MXNet RecordIO, TFRecord, LMDB and Parquet. Only the suffix is tested.
    """
    for file_name in file_names:
        diagnosis = _DIAGNOSIS_BY_SUFFIX.get(PurePath(file_name).suffix.lower())
        if diagnosis:
            raise UserError(f"Cannot read {directory / file_name}: it is {diagnosis}")
