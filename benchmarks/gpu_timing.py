"""The timed commands of `make gpu`, each of which prints one row of a Markdown table.

A plain loop does the same work in eager float32 PyTorch. A fallback is an optimisation that a command tried and then
ran without, which makes its time misleading.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import plain_torch, steps
from benchmarks.gpu_checks import FLOAT16_TOLERANCE, Check, compute_max_difference
from m2fpa_bench.baselines.benchmark.methods import GAN_METHODS
from m2fpa_bench.results import load
from m2fpa_bench.store import cache
from m2fpa_bench.training.record import RunRecord

TABLE_HEADER = "| Work | Plain loop | Ours | Target | GPU busy | Whole command (s) |\n|:--|--:|--:|--:|--:|--:|"
# How `core.logging` begins the warning of a fallback.
_FALLBACK_PREFIX = "Going on without"
_UTILISATION_COMMAND = (
    "nvidia-smi",
    "--query-gpu=utilization.gpu",
    "--format=csv,noheader,nounits",
    "--id=0",
    "--loop-ms=200",
)
# The length of the schedule on M2FPA. With it, preview images are as rare as in a real run.
_M2FPA_STEP_COUNT = 161_590
_PAPER_BATCH_SIZE = 16
_PLAIN_REPEAT_COUNT = 50
# A step that a GPU logs, and that comes after the warm-up and the capture of the CUDA graph.
_FIRST_TIMED_STEP = 41
# The GANs that the M2FPA paper compares with, and the method that is timed for each.
_COMPARISON_GANS = {
    "dr-gan": "dr-gan",
    "tp-gan": "tp-gan",
    "ff-gan": "benchmarks.gpu_methods:SeededFfGan",
    "capg-gan": "capg-gan",
}

_FIRST_EVALUATION_TARGET_SECONDS = 75
_WARM_EVALUATION_TARGET_SECONDS = 50
_EAGER_TARGET_IMAGES_PER_SECOND = 580
_COMPILED_TARGET_IMAGES_PER_SECOND = 950
_COMPARISON_GAN_TARGET_SPEEDUP = 3


class CommandTiming(NamedTuple):
    """The measurements of one command. `gpu_utilisation` is its mean in percent, the start-up included."""

    seconds: float
    gpu_utilisation: float
    fallback_count: int


def report_fallbacks(stderr: str) -> int:
    """Print the warnings of fallbacks in a command's `stderr`, and return their number."""
    warnings = [line for line in stderr.splitlines() if line.startswith(_FALLBACK_PREFIX)]
    for warning in warnings:
        print(warning)
    return len(warnings)


def clear_prediction_cache() -> None:
    """Delete the cached model outputs, and keep the compiled kernels."""
    for entry in cache.entries():
        if entry.description != "compiled kernels":
            shutil.rmtree(entry.directory)


class GpuTimer:
    """Runs the timed commands, and prints their rows.

    Args:
        work_directory: A directory for the outputs, which has the generator `ckpt.pt`.
        prepared: The prepared set to evaluate and train on.
        device: The torch device.
        is_trial: Whether to run a few steps of small models, without `nvidia-smi` and most plain loops.

    Attributes:
        fallback_count: The number of fallbacks in all timed commands so far.
    """

    def __init__(self, work_directory: Path, prepared: Path, device: str, is_trial: bool) -> None:
        self._work_directory = work_directory
        self._prepared = prepared
        self._device = device
        self._is_trial = is_trial
        self._plain_evaluation_seconds = np.nan
        self.fallback_count = 0

        self._evaluate_arguments = ["evaluate", prepared, "--model", work_directory / "ckpt.pt", "--device", device]
        self._train_arguments = ["train", prepared, "--device", device, "--set", f"steps={_M2FPA_STEP_COUNT}"]
        if is_trial:
            self._evaluate_arguments += ["--recognizer", "lightcnn29v2", "--precision", "bfloat16"]
            self._train_arguments += ["--preset", "small", "--batch-size", 2]

    def run_command(self, *arguments: object) -> CommandTiming:
        """Run `m2fpa-bench` with `arguments` in a new process. If it fails, exit with its stderr."""
        monitor = None
        if not self._is_trial:
            monitor = subprocess.Popen(_UTILISATION_COMMAND, stdout=subprocess.PIPE, text=True)
        start_time = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-P", "-m", "m2fpa_bench", *map(str, arguments)], capture_output=True, text=True
        )
        seconds = time.perf_counter() - start_time
        readings = []
        if monitor:
            monitor.terminate()
            readings = [float(line) for line in monitor.communicate()[0].split() if line.isdigit()]
        if process.returncode:
            raise SystemExit(process.stderr)
        gpu_utilisation = float(np.mean(readings)) if readings else np.nan
        return CommandTiming(seconds, gpu_utilisation, report_fallbacks(process.stderr))

    def list_cache_warming_commands(self) -> list[list[object]]:
        """Return the arguments of the short commands that fill the compile cache. A trial has none."""
        if self._is_trial:
            return []
        return [
            [*self._evaluate_arguments, "--pitch", 30, "--out", self._work_directory / "warm-up-result", "--compile"],
            [*self._train_arguments, "--steps", 5, "--out", self._work_directory / "warm-up-run", "--compile"],
        ]

    def time_first_evaluation(self) -> None:
        """Time `evaluate` with no cached outputs and no compiled kernels."""
        result_directory = self._work_directory / "first"
        timing = self.run_command(*self._evaluate_arguments, "--out", result_directory)
        probe_count = load(result_directory).summary.data.probes
        if not self._is_trial:
            seconds_per_batch = steps.time_plain_evaluation(self._device, _PLAIN_REPEAT_COUNT)
            self._plain_evaluation_seconds = seconds_per_batch / plain_torch.BATCH_SIZE * probe_count
        description = f"{probe_count:,} probes, a first run (s)"
        self._record_row(
            description, self._plain_evaluation_seconds, timing.seconds, _FIRST_EVALUATION_TARGET_SECONDS, timing
        )

    def time_warm_evaluations(self) -> Check:
        """Time `evaluate` with a warm compile cache, and check the scores of `--compile` against the first run's."""
        default_seconds = self._time_warm_evaluation("a warm compile cache", [], _WARM_EVALUATION_TARGET_SECONDS)
        uncompiled_seconds = self._time_warm_evaluation("--no-compile", ["--no-compile"], "")
        self._time_warm_evaluation("--compile", ["--compile"], "")
        kernel_speedup = uncompiled_seconds / default_seconds
        print(f"| The Triton kernel's gain over --no-compile | | {kernel_speedup:.2f}x | 1.25x | | |")

        default_scores = load(self._work_directory / "first").probes.genuine
        compiled_scores = load(self._work_directory / "warm").probes.genuine
        deviation = compute_max_difference(compiled_scores, default_scores)
        return Check("genuine with --compile against the default", deviation, FLOAT16_TOLERANCE)

    def _time_warm_evaluation(self, label: str, flags: list[str], target_seconds: int | str) -> float:
        result_directory = self._work_directory / "warm"
        clear_prediction_cache()
        shutil.rmtree(result_directory, ignore_errors=True)
        timing = self.run_command(*self._evaluate_arguments, *flags, "--out", result_directory)
        description = f"The same with {label} (s)"
        self._record_row(description, self._plain_evaluation_seconds, timing.seconds, target_seconds, timing)
        return timing.seconds

    def time_paper_gan_training(self) -> None:
        """Time the training of the M2FPA paper's GAN, without and with `torch.compile`."""
        targets = {"--no-compile": _EAGER_TARGET_IMAGES_PER_SECOND}
        step_count = 2
        plain_throughput = np.nan
        if not self._is_trial:
            targets["--compile"] = _COMPILED_TARGET_IMAGES_PER_SECOND
            step_count = 550
            plain_throughput = _PAPER_BATCH_SIZE / steps.time_plain_training(self._device, _PLAIN_REPEAT_COUNT)
        for flag, target in targets.items():
            run_directory = self._work_directory / flag
            options = (flag, "--steps", step_count, "--save-every", step_count, "--out", run_directory)
            timing = self.run_command(*self._train_arguments, *options)
            # Any 500 steps include one call of `Method.compute_debug_outputs`, as in a real run.
            throughput = self._read_throughput(run_directory, timed_step_count=500)
            self._record_row(f"Training, {flag} (images/s)", plain_throughput, throughput, target, timing)

    def time_comparison_gan_training(self) -> None:
        """Time the main phase of each GAN that the paper compares with, against its own eager float32 step."""
        for name, method in _COMPARISON_GANS.items():
            settings = {"steps": _M2FPA_STEP_COUNT, **GAN_METHODS[name].main_phase_settings}
            if self._is_trial:
                settings |= {"width": 4, "critic_width": 4, "batch": 2}
            repeat_count = 1 if self._is_trial else 20
            plain_throughput = steps.measure_eager_throughput(
                method, self._prepared, self._device, repeat_count, {"settings": settings}
            )

            run_directory = self._work_directory / name
            arguments = ["train", self._prepared, "--method", method, "--device", self._device, "--no-compile"]
            arguments += ["--steps", 2 if self._is_trial else 150, "--save-every", 150, "--out", run_directory]
            for key, value in settings.items():
                arguments += ["--set", f"{key}={value}"]
            timing = self.run_command(*arguments)
            throughput = self._read_throughput(run_directory, timed_step_count=100)
            target = round(_COMPARISON_GAN_TARGET_SPEEDUP * plain_throughput)
            self._record_row(f"Training {name} (images/s)", plain_throughput, throughput, target, timing)

    def _read_throughput(self, run_directory: Path, timed_step_count: int) -> float:
        """Return a run's images a second, from the times of its TensorBoard events. A trial times only one step."""
        accumulator = EventAccumulator(str(run_directory / "logs"), {"scalars": 0}).Reload()
        times_by_step = {event.step: event.wall_time for event in accumulator.Scalars("loss/critics")}
        start_step = 1 if self._is_trial else _FIRST_TIMED_STEP
        end_step = 2 if self._is_trial else _FIRST_TIMED_STEP + timed_step_count
        image_count = RunRecord.read(run_directory).settings["batch"] * (end_step - start_step)
        return image_count / (times_by_step[end_step] - times_by_step[start_step])

    def _record_row(
        self, description: str, plain_value: float, package_value: float, target: int | str, timing: CommandTiming
    ) -> None:
        """Print a row of the table, and count the command's fallbacks."""
        self.fallback_count += timing.fallback_count
        cells = [description, f"{plain_value:.0f}", f"{package_value:.0f}", str(target)]
        cells += [f"{timing.gpu_utilisation:.0f}%", f"{timing.seconds:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
