"""Training as a CUDA graph, with the graph simulated on the CPU."""

import pytest
import torch

from m2fpa_bench.baselines.m2fpa_gan.method import M2fpaGan
from m2fpa_bench.baselines.train import train
from m2fpa_bench.training import loop
from tests.training.support import SimulatedGraphBackend, load_flat_weights

TRAIN_ARGUMENTS = {
    "preset": "small",
    "without": ["ip", "adv2"],
    "batch_size": 2,
    "steps": 6,
    "settings": {"ema": 0.9, "width": 2, "critic_width": 1},
}


def train_gan(prepared, run_directory, graph_backend, has_learning_rate_tensors):
    """Return the weights after 6 steps with a learning rate that changes at every step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(M2fpaGan, "rate_at", lambda self, step: 1e-4 * (step + 1))
        patch.setattr(loop, "create_graph_backend", lambda _method: graph_backend)
        if has_learning_rate_tensors:
            patch.setattr(M2fpaGan, "_is_on_gpu", property(lambda _: True, lambda *_: None), raising=False)
        return load_flat_weights(train(prepared, run_directory, **TRAIN_ARGUMENTS))


@pytest.fixture(scope="module")
def eager_weights(prepared, tmp_path_factory):
    return train_gan(prepared, tmp_path_factory.mktemp("eager") / "run", None, has_learning_rate_tensors=True)


def test_graph_freezes_learning_rate_that_is_not_tensor(prepared):
    """This shows that the simulation can fail, and why a GPU keeps its learning rates in tensors."""
    expected = train_gan(prepared, "eager", None, has_learning_rate_tensors=False)
    actual = train_gan(prepared, "graphed", SimulatedGraphBackend(), has_learning_rate_tensors=False)
    assert not torch.equal(actual, expected)


def test_graphed_run_equals_eager_run(prepared, eager_weights, capsys):
    backend = SimulatedGraphBackend()
    assert torch.equal(train_gan(prepared, "run", backend, has_learning_rate_tensors=True), eager_weights)
    assert backend.calls == ["warm up"] * 3 + ["replay"] * 3
    assert "without a CUDA graph" not in capsys.readouterr().err


def test_failed_capture_falls_back_to_eager_steps(prepared, eager_weights, capsys):
    backend = SimulatedGraphBackend(should_fail_capture=True)
    assert torch.equal(train_gan(prepared, "run", backend, has_learning_rate_tensors=True), eager_weights)
    assert backend.calls == ["warm up"] * 3
    # benchmarks/gpu_timing.py counts fallbacks by this wording.
    assert capsys.readouterr().err.count("Going on without a CUDA graph") == 1
