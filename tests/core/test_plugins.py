"""A third-party package that registers a task and a training method through entry points."""

from pathlib import Path

import pytest
import torch

from m2fpa_bench.baselines.head_pose.method import HeadPoseMethod
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results import load
from m2fpa_bench.tasks import Task
from tests.support import COARSE_RECOGNIZER_OPTIONS, run_command

ENTRY_POINTS = f"""
[m2fpa_bench.tasks]
yaw-magnitude = {__name__}:YawMagnitudeTask

[m2fpa_bench.methods]
two-steps = {__name__}:TwoStepMethod
"""


class YawMagnitudeTask(Task):
    metrics = (Metric("magnitude", "Magnitude"),)

    def measure(self, selection, outputs):
        return {"magnitude": selection.probes.yaw.abs().to_numpy()}


class TwoStepMethod(HeadPoseMethod):
    defaults = HeadPoseMethod.defaults.model_copy(update={"steps": 2, "batch": 4})


@pytest.fixture(autouse=True)
def installed_plugin_package(tmp_path, monkeypatch):
    metadata_directory = tmp_path / "site" / "plugin-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(metadata_directory.parent)


def test_plugin_task_is_evaluated_and_reported(prepared):
    run_command("evaluate", prepared, "--task", "yaw-magnitude", *COARSE_RECOGNIZER_OPTIONS)
    result = load("results")
    assert result.metric("magnitude").value.item() == result.probes.yaw.abs().mean()
    run_command("report", "results")
    assert list(Path("results/paper").glob("magnitude*.tex"))


def test_plugin_method_is_trained(prepared):
    run_command("train", prepared, "--method", "two-steps")
    assert torch.load("run/ckpt.pt")["training"]["steps"] == 2
