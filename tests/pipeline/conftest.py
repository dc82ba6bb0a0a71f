import pytest

import featstore as fs
from tests.pipeline import world


@pytest.fixture
def store(tmp_path):
    """The table on disk with a tenth of it cached. Nothing may be running or leased afterwards."""
    with world.make_store(tmp_path, gpu_cache=world.TENTH // 10, writable=True) as store:
        yield store
        world.assert_at_rest(store)


@pytest.fixture(params=[lambda pipe: pipe, fs.DataLoader], ids=["pipe", "loader"])
def run(request):
    """Each way to iterate a pipe."""
    return request.param
