"""Helpers that several tests of the tasks share."""

import shutil
from contextlib import chdir, contextmanager

import numpy as np
import pytest

from m2fpa_bench.results import write


@contextmanager
def skip_html_report():
    """Write an empty `report.html`, since drawing its charts takes most of the time of a small evaluation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(write, "render_report_html", lambda *_: "")
        yield


@contextmanager
def enter_temporary_directory(tmp_path_factory):
    """Give a module-scoped fixture a working directory and an empty cache, and yield that directory."""
    directory = tmp_path_factory.mktemp("module")
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield directory


def copy_to_working_directory(directory):
    """Give a test its own copy of the files that a module-scoped fixture wrote."""
    shutil.copytree(directory, ".", dirs_exist_ok=True)


def normalize_vectors(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def get_diagnostics(result, code):
    """Return the parameters of each diagnostic of `result` that has `code`."""
    return [diagnostic.parameters for diagnostic in result.summary.diagnostics if diagnostic.has_code(code)]


def get_overall_values(result):
    """Return the values over all probes of a result with one recognizer and scoring, by metric name."""
    return result.statistics.query("by == 'all'").set_index("metric").value
