"""A user's own protocol files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.dataset.inspect import inspect
from m2fpa_bench.dataset.protocol import load_protocol
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.dataset.split import Split
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    UNALIGNED_OPTIONS,
    read_rank1_csv,
    run_command,
    run_failing_command,
    write_subjects_csv,
)

CONTINUOUS_ANGLES_CSV = """path,subject,yaw,pitch,site
a/0.png,a,2,0,x
a/1.png,a,45,30,x
b/0.png,a,60,30,x
b/1.png,a,75,30,x
"""


def write_protocol(*toml_lines):
    path = Path("custom.toml")
    path.write_text("\n".join(toml_lines))
    return path


def split_dataset(csv_path, protocol_path):
    samples = read_dataset(csv_path)
    return Split.from_protocol(samples.table, load_protocol(protocol_path, samples.layout))


def test_evaluate_applies_custom_gallery_and_bins(prepared_spreadsheet):
    protocol_path = write_protocol('name = "custom"', "bin = 45", 'gallery = { camera = ["Y", "z"] }')
    assert "published" not in run_command(
        "evaluate", prepared_spreadsheet, *COARSE_RECOGNIZER_OPTIONS, "--protocol", protocol_path
    )
    assert read_rank1_csv("results")[["yaw", "probes"]].to_numpy().tolist() == [[0, 2]]


def test_evaluate_reports_condition_that_no_image_meets(prepared_spreadsheet):
    protocol_path = write_protocol('name = "custom"', "gallery = { yaw = 0 }", 'probes = { camera = "w" }')
    message = run_failing_command(
        "evaluate", prepared_spreadsheet, *COARSE_RECOGNIZER_OPTIONS, "--protocol", protocol_path
    )
    assert "No image has the camera w; its values are x, y, z" in message


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('name = "x"\ngalery = { yaw = 0 }', "galery"),
        ('name = "x"\ngallery = { yaw = }', "line 2"),
        ('name = "x"', "which images form the gallery"),
        ('name = "x"\ngallery = { colour = 1 }', "'colour', which this data lacks"),
        ('name = "m2fpa"\ngallery = { yaw = 0 }', "name of its own"),
        ('name = "x"\nlayout = "lfw"\ngallery = { yaw = 0 }', "is for lfw"),
    ],
)
def test_inspect_rejects_invalid_protocol(csv_path, content, expected_message):
    assert expected_message in run_failing_command("inspect", csv_path, "--protocol", write_protocol(content))


@pytest.mark.parametrize(
    ("probe_filter", "expected_probe_count"),
    [("probes = { yaw = { max = 40 } }", 3), ("not_probes = { mask = true }", 0), ('probes = { role = "gallery" }', 3)],
    ids=["range excludes gallery", "boolean in reserved column", "gallery selected explicitly"],
)
def test_probe_filter_selects_expected_rows(probe_filter, expected_probe_count):
    csv_path = write_subjects_csv(Path("images"))
    pd.read_csv(csv_path).assign(mask="TRUE").to_csv(csv_path, index=False)
    protocol_path = write_protocol('name = "custom"', 'gallery = { role = "gallery" }', probe_filter)
    assert inspect(csv_path, protocol=protocol_path).counts["probes"] == expected_probe_count


def test_range_condition_applies_to_unbinned_angle(csv_path):
    csv_path.write_text(CONTINUOUS_ANGLES_CSV)
    protocol_path = write_protocol(
        'name = "custom"', "bin = 30", "gallery = { yaw = 0 }", "probes = { yaw = { min = 50, max = 80 } }"
    )
    probes = split_dataset(csv_path, protocol_path).probes
    assert probes[["path", "yaw"]].to_numpy().tolist() == [["b/0.png", 60], ["b/1.png", 90]]


def test_pitch_option_does_not_turn_gallery_into_probes(csv_path):
    csv_path.write_text(CONTINUOUS_ANGLES_CSV)
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    protocol_path = write_protocol('name = "custom"', "gallery = { yaw = 0 }", 'probes = { site = "x" }')
    assert "no probes" in run_failing_command(
        "evaluate", *COARSE_RECOGNIZER_OPTIONS, "--protocol", protocol_path, "--pitch", 0
    )


def test_split_excludes_validation_images_under_custom_protocol():
    csv_path = write_subjects_csv(Path())
    table = pd.read_csv(csv_path)
    table.assign(split=np.where(table.subject == "cy", "val", "test")).to_csv(csv_path, index=False)
    protocol_path = write_protocol('name = "custom"', "gallery = { yaw = 0 }")
    assert set(split_dataset(csv_path, protocol_path).probes.subject) == {"ann", "bob"}
