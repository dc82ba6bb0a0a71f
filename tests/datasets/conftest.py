import pytest

from featstore.datasets import lazy_array, memory_limit
from tests.datasets.command import Command


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATSTORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["whole", "in pieces"])
def piece_sizes(request, monkeypatch):
    """Makes small files cross the boundaries that large ones do."""
    if request.param == "in pieces":
        monkeypatch.setattr(lazy_array, "CHUNK_BYTES", 100)
        monkeypatch.setattr("featstore.datasets.tabular.text_blocks.BLOCK_BYTES", 200)
        monkeypatch.setattr(memory_limit, "_LARGEST_RUN", 1024)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Command(tmp_path, capsys)
