"""The drawing and rendering of charts."""

import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from m2fpa_bench.results.reporting.charts import RATE_COLOR_RAMP, Line, LineChart
from m2fpa_bench.results.reporting.figures import render_charts
from m2fpa_bench.results.reporting.layouts import build_pose_map
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.tasks.common.threshold_charts import create_histogram_charts


def draw_chart(chart):
    axes = Figure().add_subplot()
    chart.draw(axes)
    return axes


def create_line_chart(label):
    return LineChart("", "A title", "x", "y", [Line(label, np.array([1.0, 2]), np.array([3.0, 4]))])


def render_svg(chart, is_synthetic=False):
    return render_charts([chart], ["svg"], is_synthetic)[0]["svg"].decode()


@pytest.fixture(scope="module")
def pose_map_axes():
    """A map with one probe at each of (0, -45), (0, 15) and (45, 30), and five at (0, 30). The first one failed."""
    poses = pd.DataFrame({"pitch": [0.0, 0, 0, 45], "yaw": [-45.0, 15, 30, 30], "failure": ["no face", "", "", ""]})
    probes = poses.loc[[0, 1, 2, 2, 2, 2, 2, 3]]
    values = np.array([0, 99.7, 100, 100, 100, 100, 100, 50])
    (chart,) = build_pose_map("", "", probes, values, (0, 100), RATE_COLOR_RAMP)
    return draw_chart(chart)


def test_pose_map_keeps_empty_columns(pose_map_axes):
    assert [label.get_text() for label in pose_map_axes.get_xticklabels()] == ["-45", "-30", "-15", "0", "+15", "+30"]
    assert [text.get_position()[0] for text in pose_map_axes.texts[::2]] == [5.5, 0.5, 4.5, 5.5]


def test_pose_map_shows_values_and_counts(pose_map_axes):
    assert [text.get_text() for text in pose_map_axes.texts] == ["50", "1", "0", "1 (1)", "99", "1", "100", "5"]


def test_pose_map_grays_cells_with_few_probes(pose_map_axes):
    colors = pose_map_axes.collections[0].get_array()[1]
    is_gray = [len(set(colors[column, :3])) == 1 for column in (0, 4, 5)]
    assert is_gray == [True, True, False]


@pytest.fixture(scope="module")
def histogram_axes(demo_result):
    return draw_chart(next(create_histogram_charts(ReportView.from_result(demo_result).entries)))


def test_histogram_bars_sum_to_100_percent(histogram_axes):
    assert [bars.get_data().values.sum() for bars in histogram_axes.patches] == pytest.approx([100, 100])


def test_histogram_marks_threshold(histogram_axes, demo_result):
    expected_threshold = demo_result.metric("threshold@far=0.01").value.iloc[0]
    assert [line.get_xdata()[0] for line in histogram_axes.lines] == [expected_threshold]


def test_image_has_literal_legend_and_no_title():
    svg = render_svg(create_line_chart("_$mine$"))
    assert "_$mine$" in svg
    assert "A title" not in svg


def test_image_marks_only_synthetic_faces():
    chart = create_line_chart("mine")
    assert "synthetic" not in render_svg(chart)
    assert "synthetic faces" in render_svg(chart, is_synthetic=True)


def test_missing_glyph_logs_one_line(capsys, caplog):
    hieroglyph = "\U00013000"
    with warnings.catch_warnings(record=True) as python_warnings:
        warnings.simplefilter("always", UserWarning)
        render_charts([create_line_chart(hieroglyph)] * 2, ["pdf", "png"], is_synthetic=False)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"lacks {hieroglyph}" in line
    assert not python_warnings
    assert all(record.name.startswith("m2fpa_bench") for record in caplog.records)
