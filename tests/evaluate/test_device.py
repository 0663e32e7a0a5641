"""The GPU pipeline, tested without a GPU.

torch's `meta` device holds no values, so every transfer and every read of a value can be counted. The device `cpu:0`
takes the GPU's code path and computes real values.
"""

from collections import Counter
from dataclasses import dataclass, field
from unittest.mock import MagicMock

import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.evaluate import request as evaluation_request
from m2fpa_bench.inference.device_executor import DeviceExecutor
from m2fpa_bench.inference.lazy_runner import LazyRunner
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.models.backends import compiling, kernels, transfer
from m2fpa_bench.models.backends.torch import TorchRunner
from m2fpa_bench.models.backends.torch_runtime import compile_with_fallback
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.results import load
from m2fpa_bench.store import cache
from tests.support import create_coarse_recognizer, create_frontalizer, run_command

RECOGNIZERS = ["demo-lightcnn", "demo-ir"]
ONE_ROUND_TRIP = {"upload of torch.uint8": 1, "download of torch.uint8": 1}
OVERFLOW_DECLARATION = {"size": 64, "channels": "rgb", "range": (0, 1), "backends": ["half"]}


class TransferCounter(TorchDispatchMode):
    """Counts the copies to and from the meta device, and the waits for it. Every download gives zeros."""

    # What reading a scalar from the device returns.
    scalar_value = 0

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        source_device = args[0].device.type if args and isinstance(args[0], torch.Tensor) else None
        if func is torch.ops.aten._local_scalar_dense.default and source_device == "meta":
            self.counts["wait"] += 1
            return self.scalar_value
        if func is torch.ops.aten._to_copy.default:
            tensor = args[0]
            target_device = (kwargs.get("device") or tensor.device).type
            if target_device != source_device:
                direction = "upload" if target_device == "meta" else "download"
                self.counts[f"{direction} of {tensor.dtype}"] += 1
                if not kwargs.get("non_blocking"):
                    self.counts["wait"] += 1
                if target_device == "cpu":
                    return torch.zeros(tensor.shape, dtype=tensor.dtype)
        return func(*args, **kwargs)


@dataclass
class DeviceLog:
    """The transfers and waits inside each launch, the waits for downloads, and the batch sizes that networks saw."""

    counts_by_batch: list[Counter] = field(default_factory=list)
    download_waits: list[object] = field(default_factory=list)
    network_batch_sizes: set[int] = field(default_factory=set)


@pytest.fixture
def device_log(monkeypatch):
    """Run `evaluate` on the meta device, and log what it does there."""
    log = DeviceLog()
    original_launch = DeviceExecutor.launch_batch
    original_forward = TorchRunner._forward

    def launch_counting(executor, host_batch):
        with TransferCounter() as counter:
            launched_batch = original_launch(executor, host_batch)
        log.counts_by_batch.append(counter.counts)
        return launched_batch

    def run_forward_logging(runner, images, *args, **kwargs):
        log.network_batch_sizes.add(len(images))
        return original_forward(runner, images, *args, **kwargs)

    monkeypatch.setattr(evaluation_request, "resolve_device", lambda name: "meta")
    monkeypatch.setattr(DeviceExecutor, "launch_batch", launch_counting)
    monkeypatch.setattr(transfer, "_wait_for_event", log.download_waits.append)
    monkeypatch.setattr(TorchRunner, "_forward", run_forward_logging)
    return log


@pytest.fixture
def triton_at_any_size(monkeypatch, epilogue):
    monkeypatch.setattr(compiling, "MIN_KERNEL_FRAME_COUNT", 0)


@pytest.mark.parametrize("model", ["demo-frontalizer", "warp3d-net"])
def test_batch_has_one_upload_one_download_and_one_wait(prepared, device_log, model):
    evaluate(prepared, model=model, recognizers=RECOGNIZERS, precision="float32", batch_size=30)
    assert len(device_log.counts_by_batch) == len(device_log.download_waits) == 4
    # The first batch also uploads the constants of the warps.
    assert device_log.counts_by_batch[1:] == [ONE_ROUND_TRIP] * 3
    assert device_log.network_batch_sizes == {30}


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda tensor: tensor.max().item(),
        lambda tensor: tensor.cpu(),
        lambda tensor: torch.ones(3).to(tensor.device),
    ],
    ids=["scalar read", "download", "upload"],
)
def test_transfer_counter_detects_extra_wait(prepared, device_log, synchronize):
    def synchronize_on_output(module, inputs, output):
        synchronize(output)

    model = load_model("demo-ir", Recognizer)
    model.network.register_forward_hook(synchronize_on_output)
    evaluate(prepared, recognizers=[model], precision="float32", batch_size=50)
    assert device_log.counts_by_batch[1]["wait"] > 0


@pytest.mark.usefixtures("triton_at_any_size")
@pytest.mark.parametrize("agrees", [True, False])
def test_triton_kernel_is_checked_on_first_batch_only(prepared, device_log, epilogue, monkeypatch, agrees):
    # The meta device has no values, so the check's outcome is patched. tests/models/test_kernels.py tests the check.
    kernel = MagicMock()
    monkeypatch.setattr(epilogue, "_kernel", kernel)
    monkeypatch.setattr(TransferCounter, "scalar_value", True)
    monkeypatch.setattr(kernels, "_is_within_tolerance", lambda *_: agrees)
    evaluate(prepared, model="demo-frontalizer", recognizers=RECOGNIZERS, precision="float32", batch_size=30)
    launch_count = kernel.__getitem__.call_count
    assert launch_count > 0
    assert (launch_count > 400) == agrees
    assert device_log.counts_by_batch[1:] == [ONE_ROUND_TRIP] * 3


@pytest.mark.usefixtures("triton_at_any_size")
@pytest.mark.parametrize(
    ("recognizers", "compile_option", "uses_triton", "uses_torch_compile"),
    [
        (["demo-ir"], None, True, False),
        (["demo-ir"], True, False, True),
        (["demo-ir"], False, False, False),
        (["demo-ir", create_coarse_recognizer()], None, True, False),
    ],
)
def test_torch_compile_is_used_only_on_request(
    prepared, monkeypatch, recognizers, compile_option, uses_triton, uses_torch_compile
):
    def raise_with_engine(lazy_runner, engine):
        raise InterruptedError(engine)

    monkeypatch.setattr(LazyRunner, "start_runner", raise_with_engine)
    with pytest.raises(InterruptedError) as interruption:
        evaluate(prepared, recognizers=recognizers, device="cpu:0", compile=compile_option)
    (engine,) = interruption.value.args
    assert engine.kernels == uses_triton
    assert engine.compile == uses_torch_compile


def test_triton_kernel_is_used_only_for_large_sets():
    assert not compiling.should_use_kernels(2000)
    assert compiling.should_use_kernels(105_056)


def test_compiler_failure_falls_back_with_one_warning(monkeypatch, capsys):
    def fail_to_compile(graph, inputs):
        raise RuntimeError("no compiler")

    original_compile = torch.compile

    def compile_with_failing_backend(function, **options):
        return original_compile(function, backend=fail_to_compile, **options)

    monkeypatch.setattr(torch, "compile", compile_with_failing_backend)
    double_tensor = compile_with_fallback(lambda tensor: 2 * tensor, "doubling")
    assert [double_tensor(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert capsys.readouterr().err.count("Going on without compiling doubling") == 1


def evaluate_on_host_and_device(prepared, **options):
    """Return the results of the host executor and of the device executor, with no cache shared between them."""
    host_result = load(evaluate(prepared, "host", device="cpu", precision="float32", **options))
    cache.clear()
    return host_result, load(evaluate(prepared, "device", device="cpu:0", precision="float32", **options))


@pytest.mark.parametrize(
    "model",
    ["demo-frontalizer", create_frontalizer(lambda images: images**2)],
    ids=["torch generator", "numpy generator"],
)
def test_device_executor_matches_host_executor(prepared, model):
    options = {"model": model, "recognizers": ["demo-ir", create_coarse_recognizer()], "batch_size": 30}
    expected, actual = evaluate_on_host_and_device(prepared, **options)
    pd.testing.assert_frame_equal(actual.probes, expected.probes, atol=2e-3, rtol=0)
    pd.testing.assert_frame_equal(actual.extras["frontality"], expected.extras["frontality"], atol=0.2, rtol=0)


def test_device_executor_enlarges_small_frontalizer_and_its_mean_face(release):
    run_command("prepare", release, "--landmarks", "given", "--parser", "given", "--size", 128)
    options = {"model": "demo-frontalizer", "recognizers": [create_coarse_recognizer()], "sample": 1}
    expected, actual = evaluate_on_host_and_device("prepared", **options)
    assert actual.metric("l1_mean_face").value.item() == pytest.approx(expected.metric("l1_mean_face").value.item())


class OverflowingNetwork(torch.nn.Module):
    """Its convolution overflows float16. It multiplies the result by `scale`, and returns an image or a vector."""

    def __init__(self, scale, returns_embedding):
        super().__init__()
        self.scale = scale
        self.returns_embedding = returns_embedding
        self.convolution = torch.nn.Conv2d(3, 3, 1, bias=False)
        self.convolution.weight.data = 6e4 * (torch.eye(3) + 1)[..., None, None]

    def forward(self, images):
        outputs = self.convolution(images).float() * self.scale
        return outputs[..., ::8, ::8].flatten(1) if self.returns_embedding else outputs


def test_float16_overflow_is_repeated_in_float32(prepared):
    model = Frontalizer("g", OverflowingNetwork(1 / 24e4, returns_embedding=False), **OVERFLOW_DECLARATION)
    recognizer = Recognizer("r", OverflowingNetwork(1, returns_embedding=True), **OVERFLOW_DECLARATION)
    options = {"model": model, "recognizers": [recognizer], "device": "cpu:0"}
    expected = load(evaluate(prepared, precision="float32", **options)).probes.genuine
    actual = load(evaluate(prepared, precision="float16", **options)).probes.genuine
    assert actual.equals(expected)


def test_output_that_is_infinite_in_float32_stops_the_run(prepared):
    recognizer = Recognizer("r", OverflowingNetwork(torch.inf, returns_embedding=True), **OVERFLOW_DECLARATION)
    with pytest.raises(UserError, match="not finite"):
        evaluate(prepared, recognizers=[recognizer], device="cpu:0")
