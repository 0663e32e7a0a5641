"""Identification of intact files in unsupported formats, so that an error does not call them damaged.

A file that is given as a model may instead hold stored outputs: embeddings or poses that were computed elsewhere. The
formats here are read as neither.
"""

from pathlib import Path

from m2fpa_bench.core.errors import UserError

# The first value in a torch file of the format before 1.6.
TORCH_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STORED_OUTPUTS_HINT = (
    "Embeddings are read from an .npz file, written by numpy.savez(FILE, names=list(NAMES), embeddings=ARRAY), and "
    "poses from a CSV."
)
_HEADER_LENGTH = 32
_TORCH_MAGIC_BYTES = TORCH_MAGIC_NUMBER.to_bytes(10, "little")
_ZIP_SIGNATURE = b"PK"
# From protocol 2 on, a pickle starts with the opcode PROTO and the protocol's number.
_PICKLE_SIGNATURES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_PICKLE_DESCRIPTION = "a Python pickle (never loaded, because it can run code)"
# A signature is the bytes with which a file of the format starts.
_FORMAT_BY_SIGNATURE = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"MATLAB": "a MATLAB file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a single NumPy array",
}
_FORMAT_BY_SUFFIX = {
    ".pkl": _PICKLE_DESCRIPTION,
    ".pickle": _PICKLE_DESCRIPTION,
    ".joblib": _PICKLE_DESCRIPTION,
    ".mat": "a MATLAB file",
    ".json": "a JSON file",
    ".jsonl": "a JSON Lines file",
    ".xlsx": "an Excel workbook",
    ".params": "an MXNet parameter file",
    ".rec": "an MXNet RecordIO dataset",
}


def _detect_unsupported_format(path: Path) -> str | None:
    """Return a description of the file's format from its first bytes or its suffix, or None if it may be torch's."""
    with path.open("rb") as file:
        header = file.read(_HEADER_LENGTH)
    suffix = path.suffix.lower()
    is_zip_checkpoint = header.startswith(_ZIP_SIGNATURE) and suffix != ".xlsx"
    if is_zip_checkpoint or _TORCH_MAGIC_BYTES in header:
        return None
    for signature, description in _FORMAT_BY_SIGNATURE.items():
        if header.startswith(signature):
            return description
    # A shorter file may be a legacy torch file that was truncated within its magic number.
    if len(header) == _HEADER_LENGTH and header.startswith(_PICKLE_SIGNATURES):
        return _PICKLE_DESCRIPTION
    return _FORMAT_BY_SUFFIX.get(suffix)


def validate_not_unsupported_format(path: Path) -> None:
    """Raise a UserError that names the format of `path`, if it is a known one other than torch's. Nothing is parsed."""
    format_description = _detect_unsupported_format(path)
    if format_description:
        raise UserError(
            f"{path} is {format_description}, which is not a supported format. {STORED_OUTPUTS_HINT} "
            "Give a network as ONNX, or as module:callable."
        )
