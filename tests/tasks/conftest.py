"""Fixtures for all tests of the tasks."""

import pytest

from tests.tasks.helpers import skip_html_report


@pytest.fixture(scope="module", autouse=True)
def _skip_charts():
    """Override the suite's fixture, so that each task's charts are drawn by its module-scoped fixtures."""


@pytest.fixture(autouse=True)
def _without_html_report():
    """Skip the HTML report inside test functions. Module-scoped fixtures run before this, and still render it."""
    with skip_html_report():
        yield
