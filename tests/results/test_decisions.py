"""The error rates of the gate, the test over seeds and the safe threshold. `RUNS=200` gives the manual's figures."""

import os

import cv2
import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.results import load
from m2fpa_bench.results.comparison.gate import decide_gate
from tests.results.simulated import add_noise, generate_embeddings, run_gate_tests, score_embeddings, shift_scores
from tests.support import run_command, spawn_command

pytestmark = pytest.mark.slow
IS_FULL_STUDY = "RUNS" in os.environ
RUN_COUNT = int(os.environ.get("RUNS", 30))
SUBJECT_COUNTS = (30, 100, 300, 1000) if IS_FULL_STUDY else (30,)


@pytest.mark.parametrize("subject_count", SUBJECT_COUNTS[:3])
def test_equal_models_rarely_differ(demo_result, subject_count):
    rng = np.random.default_rng(0)
    any_differences = []
    gate_failures = []
    for index in range(RUN_COUNT):
        embeddings = generate_embeddings(rng, subject_count)
        strength = (0.02, 0.1, 0.4)[index % 3]
        baseline = score_embeddings(demo_result, add_noise(rng, embeddings, strength))
        candidate = score_embeddings(demo_result, add_noise(rng, embeddings, strength))
        pairs = run_gate_tests([baseline], [candidate])
        any_differences.append(pairs[0].tests.differs.any())
        gate_failures.append(not decide_gate(pairs, [], margin=None).passed)
    print(
        f"{subject_count} subjects: differences {np.mean(any_differences):.1%}, the gate {np.mean(gate_failures):.1%}"
    )
    assert np.mean(any_differences) <= 0.05
    assert np.mean(gate_failures) <= 0.07


def is_rejected(baselines, candidates):
    return not decide_gate(run_gate_tests(baselines, candidates), [], margin=None).passed


def simulate_seeds(template, rng, embeddings, seed_count, log_sigma):
    """Return results whose noise strength is log-normal over the seeds, with median 0.4 and deviation `log_sigma`."""
    return [
        score_embeddings(template, add_noise(rng, embeddings, 0.4 * rng.lognormal(0, log_sigma)))
        for _ in range(seed_count)
    ]


@pytest.mark.parametrize("subject_count", SUBJECT_COUNTS[:2])
def test_gate_rarely_fails_equal_methods_over_seeds(demo_result, subject_count):
    rng = np.random.default_rng(0)
    gate_failures = []
    for index in range(RUN_COUNT):
        embeddings = generate_embeddings(rng, subject_count)
        log_sigma = (0, 0.1, 0.25)[index % 3]
        seed_count = (3, 5)[index % 2]
        baselines = simulate_seeds(demo_result, rng, embeddings, seed_count, log_sigma)
        candidates = simulate_seeds(demo_result, rng, embeddings, seed_count, log_sigma)
        gate_failures.append(is_rejected(baselines, candidates))
    print(f"{subject_count} subjects: equal methods fail over seeds in {np.mean(gate_failures):.1%}")
    assert np.mean(gate_failures) <= 0.07


@pytest.mark.parametrize("subject_count", SUBJECT_COUNTS[:2] if IS_FULL_STUDY else (100,))
def test_gate_finds_regressions(demo_result, subject_count):
    rng = np.random.default_rng(0)
    detections = []
    for _ in range(RUN_COUNT // 4):
        embeddings = generate_embeddings(rng, subject_count)
        baseline = score_embeddings(demo_result, embeddings)
        seeds = simulate_seeds(demo_result, rng, embeddings, 5, 0.1)
        collapsed_seed = score_embeddings(demo_result, add_noise(rng, embeddings, 1.2))
        noisy_candidate = score_embeddings(demo_result, add_noise(rng, embeddings, 0.4))
        drifted_candidate = score_embeddings(demo_result, shift_scores(embeddings, 0.5))
        detections.append(
            {
                "noise": is_rejected([baseline], [noisy_candidate]),
                "drift": is_rejected([baseline], [drifted_candidate]),
                "collapse": is_rejected(seeds[:3], [*seeds[3:], collapsed_seed]),
            }
        )
    detection_rates = pd.DataFrame(detections).mean()
    print(f"{subject_count} subjects: the gate finds {detection_rates.to_dict()}")
    assert detection_rates[["drift", "collapse"]].min() >= 0.95
    if subject_count >= 100:  # 30 subjects are too few to show this noise.
        assert detection_rates.noise >= 0.95


def test_safe_threshold_bounds_population_far_tightly(demo_result):
    rng = np.random.default_rng(0)
    target_far = 1e-3
    population = generate_embeddings(rng, 3000).astype(np.float32)
    population /= np.linalg.norm(population, axis=2, keepdims=True)
    impostor_scores = np.sort(population[:1500, 1:] @ population[1500:, 0].T, axis=None)

    def simulate_safe_thresholds(subject_count):
        results = (score_embeddings(demo_result, generate_embeddings(rng, subject_count)) for _ in range(RUN_COUNT))
        return pd.concat(result.metric("threshold_safe@far=0.001") for result in results)

    assert set(simulate_safe_thresholds(60).note) == {"needs 78 people with probes; there are 60"}
    for subject_count in (100, 300, *SUBJECT_COUNTS[3:]):
        thresholds = simulate_safe_thresholds(subject_count).value.to_numpy(np.float32)
        fars = 1 - np.searchsorted(impostor_scores, thresholds) / len(impostor_scores)
        coverage = np.mean(fars <= target_far)
        print(f"{subject_count} subjects: it holds in {coverage:.1%}, at a median FAR of {np.median(fars):.5f}")
        assert coverage >= 0.93
        assert np.median(fars) >= (target_far / 3 if subject_count >= 300 else 1e-5)


def test_gate_on_london_fails_noise_and_passes_float16(shared_data_directory, weights_directory):
    run_command("prepare", shared_data_directory / "data/london", "--parser", "none")
    run_command("export", "--crop", "five-point", "--out", "crops")
    names = pd.read_csv("crops/manifest.csv", dtype=str).name.unique()
    recognizer = cv2.FaceRecognizerSF.create(str(weights_directory / "sface_test.onnx"), "")
    clean_embeddings = np.concatenate([recognizer.feature(cv2.imread(f"crops/crops/{name}.png")) for name in names])
    clean_embeddings /= np.linalg.norm(clean_embeddings, axis=1, keepdims=True)

    def evaluate_fnmr(result_name, embeddings):
        np.savez(f"{result_name}.npz", names=list(names), embeddings=embeddings)
        run_command("evaluate", "--recognizer", f"{result_name}.npz", "--out", result_name)
        return load(result_name).metric("fnmr@far=0.001").value.item()

    clean_fnmr = evaluate_fnmr("clean", clean_embeddings)
    # Find the weakest noise that raises the FNMR by 8 points.
    strength = 0.2
    while True:
        noisy_fnmr = evaluate_fnmr("noisy", add_noise(np.random.default_rng(0), clean_embeddings, strength))
        if noisy_fnmr >= clean_fnmr + 8:
            break
        strength += 0.05
    print(f"FNMR {clean_fnmr:.1f}, and {noisy_fnmr:.1f} with noise")
    assert spawn_command("compare", "clean", "noisy", "--fail-if-worse").returncode == 3
    evaluate_fnmr("half", clean_embeddings.astype(np.float16))
    run_command("compare", "clean", "half", "--fail-if-worse", "--margin", 4)
