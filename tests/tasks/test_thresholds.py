"""Thresholds, the error rates of groups at them, and the binning of numeric metadata into groups."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core.images import read_image
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from m2fpa_bench.results.groups import bin_numeric_values
from m2fpa_bench.tasks.identification import search
from tests.support import collapse_whitespace, prepare_with_embeddings, run_command, run_failing_command
from tests.tasks.helpers import (
    copy_to_working_directory,
    enter_temporary_directory,
    normalize_vectors,
    skip_html_report,
)

BOTH_RECOGNIZER_OPTIONS = ("--recognizer", "a.npz", "--recognizer", "b.npz")


@given(st.lists(st.integers(-300, 300), min_size=13, unique=True), st.sampled_from([1, 0.1, 1000]))
def test_binning_puts_each_number_within_its_bin(integers, scale):
    values = [round(scale * integer, 1) for integer in integers]
    bin_names = bin_numeric_values(pd.Series([*map(str, values), ""]))
    assert bin_names.iloc[-1] == "unknown"
    assert bin_names.nunique() <= 13
    for value, bin_name in zip(values, bin_names[:-1], strict=True):
        low, high = bin_name.replace("under", "-inf to").replace("and over", "to inf").split(" to ")
        assert float(low) <= value <= float(high)


def test_binning_tolerates_outliers_and_text():
    bin_names = bin_numeric_values(pd.Series([*map(str, range(18, 65)), "65+", "999", "-1"])).tolist()
    assert bin_names[2] == "20 to 29"
    assert bin_names[-3:] == ["65+", "70 and over", "under 10"]


def test_binning_reads_thousands_separator():
    assert bin_numeric_values(pd.Series([*map(str, range(100, 1000, 50)), "1,200"])).iloc[-1] == "1000 and over"


@pytest.mark.parametrize(
    "values",
    [[f"{number:02}" for number in range(20)], list(map(str, range(12))), [*map(str, range(20)), *"abcde"]],
    ids=["identifiers", "few_numbers", "many_words"],
)
def test_binning_leaves_categories_unchanged(values):
    assert bin_numeric_values(pd.Series(values)).tolist() == values


class TeamDataset(NamedTuple):
    """`directory` has the prepared set, the embeddings `a.npz` and the noisier `b.npz`. `embeddings` are a's."""

    directory: Path
    images: pd.DataFrame
    embeddings: np.ndarray


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    """Forty people of two teams, of whom those in red resemble each other. Most probes in the dark fail."""
    rng = np.random.default_rng(0)
    images = pd.DataFrame({"subject": np.repeat(np.arange(40), 4), "yaw": np.tile([0, 15, 45, 75], 40), "pitch": 0})
    images["role"] = np.where(images.yaw == 0, "gallery", "probe")
    images["team"] = np.where(images.subject < 20, "red", "blue")
    images["age"] = 20 + images.subject
    images["lamp"] = np.where((images.subject + images.index) % 3 == 0, "dark", "bright")
    centers = rng.normal(size=(40, 32))
    embeddings = centers[images.subject] + rng.normal(size=(160, 32)) * (images.yaw / 50).to_numpy()[:, None]
    embeddings[:, 0] += 5 * (images.team == "red")
    embeddings[(images.lamp == "dark") & (images.yaw > 15)] = np.nan
    with enter_temporary_directory(tmp_path_factory) as directory:
        prepare_with_embeddings(images, a=embeddings, b=embeddings + rng.normal(size=embeddings.shape))
    return TeamDataset(directory, images, normalize_vectors(embeddings))


@pytest.fixture(scope="module", params=["cached", "blockwise"])
def team_evaluation(request, teams, tmp_path_factory):
    """The result and the terminal's text for recognizer a, with impostor scores in memory or computed in blocks."""
    with enter_temporary_directory(tmp_path_factory), pytest.MonkeyPatch.context() as patch:
        arguments = ("evaluate", teams.directory / "prepared", "--recognizer", teams.directory / "a.npz")
        if request.param == "cached":
            output = run_command(*arguments)
        else:
            patch.setattr(search, "_MAX_CACHED_SCORE_COUNT", 0)
            with skip_html_report():
                output = run_command(*arguments)
        return load("results"), collapse_whitespace(output)


def test_threshold_lies_within_interval_below_safe_threshold(team_evaluation):
    result, _ = team_evaluation
    threshold = result.metric("threshold@far=0.01").iloc[0]
    assert threshold.low < threshold.value < threshold.high < result.metric("threshold_safe@far=0.01").value.item()


def find_false_matches(teams, result):
    """Return the scored probes, and as (probes, subjects): 100 for a false match, NaN for a genuine pair, else 0."""
    probes = teams.images[(teams.images.role == "probe") & ~np.isnan(teams.embeddings[:, 0])]
    scores = teams.embeddings[probes.index] @ teams.embeddings[teams.images.role == "gallery"].T
    threshold = result.metric("threshold@far=0.01").value.item()
    accepted_percent = pd.DataFrame(100.0 * (scores > threshold + 1e-6), probes.index)
    return probes, accepted_percent.mask(probes.subject.to_numpy()[:, None] == np.arange(40))


def test_fmr_by_yaw_uses_whole_gallery(teams, team_evaluation):
    result, _ = team_evaluation
    probes, false_matches = find_false_matches(teams, result)
    expected_fmr = false_matches.mean(axis=1).groupby(probes.yaw).mean()
    assert result.metric("fmr@far=0.01", "yaw").value.tolist() == pytest.approx(expected_fmr.tolist())


def test_fmr_by_subject_attribute_uses_same_group_only(teams, team_evaluation):
    result, _ = team_evaluation
    probes, false_matches = find_false_matches(teams, result)
    expected_fmr = np.nanmean(false_matches[probes.team == "red"].iloc[:, :20])
    assert result.metric("fmr@far=0.01", "team").set_index("group").value["red"] == pytest.approx(expected_fmr)


def test_numeric_breakdown_is_binned(team_evaluation):
    result, _ = team_evaluation
    assert result.metric("rank1", "age").group.tolist()[:2] == ["20 to 24", "25 to 29"]


def test_report_names_only_significant_group_gaps(team_evaluation):
    _, output = team_evaluation
    assert "has more false matches than blue" in output
    assert "has more failures to find a face than bright" in output
    assert "rejections of faces found than bright" not in output


def test_summary_names_pose_limit_and_failures(team_evaluation):
    _, output = team_evaluation
    assert "It fails beyond a yaw of ±" in output
    assert "no face was found" in output
    assert "published" not in output


@pytest.fixture(scope="module")
def threshold_directory(teams, tmp_path_factory):
    """`first` has the user's thresholds, and `results` imports its thresholds. Each one's output is beside it."""
    with enter_temporary_directory(tmp_path_factory) as directory, skip_html_report():
        copy_to_working_directory(teams.directory)
        threshold_options = ("--threshold", "B=0,3", "--threshold", 0.5)
        first_output = run_command("evaluate", *BOTH_RECOGNIZER_OPTIONS, *threshold_options, "--json", "--out", "first")
        Path("first.json").write_text(first_output)
        Path("results.txt").write_text(run_command("evaluate", *BOTH_RECOGNIZER_OPTIONS, "--threshold-from", "first"))
    return directory


def test_threshold_option_accepts_recognizer_name(threshold_directory):
    output = json.loads((threshold_directory / "first.json").read_text())
    rows = pd.DataFrame(output["statistics"]).query("by == 'all' and metric.str.startswith('fmr@threshold')")
    assert rows.set_index("recognizer").metric.to_dict() == {"a": "fmr@threshold=0.5", "b": "fmr@threshold=0.3"}
    assert "At your threshold of 0.5, a accepts" in " ".join(output["answer"])


def test_imported_thresholds_reproduce_error_rates(threshold_directory):
    assert "is its safe threshold at FAR 0.01" in collapse_whitespace((threshold_directory / "results.txt").read_text())
    result = load(threshold_directory / "results")
    thresholds_by_recognizer = result.summary.settings.own_thresholds
    assert set(thresholds_by_recognizer) == {"a", "b"}
    for recognizer, thresholds_by_scoring in thresholds_by_recognizer.items():
        values = result.statistics.query(f"recognizer == {recognizer!r} and by == 'all'").set_index("metric").value
        threshold = thresholds_by_scoring["original"][0]
        for rate in ("fmr", "fnmr"):
            assert values[f"{rate}@threshold={threshold:g}"] == values[f"{rate}@far=0.01"]


def test_result_with_imported_thresholds_verifies(threshold_directory, monkeypatch):
    monkeypatch.chdir(threshold_directory)
    assert run_command("verify").startswith("Verified")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ((*BOTH_RECOGNIZER_OPTIONS, "--threshold", "c=0.3"), "recognizers are a, b"),
        ((*BOTH_RECOGNIZER_OPTIONS, "--threshold", "high"), "NAME=NUMBER"),
        (("--recognizer", "c=demo-ir", "--threshold-from", "first"), "no thresholds of c"),
        ((*BOTH_RECOGNIZER_OPTIONS, "--threshold-from", "results"), "another --out"),
    ],
)
def test_invalid_threshold_option_is_rejected(threshold_directory, monkeypatch, options, expected_message):
    monkeypatch.chdir(threshold_directory)
    assert expected_message in run_failing_command("evaluate", *options)


def test_sheets_show_selected_subjects_and_yaws(prepared):
    run_command("sheets", prepared, "--model", "warp3d", "--subject", "5,7", "--yaw", -45, "--yaw", 30, "--yaw", 90)
    row_height = 66
    assert read_image(Path("sheets/methods.png")).shape[0] // row_height == 6


def test_sheets_reject_yaw_that_data_lacks(prepared):
    assert "20" in run_failing_command("sheets", prepared, "--model", "warp3d", "--yaw", 20)


def test_gate_fails_scores_that_drift_past_user_threshold(teams):
    stored = np.load(teams.directory / "a.npz")
    # A constant extra dimension raises every cosine, and changes no rank.
    drifted_embeddings = np.pad(normalize_vectors(stored["embeddings"]), ((0, 0), (0, 1)), constant_values=1)
    np.savez("drifted.npz", names=stored["names"], embeddings=drifted_embeddings)
    for name, path in {"a": teams.directory / "a.npz", "drifted": "drifted.npz"}.items():
        run_command("evaluate", teams.directory / "prepared", "--recognizer", path, "--threshold", 0.6, "--out", name)
    comparison = compare(["a", "drifted"], margin=10)
    assert not comparison.gate.passed
    assert "False matches at your threshold" in comparison.gate.format_text()

    differences = comparison.tests.query("pose == 'all'").set_index("metric").value
    before = load("a")
    after = load("drifted")
    expected_change = 100 * ((after.probes.impostor > 0.6).mean() - (before.probes.impostor > 0.6).mean())
    assert differences["false_match@threshold"] == pytest.approx(expected_change)
    expected_change = after.metric("fnmr@threshold=0.6").value.item() - before.metric("fnmr@threshold=0.6").value.item()
    assert differences["fnmr@threshold"] == pytest.approx(expected_change)
