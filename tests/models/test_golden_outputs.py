"""LightCNN-29 v2 and IR-50 on each backend, against the outputs of their authors' code."""

import json
import runpy
from typing import NamedTuple

import numpy as np
import pytest
import torch

from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.backends.kernels import create_fused_copy
from m2fpa_bench.models.backends.ncnn import translate_to_ncnn
from m2fpa_bench.models.loading.load import load_model
from tests.models.support import is_close


class GoldenCase(NamedTuple):
    """A published network with seeded weights, and the outputs that its authors' code gives for `inputs`."""

    network: torch.nn.Module
    inputs: torch.Tensor
    expected_outputs: np.ndarray


def save_like_published_file(name, state_dict, path):
    if name == "ir50":
        torch.save({key: tensor for key, tensor in state_dict.items() if "num_batches" not in key}, path)
    else:
        contents = {"epoch": 3, "state_dict": {f"module.{key}": tensor for key, tensor in state_dict.items()}}
        torch.save(contents, path, _use_new_zipfile_serialization=False)


@pytest.fixture(scope="module", params=["lightcnn29v2", "ir50"])
def golden_case(request, shared_data_directory, tmp_path_factory):
    """The network is loaded from a file in the format of the published one. Tests must not modify it."""
    name = request.param
    generators = runpy.run_path(str(shared_data_directory / "golden/seeded.py"))
    path = tmp_path_factory.mktemp("golden") / "weights.pth"
    save_like_published_file(name, generators["state_dict"](name), path)
    expected_outputs = np.array(json.loads((shared_data_directory / f"golden/{name}_outputs.json").read_text()))
    return GoldenCase(load_model(f"{name}={path}", Recognizer).network, generators["inputs"](name), expected_outputs)


def test_torch_network_gives_golden_outputs(golden_case):
    assert is_close(golden_case.network(golden_case.inputs), golden_case.expected_outputs)


def test_ncnn_network_gives_golden_outputs(golden_case):
    inputs = golden_case.inputs.numpy()
    ncnn_network, _ = translate_to_ncnn(golden_case.network, inputs[:1])
    assert is_close(ncnn_network(inputs), golden_case.expected_outputs)


@pytest.mark.usefixtures("epilogue")
def test_fused_network_gives_golden_outputs(golden_case):
    fused_network = create_fused_copy(golden_case.network, torch.float32)
    assert is_close(fused_network(golden_case.inputs), golden_case.expected_outputs)
