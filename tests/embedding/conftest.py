import pytest


@pytest.fixture(autouse=True)
def working_files(monkeypatch, tmp_path):
    monkeypatch.setenv("FEATSTORE_CACHE_DIR", str(tmp_path / "work"))
    return tmp_path / "work"
