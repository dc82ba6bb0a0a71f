import itertools

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.pipeline.world import COMMUNITY, NODES, OUTSIDERS, TENTH, counting, rows


@pytest.fixture
def store(tmp_path):
    with world.make_store(tmp_path, gpu_cache=TENTH // 10, writable=True) as store:
        yield store
        world.assert_at_rest(store)


@pytest.fixture(scope="module")
def batches():
    return [batch.input_nodes for batch in world.sampled(batch_size=4)]


def itself(ids):
    return ids


def read_all(store, batches):
    count = 0
    for ids in batches:
        assert torch.equal(store["feat"].read(ids).cpu(), rows(ids))
        count += 1
    return count


@pytest.mark.parametrize("budget", [0, TENTH, "auto"])
@pytest.mark.parametrize("lookahead", [0, 1, 64])
@pytest.mark.parametrize("count", [0, 1, 100])
def test_it_yields_the_very_batches_in_order(store, batches, budget, lookahead, count):
    store.resize(budget)
    yielded = store.prefetch(iter(batches[:count]), itself, lookahead=lookahead)
    assert list(map(id, yielded)) == list(map(id, batches[:count]))


def test_reads_wait_for_nothing_and_requests_are_fewer(store, batches):
    with counting(store) as plain:
        read_all(store, batches)
    store.resize()
    with counting(store) as planned:
        read_all(store, store.prefetch(batches, itself))
    assert planned.waited == 0
    assert planned.requests < plain.requests / 2


def test_with_a_gpu(store, batches, gpu):
    store["feat"].device = torch.device(gpu)
    assert read_all(store, store.prefetch(batches[:6], itself)) == 6
    assert store.stats().disk.hits == 0
    assert store.stats().gpu.hits > 0


@pytest.mark.parametrize("lookahead", [2, 16])
def test_an_endless_iterable_is_held_to_its_window_and_can_be_left(store, batches, lookahead):
    pulled = []
    endless = (pulled.append(1) or ids for ids in itertools.cycle(batches))
    for step, _ in enumerate(store.prefetch(endless, itself, lookahead=lookahead)):
        assert len(pulled) - step <= max(lookahead, 8) + 5  # The window, and the swept groups.
        if step == 150:
            break
    assert not world.background_threads()


@pytest.mark.parametrize("good", [0, 30])
@pytest.mark.parametrize("failing", ["the iterable", "ids"])
@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
def test_an_error_is_raised_in_its_turn(store, batches, good, failing, error):
    def fail(ids):
        if ids is batches[good]:
            raise error
        return ids

    yielded = (
        store.prefetch(batches, fail)
        if failing == "ids"
        else store.prefetch((fail(ids) for ids in batches), itself)
    )
    assert read_all(store, itertools.islice(yielded, good)) == good
    with pytest.raises(RuntimeError if error is StopIteration else error):
        next(yielded)


def test_ids_out_of_range_are_left_for_the_read_to_name(store):
    yielded = store.prefetch([[1, 2], [-1, NODES, 2**40], []], itself)
    assert read_all(store, itertools.islice(yielded, 1)) == 1
    with pytest.raises(IndexError, match="id -1"):
        store["feat"].read(next(yielded))
    assert list(yielded) == [[]]


def test_updates_reach_rows_that_were_read_ahead(store, batches):
    table = rows(range(NODES))
    for ids, following in zip(store.prefetch(batches, itself), batches[1:], strict=False):
        assert torch.equal(store["feat"].read(ids), table[ids])
        table[following] += 1
        store["feat"].update(table[following], following)


def test_typed_ids_and_chosen_keys(tmp_path, batches):
    path = world.write_table(tmp_path / "feat.npy")
    keys = [("node", kind, "feat") for kind in ("a", "b", "absent", "unread")]
    store = fs.FeatureStore(dict.fromkeys(keys, path), 3 * TENTH)
    typed = [{"a": ids, "b": NODES - 1 - ids, "unread": ids} for ids in batches]
    for batch in store.prefetch(typed, itself, keys[:3]):
        for kind in "ab":
            assert torch.equal(store.read("node", kind, "feat", batch[kind]), rows(batch[kind]))
    assert store.stats().disk.hits == 0
    assert store[keys[3]].stats().disk_requests == 0


def test_a_sequential_pass_that_comes_first_does_not_fix_the_hot_rows(store):
    read_all(store, store.prefetch(torch.arange(NODES).split(200), itself))
    world.check(fs.DataLoader(world.fetched(store)))
    world.check(fs.DataLoader(world.fetched(store, OUTSIDERS[:400], shuffle=False)))
    assert world.share_cached(store["feat"], COMMUNITY) > 0.95


def test_a_negative_window_is_refused(store):
    with pytest.raises(ValueError, match="lookahead"):
        list(store.prefetch([np.arange(3)], itself, lookahead=-1))
