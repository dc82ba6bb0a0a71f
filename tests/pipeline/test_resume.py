import itertools
import json

import pytest
import torch

import featstore as fs
from featstore.pipeline.epochs import Epochs, RankSplit
from featstore.pipeline.pipe import Pipe
from tests.pipeline import world
from tests.support.ranks import run_ranks


def epochs(loader, count):
    return [world.contents(batch) for _ in range(count) for batch in loader]


@pytest.mark.parametrize("stop", [0, 1, 39, 40, 57])
def test_a_new_loader_goes_on_where_the_state_was_taken(run, store, stop):
    expected = epochs(run(world.fetched(store)), 3)
    first = run(world.fetched(store))
    batches = (batch for _ in range(3) for batch in first)
    assert len(list(itertools.islice(batches, stop))) == stop
    state = json.loads(json.dumps(first.state_dict()))
    batches.close()

    second = run(world.fetched(store, seed=None))
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert epochs(second, 3 - stop // 40) == expected[stop:]


def test_naming_the_saved_epoch_keeps_the_place_and_another_does_not(run):
    loader = run(world.sampled())
    state = {**loader.state_dict(), "epoch": 2, "batch": 30}
    for epoch, length in [(2, 10), (3, 40)]:
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert len(list(loader)) == length


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (world.sampler(batch_size=5).state_dict(), "batch_size=5"),
        (world.sampler(range(9)).state_dict(), "items=9"),
        (world.sampler(shuffle=False).state_dict(), "shuffle=False"),
        ({**world.sampler().state_dict(), "batch": 40}, "batch 40"),
        ({}, "lacks"),
    ],
)
def test_another_loaders_state_is_refused_and_changes_nothing(state, message):
    pipe = world.sampler(seed=5)
    with pytest.raises(ValueError, match=message):
        pipe.load_state_dict(state)
    assert pipe.state_dict() == world.sampler(seed=5).state_dict()


def dealt(items, rank, ranks=4, seed=0):
    return Pipe(Epochs(fs.ItemSet(items), 2, True, False, seed, RankSplit(rank, ranks)))


def seeds_of(batches):
    return [batch.seeds.tolist() for batch in batches]


@pytest.mark.parametrize(("items", "steps"), [(19, 1), (19, 2), (16, 1), (3, 0)])
def test_ranks_in_step_have_one_state_though_their_lengths_differ(run, items, steps):
    states = []
    for rank in range(4):
        first, second = run(dealt(items, rank)), run(dealt(items, rank, seed=1))
        list(first)
        assert (first.state_dict()["epoch"], first.state_dict()["batch"]) == (1, 0)
        batches = iter(first)
        assert len(list(itertools.islice(batches, steps))) == steps
        states.append(first.state_dict())
        second.load_state_dict(states[0])
        assert seeds_of(second) == seeds_of(batches)
        assert seeds_of(second) == seeds_of(first)
    assert states == states[:1] * 4


def test_the_state_of_another_number_of_ranks_is_refused():
    assert len(dealt(10, 0, ranks=3)) == len(dealt(10, 0, ranks=4))
    with pytest.raises(ValueError, match="ranks=3"):
        dealt(10, 0, ranks=4).load_state_dict(dealt(10, 0, ranks=3).state_dict())


def after_one_batch(items):
    pipe = fs.ItemSampler(items, 2, seed=0)
    next(iter(pipe))
    return pipe.state_dict()


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("other", [torch.arange(1, 7), torch.arange(6).flip(0)])
def test_a_place_within_an_epoch_of_other_seeds_is_refused(run, other, typed):
    def items(seeds):
        return fs.HeteroItemSet({"paper": fs.ItemSet(seeds)}) if typed else fs.ItemSet(seeds)

    state, loader = after_one_batch(items(6)), run(fs.ItemSampler(items(other), 2))
    with pytest.raises(ValueError, match="other seeds"):
        loader.load_state_dict(state)
    loader.load_state_dict({**state, "batch": 0})
    assert len(list(loader)) == 3


def test_the_same_seeds_may_have_another_dtype_and_other_labels():
    pipe = fs.ItemSampler(fs.ItemSet((torch.arange(6).int(), torch.ones(6))), 2)
    pipe.load_state_dict(after_one_batch(fs.ItemSet(6)))
    assert seeds_of(pipe) == [[2, 3], [4, 5]]


def test_seeds_that_are_edited_between_epochs_are_saved_as_they_are():
    pipe = fs.ItemSampler(fs.ItemSet(seeds := torch.arange(6)), 2, seed=0)
    pipe.state_dict()
    seeds += 1
    next(iter(pipe))
    assert pipe.state_dict() == after_one_batch(fs.ItemSet(range(1, 7)))


def test_a_state_without_a_checksum_loads():
    pipe = fs.ItemSampler(fs.ItemSet(6), 2)
    sizes = {"items": 6, "batch_size": 2, "ranks": 1, "batches": 3, "shuffle": False}
    pipe.load_state_dict({"seed": 0, "epoch": 1, "batch": 2, **sizes})
    assert seeds_of(pipe) == [[4, 5]]


def resume_own_seeds_from_the_first_ranks_state(rank):
    items = fs.ItemSet(torch.arange(12).chunk(2)[rank])
    states = [after_one_batch(items)]
    torch.distributed.broadcast_object_list(states)
    pipe = fs.ItemSampler(items, 2)
    pipe.load_state_dict(states[0])
    return seeds_of(pipe)


@pytest.mark.slow
def test_ranks_that_split_their_own_seeds_may_share_one_state():
    rests = run_ranks(resume_own_seeds_from_the_first_ranks_state, 2)
    assert rests == [[[2, 3], [4, 5]], [[8, 9], [10, 11]]]
