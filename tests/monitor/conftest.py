import pytest

from featstore.runtime import registry


@pytest.fixture(autouse=True)
def _empty_registry(monkeypatch):
    """Hide the features and loaders that other tests have left alive."""
    monkeypatch.setattr(registry, "features", registry.Registry())
    monkeypatch.setattr(registry, "loaders", registry.Registry())
