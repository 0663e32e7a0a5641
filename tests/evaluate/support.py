"""Helpers for the tests of `evaluate`."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core.images import read_image
from m2fpa_bench.evaluate import write
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.write import write_result
from tests.support import run_command


def skip_report_rendering(monkeypatch):
    """Leave the tables and charts out of every report. They take four fifths of a small evaluation's time."""

    def write_without_sections(result, task, output_directory):
        task = copy.copy(task)
        task.sections = lambda view: [Section("Omitted", [])]
        write_result(result, task, output_directory)

    monkeypatch.setattr(write, "write_result", write_without_sections)


def find_diagnostics(result, code):
    return [diagnostic for diagnostic in result.summary.diagnostics if diagnostic.has_code(code)]


def export_frames(prepared, output_directory):
    """Export the test split, and return its manifest and its uint8 frames."""
    run_command("export", prepared, "--out", output_directory)
    manifest = pd.read_csv(Path(output_directory, "manifest.csv"))
    return manifest, np.stack([read_image(Path(output_directory, file_name)) for file_name in manifest.file])
