"""Commands under torchrun, with several processes (ranks) on this machine, agree with a single process."""

import shutil
from pathlib import Path

import pytest
import torch

from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    GIVEN_LANDMARKS_OPTIONS,
    SMALL_TRAINING_OPTIONS,
    run_command,
    spawn_command,
)

pytestmark = pytest.mark.slow

CROP_BYTE_COUNT = 64 * 64 * 3


def run_distributed(*arguments, ranks=2):
    process = spawn_command(*arguments, ranks=ranks)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_first_moments(run_directory):
    """Return Adam's first moments for each network. Unlike the updates, they are linear in the gradients."""
    first_moments = []
    for _, optimizer_state in torch.load(f"{run_directory}/state.pt")["method"].values():
        parameter_states = optimizer_state["state"].values()
        first_moments.append(torch.cat([state["exp_avg"].flatten() for state in parameter_states]))
    return first_moments


def assert_gradients_agree(actual_run, expected_run, relative_tolerance):
    for actual, expected in zip(read_first_moments(actual_run), read_first_moments(expected_run), strict=True):
        assert (actual - expected).norm() < relative_tolerance * expected.norm()


def test_distributed_prepare_and_evaluate_match_single_process(release, prepared, results):
    run_distributed("prepare", release, *GIVEN_LANDMARKS_OPTIONS)
    assert PreparedDataset("prepared").index.crop.tolist() == PreparedDataset(prepared).index.crop.tolist()

    # Resume an incomplete set with another number of ranks.
    for shard_record_path in sorted(Path("prepared/shards").glob("*.json"))[:3]:
        shard_record_path.unlink()
    Path("prepared/index.parquet").unlink()
    run_distributed("prepare", release, *GIVEN_LANDMARKS_OPTIONS, ranks=3)

    recognizers = ("--recognizer", "demo-lightcnn", "--recognizer", "demo-ir")
    stdout = run_distributed("evaluate", "--model", "demo-frontalizer", *recognizers)
    assert stdout.count("Report:") == 1
    for file_name in ("rank1.csv", "probes.parquet", "tables.txt"):
        assert Path("results", file_name).read_bytes() == (results / file_name).read_bytes()


def test_distributed_training_matches_single_process_across_resumes(prepared):
    arguments = ("train", prepared, *SMALL_TRAINING_OPTIONS, "--precision", "float32")
    for step_count, rank_count, relative_tolerance in ((1, 2, 1e-3), (2, 3, 5e-2)):
        run_command(*arguments, "--steps", step_count, "--out", "single")
        run_distributed(*arguments, "--steps", step_count, ranks=rank_count)
        assert_gradients_agree("run", "single", relative_tolerance)
    run_command("train", prepared, *SMALL_TRAINING_OPTIONS, "--steps", 3)
    assert torch.load("run/ckpt.pt")["training"]["steps"] == 3


def test_failed_rank_stops_job_and_reports_cause(prepared):
    shutil.copytree(prepared, "prepared")
    last_row = PreparedDataset("prepared").index.iloc[-1]
    with Path("prepared/shards", f"{last_row.shard}.u8").open("r+b") as shard_file:
        shard_file.seek(int(last_row.slot) * CROP_BYTE_COUNT)
        shard_file.write(b"damage")
    process = spawn_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--batch-size", 1, ranks=2)
    assert process.returncode != 0
    assert "(rank 1) The shard" in process.stderr
    assert not Path("results/result.json").exists()


@pytest.mark.parametrize(("method", "method_options"), [("dr-gan", ()), ("tp-gan", ("--without", "ip"))])
def test_batch_norms_and_noise_are_independent_of_rank_count(prepared, method, method_options):
    """A batch of 3 gives one rank two images and the other one."""
    arguments = ["train", prepared, "--method", method, *method_options, "--precision", "float32", "--steps", 1]
    for setting in ("width=4", "critic_width=4", "batch=3", "generator_steps=1", "rate=1e-9"):
        arguments += ["--set", setting]
    run_command(*arguments, "--out", "single")
    run_distributed(*arguments)
    assert_gradients_agree("run", "single", relative_tolerance=1e-2)
    actual_tensors = torch.load("run/ckpt.pt")["state_dict"]
    expected_tensors = torch.load("single/ckpt.pt")["state_dict"]
    torch.testing.assert_close(actual_tensors, expected_tensors, atol=1e-5, rtol=1e-4)
