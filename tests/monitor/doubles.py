"""Features and loaders that report whatever a test sets, and a way to wait for a condition."""

import time

from featstore.runtime import registry
from featstore.stats import LoaderStats, Stats


class FakeFeature:
    def __init__(self, name="feat", **fields):
        self.name, self.fields = name, fields
        registry.features.add(self)

    def stats(self):
        return Stats(**self.fields)


class FakeLoader:
    def __init__(self, **fields):
        self.fields = fields
        registry.loaders.add(self)

    def stats(self):
        return LoaderStats(**self.fields)


def eventually(condition, seconds=30):
    """Return `condition()` once it is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result
