"""A user's generators, architectures and tasks: training with them, and detecting edits to their code."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from m2fpa_bench.core.plugins import hash_plugin_source
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.loading.checkpoint import save_checkpoint
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.results import load
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    build_environment,
    create_frontalizer,
    run_command,
    run_failing_command,
    spawn_command,
)
from tests.training.support import NARROW_GAN_OPTIONS, load_flat_weights

POSE_GENERATOR = f"{__name__}:build_pose_generator"


def build_leaky_generator(side, gain=1.0, slope=0.2):
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.LeakyReLU(slope), nn.Hardtanh(-gain, gain))


class PoseGenerator(nn.Conv2d):
    """A generator that reads poses and landmarks, uses dropout, and returns two scales."""

    needs = ("pose", "landmarks")

    def forward(self, images, pose, landmarks):
        offsets = (pose[:, 1] + landmarks[:, 2, 0]).view(-1, 1, 1, 1) / 900
        generated = super().forward(F.dropout(images, 0.1, self.training)) + offsets
        return generated.tanh(), F.avg_pool2d(generated, 2).tanh()


def build_pose_generator(size):
    return PoseGenerator(3, 3, 1)


@pytest.fixture(scope="module")
def pose_generator_run(prepared, tmp_path_factory):
    """A run of `PoseGenerator` after 2 uninterrupted steps."""
    run_directory = tmp_path_factory.mktemp("pose-generator") / "run"
    run_command(
        "train", prepared, *NARROW_GAN_OPTIONS, "--generator", POSE_GENERATOR, "--steps", 2, "--out", run_directory
    )
    return run_directory


def test_user_generator_with_dropout_resumes_exactly(prepared, pose_generator_run):
    for end_step in (1, 2):
        run_command("train", prepared, *NARROW_GAN_OPTIONS, "--generator", POSE_GENERATOR, "--steps", end_step)
    assert torch.equal(load_flat_weights("run/ckpt.pt"), load_flat_weights(pose_generator_run / "ckpt.pt"))


def test_resuming_requires_naming_user_generator(prepared, pose_generator_run):
    shutil.copytree(pose_generator_run, "run")
    assert "name it again" in run_failing_command("train", prepared, "--steps", 3)


def test_evaluating_user_generator_requires_allow_code(prepared, pose_generator_run):
    assert "--allow-code" in run_failing_command(
        "evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--model", pose_generator_run / "ckpt.pt"
    )


def test_result_of_user_generator_records_its_code_hash(prepared, pose_generator_run):
    stdout = run_command(
        "evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--model", pose_generator_run / "ckpt.pt", "--allow-code"
    )
    assert "generated" in stdout
    expected_hash = hash_plugin_source(POSE_GENERATOR, "")
    assert expected_hash is not None
    assert load("results").summary.frontalizer.code == expected_hash


@pytest.mark.parametrize("size_key", ["side", "size"])
def test_checkpoint_arguments_are_passed_by_name(size_key):
    model = create_frontalizer(build_leaky_generator(64))
    save_checkpoint(Path("ckpt.pt"), model, f"{__name__}:build_leaky_generator", {size_key: 64, "slope": 0.5}, {})
    network = load_model("ckpt.pt", Frontalizer, allow_code=True).network
    assert network[1].negative_slope == 0.5
    assert network[2].max_val == 1


@pytest.fixture
def importable_directory(monkeypatch):
    """Put the test's working directory on `sys.path`."""
    monkeypatch.syspath_prepend(Path.cwd())


def compute_hash_after_edit(source, path, text):
    """Write `text` to `path`, and return the code hash of `source`."""
    Path(path).write_text(text)
    importlib.invalidate_caches()
    return hash_plugin_source(source, "")


@pytest.mark.usefixtures("importable_directory")
@pytest.mark.parametrize(
    ("module_name", "import_line", "imported_path"),
    [
        ("standalone", "from helpers.layers import layer", "helpers/layers.py"),
        ("standalone", "from helpers import layers", "helpers/layers.py"),
        ("namespace.net", "from .layers import layer", "namespace/layers.py"),
        ("package.net", "import common", "common.py"),
    ],
)
def test_code_hash_follows_imports_across_directories(module_name, import_line, imported_path):
    for directory in ("helpers", "namespace", "package"):
        Path(directory).mkdir()
    Path("package/__init__.py").touch()
    Path("package/.#net.py").symlink_to("an editor's lock file")
    Path(*module_name.split(".")).with_suffix(".py").write_text(import_line)
    first_hash = compute_hash_after_edit(f"{module_name}:build", imported_path, "layer = 1")
    second_hash = compute_hash_after_edit(f"{module_name}:build", imported_path, "layer = 2")
    assert None not in (first_hash, second_hash)
    assert first_hash != second_hash


@pytest.mark.usefixtures("importable_directory")
def test_code_hash_covers_only_imported_files_without_importing_them():
    Path("outer.py").write_text("import torch\nfrom inner import layer\n")
    Path("unrelated.py").write_text("1")
    initial_hash = compute_hash_after_edit("outer:build", "inner.py", "layer = 1")
    assert compute_hash_after_edit("outer:build", "unrelated.py", "2") == initial_hash
    assert compute_hash_after_edit("outer:build", "inner.py", "layer = 2") != initial_hash
    assert "outer" not in sys.modules


def test_builtin_architecture_has_no_code_hash():
    assert hash_plugin_source("m2fpa-gan", "m2fpa_bench.architectures") is None


# A task and an architecture that both depend on VALUE, which the tests substitute.
PLUGIN_SOURCE = """
import numpy as np
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.tasks import Task

class ConstantTask(Task):
    metrics = (Metric("constant", "Constant", "%"),)

    def measure(self, selection, outputs):
        return {"constant": np.full(len(selection.probes), VALUE)}

def build(size):
    from torch import nn
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.Hardtanh(0, VALUE / 100))
"""
PLUGIN_ENTRY_POINTS = """
[m2fpa_bench.tasks]
constant = plugin:ConstantTask
[m2fpa_bench.architectures]
clipped = plugin:build
"""
PLUGIN_VALUES = [37.5, 12.5]


def evaluate_plugin_versions(prepared, *options):
    """Install the plugin with each of `PLUGIN_VALUES`, and return the results of evaluating into one directory."""
    metadata_directory = Path("site/plugin-1.dist-info")
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(PLUGIN_ENTRY_POINTS)
    variables = build_environment(PYTHONPATH=Path("site").resolve(), PYTHONDONTWRITEBYTECODE=1)
    results = []
    for value in PLUGIN_VALUES:
        Path("site/plugin.py").write_text(PLUGIN_SOURCE.replace("VALUE", str(value)))
        process = spawn_command("evaluate", prepared, *options, "--recognizer", "demo-ir", env=variables)
        assert process.returncode == 0, process.stderr
        results.append(load("results"))
    return results


@pytest.mark.slow
def test_edited_task_behind_entry_point_is_scored_again(prepared):
    original, edited = evaluate_plugin_versions(prepared, "--task", "constant")
    assert [result.metric("constant").value.item() for result in (original, edited)] == PLUGIN_VALUES
    assert original.summary.task_code != edited.summary.task_code


@pytest.mark.slow
def test_edited_architecture_behind_entry_point_is_scored_again(prepared):
    torch.manual_seed(0)
    save_checkpoint(Path("ckpt.pt"), create_frontalizer(build_leaky_generator(64)), "clipped", {"size": 64}, {})
    original, edited = evaluate_plugin_versions(prepared, "--model", "ckpt.pt")
    assert original.metric("l1").value.iloc[1] != edited.metric("l1").value.iloc[1]
    assert original.summary.frontalizer.code != edited.summary.frontalizer.code
