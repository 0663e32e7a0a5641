"""Measuring the wall time and the peak memory of a process, or the wall time of a call."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

# Runs its arguments as a process, and then prints the seconds and the peak memory in kilobytes. A child inherits its
# parent's peak memory, so this small process must stand between the benchmark and the measured one.
_MEASURING_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_KILOBYTES_PER_GIGABYTE = 1e6


class BenchmarkRow(NamedTuple):
    """One row of the benchmarks' table. `target` is the speedup or the duration to reach, such as `2x` or `10 s`."""

    description: str
    seconds: float
    baseline_seconds: float | None = None
    target: str = ""
    peak_gigabytes: float | None = None


class ProcessMeasurement(NamedTuple):
    """The cost and the output of a finished process. Measurements sort by `seconds`."""

    seconds: float
    peak_gigabytes: float
    stdout: str

    def to_row(self, description: str, baseline_seconds: float | None = None, target: str = "") -> BenchmarkRow:
        """Return a row of the table with this process's time and memory."""
        return BenchmarkRow(description, self.seconds, baseline_seconds, target, self.peak_gigabytes)


def measure_python(*arguments: object) -> ProcessMeasurement:
    """Run Python with `arguments` in a new process. If it fails, exit with its stderr."""
    process = subprocess.run(
        [sys.executable, "-c", _MEASURING_SCRIPT, sys.executable, *map(str, arguments)], capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(process.stderr)
    *output_lines, measurement_line = process.stdout.splitlines()
    seconds, peak_kilobytes = measurement_line.split()
    return ProcessMeasurement(float(seconds), int(peak_kilobytes) / _KILOBYTES_PER_GIGABYTE, "\n".join(output_lines))


def measure_command(*arguments: object) -> ProcessMeasurement:
    """Run `m2fpa-bench` with `arguments` in a new process."""
    return measure_python("-m", "m2fpa_bench", *arguments)


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds that one call of `function` takes."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
