"""The reader for insightface's `.bin` packs of verification pairs.

A pack is a pickle of (encoded images, flags). Images 2i and 2i + 1 form pair i, whose flag says whether they show the
same person. A restricted unpickler reads it, so that the file cannot run code or request a huge allocation.

insightface is a face recognition toolkit. A fold is one of the ten parts of the pairs for cross-validation.
"""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd

from m2fpa_bench.core import limits
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import Samples

_FOLD_COUNT = 10
_MIN_IMAGE_COUNT = 2 * _FOLD_COUNT
_MAX_OPCODES_PER_IMAGE = 30
# A pack labels no identities. A prepared dataset has one file per subject, so each run of this many images gets one
# pseudo-subject.
_IMAGES_PER_GROUP = 1000
# These packs are scored under the protocol of the dataset that they were made from.
_LAYOUT_BY_FILE_STEM = {"lfw": "lfw", "cfp_fp": "cfp"}
# The callables that pickles of numpy arrays and of bytes refer to.
_NUMPY_CALLABLES = ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
_BYTES_CALLABLES = ("encode", "bytes", "bytearray")
_BYTES_MODULES = ("_codecs", "builtins", "__builtin__")


class _NumpyStub:
    """Replaces numpy's arrays, scalars and dtypes while unpickling. It keeps their raw `data` and allocates nothing."""

    def __init__(self, *arguments: object) -> None:
        self.__setstate__(arguments)

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.data = next((item for item in reversed(state) if isinstance(item, bytes | bytearray)), b"")


def _convert_to_bytes(value: object = b"", *ignored_encoding: object) -> bytes:
    """Replace `bytes`, `bytearray` and `_codecs.encode` while unpickling. Pickle stores bytes as Latin-1 text."""
    if isinstance(value, str):
        return value.encode("latin1")
    # `join` raises for an integer, where `bytes(value)` would allocate that many bytes.
    return b"".join([value])  # type: ignore[list-item]


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and resolves only the callables above to their replacements."""

    @override
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_CALLABLES:
            return _NumpyStub
        if module in _BYTES_MODULES and name in _BYTES_CALLABLES:
            return _convert_to_bytes
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _validate_opcodes(data: bytes) -> None:
    """Raise a ValueError if the pickle `data` is too long, or declares a size that would cause a huge allocation."""
    max_opcode_count = _MAX_OPCODES_PER_IMAGE * limits.MAX_PACK_IMAGES
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        integer_argument = argument if isinstance(argument, int) else 0
        # The unpickler grows its memo up to the index that a PUT opcode names.
        has_excessive_memo_index = "PUT" in opcode.name and integer_argument > opcode_index + 1
        if opcode_index > max_opcode_count or has_excessive_memo_index:
            raise ValueError(f"it declares more than the limit of {limits.MAX_PACK_IMAGES:,} images")
        if opcode.name == "FRAME" and integer_argument > len(data):
            raise ValueError("it is cut short")


def _convert_flags(raw_flags: Any, pair_count: int) -> list[bool]:
    """Convert an unpickled array, or a list of Python or numpy scalars, to `pair_count` booleans."""
    if isinstance(raw_flags, _NumpyStub):
        # Whatever the dtype, an element is true if any of its bytes is nonzero.
        flags = np.frombuffer(raw_flags.data, np.uint8).reshape(pair_count, -1).any(axis=1).tolist()
    else:
        flags = [any(flag.data) if isinstance(flag, _NumpyStub) else flag for flag in raw_flags]
    if len(flags) != pair_count or not set(flags) <= {False, True}:
        raise ValueError(f"its {2 * pair_count:,} images need {pair_count:,} true or false flags")
    return list(map(bool, flags))


def _unpickle_pack(data: bytes) -> tuple[list[bytes], list[bool]]:
    """Return the encoded images and the same-person flags in the pickle `data`."""
    _validate_opcodes(data)
    raw_images, raw_flags = _RestrictedUnpickler(io.BytesIO(data), encoding="bytes").load()
    image_count = len(raw_images)
    if image_count % 2 or not _MIN_IMAGE_COUNT <= image_count <= limits.MAX_PACK_IMAGES:
        raise ValueError(
            f"it holds {image_count:,} images, not an even number from {_MIN_IMAGE_COUNT} to {limits.MAX_PACK_IMAGES:,}"
        )
    flags = _convert_flags(raw_flags, image_count // 2)
    images = [_convert_to_bytes(image.data if isinstance(image, _NumpyStub) else image) for image in raw_images]
    return images, flags


def _assign_folds(pair_count: int) -> np.ndarray:
    """Return each pair's fold, from 1. The folds are consecutive and differ in size by at most one pair."""
    fold_sizes = [len(fold) for fold in np.array_split(np.arange(pair_count), _FOLD_COUNT)]
    return np.repeat(np.arange(1, _FOLD_COUNT + 1), fold_sizes)


def read_pack(path: Path) -> Samples:
    """Read the pack at `path` into memory. Each image's `path` in the result is its zero-padded index."""
    if path.stat().st_size > limits.MAX_PACK_BYTES:
        raise UserError(f"{path} is larger than the limit of {limits.MAX_PACK_BYTES:,} bytes.")
    data = path.read_bytes()
    try:
        images, flags = _unpickle_pack(data)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} is not a pack of images and flags, or is damaged: {error}.") from None
    names = [f"{index:07d}" for index in range(len(images))]
    groups = [f"group{index // _IMAGES_PER_GROUP:04d}" for index in range(len(images))]
    pairs = pd.DataFrame({"first": names[::2], "second": names[1::2], "same": flags, "fold": _assign_folds(len(flags))})
    return Samples(
        layout=_LAYOUT_BY_FILE_STEM.get(path.stem.lower(), "pack"),
        dataset="pack",
        root=path,
        table=pd.DataFrame({"path": names, "subject": groups}),
        pairs=pairs,
        encoded=dict(zip(names, images, strict=True)),
    )


READER = Reader(read_pack, suffixes=(".bin",), has_subject_identities=False)
