"""A frontalizer whose `check` reports that it cannot generate some faces."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.results import load
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes
from m2fpa_bench.tasks.verification.scoring import verify_pairs
from tests.evaluate.support import skip_report_rendering
from tests.support import collapse_whitespace, create_coarse_recognizer, create_frontalizer, run_command

CAVEAT = "It is a toy."
FAILURE_REASON = "too far turned"


def create_limited_frontalizer(max_yaw):
    def generate_faces(images, pose):
        assert (abs(pose[:, 1]) <= max_yaw).all()
        return images**2

    def check_poses(frames, pose):
        return [FAILURE_REASON if abs(yaw) > max_yaw else "" for yaw in pose[:, 1]]

    return create_frontalizer(
        generate_faces, needs=["pose"], check=check_poses, fingerprint=f"to {max_yaw}", caveat=CAVEAT
    )


@pytest.fixture(scope="module", params=[0, 45])
def max_yaw(request):
    """At 0, no probe has a generated face."""
    return request.param


@pytest.fixture(scope="module")
def results_directory(prepared, max_yaw, tmp_path_factory):
    """It holds the result `computed`, and the same evaluation from the cache with its full report as `cached`."""
    directory = tmp_path_factory.mktemp("limited")
    options = {"model": create_limited_frontalizer(max_yaw), "recognizers": [create_coarse_recognizer()]}
    with pytest.MonkeyPatch.context() as monkeypatch:
        skip_report_rendering(monkeypatch)
        evaluate(prepared, directory / "computed", **options)
    evaluate(prepared, directory / "cached", **options)
    return directory


@pytest.fixture(params=["computed", "cached"])
def probes_by_scoring(results_directory, request):
    methods = load(results_directory / request.param).methods
    return {scoring: probes.reset_index() for (_, scoring), probes in methods.items()}


def test_generated_scoring_counts_failed_probe_as_miss(probes_by_scoring, max_yaw):
    generated = probes_by_scoring["generated"]
    is_failed = generated.yaw.abs() > max_yaw
    assert generated.failure.tolist() == np.where(is_failed, f"mine: {FAILURE_REASON}", "").tolist()
    assert not generated.hit[is_failed].any()


def test_fused_scoring_uses_original_score_for_failed_probe(probes_by_scoring, max_yaw):
    original, generated, fused = probes_by_scoring.values()
    is_failed = generated.yaw.abs() > max_yaw
    assert not fused.failure.any()
    for column in ("genuine", "impostor", "rank"):
        assert fused[column][is_failed].tolist() == pytest.approx(original[column][is_failed].tolist())
    mean_scores = (original.genuine + generated.genuine) / 2
    assert fused.genuine[~is_failed].tolist() == pytest.approx(mean_scores[~is_failed].tolist())


def test_tables_show_failure_reason_and_caveat_once(results_directory):
    text = collapse_whitespace((results_directory / "cached/tables.txt").read_text())
    assert FAILURE_REASON in text
    assert text.count(CAVEAT) == 1


def test_paper_tables_repeat_caveat(results_directory):
    run_command("report", results_directory / "cached")
    table_paths = (results_directory / "cached/paper").glob("*.md")
    assert sum(CAVEAT in collapse_whitespace(path.read_text()) for path in table_paths) > 5


def test_verification_pair_with_failed_image_keeps_original_score():
    original = RowValues(np.eye(3) + 1, np.arange(3))
    generated = RowValues(np.eye(3), np.array([0, 1, -1]), excused=[2])
    embeddings = [GalleryAndProbes(original, original), GalleryAndProbes(generated, replace(generated, excused=()))]
    pairs = pd.DataFrame({"same": True, "fold": [0, 1, 1]})
    scores = verify_pairs(embeddings, np.array([0, 2, 0]), np.array([1, 0, 2]), pairs).score
    assert scores.tolist() == pytest.approx([5 / 12, 5 / 6, 5 / 6])


def test_evaluate_stops_at_failed_gallery_image(prepared):
    with pytest.raises(UserError, match=f"gallery images.*{FAILURE_REASON}"):
        evaluate(prepared, model=create_limited_frontalizer(max_yaw=-1), recognizers=[create_coarse_recognizer()])


def test_evaluate_rejects_check_that_returns_no_reasons(prepared):
    with pytest.raises(UserError, match="must return a reason"):
        evaluate(
            prepared,
            model=create_frontalizer(np.copy, check=lambda frames: False),
            recognizers=[create_coarse_recognizer()],
        )
