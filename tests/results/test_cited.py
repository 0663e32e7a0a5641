"""Figures from other papers beside the measured ones: those of `compare --cite`, and those that ship."""

from pathlib import Path

import pytest

from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.results.compare import compare
from m2fpa_bench.results.reporting.cited import read_cited_figures
from m2fpa_bench.results.reporting.published import load_published_table
from tests.results.simulated import rename_rows, update_data_record, update_summary
from tests.support import run_failing_command


def get_pitch_table(comparison):
    return next(table for table in comparison.tables if table.name == "rank1-pitch0")


@pytest.mark.parametrize(
    "csv_text",
    [
        "method,recognizer,source,±15,±90\nMy_GAN,Demo IR,Table 2,100,99.5\n",
        "From the paper\n\nMethod;Recognizer;Source;Yaw;Rank-1\r\n"
        "My_GAN;demo-ir;Table 2;±15;100%\r\nMy_GAN;demo-ir;Table 2;90;99,5\r\n",
    ],
    ids=["column for each yaw", "row for each yaw"],
)
def test_cited_figures_appear_in_pitch_table(results, csv_text):
    Path("cited.csv").write_text(csv_text)
    table = get_pitch_table(compare([results], scorings=["fused"], cite="cited.csv"))
    assert table.values.loc[("demo-ir", "My_GAN (cited from Table 2)"), ["±15", "±90"]].tolist() == [100, 99.5]
    assert r"My\_GAN (cited from Table 2) & \textbf{100.0}" in table.format_latex()


@pytest.mark.parametrize(
    ("csv_text", "expected_message"),
    [
        ("method,15\na,0.98\n", "in percent"),
        ("method,year\na,2017\n", "no figures"),
        ("method,15\na,9\na,8\n", "line 3"),
        ("method,15\na,90\nb,0.98\n", "line 3: give the figures in percent"),
        ("method,recognizer,15\na,sface,9\na,SFace,8\n", "has that figure already"),
        ("method,metric,yaw,value\na,Rank-1,15,9\nb,EER,15,8\n", "line 3: only Rank-1"),
        ("method,pitch,all\na,0,99\na,30,80\n", "line 3: a figure without a yaw"),
        ("method,pitch,15\na,±30,99\n", "a line for each sign"),
        ("method,pitch,15\na,30,99\nb,,80\n", "line 3: the pitch is empty"),
    ],
)
def test_cite_rejects_invalid_csv(coarse_directory, csv_text, expected_message):
    Path("cited.csv").write_text(csv_text)
    assert expected_message in run_failing_command("compare", coarse_directory, "--cite", "cited.csv")


@pytest.fixture
def irregular_csv(tmp_path):
    path = tmp_path / "cited.csv"
    path.write_text("Method,Pitch (deg),±45º,$\\pm90^\\circ$,Avg\na,30,99,\u2013,99\nb,30,98,80,89\n")
    return path


def test_read_cited_figures_parses_irregular_headers(irregular_csv):
    figures = read_cited_figures(irregular_csv, RANK1)
    assert figures[["pitch", "yaw", "value"]].to_numpy().tolist() == [[30, 45, 99], [30, 45, 98], [30, 90, 80]]


def test_read_cited_figures_warns_about_unused_columns(irregular_csv, capsys):
    read_cited_figures(irregular_csv, RANK1)
    assert "not used: avg" in capsys.readouterr().err


def set_comparability(result, protocol, is_comparable):
    departures = [] if is_comparable else ["A subset."]
    return update_summary(update_data_record(result, protocol=protocol), departures=departures, comparable_pitches=[])


@pytest.mark.parametrize("is_comparable", [True, False])
def test_m2fpa_figures_appear_only_beside_comparable_results(coarse_result, is_comparable):
    result = rename_rows(coarse_result, recognizer=load_published_table("table4").recognizer[0])
    text = compare({"mine": set_comparability(result, "m2fpa", is_comparable)}).format_text()
    assert ("(cited from its paper)" in text) == is_comparable


@pytest.mark.parametrize("is_comparable", [True, False])
@pytest.mark.parametrize(("protocol", "published_rank1"), [("multipie", 64.64), ("multipie-setting1", 64.03)])
def test_multipie_figures_match_the_protocol(coarse_result, protocol, published_rank1, is_comparable):
    table = get_pitch_table(compare({"mine": set_comparability(coarse_result, protocol, is_comparable)}))
    cited_rows = table.values.filter(like="TP-GAN (cited", axis=0)
    assert cited_rows["±90"].tolist() == ([published_rank1] if is_comparable else [])
