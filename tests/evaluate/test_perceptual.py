"""LPIPS and FID against direct calls of their libraries, with seeded random backbones."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from m2fpa_bench.core.weights import MODELS_WITH_WEIGHTS, inspect_weights_file
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.evaluate.measures.perceptual import LibraryNetworkMeasure, Lpips, compute_frechet_distance
from m2fpa_bench.inference.batch import ORIGINAL, TARGET, InferenceBatch
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    GIVEN_LANDMARKS_OPTIONS,
    create_coarse_recognizer,
    create_frontalizer,
    run_command,
    run_failing_command,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass(frozen=True)
class MirrorEvaluation:
    """An evaluation of a frontalizer that mirrors its input, on two probes at yaw 45.

    `directory` holds `prepared`, `results` and `cache`, and is a `TORCH_HOME` with the backbones' weights.
    """

    directory: Path
    options: dict
    probe_frames: np.ndarray
    target_frames: np.ndarray


def get_weights_path(directory, name):
    return directory / "hub/checkpoints" / MODELS_WITH_WEIGHTS[name].file


def save_random_backbones(directory):
    import torchvision

    torch.manual_seed(0)
    (directory / "hub/checkpoints").mkdir(parents=True)
    torch.save(torchvision.models.AlexNet().state_dict(), get_weights_path(directory, "alexnet"))
    inception = torchvision.models.inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    for layer in inception.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(inception.state_dict(), get_weights_path(directory, "inception"))


def convert_to_tensor(frames):
    return torch.tensor(frames).permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("perceptual")
    save_random_backbones(directory)
    options = {
        "prepared": directory / "prepared",
        "model": create_frontalizer(lambda images: images[..., ::-1], fingerprint="mirror"),
        "recognizers": [create_coarse_recognizer()],
        "perceptual": [
            f"lpips={get_weights_path(directory, 'alexnet')}",
            f"fid={get_weights_path(directory, 'inception')}",
        ],
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setenv("M2FPA_BENCH_CACHE", str(directory / "cache"))
        poses = ("--pitch", 0, "--yaw", 45, "--scenes", 1)
        run_command("synth", "faces", "--subjects", 2, "--test-subjects", 2, "--size", 64, *poses)
        run_command("prepare", "faces", *GIVEN_LANDMARKS_OPTIONS)
        evaluate(**options)
    prepared = PreparedDataset(directory / "prepared")
    probes = prepared.index[prepared.index.yaw == 45]
    return MirrorEvaluation(directory, options, prepared.read_crops(probes.index), prepared.read_crops(probes.target))


@pytest.mark.parametrize("count", [5, 200])
def test_frechet_distance_matches_pytorch_fid(count, monkeypatch):
    from pytorch_fid import fid_score
    from scipy.linalg import sqrtm

    # The library passes the argument `disp`, which newer SciPy has dropped.
    def compute_square_root(matrix, disp=True):
        return sqrtm(matrix) if disp else (sqrtm(matrix), 0)

    monkeypatch.setattr(fid_score.linalg, "sqrtm", compute_square_root)
    rng = np.random.default_rng(0)
    first = rng.normal(size=(count, 12)) @ rng.normal(size=(12, 12))
    second = rng.normal(1, 2, (count + 3, 12))
    expected = fid_score.calculate_frechet_distance(
        first.mean(axis=0), np.cov(first.T), second.mean(axis=0), np.cov(second.T)
    )
    assert compute_frechet_distance(first, second) == pytest.approx(expected, rel=1e-5)


def test_evaluate_lpips_matches_library(evaluation, monkeypatch):
    import lpips

    monkeypatch.setenv("TORCH_HOME", str(evaluation.directory))
    # The library's own file is older than torch's safe format.
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))
    network = lpips.LPIPS(net="alex", verbose=False)
    faces = convert_to_tensor(evaluation.probe_frames).flip(3)
    with torch.no_grad():
        expected = network(faces, convert_to_tensor(evaluation.target_frames), normalize=True).flatten()
    actual = load(evaluation.directory / "results").methods["coarse", "generated"].lpips
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=1e-4)


def test_evaluate_fid_matches_library_features(evaluation, monkeypatch):
    from pytorch_fid import inception

    monkeypatch.setenv("TORCH_HOME", str(evaluation.directory))
    network = inception.InceptionV3().eval()
    with torch.no_grad():
        face_features = network(convert_to_tensor(evaluation.probe_frames).flip(3))[0].flatten(1).numpy()
        target_features = network(convert_to_tensor(evaluation.target_frames))[0].flatten(1).numpy()
    actual = load(evaluation.directory / "results").metric("fid").value.iloc[1]
    assert actual == pytest.approx(compute_frechet_distance(face_features, target_features), rel=1e-3)


@pytest.fixture(scope="module")
def lpips_measure(evaluation):
    weights_file = inspect_weights_file(get_weights_path(evaluation.directory, "alexnet"))
    measure = Lpips(weights_file, ImageSet(ORIGINAL, None, np.array([])), side=64)
    measure.load_resources(Engine())
    return measure


@pytest.mark.parametrize("target_order", [[0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 0, 1]], ids=["grouped", "alternating"])
def test_lpips_batch_matches_single_images(evaluation, lpips_measure, target_order):
    batch = InferenceBatch(
        {ORIGINAL: evaluation.probe_frames[[0, 1] * 3], TARGET: evaluation.target_frames[target_order]}
    )
    expected = [lpips_measure.compute_on_host(batch.select_rows([row])).item() for row in range(6)]
    assert len(set(expected)) > 1
    assert lpips_measure.compute_on_host(batch).ravel().tolist() == pytest.approx(expected, rel=1e-4)


def test_cached_perceptual_metrics_load_no_network(evaluation, monkeypatch):
    monkeypatch.setenv("M2FPA_BENCH_CACHE", str(evaluation.directory / "cache"))
    monkeypatch.setattr(LibraryNetworkMeasure, "load_resources", None)
    expected = load(evaluation.directory / "results").statistics
    assert load(evaluate(**evaluation.options)).statistics.equals(expected)


def test_missing_perceptual_weights_name_the_fetch_command(prepared):
    message = run_failing_command(
        "evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--model", "demo-frontalizer", "--perceptual", "lpips"
    )
    assert "weights fetch alexnet" in message
