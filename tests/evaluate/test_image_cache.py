"""Caching with frontalizers that are slow or draw random numbers."""

import time
from typing import NamedTuple

import numpy as np
import pytest
import torch

from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.inference import image_cache
from m2fpa_bench.results import load
from m2fpa_bench.store import cache
from tests.support import create_frontalizer

# Two probes at each of twelve poses, and four gallery images.
IMAGE_COUNT = 28
POSE_COUNT = 13


class CountingNetwork(torch.nn.Module):
    """Mirrors its input. Its settings are class attributes, so that no fingerprint or hash of weights covers them."""

    generated_count = 0
    interrupt_after_count = np.inf
    seconds_per_image = 0.012
    noise_amplitude = 0
    gain = 0.9

    def forward(self, images):
        if CountingNetwork.generated_count >= self.interrupt_after_count:
            raise KeyboardInterrupt
        CountingNetwork.generated_count += len(images)
        time.sleep(self.seconds_per_image * len(images))
        noise = self.noise_amplitude * torch.rand_like(images) if self.noise_amplitude else 0
        return self.gain * images.flip(3) + noise


def build_model_without_fingerprint():
    return create_frontalizer(CountingNetwork())


class CountedRun(NamedTuple):
    generated_count: int
    genuine_scores: list[float]


@pytest.fixture
def evaluate_counting(prepared, monkeypatch):
    """A function that evaluates a `CountingNetwork` and returns a `CountedRun`."""

    def evaluate_model(model=None, recognizer="demo-ir", **options):
        monkeypatch.setattr(CountingNetwork, "generated_count", 0)
        model = model or create_frontalizer(CountingNetwork(), fingerprint="1")
        evaluate(prepared, model=model, recognizers=[recognizer], sample=2, batch_size=4, workers=1, **options)
        genuine_scores = load("results").probes.query("scoring == 'generated'").genuine.tolist()
        return CountedRun(CountingNetwork.generated_count, genuine_scores)

    return evaluate_model


def list_image_cache_entries():
    return [entry for entry in cache.entries() if entry.description == "mine, its faces"]


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_image_cache_survives_interrupt_and_serves_new_recognizer(evaluate_counting, monkeypatch, device):
    options = {"device": device, "precision": "float32"}
    with monkeypatch.context() as interrupt_patch, pytest.raises(KeyboardInterrupt):
        interrupt_patch.setattr(CountingNetwork, "interrupt_after_count", 20)
        evaluate_counting(**options)
    resumed_run = evaluate_counting(recognizer="demo-lightcnn", **options)
    assert 0 < resumed_run.generated_count <= 20
    cached_run = evaluate_counting(**options)
    assert cached_run.generated_count == 0
    cache.clear()
    uncached_run = evaluate_counting(**options)
    assert uncached_run.generated_count >= IMAGE_COUNT
    assert uncached_run.genuine_scores == pytest.approx(cached_run.genuine_scores, abs=1e-5)


def test_image_cache_skips_fast_model(evaluate_counting, monkeypatch):
    monkeypatch.setattr(image_cache, "MIN_SECONDS_PER_IMAGE", 1)
    evaluate_counting()
    assert not list_image_cache_entries()


def test_image_cache_stays_within_half_of_the_size_limit(evaluate_counting, monkeypatch):
    monkeypatch.setenv("M2FPA_BENCH_CACHE_GB", "0.0003")
    monkeypatch.setattr(cache, "evict_entries", lambda limit_bytes: None)
    evaluate_counting()
    (entry,) = list_image_cache_entries()
    assert 0 < entry.size_bytes < 160_000


@pytest.mark.slow
def test_image_cache_without_fingerprint_is_validated_once_per_pose(evaluate_counting):
    model = f"{__name__}:build_model_without_fingerprint"
    first_run = evaluate_counting(model)
    assert evaluate_counting(model) == CountedRun(POSE_COUNT, first_run.genuine_scores)


@pytest.mark.slow
def test_image_cache_without_fingerprint_is_dropped_when_model_changes(evaluate_counting, monkeypatch):
    model = f"{__name__}:build_model_without_fingerprint"
    first_run = evaluate_counting(model)
    monkeypatch.setattr(CountingNetwork, "gain", 0.5)
    second_run = evaluate_counting(model)
    assert second_run.generated_count == 1 + IMAGE_COUNT
    assert second_run.genuine_scores != first_run.genuine_scores


@pytest.mark.slow
def test_seed_keeps_cache_of_deterministic_model(evaluate_counting, monkeypatch):
    monkeypatch.setattr(CountingNetwork, "seconds_per_image", 0)
    expected_scores = evaluate_counting().genuine_scores
    # The first other seed tests the model for randomness on eight images, and the answer is cached.
    assert evaluate_counting(seed=1) == CountedRun(8, expected_scores)
    assert evaluate_counting(seed=2) == CountedRun(0, expected_scores)


@pytest.mark.slow
def test_seed_determines_outputs_of_random_model(evaluate_counting, monkeypatch):
    monkeypatch.setattr(CountingNetwork, "seconds_per_image", 0)
    monkeypatch.setattr(CountingNetwork, "noise_amplitude", 0.1)
    model = create_frontalizer(CountingNetwork(), fingerprint="2", backends=("half",))
    scores_of_seed_0 = evaluate_counting(model, seed=0).genuine_scores
    scores_of_seed_1 = evaluate_counting(model, seed=1).genuine_scores
    assert scores_of_seed_0 != scores_of_seed_1
    cache.clear()
    assert evaluate_counting(model, seed=1).genuine_scores == pytest.approx(scores_of_seed_1, abs=1e-5)
    assert load("results").summary.settings.seed == 1
