import pytest

from m2fpa_bench.results import load
from tests.support import COARSE_RECOGNIZER_OPTIONS, run_command


@pytest.fixture(scope="session")
def demo_result(results):
    """The loaded result of the demo frontalizer and two recognizers, which has six rows. Tests must not change it."""
    return load(results)


@pytest.fixture(scope="session")
def coarse_directory(prepared, tmp_path_factory):
    """The directory of a result of the same probes with only one row, which is much faster to compare."""
    directory = tmp_path_factory.mktemp("coarse") / "plain"
    run_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--out", directory)
    return directory


@pytest.fixture(scope="session")
def coarse_result(coarse_directory):
    return load(coarse_directory)
