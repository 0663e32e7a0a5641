"""The manual's examples run, its commands parse, and its links and function names exist."""

import importlib
import pkgutil
import re
import runpy
import shlex
from pathlib import Path

import click
import pytest

from m2fpa_bench.cli import main
from m2fpa_bench.cli.reference import render_reference
from m2fpa_bench.dataset.protocol import load_protocol
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import REPOSITORY_ROOT, collapse_whitespace, run_command, write_image

PAGE_PATHS = {path.name: path for path in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]}
# A code block that follows this comment runs as it stands.
TESTED_MARKER = "<!-- tested -->\n"


def find_code_blocks(page, marker=""):
    """Return the (language, code) of each fenced block of `page` that directly follows `marker`."""
    return re.findall(rf"{marker}```(\w+)\n(.*?)```", PAGE_PATHS[page].read_text(), re.DOTALL)


def find_tested_code(language):
    blocks = [block for page in PAGE_PATHS for block in find_code_blocks(page, TESTED_MARKER)]
    return [code for block_language, code in blocks if block_language == language]


def parse_commands(shell_code):
    """Return the arguments of each `m2fpa-bench` command in `shell_code`."""
    lines = shell_code.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("m2fpa-bench ")]


def list_heading_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run_tutorial(page, evaluate_options=()):
    """Save a page's Python blocks under the file names in their first lines, and run its shell blocks.

    Returns the stdout of each `m2fpa-bench` command. `evaluate_options` are appended to each `evaluate` command.
    """
    outputs = []
    for language, code in find_code_blocks(page):
        if language == "python":
            file_name = code.splitlines()[0].removeprefix("# ")
            Path(file_name).write_text(code)
            importlib.invalidate_caches()
        elif language == "sh":
            for script_name in re.findall(r"^python (\S+)$", code, re.MULTILINE):
                runpy.run_path(script_name)
            for arguments in parse_commands(code):
                if arguments[0] == "evaluate":
                    arguments += evaluate_options
                outputs.append(run_command(*arguments))
    assert all(outputs)
    return outputs


@pytest.mark.parametrize("code", find_tested_code("python"), ids=lambda code: code[:20])
def test_python_example_runs(code, prepared):
    Path("prepared").symlink_to(prepared)
    namespace = {}
    exec(code, namespace)
    assert len(namespace["result"].rank1 if "result" in namespace else namespace["labels"])


@pytest.mark.parametrize("code", find_tested_code("sh"), ids=lambda code: code[:20])
def test_shell_example_runs(code):
    for arguments in parse_commands(code):
        assert run_command(*arguments)


def test_experiment_tutorial_gives_verified_result(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    for verify_output in run_tutorial("experiments.md")[-2:]:
        assert verify_output.startswith("Verified")

    test_result = load("results")
    frontalizer = test_result.summary.frontalizer
    assert frontalizer.display_name == "hourglass/best"
    assert frontalizer.code
    assert frontalizer.training.code
    assert frontalizer.training.settings["rate"] == 2e-3
    assert frontalizer.training.settings["weights"]["ip"] == 0.5
    assert len(frontalizer.training.held_out) == 3

    validation_subjects = set(load("chosen").probes.subject)
    assert len(validation_subjects) == 3
    assert validation_subjects.isdisjoint(test_result.probes.subject)


@pytest.mark.slow
def test_field_tutorial_runs(london, sface_options):
    Path("london").symlink_to(london.parent / "copy")
    outputs = [collapse_whitespace(output) for output in run_tutorial("field.md", sface_options)]
    _, degradation_output, enrolment_output, _, tracks_output = outputs
    assert re.search(r"At 16( to \d+)? pixels between the eyes,", degradation_output)
    assert "FNMR when the worst probes are refused" in degradation_output
    assert "with one view a person" in enrolment_output
    assert "The 12 probes that are tracks" in tracks_output

    result = load("poor")
    assert result.probes.degradation.nunique() == 25
    clean_fnmr = result.metric("fnmr@far=0.01").value.item()
    blurred_fnmr_by_yaw = result.under("blur=3").metric("fnmr@far=0.01", "yaw").value.tolist()
    assert blurred_fnmr_by_yaw[1] > clean_fnmr
    assert blurred_fnmr_by_yaw[1] > blurred_fnmr_by_yaw[0]


def write_badge_images(prepared_directory):
    """Write the dataset that the reader in extending.md expects: four subjects, at each yaw."""
    dataset = PreparedDataset(prepared_directory)
    index = dataset.index
    rows = index[index.subject.isin(index.subject.unique()[:4]) & (index.pitch == 0)]
    for row in rows.drop_duplicates(["subject", "yaw"]).itertuples():
        write_image(Path("badges", f"{row.subject}_{row.yaw:+g}.png"), dataset.read_crops([row.Index])[0])


@pytest.mark.slow
def test_extension_examples_run(prepared, monkeypatch):
    Path("prepared").symlink_to(prepared)
    monkeypatch.syspath_prepend(Path.cwd())
    write_badge_images(prepared)
    run_tutorial("extending.md")

    for results_directory in ("with-generator", "with-method"):
        assert set(load(results_directory).probes.scoring) == {"original", "generated", "fused"}
    assert load("after").summary.recognizers[0].trained_on.startswith("4 subjects")

    drift_by_yaw = load("drift").metric("drift", by="yaw").set_index("yaw").value
    assert 0 < drift_by_yaw[15] < drift_by_yaw[90]

    badges_result = load("on-badges")
    assert badges_result.summary.data.dataset == "badges"
    assert badges_result.summary.data.subjects == 4
    assert len(badges_result.probes) == 48

    assert load("quality").probes.quality.between(5, 128).all()

    noisy_result = load("noisy")
    assert noisy_result.metric("l1").set_index("scoring").value.is_unique
    assert set(noisy_result.probes.scoring) == {"original", "noisy"}

    worst_error_by_scoring = load("worst").metric("worst").set_index("scoring").value
    assert list(worst_error_by_scoring.index) == ["original", "generated"]
    assert worst_error_by_scoring.between(1, 255).all()


@pytest.mark.parametrize("page", PAGE_PATHS)
def test_documented_commands_parse(page, monkeypatch):
    monkeypatch.setenv("M2FPA_ROOT", "data")
    for _, code in find_code_blocks(page):
        for arguments in parse_commands(code):
            command = main
            while isinstance(command, click.Group):
                command = command.get_command(None, arguments.pop(0))
            assert command.make_context("docs", arguments)


@pytest.mark.parametrize("page", PAGE_PATHS)
def test_relative_links_resolve(page):
    page_path = PAGE_PATHS[page]
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / (relative_path or page)
        assert target_path.exists()
        if anchor:
            assert anchor in list_heading_anchors(target_path)


def test_readme_links_every_page():
    linked_pages = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGE_PATHS["README.md"].read_text()))
    assert linked_pages == PAGE_PATHS.keys() - {"README.md"}


def test_command_reference_is_current():
    assert PAGE_PATHS["commands.md"].read_text() == render_reference(), "Run `make command-reference`."


def test_documented_functions_exist():
    table_rows = [line for line in PAGE_PATHS["api.md"].read_text().splitlines() if line.startswith("| `")]
    for module_name, function_name in re.findall(r"`([\w.]+)\.(\w+)`", "\n".join(table_rows)):
        assert callable(pkgutil.resolve_name(f"m2fpa_bench.{module_name}:{function_name}"))


def test_protocol_example_loads():
    Path("protocol.toml").write_text(dict(find_code_blocks("scoring.md"))["toml"])
    assert load_protocol("protocol.toml", "own").bin == 30
