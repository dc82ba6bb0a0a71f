import pytest


@pytest.fixture(autouse=True)
def bench_dir(tmp_path, monkeypatch):
    """Keeps toy workloads out of the user's cache."""
    folder = tmp_path / "workloads"
    monkeypatch.setenv("FEATSTORE_BENCH_DIR", str(folder))
    return folder
