"""A command that is killed or interrupted, and run again, gives the result of an uninterrupted run.

The environment variable KILLS sets how many times each command is killed.
"""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import SMALL_TRAINING_OPTIONS, build_command_line, build_environment, run_command, spawn_command

pytestmark = pytest.mark.slow

REQUIRED_KILL_COUNT = int(os.environ.get("KILLS", 3))
# An attempt does not count if the command finishes before the kill.
MAX_ATTEMPT_COUNT = 5 * REQUIRED_KILL_COUNT

SIGNAL_DURING_FORK_SCRIPT = """
import os, signal, sys
from m2fpa_bench.cli import main

pending_signals = [signal.SIGTERM]
os.register_at_fork(after_in_parent=lambda: pending_signals and signal.raise_signal(pending_signals.pop()))
main(sys.argv[1:])
"""


def read_weight_bytes(checkpoint_path):
    return [tensor.numpy().tobytes() for tensor in torch.load(checkpoint_path)["state_dict"].values()]


def read_prepare_outputs(directory):
    dataset = PreparedDataset(directory)
    return dataset.read_crops(dataset.index.index).tobytes()


def read_evaluate_outputs(directory):
    return load(directory).probes.to_csv(), (directory / "rank1.csv").read_text(), list(directory.glob("earlier/*"))


def read_train_outputs(directory):
    return read_weight_bytes(directory / "ckpt.pt")


def read_reproduce_outputs(directory):
    return (directory / "table4.csv").read_text(), read_weight_bytes(directory / "full/run/ckpt.pt")


OUTPUT_READERS = {
    "prepare": read_prepare_outputs,
    "evaluate": read_evaluate_outputs,
    "train": read_train_outputs,
    "reproduce": read_reproduce_outputs,
}


@pytest.fixture
def arguments_by_command(release, prepared):
    return {
        "prepare": ("prepare", release, "--landmarks", "given", "--parser", "given", "--size", 512),
        "evaluate": ("evaluate", prepared, "--model", "demo-frontalizer", "--recognizer", "demo-ir"),
        "train": ("train", prepared, *SMALL_TRAINING_OPTIONS, "--steps", 8, "--save-every", 2),
        "reproduce": ("reproduce", "table4", prepared, "--scale", "ci", "--steps", 2),
    }


def build_run_environment(output_directory):
    return build_environment(M2FPA_BENCH_CACHE=f"{output_directory}-cache")


def start_command(arguments, output_directory, awaited_entry=""):
    """Start a command in a new process group, and return it once `awaited_entry` exists in `output_directory`."""
    process = subprocess.Popen(
        build_command_line(*arguments, "--out", output_directory),
        env=build_run_environment(output_directory),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores SIGINT.
    )
    while not (output_directory / awaited_entry).exists() and process.poll() is None:
        time.sleep(0.005)
    return process


def assert_signal_stops_process_group(process, signal_number):
    os.killpg(process.pid, signal_number)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + signal_number
    assert "Traceback" not in stderr
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.parametrize("command_name", OUTPUT_READERS)
def test_killed_command_resumes_to_same_outputs(arguments_by_command, command_name, tmp_path):
    arguments = arguments_by_command[command_name]
    read_outputs = OUTPUT_READERS[command_name]
    process = start_command(arguments, tmp_path / "uninterrupted")
    start_time = time.monotonic()
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    duration_seconds = time.monotonic() - start_time
    expected = read_outputs(tmp_path / "uninterrupted")

    rng = random.Random(0)
    kill_count = 0
    for attempt in range(MAX_ATTEMPT_COUNT):
        output_directory = tmp_path / f"killed-{attempt}"
        process = start_command(arguments, output_directory)
        time.sleep(rng.uniform(0, 0.85 * duration_seconds))
        process.kill()
        process.communicate()
        if process.returncode == -signal.SIGKILL:
            resumed = spawn_command(*arguments, "--out", output_directory, env=build_run_environment(output_directory))
            assert resumed.returncode == 0, resumed.stderr
            assert read_outputs(output_directory) == expected
            kill_count += 1
        if kill_count == REQUIRED_KILL_COUNT:
            return
    pytest.fail(f"only {kill_count} of {MAX_ATTEMPT_COUNT} attempts killed the command before it finished")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_prepare_cleanly(arguments_by_command, signal_number, tmp_path):
    process = start_command(arguments_by_command["prepare"], tmp_path / "out", awaited_entry="shards")
    assert_signal_stops_process_group(process, signal_number)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_signal_stops_training_after_saving(arguments_by_command, device, signal_number, tmp_path):
    """As on a GPU, `cpu:0` loads batches in worker processes, which get the signal too."""
    arguments = arguments_by_command["train"]
    endless_options = ("--steps", 10**6, "--save-every", 10**6, "--device", device, "--no-compile")
    process = start_command((*arguments, *endless_options), tmp_path / "out", awaited_entry="logs")
    if device == "cpu:0":
        time.sleep(1)  # The workers start after the log is opened.
    assert_signal_stops_process_group(process, signal_number)

    saved_step_count = torch.load("out/ckpt.pt")["training"]["steps"]
    for output_directory in ("out", "uninterrupted"):
        run_command(*arguments, "--steps", saved_step_count + 1, "--out", output_directory)
    assert read_weight_bytes(Path("out/ckpt.pt")) == read_weight_bytes(Path("uninterrupted/ckpt.pt"))


def test_signal_during_fork_is_not_lost(arguments_by_command):
    arguments = [str(argument) for argument in arguments_by_command["prepare"]]
    command_line = [sys.executable, "-c", SIGNAL_DURING_FORK_SCRIPT, *arguments, "--workers", "2"]
    process = subprocess.run(command_line, env=build_environment(), capture_output=True)
    assert process.returncode == 128 + signal.SIGTERM
