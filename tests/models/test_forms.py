"""The variety of users' models: input layouts and dtypes, input sizes, templates and output structures."""

from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.evaluate.check_model import check_model
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.models.support import DECLARATION, run_model
from tests.support import write_random_image

RGB_SETTINGS = "channels=rgb,range=0:255"
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)
CAST_TO_FLOAT32 = ("Cast", [], {"to": TensorProto.FLOAT})

# For each variant, the arguments of `write_sface_variant`, and the model argument that loads the file.
SFACE_VARIANTS = {
    "channels-last": (
        {"leading_nodes": [("Transpose", [], {"perm": [0, 3, 1, 2]})], "input_shape": (1, 112, 112, 3)},
        f"variant.onnx,{RGB_SETTINGS}",
    ),
    "float16": ({"leading_nodes": [CAST_TO_FLOAT32], "input_type": TensorProto.FLOAT16}, "sface=variant.onnx"),
    "uint8": ({"leading_nodes": [CAST_TO_FLOAT32], "input_type": TensorProto.UINT8}, "variant.onnx,channels=rgb"),
    "external data": ({"save_as_external_data": True, "location": "variant.data"}, "variant.onnx,like=sface"),
    "features and norm": ({"has_norm_output": True}, f"variant.onnx,{RGB_SETTINGS}"),
    "insightface": ({}, "insightface=variant.onnx"),
    "mean and std": (
        {
            "leading_nodes": [("Mul", ["std"], {}), ("Add", ["mean"], {})],
            "constants": {"std": 255 * IMAGENET_STD, "mean": 255 * IMAGENET_MEAN},
        },
        "variant.onnx,channels=rgb,mean=0.485:0.456:0.406,std=0.229:0.224:0.225",
    ),
}


def write_sface_variant(
    sface_path,
    leading_nodes=(),
    input_shape=(1, 3, 112, 112),
    input_type=TensorProto.FLOAT,
    constants=None,
    has_norm_output=False,
    **save_options,
):
    """Write `variant.onnx`: SFace preceded by `leading_nodes`, each given as (operator, other inputs, attributes)."""
    model = onnx.load(sface_path)
    graph = model.graph
    value_names = [*(f"x{index}" for index in range(len(leading_nodes))), graph.input[0].name]
    for index, (operator, other_inputs, attributes) in enumerate(leading_nodes):
        node = helper.make_node(operator, [value_names[index], *other_inputs], [value_names[index + 1]], **attributes)
        graph.node.insert(index, node)
    del graph.input[:]
    graph.input.append(helper.make_tensor_value_info(value_names[0], input_type, input_shape))
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in (constants or {}).items())
    if has_norm_output:
        graph.node.append(helper.make_node("ReduceL2", [graph.output[0].name], ["norm"]))
        graph.output.insert(0, helper.make_tensor_value_info("norm", TensorProto.FLOAT, None))
    onnx.save(model, "variant.onnx", **save_options)


@pytest.fixture(scope="module")
def sface_path(shared_data_directory):
    return shared_data_directory / "models/sface_test.onnx"


@pytest.fixture(scope="module")
def london_frames(london):
    return PreparedDataset(london).read_crops(range(0, 40, 7))


@pytest.fixture(scope="module")
def sface_similarities(sface_path, london_frames):
    embeddings = run_model(load_model(f"sface={sface_path}", Recognizer), london_frames)
    return embeddings @ embeddings.T


@pytest.mark.parametrize("variant", SFACE_VARIANTS)
def test_sface_variant_gives_same_similarities(sface_path, london_frames, sface_similarities, variant):
    variant_options, model_argument = SFACE_VARIANTS[variant]
    write_sface_variant(sface_path, **variant_options)
    embeddings = run_model(load_model(model_argument, Recognizer), london_frames)
    assert embeddings @ embeddings.T == pytest.approx(sface_similarities, abs=0.005)


@pytest.mark.slow
def test_check_model_corrects_wrong_declaration(london, sface_path):
    result = check_model(f"{sface_path},channels=bgr,range=-1:1,crop=eye-mouth", london)
    assert result.best == "channels=rgb,range=0:255,crop=five-point"
    assert "Nothing was changed" in result.verdict


@pytest.fixture
def noise_frame():
    return write_random_image(Path("frame.png"), 0, 128)


def get_network_input(image, **declaration):
    """Return the input, as (height, width, 3), that a recognizer with this declaration gets for one frame."""
    model = Recognizer(
        "identity", lambda images: images.reshape(len(images), -1), channels="rgb", range=(0, 255), **declaration
    )
    flat_input = create_runner(model, Engine()).launch(image[None], {})["values"]
    return flat_input.reshape(3, *model.shape).transpose(1, 2, 0)


def test_size_112_by_96_drops_8_columns_on_each_side(noise_frame):
    assert (get_network_input(noise_frame, size=(112, 96)) == noise_frame[:112, 16:112]).all()


@pytest.fixture(scope="module")
def pooling_network():
    return torch.nn.Sequential(torch.nn.AvgPool2d(16), torch.nn.Flatten()).eval()


@pytest.fixture(scope="module")
def onnx_112_by_96(pooling_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "pooling.onnx"
    torch.onnx.export(pooling_network, (torch.zeros(1, 3, 112, 96),), path, verbose=False)
    return path


@pytest.mark.parametrize("size_setting", ["", ",size=112x96"])
def test_onnx_model_of_112_by_96_gets_narrow_crop(noise_frame, pooling_network, onnx_112_by_96, size_setting):
    crop = torch.tensor(noise_frame[:112, 16:112]).permute(2, 0, 1)[None].float()
    expected = pooling_network(crop).numpy()
    actual = run_model(load_model(f"{onnx_112_by_96},{RGB_SETTINGS}{size_setting}", Recognizer), noise_frame[None])
    assert actual == pytest.approx(expected / np.linalg.norm(expected), abs=1e-6)


def test_load_model_rejects_size_that_contradicts_onnx_file(onnx_112_by_96):
    with pytest.raises(UserError, match="Leave out the size"):
        load_model(f"{onnx_112_by_96},{RGB_SETTINGS},size=96x112", Recognizer)


FRAME_TO_INPUT = np.array([[1.5, 0, -21], [0, 1.5, -30]])
CUSTOM_TEMPLATE = frame.transform_points(frame.get_landmark_template(), FRAME_TO_INPUT)


def test_template_gives_same_crop_as_affine_warp(noise_frame):
    expected = cv2.warpAffine(noise_frame, FRAME_TO_INPUT, (150, 150))
    assert abs(get_network_input(noise_frame, size=150, template=CUSTOM_TEMPLATE) - expected).max() < 1.5


def test_recognizer_rejects_mirrored_template(noise_frame):
    with pytest.raises(UserError, match="the eye on the image's left"):
        get_network_input(noise_frame, size=150, template=CUSTOM_TEMPLATE[frame.MIRRORED_LANDMARK_ORDER])


def test_evaluate_reports_template_outside_frame(prepared):
    point_lines = [f"[{x:.3f}, {y:.3f}]," for x, y in frame.get_landmark_template() / 2 + 9.75]
    Path("template.txt").write_text("\n".join(["x1 y1", *point_lines]))
    recognizer = f"{__name__}:create_network_with_norm_output,size=96,channels=rgb,range=0:1,template=template.txt"
    diagnostics = load(evaluate(prepared, recognizers=[recognizer])).summary.diagnostics
    (note,) = [diagnostic for diagnostic in diagnostics if diagnostic.code == "crop_outside_frame"]
    assert round(note.parameters["pixels"]) == 44


class StructuredOutputNetwork(torch.nn.Module):
    """Subsamples each image to an embedding, and returns whatever `wrap_output` makes of it."""

    def __init__(self, wrap_output):
        super().__init__()
        self.wrap_output = wrap_output

    def forward(self, images):
        return self.wrap_output(images[..., ::16, ::16].flatten(1))


def create_network_with_norm_output():
    return StructuredOutputNetwork(lambda embeddings: (embeddings, embeddings.norm(dim=1, keepdim=True)))


@pytest.mark.parametrize(
    ("wrap_output", "declared_output"),
    [
        (lambda embeddings: (embeddings.norm(dim=1), embeddings), None),
        (lambda embeddings: {"embedding": embeddings, "loss": None}, None),
        (lambda embeddings: {"logits": -embeddings, "fc": embeddings}, "fc"),
        (lambda embeddings: [-embeddings, embeddings], 1),
    ],
    ids=["tuple", "dict", "declared_name", "declared_index"],
)
def test_recognizer_selects_embeddings_among_several_outputs(noise_frame, wrap_output, declared_output):
    plain_model = Recognizer("plain", StructuredOutputNetwork(lambda embeddings: embeddings), **DECLARATION)
    model = Recognizer("wrapped", StructuredOutputNetwork(wrap_output), output=declared_output, **DECLARATION)
    assert (run_model(model, noise_frame[None]) == run_model(plain_model, noise_frame[None])).all()
