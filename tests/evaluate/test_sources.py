"""Extensions from outside the package: a task's own image sources and image metrics, and dataset readers."""

import importlib
from dataclasses import replace
from functools import wraps
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.plugins import hash_function
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.dataset.samples import Samples
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.metrics.image_quality import L1, PSNR, SSIM
from m2fpa_bench.metrics.metric import ImageMetric
from m2fpa_bench.models import Recognizer
from m2fpa_bench.results import load
from m2fpa_bench.tasks import Source
from m2fpa_bench.tasks.identification import Identification
from tests.evaluate.support import find_diagnostics
from tests.support import UNALIGNED_OPTIONS, run_command, write_random_image

# The argument `deviation` of each call of `add_noise` during the latest evaluation.
NOISE_CALLS = []
READER_WITH_CAMERA_ANGLES = Reader(Samples, camera_angles=np.negative)


class CustomTask(Identification):
    pass


def add_noise(frame, rng, deviation=20):
    NOISE_CALLS.append(deviation)
    return (frame + rng.normal(0, deviation, frame.shape)).clip(0, 255).astype("uint8")


def compute_max_error(images, targets):
    return abs(images - targets).max(axis=(1, 2, 3))


def scale_in_place(images, targets):
    images /= 255
    return images.mean(axis=(1, 2, 3))


NOISE_SOURCE = Source("noisy", add_noise, {"deviation": np.int64(30)})


@pytest.fixture
def evaluate_task(prepared, monkeypatch):
    """A function that evaluates `CustomTask` with some sources and image metrics, and returns the result."""

    def evaluate_sources(*sources, metrics=(L1, PSNR, SSIM), **options):
        NOISE_CALLS.clear()
        monkeypatch.setattr(CustomTask, "sources", sources)
        monkeypatch.setattr(CustomTask, "image_metrics", metrics)
        default_options = {"prepared": prepared, "recognizers": ["demo-ir"], "sample": 2}
        return load(evaluate(task=f"{__name__}:CustomTask", **default_options | options))

    return evaluate_sources


def get_noisy_l1(result):
    return result.methods["demo-ir", "noisy"].l1.tolist()


def test_source_is_not_called_again_with_same_settings(evaluate_task):
    expected = get_noisy_l1(evaluate_task(NOISE_SOURCE))
    assert get_noisy_l1(evaluate_task(NOISE_SOURCE)) == expected
    assert not NOISE_CALLS


def test_source_cache_depends_on_seed_and_settings(evaluate_task):
    cached_errors = get_noisy_l1(evaluate_task(NOISE_SOURCE))
    assert get_noisy_l1(evaluate_task(replace(NOISE_SOURCE, seed=1))) != cached_errors
    assert get_noisy_l1(evaluate_task(replace(NOISE_SOURCE, settings={"deviation": 60}))) != cached_errors


@pytest.mark.usefixtures("full_report")
def test_source_settings_are_recorded(evaluate_task):
    (note,) = find_diagnostics(evaluate_task(NOISE_SOURCE), Code.SOURCE_SETTINGS)
    assert note.parameters == {"source": "noisy", "settings": "{'deviation': 30, 'its seed': 0}"}


def test_source_noise_is_independent_of_batch_size_and_executor(evaluate_task, monkeypatch):
    expected = get_noisy_l1(evaluate_task(NOISE_SOURCE))
    monkeypatch.setenv("M2FPA_BENCH_CACHE", "empty-cache")
    actual = get_noisy_l1(evaluate_task(NOISE_SOURCE, batch_size=5, device="cpu:0", precision="float32"))
    assert NOISE_CALLS
    assert actual == pytest.approx(expected, abs=1e-6)


def test_source_cache_depends_on_pose_that_the_model_needs(evaluate_task):
    def embed_yaw(images, pose):
        return np.column_stack([np.ones(len(pose)), pose[:, 1] / 30])

    model = Recognizer("r", embed_yaw, size=64, channels="rgb", range=(0, 1), needs=["pose"], fingerprint="r")
    for number in range(4):
        write_random_image(Path(f"{number}.png"), number)
    for yaw in (30, 60):
        Path("a.csv").write_text(f"path,subject,yaw\n0.png,a,0\n1.png,a,{yaw}\n2.png,b,0\n3.png,b,{yaw}\n")
        run_command("prepare", "a.csv", *UNALIGNED_OPTIONS, "--out", f"yaw{yaw}")
        probes = evaluate_task(NOISE_SOURCE, prepared=f"yaw{yaw}", recognizers=[model]).probes
        assert probes.genuine.tolist() == pytest.approx([1 / np.hypot(1, yaw / 30)] * 4)


def test_function_hash_is_none_for_wrapper_with_borrowed_name():
    assert hash_function(wraps(add_noise)(lambda frame, rng: add_noise(frame, rng, 5))) is None


def test_function_hash_changes_only_when_edited_module_is_reloaded(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("edited.py").write_text("def change(frame, rng): return frame")
    module = importlib.import_module("edited")
    original_hash = hash_function(module.change)
    Path("edited.py").write_text("def change(frame, rng): return 0 * frame")
    assert hash_function(module.change) == original_hash
    assert hash_function(importlib.reload(module).change) != original_hash


@pytest.mark.parametrize(
    ("source_names", "metric_name"),
    [(["a", "a"], "max_error"), (["fused"], "max_error"), (["a"], "rank"), (["a"], "l1")],
)
def test_evaluate_rejects_conflicting_source_or_metric_name(evaluate_task, source_names, metric_name):
    sources = [Source(name, add_noise) for name in source_names]
    with pytest.raises(UserError, match="a name of its own"):
        evaluate_task(*sources, metrics=(L1, ImageMetric(metric_name, "", compare=compute_max_error)))


def test_evaluate_rejects_source_that_returns_floats(evaluate_task):
    with pytest.raises(UserError, match="must return uint8 pixels"):
        evaluate_task(Source("halved", lambda frame, rng: frame / 2))


def test_in_place_metric_does_not_affect_other_metrics(evaluate_task):
    in_place_metric = ImageMetric("scaled_mean", "scaled mean", compare=scale_in_place)
    other_metric = ImageMetric("max_error", "max error", compare=compute_max_error)
    actual = evaluate_task(NOISE_SOURCE, metrics=[in_place_metric, other_metric]).probes.max_error
    expected = evaluate_task(NOISE_SOURCE, metrics=[other_metric]).probes.max_error
    assert actual.equals(expected)


@pytest.mark.parametrize(
    ("name", "message"), [("add_noise", "must be a .*Reader"), ("READER_WITH_CAMERA_ANGLES", "only an entry point")]
)
def test_read_dataset_rejects_invalid_reader(name, message):
    with pytest.raises(UserError, match=message):
        read_dataset(".", f"{__name__}:{name}")


def test_samples_convert_subject_to_string():
    table = pd.DataFrame({"path": ["a.png"], "subject": [7]})
    assert Samples("a", "a", Path(), table).table.subject.tolist() == ["7"]


@pytest.mark.parametrize(
    ("columns", "message"), [({}, "a subject"), ({"subject": [7], "role": ["query"]}, "Unknown role 'query'")]
)
def test_samples_reject_invalid_table(columns, message):
    with pytest.raises(UserError, match=message):
        Samples("a", "a", Path(), pd.DataFrame({"path": ["a.png"], **columns}))
