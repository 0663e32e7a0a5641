"""`make gpu`: check and time whole commands on a GPU. It needs no network and no dataset.

It prints a table of timings and a line for each check, and exits with 1 if a check fails. `--trial` sends a tiny set
through the same code on the CPU, which tests this script and measures nothing.
"""

import io
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

import torch

from benchmarks.gpu_checks import Check, run_evaluation_checks, run_training_checks
from benchmarks.gpu_inputs import PAPER_GENERATOR_WIDTH, write_prepared_set, write_seeded_models
from benchmarks.gpu_timing import TABLE_HEADER, GpuTimer, clear_prediction_cache, report_fallbacks
from m2fpa_bench.dataset.pose import Pose, list_grid_poses
from m2fpa_bench.models.backends import compiling
from m2fpa_bench.runtime.devices import resolve_device

_TRIAL_GENERATOR_WIDTH = 8


def _isolate_environment(work_directory: Path, is_trial: bool) -> None:
    """Move the weights and all caches into `work_directory`, so that the first run finds no compiled kernels."""
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ.pop(variable, None)
    if is_trial:
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ["M2FPA_BENCH_WEIGHTS"] = str(work_directory / "weights")
    os.environ["M2FPA_BENCH_CACHE"] = str(work_directory / "cache")
    compiling.configure_compile_cache()


def _write_inputs(work_directory: Path, is_trial: bool) -> Path:
    """Write the prepared sets and the seeded models, and return the set to time: one of M2FPA's test split's size."""
    timed_set = write_prepared_set(
        work_directory / "tiny",
        test_subject_count=2,
        training_subject_count=2,
        scene_count=1,
        poses=[Pose(0, yaw) for yaw in (-60, 0, 30)],
    )
    if not is_trial:
        m2fpa_poses = list_grid_poses("m2fpa")
        timed_set = write_prepared_set(
            work_directory / "whole", test_subject_count=67, training_subject_count=4, scene_count=28, poses=m2fpa_poses
        )
        write_prepared_set(
            work_directory / "many", test_subject_count=100, training_subject_count=0, scene_count=1, poses=m2fpa_poses
        )
    write_seeded_models(work_directory / "ckpt.pt", _TRIAL_GENERATOR_WIDTH if is_trial else PAPER_GENERATOR_WIDTH)
    return timed_set


def run_timings_and_checks(work_directory: Path, timed_set: Path, device: str, is_trial: bool) -> list[Check]:
    """Print the table of timings, and return the checks.

    Each timed command runs alone. The checks run concurrently with the commands that fill the compile cache.
    """
    timer = GpuTimer(work_directory, timed_set, device, is_trial)
    print(TABLE_HEADER)
    timer.time_first_evaluation()

    clear_prediction_cache()
    with (
        ThreadPoolExecutor() as thread_pool,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process_pool,
    ):
        warming_futures = [
            thread_pool.submit(timer.run_command, *arguments) for arguments in timer.list_cache_warming_commands()
        ]
        training_future = process_pool.submit(run_training_checks, work_directory, device, is_trial)
        with redirect_stderr(io.StringIO()) as evaluation_stderr:
            checks = list(run_evaluation_checks(work_directory, device, is_trial))
        checks += training_future.result()
        for future in warming_futures:
            future.result()

    if not is_trial:
        checks.append(timer.time_warm_evaluations())
    timer.time_paper_gan_training()
    timer.time_comparison_gan_training()
    fallback_count = report_fallbacks(evaluation_stderr.getvalue()) + timer.fallback_count
    return [*checks, Check("optimisations that fell back to plain torch", fallback_count, 0)]


def main() -> None:
    """Run everything in a temporary directory, print the checks, and exit with 1 if one has failed."""
    is_trial = "--trial" in sys.argv
    device = "cpu:0" if is_trial else resolve_device("cuda")
    print("A trial on the CPU" if is_trial else f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory_name:
        work_directory = Path(directory_name)
        _isolate_environment(work_directory, is_trial)
        timed_set = _write_inputs(work_directory, is_trial)
        checks = run_timings_and_checks(work_directory, timed_set, device, is_trial)
    for check in checks:
        status = "ok" if check.has_passed else "FAILED"
        print(f"{status:7}{check.description}: {check.deviation:.2g} (at most {check.tolerance:g})")
    sys.exit(0 if all(check.has_passed for check in checks) else 1)


if __name__ == "__main__":
    main()
