"""A seed fixes every batch, a batch is the caller's, and none is stale."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import featstore as fs
from tests.pipeline import world
from tests.pipeline.world import COMMUNITY, NODES, TENTH, contents, fetched, rows


def epoch(batches):
    return [contents(batch) for batch in batches]


STEPS = st.sampled_from(["next"] * 6 + ["update"] * 3 + ["read", "resize", "break", "set_epoch"])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    budget=st.sampled_from([0, 3000, TENTH // 10, TENTH // 3, TENTH, 5 * TENTH, "auto"]),
    workers=st.integers(1, 4),
    lookahead=st.sampled_from(["auto", 0, 1, 3, 50]),
    held=st.booleans(),
    shuffle=st.booleans(),
    steps=st.lists(STEPS, min_size=10, max_size=30),
)
def test_batches_are_those_of_a_plain_pipe_over_a_plain_tensor(
    tmp_path_factory, budget, workers, lookahead, held, shuffle, steps
):
    def pipe():
        start = world.sampler(COMMUNITY[:115], shuffle=shuffle)
        start = start.transform(copy.copy) if held else start
        return start.sample_neighbor(world.graph(), world.FANOUTS)

    table, rng = rows(torch.arange(NODES)), np.random.default_rng(0)
    folder = tmp_path_factory.getbasetemp()
    with world.make_store(folder, budget, writable=True) as store:
        plain = pipe()
        loader = fs.DataLoader(pipe().fetch_feature(store, ["feat"]), workers, lookahead)
        pairs = iter(())
        for step in steps:
            ids = np.union1d(rng.choice(NODES, 800), COMMUNITY[::2])
            if step == "update":
                table[ids] += 1
                store["feat"].update(table[ids], ids)
            elif step == "read":
                assert torch.equal(store["feat"].read(ids), table[ids])
            elif step == "resize":
                store.resize(int(rng.integers(2 * TENTH)))
            elif step in ("break", "set_epoch"):
                pairs = iter(())
                if step == "set_epoch":
                    plain.set_epoch(1)
                    loader.set_epoch(1)
            taken = 0
            for expected, batch in itertools.islice(pairs, 3):
                expected.node_features = {"feat": table[expected.input_nodes]}
                assert contents(batch) == contents(expected)
                taken += 1
            if taken < 3:
                pairs = zip(plain, loader, strict=True)
        del pairs
        world.assert_at_rest(store)


def test_the_device_does_not_change_a_batch(store, device):
    expected = epoch(fetched(store, COMMUNITY[:40]))
    store.resize()
    assert epoch(fs.DataLoader(fetched(store, COMMUNITY[:40]).copy_to(device))) == expected


def test_each_iteration_is_the_next_epoch_even_after_a_break(store, run):
    reference = fetched(store, COMMUNITY[:50], shuffle=False)
    epochs = [epoch(reference) for _ in range(3)]
    assert all(a != b for a, b in zip(epochs[0], epochs[1], strict=True))
    batches = run(fetched(store, COMMUNITY[:50], shuffle=False))
    assert contents(next(iter(batches))) == epochs[0][0]
    assert epoch(batches) == epochs[1]
    batches.set_epoch(1)
    first, second = iter(batches), iter(batches)
    assert (epoch(second), epoch(first)) == (epochs[2], epochs[1])


def test_without_a_seed_torchs_generator_decides():
    torch.manual_seed(0)
    first, rebuilt = epoch(world.sampled(seed=None)), epoch(world.sampled(seed=None))
    torch.manual_seed(0)
    assert epoch(world.sampled(seed=None)) == first != rebuilt


def test_a_pickled_loader_goes_on_with_the_next_epoch(store):
    loader = fs.DataLoader(fetched(store))
    world.check(loader)
    assert epoch(pickle.loads(pickle.dumps(loader))) == epoch(loader)


@pytest.mark.parametrize("cpu_cache", [TENTH, "auto"])
def test_kept_batches_and_views_of_them_never_change(store, run, cpu_cache):
    store.resize(cpu_cache)
    batches = run(fetched(store, np.arange(NODES), 2500))  # Large enough for pooled buffers.
    views = [(b.input_nodes[5:].numpy(), b.node_features["feat"][5:, :3]) for b in batches]
    kept = list(batches)
    world.check(batches)
    assert world.check(kept) == 8
    assert all(torch.equal(view, rows(ids)[:, :3]) for ids, view in views)
    batches.set_epoch(1)
    assert epoch(kept) == epoch(batches)


def test_writing_to_a_batch_changes_nothing_else(store, run):
    batches = run(fetched(store, shuffle=False))
    expected = epoch(batches)
    batches.set_epoch(0)
    for batch, wanted in zip(batches, expected, strict=True):
        assert contents(batch) == wanted
        csc = batch.sampled_subgraphs[0].sampled_csc
        tensors = [batch.seeds, batch.labels, batch.input_nodes, batch.edge_ids(0), csc.indices]
        for tensor in (*tensors, batch.node_features["feat"]):
            tensor.fill_(-1)
    batches.set_epoch(0)
    assert epoch(batches) == expected


def test_a_transform_after_the_fetch_sees_the_last_steps_update_once(store, device):
    seen = []

    def note(batch):
        seen.append(batch.node_features["feat"][0, 0].item())
        return batch

    node, value = COMMUNITY[:1], torch.zeros(1, world.WIDTH)
    store["feat"].update(value, node)
    pipe = fetched(store, node.repeat(6), 1).copy_to(device).transform(note)
    for step, _ in enumerate(fs.DataLoader(pipe, num_workers=3), start=1):
        store["feat"].update(value + step, node)
    assert seen == [0, 1, 2, 3, 4, 5]


def test_a_users_own_feature_is_read_again_after_an_update_through_the_store():
    class Constant:
        value = torch.zeros(1)

        def read(self, ids):
            return self.value.expand(len(ids))

        def update(self, value, ids):
            self.value = value

    store = fs.FeatureStore({"feat": Constant()})
    for step, batch in enumerate(fs.DataLoader(fetched(store))):
        assert (batch.node_features["feat"] == step).all()
        store.update("node", None, "feat", torch.tensor([step + 1.0]))
