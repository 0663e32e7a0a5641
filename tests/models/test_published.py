"""Loading the published networks from files in the formats in which they are distributed."""

from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.backends.ncnn import translate_to_ncnn
from m2fpa_bench.models.backends.runner_factory import convert_to_torch
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.networks.irnet import IRNet
from m2fpa_bench.models.networks.lightcnn import LightCNN
from tests.models.support import is_close
from tests.support import run_failing_command


@pytest.fixture(scope="module")
def facexlib_irse50():
    from facexlib.recognition.arcface_arch import Backbone

    torch.manual_seed(0)
    return Backbone(50, 0.6, "ir_se").eval().requires_grad_(False)


@pytest.fixture(scope="module")
def irse50_path(facexlib_irse50, tmp_path_factory):
    path = tmp_path_factory.mktemp("irse50") / "weights.pth"
    torch.save(facexlib_irse50.state_dict(), path)
    return path


@pytest.fixture(scope="module")
def irse50(irse50_path):
    return load_model(f"irse50={irse50_path}", Recognizer)


def test_irse50_on_ncnn_matches_facexlib(irse50, facexlib_irse50):
    images = torch.rand(1, 3, 112, 112, generator=torch.Generator().manual_seed(0))
    ncnn_network, _ = translate_to_ncnn(irse50.network, images.numpy())
    embedding = ncnn_network(images.numpy())
    assert is_close(embedding / np.linalg.norm(embedding), facexlib_irse50(images))


def test_irse50_takes_bgr_input(irse50):
    assert irse50.channels == "bgr"


def test_evaluate_rejects_irse50_file_as_ir50(prepared, irse50_path):
    assert "is IR-SE-50, not IR-50" in run_failing_command("evaluate", prepared, "--recognizer", f"ir50={irse50_path}")


@pytest.fixture(scope="module")
def lightcnn_state_dict():
    torch.manual_seed(0)
    return LightCNN().state_dict()


@pytest.fixture(scope="module")
def lightcnn_path(lightcnn_state_dict, tmp_path_factory):
    path = tmp_path_factory.mktemp("lightcnn") / "weights.pth"
    torch.save(lightcnn_state_dict, path)
    return path


@pytest.fixture(scope="module")
def safetensors_path(lightcnn_state_dict, tmp_path_factory):
    path = tmp_path_factory.mktemp("lightcnn") / "weights.safetensors"
    safetensors.torch.save_file({f"module.{key}": tensor for key, tensor in lightcnn_state_dict.items()}, path)
    return path


def assert_lightcnn_weights_equal(path, expected_state_dict):
    state_dict = load_model(f"lightcnn29v2={path}", Recognizer).network.state_dict()
    for key, expected in expected_state_dict.items():
        assert torch.equal(state_dict[key], expected), key


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model.", "model.backbone.module."]
)
def test_load_model_reads_prefixed_weights_saved_on_gpu(lightcnn_state_dict, prefix, monkeypatch):
    state_dict = {prefix + key: tensor for key, tensor in lightcnn_state_dict.items()}
    if "model" in prefix:  # A trainer such as Lightning also saves modules beside the network.
        state_dict["loss.centres"] = torch.ones(2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save({"state_dict": state_dict} if prefix else state_dict, "weights.pth")
    assert_lightcnn_weights_equal("weights.pth", lightcnn_state_dict)


def test_load_model_reads_safetensors(safetensors_path, lightcnn_state_dict):
    assert_lightcnn_weights_equal(safetensors_path, lightcnn_state_dict)


def test_load_model_rejects_truncated_safetensors(safetensors_path):
    Path("truncated.safetensors").write_bytes(safetensors_path.read_bytes()[:9999])
    with pytest.raises(UserError, match="damaged"):
        load_model("lightcnn29v2=truncated.safetensors", Recognizer)


def insert_batch_norms(model):
    """Return an equivalent ONNX model like the published SFace: convolutions without a bias, each with a batch norm."""
    epsilon = 1e-3
    rng = np.random.default_rng(0)
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if node.op_type != "Conv":
            continue
        bias = onnx.numpy_helper.to_array(initializers[node.input.pop()])
        variance = rng.uniform(0.5, 2, len(bias))
        mean = rng.normal(size=len(bias))
        output_name = node.output[0]
        norm_parameters = {
            f"{output_name}_scale": np.sqrt(variance + epsilon),
            f"{output_name}_shift": bias + mean,
            f"{output_name}_mean": mean,
            f"{output_name}_variance": variance,
        }
        for name, values in norm_parameters.items():
            graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
        node.output[0] = f"{output_name}_unnormalized"
        norm_inputs = [node.output[0], *norm_parameters]
        nodes.append(onnx.helper.make_node("BatchNormalization", norm_inputs, [output_name], epsilon=epsilon))
    new_graph = onnx.helper.make_graph(nodes, "sface", graph.input, graph.output, graph.initializer)
    return onnx.helper.make_model(new_graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def test_sface_in_torch_matches_opencv(weights_directory, find_photograph):
    folded_path = weights_directory / "sface_test.onnx"
    onnx.save(insert_batch_norms(onnx.load(folded_path)), "unfolded.onnx")
    bgr_crop = cv2.resize(cv2.imread(str(find_photograph(1)))[40:240, 90:290], (112, 112))
    expected = cv2.FaceRecognizerSF.create(str(folded_path), "").feature(bgr_crop)
    images = torch.tensor(bgr_crop[..., ::-1].transpose(2, 0, 1)[None].astype(np.float32))
    for path in (folded_path, "unfolded.onnx"):
        network = convert_to_torch(load_model(f"sface={path}", Recognizer)).network
        assert abs(network(images).numpy() - expected).max() < 1e-4


def test_evaluate_identifies_lightcnn_v1_file(prepared, lightcnn_state_dict):
    torch.save({key.replace("fc.", "fc.filter."): tensor for key, tensor in lightcnn_state_dict.items()}, "v1.pth")
    assert "LightCNN-29 v1" in run_failing_command("evaluate", prepared, "--recognizer", "lightcnn29v2=v1.pth")


def test_evaluate_rejects_recognizer_state_dict_as_frontalizer(prepared, lightcnn_path):
    message = run_failing_command("evaluate", prepared, "--recognizer", "demo-ir", "--model", lightcnn_path)
    assert "is LightCNN-29 v2, not a frontalizer" in message


def test_evaluate_rejects_recognizer_checkpoint_as_frontalizer(prepared):
    assert "is a recognizer" in run_failing_command(
        "evaluate", prepared, "--recognizer", "demo-ir", "--model", "demo-lightcnn"
    )


def test_evaluate_rejects_frontalizer_checkpoint_as_recognizer(prepared, checkpoint):
    assert "is a frontalizer" in run_failing_command("evaluate", prepared, "--recognizer", checkpoint)


def test_evaluate_rejects_other_architecture_under_published_name(prepared):
    assert "not IR-50" in run_failing_command("evaluate", prepared, "--recognizer", "ir50=demo-ir")


def test_evaluate_rejects_truncated_checkpoint(prepared, lightcnn_path):
    Path("truncated.pth").write_bytes(lightcnn_path.read_bytes()[:20_000_000])
    assert "damaged" in run_failing_command("evaluate", prepared, "--recognizer", "lightcnn29v2=truncated.pth")


class FileCreatingObject:
    """Unpickling it creates the file `unpickled`."""

    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    "contents",
    [{"state_dict": {}, "args": FileCreatingObject()}, IRNet(16, (4,), (1,), 4)],
    ids=["object_beside_state_dict", "whole_module"],
)
def test_load_model_rejects_pickled_object_without_running_it(contents):
    torch.save(contents, "weights.pth")
    with pytest.raises(UserError, match="pickled object"):
        load_model("ir50=weights.pth", Recognizer)
    assert not Path("unpickled").exists()
