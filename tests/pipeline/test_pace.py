"""A loader uses its threads only where they speed the loop up, and its batches never show it."""

import itertools
import threading
from functools import partial

import pytest
import torch

import featstore as fs
from featstore.graphbolt import exclude_seed_edges
from featstore.pipeline import loader as loading
from featstore.pipeline import pace
from tests.pipeline import world

QUICK, SLOW = 50e-6, 5e-3


def share_on_threads(chooser, without, with_threads, batches=3000):
    """Each way is a wait and a time to train."""
    used = 0
    for _ in range(batches):
        used += (is_on := chooser.on_threads)
        chooser.note(*(with_threads if is_on else without))
    return used / batches


@pytest.fixture(autouse=True)
def chooser(monkeypatch):
    monkeypatch.setattr(pace.Pace, "on_threads", False)  # Other tests keep to threads.
    monkeypatch.setattr(pace.Pace, "left", 1)
    return pace.Pace()


@pytest.mark.parametrize(
    ("without", "with_threads", "least", "most"),
    [
        ((QUICK, 0), (2 * QUICK, 0), 0, 0.01),
        ((SLOW, 0), (SLOW / 2, 0), 0.99, 1),
        ((SLOW, SLOW), (0, SLOW), 0.99, 1),
        ((SLOW, 10 * SLOW), (0, 10 * SLOW), 0.96, 1),
        ((SLOW, 0), (2 * SLOW, 0), 0.01, 0.04),
        ((SLOW, 10 * SLOW), (0, 12 * SLOW), 0.01, 0.04),
    ],
)
def test_threads_get_the_loops_that_they_speed_up(chooser, without, with_threads, least, most):
    assert least <= share_on_threads(chooser, without, with_threads) <= most


def test_a_slow_start_and_a_pause_do_not_count_against_threads(chooser):
    for step in [(10.0, SLOW), (10.0, SLOW), (0, 10.0)]:
        chooser.note(*step)
    assert share_on_threads(chooser, (SLOW, SLOW), (0, SLOW), batches=70) > 0.95


def test_the_choice_follows_a_loop_that_changes(chooser):
    assert share_on_threads(chooser, (SLOW, 0), (10 * SLOW, 0)) < 0.04
    assert share_on_threads(chooser, (SLOW, 0), (0, 0), batches=5000) > 0.75


@pytest.fixture
def store():
    return fs.FeatureStore({"feat": world.rows(range(world.NODES))})


def alternate(monkeypatch, stretches):
    """So many batches on threads, or for 0, one without."""
    counts = itertools.cycle(stretches)

    def choose(self):
        count = next(counts)
        self.on_threads, self.left = bool(count), count or 1

    monkeypatch.setattr(pace.Pace, "_choose", choose)


@pytest.mark.parametrize("stretches", [[0], [1, 0], [3, 0, 0, 7], [100]])
def test_any_change_of_threads_keeps_the_batches(monkeypatch, store, stretches):
    def pipe():
        pairs = fs.ItemSampler(fs.ItemSet(world.COMMUNITY.reshape(-1, 2)), 5, shuffle=True, seed=0)
        sampled = pairs.sample_neighbor(world.graph(), world.FANOUTS)
        exclude = partial(exclude_seed_edges, include_reverse_edges=True)
        return sampled.transform(exclude).fetch_feature(store, ["feat"])

    alternate(monkeypatch, stretches)
    on_threads = set()
    monkeypatch.setattr(loading, "limit_threads", on_threads.add)
    plain, loader = pipe(), fs.DataLoader(pipe())
    expected, batches = [*plain, *plain], [*loader, *loader]
    assert list(map(world.contents, batches)) == list(map(world.contents, expected))
    assert bool(on_threads) == any(stretches)
    next(itertools.islice(loader, 5, None))
    assert not world.background_threads()


def test_a_loader_goes_on_after_ctrl_c_in_the_choice(monkeypatch, store):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(pace.Pace, "on_threads", True)
    loader = fs.DataLoader(world.fetched(store))
    with monkeypatch.context() as patch:
        patch.setattr(pace.Pace, "_choose", interrupt)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                list(loader)
    assert world.check(loader) == len(loader)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_batches_do_not_show_the_loops_grad_mode(monkeypatch, store, mode):
    alternate(monkeypatch, [0, 2])
    items = fs.ItemSet((torch.arange(8), torch.ones(8, requires_grad=True)))
    with mode():
        for batch in fs.DataLoader(fs.ItemSampler(items, 1).fetch_feature(store, ["feat"])):
            assert batch.labels.requires_grad
            assert not batch.node_features["feat"].is_inference()
            assert not torch.is_grad_enabled()


@pytest.mark.parametrize("place", ["seeds", "sample", "feature"])
def test_a_users_code_before_the_features_never_runs_on_the_loops_thread(store, place):
    threads = set()

    def watch(given):
        threads.add(threading.current_thread())
        return given

    class Own:
        read = staticmethod(watch)

    pipe = world.sampler().transform(watch) if place == "seeds" else world.sampler()
    pipe = pipe.sample_neighbor(world.graph(), world.FANOUTS)
    pipe = pipe.transform(watch) if place == "sample" else pipe
    store = fs.FeatureStore({"feat": Own()}) if place == "feature" else store
    list(fs.DataLoader(pipe.fetch_feature(store, ["feat"])))
    assert threads
    assert threading.current_thread() not in threads
