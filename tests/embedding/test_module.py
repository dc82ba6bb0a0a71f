import numpy as np
import pytest
import torch

import featstore as fs
from featstore.runtime import registry
from tests.support.tables import random_ids, stored
from tests.support.training import (
    OPTIMIZERS,
    ROWS,
    WIDTH,
    assert_close,
    make,
    rows_of,
    train,
    train_torch,
)


@pytest.mark.parametrize("cpu_cache", ["auto", 10_000, 0])
@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_training_matches_torch(rule, cpu_cache, working_files):
    with make(rule, cpu_cache=cpu_cache) as embedding:
        assert_close(train(embedding, range(12)), train_torch(rule, range(12)))
        stats = embedding.stats()
        assert bool(stats.disk_bytes_read) == (cpu_cache != "auto")
        assert cpu_cache == "auto" or stats.cpu.memory_bytes <= cpu_cache
        assert embedding.steps == 11
        assert not list(working_files.glob("*"))


@pytest.mark.parametrize(
    ("rule", "cpu_cache", "gpu_cache"),
    [
        ("adam", "auto", "auto"),
        ("sgd", "auto", "auto"),
        ("adagrad", "auto", 10_000),
        ("adam", 10_000, 10_000),
        ("adam", "auto", 0),
    ],
)
def test_training_on_a_gpu_matches_torch(gpu, rule, cpu_cache, gpu_cache):
    with make(rule, device=gpu, cpu_cache=cpu_cache, gpu_cache=gpu_cache) as embedding:
        assert_close(train(embedding, range(3)), train_torch(rule, range(3)))
        stats = embedding.stats()
        assert bool(stats.gpu.memory_bytes) == bool(gpu_cache)
        assert gpu_cache == "auto" or stats.gpu.memory_bytes <= gpu_cache


def test_rows_start_normal_and_follow_the_seed():
    rows = rows_of(fs.Embedding(5000, 100, None, std=0.5, seed=1))
    assert (rows.mean(), rows.std()) == pytest.approx((0, 0.5), abs=0.005)
    assert len(rows[:, 0].unique()) > 4990
    torch.manual_seed(0)
    first, second = (rows_of(fs.Embedding(4, 4, None)) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(rows_of(fs.Embedding(4, 4, None)), first)
    assert not torch.equal(first, second)


def test_gradients_are_those_of_the_lookup_whatever_happens_later():
    optimizer = fs.SparseSGD(lr=1)
    one, other = (fs.Embedding(4, 2, optimizer, std=0) for _ in range(2))
    ids = torch.tensor([1, 1, 3])
    rows = one(ids)
    ids.zero_()
    (rows.add_(1).sum() + other(2).sum() + other([]).sum()).backward()
    one([0])  # Never differentiated.
    optimizer.step()
    optimizer.step()
    one([0]).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    assert rows_of(one)[:, 0].tolist() == [0, -2, 0, -1]
    assert rows_of(other)[:, 0].tolist() == [0, 0, -1, 0]


def test_requires_grad_pauses_training():
    embedding = fs.Embedding(1, 1, fs.SparseSGD(lr=1), std=0)
    assert not embedding.requires_grad_(False)([0]).requires_grad
    embedding.requires_grad_()([0]).sum().backward()
    embedding.optimizer.step()
    assert rows_of(embedding).item() == -1


def test_a_torch_scheduler_drives_the_learning_rate():
    optimizer = fs.SparseSGD(lr=1)
    embedding = fs.Embedding(1, 1, optimizer, std=0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        embedding([0]).sum().backward()
        optimizer.step()
        scheduler.step()
    assert rows_of(embedding).item() == -1.75


def test_prefetching_warms_rows_and_never_makes_them_stale():
    batches = list(random_ids(20_000, (30, 100)))

    def run(prefetch):
        optimizer = fs.SparseAdam(0.1)
        with fs.Embedding(20_000, 16, optimizer, seed=0, cpu_cache="1MiB") as embedding:
            for ids in embedding.prefetch(batches, lambda ids: ids) if prefetch else batches:
                embedding(ids).square().sum().backward()
                optimizer.step()
            return embedding.stats().hit_rates["disk"], rows_of(embedding)

    (cold, expected), (warm, rows) = run(False), run(True)
    assert torch.equal(rows, expected)
    assert warm < 0.05 < 0.5 < cold


@pytest.mark.parametrize("cpu_cache", ["auto", 0])
def test_assign_takes_any_float_table_and_restarts_the_optimizer(tmp_path, cpu_cache):
    start = rows_of(make("adagrad"))
    with make("adagrad", seed=5, cpu_cache=cpu_cache) as embedding:
        train(embedding, range(2))
        embedding.assign([stored(start[:100].double(), tmp_path), start[100:].double()])
        assert_close(train(embedding, range(3)), train_torch("adagrad", range(3)))
        for wrong in (start[1:], np.zeros((ROWS, WIDTH), np.int32)):
            with pytest.raises(ValueError, match=r"floats of shape \(500, 12\)"):
                embedding.assign(wrong)


def test_monitors_see_one_table_with_its_state():
    before = registry.features.alive()
    embedding = make("adam")
    assert [table for table in registry.features.alive() if table not in before] == [embedding]
    assert embedding.stats().cpu.memory_bytes == 3 * ROWS * WIDTH * 4


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: make("sgd")([ROWS]), IndexError, "id 500"),
        (lambda: make("sgd")([-1]), IndexError, "id -1"),
        (lambda: make("sgd")([0.5]), TypeError, "integers"),
        (lambda: make("sgd", std=-1), ValueError, "std"),
        (lambda: make("sgd", gpu_cache="1GiB"), ValueError, "needs a device"),
        (lambda: make("sgd", partition=[1, 499]), ValueError, "2 entries"),
        (lambda: fs.Embedding(5, 0, None), ValueError, "width 0"),
        (lambda: fs.Embedding(5, 2, "adam"), TypeError, "fs.SparseAdam"),
        (lambda: fs.Embedding(5, 2, None).step(), RuntimeError, "frozen"),
        (lambda: fs.SparseAdam(make("sgd").parameters()), TypeError, "given to the embedding"),
        (lambda: fs.SparseAdam(betas=(0.9, 1)), ValueError, "betas"),
        (lambda: fs.SparseSGD(lr=-1), ValueError, "lr"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_a_closed_embedding_says_so():
    with make("sgd") as embedding:
        pass
    embedding.optimizer.step()
    with pytest.raises(ValueError, match="closed"):
        embedding([0])
