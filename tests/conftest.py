import gc
import hashlib
import os
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


def _numba_cache():
    """In one folder, environments and bounds-checked runs would overwrite each other's code."""
    key = hashlib.sha256(f"{sys.prefix} {os.environ.get('NUMBA_BOUNDSCHECK')}".encode())
    return ROOT / "kernels" / "__pycache__" / f"numba-{key.hexdigest()[:16]}"


os.environ["NUMBA_CACHE_DIR"] = str(_numba_cache())
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))


@pytest.fixture(scope="session", autouse=True)
def _derived_files_stay_out_of_home(tmp_path_factory):
    os.environ["FEATSTORE_CACHE_DIR"] = str(tmp_path_factory.mktemp("derived"))


@pytest.fixture(scope="session", autouse=True)
def _bounds_checks_cover_raw_addresses():
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("NUMBA_BOUNDSCHECK") == "1":
            from tests.support.contracts import enforce

            enforce(patch)
        yield


@pytest.fixture(autouse=True)
def _no_epoch_outlives_its_test():
    """Blames the test that left threads at work, and stops them, so that later tests still pass."""
    from featstore.runtime.threads import thread_groups

    def at_work():
        return [group for group in thread_groups().alive() if group.running]

    yield
    if at_work():
        gc.collect()
        left = [
            thread.name
            for group in at_work()
            if not group._is_stopped
            for thread in group.running.copy()
        ]
        for group in at_work():
            group.stop()
        assert not left


@pytest.fixture(scope="session")
def real_data():
    """The folder of public datasets that FEATSTORE_TEST_DATA names."""
    folder = os.environ.get("FEATSTORE_TEST_DATA", "")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FEATSTORE_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def four_ranks():
    """`four_ranks.run(function, *args)` calls `function(rank, *args)` on each."""
    from tests.support.ranks import Team

    team = Team(4)
    yield team
    team.stop()


@pytest.fixture
def cuda(request):
    """The stand-in for CUDA, as a `Card`. Each test has an order of streams of its own."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")
    from tests.support.cuda import simulated_cuda

    with simulated_cuda(request.node.name + os.environ.get("FEATSTORE_TEST_SEED", "")) as card:
        yield card


def _open(request):
    if request.param == "simulated":
        request.getfixturevalue("cuda")
    return "cpu" if request.param == "cpu" else "cuda"


_GPUS = ["simulated", pytest.param("card", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *_GPUS])
def device(request):
    """A value for `device=`: the CPU, the stand-in for CUDA, and a real card."""
    return _open(request)


@pytest.fixture(params=_GPUS)
def gpu(request):
    """As `device`, without the CPU."""
    return _open(request)
