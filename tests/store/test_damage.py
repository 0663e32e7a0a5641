"""Recovery from damaged prepared sets and caches, and the cache's size limit."""

import os
import shutil
from pathlib import Path

import pytest

from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.prepare import prepare
from m2fpa_bench.store import cache
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    UNALIGNED_OPTIONS,
    run_command,
    run_failing_command,
    write_subjects_csv,
)


def invert_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


@pytest.fixture
def prepared_csv_path(tmp_path):
    """A CSV file of three subjects, which has been prepared without alignment into `prepared`."""
    csv_path = write_subjects_csv(tmp_path / "in")
    run_command("prepare", csv_path, *UNALIGNED_OPTIONS)
    return csv_path


@pytest.mark.parametrize(
    "damage_file",
    [lambda path: invert_byte(path, 5000), lambda path: os.truncate(path, 5000), Path.unlink],
    ids=["corrupt", "truncated", "deleted"],
)
def test_damaged_shard_is_reported_and_rebuilt(prepared_csv_path, damage_file):
    all_row_indices = PreparedDataset("prepared").index.index
    expected_crops = PreparedDataset("prepared").read_crops(all_row_indices)
    shard_path = min(Path("prepared/shards").glob("*.u8"))
    damage_file(shard_path)
    assert f"{shard_path} is damaged" in run_failing_command("evaluate", *COARSE_RECOGNIZER_OPTIONS)

    shard_path.unlink(missing_ok=True)
    run_command("prepare", prepared_csv_path, *UNALIGNED_OPTIONS)
    assert (PreparedDataset("prepared").read_crops(all_row_indices) == expected_crops).all()


def test_damaged_index_is_reported(prepared_csv_path):
    invert_byte(Path("prepared/index.parquet"), 40)
    assert "index.parquet is damaged" in run_failing_command("evaluate", *COARSE_RECOGNIZER_OPTIONS)


def test_missing_index_is_reported_as_unfinished(prepared_csv_path):
    Path("prepared/index.parquet").unlink()
    assert "unfinished" in run_failing_command("evaluate", *COARSE_RECOGNIZER_OPTIONS)


@pytest.fixture(scope="module")
def small_prepared(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    return prepare(
        write_subjects_csv(directory / "in"), directory / "prepared", size=64, landmarks="none", parser="none"
    )


@pytest.fixture(scope="module")
def cached_evaluation_directory(small_prepared, tmp_path_factory):
    """A directory with the `results` of demo-ir on `small_prepared`, and the `cache` that this filled."""
    directory = tmp_path_factory.mktemp("cached_evaluation")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_CACHE", str(directory / "cache"))
        evaluate(small_prepared, directory / "results", recognizers=["demo-ir"])
    return directory


@pytest.fixture
def filled_cache_directory(cached_evaluation_directory):
    """The test's own cache, which holds the embeddings of demo-ir."""
    cache_directory = Path(os.environ["M2FPA_BENCH_CACHE"])
    return shutil.copytree(cached_evaluation_directory / "cache", cache_directory, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "damage_file",
    [
        lambda path: invert_byte(path, path.stat().st_size // 2),
        lambda path: os.truncate(path, 100),
        lambda path: path.write_bytes(b""),
    ],
    ids=["corrupt", "truncated", "empty"],
)
def test_damaged_cache_entry_is_recomputed(
    small_prepared, cached_evaluation_directory, filled_cache_directory, damage_file
):
    chunk_paths = list(filled_cache_directory.rglob("*.npz"))
    assert chunk_paths
    for chunk_path in chunk_paths:
        damage_file(chunk_path)
    result_directory = evaluate(small_prepared, recognizers=["demo-ir"])
    expected_probes = (cached_evaluation_directory / "results/probes.parquet").read_bytes()
    assert (result_directory / "probes.parquet").read_bytes() == expected_probes


def test_evaluate_succeeds_with_unwritable_cache(small_prepared, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("M2FPA_BENCH_CACHE", "file/cache")
    assert "Rank-1" in run_command("evaluate", small_prepared, "--recognizer", "demo-ir")


def test_cache_list_describes_entries(filled_cache_directory):
    assert "demo-ir, original images" in run_command("cache", "list")


def test_cache_limit_evicts_least_recently_used_entry(small_prepared, filled_cache_directory, monkeypatch):
    monkeypatch.setenv("M2FPA_BENCH_CACHE_GB", str(1.5 * cache.entries()[0].size_bytes / 1e9))
    evaluate(small_prepared, recognizers=["demo-lightcnn"])
    assert [entry.description for entry in cache.entries()] == ["demo-lightcnn, original images"]


def test_cache_clear_removes_only_entries(filled_cache_directory):
    user_directory = filled_cache_directory / "user_data"
    user_directory.mkdir()
    run_command("cache", "clear")
    assert list(filled_cache_directory.iterdir()) == [user_directory]
