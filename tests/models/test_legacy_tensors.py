"""The reader of the file format that torch wrote before 1.6."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models.loading.tensors import read_torch_file


def save_legacy_file(contents):
    path = Path("legacy.pth")
    torch.save(contents, path, _use_new_zipfile_serialization=False)
    return path


def create_state_dict():
    """Return tensors of several dtypes and shapes, two of which share a storage."""
    values = torch.arange(24.0).reshape(2, 3, 4)
    return {
        **{str(dtype): values.to(dtype) for dtype in (torch.float64, torch.bfloat16, torch.int64, torch.bool)},
        "view": values[1, :, 1:].T,
        "empty": torch.zeros(0),
        "scalar": torch.tensor(3),
        "base": values,
        "parameter": torch.nn.Parameter(values + 1),
    }


class DirectoryCreatingObject:
    """Unpickling it creates the directory `unpickled`."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_read_torch_file_returns_saved_contents():
    contents = read_torch_file(save_legacy_file({"epoch": 3, "arch": "LightCNN", "state_dict": create_state_dict()}))
    assert contents["epoch"] == 3
    assert contents["arch"] == "LightCNN"
    torch.testing.assert_close(contents["state_dict"], create_state_dict(), rtol=0, atol=0)


def test_read_torch_file_rejects_code_without_running_it():
    path = save_legacy_file({"state_dict": DirectoryCreatingObject()})
    with pytest.raises(UserError, match=r"pickled object \(\w+.mkdir\)"):
        read_torch_file(path)
    assert not Path("unpickled").exists()


@given(st.floats(0, 0.999))
def test_read_torch_file_rejects_truncated_file(remaining_fraction):
    path = save_legacy_file(create_state_dict())
    os.truncate(path, int(remaining_fraction * path.stat().st_size))
    with pytest.raises(UserError, match=r"is damaged|pickled object"):
        read_torch_file(path)


@pytest.mark.parametrize("is_zip_format", [False, True])
def test_read_torch_file_loads_multi_step_scheduler_state(is_zip_format):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    scheduler_state = torch.optim.lr_scheduler.MultiStepLR(optimizer, [10, 10, 20]).state_dict()
    contents = {"scheduler": scheduler_state, "shape": torch.Size([2, 3]), "ids": {1}, "device": torch.device("cpu")}
    torch.save(contents, "state.pth", _use_new_zipfile_serialization=is_zip_format)
    assert read_torch_file(Path("state.pth")) == contents


@pytest.mark.parametrize("missing_byte_count", [1, 7, 8])
def test_read_torch_file_detects_truncated_length_of_empty_last_storage(missing_byte_count):
    path = save_legacy_file({"empty": torch.zeros(0)})
    os.truncate(path, path.stat().st_size - missing_byte_count)
    with pytest.raises(UserError, match="is damaged"):
        read_torch_file(path)
