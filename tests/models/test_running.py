"""Preprocessing, the choice of a backend, and the validation of a model's output."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.models.backends import ncnn_layers
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.backends.torch import TorchRunner
from m2fpa_bench.models.backends.torch_runtime import require_ieee_float32
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.declaration import PUBLISHED_DECLARATIONS
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.preprocessor import Preprocessor
from m2fpa_bench.store.prepared import PreparedDataset
from tests.models.support import DECLARATION, run_model
from tests.support import create_frontalizer, read_rank1_csv, run_failing_command, write_random_image


def record_network_inputs(image, declaration):
    """Return the input of each call that a recognizer with `declaration` gets for one frame, as (height, width, C)."""
    network_inputs = []

    def record_input(images):
        network_inputs.append(images[0].transpose(1, 2, 0))
        return images.reshape(len(images), -1)

    run_model(Recognizer("spy", record_input, **declaration), image[None])
    return network_inputs


@pytest.mark.parametrize(
    ("declaration", "expected_pixel"),
    [
        (PUBLISHED_DECLARATIONS["lightcnn29v2"], [0.299]),
        (PUBLISHED_DECLARATIONS["ir50"], [1, -1, -1]),
        (PUBLISHED_DECLARATIONS["sface"], [255, 0, 0]),
        (PUBLISHED_DECLARATIONS["insightface"] | {"channels": "bgr"}, [-1, -1, 1]),
    ],
)
def test_network_gets_declared_channels_and_range(declaration, expected_pixel):
    red_frame = np.full((128, 128, 3), (255, 0, 0), np.uint8)
    network_inputs = record_network_inputs(red_frame, declaration)
    assert len(network_inputs) == (2 if declaration["mirror"] else 1)
    assert np.allclose(network_inputs[0], expected_pixel, atol=1e-4)


@pytest.fixture
def noise_frame():
    return write_random_image(Path("frame.png"), 1, 128)


def test_sface_gets_five_point_crop(noise_frame):
    (network_input,) = record_network_inputs(noise_frame, PUBLISHED_DECLARATIONS["sface"])
    assert (network_input == noise_frame[:112, 8:120]).all()


def test_ir50_gets_centre_of_enlarged_crop_and_its_mirror_image(noise_frame):
    enlarged_crop = cv2.resize(noise_frame[:112, 8:120].astype(np.float32), (128, 128))
    plain_input, mirrored_input = record_network_inputs(noise_frame, PUBLISHED_DECLARATIONS["ir50"])
    assert np.allclose(plain_input, enlarged_crop[8:120, 8:120] / 127.5 - 1, atol=1e-4)
    assert (mirrored_input == plain_input[:, ::-1]).all()


@pytest.mark.parametrize("frame_side", frame.SIZES)
def test_lightcnn_crop_has_published_eye_and_mouth_positions(frame_side):
    """The midpoint of the eyes is at (64, 40), and that of the mouth is 48 pixels lower."""
    declaration = PUBLISHED_DECLARATIONS["lightcnn29v2"] | {"channels": "rgb", "range": (0, 255)}
    preprocessor = Preprocessor(Recognizer("unused", np.asarray, **declaration), frame_side)
    # Warping an image of coordinates shows where in the frame each pixel of the crop comes from.
    coordinate_image = np.array(np.meshgrid(np.arange(frame_side), np.arange(frame_side)), np.float32)
    source_x, source_y = preprocessor(coordinate_image[None])[0]
    landmarks = frame.get_landmark_template(frame_side)
    assert np.allclose((source_x[40, 64], source_y[40, 64]), landmarks[:2].mean(axis=0), atol=0.1)
    assert np.isclose(source_y[88, 64], landmarks[3:, 1].mean(), atol=0.1)


@pytest.fixture(scope="module")
def frames(prepared):
    """Seven synthetic faces."""
    return PreparedDataset(prepared).read_crops(range(0, 140, 20))


@pytest.mark.parametrize("model_name", ["demo-lightcnn", "demo-ir"])
def test_embeddings_are_independent_of_batch_size_and_backend(frames, model_name):
    model = load_model(model_name, Recognizer)
    expected = TorchRunner(model, Engine())(frames)
    runners = [
        create_runner(model, Engine()),
        TorchRunner(model, Engine()),
        TorchRunner(replace(model, batch=4), Engine()),
    ]
    for runner in runners:
        for batch_size in (1, 3, 8):
            outputs = [runner(frames[start : start + batch_size]) for start in range(0, len(frames), batch_size)]
            assert abs(np.concatenate(outputs) - expected).max() < 1e-5


def test_frontalizer_on_ncnn_matches_torch(frames):
    model = load_model("demo-frontalizer", Frontalizer)
    differences = run_model(model, frames).astype(int) - TorchRunner(model, Engine())(frames)
    assert abs(differences).max() <= 1
    assert abs(differences).mean() < 1e-3


def test_reduced_precision_uses_autocast_and_stays_close(frames):
    model = load_model("demo-ir", Recognizer)
    expected = run_model(model, frames)
    activation_dtypes = set()
    model.network.input_layer.register_forward_hook(lambda module, inputs, output: activation_dtypes.add(output.dtype))
    actual = create_runner(model, Engine("cpu", "bfloat16"))(frames)
    assert activation_dtypes == {torch.bfloat16}
    assert (actual * expected).sum(axis=1).min() > 0.99


def create_ncnn_frontalizer(layer):
    """Return a frontalizer of `layer` and a sigmoid that opts in to ncnn."""
    return create_frontalizer(nn.Sequential(layer, nn.Sigmoid()).eval(), backends=["ncnn"])


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(3, 3, 3, padding=2, dilation=2),
        nn.Conv2d(3, 3, 3, padding=1, groups=3),
        nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(3, 3, (1, 3), padding="same"),
        nn.InstanceNorm2d(3),
        nn.MaxPool2d(3, 1, 1),
        nn.AvgPool2d(3, 1, 1),
    ],
    ids=str,
)
def test_runner_falls_back_to_torch_for_layer_without_ncnn_translation(frames, layer, capsys):
    model = create_ncnn_frontalizer(layer)
    assert (run_model(model, frames) == TorchRunner(model, Engine())(frames)).all()
    assert "does not run on ncnn" in capsys.readouterr().err


@pytest.fixture
def translatable_model():
    torch.manual_seed(0)
    return create_ncnn_frontalizer(nn.Conv2d(3, 3, 3, padding=1))


def test_runner_uses_ncnn_only_for_model_that_opts_in(translatable_model):
    assert not create_runner(translatable_model, Engine()).takes_tensors
    assert create_runner(replace(translatable_model, backends=()), Engine()).takes_tensors


def test_runner_falls_back_to_torch_if_ncnn_output_differs(translatable_model, monkeypatch):
    monkeypatch.setitem(ncnn_layers.TRANSLATIONS, "sigmoid", ncnn_layers.TRANSLATIONS["tanh"])
    assert create_runner(translatable_model, Engine()).takes_tensors


def test_evaluate_runs_torch_and_ncnn_models_in_many_threads(prepared):
    torch_recognizer = Recognizer("mine", nn.Sequential(nn.AvgPool2d(8), nn.Flatten()), **DECLARATION)
    result_directory = evaluate(
        prepared, model="demo-frontalizer", recognizers=[torch_recognizer, "demo-ir"], workers=8, batch_size=1
    )
    # Two recognizers each score 96 probes in three ways.
    assert read_rank1_csv(result_directory).probes.sum() == 6 * 96


def get_fp32_precisions():
    backends = torch.backends
    return [
        settings.fp32_precision
        for settings in (backends, backends.mkldnn.conv, backends.cudnn.conv, backends.cuda.matmul)
    ]


@pytest.mark.parametrize("global_precision", ["tf32", "ieee", "bf16"])
def test_runner_ignores_and_preserves_global_float32_precision(frames, global_precision):
    runner = TorchRunner(load_model("demo-ir", Recognizer), Engine())
    expected_embeddings = runner(frames)
    original_precision = torch.backends.fp32_precision
    torch.backends.fp32_precision = global_precision
    try:
        expected_precisions = get_fp32_precisions()
        assert (runner(frames) == expected_embeddings).all()
        with require_ieee_float32("cuda"):
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert get_fp32_precisions() == expected_precisions
    finally:
        torch.backends.fp32_precision = original_precision
    assert torch.backends.cudnn.allow_tf32  # torch.export reads this, which raises if the settings are inconsistent.


class OutOfMemoryNetwork(nn.Module):
    def forward(self, images):
        raise torch.OutOfMemoryError


def test_runner_reports_batch_size_when_out_of_memory(frames):
    with pytest.raises(UserError, match="batch of 7 does not fit"):
        run_model(create_frontalizer(OutOfMemoryNetwork()), frames)


def test_runner_uses_evaluation_mode_and_restores_training_mode(frames):
    dropout = nn.Dropout(0.5)
    assert (run_model(create_frontalizer(dropout), frames) == frames).all()
    assert dropout.training


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [
        (create_frontalizer(lambda x: 255 * x), "declares the range 0 to 1"),
        (create_frontalizer(lambda x: x / 255, range=(0, 255)), "declares the range 0 to 255"),
        (create_frontalizer(lambda x: x * np.nan), "returned nan"),
        (create_frontalizer(lambda x: x[:, :, ::2]), "returned the shape"),
        (create_frontalizer(lambda x: (x, x)), "Say which to use: output=0 or output=1"),
        (Recognizer("mine", lambda x: x[:, 0, 0] * np.inf, size=64, channels="rgb", range=(1, 2)), "not finite"),
        (Recognizer("mine", lambda x: x, **DECLARATION), "not one vector each"),
    ],
)
def test_runner_rejects_invalid_output(frames, model, expected_message):
    with pytest.raises(UserError, match=expected_message):
        run_model(model, frames)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_evaluate_suggests_cpu_when_gpu_is_absent(prepared):
    assert "--device cpu" in run_failing_command("evaluate", prepared, "--recognizer", "demo-ir", "--device", "cuda")
