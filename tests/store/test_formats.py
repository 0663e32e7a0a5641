"""What released versions stored must open in every later one. The samples in tests/formats are never regenerated."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from m2fpa_bench.baselines.train import train
from m2fpa_bench.core.diagnostic_codes import Code, Message
from m2fpa_bench.evaluate.verify import verify
from m2fpa_bench.results import load
from m2fpa_bench.training.record import RunRecord
from tests.support import REPOSITORY_ROOT, run_command, run_failing_command

pytestmark = pytest.mark.renders_charts

SAMPLES_DIRECTORY = REPOSITORY_ROOT / "tests/formats"
FORMAT_NAMES = sorted(path.name for path in SAMPLES_DIRECTORY.iterdir())
EVALUATE_ARGUMENTS = ("evaluate", "prepared", "--model", "run/ckpt.pt", "--recognizer", "recognizer.pt", "--out", "new")


@pytest.fixture(params=FORMAT_NAMES)
def stored_files(request):
    """Copies one format's prepared set, recognizer, training run and result into the working directory."""
    shutil.copytree(SAMPLES_DIRECTORY / request.param, ".", dirs_exist_ok=True)


@pytest.fixture(scope="module", params=FORMAT_NAMES)
def reevaluated_directory(request, tmp_path_factory):
    """One format's files, with the result `new` of evaluating them again beside the stored `results`."""
    directory = shutil.copytree(SAMPLES_DIRECTORY / request.param, tmp_path_factory.mktemp("format") / "files")
    with chdir(directory):
        run_command(*EVALUATE_ARGUMENTS)
    return directory


def test_stored_inputs_reproduce_stored_result(reevaluated_directory):
    expected = load(reevaluated_directory / "results")
    actual = load(reevaluated_directory / "new")
    assert actual.probes.genuine.tolist() == pytest.approx(expected.probes.genuine.tolist(), abs=2e-3)
    assert actual.summary.data == expected.summary.data


def test_stored_result_compares_with_new_result(reevaluated_directory):
    assert "Paired difference" in run_command(
        "compare", reevaluated_directory / "results", reevaluated_directory / "new"
    )


def test_stored_result_has_rank1_table(stored_files):
    assert len(load("results").rank1) == 3


def test_stored_result_renders_report(stored_files):
    assert "paper" in run_command("report", "results")


def test_stored_sentences_migrate_to_known_codes(stored_files):
    codes = {diagnostic.code for diagnostic in load("results").summary.diagnostics}
    assert {"synthetic_faces", "too_few_images"} <= codes
    assert not [code for code in codes if code.startswith("custom")]


def test_stored_sentences_keep_their_text(stored_files):
    record = json.loads(Path("results/result.json").read_text())
    summary = load("results").summary
    assert summary.departures == record["departures"]
    assert summary.notes == record["notes"]


@pytest.mark.parametrize("stored_files", ["3"], indirect=True)
def test_stored_result_verifies_after_departure_is_reworded(stored_files, monkeypatch):
    reworded_message = Message(Code.TOO_FEW_IMAGES.value.severity, "Only {count} of {expected} {role}.")
    monkeypatch.setattr(Code.TOO_FEW_IMAGES, "_value_", reworded_message)
    assert verify("recorded").agrees


@pytest.mark.parametrize("stored_files", ["3"], indirect=True)
def test_stored_note_of_assumed_angle_still_guards_head_pose(stored_files):
    table = pq.read_table("prepared/index.parquet")
    ((key, value),) = table.schema.metadata.items()
    metadata = json.loads(value) | {"notes": ["No column names the pitch, so it is taken to be 0."]}
    pq.write_table(table.replace_schema_metadata({key: json.dumps(metadata)}), "prepared/index.parquet")
    assert "gives no pitch" in run_failing_command("evaluate", "--task", "head-pose", "--out", "poses")


@pytest.fixture(scope="module", params=FORMAT_NAMES)
def resumed_directory(request, tmp_path_factory):
    """One format's files, whose run was resumed to step 2: in `run` with its options, and in `run_copy` without."""
    directory = shutil.copytree(SAMPLES_DIRECTORY / request.param, tmp_path_factory.mktemp("format") / "files")
    with chdir(directory):
        shutil.copytree("run", "run_copy")
        run_command("train", "--out", "run_copy", "--steps", 2)
        train(preset="small", settings={"width": 1}, without=["adv1", "adv2", "ip"], steps=2)
    return directory


def test_resumed_run_records_step_count_and_precision(resumed_directory):
    training_record = torch.load(resumed_directory / "run/ckpt.pt")["training"]
    assert training_record["steps"] == 2
    assert training_record["precision"] == "float32"


def test_resumed_run_keeps_stored_settings(resumed_directory):
    settings = RunRecord.read(resumed_directory / "run").settings
    assert (settings["steps"], settings["rate"], settings["ema"]) == (10, 0.001, 0)


def test_resumed_run_moves_no_file_to_backup(resumed_directory):
    assert not (resumed_directory / "run/earlier").exists()


def test_resumed_run_needs_no_options(resumed_directory):
    expected = torch.load(resumed_directory / "run/ckpt.pt")["state_dict"]["fc1.weight"]
    actual = torch.load(resumed_directory / "run_copy/ckpt.pt")["state_dict"]["fc1.weight"]
    assert torch.equal(actual, expected)


def test_resumed_checkpoint_can_be_evaluated(resumed_directory):
    with chdir(resumed_directory):
        assert "Rank-1" in run_command(*EVALUATE_ARGUMENTS)


def test_checkpoint_of_newer_format_is_rejected(stored_files):
    torch.save(torch.load("run/ckpt.pt") | {"m2fpa_bench_format": 99}, "run/ckpt.pt")
    assert "checkpoint of format 99" in run_failing_command(*EVALUATE_ARGUMENTS)


def test_prepared_set_of_newer_format_is_rejected(stored_files):
    Path("prepared/prepared.json").write_text(json.dumps({"format": 99}))
    assert "prepared set of format 99" in run_failing_command(*EVALUATE_ARGUMENTS)


def test_result_of_newer_format_is_rejected(stored_files):
    Path("results/result.json").write_text(json.dumps({"format": 99}))
    assert "result of format 99" in run_failing_command("report")
