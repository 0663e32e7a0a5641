"""Fixtures for the whole suite. Tests must not change the files of a session-scoped fixture."""

import importlib
import os
import pkgutil
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from tests.support import GIVEN_LANDMARKS_OPTIONS, SMALL_TRAINING_OPTIONS, run_command

if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP threads that busy-wait starve the other worker.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Resolved on import, because every test changes the working directory.
_SHARED_DATA_SETTING = os.environ.get("M2FPA_BENCH_TEST_DATA")
_SHARED_DATA_DIRECTORY = Path(_SHARED_DATA_SETTING).resolve() if _SHARED_DATA_SETTING else None


def _render_empty_charts(charts, file_formats, _is_synthetic):
    return [dict.fromkeys(file_formats, b"<svg></svg>") for _ in charts]


_CHART_RENDERER_STUBS = {
    "m2fpa_bench.results.reporting.report.render_charts": _render_empty_charts,
    "m2fpa_bench.results.write.render_charts": _render_empty_charts,
    "m2fpa_bench.training.run_directory.render_curves_png": lambda *_: b"",
}

_LONDON_TRAINING_SUBJECTS = (1, 2, 4, 5, 7, 8)
_LONDON_TEST_SUBJECTS = (3, 6, 9, 12, 18, 21)


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_directories(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("M2FPA_BENCH_WEIGHTS", str(tmp_path_factory.mktemp("weights")))
        patch.delenv("M2FPA_ROOT", raising=False)
        yield


@pytest.fixture(autouse=True)
def _isolate_working_directory_and_cache(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("M2FPA_BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def restore_chart_rendering():
    """A function that undoes `_skip_charts` for as long as the `MonkeyPatch` that it is given lasts."""
    renderers = {name: pkgutil.resolve_name(name) for name in _CHART_RENDERER_STUBS}

    def restore_renderers(patch):
        for name, renderer in renderers.items():
            patch.setattr(name, renderer)

    return restore_renderers


@pytest.fixture(scope="module", autouse=True)
def _skip_charts(request, restore_chart_rendering):
    """Write empty plots to `report.html`, `paper/` and `curves.png`, unless the module is marked `renders_charts`."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("renders_charts"):
            for name, stub in _CHART_RENDERER_STUBS.items():
                patch.setattr(name, stub)
        yield


@pytest.fixture(autouse=True)
def _render_charts_in_marked_tests(request, monkeypatch, restore_chart_rendering):
    if request.node.get_closest_marker("slow") or request.node.get_closest_marker("renders_charts"):
        restore_chart_rendering(monkeypatch)


@pytest.fixture(scope="session")
def run_command_once(tmp_path_factory, restore_chart_rendering):
    """A function that runs a command with `--out NAME` once for all xdist workers, and returns that directory."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def run_once(name, *arguments):
        output_directory = root / "session" / name
        completion_marker = root / f"{name}.complete"
        with FileLock(f"{completion_marker}.lock"), pytest.MonkeyPatch.context() as patch:
            if not completion_marker.exists():
                restore_chart_rendering(patch)
                output_option = () if arguments[0] == "synth" else ("--out",)
                run_command(*arguments, *output_option, output_directory)
                completion_marker.touch()
        return output_directory

    return run_once


@pytest.fixture(scope="session")
def shared_data_directory():
    """The directory of real photographs, weights and golden outputs. Without it, the test is skipped."""
    if not _SHARED_DATA_DIRECTORY:
        pytest.skip("M2FPA_BENCH_TEST_DATA is unset, so there are no real photographs, weights or golden outputs")
    return _SHARED_DATA_DIRECTORY


@pytest.fixture
def weights_directory(shared_data_directory, monkeypatch):
    """The directory of real weights, from which commands in this test load YuNet."""
    monkeypatch.setenv("M2FPA_BENCH_WEIGHTS", str(shared_data_directory / "models"))
    return shared_data_directory / "models"


@pytest.fixture
def epilogue(monkeypatch):
    """The module of the Triton kernel, in Triton's interpreter, which runs it on the CPU."""
    pytest.importorskip("triton", reason="This build of torch came without Triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return importlib.import_module("m2fpa_bench.models.backends.epilogue")


@pytest.fixture
def sface_options(weights_directory):
    """The `evaluate` options that select the real SFace recognizer."""
    return ("--recognizer", f"sface={weights_directory / 'sface_test.onnx'}")


@pytest.fixture(scope="session")
def find_photograph(shared_data_directory):
    """A function that returns the path of a Pointing'04 photograph, for a pose in M2FPA's sign convention."""

    def find_path(subject, pitch=0, yaw=0, series=1):
        pattern = f"Person{subject:02d}/person{subject:02d}{series}??{-pitch:+d}{-yaw:+d}.jpg"
        return next((shared_data_directory / "data/pointing04").glob(pattern))

    return find_path


@pytest.fixture(scope="session")
def pointing04(shared_data_directory, run_command_once):
    """The prepared set of Pointing'04."""
    data_directory = shared_data_directory / "data/pointing04"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_WEIGHTS", str(shared_data_directory / "models"))
        return run_command_once("pointing04", "prepare", data_directory, "--parser", "landmarks")


@pytest.fixture(scope="session")
def london(shared_data_directory, tmp_path_factory):
    """The prepared set of twelve subjects of the London Set. Their photographs are in `../copy`."""
    root = tmp_path_factory.mktemp("london")
    for source_path in (shared_data_directory / "data/london").glob("*/*.jpg"):
        subject = int(source_path.name[:3])
        if subject in _LONDON_TRAINING_SUBJECTS + _LONDON_TEST_SUBJECTS:
            view_directory = root / "copy" / source_path.parent.name
            view_directory.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, view_directory / source_path.name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_WEIGHTS", str(shared_data_directory / "models"))
        run_command("prepare", root / "copy", "--parser", "landmarks", "--out", root / "prepared")
    return root / "prepared"


@pytest.fixture(scope="session")
def release(run_command_once):
    """A synthetic dataset in M2FPA's layout: four training and four test subjects, at pitch 0 under two lights."""
    conditions = ("--pitch", 0, "--attribute", "Normal", "--light", "above", "--light", "left")
    return run_command_once("faces", "synth", "--subjects", 8, "--test-subjects", 4, "--size", 80, *conditions)


@pytest.fixture
def release_copy(release, tmp_path):
    """A copy of `release` that the test may change."""
    return shutil.copytree(release, tmp_path / "copy")


@pytest.fixture(scope="session")
def prepared(release, run_command_once):
    """The prepared set of `release`, at 64 pixels."""
    return run_command_once("prepared", "prepare", release, *GIVEN_LANDMARKS_OPTIONS)


@pytest.fixture(scope="session")
def checkpoint(prepared, run_command_once):
    """The checkpoint of the reference GAN after four steps on `prepared`."""
    return run_command_once("run", "train", prepared, "--steps", 4, *SMALL_TRAINING_OPTIONS) / "ckpt.pt"


@pytest.fixture(scope="session")
def results(prepared, run_command_once):
    """The result directory of the demo frontalizer and both demo recognizers on `prepared`."""
    recognizers = ("--recognizer", "demo-lightcnn", "--recognizer", "demo-ir")
    return run_command_once("results", "evaluate", prepared, "--model", "demo-frontalizer", *recognizers)
