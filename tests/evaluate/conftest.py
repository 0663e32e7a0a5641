import pytest

from tests.evaluate.support import export_frames, skip_report_rendering


@pytest.fixture
def full_report():
    """A test that uses this fixture builds the tables of its evaluations. Other tests here do not."""


@pytest.fixture(autouse=True)
def _skip_report_by_default(request, monkeypatch):
    if "full_report" not in request.fixturenames:
        skip_report_rendering(monkeypatch)


@pytest.fixture(scope="session")
def exported_frames(prepared, tmp_path_factory):
    """The manifest and the frames of the prepared set's test split."""
    return export_frames(prepared, tmp_path_factory.mktemp("export") / "export")
