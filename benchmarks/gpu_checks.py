"""The numerical checks of `make gpu`: evaluation against the CPU, and CUDA graph training against eager training.

With `is_trial`, they run on the CPU with tiny models, which tests only this script.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pandas as pd
import torch

from m2fpa_bench.baselines.train import train
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.models.backends import compiling
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.results import load

FLOAT16_TOLERANCE = 3e-3
_FLOAT32_TOLERANCE = 1e-4
_DEGRADED_TOLERANCE = 1e-3
_MAX_CHANGED_MATCH_FRACTION = 0.001
_WEIGHT_NORM_TOLERANCE = 1e-6
_DEMO_RECOGNIZERS = ("demo-lightcnn", "demo-ir")


class Check(NamedTuple):
    """The outcome of one check. A condition that must not occur has the deviation 1 if it did, and the tolerance 0."""

    description: str
    deviation: float
    tolerance: float

    @property
    def has_passed(self) -> bool:
        """Whether the deviation is within the tolerance. A NaN fails."""
        return self.deviation <= self.tolerance


class _ExecutionMode(NamedTuple):
    device: str
    precision: str
    uses_triton_kernel: bool = False


_CPU_REFERENCE = _ExecutionMode("cpu", "float32")


def compute_max_difference(actual: pd.Series, expected: pd.Series) -> float:
    """Return the largest absolute difference between two columns."""
    return (actual - expected).abs().max()


def _evaluate_probes(
    prepared: Path, frontalizer: str | Path, recognizers: Sequence[str], mode: _ExecutionMode, **options: object
) -> pd.DataFrame:
    """Run `evaluate` without the cache, and return its table of probes.

    On the device `cpu` the models get no faster backend, so the reference is plain torch.
    """
    models = []
    for model in (load_model(frontalizer, Frontalizer), *(load_model(name, Recognizer) for name in recognizers)):
        backends = () if mode.device == "cpu" else model.backends
        models.append(replace(model, fingerprint=None, backends=backends))
    # The Triton kernel is otherwise used only for large sets.
    with patch.object(compiling, "MIN_KERNEL_FRAME_COUNT", 0):
        result_directory = evaluate(
            prepared,
            prepared.parent / "checked",
            model=models[0],
            recognizers=models[1:],
            device=mode.device,
            precision=mode.precision,
            compile=None if mode.uses_triton_kernel else False,
            **options,
        )
    return load(result_directory).probes


def run_evaluation_checks(work_directory: Path, device: str, is_trial: bool) -> Iterator[Check]:
    """Compare `evaluate` on `device` with the CPU, and float16 with float32.

    Args:
        work_directory: A directory with the prepared sets `tiny` and `many`, and the generator `ckpt.pt`.
        device: The device to check.
        is_trial: Whether to use small recognizers and skip the checks on `many`.
    """
    tiny_set = work_directory / "tiny"
    float32_mode = _ExecutionMode(device, "float32")
    float16_modes = {"float16": _ExecutionMode(device, "float16")}
    if not is_trial or find_spec("triton"):
        float16_modes["float16 with the Triton kernel"] = _ExecutionMode(device, "float16", uses_triton_kernel=True)

    generator = work_directory / "ckpt.pt"
    recognizers = _DEMO_RECOGNIZERS if is_trial else ("lightcnn29v2", "ir50")
    expected = _evaluate_probes(tiny_set, generator, recognizers, _CPU_REFERENCE)
    for mode_name, mode in ({"float32": float32_mode} | float16_modes).items():
        actual = _evaluate_probes(tiny_set, generator, recognizers, mode)
        tolerance = _FLOAT32_TOLERANCE if mode == float32_mode else FLOAT16_TOLERANCE
        for column in ("genuine", "l1", "ssim"):
            deviation = compute_max_difference(actual[column], expected[column])
            yield Check(f"{column} in {mode_name} against the CPU", deviation, tolerance)

    expected = _evaluate_probes(tiny_set, "warp3d-net", ["demo-ir"], _CPU_REFERENCE)
    actual = _evaluate_probes(tiny_set, "warp3d-net", ["demo-ir"], float32_mode)
    deviation = compute_max_difference(actual["l1"], expected["l1"])
    yield Check("l1 of warp3d-net against the CPU", deviation, _FLOAT32_TOLERANCE)

    degradations = ["noise=10", "mask=45"]
    expected = _evaluate_probes(tiny_set, "demo-frontalizer", _DEMO_RECOGNIZERS, _CPU_REFERENCE, degrade=degradations)
    actual = _evaluate_probes(tiny_set, "demo-frontalizer", _DEMO_RECOGNIZERS, float32_mode, degrade=degradations)
    deviation = compute_max_difference(actual["genuine"], expected["genuine"])
    yield Check("genuine of degraded probes against the CPU", deviation, _DEGRADED_TOLERANCE)

    if is_trial:
        return
    large_gallery_set = work_directory / "many"
    expected = _evaluate_probes(large_gallery_set, "demo-frontalizer", _DEMO_RECOGNIZERS, float32_mode)
    for mode_name, mode in float16_modes.items():
        actual = _evaluate_probes(large_gallery_set, "demo-frontalizer", _DEMO_RECOGNIZERS, mode)
        changed_fraction = (actual["match"] != expected["match"]).mean()
        description = f"top matches that {mode_name} changes, with trained models"
        yield Check(description, changed_fraction, _MAX_CHANGED_MATCH_FRACTION)


class _TrainingOutcome(NamedTuple):
    flat_weights: torch.Tensor
    has_fallback_warning: bool


def _train_in_stages(
    work_directory: Path, method: str, end_steps: Sequence[int], **options: object
) -> _TrainingOutcome:
    """Train `method` on the set `tiny`, stopping at each of `end_steps` and resuming from there."""
    run_directory = work_directory / method.rpartition(":")[2]
    with redirect_stderr(io.StringIO()) as stderr:
        for end_step in end_steps:
            checkpoint = train(work_directory / "tiny", run_directory, method=method, steps=end_step, **options)
    flat_weights = torch.cat([tensor.flatten() for tensor in torch.load(checkpoint)["state_dict"].values()])
    return _TrainingOutcome(flat_weights, "without a CUDA graph" in stderr.getvalue())


def run_training_checks(work_directory: Path, device: str, is_trial: bool) -> list[Check]:
    """Compare the weights of an eager run with those of a resumed CUDA graph run and of a run whose capture fails.

    All runs share one process, and so cuDNN's choice of algorithms. With different algorithms a GAN's runs diverge.
    """
    torch.backends.cudnn.deterministic = True
    pause_step = 2 if is_trial else 11
    end_step = 4 if is_trial else 31
    options = {"device": device}
    if is_trial:
        options |= {"preset": "small", "batch_size": 2}

    eager = _train_in_stages(work_directory, "benchmarks.gpu_methods:EagerGan", [end_step], **options)
    graphed = _train_in_stages(work_directory, "m2fpa-gan", [pause_step, end_step], **options)
    uncapturable = _train_in_stages(work_directory, "benchmarks.gpu_methods:UncapturableGan", [end_step], **options)
    graphed_distance = float((graphed.flat_weights - eager.flat_weights).norm())
    uncapturable_distance = float((uncapturable.flat_weights - eager.flat_weights).norm())
    # A trial attempts no capture.
    is_warning_missing = not (uncapturable.has_fallback_warning or is_trial)
    return [
        Check("the step ran without a CUDA graph", graphed.has_fallback_warning, 0),
        Check("weights of a resumed CUDA graph run against an eager run", graphed_distance, _WEIGHT_NORM_TOLERANCE),
        Check("weights after a failed capture against an eager run", uncapturable_distance, _WEIGHT_NORM_TOLERANCE),
        Check("the failed capture logged no warning", is_warning_missing, 0),
    ]
