"""Identification of degraded probes: `evaluate --degrade`, its report, and `compare` on its results."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.images import read_image
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.models import Recognizer
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.identification.reporting.degradations import create_degradation_section
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    UNALIGNED_OPTIONS,
    collapse_whitespace,
    compute_coarse_embeddings,
    create_frontalizer,
    run_command,
    run_failing_command,
    write_random_image,
)
from tests.tasks.helpers import (
    copy_to_working_directory,
    enter_temporary_directory,
    get_diagnostics,
    normalize_vectors,
    skip_html_report,
)

DEGRADE_OPTIONS = ("--degrade", "blur=2,6", "--degrade", "noise=30", "--degrade", "mask=45")
EXPECTED_LABELS = ["none", "blur=2", "blur=6", "noise=30", "mask=45"]
# The first rejects every probe, and the second none.
EXTREME_THRESHOLD_OPTIONS = ("--threshold", 1, "--threshold", -1)
EXPORT_OPTIONS = ("--degrade", "blur=2.5", "--degrade", "noise=30", "--seed", 3, "--sample", 2)


def create_recognizer(network=compute_coarse_embeddings, **declarations):
    return Recognizer("coarse", network, size=64, channels="rgb", range=(0, 1), crop="frame", **declarations)


def embed_frames(frames):
    return compute_coarse_embeddings(frames.transpose(0, 3, 1, 2) / 255)


@pytest.fixture(scope="module")
def evaluation_directory(prepared, tmp_path_factory):
    """The result `clean`, and the result `degraded` with its terminal output in `output.txt`."""
    with enter_temporary_directory(tmp_path_factory) as directory:
        arguments = ("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, *EXTREME_THRESHOLD_OPTIONS)
        with skip_html_report():
            run_command(*arguments, "--out", "clean")
        Path("output.txt").write_text(run_command(*arguments, *DEGRADE_OPTIONS, "--out", "degraded"))
    return directory


@pytest.fixture(scope="module")
def clean_result(evaluation_directory):
    return load(evaluation_directory / "clean")


@pytest.fixture(scope="module")
def degraded_result(evaluation_directory):
    return load(evaluation_directory / "degraded")


def test_degradation_column_exists_only_with_degrade(clean_result, degraded_result):
    assert "degradation" not in clean_result.probes
    assert list(degraded_result.probes.degradation.unique()) == EXPECTED_LABELS


def test_degrade_leaves_clean_figures_unchanged(evaluation_directory, clean_result, degraded_result):
    for table_name in ("probes", "statistics"):
        clean_rows = getattr(degraded_result, table_name).query("degradation == 'none'").drop(columns="degradation")
        pd.testing.assert_frame_equal(clean_rows, getattr(clean_result, table_name))
    expected_csv = (evaluation_directory / "clean/rank1.csv").read_bytes()
    assert (evaluation_directory / "degraded/rank1.csv").read_bytes() == expected_csv


def test_degraded_probes_use_clean_gallery_and_threshold(prepared, clean_result, degraded_result):
    dataset = PreparedDataset(prepared)
    split = dataset.create_split(dataset.resolve_protocol())
    # A sigma of 6 in the 128-pixel frame is one of 3 in these 64-pixel frames.
    blurred_faces = np.array([cv2.GaussianBlur(face, (0, 0), 3) for face in dataset.read_crops(split.probes.index)])
    gallery_embeddings = normalize_vectors(embed_frames(dataset.read_crops(split.gallery.index)))
    expected_scores = normalize_vectors(embed_frames(blurred_faces)) @ gallery_embeddings.T
    is_genuine = split.probes.subject.to_numpy()[:, None] == split.gallery.subject.to_numpy()
    (threshold,) = clean_result.metric("threshold@far=0.01").value

    blurred_result = degraded_result.under("blur=6")
    assert blurred_result.probes.genuine.to_numpy() == pytest.approx(expected_scores[is_genuine], abs=2e-3)
    assert blurred_result.metric("threshold@far=0.01").value.item() == threshold
    expected_fnmr = 100 * (blurred_result.probes.genuine <= threshold).mean()
    assert blurred_result.metric("fnmr@far=0.01").value.item() == pytest.approx(expected_fnmr)
    expected_fmr = 100 * (expected_scores[~is_genuine] > threshold).mean()
    assert blurred_result.metric("fmr@far=0.01").value.item() == pytest.approx(expected_fmr, abs=0.4)


def test_degrade_notes_that_detector_is_untested(evaluation_directory, degraded_result):
    assert get_diagnostics(degraded_result, Code.DETECTOR_NOT_DEGRADED)
    assert "detector is not tested" in collapse_whitespace((evaluation_directory / "output.txt").read_text())


def test_html_report_shows_degradations(evaluation_directory):
    html = (evaluation_directory / "degraded/report.html").read_text()
    assert "degradation-map-mask" in html
    assert "The degradations" in html


def test_degraded_result_verifies(evaluation_directory):
    copy_to_working_directory(evaluation_directory)
    assert run_command("verify", "degraded", "--allow-code").startswith("Verified")


def format_lead(result, user_thresholds):
    """Return the section's sentences as if the user had given only `user_thresholds`."""
    settings = result.summary.settings.model_copy(update={"thresholds": user_thresholds})
    result = replace(result, summary=result.summary.model_copy(update={"settings": settings}))
    return " ".join(create_degradation_section(ReportView.from_result(result)).summary_sentences)


def test_yaw_advice_uses_far_threshold_by_default(degraded_result):
    assert re.search("Under a blur of sigma 2( to 6)?,", format_lead(degraded_result, []))


def test_yaw_advice_when_every_probe_is_rejected(evaluation_directory):
    output = collapse_whitespace((evaluation_directory / "output.txt").read_text())
    assert "Under a blur of sigma 2 to 6, not even ±15 holds" in output


def test_yaw_advice_stops_at_largest_measured_yaw(degraded_result):
    assert "sigma 2 to 6, every yaw holds, as far as ±90" in format_lead(degraded_result, [-1])


@pytest.fixture(scope="module")
def embedded_images(prepared, tmp_path_factory):
    """The set of images that the recognizer received in each of four runs with random degradations."""

    def record_images(output_directory, fingerprint=None, **options):
        images = set()

        def embed_and_record(batch):
            images.update(image.tobytes() for image in batch)
            return compute_coarse_embeddings(batch)

        # Otherwise the images that test for batch dependence would be recorded too.
        embed_and_record.mixes_images = False
        recognizer = create_recognizer(embed_and_record, fingerprint=fingerprint)
        evaluate(prepared, output_directory, recognizers=recognizer, degrade=["noise=9", "dark=3"], sample=1, **options)
        return images

    with enter_temporary_directory(tmp_path_factory), skip_html_report():
        return {
            "first": record_images("a", fingerprint="one", batch_size=1, workers=1),
            "other_batches": record_images("b", batch_size=7, workers=2),
            "other_seed": record_images("c", seed=1),
            "repeated": record_images("d", fingerprint="one"),
        }


def test_random_degradations_are_independent_of_batching(embedded_images):
    assert embedded_images["first"] == embedded_images["other_batches"]


def test_random_degradations_depend_on_seed(embedded_images):
    assert len(embedded_images["first"] & embedded_images["other_seed"]) < len(embedded_images["first"]) / 2


def test_degraded_embeddings_are_cached(embedded_images):
    assert not embedded_images["repeated"]


def test_frontalizer_receives_degraded_probes(prepared):
    identity_model = create_frontalizer(lambda images: images)
    evaluate(
        prepared, model=identity_model, recognizers=create_recognizer(), degrade="noise=30", real_gallery=True, sample=2
    )
    result = load("results")
    noisy_scores = {scoring: rows.genuine.to_numpy() for (_, scoring), rows in result.under("noise=30").methods.items()}
    assert list(noisy_scores) == ["original", "generated", "generated-probe", "fused"]
    for scores in noisy_scores.values():
        assert scores == pytest.approx(noisy_scores["original"], abs=1e-5)
    assert abs(noisy_scores["generated"] - result.methods["coarse", "generated"].genuine).max() > 1e-3
    assert set(compare(["results"]).tests.degradation) == {"none", "noise=30"}


@pytest.fixture(scope="module")
def export_directory(prepared, tmp_path_factory):
    """Exported degraded crops, their embeddings `external.npz`, and the result `direct` of evaluating them here."""
    with enter_temporary_directory(tmp_path_factory) as directory, skip_html_report():
        run_command("export", prepared, *EXPORT_OPTIONS, "--out", "crops")
        file_names = list(pd.read_csv("crops/manifest.csv").file)
        frames = np.array([read_image(Path("crops", name)) for name in file_names])
        np.savez("external.npz", names=file_names, embeddings=embed_frames(frames))
        run_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, *EXPORT_OPTIONS, "--out", "direct")
    return directory


def test_embeddings_of_exported_crops_give_same_scores(prepared, export_directory):
    run_command("evaluate", prepared, "--recognizer", export_directory / "external.npz", *EXPORT_OPTIONS)
    result = load("results")
    assert not get_diagnostics(result, Code.EXTRA_OUTPUTS)
    expected_scores = load(export_directory / "direct").probes.genuine.to_numpy()
    assert result.probes.genuine.to_numpy() == pytest.approx(expected_scores, abs=1e-4)


def test_directory_of_exported_crops_gives_same_scores(prepared, export_directory):
    shutil.copytree(export_directory / "crops/crops", "faces")
    run_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--model", "faces", *EXPORT_OPTIONS)
    actual_scores = load("results").probes.query("scoring == 'generated'").genuine.to_numpy()
    assert actual_scores == pytest.approx(load(export_directory / "direct").probes.genuine.to_numpy(), abs=1e-4)


def test_embeddings_exported_with_another_seed_are_rejected(prepared, export_directory):
    embeddings_path = export_directory / "external.npz"
    assert "-noise-30" in run_failing_command(
        "evaluate", prepared, "--recognizer", embeddings_path, "--degrade", "noise=30"
    )


@pytest.fixture(scope="module")
def gate_directory(tmp_path_factory):
    """Three results on twelve people: `base`, `new`, which fails on dark images, and `untested`, without --degrade."""

    def embed_unless_dark(images):
        return np.where(images.mean(axis=(1, 2, 3))[:, None] < 0.1, 1, compute_coarse_embeddings(images))

    with enter_temporary_directory(tmp_path_factory) as directory, skip_html_report():
        rows = []
        for subject in range(12):
            for visit, yaw in enumerate((0, -15, 15)):
                path = Path(f"photos/{subject}-{visit}.png")
                write_random_image(path, subject, 64, visit)
                rows.append((path, subject, "probe" if visit else "gallery", 0, yaw))
        pd.DataFrame(rows, columns=["path", "subject", "role", "pitch", "yaw"]).to_csv("set.csv", index=False)
        run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)
        evaluate(out="base", recognizers=create_recognizer(), degrade=["dark=7", "blur=1"])
        evaluate(out="new", recognizers=create_recognizer(embed_unless_dark), degrade=["dark=7", "blur=1"])
        evaluate(out="untested", recognizers=create_recognizer())
    return directory


def test_gate_fails_model_that_is_worse_under_one_degradation(gate_directory):
    comparison = compare([gate_directory / "base", gate_directory / "new"], fail_if_worse=True)
    verdicts = {verdict.degradation: verdict.verdict for verdict in comparison.verdicts}
    assert verdicts == {"none": "undecided", "dark=7": "worse"}
    assert comparison.gate.reasons[0].startswith("Under dark=7")
    assert json.dumps(comparison.data())
    assert "Paired differences beyond chance under a degradation" in comparison.format_text()


def test_gate_reports_degradation_that_candidate_lacks(gate_directory):
    comparison = compare([gate_directory / "base", gate_directory / "untested"], fail_if_worse=True)
    assert "was not scored under" in comparison.gate.format_text()


def test_gate_ignores_degradation_that_baseline_lacks(gate_directory):
    assert compare([gate_directory / "untested", gate_directory / "base"], fail_if_worse=True).gate.passed


def test_compare_shows_degradations_of_several_seeds(gate_directory):
    seeds = [gate_directory / name for name in ("base", "new", "new")]
    assert "dark=7" in compare({"both": seeds, "one": gate_directory / "base"}).format_text()


def test_head_pose_rejects_degrade(prepared):
    assert "serves identification" in run_failing_command(
        "evaluate", prepared, "--task", "head-pose", "--degrade", "blur"
    )
