import pytest

from bench.contenders import timing


@pytest.fixture(autouse=True)
def _timed_loaders_end_with_the_test(monkeypatch):
    """A benchmark leaves its epoch open until its process ends, and this process goes on."""
    monkeypatch.setattr(timing, "_streams", [])


@pytest.fixture(autouse=True)
def bench_dir(tmp_path, monkeypatch):
    """Keeps toy workloads out of the user's cache."""
    folder = tmp_path / "workloads"
    monkeypatch.setenv("FEATSTORE_BENCH_DIR", str(folder))
    return folder
