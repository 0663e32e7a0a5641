"""Training and resuming the built-in methods."""

import shutil
from pathlib import Path

import pytest
import torch

from m2fpa_bench.baselines import shipped
from m2fpa_bench.baselines.m2fpa_gan import method as gan_method
from m2fpa_bench.baselines.train import train
from m2fpa_bench.results import load
from m2fpa_bench.training.settings import apply_overrides
from tests.support import run_command, run_failing_command
from tests.training.support import NARROW_GAN_OPTIONS, load_flat_weights

METHOD_OPTIONS = {
    "warp3d-net": ("--identity", "demo-ir"),
    "head-pose": (),
    "recognizer": ("--recognizer", "demo-ir"),
    "demo-recognizer": (),
}
HEAD_POSE_ARGUMENTS = {"method": "head-pose", "batch_size": 2}
LONDON_SPLIT = ("--protocol", "london-split")


@pytest.mark.parametrize("method", METHOD_OPTIONS)
def test_method_resumes_exactly_without_repeating_options(prepared, method):
    arguments = ("train", prepared, "--method", method, *METHOD_OPTIONS[method], "--batch-size", 2)
    run_command(*arguments, "--steps", 3, "--out", "uninterrupted")
    run_command(*arguments, "--steps", 1)
    first_step_weights = load_flat_weights("run/ckpt.pt")
    run_command("train", prepared, "--steps", 3)
    assert torch.equal(load_flat_weights("run/ckpt.pt"), load_flat_weights("uninterrupted/ckpt.pt"))
    assert not torch.equal(load_flat_weights("run/ckpt.pt"), first_step_weights)
    assert "no use for --preset" in run_failing_command("train", prepared, "--preset", "small")


def test_batches_from_worker_processes_equal_those_from_thread(prepared):
    """The device `cpu:0` takes the code path of a GPU."""
    arguments = {**HEAD_POSE_ARGUMENTS, "steps": 12, "precision": "float32"}
    expected = load_flat_weights(train(prepared, "thread", device="cpu", **arguments))
    actual = load_flat_weights(train(prepared, "processes", device="cpu:0", **arguments))
    assert torch.equal(actual, expected)


def test_resumed_run_ignores_changed_preset_defaults(prepared, narrow_gan_run, monkeypatch):
    run_command("train", prepared, *NARROW_GAN_OPTIONS, "--steps", 3, "--out", "uninterrupted")
    shutil.copytree(narrow_gan_run, "run")
    create_original_preset = gan_method.create_preset_settings

    def create_changed_preset(*arguments):
        return apply_overrides(create_original_preset(*arguments), {"augmentation.blur": 1})

    monkeypatch.setattr(gan_method, "create_preset_settings", create_changed_preset)
    run_command("train", prepared, "--preset", "small", "--steps", 3)
    assert torch.equal(load_flat_weights("run/ckpt.pt"), load_flat_weights("uninterrupted/ckpt.pt"))


def test_resumed_run_rejects_other_preset(prepared, narrow_gan_run):
    shutil.copytree(narrow_gan_run, "run")
    assert "width is 2 there and 64 now" in run_failing_command("train", prepared, "--preset", "paper")


@pytest.mark.parametrize("state_has_provenance", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_resumed_run_keeps_provenance_of_changed_start_file(prepared, narrow_gan_checkpoint, state_has_provenance):
    torch.save(torch.load(narrow_gan_checkpoint) | {"trained_on": ["elsewhere/1"]}, "start.pt")
    arguments = ("train", prepared, *NARROW_GAN_OPTIONS, "--start", "start.pt")
    run_command(*arguments, "--steps", 3, "--out", "uninterrupted")
    run_command(*arguments, "--steps", 1)
    if not state_has_provenance:
        state = torch.load("run/state.pt")
        torch.save({key: value for key, value in state.items() if "trained" not in key}, "run/state.pt")
    Path("start.pt").write_text("changed")
    run_command(*arguments, "--steps", 2)
    run_command("train", prepared, "--steps", 3)

    actual = torch.load("run/ckpt.pt")
    expected = torch.load("uninterrupted/ckpt.pt")
    assert "elsewhere/1" in actual["trained_on"]
    assert actual["training"] == expected["training"]
    assert torch.equal(actual["state_dict"]["fc1.weight"], expected["state_dict"]["fc1.weight"])
    assert not Path("run/earlier").exists()


@pytest.fixture
def teacher_path():
    """A copy of the shipped `demo-lightcnn` with another training subject, and so another hash."""
    torch.save(torch.load(shipped.DEMO_LIGHTCNN_PATH) | {"trained_on": ["earlier/1"]}, "teacher.pt")
    return Path("teacher.pt")


@pytest.mark.slow
def test_resumed_run_accepts_new_weights_of_shipped_teacher(prepared, teacher_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shipped, "DEMO_LIGHTCNN_PATH", teacher_path)
        run_command("train", prepared, *NARROW_GAN_OPTIONS, "--steps", 1)
    run_command("train", prepared, "--steps", 2)
    contents = torch.load("run/ckpt.pt")
    assert "earlier/1" in contents["trained_on"]
    assert len(contents["training"]["taught_by"]) == 2
    assert not Path("run/earlier").exists()


@pytest.mark.slow
def test_resumed_run_rejects_new_weights_of_user_teacher(prepared, teacher_path):
    run_command("train", prepared, *NARROW_GAN_OPTIONS, "--identity", teacher_path, "--steps", 1)
    shutil.copy(shipped.DEMO_LIGHTCNN_PATH, teacher_path)
    assert "identity is hash" in run_failing_command("train", prepared, "--steps", 2)


def test_unreadable_checkpoint_is_moved_to_backup(prepared, narrow_gan_run):
    shutil.copytree(narrow_gan_run, "run")
    Path("run/ckpt.pt").write_bytes(b"user data")
    run_command("train", prepared, "--steps", 2)
    assert Path("run/earlier/ckpt.pt").read_bytes() == b"user data"


@pytest.fixture(scope="module")
def head_pose_run(prepared, tmp_path_factory):
    return train(prepared, tmp_path_factory.mktemp("head-pose") / "run", steps=1, **HEAD_POSE_ARGUMENTS).parent


def assert_checkpoint_backed_up_and_restored(prepared, original_run):
    """Run `train` again on the copy `run` of `original_run`, whose `ckpt.pt` has been replaced."""
    foreign_bytes = Path("run/ckpt.pt").read_bytes()
    restored_weights = load_flat_weights(train(prepared, steps=1))
    assert Path("run/earlier/ckpt.pt").read_bytes() == foreign_bytes
    assert torch.equal(restored_weights, load_flat_weights(original_run / "ckpt.pt"))


@pytest.mark.parametrize("other_arguments", [{"seed": 5, "steps": 1}, {"steps": 3}], ids=["other-seed", "later-step"])
def test_checkpoint_of_other_run_is_moved_to_backup(prepared, head_pose_run, other_arguments):
    shutil.copytree(head_pose_run, "run")
    shutil.copy(train(prepared, "other", **HEAD_POSE_ARGUMENTS, **other_arguments), "run/ckpt.pt")
    assert_checkpoint_backed_up_and_restored(prepared, head_pose_run)


def test_edited_checkpoint_is_moved_to_backup(prepared, head_pose_run):
    shutil.copytree(head_pose_run, "run")
    contents = torch.load("run/ckpt.pt")
    contents["state_dict"] = {key: 0 * tensor for key, tensor in contents["state_dict"].items()}
    torch.save(contents, "run/ckpt.pt")
    assert_checkpoint_backed_up_and_restored(prepared, head_pose_run)


def test_default_identity_on_london_requires_sface_weights(london, weights_directory):
    assert "face_recognition_sface_2021dec.onnx" in run_failing_command(
        "train", london, *LONDON_SPLIT, "--preset", "small"
    )


def test_sface_serves_as_identity_loss(london, sface_options):
    _option_name, sface_spec = sface_options
    checkpoint_path = train(
        london,
        protocol="london-split",
        preset="small",
        identity=[sface_spec],
        settings={"width": 2, "critic_width": 1},
        batch_size=1,
        steps=1,
    )
    assert "ip" in torch.load(checkpoint_path)["training"]["losses"]


@pytest.fixture(scope="module")
def fine_tuned_sface(london, shared_data_directory, tmp_path_factory):
    return train(
        london,
        tmp_path_factory.mktemp("sface") / "run",
        protocol="london-split",
        method="recognizer",
        recognizer=f"sface={shared_data_directory / 'models/sface_test.onnx'}",
        batch_size=4,
        steps=2,
    )


def test_fine_tuned_sface_keeps_its_accuracy(london, fine_tuned_sface):
    run_command("evaluate", london, *LONDON_SPLIT, "--recognizer", fine_tuned_sface)
    assert load("results").metric("rank1").value.item() > 90


def test_fine_tuned_sface_is_refused_on_its_training_subjects(london, fine_tuned_sface):
    assert "trained on these test subjects" in run_failing_command("evaluate", london, "--recognizer", fine_tuned_sface)
