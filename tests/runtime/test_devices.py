import pytest
import torch

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.runtime import devices


def raise_missing_kernel_error(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available\nCUDA kernel errors might be reported later")


@pytest.fixture(params=[(False, "its driver does not fit"), (True, "no kernel image")], ids=["driver", "kernel"])
def gpu_failure_reason(request, monkeypatch):
    """Simulates one visible GPU that cannot compute, and returns the reason that messages must give."""
    is_available, reason = request.param
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch, "ones", raise_missing_kernel_error)
    return reason


def test_resolve_device_falls_back_to_cpu_with_one_warning(gpu_failure_reason, capsys):
    assert devices.resolve_device() == "cpu"
    assert devices.resolve_device() == "cpu"
    (warning,) = capsys.readouterr().err.splitlines()
    assert gpu_failure_reason in warning


def test_resolve_device_rejects_requested_broken_gpu(gpu_failure_reason):
    with pytest.raises(UserError, match=gpu_failure_reason):
        devices.resolve_device("cuda")


def test_resolve_device_accepts_rocm_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_AMD_DRIVER_PATH", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_find_gpu_error", lambda _: "")
    assert devices._has_gpu_driver()
    assert devices.resolve_device() == "cuda:0"
