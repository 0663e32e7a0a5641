"""Batch norms across ranks, with constant moments in place of a second rank's."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from m2fpa_bench.training import batch_norm


def compute_weight_gradient(run_network):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    inputs = torch.randn(8, 4, requires_grad=True)
    with batch_norm._GlobalBatchNormMode():
        run_network(network, inputs).square().sum().backward()
    return network[0].weight.grad


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_keeps_gradients(monkeypatch, use_reentrant):
    # The count, the sum and the sum of squares of each channel.
    other_rank_moments = torch.tensor([[8.0], [16.0], [64.0]])
    monkeypatch.setattr(batch_norm._DifferentiableSum, "apply", lambda moments: moments + other_rank_moments)
    expected = compute_weight_gradient(lambda network, inputs: network(inputs))
    actual = compute_weight_gradient(partial(checkpoint, use_reentrant=use_reentrant))
    torch.testing.assert_close(actual, expected)
