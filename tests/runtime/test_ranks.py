import math
import os
from pathlib import Path

import pytest

from m2fpa_bench.core.logging import is_main_process
from m2fpa_bench.runtime import ranks


@pytest.mark.parametrize(
    ("cgroup_files", "expected_quota"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"job/cpu.max": "200000 100000\n", "job/step/cpu.max": "400000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({"cpu/job/cpu.cfs_quota_us": "50000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 0.5),
    ],
)
def test_read_cpu_quota_returns_smallest_cgroup_limit(tmp_path, cgroup_files, expected_quota):
    Path("membership").write_text("0::/job/step\n")
    for path, content in cgroup_files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(content)
    assert ranks.read_cpu_quota(tmp_path, tmp_path / "membership") == expected_quota


@pytest.mark.parametrize(("quota", "expected_count"), [(math.inf, 64), (2, 2), (1.5, 2), (0.5, 1)])
def test_get_cpu_count_is_limited_by_quota(monkeypatch, quota, expected_count):
    monkeypatch.setattr(ranks, "read_cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert ranks.get_cpu_count() == expected_count


@pytest.mark.parametrize("variables", [{"WORLD_SIZE": "2"}, {"WORLD_SIZE": "4", "RANK": "3"}])
def test_rank_info_ignores_incomplete_torchrun_environment(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ranks.RankInfo.from_environment() == ranks.RankInfo()
    assert is_main_process()
