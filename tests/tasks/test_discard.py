"""Error-versus-discard curves, and the option `--quality`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.metrics.discard import compute_discard_curve
from m2fpa_bench.results import load
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    collapse_whitespace,
    prepare_with_embeddings,
    run_command,
    run_failing_command,
)
from tests.tasks.helpers import enter_temporary_directory


class HazeEvaluation(NamedTuple):
    """`images` is the dataset's table. `arguments` evaluate it again, and `output` is the terminal's text."""

    images: pd.DataFrame
    result_directory: Path
    arguments: tuple
    output: str


@given(st.lists(st.tuples(st.integers(0, 30) | st.just(np.nan), st.booleans()), min_size=1, max_size=200))
def test_discard_curve_points_match_their_cutoffs(probes):
    quality, is_rejected = np.array(probes, float).T
    curve = compute_discard_curve(quality, is_rejected > 0)
    assert curve.discarded[0] == 0
    assert curve.discarded.is_monotonic_increasing
    assert curve.discarded.is_unique
    for discarded_percent, cutoff, fnmr in curve.itertuples(index=False):
        is_retained = np.ones(len(probes), bool) if np.isnan(cutoff) else quality >= cutoff
        assert discarded_percent == pytest.approx(100 * (1 - is_retained.mean()))
        assert fnmr == pytest.approx(100 * is_rejected[is_retained].mean())


@pytest.fixture(scope="module")
def haze_evaluation(tmp_path_factory):
    """Thirty people whose probes' embeddings are noisier the higher their column `Haze` is. One probe has none."""
    rng = np.random.default_rng(0)
    images = pd.DataFrame({"subject": np.repeat(np.arange(30), 6)})
    images = images.assign(role=np.where(images.index % 6, "probe", "gallery"), pitch=0, yaw=rng.uniform(-80, 80, 180))
    haze = rng.random(180) * (images.role == "probe")
    centers = rng.standard_normal((30, 32))
    embeddings = centers[images.subject] + 2.5 * haze.to_numpy()[:, None] * rng.standard_normal((180, 32))
    embeddings[1] = np.nan
    haze_with_commas = haze.round(3).astype(str).str.replace(".", ",")
    images = images.assign(Haze=haze_with_commas, size=(1 - haze).round(3), door="east")
    with enter_temporary_directory(tmp_path_factory) as directory:
        prepare_with_embeddings(images, mine=embeddings)
        arguments = ("evaluate", directory / "prepared", "--recognizer", directory / "mine.npz")
        output = collapse_whitespace(run_command(*arguments, "--quality", "HAZE=lower", "--quality", "size"))
    return HazeEvaluation(images.assign(haze=haze.round(3)), directory / "results", arguments, output)


@pytest.fixture(scope="module")
def curves(haze_evaluation):
    return pd.read_parquet(haze_evaluation.result_directory / "discard.parquet")


def test_discard_table_has_built_in_and_user_curves(curves):
    assert list(curves) == ["recognizer", "scoring", "by", "discarded", "cut", "fnmr"]
    assert set(curves.by) == {"pose", "sharpness", "haze", "size_given", "ideal"}


@pytest.mark.parametrize(
    ("curve_name", "column", "sign"), [("haze", "haze", 1), ("pose", "yaw", 1), ("size_given", "size", -1)]
)
def test_discard_curve_matches_direct_count(haze_evaluation, curves, curve_name, column, sign):
    """`sign` is 1 where lower is better, and -1 where higher is."""
    result = load(haze_evaluation.result_directory)
    probes = haze_evaluation.images.loc[result.probes.path.str.removesuffix(".png").astype(int)]
    values = probes[column].abs().to_numpy()
    is_rejected = ~(result.probes.genuine > result.metric("threshold@far=0.01").value.item()).to_numpy()
    curve = curves[curves.by == curve_name]
    assert curve.fnmr.iloc[0] == pytest.approx(result.metric("fnmr@far=0.01").value.item())
    for point in curve.itertuples():
        is_retained = sign * values <= sign * point.cut + 6e-4  # Cut-offs are rounded to three digits.
        assert point.discarded == pytest.approx(100 * (1 - is_retained.mean()))
        assert point.fnmr == pytest.approx(100 * is_rejected[is_retained].mean())


def test_ideal_curve_discards_errors_first(curves):
    ideal = curves[curves.by == "ideal"]
    expected_fnmr = 100 * (1 - (100 - ideal.fnmr.iloc[0]) / (100 - ideal.discarded)).clip(0)
    assert ideal.fnmr.to_numpy() == pytest.approx(expected_fnmr)


def test_report_advises_best_quality_measure(haze_evaluation):
    assert "Asking again where the haze is over" in haze_evaluation.output


def test_report_hints_at_reversed_quality_column(haze_evaluation):
    assert "--quality haze=lower" in collapse_whitespace(run_command(*haze_evaluation.arguments, "--quality", "haze"))


@pytest.mark.parametrize(
    ("option_value", "expected_message"), [("fog", "haze"), ("door", "needs numbers"), ("haze=up", "=lower")]
)
def test_quality_option_rejects_invalid_value(haze_evaluation, option_value, expected_message):
    assert expected_message in run_failing_command(*haze_evaluation.arguments, "--quality", option_value)


def test_published_dataset_has_no_discard_table_by_default(prepared):
    run_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS)
    assert "discard" not in load("results").extras


def test_quality_option_adds_discard_table_to_published_dataset(prepared):
    run_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--quality", "pose")
    assert {"pose", "ideal"} <= set(load("results").extras["discard"].by)
