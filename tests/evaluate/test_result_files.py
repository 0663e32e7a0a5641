"""What `evaluate` writes, what it reuses from earlier runs, and how it treats a directory that is not empty."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from m2fpa_bench.models.runner import Runner
from m2fpa_bench.results import load
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    UNALIGNED_OPTIONS,
    read_directory_contents,
    read_rank1_csv,
    run_command,
    run_failing_command,
    write_random_image,
    write_subjects_csv,
)


def test_result_directory_has_the_documented_files(results):
    assert {"rank1.csv", "probes.parquet", "result.json", "report.html"} <= {path.name for path in results.iterdir()}


def test_result_record_has_format_model_hash_and_data_kind(results):
    record = json.loads((results / "result.json").read_text())
    assert record["format"] == 4
    assert len(record["frontalizer"]["sha256"]) == 64
    assert record["data"]["synthetic"] is True


def test_rank1_csv_has_one_labelled_row_per_method_and_pose(results):
    table = read_rank1_csv(results)
    assert len(table) == 2 * 3 * 12  # recognizers * scorings * poses
    assert set(table.dataset) == {"synthetic-0"}
    assert not table.comparable.any()


def test_rank1_csv_matches_probes_table(results):
    hit_rates = load(results).probes.groupby(["recognizer", "scoring", "pitch", "yaw"]).hit.mean()
    assert np.allclose(read_rank1_csv(results).set_index(hit_rates.index.names).rank1.sort_index(), 100 * hit_rates)


def test_text_tables_fit_80_columns(results):
    assert max(map(len, (results / "tables.txt").read_text().splitlines())) <= 80


@pytest.fixture
def evaluate_local_checkpoint(tmp_path, checkpoint):
    """A function that prepares the images in `in`, evaluates `ckpt.pt` on them, and returns the probes by scoring."""
    csv_path = write_subjects_csv(tmp_path / "in")
    shutil.copyfile(checkpoint, "ckpt.pt")

    def prepare_and_evaluate():
        run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
        run_command("evaluate", "--recognizer", "demo-ir", "--model", "ckpt.pt")
        return {scoring: probes for (_, scoring), probes in load("results").methods.items()}

    return prepare_and_evaluate


def test_evaluate_scores_new_weights_under_old_file_name(evaluate_local_checkpoint):
    previous_errors = evaluate_local_checkpoint()["generated"].l1.tolist()
    contents = torch.load("ckpt.pt")
    contents["state_dict"]["conv9.bias"] += 0.5
    torch.save(contents, "ckpt.pt")
    assert evaluate_local_checkpoint()["generated"].l1.tolist() != previous_errors


def test_evaluate_scores_new_photograph_under_old_file_name(evaluate_local_checkpoint, tmp_path):
    assert evaluate_local_checkpoint()["original"].match.iloc[0] == "ann"
    write_random_image(tmp_path / "in/p0-1.png", 1)  # This seed gives bob's image.
    assert evaluate_local_checkpoint()["original"].match.iloc[0] == "bob"


def test_new_checkpoint_reuses_embeddings_of_original_images(prepared, checkpoint, monkeypatch):
    run_command("evaluate", prepared, "--recognizer", "demo-ir", "--model", "demo-frontalizer")
    launched_model_names = []
    original_launch = Runner.launch

    def launch_counting(runner, frames, conditions):
        launched_model_names.extend([runner.model.name] * len(frames))
        return original_launch(runner, frames, conditions)

    monkeypatch.setattr(Runner, "launch", launch_counting)
    run_command("evaluate", prepared, "--recognizer", "demo-ir", "--model", checkpoint)
    assert Counter(launched_model_names) == {"run": 100, "demo-ir": 100, "head-pose": 96}


@pytest.fixture(scope="module")
def finished_project(prepared, tmp_path_factory):
    """A directory whose `results` hold an evaluation of demo-ir and the output of `report`."""
    directory = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        run_command("evaluate", prepared, "--recognizer", "demo-ir")
        run_command("report")
    return directory


@pytest.fixture
def earlier_result(finished_project):
    """A copy of that result, to which the user has added a file."""
    directory = Path(shutil.copytree(finished_project / "results", "results"))
    (directory / "notes.txt").write_text("my notes")
    return directory


def test_repeated_evaluation_prints_tables_and_changes_no_file(prepared, earlier_result):
    expected_files = read_directory_contents(earlier_result)
    assert "Rank-1" in run_command("evaluate", prepared, "--recognizer", "demo-ir")
    assert read_directory_contents(earlier_result) == expected_files


def test_new_evaluation_moves_earlier_result_to_backup(prepared, earlier_result):
    expected_files = {
        path: contents
        for path, contents in read_directory_contents(earlier_result).items()
        if not path.name.startswith(".") and path.name != "notes.txt"
    }
    run_command("evaluate", prepared, "--recognizer", "demo-lightcnn")
    (backup_directory,) = (earlier_result / "earlier").iterdir()
    assert read_directory_contents(backup_directory) == expected_files
    assert (earlier_result / "notes.txt").exists()
    assert not (earlier_result / "paper").exists()


def test_files_that_the_user_edited_are_never_lost(prepared, earlier_result):
    edited_files = {"paper/mine.tex": "my table", "paper/overall.md": "edited", "rank1.csv": "sorted by hand"}
    for name, text in edited_files.items():
        (earlier_result / name).write_text(text)
    run_command("report")
    (earlier_result / "result.json").unlink()
    run_command("evaluate", prepared, "--recognizer", "demo-ir", "--rank", 3)
    assert {text.encode() for text in edited_files.values()} <= set(read_directory_contents(earlier_result).values())


@pytest.mark.parametrize(
    ("file_name", "message"),
    [("thesis.tex", "did not write (thesis.tex)"), ("result.json", "is not that of a result")],
)
def test_evaluate_rejects_directory_of_foreign_files(prepared, file_name, message):
    Path("results").mkdir()
    Path("results", file_name).write_text("{}")
    assert message in run_failing_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS)
    assert Path("results", file_name).read_text() == "{}"
