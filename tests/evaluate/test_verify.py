"""What a result records about its command and models, and the command `verify`, which repeats it."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from click.testing import CliRunner

from m2fpa_bench.baselines import shipped
from m2fpa_bench.cli import main
from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.diagnostics import filter_by_severity
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.evaluate.verify import verify
from m2fpa_bench.results import load
from m2fpa_bench.results.comparison.agreement import check_result_agreement
from tests.evaluate.support import skip_report_rendering
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    UNALIGNED_OPTIONS,
    collapse_whitespace,
    create_coarse_recognizer,
    read_directory_contents,
    run_command,
    run_failing_command,
    write_random_image,
    write_subjects_csv,
)

SCORING_OPTIONS = ("--recognizer", "demo-lightcnn", "--sample", 2, "--threshold", -0.25)
NOT_VERIFIED_EXIT_CODE = 3


def run_failing_verify(*arguments):
    """Run `verify`, assert that the result does not verify, and return stdout."""
    invocation = CliRunner().invoke(main, ["verify", *map(str, arguments)], catch_exceptions=False)
    assert invocation.exit_code == NOT_VERIFIED_EXIT_CODE, invocation.output
    return invocation.stdout


def update_record(**changes):
    """Merge each dictionary in `changes` into the entry of `results/result.json` that has its name."""
    path = Path("results/result.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {key: record[key] | values for key, values in changes.items()}))


@pytest.fixture(scope="module")
def project(prepared, checkpoint, tmp_path_factory):
    """A directory with `prepared`, the training run `gan`, and the `results` of its checkpoint."""
    directory = tmp_path_factory.mktemp("project")
    shutil.copytree(prepared, directory / "prepared")
    shutil.copytree(checkpoint.parent, directory / "gan")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        skip_report_rendering(monkeypatch)
        run_command("evaluate", "--model", "gan/ckpt.pt", *SCORING_OPTIONS)
    return directory


@pytest.fixture
def local_project(project):
    """Copy the project into the working directory."""
    shutil.copytree(project, ".", dirs_exist_ok=True)


@pytest.fixture
def moved_file_options(project, prepared, checkpoint):
    """Copy the result alone into the working directory, and return the options that locate its inputs."""
    shutil.copytree(project / "results", "results")
    shutil.copy(checkpoint, "moved.pt")
    return ("--prepared", prepared, "--model", "moved.pt")


def test_record_describes_the_training_run(project):
    frontalizer = load(project / "results").summary.frontalizer
    training = frontalizer.training
    assert (training.method, training.seed, training.step, training.settings["batch"]) == ("m2fpa-gan", 0, 4, 4)
    assert frontalizer.name == "ckpt"
    assert frontalizer.display_name == "gan"


def test_first_note_names_recognizer_used_in_training(project):
    first_note = filter_by_severity(load(project / "results").summary.diagnostics, Severity.NOTE)[0]
    assert first_note.has_code(Code.RECOGNIZER_TAUGHT_MODEL)
    assert first_note.parameters == {"recognizer": "demo-lightcnn", "frontalizer": "gan"}


@pytest.mark.usefixtures("local_project")
def test_recorded_command_gives_same_record_as_python_call():
    summary = load("results").summary
    evaluate(out="python", model=Path("gan/ckpt.pt"), recognizers=["demo-lightcnn"], sample=2, threshold=-0.25)
    run_command(*shlex.split(summary.command)[1:], "--out", "command")
    assert load("python").summary == load("command").summary
    assert load("python").summary.arguments == summary.arguments


@pytest.mark.usefixtures("local_project", "full_report")
def test_evaluate_and_compare_label_checkpoints_by_run():
    shutil.copy("gan/ckpt.pt", "gan/best.pt")
    evaluate_output = run_command("evaluate", *SCORING_OPTIONS, "--model", "gan/best.pt", "--out", "best")
    compare_output = run_command("compare", "results", "best")
    output = evaluate_output + compare_output
    for text in ("gan/best, fused", "gan, fused", "gan/best was trained on"):
        assert text in output
    assert "ckpt" not in output
    assert "demo-lightcnn also taught gan/best" in collapse_whitespace(compare_output)


@pytest.mark.usefixtures("local_project")
def test_sheets_label_checkpoints_by_run():
    shutil.copy("gan/ckpt.pt", "gan/best.pt")
    run_command("sheets", "--model", "gan/ckpt.pt", "--model", "gan/best.pt")
    model_lines = Path("sheets/sheets.txt").read_text().splitlines()[1:]
    assert [line.split()[0] for line in model_lines] == ["gan", "gan/best"]


def copy_recognizer_checkpoint(run_name):
    Path(run_name).mkdir()
    return shutil.copy(shipped.DEMO_IR_PATH, f"{run_name}/ckpt.pt")


@pytest.mark.renders_charts
@pytest.mark.usefixtures("full_report")
def test_recognizer_is_displayed_by_run_and_stored_by_file_name(prepared):
    assert "ckpt" not in run_command(
        "evaluate", prepared, "--recognizer", copy_recognizer_checkpoint("a"), "--sample", 1
    )
    assert set(pd.read_csv("results/rank1.csv").recognizer) == {"ckpt"}
    report = Path("results/report.html").read_text()
    assert "taken for" in report
    assert ">ckpt<" not in report


def test_recognizers_with_same_file_name_are_stored_by_run(prepared):
    evaluate(prepared, recognizers=[copy_recognizer_checkpoint("a"), copy_recognizer_checkpoint("b")], sample=1)
    assert set(load("results").probes.recognizer) == {"a", "b"}


def test_verify_works_from_other_directory_and_changes_no_file(project, monkeypatch):
    monkeypatch.setenv("M2FPA_BENCH_CACHE", "cache")
    expected_files = read_directory_contents(project)
    assert "Every score is the same" in run_command("verify", project / "results")
    assert read_directory_contents(project) == expected_files
    assert not list(Path().iterdir())


@pytest.mark.usefixtures("moved_file_options")
def test_verify_asks_for_moved_files():
    assert "--prepared" in run_failing_command("verify")


def test_verify_accepts_new_paths_of_same_files(moved_file_options):
    assert "Verified" in run_command(
        "verify", *moved_file_options, "--recognizer", f"demo-lightcnn={shipped.DEMO_LIGHTCNN_PATH}"
    )


def test_verify_detects_other_recognizer_file(moved_file_options):
    assert "The model demo-lightcnn differs" in run_failing_verify(
        *moved_file_options, "--recognizer", shipped.DEMO_IR_PATH
    )


def test_verify_lists_recognizers_for_unknown_name(moved_file_options):
    assert "demo-lightcnn" in run_failing_command(
        "verify", *moved_file_options, "--recognizer", f"other={shipped.DEMO_IR_PATH}"
    )


def test_verify_detects_other_frontalizer_file(moved_file_options):
    torch.save(torch.load("moved.pt") | {"mean_face": None}, "moved.pt")
    assert "The model gan differs" in run_failing_verify(*moved_file_options)


@pytest.fixture
def photographs_csv(tmp_path):
    """Evaluate the directory `faces/crops` as a frontalizer's outputs, and return the CSV of its photographs."""
    csv_path = write_subjects_csv(tmp_path / "in")
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    run_command("export", "--out", "faces")
    run_command("evaluate", "--recognizer", "demo-ir", "--model", "faces/crops")
    return csv_path


@pytest.mark.usefixtures("photographs_csv")
def test_verify_detects_changed_generated_face():
    assert verify().agrees
    write_random_image(next(Path("faces/crops").iterdir()), 50)
    assert "The model crops differs" in run_failing_verify()


def test_verify_detects_changed_photograph(photographs_csv):
    write_random_image(photographs_csv.parent / "p0-1.png", 51)
    run_command("prepare", photographs_csv, *UNALIGNED_OPTIONS)
    assert "other photographs" in run_failing_verify()


@pytest.fixture
def edited_statistics_path(local_project):
    path = Path("results/statistics.parquet")
    statistics = pd.read_parquet(path)
    statistics.loc[0, "value"] -= 0.05
    statistics.to_parquet(path)
    return path


def test_verify_detects_edited_file_by_hash(edited_statistics_path):
    assert edited_statistics_path.name in run_failing_verify()


def test_verify_detects_edited_figure_with_updated_hash(edited_statistics_path):
    update_record(files={edited_statistics_path.name: fingerprint.hash_file(edited_statistics_path)})
    assert "1 of " in run_failing_verify()


@pytest.mark.usefixtures("local_project")
def test_verify_detects_edited_training_record():
    training = load("results").summary.frontalizer.training.model_dump()
    update_record(frontalizer={"training": training | {"taught_by": []}})
    assert "taught_by" in run_failing_verify()


@pytest.mark.parametrize(
    ("score_shift", "flipped_hit_count", "precision", "agrees"),
    [(5e-4, 1, "float32", True), (5e-4, 2, "float32", False), (5e-3, 0, "float32", False), (5e-3, 0, "float16", True)],
)
def test_agreement_uses_tolerance_of_lower_precision(project, score_shift, flipped_hit_count, precision, agrees):
    recorded = load(project / "results")
    is_flipped = recorded.probes.index < flipped_hit_count
    probes = recorded.probes.assign(genuine=recorded.probes.genuine + score_shift, hit=recorded.probes.hit ^ is_flipped)
    frontalizer = recorded.summary.frontalizer.model_copy(update={"precision": precision})
    repeated = replace(
        recorded, probes=probes, summary=recorded.summary.model_copy(update={"frontalizer": frontalizer})
    )
    assert check_result_agreement(recorded, repeated)[0] == agrees


@pytest.mark.usefixtures("local_project")
@pytest.mark.parametrize(
    "arguments",
    [
        {"model": "named:build"},
        {"recognizers": ["x=named:build,size=64"]},
        {"task": "named:build"},
        {"protocol": "p.toml", "recognizers": []},
    ],
    ids=["model", "recognizers", "task", "protocol"],
)
def test_verify_runs_no_recorded_code_without_allow_code(arguments):
    Path("named.py").write_text("open('ran', 'w')")
    Path("p.toml").write_text('name = "p"\nrecognizers = ["named:build"]\ngallery = { yaw = 0 }')
    update_record(arguments=arguments | {"allow_code": True})
    assert "--allow-code" in run_failing_command("verify")
    assert not Path("ran").exists()


def test_verify_compares_code_by_hash(prepared):
    run_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--sample", 1)
    assert "Verified" in run_command("verify", "--allow-code")
    record_path = Path("results/result.json")
    record = json.loads(record_path.read_text())
    record["recognizers"][0]["code"] = "0" * 32
    record_path.write_text(json.dumps(record))
    assert "The code of the model coarse differs" in run_failing_verify("--allow-code")


def test_verify_rejects_result_of_python_object(prepared):
    evaluate(prepared, recognizers=[create_coarse_recognizer()], sample=1)
    assert "Python object" in run_failing_command("verify")


def test_repeated_evaluation_records_new_path_of_same_data(prepared):
    shutil.copytree(prepared, "moved")
    evaluate(prepared, recognizers=["demo-ir"], sample=1)
    evaluate("moved", recognizers=["demo-ir"], sample=1)
    assert load("results").summary.arguments.prepared == "moved"


def test_verify_does_not_take_directories_for_protocol_or_model(prepared):
    shutil.copytree(prepared, "m2fpa")
    evaluate("m2fpa", "demo-ir", protocol="m2fpa", recognizers=["demo-ir"], sample=1)
    assert verify("demo-ir").agrees
