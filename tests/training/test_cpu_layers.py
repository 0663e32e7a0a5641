"""The replacements for torch's slow CPU layers."""

import copy

import pytest
import torch
from torch import nn

from m2fpa_bench.training.cpu_layers import replace_slow_cpu_layers


@pytest.fixture
def original_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.PReLU(4), nn.Conv2d(4, 4, 3, 2, groups=4), nn.GroupNorm(2, 4), nn.PReLU(init=-0.7)
    )


@pytest.fixture
def replaced_network(original_network):
    network = copy.deepcopy(original_network)
    replace_slow_cpu_layers(network)
    return network


def compute_output_and_gradients(network, inputs, uses_autocast):
    with torch.autocast("cpu", enabled=uses_autocast):
        output = network(inputs)
    return [output, *torch.autograd.grad(output.float().sin().sum(), [inputs, *network.parameters()])]


def test_only_slow_layers_are_replaced(original_network, replaced_network):
    layer_pairs = zip(original_network, replaced_network, strict=True)
    assert [type(original) is not type(replaced) for original, replaced in layer_pairs] == [False] + [True] * 4


@pytest.mark.parametrize(("uses_autocast", "relative_tolerance"), [(False, 1e-5), (True, 0.1)])
def test_replaced_layers_match_torch(original_network, replaced_network, uses_autocast, relative_tolerance):
    inputs = torch.randn(4, 3, 9, 9, requires_grad=True)
    expected_tensors = compute_output_and_gradients(original_network, inputs, uses_autocast)
    actual_tensors = compute_output_and_gradients(replaced_network, inputs, uses_autocast)
    for expected, actual in zip(expected_tensors, actual_tensors, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).norm() <= relative_tolerance * expected.norm()
