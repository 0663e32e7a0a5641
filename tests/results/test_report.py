"""The files of `evaluate` and `report`: `report.html`, `tables.txt` and `paper/`."""

import re
import shutil
from contextlib import chdir
from dataclasses import replace

import pytest

from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.results import load
from tests.support import (
    UNALIGNED_OPTIONS,
    compile_latex,
    create_coarse_recognizer,
    require_program,
    run_command,
    write_random_image,
    write_subjects_csv,
)

pytestmark = pytest.mark.renders_charts

# Each of these is markup in CSV, HTML, Markdown or LaTeX.
MARKUP_NAMES = ("=1+1", "<b>", "a_b%", "$\\x{")
BROWSER_OPTIONS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def markup_directory(tmp_path_factory):
    """A result, with `paper/`, whose subjects, recognizers and breakdown are named with markup."""
    directory = tmp_path_factory.mktemp("markup")
    csv_path = write_subjects_csv(directory / "images", MARKUP_NAMES)
    csv_path.write_text(csv_path.read_text().replace("\n", ",[=x]\n").replace("[=x]", "<i>", 1))
    # One probe of each subject looks like the next subject, so that the names appear in the table of confusions.
    for index in range(len(MARKUP_NAMES)):
        write_random_image(directory / f"images/p{index}-1.png", (index + 1) % len(MARKUP_NAMES))
    with chdir(directory):
        run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
        evaluate(recognizers=[replace(create_coarse_recognizer(), name=name) for name in MARKUP_NAMES])
        run_command("report")
    return directory / "results"


def test_html_escapes_names(markup_directory):
    html = (markup_directory / "report.html").read_text()
    assert "&lt;b&gt;" in html
    assert "<b><br>" not in html


def test_latex_escapes_names(markup_directory):
    latex = (markup_directory / "paper/confusions.tex").read_text()
    for escaped_name in (r"a\_b\%", r"\textless{}b\textgreater{}", r"\$\textbackslash{}x\{"):
        assert escaped_name in latex


def test_latex_compiles_with_markup_names(markup_directory):
    assert "all.pdf" in compile_latex(markup_directory / "paper")


def test_markdown_escapes_names(markup_directory):
    assert r"\<b\>" in (markup_directory / "paper/confusions.md").read_text()


def test_csv_cells_are_not_formulas(markup_directory):
    for path in markup_directory.rglob("*.csv"):
        cells = [cell for line in path.read_text().splitlines() for cell in line.split(",")]
        assert not any(cell.startswith("=") for cell in cells), path


def test_stored_probes_keep_markup_names(markup_directory):
    assert set(load(markup_directory).probes.subject) == set(MARKUP_NAMES)


@pytest.fixture(scope="module")
def reported_directory(results, tmp_path_factory):
    """A copy of the demo result, on which `report` ran after its `report.html` was deleted."""
    directory = shutil.copytree(results, tmp_path_factory.mktemp("reported") / "copy")
    (directory / "report.html").unlink()
    run_command("report", directory)
    return directory


def test_report_reproduces_html(reported_directory, results):
    assert (reported_directory / "report.html").read_bytes() == (results / "report.html").read_bytes()


def test_report_exports_tables_and_charts(reported_directory):
    file_names = {path.name for path in (reported_directory / "paper").iterdir()}
    assert {"rank1-pitch0.md", "rank1-pitch0.tex", "rank1-pitch0.csv"} <= file_names
    assert {"cmc.pdf", "rank1-by-yaw.png", "gain-map-demo-ir-fused.pdf"} <= file_names


def test_exported_tables_have_synthetic_caveat(reported_directory):
    for path in (reported_directory / "paper").iterdir():
        if path.suffix in (".md", ".tex", ".csv"):
            assert "synthetic" in path.read_text().lower(), path


def test_caption_has_title_and_caveats(reported_directory):
    caption = (reported_directory / "paper/cmc.caption.txt").read_text()
    assert caption.startswith("Cumulative match curve. Synthetic faces. Not")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=BROWSER_OPTIONS)
        yield browser
        browser.close()


@pytest.fixture(scope="module", params=[1280, 375], ids=["desktop", "phone"])
def loaded_page(request, browser, results):
    """The demo result's report in an offline browser, and its external requests, console messages and errors."""
    url = (results / "report.html").as_uri()
    problems = []

    def record_external_request(page_request):
        if not page_request.url.startswith((url, "data:")):
            problems.append(page_request.url)

    page = browser.new_page(viewport={"width": request.param, "height": 800}, offline=True)
    page.on("request", record_external_request)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.goto(url)
    return page, problems


def test_page_fits_viewport_width(loaded_page):
    page, _ = loaded_page
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_page_shows_faces_and_pose_maps(loaded_page):
    page, _ = loaded_page
    # A column of labels, and 13 yaws of 66 pixels with no gap after the last.
    assert page.evaluate("document.querySelector('img[alt=Faces]').naturalWidth") == 74 + 13 * 66 - 2
    # The maps of FNMR, of the gains and of Rank-1.
    assert page.locator("figure[id*=-map-] svg").count() == 6 + 2 + 6


def test_page_warns_about_synthetic_faces(loaded_page):
    page, _ = loaded_page
    assert "synthetic" in page.locator(".warning").inner_text()


def test_page_opens_with_summary_on_first_screen(loaded_page):
    page, _ = loaded_page
    summary = page.locator(".answer")
    assert "a threshold of 0." in summary.inner_text()
    assert "It fails" in summary.inner_text()
    box = summary.bounding_box()
    assert box["y"] + box["height"] < 600
    assert page.locator("h2").first.inner_text() == "The threshold, and where it fails"


def test_page_has_no_external_requests_or_errors(loaded_page):
    page, problems = loaded_page
    # Playwright delivers pending events only during a call.
    page.evaluate("0")
    assert not problems


def test_printed_thresholds_do_not_exceed_their_far(prepared):
    fars = [0.01, 0.02, 0.05, 0.1, 0.2, 0.3]
    text = (evaluate(prepared, recognizers=[create_coarse_recognizer()], fars=fars) / "tables.txt").read_text()
    printed_thresholds = [float(value) for value in re.findall(r"original +FAR [\d.]+ +(-?[\d.]+)", text)]
    result = load(
        evaluate(prepared, "repeated", recognizers=[create_coarse_recognizer()], threshold=printed_thresholds)
    )
    for far, threshold in zip(fars[::-1], printed_thresholds, strict=True):
        assert 100 * far - 1 < result.metric(f"fmr@threshold={threshold:g}").value.item() <= 100 * far
