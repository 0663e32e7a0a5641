import pytest

from m2fpa_bench.prepare.image_inputs import create_aligner


@pytest.fixture(scope="module")
def published_weights(shared_data_directory):
    """Makes the real YuNet available to module-scoped fixtures, which cannot use the function-scoped one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_WEIGHTS", str(shared_data_directory / "models"))
        yield


@pytest.fixture(scope="module")
def yunet_aligner(published_weights):
    return create_aligner("yunet", 128, "cpu")
