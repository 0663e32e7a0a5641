"""The tables, tests and exported files of `compare`."""

import re
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.results import load
from m2fpa_bench.results.compare import compare
from m2fpa_bench.results.reporting.view import ReportView
from tests.results.simulated import generate_embeddings, rename_rows, score_embeddings, update_settings, update_summary
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    GIVEN_LANDMARKS_OPTIONS,
    compile_latex,
    prepare_with_embeddings,
    run_command,
    run_failing_command,
)

pytestmark = pytest.mark.renders_charts


def get_table(comparison, name):
    return next(table for table in comparison.tables if table.name == name)


@pytest.fixture(scope="module")
def side_by_side_text(coarse_directory, results):
    return run_command("compare", coarse_directory, results)


def test_compare_prints_differences_from_first_result(side_by_side_text):
    assert "Paired difference in Rank-1 (points) from coarse, original" in side_by_side_text


def test_compare_prints_caveat_and_no_published_figures(side_by_side_text):
    assert "Synthetic faces." in side_by_side_text
    assert "(cited" not in side_by_side_text


def test_compare_output_fits_terminal_width(side_by_side_text):
    assert max(map(len, side_by_side_text.splitlines())) <= 80


def test_sole_result_is_tested_against_original_scoring(results, demo_result):
    differences = compare([results]).differences.query("pose == 'all'").set_index(["recognizer", "scoring"]).value
    rates = demo_result.metric("rank1").set_index(["recognizer", "scoring"]).value
    assert differences["demo-ir", "fused"] == pytest.approx(rates["demo-ir", "fused"] - rates["demo-ir", "original"])


@pytest.fixture(scope="module")
def fused_comparison(results):
    return compare([results], scorings=["Fused"])


def test_scoring_option_selects_rows(fused_comparison):
    method_labels = {method for _, method in fused_comparison.tables[0].values.index}
    assert method_labels == {"original", "demo-frontalizer, fused"}


def test_scoring_option_rejects_unknown_name(results):
    assert "no scoring 'best'" in run_failing_command("compare", results, "--scoring", "best")


def remove_charts(comparison):
    """Return `comparison` without its charts, which are slow to render."""
    sections = [replace(section, charts=()) for section in comparison.sections]
    return replace(comparison, section_factory=lambda: sections)


def test_save_moves_only_its_own_stale_files(fused_comparison, coarse_directory):
    remove_charts(fused_comparison).save("paper")
    Path("paper/mine.tex").touch()
    remove_charts(compare([coarse_directory])).save("paper")
    assert Path("paper/earlier/image-quality.tex").exists()
    assert not Path("paper/image-quality.tex").exists()
    assert Path("paper/mine.tex").exists()


def test_compare_marks_only_the_pose_that_differs(demo_result):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product(
        [range(40), np.arange(15.0, 91, 15), range(20)], names=["subject", "yaw", "visit"]
    )
    probes = index.to_frame(index=False)
    paths = probes.index.astype(str)
    probes = probes.assign(recognizer="demo-ir", scoring="original", pitch=0.0, path=paths, photo=paths)
    probes = probes.assign(failure="", genuine=0.5, match="")
    hit_probabilities = rng.uniform(0.3, 0.7, 40)[probes.subject]

    def draw_outcomes(gain_at_yaw_75):
        is_hit = rng.random(len(probes)) < hit_probabilities + gain_at_yaw_75 * (probes.yaw == 75)
        return probes.assign(hit=is_hit, rank=2 - is_hit)

    baseline = replace(demo_result, probes=draw_outcomes(0))
    # The reversed order shows that rows are paired by their photographs.
    candidate = replace(demo_result, probes=draw_outcomes(0.2)[::-1])
    differences = compare({"baseline": baseline, "candidate": candidate}).differences
    marked = differences[differences.differs & (differences.pose != "all")]
    assert marked.pose.tolist() == ["0 / ±75"]
    assert marked.low.item() < 20 < marked.high.item()


@pytest.fixture(scope="module")
def damaged_comparison(release, coarse_directory, tmp_path_factory):
    """The output and the exported directory of a comparison with a result in which one probe is unreadable."""
    directory = tmp_path_factory.mktemp("damaged")
    images = shutil.copytree(release, directory / "images")
    (images / "0005/White/Normal/left4-1.jpg").write_bytes(b"")
    with chdir(directory):
        run_command("prepare", images, *GIVEN_LANDMARKS_OPTIONS)
        run_command("evaluate", *COARSE_RECOGNIZER_OPTIONS, "--out", "damaged")
        text = run_command("compare", coarse_directory, "damaged", "--out", "paper")
    return text, directory / "paper"


def test_failed_probe_count_follows_its_cell(damaged_comparison):
    text, _ = damaged_comparison
    assert re.search(r"damaged, original .*\d \(1\)", text)


def test_failed_probes_are_noted_in_every_exported_table(damaged_comparison):
    _, directory = damaged_comparison
    for path in directory.iterdir():
        if path.suffix in (".md", ".tex", ".csv"):
            assert "In damaged, 1 of 96 probes failed" in path.read_text(), path


def test_out_option_exports_booktabs_tables(damaged_comparison):
    _, directory = damaged_comparison
    assert r"\toprule" in (directory / "overall.tex").read_text()


def test_out_option_exports_gain_maps(damaged_comparison):
    _, directory = damaged_comparison
    assert list(directory.glob("gain-map-*.pdf"))


@pytest.fixture(scope="module")
def swapped_directories(tmp_path_factory):
    """A perfect result of 40 subjects, and one in which the only two probes at yaw 75 are swapped."""
    directory = tmp_path_factory.mktemp("swapped")
    table = pd.DataFrame(
        {"subject": np.tile(np.arange(40), 2), "role": np.repeat(["gallery", "probe"], 40), "pitch": 0}
    )
    table["yaw"] = [0] * 40 + [75, 75] + [15] * 38
    perfect = np.tile(np.eye(40), (2, 1))
    swapped = perfect[[*range(40), 41, 40, *range(42, 80)]]
    with chdir(directory):
        prepare_with_embeddings(table, perfect=perfect, swapped=swapped)
        for name in ("perfect", "swapped"):
            run_command("evaluate", "--recognizer", f"mine={name}.npz", "--out", name)
    return directory / "perfect", directory / "swapped"


def test_two_flipped_probes_are_not_significant(swapped_directories):
    differences = compare(swapped_directories).differences.set_index("pose")
    assert differences.value["0 / ±75"] == -100
    assert differences.p["0 / ±75"] == 0.5
    assert not differences.differs.any()


def test_two_hits_have_exact_confidence_interval(swapped_directories):
    assert load(swapped_directories[0]).rank1.low.iloc[-1] == pytest.approx(100 * 0.025**0.5, abs=1e-3)


def test_embeddings_keyed_by_path_get_diagnostic(swapped_directories):
    for directory in swapped_directories:
        diagnostics = load(directory).summary.diagnostics
        assert any(diagnostic.has_code(Code.OUTPUTS_KEYED_BY_PATH) for diagnostic in diagnostics)


def score_at_threshold(template, threshold, seed):
    embeddings = generate_embeddings(np.random.default_rng(seed), 10)
    return score_embeddings(update_settings(template, thresholds=[threshold]), embeddings)


def test_each_recognizer_is_shown_at_its_own_threshold(demo_result):
    first = rename_rows(score_at_threshold(demo_result, 0.4, seed=0), recognizer="first")
    second = rename_rows(score_at_threshold(demo_result, 0.2, seed=1), recognizer="second")
    comparison = compare({"first": first, "second": second})
    has_value = get_table(comparison, "your-threshold").values[["FNMR (0.4)", "FNMR (0.2)"]].notna()
    assert has_value.to_numpy().tolist() == [[True, False], [False, True]]
    assert "different thresholds" in comparison.format_text()


def test_shared_row_is_shown_at_both_thresholds(demo_result):
    results = {str(threshold): score_at_threshold(demo_result, threshold, seed=0) for threshold in (0.4, 0.2)}
    table = get_table(compare(results), "your-threshold")
    expected = [result.metric(f"fnmr@threshold={threshold}").value.item() for threshold, result in results.items()]
    assert table.values[["FNMR (0.4)", "FNMR (0.2)"]].to_numpy().tolist() == [expected]


def test_evaluate_rejects_thresholds_that_print_alike(prepared):
    assert "six digits" in run_failing_command("evaluate", prepared, "--threshold", 0.3631231, "--threshold", 0.3631234)


def select_as_net(result, recognizer, frontalizer_label):
    """Return only the rows of `recognizer`, renamed `net`, and with another label for the frontalizer."""
    record = next(record for record in result.summary.recognizers if record.name == recognizer)
    frontalizer = result.summary.frontalizer.model_copy(update={"label": frontalizer_label})
    result = update_summary(result, recognizers=[record.model_copy(update={"label": None})], frontalizer=frontalizer)
    probes = result.probes[result.probes.recognizer == recognizer]
    statistics = result.statistics[result.statistics.recognizer == recognizer]
    return rename_rows(replace(result, probes=probes, statistics=statistics, extras={}), recognizer="net")


def test_different_recognizers_of_one_name_get_distinct_labels(demo_result):
    # The frontalizer of `b` has the name of the other result, so its rows must be labelled `b` instead.
    view = ReportView.from_named_results(
        {
            "warp3d": select_as_net(demo_result, "demo-lightcnn", "demo-frontalizer"),
            "b": select_as_net(demo_result, "demo-ir", "warp3d"),
        }
    )
    assert [entry.labels for entry in view.entries if entry.scoring == "generated"] == [
        ("net of warp3d", "demo-frontalizer, generated"),
        ("net of b", "b, generated"),
    ]


def test_image_quality_has_no_winner_if_outputs_are_missing(prepared):
    run_command("export", prepared, "--out", "crops")
    for file_name in pd.read_csv("crops/manifest.csv").query("abs(yaw) == 90").file:
        Path("crops", file_name).unlink()
    run_command("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--model", "crops/crops")
    table = get_table(compare(["results"]), "image-quality")
    assert "**" not in table.format_markdown()
    assert "do not compare" in table.note


@pytest.mark.slow
def test_wide_pitch_table_stays_in_one_block(demo_result):
    statistics = demo_result.statistics
    seventh_yaw = statistics[(statistics.by == "pose") & (statistics.yaw == 15)].assign(yaw=0.0, group="0 / 0")
    statistics = pd.concat([statistics, seventh_yaw], ignore_index=True)
    seeds = [
        replace(demo_result, statistics=statistics.assign(value=statistics.value * (1 - seed / 50)))
        for seed in range(4)
    ]
    comparison = compare({"a-method-of-a-long-name": seeds[:2], "another-of-a-long-name": seeds[2:]})
    table = get_table(comparison, "rank1-pitch0")
    assert table.format_terminal().count("±15") == 1
    assert table.format_latex().count("begin{tabular}") == 1
    # The first method is better in each of two recognizers and two frontalized scorings.
    bold_lines = [line for line in table.format_markdown().splitlines() if "**" in line and "original" not in line]
    assert len(bold_lines) == 4
    assert all("a-method" in line for line in bold_lines)
    Path("table.tex").write_text(table.format_latex())
    assert "Overfull" not in compile_latex(".")


@pytest.mark.slow
def test_compare_exports_paper_for_three_frontalizers_and_two_recognizers(london, sface_options):
    frontalizers = ("warp3d", "warp3d-net", "demo-frontalizer")
    options = ("--protocol", "london-split", *sface_options, "--recognizer", "demo-ir")
    for frontalizer in frontalizers:
        run_command("evaluate", london, *options, "--model", frontalizer, "--out", f"r-{frontalizer}")
    run_command("compare", *(f"r-{frontalizer}" for frontalizer in frontalizers), "--out", "paper")

    file_names = {path.name for path in Path("paper").iterdir()}
    for table_name in ("rank1-pitch0", "image-quality", "operating-points", "frontality-template-distance"):
        assert {f"{table_name}.{suffix}" for suffix in ("md", "csv", "tex")} <= file_names
    assert {"det.pdf", "cmc.png", "rank1-by-yaw.pdf", "det-SFace.pdf", "rank1-by-yaw-demo-ir.png"} <= file_names

    latex = Path("paper/rank1-pitch0.tex").read_text()
    assert latex.count("& original &") == 2
    assert latex.count("SFace") == 1
    assert latex.count("warp3d-net, fused") == 2
    assert r"\textbf{100.0}" in latex
    for layout in ("onecolumn", "twocolumn"):
        assert not re.search("Overfull|too large", compile_latex("paper", layout))
