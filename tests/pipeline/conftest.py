import threading

import pytest

import featstore as fs
from featstore.runtime.threads import ThreadGroup, thread_groups
from tests.pipeline import world


@pytest.fixture(autouse=True)
def no_thread_is_given_up_on(monkeypatch):
    """A wait that times out is a deadlock, though everything looks right afterwards."""
    stuck, await_tasks = [], ThreadGroup._await_tasks

    def checked_wait(group):
        await_tasks(group)
        if not thread_groups().is_collecting:  # The collector does not wait for long.
            stuck.extend(t.name for t in group.running - {threading.current_thread()})

    monkeypatch.setattr(ThreadGroup, "_await_tasks", checked_wait)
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
