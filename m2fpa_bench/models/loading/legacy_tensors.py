"""A safe reader of the format that torch wrote before 1.6, which published recognizers such as LightCNN still use.

torch itself opens these files only if it may run their code. Here a file can refer to nothing but tensors and plain
data. It holds five pickles: a magic number, a version, details of the system, the contents, and the keys of the
storages. A storage is the flat array of which tensors are views. Each storage's length and bytes follow the pickles.
"""

import pickle
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, override

import torch
from torch import Tensor

from m2fpa_bench.models.loading.unsupported_formats import TORCH_MAGIC_NUMBER

_DTYPE_BY_STORAGE_CLASS = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_LENGTH_FIELD_BYTE_COUNT = 8


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that allows only tensors and plain containers.

    Args:
        file: The file, positioned at the start of a pickle.
        max_storage_bytes: The limit on the total size of the storages that the pickle may allocate.

    Attributes:
        storages: The zero-filled storages by key. The unpickled tensors are views of them, and the caller fills them.
    """

    def __init__(self, file: BinaryIO, max_storage_bytes: int = 0) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        self._remaining_bytes = max_storage_bytes

    @override
    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "collections", "Counter":
                # A pickle can set attributes on any Python class that it is given, so it gets a function.
                return lambda counts: Counter(counts)
            case "builtins" | "__builtin__", "set":
                return set
            case "torch", "Size" | "device":
                return getattr(torch, name)
            case "torch" | "torch.cuda", _ if name in _DTYPE_BY_STORAGE_CLASS:
                return _DTYPE_BY_STORAGE_CLASS[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: storage[offset:].as_strided(size, stride)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")

    @override
    def persistent_load(self, persistent_id: Any) -> Tensor:
        """Return the storage that a tensor refers to, which is allocated when it is first named."""
        _, dtype, key, _device, element_count, view_metadata = persistent_id
        if key not in self.storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise EOFError("its tensors are larger than the file")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        if not view_metadata:
            return self.storages[key]
        _view_key, offset, length = view_metadata
        return self.storages[key].narrow(0, offset, length)


def _fill_storage(file: BinaryIO, storage: Tensor) -> None:
    """Read one storage's length and bytes from the file's present position into `storage`."""
    expected_length_field = len(storage).to_bytes(_LENGTH_FIELD_BYTE_COUNT, "little")
    if file.read(_LENGTH_FIELD_BYTE_COUNT) != expected_length_field:
        raise EOFError("a storage has a truncated or wrong length")
    read_byte_count = file.readinto(storage.view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
    if read_byte_count != storage.nbytes:
        raise EOFError("a storage is truncated")


def read_legacy_file(path: Path) -> Any:
    """Return the contents of a legacy torch file, with its tensors on the CPU.

    Raises:
        pickle.UnpicklingError: If the file refers to any other class or function.
        Exception: A damaged file can raise nearly anything.
    """
    with path.open("rb") as file:
        if _RestrictedUnpickler(file).load() != TORCH_MAGIC_NUMBER:
            raise ValueError("not a torch file")
        _version = _RestrictedUnpickler(file).load()
        _system_details = _RestrictedUnpickler(file).load()
        unpickler = _RestrictedUnpickler(file, max_storage_bytes=path.stat().st_size)
        contents = unpickler.load()
        storage_keys = _RestrictedUnpickler(file).load()
        if sorted(storage_keys) != sorted(unpickler.storages):
            raise ValueError("it lists other storages than it uses")
        for key in storage_keys:
            _fill_storage(file, unpickler.storages[key])
    return contents
