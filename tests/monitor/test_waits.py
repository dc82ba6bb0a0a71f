"""What the monitor says while training is held up. The tests hold it up, and move the clock."""

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch
from numba.extending import overload

import featstore as fs


class Gate:
    """Holds up whoever calls it, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, value=None, *_):
        self.reached.set()
        self.opened.wait()
        return value

    @contextlib.contextmanager
    def holding(self, work):
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work)
            result.add_done_callback(lambda _: self.reached.set())
            try:
                self.reached.wait()
                assert not result.done(), result.result()
                yield
            finally:
                self.opened.set()
            result.result()


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    return now


def pipe_with(transform, place):
    graph = fs.Graph.from_edges([0, 1, 2], [1, 2, 3])
    store = fs.FeatureStore({"feat": torch.arange(4.0)})
    stages = [
        lambda pipe: pipe.sample_neighbor(graph, [2]),
        lambda pipe: pipe.fetch_feature(store, ["feat"]),
    ]
    stages.insert(place, lambda pipe: pipe.transform(transform))
    pipe = fs.ItemSampler(fs.ItemSet(4), 4)
    for add in stages:
        pipe = add(pipe)
    return pipe


@pytest.mark.parametrize("place", range(3), ids=["first", "after sampling", "after fetching"])
def test_a_wait_counts_while_it_lasts_and_only_once(clock, place):
    gate, monitor = Gate(), fs.MemoryMonitor()
    loader = fs.DataLoader(pipe_with(gate, place))
    with gate.holding(lambda: list(loader)):
        for _ in range(9):
            clock[0] += 1
            [worker] = monitor.workers()
            assert worker.recent_rates.wait_shares == {"transform": 1}
            assert worker.total_rates.wait_share == monitor.step()["data/wait_share"] == 1
    clock[0] += 1
    [worker] = monitor.workers()
    assert sum(worker.total.wait_seconds.values()) == 9
    assert worker.total_rates.wait_shares == {"transform": pytest.approx(0.9)}
    assert worker.recent_rates.wait_share == pytest.approx(0.8)


@pytest.mark.parametrize("place", range(3), ids=["first", "after sampling", "after fetching"])
def test_a_wait_ends_with_an_error_too_and_keeps_its_stage(clock, place):
    def fail(batch):
        clock[0] += 2
        raise KeyError

    loader = fs.DataLoader(pipe_with(fail, place))
    with pytest.raises(KeyError):
        list(loader)
    clock[0] += 100
    waits = loader.stats().wait_seconds
    assert waits["transform"] == sum(waits.values()) == 2


def test_loaders_that_wait_at_once_do_not_pass_all_the_time(clock):
    monitor, first, second = fs.MemoryMonitor(), Gate(), Gate()
    with (
        first.holding(lambda: list(fs.DataLoader(pipe_with(first, 2)))),
        second.holding(lambda: list(fs.DataLoader(pipe_with(second, 2)))),
    ):
        clock[0] += 3
        assert monitor.workers()[0].recent_rates.wait_share == 1


def with_numba(gate, monkeypatch):
    def one():
        pass

    overload(one)(lambda: gate(lambda: 1))
    return numba.njit(lambda: one())


def with_triton(gate, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    def make_backend(target):
        raise gate(InterruptedError)

    def compile_():
        with contextlib.suppress(InterruptedError):
            triton.compile("kernel.ttir", target=GPUTarget("cuda", 90, 32))

    monkeypatch.setattr(sys.modules[triton.compile.__module__], "make_backend", make_backend)
    return compile_


def with_torch(gate, monkeypatch):
    return lambda: torch.compile(lambda x: x + 1, backend=gate)(torch.ones(1))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("Numba", with_numba),
        ("Triton", with_triton),
        pytest.param("torch.compile", with_torch, marks=pytest.mark.slow),
    ],
)
def test_a_rank_whose_loader_compiles_says_so(name, make, monkeypatch):
    gate, monitor = Gate(), fs.MemoryMonitor()
    compile_ = make(gate, monkeypatch)
    loader = fs.DataLoader(pipe_with(lambda batch: (compile_(), batch)[1], 0))
    with gate.holding(lambda: list(loader)):
        [worker] = monitor.workers()
        assert (worker.status, worker.compiling) == ("compiling", name)
    for _ in range(2):  # It is idle the second time.
        [worker] = monitor.workers()
        assert (worker.status, worker.compiling) == ("running", None)


def test_a_long_compilation_does_not_end_as_a_stall(clock):
    gate, monitor = Gate(), fs.MemoryMonitor()
    with gate.holding(with_numba(gate, None)):
        clock[0] += 60
        assert monitor.workers()[0].idle_seconds == 60
    assert monitor.workers()[0].idle_seconds == 0
