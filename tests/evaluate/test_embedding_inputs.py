"""Failed embeddings, quality columns and imported thresholds, on a small dataset with precomputed embeddings."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.evaluate.verify import verify
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.evaluate.support import find_diagnostics
from tests.support import (
    compute_coarse_embeddings,
    create_coarse_recognizer,
    create_frontalizer,
    prepare_with_embeddings,
)

SUBJECT_COUNT = 12
YAWS = (0, 30, 60)


def prepare_dataset(**columns):
    """Prepare one gallery image and two probes per subject, write `model.npz`, and return the table and embeddings."""
    labels = np.repeat(np.arange(SUBJECT_COUNT), len(YAWS))
    roles = ["gallery", "probe", "probe"] * SUBJECT_COUNT
    table = pd.DataFrame({"subject": labels, "yaw": YAWS * SUBJECT_COUNT, "role": roles}).assign(**columns)
    generator = np.random.default_rng(0)
    embeddings = generator.normal(size=(SUBJECT_COUNT, 16))[labels] + generator.normal(size=(len(labels), 16))
    prepare_with_embeddings(table, model=embeddings)
    return pd.read_csv("set.csv"), embeddings


def save_embeddings(file_name, paths, embeddings):
    np.savez(file_name, names=list(paths), embeddings=embeddings)
    return f"model={file_name}"


def test_evaluate_treats_zero_vector_as_omitted_entry():
    table, embeddings = prepare_dataset()
    is_valid = (table.yaw != 60).to_numpy()
    omitted = save_embeddings("omitted.npz", table.path[is_valid], embeddings[is_valid])
    zeroed = save_embeddings("zeroed.npz", table.path, embeddings * is_valid[:, None])
    expected = load(evaluate(recognizers=[omitted], fars=[0.1]))
    actual = load(evaluate(recognizers=[zeroed], fars=[0.1]))
    pd.testing.assert_frame_equal(actual.statistics, expected.statistics)
    assert (actual.probes.failure != "").sum() == SUBJECT_COUNT
    (note,) = find_diagnostics(actual, Code.ZERO_EMBEDDINGS)
    assert note.parameters["count"] == SUBJECT_COUNT


def test_evaluate_stops_at_zero_vector_of_gallery_image():
    table, embeddings = prepare_dataset()
    recognizer = save_embeddings("gallery.npz", table.path, embeddings * (table.index > 0)[:, None])
    with pytest.raises(UserError, match=r"gallery images .*0.png. A zero vector"):
        evaluate(recognizers=[recognizer])


def create_recognizer_failing_on_row(row):
    """Return a recognizer that gives a zero vector for one image of the prepared set."""
    failed_image = PreparedDataset("prepared").read_crops(np.array([row]))[0].transpose(2, 0, 1) / 255

    def embed_images(images):
        is_valid = abs(images - failed_image).max(axis=(1, 2, 3)) > 1e-3
        return compute_coarse_embeddings(images) * is_valid[:, None]

    return replace(create_coarse_recognizer(), network=embed_images)


@pytest.mark.usefixtures("full_report")
def test_evaluate_treats_zero_output_of_network_as_failure():
    prepare_dataset()
    probes = load(evaluate(recognizers=[create_recognizer_failing_on_row(1)])).probes
    assert probes.path[probes.genuine.isna()].tolist() == [PreparedDataset("prepared").index.path[1]]


def test_evaluate_reports_same_zero_outputs_once_for_two_image_sets():
    prepare_dataset()
    result = load(evaluate(model=create_frontalizer(np.copy), recognizers=[create_recognizer_failing_on_row(1)]))
    assert len(find_diagnostics(result, Code.ZERO_EMBEDDINGS)) == 1


def test_frames_table_gives_zero_weight_to_frame_without_embedding():
    table, embeddings = prepare_dataset(track=["", "burst", "burst"] * SUBJECT_COUNT)
    is_valid = (table.yaw != 30).to_numpy()
    partial = save_embeddings("partial.npz", table.path[is_valid], embeddings[is_valid])
    frames = load(evaluate(recognizers=[partial, "full=model.npz"])).extras["frames"].set_index("path")
    assert set(frames.weight[table.path[table.yaw == 30]]) == {0}
    assert set(frames.weight[table.path[table.yaw == 60]]) == {1}
    assert (frames.weight_full > 0).all()


def test_evaluate_parses_quality_column_like_angle_columns():
    prepare_dataset(quality=["#N/A", "#N/A", "\u22120,500", *(f"{20 + index},125" for index in range(33))])
    cuts = load(evaluate(recognizers=["model.npz"], quality="quality")).extras["discard"].query("by == 'quality'").cut
    assert set(cuts.dropna()) <= {-0.5, *np.arange(20.125, 53)}
    assert cuts.min() == -0.5
    assert cuts.max() > 50


def test_evaluate_applies_direction_of_builtin_quality_measure():
    prepare_dataset()
    curves = load(evaluate(recognizers=["model.npz"], quality=["sharpness=lower", "pose"])).extras["discard"]
    for measure in ("sharpness", "pose"):
        cuts = curves.cut[curves.by == measure].dropna()
        assert cuts.iloc[0] > cuts.iloc[-1]


def test_threshold_from_rejects_other_dimension():
    table, embeddings = prepare_dataset()
    evaluate(out="source", recognizers=["model.npz"], fars=[0.1])
    with pytest.raises(UserError, match="dimension 8 here and 16 in source"):
        evaluate(recognizers=[save_embeddings("small.npz", table.path, embeddings[:, :8])], threshold_from="source")


@pytest.fixture
def source_options():
    """The options with which the result `source` was evaluated, including a frontalizer."""
    prepare_dataset()
    options = {
        "model": create_frontalizer(np.square, fingerprint="square"),
        "recognizers": [create_coarse_recognizer()],
        "fars": [0.1],
    }
    evaluate(out="source", **options)
    return options


def test_threshold_from_rejects_other_frontalizer(source_options):
    options = source_options | {"model": create_frontalizer(np.sqrt, fingerprint="root")}
    with pytest.raises(UserError, match="frontalizer mine is not the one"):
        evaluate(threshold_from="source", **options)


def test_threshold_from_imports_every_scoring_of_same_frontalizer(source_options):
    result = load(evaluate(threshold_from="source", **source_options))
    assert set(result.summary.settings.own_thresholds["coarse"]) == {"original", "generated", "fused"}


def test_verify_uses_recorded_thresholds_after_source_is_deleted():
    prepare_dataset()
    evaluate(out="source", recognizers=["model.npz"], fars=[0.1])
    evaluate(recognizers=["model.npz"], threshold_from="source", threshold="model=0.3")
    shutil.rmtree("source")
    assert verify().agrees


@pytest.mark.usefixtures("full_report")
def test_evaluate_counts_misses_when_frontalizer_fails_on_every_degraded_probe():
    prepare_dataset()
    clean_frames = {
        frame.tobytes() for frame in PreparedDataset("prepared").read_crops(np.arange(SUBJECT_COUNT * len(YAWS)))
    }

    def check_frames(frames):
        return ["" if frame.tobytes() in clean_frames else "noisy" for frame in frames]

    model = create_frontalizer(np.square, check=check_frames)
    evaluate(model=model, recognizers=[create_coarse_recognizer()], degrade="noise=64", fars=[0.1], real_gallery=True)
    degraded = load("results").under("noise=64")
    probes = dict(list(degraded.probes.groupby("scoring")))
    assert not probes["generated"].hit.any()
    assert set(probes["generated"].failure) == {"mine: noisy"}
    assert probes["fused"].genuine.tolist() == probes["original"].genuine.tolist()
