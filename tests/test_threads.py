"""The default thread count, on a machine of 8 cores whose control groups are temporary files."""

import os
import sys

import pytest

from normkit import _threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")

CORES = 8


@pytest.fixture
def default_count(tmp_path, monkeypatch):
    """Finds the count for a process in `group`, where the tree is mounted from `root` down."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(CORES))
    monkeypatch.setattr(_threads, "_PROC", tmp_path)

    def find(version, group, limits, root="/"):
        tree = tmp_path / "control groups"
        for name, cores in limits.items():
            (folder := tree / name).mkdir(parents=True, exist_ok=True)
            quota = cores and round(cores * 50000)
            if version == 2:
                (folder / "cpu.max").write_text(f"{quota or 'max'} 50000\n")
            else:
                (folder / "cpu.cfs_quota_us").write_text(f"{quota or -1}\n")
                (folder / "cpu.cfs_period_us").write_text("50000\n")
        own = f"0::{group}\n" if version == 2 else f"3:cpu,cpuacct:{group}\n2:cpuset:/b\n0::/b\n"
        (tmp_path / "cgroup").write_text(own)
        kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct"
        paths = (str(path).replace("\\", r"\134").replace(" ", r"\040") for path in (root, tree))
        (tmp_path / "mountinfo").write_text(
            f"20 1 0:20 / {tmp_path} rw - tmpfs  rw\n"
            f"21 20 0:21 {' '.join(paths)} rw,relatime shared:9 - {kind}\n"
        )
        return _threads._default_count()

    return find


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "root", "limits", "count"),
    [
        pytest.param("/", "/", {"": 2}, 2, id="whole"),
        pytest.param("/", "/", {"": 2.1}, 3, id="rounded up"),
        pytest.param("/", "/", {"": 0.05}, 1, id="below one core"),
        pytest.param("/", "/", {"": 20}, CORES, id="above the cores"),
        pytest.param("/", "/", {"": None}, CORES, id="no limit"),
        pytest.param("/a/b", "/", {"a": 5, "a/b": 3}, 3, id="own group"),
        pytest.param("/a/b/c", "/", {"a": 3, "a/b": None, "a/b/c": 5}, 3, id="ancestor"),
        pytest.param("/a", "/", {"a/b": 2, "b": 2}, CORES, id="child and sibling"),
        pytest.param("/a:b", "/", {"a:b": 3}, 3, id="colon"),
        pytest.param("/pod/a", "/pod/a", {"": 3}, 3, id="only its group is mounted"),
        pytest.param(r"/my\x2dpod/a", r"/my\x2dpod", {"": 5, "a": 3}, 3, id="below the mount"),
        pytest.param("/a", "/pod", {"": 3}, CORES, id="another group is mounted"),
        pytest.param("/../a", "/", {"": 3}, CORES, id="outside its namespace"),
    ],
)
def test_the_default_respects_a_cpu_quota(default_count, version, group, root, limits, count):
    assert default_count(version, group, limits, root) == count


def test_omp_num_threads_overrides_a_quota(default_count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert default_count(2, "/", {"": 2}) == 5


@pytest.mark.parametrize("name", ["cgroup", "mountinfo", "control groups/cpu.max"])
@pytest.mark.parametrize("text", [None, "", "what\n", "50000 0\n"])
def test_a_missing_or_strange_file_sets_no_limit(default_count, tmp_path, name, text):
    assert default_count(2, "/", {"": 2}) == 2
    (tmp_path / name).unlink()
    if text is not None:
        (tmp_path / name).write_text(text)
    assert _threads._default_count() == CORES
