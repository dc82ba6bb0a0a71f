import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.cache import prefetcher
from tests.support.groups import hosts_of, last_ranks, random_partition
from tests.support.tables import random_ids
from tests.support.training import OPTIMIZERS, ROWS, assert_close, make, rows_of, train, train_torch

pytestmark = pytest.mark.slow

# Ranks, ranks per reader group, ranks per host, and the budget.
TEAMS = [(2, 2, 4, "auto"), (3, 3, 1, "auto"), (4, 4, 2, 9000), (4, 2, 4, 0), (4, 1, 4, "auto")]


def train_on(rank, team, rule, folder):
    size, group_size, host_size, cpu_cache = team
    group = last_ranks(size)
    with hosts_of(host_size):
        if group is None:
            return None
        partition = random_partition(ROWS, group_size, (size, len(rule)))
        options = {"group": group, "partition": partition, "read_group_size": group_size}
        with make(rule, cpu_cache=cpu_cache, directory=folder, **options) as embedding:
            return train(embedding, range(6), group.rank())


@pytest.mark.parametrize("rule", OPTIMIZERS)
@pytest.mark.parametrize("team", TEAMS, ids=str)
def test_training_matches_torch_on_the_averaged_loss(four_ranks, tmp_path, team, rule):
    first, *others = four_ranks.run(train_on, team, rule, tmp_path)[-team[0] :]
    assert_close(first, train_torch(rule, range(6), ranks=team[0]))
    assert all(torch.equal(rows, first) for rows in others)


def train_under_ddp(rank):
    results = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        table = make("sgd", group=dist.group.WORLD)
        ours, optimizers = table, [table.optimizer]
        if not is_ours:
            table, optimizers = torch.nn.Embedding.from_pretrained(rows_of(table), freeze=False), []
        model = torch.nn.Sequential(table, torch.nn.Linear(table.embedding_dim, 1))
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        optimizers.append(torch.optim.SGD(model.parameters(), lr=0.1))
        for ids in random_ids(ROWS, (3, 30), rank):
            ddp(ids).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        results.append(rows_of(table))
        ours.close()
    return results


def test_inside_ddp_it_trains_as_a_dense_embedding_does(four_ranks):
    for ours, dense in four_ranks.run(train_under_ddp):
        assert_close(ours, dense)


def prefetch(rank, folder):
    optimizer, batches = fs.SparseAdam(0.1), list(random_ids(40_000, (5, 50), rank))
    options = {"cpu_cache": "1MiB", "directory": folder, "group": dist.group.WORLD}
    with fs.Embedding(40_000, 16, optimizer, **options) as embedding:
        embedding.assign(torch.ones(40_000, 16))  # Rows that were never written need no read.
        assert len(list(embedding.prefetch(batches, lambda ids: ids))) == 5
        dist.barrier()
        warm = embedding.stats().disk_bytes_read
        dist.barrier()
        for ids in batches:
            embedding(ids).sum().backward()
            optimizer.step()
        return warm, embedding.stats().disk_bytes_read


def test_prefetching_warms_rows_and_state_at_their_owners(four_ranks, tmp_path):
    for warm, trained in four_ranks.run(prefetch, tmp_path):
        assert trained == warm > 0


def prefetch_beside_a_card(rank, folder):
    adopted = {threading.get_ident()}
    card = mock.Mock(adopt_thread=lambda: adopted.add(threading.get_ident()))
    on_the_card = (threading.get_ident() in adopted for _ in range(3))
    with (
        make("sgd", cpu_cache=0, directory=folder, group=dist.group.WORLD) as embedding,
        mock.patch.object(prefetcher, "callers_device", return_value=card),
    ):
        return list(embedding.prefetch(on_the_card, lambda batch: [0]))


def test_prefetched_batches_are_made_on_the_callers_card(four_ranks, tmp_path):
    assert four_ranks.run(prefetch_beside_a_card, tmp_path) == [[True] * 3] * 4


def disagree(rank):
    world = dist.group.WORLD
    with pytest.raises(ValueError, match="disagree about the optimizer"):
        make("adam" if rank else "sgd", group=world)
    with pytest.raises(ValueError, match="gpu_cache needs read_group_size=1"):
        make("sgd", group=world, gpu_cache="1MiB")
    torch.manual_seed(rank)
    with make("sgd", seed=None, group=world, read_group_size=1) as embedding:
        embedding.optimizer.param_groups[0]["lr"] = rank
        with pytest.raises(ValueError, match="disagree about the optimizer's settings"):
            embedding.optimizer.step()
        return rows_of(embedding)


def test_copies_cannot_drift_apart(four_ranks):
    first, *others = four_ranks.run(disagree)
    assert all(torch.equal(rows, first) for rows in others)
