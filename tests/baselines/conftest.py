import pytest


@pytest.fixture(scope="session")
def head_model_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("head-model-cache")


@pytest.fixture
def head_model_files(weights_directory, head_model_cache_directory, monkeypatch):
    """The morphable head and the face mesh, with one cache for all tests, so that each is parsed and rendered once."""
    monkeypatch.setenv("M2FPA_BENCH_CACHE", str(head_model_cache_directory))


@pytest.fixture
def method_name(request):
    """An indirect parameter: the name of a GAN. For FF-GAN it also provides the morphable head's files."""
    if request.param == "ff-gan":
        request.getfixturevalue("head_model_files")
    return request.param
