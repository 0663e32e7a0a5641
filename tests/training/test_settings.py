"""Listing, parsing and storing a method's settings."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field
from torch import nn

from m2fpa_bench.baselines.m2fpa_gan.method import M2fpaGan
from m2fpa_bench.baselines.m2fpa_gan.presets import M2fpaGanSettings
from m2fpa_bench.baselines.train import method_settings
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.settings import Settings, apply_overrides, format_settings, parse_source_and_arguments
from m2fpa_bench.training.setup import TrainingSetup
from tests.support import MINIMAL_TRAINING_OPTIONS, run_command, run_failing_command

GENERATOR_OPTIONS = ("--generator", f"{__name__}:build_generator,activation=false,widths=[4,5]")


def parse_setting_lines(lines):
    return dict(line.split("=", 1) for line in lines)


def list_settings(*arguments):
    return parse_setting_lines(run_command("train", "--settings", *arguments).splitlines())


@pytest.mark.parametrize("method", ["m2fpa-gan", "warp3d-net", "head-pose", "recognizer", "demo-recognizer"])
def test_listed_settings_round_trip_without_data(method):
    settings = list_settings("--method", method)
    assert {"batch", "rate", "steps", "ema", "augmentation.mirror"} <= settings.keys()
    set_options = [f"--set={key}={value}" for key, value in settings.items()]
    assert list_settings("--method", method, *set_options) == settings
    assert not list(Path().iterdir())


@given(
    rate=st.floats(0, 1),
    steps=st.integers(1, 10**9),
    betas=st.tuples(st.floats(0, 0.999), st.floats(0, 0.999)),
    loss_weight=st.floats(0, 1e6),
    probability=st.floats(0, 1),
)
def test_settings_round_trip_through_text(rate, steps, betas, loss_weight, probability):
    overrides = {
        "rate": rate,
        "steps": steps,
        "betas": betas,
        "weights.ip": loss_weight,
        "augmentation.blur": probability,
    }
    settings = apply_overrides(M2fpaGanSettings(), overrides)
    assert apply_overrides(M2fpaGanSettings(), parse_setting_lines(format_settings(settings))) == settings


@pytest.mark.parametrize(
    ("assignment", "key", "expected_value"),
    [
        ("steps=2e4", "steps", "20000"),
        ("Steps = 20_000", "steps", "20000"),
        ("critic-width=4", "critic_width", "4"),
        ("betas=[0.9, 0.999]", "betas", "0.9,0.999"),
        ("betas=0:0.9", "betas", "0.0,0.9"),
        ("losses=pixel", "losses", "pixel"),
        ("ema=off", "ema", "0.0"),
        ("preset=Small", "width", "16"),
    ],
)
def test_set_option_accepts_alternative_spellings(assignment, key, expected_value):
    assert list_settings("--set", assignment)[key] == expected_value


@pytest.mark.parametrize(
    ("assignment", "expected_message"),
    [
        ("lr=1", "weights.ip"),
        ("weights=1", "weights.ip"),
        ("rate", "KEY=VALUE"),
        ("rate=0,001", "rate"),
        ("rate=nan", "finite"),
        ("rate=-1", "rate must be"),
        ("steps=20,000", "steps"),
        ("steps=0", "steps must be"),
        ("ema=true", "such as 0.999"),
        ("augmentation.mirror=50", "augmentation.mirror"),
        ("losses=pixel,lpips", "losses"),
        ("batch=8", "contradicts"),
    ],
)
def test_set_option_rejects_invalid_assignment(assignment, expected_message):
    assert expected_message in run_failing_command("train", "--settings", "--batch-size", 4, "--set", assignment)


def test_override_text_is_parsed_as_declared_type():
    class CustomSettings(Settings):
        milestones: list[int] | None = None
        teacher: str | None = None
        names: list[str] = Field(default_factory=list)

    settings = apply_overrides(CustomSettings(), {"milestones": "2", "teacher": "2024", "names": "1,2"})
    assert settings.milestones == [2]
    assert settings.teacher == "2024"
    assert settings.names == ["1", "2"]


def test_nested_override_keeps_other_values_of_preset():
    loss_weights = method_settings(preset="small", settings={"weights": {"ip": 0.5}}).weights
    assert loss_weights.ip == 0.5
    assert loss_weights.adv1 == 0.2


def create_paper_preset_setup(prepared, **settings):
    options = {"without": ["ip"], "settings": {"width": 1, "critic_width": 1, **settings}}
    return TrainingSetup([DatasetPart(prepared)], Engine(), options=options)


@pytest.mark.parametrize(("image_count", "expected_steps"), [(660, 10_000), (258_552, 161_590)])
def test_paper_preset_has_minimum_step_count(prepared, image_count, expected_steps):
    assert M2fpaGan.resolve_settings(create_paper_preset_setup(prepared), image_count, 128).steps == expected_steps


def test_paper_preset_has_no_moving_average(prepared):
    assert M2fpaGan.resolve_settings(create_paper_preset_setup(prepared), 660, 128).ema == 0


def test_paper_preset_reports_minimum_step_count_unless_overridden(prepared):
    assert "only 60 steps" in M2fpaGan(create_paper_preset_setup(prepared)).get_startup_messages()[0]
    assert not M2fpaGan(create_paper_preset_setup(prepared, steps=50)).get_startup_messages()


def test_generator_option_splits_into_source_and_arguments():
    source, arguments = parse_source_and_arguments("a.b:c, skip=False,widths=4,5,name=x")
    assert source == "a.b:c"
    assert arguments == {"skip": False, "widths": [4, 5], "name": "x"}


def build_generator(size, activation=True, widths=(3,)):
    activations = [nn.Tanh()] if activation else []
    return nn.Sequential(nn.Conv2d(3, widths[-1], 1), *activations, nn.Conv2d(widths[-1], 3, 1), nn.Tanh())


@pytest.fixture(scope="module")
def zero_rate_run(prepared, tmp_path_factory):
    """A run of `build_generator` with the learning rate 0, paused after the first of its 2 steps."""
    run_directory = tmp_path_factory.mktemp("zero-rate") / "run"
    options = ("--set", "rate=0", "--set", "steps=2", "--steps", 1, "--out", run_directory)
    run_command("train", prepared, *MINIMAL_TRAINING_OPTIONS, *GENERATOR_OPTIONS, *options)
    return run_directory


def test_resumed_run_keeps_settings_and_generator_arguments(prepared, zero_rate_run):
    shutil.copytree(zero_rate_run, "run")
    run_command("train", prepared, *GENERATOR_OPTIONS)
    assert torch.load("run/ckpt.pt")["training"]["steps"] == 2
    network = load_model("run/ckpt.pt", Frontalizer, allow_code=True).network
    assert len(network) == 3
    assert len(network[0].weight) == 5
    assert torch.equal(network[0].weight, torch.load(zero_rate_run / "ckpt.pt")["state_dict"]["0.weight"])


def test_resumed_run_rejects_changed_setting(prepared, zero_rate_run):
    shutil.copytree(zero_rate_run, "run")
    assert "rate is 0.0 there and 0.1 now" in run_failing_command(
        "train", prepared, *GENERATOR_OPTIONS, "--set", "rate=0.1"
    )


def test_listing_shows_stored_settings_only_for_same_method(prepared, zero_rate_run):
    shutil.copytree(zero_rate_run, "run")
    assert list_settings(prepared, *GENERATOR_OPTIONS)["rate"] == "0.0"
    assert list_settings("--method", "head-pose")["rate"] != "0.0"


def test_unknown_generator_argument_is_named(prepared):
    generator = f"{__name__}:build_generator,misspelt=1"
    assert "misspelt" in run_failing_command("train", prepared, *MINIMAL_TRAINING_OPTIONS, "--generator", generator)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_resumed_run_keeps_its_precision(prepared, monkeypatch, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: precision == "bfloat16")
    run_command("train", prepared, *MINIMAL_TRAINING_OPTIONS, "--steps", 1)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    run_command("train", prepared, "--steps", 2)
    assert json.loads(Path("run/run.json").read_text())["precision"] == precision
