"""`reproduce benchmark`: the choice of methods, the learning checks, and the tables."""

import json
from pathlib import Path

import pandas as pd
import pytest

from m2fpa_bench.baselines.benchmark.figures import find_gan_learning_failures
from m2fpa_bench.baselines.benchmark.methods import GAN_METHODS, select_methods
from m2fpa_bench.core.images import read_image
from m2fpa_bench.results import load
from tests.support import collapse_whitespace, compile_latex, run_command, run_failing_command

# Values that just pass each check, at a chance level of 2%.
PASSING_METRICS = {"rank1_to_45": 20, "l1": 0.08, "l1_mean_face": 0.1, "pose_error": 15}


def test_select_methods_accepts_any_case_and_separator():
    assert select_methods(["TP_GAN, dr-gan", "warp3d;dr-gan"]) == ["warp3d", "dr-gan", "tp-gan"]


def test_select_methods_omits_methods_with_missing_files():
    assert "hpen" not in select_methods(())


@pytest.mark.parametrize(
    ("method", "expected_message"),
    [("hpen", "weights fetch ict"), ("ff-gan", "weights fetch ict"), ("pim", "Unknown method 'pim'")],
)
def test_benchmark_rejects_unavailable_method_before_writing(method, expected_message):
    assert expected_message in run_failing_command("reproduce", "benchmark", "--methods", method)
    assert not Path("benchmark").exists()


def check_metrics(method, changed_metrics):
    metrics = PASSING_METRICS | changed_metrics
    figures = pd.DataFrame({"metric": list(metrics), "value": list(metrics.values())})
    figures = figures.assign(method=method, by="all", scoring="generated", seed=0, task="", recognizer="recognizer")
    return find_gan_learning_failures(figures, chance_percent=2)


def test_learning_checks_pass_at_their_limits():
    assert check_metrics("capg-gan", {}) == []


def test_learning_checks_ignore_l1_of_dr_gan():
    assert check_metrics("dr-gan", {"l1": 0.2}) == []


@pytest.mark.parametrize(
    ("changed_metrics", "expected_message"),
    [
        ({"rank1_to_45": 19}, "ten times chance"),
        ({"l1": 0.1}, "mean training face"),
        ({"pose_error": 16}, "miss their pose"),
    ],
)
def test_learning_check_fails_beyond_its_limit(changed_metrics, expected_message):
    (failure,) = check_metrics("capg-gan", changed_metrics)
    assert expected_message in failure


def assert_faces_table_shows_mean_and_deviation():
    figures = pd.read_csv("benchmark/benchmark.csv")
    l1_by_seed = figures.query("metric == 'l1' and scoring == 'generated' and task == 'identification'").value
    table_text = Path("benchmark/tables/faces.md").read_text().replace("*", "")
    assert f"{l1_by_seed.mean():.4f} ± {l1_by_seed.std():.4f}" in table_text


def assert_gans_saw_same_images(methods, image_count):
    records = [json.loads(Path(f"benchmark/{method}/seed-0/run/run.json").read_text()) for method in methods]
    for record in records:
        assert record["data"] == records[0]["data"]
        assert record["settings"]["steps"] * record["settings"]["batch"] == image_count


def assert_tables_show_all_methods(gan_methods):
    table = pd.read_csv("benchmark/tables/generated-pitch0.csv").set_index("method")
    assert list(table.index) == ["(original images)", "warp3d", *gan_methods]
    warp_rates = load("benchmark/warp3d/identification").rates("abs_yaw").query("scoring == 'generated'")
    assert table.loc["warp3d"].filter(like="±").tolist() == pytest.approx(warp_rates.rank1.tolist())
    for path in Path("benchmark/tables").glob("*.md"):
        for note in ("Synthetic faces", "implementation", "warm-up"):
            assert note in path.read_text()
    compile_latex("benchmark/tables")
    # Row labels, then the input, the target and five methods, with gaps of 2 pixels.
    assert read_image(Path("benchmark/methods.png")).shape[1] == 74 + 7 * 66 - 2


@pytest.mark.slow
def test_benchmark_combines_methods_from_separate_jobs(prepared):
    command = ("reproduce", "benchmark", prepared, "--scale", "ci", "--steps", 5, "--recognizer", "demo-ir")
    assert "Not in these tables" in run_command(*command, "--methods", "dr-gan", "--seeds", 2)
    assert_faces_table_shows_mean_and_deviation()
    checkpoint_path = Path("benchmark/dr-gan/seed-0/run/ckpt.pt")
    first_job_mtime = checkpoint_path.stat().st_mtime_ns

    # These three need the morphable head's files.
    assert "hpen, ferrari, ff-gan." in collapse_whitespace(run_command(*command))
    trained_gans = [method for method in GAN_METHODS if method != "ff-gan"]
    assert checkpoint_path.stat().st_mtime_ns == first_job_mtime
    assert_gans_saw_same_images(trained_gans, image_count=40)
    assert_tables_show_all_methods(trained_gans)

    assert "other settings" in run_failing_command(*command, "--batch-size", 2)


@pytest.mark.slow
def test_benchmark_tables_call_ff_gan_a_reconstruction(prepared, head_model_files):
    options = ("--scale", "ci", "--steps", 1, "--recognizer", "demo-ir", "--methods", "ff-gan")
    run_command("reproduce", "benchmark", prepared, *options)
    table_texts = [path.read_text() for path in Path("benchmark/tables").glob("*.md")]
    assert table_texts
    assert all("ff-gan is a reconstruction" in text for text in table_texts)
