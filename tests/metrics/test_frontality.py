"""The frontality table, and the warning that quotes it."""

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.metrics.frontality import check_frontality, summarize_frontality


@pytest.fixture
def measurements():
    """Four profiles that are brought only a little closer to frontal. Two of the generated faces are not detected."""
    distances = {"frontal": [3] * 4, "input": [12] * 4, "generated": [9, 10, np.nan, np.nan]}
    table = pd.DataFrame(distances).melt(var_name="images_of", value_name="template_distance")
    return table.assign(yaw=90.0, remaining_yaw=0.0, face_found=table.template_distance.notna())


def test_summarize_frontality_skips_undetected_faces(measurements):
    assert summarize_frontality(measurements, ["images_of"]).template_distance.tolist() == [3, 12, 9.5]


def test_check_frontality_quotes_medians_of_summary(measurements):
    (warning,) = check_frontality(measurements, "mine")
    expected_parameters = {"unit": "pixels", "generated": 9.5, "input": 12, "frontal": 3, "found_percent": 50}
    assert warning.code == "not_frontal"
    assert {name: warning.parameters[name] for name in expected_parameters} == expected_parameters
