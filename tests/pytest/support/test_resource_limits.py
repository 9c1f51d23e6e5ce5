"""Thread counts and cgroup limits, read from mock directory trees."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from user_programs import LAYER

from xdsl_shard.api.memory_check import compute_memory_limit
from xdsl_shard.runtime import job
from xdsl_shard.support import cgroups, cpu

V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V2 = {
    "proc/self/cgroup": "0::/job/step/task\n",
    "proc/self/mountinfo": "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + V2_MOUNT,
    "sys/fs/cgroup/job/memory.max": "3000000\n",
    "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/step/task/memory.max": "5000000\n",
    "sys/fs/cgroup/other/memory.max": "1\n",
}
V2_NAMESPACE = {
    "proc/self/cgroup": "0::/\n",
    "proc/self/mountinfo": V2_MOUNT,
    "sys/fs/cgroup/memory.max": "3000000\n",
    "sys/fs/cgroup/cpu.max": "125000 50000\n",
}
V1_CONTAINER = {
    "proc/self/cgroup": "5:cpuset:/x\n4:memory:/docker/a/job\n3:cpu,cpuacct:/docker/a/job\n0::/\n",
    "proc/self/mountinfo": (
        "31 24 0:27 /docker/a /cgroup\\040v1/memory ro - cgroup cgroup rw,memory\n"
        "32 24 0:28 /docker/a /cgroup\\040v1/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "33 24 0:29 / /cgroup\\040v1/unified ro - cgroup2 cgroup2 rw\n"
    ),
    "cgroup v1/memory/memory.limit_in_bytes": "9223372036854771712\n",
    "cgroup v1/memory/job/memory.limit_in_bytes": "3000000\n",
    "cgroup v1/cpu,cpuacct/cpu.cfs_quota_us": "250000\n",
    "cgroup v1/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "cgroup v1/cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n",
    "cgroup v1/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture
def write_tree(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name in cpu.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def write_files(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)

    return write_files


@pytest.mark.parametrize("files", [V2, V2_NAMESPACE, V1_CONTAINER])
def test_minimum_limit_of_ancestor_cgroups_applies(write_tree, files):
    write_tree(files)
    assert (cpu.count_usable_cores(), compute_memory_limit()) == (3, 3_000_000)


def test_host_without_cgroups_has_no_quota(write_tree):
    assert (cpu.count_usable_cores(), cgroups.read_memory_limits()) == (64, {})


def make_mock_coordinator(comm):
    return SimpleNamespace(allgather=comm.allgather, run=lambda _name, function: function())


def test_limits_are_divided_among_ranks_in_same_cgroup(write_tree, monkeypatch):
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda _: None)
    monkeypatch.setattr(job, "get_coordinator", make_mock_coordinator)
    write_tree(V2 | {"sys/fs/cgroup/job/cpu.max": "800000 100000"})
    same_cgroup = SimpleNamespace(allgather=lambda value: [value] * 2)
    assert (job.share_cores(same_cgroup), compute_memory_limit(same_cgroup)) == (4, 1_500_000)
    other_cgroup = SimpleNamespace(allgather=lambda value: [value, (*value[:-1], {})])
    assert (job.share_cores(other_cgroup), compute_memory_limit(other_cgroup)) == (8, 3_000_000)


@pytest.mark.parametrize("value, expected", [("3", 3), ("4,2", 4), ("", None), ("0", None)])
def test_thread_variable_is_parsed(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert cpu.read_thread_count("OMP_NUM_THREADS") == expected


@pytest.mark.parametrize("limit", ["MKL_NUM_THREADS", "quota"])
def test_limit_applies_to_blas_and_kernels(write_tree, monkeypatch, limit):
    if limit == "quota":
        write_tree(V2 | {"sys/fs/cgroup/job/cpu.max": "50000 100000"})
    else:
        monkeypatch.setenv(limit, "1")
    script = f"""
import pathlib, threadpoolctl, xdsl_shard, xdsl_shard.support.cgroups
xdsl_shard.support.cgroups.ROOT = pathlib.Path({str(cgroups.ROOT)!r})
xdsl_shard.compile(xdsl_shard.parse_module({LAYER!r}))
from xdsl_shard.codegen.target import get_target
print({{get_target().thread_count, *(library["num_threads"] for library in threadpoolctl.threadpool_info())}})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{1}\n"
