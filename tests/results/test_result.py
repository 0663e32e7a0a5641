"""The queries of a loaded `Result`."""

import shutil
from pathlib import Path

import pytest

from m2fpa_bench.core.errors import UserError
from tests.support import run_failing_command


@pytest.fixture(scope="module")
def rank1_by_yaw(demo_result):
    return demo_result.metric("rank1", "yaw").set_index(["recognizer", "scoring", "yaw"]).value.to_dict()


def test_rates_match_stored_statistics(demo_result, rank1_by_yaw):
    rates = demo_result.rates("abs_yaw").set_index(["recognizer", "scoring", "abs_yaw"]).rank1
    assert rates.to_dict() == pytest.approx(rank1_by_yaw)


def test_rates_have_one_row_for_each_method_and_group(demo_result):
    method_count = 6
    yaw_count = 6
    light_count = 2
    assert len(demo_result.rates(["abs_yaw", "light"], rank=2)) == method_count * yaw_count * light_count


def test_cmc_by_yaw_matches_stored_statistics(demo_result, rank1_by_yaw):
    assert demo_result.cmc(1, "abs_yaw")[1].to_dict() == pytest.approx(rank1_by_yaw)


def test_cmc_rises_from_rank1_to_100_at_gallery_size(demo_result):
    curve = demo_result.cmc(4)
    assert curve[1].tolist() == pytest.approx(demo_result.metric("rank1").value.tolist())
    assert (curve[4] == 100).all()


@pytest.mark.parametrize(
    ("method_name", "arguments", "expected_message"),
    [
        ("metric", ["rank-1"], "no metric 'rank-1'. Choose from rank1"),
        ("metric", ["rank1", "lights"], "no split 'lights'. Choose from all, .*light"),
        ("rates", [["lihgt"]], "no column 'lihgt'"),
        ("cmc", [3, "lihgt"], "no column 'lihgt'"),
    ],
)
def test_result_rejects_unknown_names(demo_result, method_name, arguments, expected_message):
    with pytest.raises(UserError, match=expected_message):
        getattr(demo_result, method_name)(*arguments)


def test_read_rejects_changed_table(results):
    shutil.copytree(results, "copy")
    Path("copy/probes.parquet").write_bytes(b"")
    assert "probes.parquet is missing or was changed" in run_failing_command("report", "copy")
