import threading

import pytest

import featstore as fs
from tests.pipeline import world


@pytest.fixture(autouse=True)
def no_thread_is_given_up_on(monkeypatch):
    """A join that times out is a deadlock, though everything looks right afterwards."""
    stuck, join = [], threading.Thread.join

    def checked_join(thread, timeout=None):
        join(thread, timeout)
        if thread.is_alive() and timeout > 1:  # The collector does not wait for long.
            stuck.append(thread.name)

    monkeypatch.setattr(threading.Thread, "join", checked_join)
    yield
    assert not stuck


@pytest.fixture
def writable():
    return True


@pytest.fixture
def store(tmp_path, writable):
    """The table on disk with a tenth of it cached. Nothing may be running or leased afterwards."""
    with world.make_store(tmp_path, gpu_cache=world.TENTH // 10, writable=writable) as store:
        yield store
        world.assert_at_rest(store)


@pytest.fixture(params=[lambda pipe: pipe, fs.DataLoader], ids=["pipe", "loader"])
def run(request):
    """Each way to iterate a pipe."""
    return request.param
