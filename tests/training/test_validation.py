"""Validation on held-out subjects: its files, the choice of `best.pt`, and its guards."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.images import read_image
from m2fpa_bench.results import load
from m2fpa_bench.training import run_directory, validation
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    MINIMAL_TRAINING_OPTIONS,
    UNALIGNED_OPTIONS,
    read_directory_contents,
    run_command,
    run_failing_command,
    write_random_image,
)
from tests.training.support import load_flat_weights, load_network_states

VALIDATED_TRAINING = (
    *MINIMAL_TRAINING_OPTIONS,
    *("--identity", "demo-ir", "--validate", 2, "--validate-every", 2),
    *("--set", "steps=6", "--set", "ema=0.5", "--keep-every", 2),
)
# The width of a preview's row labels and its column of inputs.
PREVIEW_INPUT_WIDTH = 138


def patch_validation_results(monkeypatch, *identity_and_frontal_pairs):
    """Make successive validations of a frontalizer return these values of `identity` and `frontal`."""
    rows = iter([{"identity": identity, "frontal": is_frontal} for identity, is_frontal in identity_and_frontal_pairs])
    monkeypatch.setattr(validation._FrontalizerValidator, "compute_metrics", lambda *_: next(rows))


@pytest.fixture(scope="module")
def uninterrupted_run(prepared, tmp_path_factory, restore_chart_rendering):
    directory = tmp_path_factory.mktemp("validated") / "gan"
    with pytest.MonkeyPatch.context() as patch:
        restore_chart_rendering(patch)
        run_command("train", prepared, *VALIDATED_TRAINING, "--out", directory)
    return directory


def test_validation_table_has_row_for_each_interval(uninterrupted_run):
    table = pd.read_csv(uninterrupted_run / "validation.csv")
    assert table.step.tolist() == [2, 4, 6]
    assert table.identity.is_unique


def test_best_checkpoint_has_highest_score(uninterrupted_run):
    table = pd.read_csv(uninterrupted_run / "validation.csv")
    best_step = table.sort_values(["frontal", "identity"]).step.iloc[-1]
    assert torch.equal(
        load_flat_weights(uninterrupted_run / "best.pt"),
        load_flat_weights(uninterrupted_run / f"step-{best_step:06d}.pt"),
    )


def test_previews_show_same_inputs_with_changing_outputs(uninterrupted_run):
    first_preview = read_image(uninterrupted_run / "samples/step-000002.png")
    last_preview = read_image(uninterrupted_run / "samples/step-000006.png")
    assert (first_preview[:, :PREVIEW_INPUT_WIDTH] == last_preview[:, :PREVIEW_INPUT_WIDTH]).all()
    assert (first_preview != last_preview).any()


def test_curves_image_is_not_blank(uninterrupted_run):
    assert read_image(uninterrupted_run / "curves.png").std() > 0


@pytest.mark.parametrize(
    "killed_function", ["save_torch_file", pytest.param("render_curves_png", marks=pytest.mark.slow)]
)
def test_paused_and_killed_run_equals_uninterrupted_run(prepared, uninterrupted_run, monkeypatch, killed_function):
    run_command("train", prepared, *VALIDATED_TRAINING, "--steps", 3)
    assert pd.read_csv("run/validation.csv").step.tolist() == [2, 3]
    save_file = run_directory.save_torch_file

    def raise_unless_saving_state(first_argument, *other_arguments):
        if getattr(first_argument, "name", "") != "state.pt":
            raise KeyboardInterrupt
        save_file(first_argument, *other_arguments)

    with monkeypatch.context() as patch:
        patch.setattr(run_directory, killed_function, raise_unless_saving_state)
        assert "Stopped" in run_failing_command("train", prepared)
    run_command("train", prepared)
    for name in ("ckpt.pt", "best.pt", "step-000002.pt", "step-000004.pt"):
        assert torch.equal(load_flat_weights(f"run/{name}"), load_flat_weights(uninterrupted_run / name))
    assert Path("run/validation.csv").read_bytes() == (uninterrupted_run / "validation.csv").read_bytes()

    finished_files = read_directory_contents(Path("run"))
    run_command("train", prepared)
    assert read_directory_contents(Path("run")) == finished_files
    assert not Path("run/earlier").exists()


def test_pause_step_does_not_decide_best_checkpoint(prepared, monkeypatch):
    # The validations of the steps 2, 3 (the pause), 4 and 6.
    patch_validation_results(monkeypatch, (0.2, True), (0.9, True), (0.1, True), (0.8, False))
    run_command("train", prepared, *VALIDATED_TRAINING, "--steps", 3)
    assert torch.load("run/best.pt")["training"]["steps"] == 3
    run_command("train", prepared)
    assert torch.equal(load_flat_weights("run/best.pt"), load_flat_weights("run/step-000002.pt"))


def test_edited_validation_table_is_moved_to_backup(prepared, uninterrupted_run, monkeypatch):
    patch_validation_results(monkeypatch, (0.5, True))
    shutil.copytree(uninterrupted_run, "run")
    Path("run/validation.csv").write_text("user notes")
    run_command("train", prepared, "--steps", 7)
    assert Path("run/earlier/validation.csv").read_text() == "user notes"


def test_run_warns_if_no_validation_was_frontal(prepared, monkeypatch, caplog):
    patch_validation_results(monkeypatch, (0.9, False))
    run_command("train", prepared, *MINIMAL_TRAINING_OPTIONS, "--identity", "demo-ir", "--validate", 1, "--steps", 1)
    assert "not frontal at any validation" in caplog.text


def test_restarted_run_moves_earlier_checkpoints_to_backup(prepared, uninterrupted_run):
    shutil.copytree(uninterrupted_run, "run", ignore=shutil.ignore_patterns("ckpt.pt", "state.pt"))
    run_command("train", prepared, "--steps", 1)
    assert sorted(path.name for path in Path("run").glob("*.pt")) == ["best.pt", "ckpt.pt", "state.pt"]
    assert Path("run/earlier/best.pt").read_bytes() == (uninterrupted_run / "best.pt").read_bytes()


@pytest.fixture(scope="module", params=["head-pose", "demo-recognizer"])
def plain_and_ema_runs(request, prepared, tmp_path_factory):
    """Two runs of 3 steps: one that validates only at its end, and one with an average that validates every step."""
    directory = tmp_path_factory.mktemp(request.param)
    arguments = ("train", prepared, "--method", request.param, "--batch-size", 4, "--validate", 2)
    arguments += ("--set", "steps=3", "--keep-every", 1)
    run_command(*arguments, "--validate-every", 3, "--out", directory / "plain")
    run_command(*arguments, "--validate-every", 1, "--set", "ema=0.1", "--out", directory / "ema")
    return directory / "plain", directory / "ema"


def test_validation_and_average_do_not_change_trained_weights(plain_and_ema_runs):
    plain_run, ema_run = plain_and_ema_runs
    torch.testing.assert_close(load_network_states(ema_run), load_network_states(plain_run), rtol=0, atol=0)


def test_moving_average_follows_its_formula(plain_and_ema_runs):
    plain_run, ema_run = plain_and_ema_runs
    states = {step: torch.load(plain_run / f"step-{step:06d}.pt")["state_dict"] for step in (1, 2, 3)}
    for key, actual in torch.load(ema_run / "ckpt.pt")["state_dict"].items():
        if actual.is_floating_point():
            # The decays of the three steps are 0, 1/11 and 0.1.
            second_average = (states[1][key] + 10 * states[2][key]) / 11
            torch.testing.assert_close(actual, 0.9 * states[3][key] + 0.1 * second_average)


def test_best_checkpoint_has_lowest_error_or_highest_margin(plain_and_ema_runs):
    _plain_run, ema_run = plain_and_ema_runs
    table = pd.read_csv(ema_run / "validation.csv").set_index("step")
    training_record = torch.load(ema_run / "best.pt")["training"]
    is_pose_estimator = training_record["method"] == "head-pose"
    assert training_record["steps"] == (table.error.idxmin() if is_pose_estimator else table.margin.idxmax())


@pytest.fixture(scope="module")
def all_probes_run(prepared, tmp_path_factory):
    """A run with another seed, validated once on all probes of its held-out subjects."""
    directory = tmp_path_factory.mktemp("all-probes") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(validation, "_MIN_PROBE_COUNT", 1000)
        run_command("train", prepared, *VALIDATED_TRAINING, "--seed", 7, "--steps", 1, "--out", directory)
    return directory


def read_held_out_subjects(directory):
    return torch.load(directory / "best.pt")["training"]["held_out"]


def test_held_out_subjects_do_not_depend_on_seed(uninterrupted_run, all_probes_run):
    assert read_held_out_subjects(all_probes_run) == read_held_out_subjects(uninterrupted_run)


@pytest.fixture(scope="module")
def validation_evaluation(prepared, all_probes_run):
    """The result and the stdout of `evaluate --split validation` on `all_probes_run`."""
    result_directory = all_probes_run.parent / "results"
    options = ("--model", all_probes_run / "best.pt", "--split", "validation", "--out", result_directory)
    stdout = run_command("evaluate", prepared, "--recognizer", "demo-ir", *options)
    return load(result_directory), stdout


def test_validation_split_has_held_out_subjects(all_probes_run, validation_evaluation):
    result, _stdout = validation_evaluation
    subjects = {f"synthetic-0/{subject}" for subject in result.probes.subject}
    assert subjects == set(read_held_out_subjects(all_probes_run))


def test_validation_split_is_labelled_as_not_comparable(validation_evaluation):
    result, stdout = validation_evaluation
    assert "Validation: 2 training subjects" in stdout
    assert not result.rank1.comparable.any()


def test_validation_split_notes_recognizer_that_selected_checkpoint(validation_evaluation):
    result, _stdout = validation_evaluation
    (diagnostic,) = [item for item in result.summary.diagnostics if item.has_code(Code.RECOGNIZER_VALIDATED_MODEL)]
    assert diagnostic.parameters == {"recognizer": "demo-ir", "frontalizer": "run/best"}
    assert result.summary.notes[0] == diagnostic.format_text()


@pytest.mark.parametrize("metric", ["identity", "l1"])
def test_validation_table_agrees_with_evaluate(all_probes_run, validation_evaluation, metric):
    result, _stdout = validation_evaluation
    expected = result.metric(metric).set_index("scoring").value["generated"]
    assert pd.read_csv(all_probes_run / "validation.csv")[metric].item() == pytest.approx(expected, abs=1e-3)


def test_held_out_subjects_are_refused_as_test_subjects(prepared, all_probes_run):
    subject_ids = [name.partition("/")[2] for name in read_held_out_subjects(all_probes_run)]
    Path("custom.toml").write_text(f'name = "custom"\ntest = {{ subject = {subject_ids} }}\ngallery = {{ yaw = 0 }}\n')
    options = ("--recognizer", "demo-ir", "--model", all_probes_run / "best.pt", "--protocol", "custom.toml")
    assert "trained on these test subjects" in run_failing_command("evaluate", prepared, *options)


def test_validation_split_requires_validated_model(prepared):
    assert "--validate N" in run_failing_command(
        "evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--split", "validation"
    )


@pytest.mark.parametrize(
    ("options", "expected_message"), [(("--validate", 4), "at most 3"), (("--validate-every", 4), "Add --validate")]
)
def test_invalid_validation_options_are_rejected(prepared, options, expected_message):
    assert expected_message in run_failing_command("train", prepared, *MINIMAL_TRAINING_OPTIONS, *options)
    assert not Path("run").exists()


def test_start_checkpoint_trained_on_held_out_subjects_is_rejected(prepared, narrow_gan_checkpoint):
    assert "holds out" in run_failing_command(
        "train", prepared, *MINIMAL_TRAINING_OPTIONS, "--validate", 1, "--start", narrow_gan_checkpoint
    )
    assert not Path("run").exists()


def test_start_checkpoint_trained_on_held_out_photographs_is_rejected(prepared, narrow_gan_checkpoint):
    torch.save(torch.load(narrow_gan_checkpoint) | {"trained_on": ["elsewhere/1"]}, "start.pt")
    message = run_failing_command("train", prepared, *MINIMAL_TRAINING_OPTIONS, "--validate", 1, "--start", "start.pt")
    assert "validation photographs" in message


def test_resumed_run_rejects_other_validation_subject_count(prepared, uninterrupted_run):
    assert "2 validation subjects" in run_failing_command(
        "train", prepared, "--validate", 1, "--out", uninterrupted_run
    )


def prepare_training_only_dataset(has_shared_photograph):
    """Prepare 3 training subjects at 3 yaws, with no gallery, as `prepared`."""
    rows = [(f"{subject}-{yaw}.png", subject, "train", yaw) for subject in "abc" for yaw in (30, 0, 60)]
    for index, (path, _subject, _role, yaw) in enumerate(rows):
        seed = 99 if has_shared_photograph and yaw == 60 else index
        write_random_image(Path(path), seed)
    pd.DataFrame(rows, columns=["path", "subject", "role", "yaw"]).to_csv("subjects.csv", index=False)
    run_command("prepare", "subjects.csv", *UNALIGNED_OPTIONS, "--workers", 1)


def test_held_out_subjects_without_gallery_enrol_most_frontal_image():
    prepare_training_only_dataset(has_shared_photograph=False)
    run_command("train", *MINIMAL_TRAINING_OPTIONS, "--validate", 2, "--steps", 1)
    assert "identity" not in pd.read_csv("run/validation.csv")
    run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--model", "run/best.pt", "--split", "validation")
    probe_yaws, row_counts = np.unique(load("results").probes.yaw, return_counts=True)
    assert probe_yaws.tolist() == [30, 60]
    assert row_counts.tolist() == [6, 6]


def test_photograph_shared_with_held_out_subject_is_rejected():
    prepare_training_only_dataset(has_shared_photograph=True)
    assert "validation photographs" in run_failing_command("train", *MINIMAL_TRAINING_OPTIONS, "--validate", 2)
