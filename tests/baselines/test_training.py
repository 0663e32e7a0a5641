"""`train` with the paper's GAN: resuming, its files, its errors, and the recipes of the shipped models."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from m2fpa_bench.baselines import rebuild, shipped
from m2fpa_bench.core import fingerprint, weights
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.networks.irnet import IRNet
from m2fpa_bench.models.networks.lightcnn import LightCNN
from m2fpa_bench.results import load
from m2fpa_bench.training import losses
from m2fpa_bench.training.data import sample_batch_indices
from tests.support import SMALL_TRAINING_OPTIONS, UNALIGNED_OPTIONS, read_rank1_csv, run_command, run_failing_command

# M2FPA's names of three cameras at pitch 0.
CAMERA_YAWS = {"4-7": 0, "4-3": -60, "4-9": 30}


def load_state_dict(checkpoint_path):
    return torch.load(checkpoint_path, weights_only=True)["state_dict"]


@pytest.fixture
def copied_run(checkpoint):
    """A copy of the shared four-step run, in the default output directory."""
    return shutil.copytree(checkpoint.parent, Path("run"))


def test_resumed_run_equals_uninterrupted_run(prepared, checkpoint):
    # The last command finds the run finished.
    for stop_step in (1, 3, 4, 4):
        run_command("train", prepared, "--steps", stop_step, *SMALL_TRAINING_OPTIONS)
    torch.testing.assert_close(load_state_dict("run/ckpt.pt"), load_state_dict(checkpoint), rtol=0, atol=0)


def test_epochs_contain_every_item_once_in_new_order():
    items = [item for step in range(5) for item in sample_batch_indices(step, 4, 10, seed=0)]
    first_epoch = items[:10]
    second_epoch = items[10:]
    assert sorted(first_epoch) == list(range(10))
    assert sorted(second_epoch) == list(range(10))
    assert first_epoch != second_epoch


def test_checkpoint_records_training_subjects_and_losses(checkpoint):
    contents = torch.load(checkpoint, weights_only=True)
    subjects = [name for name in contents["trained_on"] if name.startswith("synthetic-0/")]
    assert subjects == [f"synthetic-0/{number:04}" for number in range(1, 5)]
    assert contents["training"]["losses"] == ["pixel", "adv1", "adv2", "ip", "tv"]


def test_tensorboard_log_has_losses_and_images(checkpoint):
    tags = EventAccumulator(str(checkpoint.parent / "logs")).Reload().Tags()
    assert {"loss/pixel", "loss/critics", "gradient_share/tv"} <= set(tags["scalars"])
    assert tags["images"]


def test_train_keeps_run_with_other_losses(prepared, checkpoint, copied_run):
    assert "losses is" in run_failing_command("train", prepared, *SMALL_TRAINING_OPTIONS, "--without", "tv")
    assert (copied_run / "ckpt.pt").read_bytes() == checkpoint.read_bytes()


def test_train_keeps_run_without_state_file(prepared, checkpoint, copied_run):
    (copied_run / "state.pt").unlink()
    assert "cannot be continued" in run_failing_command("train", prepared, *SMALL_TRAINING_OPTIONS, "--steps", 9)
    assert (copied_run / "ckpt.pt").read_bytes() == checkpoint.read_bytes()


def test_nan_loss_keeps_last_good_checkpoint(prepared, checkpoint, copied_run, monkeypatch):
    monkeypatch.setattr(losses, "compute_total_variation", lambda faces: faces.sum() * torch.nan)
    assert "not finite by step 5" in run_failing_command(
        "train", prepared, *SMALL_TRAINING_OPTIONS, "--steps", 6, "--save-every", 1
    )
    assert (copied_run / "ckpt.pt").read_bytes() == checkpoint.read_bytes()


def test_train_without_identity_weights_suggests_dropping_ip(prepared):
    assert "--without ip" in run_failing_command("train", prepared, "--set", "width=2", "--set", "critic_width=1")
    assert not Path("run").exists()


def test_train_without_masks_suggests_dropping_adv2(release):
    run_command("prepare", release, *UNALIGNED_OPTIONS, "--workers", 1)
    assert "--without adv2" in run_failing_command("train", *SMALL_TRAINING_OPTIONS)
    assert not Path("run").exists()


def test_demo_models_are_under_ten_megabytes():
    assert (
        sum(
            path.stat().st_size
            for path in (shipped.DEMO_LIGHTCNN_PATH, shipped.DEMO_IR_PATH, shipped.DEMO_FRONTALIZER_PATH)
        )
        < 10_000_000
    )


@pytest.mark.slow
def test_rebuild_demo_matches_shipped_models():
    model_paths = rebuild.rebuild_demo("models", subjects=3, recognizer_steps=(3, 3), steps=1)
    for path, model_class in zip(model_paths, (Recognizer, Recognizer, Frontalizer), strict=True):
        rebuilt_model = load_model(path, model_class)
        shipped_model = load_model(path.stem, model_class)
        assert rebuilt_model.input == shipped_model.input
        assert set(rebuilt_model.trained_on) <= set(shipped_model.trained_on)


@pytest.mark.slow
def test_gan_learns_from_real_photographs(shared_data_directory, sface_options):
    protocol_option = ("--protocol", "pointing04-split")
    train_command = ("train", "--preset", "small", "--without", "ip")
    run_command(
        "prepare", shared_data_directory / "data/pointing04", "--parser", "landmarks", "--pitch", 0, "--pitch", 30
    )
    # The default protocol has no training subjects, and the error names the one that does.
    assert "pointing04-split" in run_failing_command(*train_command)
    run_command(*train_command, *protocol_option, "--steps", 60)

    assert "mean training face" in run_command("evaluate", "--model", "run/ckpt.pt", *protocol_option, *sface_options)
    assert set(read_rank1_csv("results").scoring) == {"original", "generated", "fused"}
    l1_by_scoring = load("results").metric("l1").set_index("scoring").value
    assert l1_by_scoring["generated"] < l1_by_scoring["original"]
    assert "trained on these test subjects" in run_failing_command("evaluate", "--model", "run/ckpt.pt", *sface_options)


def write_m2fpa_layout(root_directory, find_photograph):
    """Copy photographs of two training and two test subjects into the layout of the M2FPA dataset."""
    for subject in range(1, 5):
        split_name = "Test" if subject > 2 else "Train"
        scene_directory = root_directory / split_name / f"{subject:04d}/White/Normal"
        scene_directory.mkdir(parents=True)
        for camera, yaw in CAMERA_YAWS.items():
            shutil.copyfile(find_photograph(subject, 0, yaw), scene_directory / f"above{camera}.jpg")


def install_default_weights(real_weights_directory, monkeypatch):
    """Fill a new weights directory with the real detector, and with a random face parser and random recognizers."""
    from facexlib.parsing.bisenet import BiSeNet

    monkeypatch.setenv("M2FPA_BENCH_WEIGHTS", "weights")
    Path("weights").mkdir()
    paths = {name: record.path for name, record in weights.MODELS_WITH_WEIGHTS.items()}
    shutil.copyfile(real_weights_directory / paths["yunet"].name, paths["yunet"])
    torch.manual_seed(0)
    torch.save(BiSeNet(19).state_dict(), paths["bisenet"])
    torch.save({"state_dict": torch.nn.DataParallel(LightCNN()).state_dict()}, paths["lightcnn29v2"])
    torch.save(IRNet().state_dict(), paths["ir50"])
    parser_record = replace(weights.MODELS_WITH_WEIGHTS["bisenet"], sha256=fingerprint.hash_file(paths["bisenet"]))
    monkeypatch.setitem(weights.MODELS_WITH_WEIGHTS, "bisenet", parser_record)


@pytest.mark.slow
def test_prepare_train_and_evaluate_run_with_defaults(weights_directory, find_photograph, monkeypatch):
    write_m2fpa_layout(Path("M2FPA"), find_photograph)
    monkeypatch.setenv("M2FPA_ROOT", "M2FPA")
    install_default_weights(weights_directory, monkeypatch)
    run_command("prepare")
    run_command("train", "--steps", 2)
    output = run_command("evaluate", "--model", "run/ckpt.pt")
    for recognizer in ("lightcnn29v2", "ir50"):
        for scoring in ("original", "generated", "fused"):
            assert f"{recognizer:12} {scoring}" in output
    assert read_rank1_csv("results").probes.sum() == 24
