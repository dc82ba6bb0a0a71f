import resource

import psutil
import pytest
import torch

import featstore as fs
from featstore.runtime import limits
from tests.support.processes import run_child

MIB = 1 << 20


@pytest.mark.parametrize(
    ("amount", "size"),
    [
        (0, 0),
        ("0", 0),
        (1e9, 10**9),
        ("4096", 4096),
        ("8GiB", 8 << 30),
        (" 1.5 gb ", 1_500_000_000),
        (".5MiB", MIB // 2),
        ("2G", 2 << 30),
        ("512Mi", 512 * MIB),
    ],
)
def test_amounts(amount, size):
    assert limits.parse_bytes(amount) == size


@pytest.mark.parametrize(
    "amount", [-1, 0.5, "0.5", True, None, float("nan"), float("inf"), "", "10%", "1,5GB", "-1GB"]
)
def test_a_bad_amount_names_its_argument(amount):
    with pytest.raises(ValueError, match="gpu_cache must be"):
        fs.FeatureStore(gpu_cache=amount)


def v2(folder, limit, used, cached=0):
    files = {"max": limit, "current": used, "stat": f"anon 1\ninactive_file {cached}"}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def v1(folder, limit, used, cached):
    stat = f"inactive_file 1\ntotal_inactive_file {cached}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "PROC_CGROUP", tmp_path / "membership")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "files", "room"),
    [
        ("0::/", v2(".", 1000, 300), 700),
        ("0::/", v2(".", 1000, 900, cached=500), 600),
        ("0::/", v2(".", 1000, 1100), 0),
        ("0::/job/step", v2("job", 1000, 600) | v2("job/step", "max", 100), 400),
        ("0::/job/step", v2("job", 1000, 200) | v2("job/step", 300, 100), 200),
        ("0::/path:of/the/host", v2(".", 1000, 300), 700),
        ("0::/", v2(".", "max", 300) | {"memory.high": 800}, 500),
        ("0::/", v2(".", 1000, 900) | {"memory.stat": "active_file 200\ninactive_file 300"}, 600),
        ("5:cpu,cpuacct:/x\n4:memory:/docker/x\n0::/", v1(".", 1000, 900, 500), 600),
    ],
    ids=["v2", "page cache", "over", "parent", "child", "unmounted path", "high", "active", "v1"],
)
def test_the_tightest_control_group_bounds_free_memory(cgroups, membership, files, room):
    cgroups(membership, files)
    assert limits.available_memory() == room


@pytest.mark.parametrize("files", [{}, v2(".", "max", 5), v1(".", 2**63 - 4096, 5, 0)])
def test_without_a_limit_the_machines_memory_counts(cgroups, files):
    cgroups("4:memory:/\n0::/", files)
    assert MIB < limits.available_memory() < 2**50


def test_an_auto_budget_keeps_within_the_container(cgroups, tmp_path):
    cgroups("0::/", v2(".", 300 * MIB, 100 * MIB))
    with open(tmp_path / "table", "wb") as file:
        file.truncate(1024 * MIB)
    with fs.Feature(fs.RawFile(tmp_path / "table", "float32", 128)) as feature:
        feature.read([0])
        assert 0 < feature.stats().cpu.memory_bytes <= 100 * MIB


def huge_file(folder):
    with open(folder / "table", "wb") as file:
        file.truncate(64 << 30)
    return fs.RawFile(folder / "table", "float32", 128)


@pytest.mark.parametrize(("kind", "use"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_an_auto_budget_keeps_within_a_ulimit(tmp_path, kind, use):
    def read():
        limit = getattr(psutil.Process().memory_info(), use) + 1000 * MIB
        resource.setrlimit(getattr(resource, kind), (limit, limit))
        with fs.Feature(source) as feature:
            assert not feature.read([0]).any()
            assert 0 < feature.stats().cpu.memory_bytes <= 500 * MIB

    fs.Feature(source := huge_file(tmp_path), 10 * MIB).read([0])  # Compiling takes memory too.
    run_child("fork", read)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("5:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": -1}, 64),
        ("5:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": 50_000}, 1),
    ],
)
def test_threads_keep_within_a_cpu_quota(cgroups, monkeypatch, membership, files, cores):
    cgroups(membership, {"cpu,cpuacct/cpu.cfs_period_us": 100_000, **files})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert limits.within_cpu_quota(64) == cores
    assert fs.DataLoader(fs.ItemSampler(fs.ItemSet(4), 2)).num_workers == min(max(cores, 2), 4)
