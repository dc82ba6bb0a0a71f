import pytest

from featstore.datasets import limit, tables


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATSTORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["whole", "in pieces"])
def piece_sizes(request, monkeypatch):
    """Makes small files cross the boundaries that large ones do."""
    if request.param == "in pieces":
        monkeypatch.setattr(tables, "CHUNK_BYTES", 100)
        monkeypatch.setattr("featstore.datasets.text.BLOCK_BYTES", 200)
        monkeypatch.setattr(limit, "_LARGEST_RUN", 1024)
