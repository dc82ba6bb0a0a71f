import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.distributed.partition import ReaderGroups

TABLE = torch.arange(400.0).view(100, 4)


@pytest.mark.parametrize(
    ("rows", "capacities", "expected"),
    [
        (10, [1, 1, 1], [4, 3, 3]),
        (100, [30e9, 0, 70e9], [30, 0, 70]),
        (2, [1, 1, 1, 1], [1, 0, 1, 0]),
        (0, [1, 2], [0, 0]),
        (2**60 + 1, [1, 1], [2**59 + 1, 2**59]),
    ],
)
def test_split_by_capacity(rows, capacities, expected):
    assert fs.split_by_capacity(rows, capacities) == expected


@pytest.mark.parametrize("capacities", [[], [0, 0], [1, -1], [1, float("nan")]])
def test_capacities_that_split_nothing_are_refused(capacities):
    with pytest.raises(ValueError, match="capacities"):
        fs.split_by_capacity(10, capacities)


def test_only_the_first_reader_group_has_followers():
    layouts = [ReaderGroups((3, 7), rank, 6) for rank in range(6)]
    assert [list(own.followers) for own in layouts] == [[2, 4], [3, 5], [], [], [], []]
    assert (layouts[3].rows, layouts[3].readers) == (range(3, 10), range(2, 4))


def test_a_partition_needs_a_group():
    with pytest.raises(ValueError, match="group="):
        fs.Feature(TABLE, partition=[100])
    with pytest.raises(TypeError, match="process group"):
        fs.Feature(TABLE, group="world")


def partitions(rank):
    found = []
    for options in (
        {},
        {"partition": torch.tensor([0, 100, 0, 0])},
        {"partition": fs.split_by_capacity, "cpu_cache": 1000 * (rank + 1)},
        {"partition": fs.split_by_capacity, "cpu_cache": [1, 9, 5, 3][rank], "read_group_size": 2},
    ):
        with fs.Feature(TABLE, group=dist.group.WORLD, **options) as feature:
            assert torch.equal(feature.read(), TABLE)
            found.append(feature.partition)
    return found


def test_even_given_and_by_capacity(four_ranks):
    expected = [[25] * 4, [0, 100, 0, 0], [10, 20, 30, 40], [25, 75]]
    assert four_ranks.run(partitions) == [expected] * 4


def failure(rank, everyone, on_rank_2):
    options = {"source": TABLE, **everyone, **(on_rank_2 if rank == 2 else {})}
    try:
        fs.Feature(group=dist.group.WORLD, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("everyone", "on_rank_2", "message"),
    [
        (
            {"partition": [50, 50]},
            {},
            "ValueError: partition has 2 entries, but a reader group has 4",
        ),
        ({"partition": [1, 2, 3, 4]}, {}, "adds up to 10 rows, but the table has 100"),
        ({"partition": [101, -1, 0, 0]}, {}, "negative"),
        ({"partition": [0.25] * 4}, {}, "TypeError: partition must be whole numbers"),
        ({"read_group_size": 3}, {}, "must divide the 4 ranks"),
        ({}, {"partition": [1, 1, 1, 1]}, "adds up to 4 rows"),
        ({}, {"partition": [100, 0, 0, 0]}, "[25, 25, 25, 25] and rank 2 has [100, 0, 0, 0]"),
        ({}, {"read_group_size": 2}, "disagree about read_group_size"),
        ({}, {"source": TABLE[:99]}, "disagree about the shape"),
        ({}, {"source": TABLE.half()}, "disagree about the dtype"),
        ({}, {"writable": True}, "disagree about writable"),
        ({}, {"source": "/no/such.npy"}, "FileNotFoundError"),
        ({}, {"cpu_cache": "plenty"}, "cpu_cache must be"),
        ({}, {"device": "gpu"}, "device string: gpu"),
    ],
)
def test_every_rank_raises_the_same_error(four_ranks, everyone, on_rank_2, message):
    (raised,) = set(four_ranks.run(failure, everyone, on_rank_2))
    assert message in raised
