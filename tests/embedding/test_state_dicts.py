"""State dicts carry the rows and the optimizer's state, or refuse to be saved."""

import copy
import io

import psutil
import pytest
import torch
import torch.distributed as dist

import featstore as fs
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

everywhere = pytest.mark.parametrize("cpu_cache", ["auto", 5000], ids=["in memory", "on disk"])


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def states_of(table):
    return {"model": table.state_dict(), "optimizer": table.optimizer.state_dict()}


def restore(table, states):
    table.load_state_dict(states["model"])
    table.optimizer.load_state_dict(states["optimizer"])


@everywhere
@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_state_dicts_go_to_torchs_embedding_and_back(rule, cpu_cache):
    train(ours := make(rule, cpu_cache=cpu_cache), range(2))
    theirs = torch.nn.Embedding(ROWS, WIDTH, sparse=True)
    theirs.optimizer = OPTIMIZERS[rule][1](theirs.parameters(), lr=1)
    states = saved(states_of(ours))
    states["optimizer"]["param_groups"][0] = {
        **theirs.optimizer.defaults,
        **states["optimizer"]["param_groups"][0],
    }
    restore(theirs, states)
    with torch.sparse.check_sparse_tensor_invariants():
        train(theirs, range(2, 5))
    restore(resumed := make(rule, seed=1, cpu_cache=cpu_cache), states_of(theirs))
    assert_close(train(resumed, range(5, 7)), train_torch(rule, range(7)))


@pytest.mark.parametrize(("cpu_cache", "gpu_cache"), [(0, "auto"), ("auto", 10_000), (0, 10_000)])
def test_state_dicts_of_a_table_on_a_gpu(gpu, cpu_cache, gpu_cache):
    with make("adam", device=gpu, cpu_cache=cpu_cache, gpu_cache=gpu_cache) as table:
        train(table, [0])
        states = copy.deepcopy(states_of(table))
        expected = train(table, [1])
        restore(table, states)
        assert torch.equal(train(table, [1]), expected)
        table.state_dict()["weight"].zero_()
        assert not rows_of(table).any()


@everywhere
def test_a_frozen_table_is_in_its_state_dict(cpu_cache):
    first, second = (fs.Embedding(ROWS, WIDTH, None, cpu_cache=cpu_cache) for _ in range(2))
    assert not list(first.parameters())
    second.load_state_dict(first.state_dict())
    assert torch.equal(rows_of(second), rows_of(first))


@everywhere
def test_a_state_dict_outlives_its_embedding(cpu_cache):
    with make("sgd", cpu_cache=cpu_cache) as table:
        state, rows = table.state_dict(), train(table, range(2))
    assert torch.equal(saved(state)["weight"], rows)


def test_a_large_table_is_saved_and_loaded_through_files(tmp_path):
    def private_bytes():
        return (memory := psutil.Process().memory_info()).rss - memory.shared

    table = fs.Embedding(100_000, 256, None, cpu_cache="4MiB")
    before, rows = private_bytes(), table([0, 99_999])
    state = copy.deepcopy(table.state_dict())
    torch.save(state, path := str(tmp_path / "model.pt"))
    other = fs.Embedding(100_000, 256, None, cpu_cache="4MiB")
    other.load_state_dict(loaded := torch.load(path, mmap=True))
    assert private_bytes() - before < loaded["weight"].nbytes * 2 // 3
    assert torch.equal(other([0, 99_999]), rows)


def model_of(rule, **options):
    return torch.nn.ModuleDict({"table": make(rule, **options), "head": torch.nn.Linear(2, 2)})


def save_with_extra(rank, folder, **options):
    model, resumed = model_of("adam", **options), model_of("adam", seed=1, **options)
    with model.table as table, resumed.table as other:
        rows = train(table, range(2), rank)
        table.save(folder, {"model": model.state_dict(), "sparse": table.optimizer.state_dict()})
        (extra,) = folder.glob("*/extra.pt")
        assert extra.stat().st_size < rows.nbytes / 4
        with pytest.raises(RuntimeError, match=r"restore them from that one with load\(\)"):
            resumed.load_state_dict(torch.load(extra)["model"])
        states = other.load(folder)
        resumed.load_state_dict(states["model"])
        other.optimizer.load_state_dict(states["sparse"])
        assert rank or torch.equal(resumed.head.weight, model.head.weight)  # It is the first's.
        assert torch.equal(train(other, [4], rank), train(table, [4], rank))


@everywhere
def test_a_checkpoint_has_its_rows_once(tmp_path, cpu_cache):
    save_with_extra(0, tmp_path / "checkpoint", cpu_cache=cpu_cache)


@everywhere
def test_a_checkpoints_extra_has_the_rows_of_other_tables(tmp_path, cpu_cache):
    models = [
        torch.nn.ModuleList(make("sgd", seed=None, cpu_cache=cpu_cache) for _ in range(2))
        for _ in range(2)
    ]
    models[0][0].save(tmp_path / "first", models[0].state_dict())
    models[1].load_state_dict(models[1][0].load(tmp_path / "first"))
    assert_close(*([rows_of(table) for table in model] for model in models))


@everywhere
def test_a_reference_fits_only_the_checkpoint_that_it_was_saved_with(tmp_path, cpu_cache):
    table = fs.Embedding(ROWS, WIDTH, None, cpu_cache=cpu_cache)
    table.save(tmp_path / "first", table.state_dict())
    state = table.load(tmp_path / "first")
    table.assign(torch.ones(ROWS, WIDTH))
    table.save(tmp_path / "second")
    with pytest.raises(RuntimeError, match="holds no rows"):
        table.load_state_dict(state)


def test_an_edit_that_the_table_would_miss_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        make("sgd", cpu_cache=0).state_dict()["weight"].numpy()[0] = 1


def test_a_feature_on_the_weight_follows_training(gpu):
    feature = fs.Feature((table := make("sgd")).state_dict()["weight"], device=gpu)
    feature.read([0])
    rows = train(table, [0])
    assert torch.equal(feature.read().cpu(), rows)


def test_the_state_dicts_in_a_checkpoint_of_release_0_2_0(tmp_path):
    train(table := make("adam"), range(2))
    group = {"lr": 0.05, "betas": (0.8, 0.99), "eps": 1e-8, "params": [0]}
    old = {"model": {"_extra_state": torch.tensor(2)}}
    old["optimizer"] = {"state": {}, "param_groups": [group]}
    table.save(tmp_path / "checkpoint", old)
    restore(resumed := make("adam", seed=1), resumed.load(tmp_path / "checkpoint"))
    assert_close(train(resumed, range(2, 5)), train_torch("adam", range(5)))
    with pytest.raises(RuntimeError, match="holds no rows"):
        fs.Embedding(ROWS, WIDTH, None).load_state_dict({"_extra_state": torch.tensor(0)})


def test_state_dicts_that_do_not_fit_change_nothing():
    rows = train(table := make("adam"), range(2))
    for state, message in [
        ({}, "Missing key.*weight"),
        ({"weight": torch.ones(3, WIDTH)}, r"shape \(3, 12\), not \(500, 12\)"),
        ({"weight": rows, "bias": rows}, "Unexpected key.*bias"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            table.load_state_dict(state)
    fresh, smaller = torch.optim.SparseAdam([rows]), fs.Embedding(3, WIDTH, fs.SparseAdam())
    for other, message in [
        (make("adagrad").optimizer, "betas"),
        (torch.optim.AdamW([rows]), "weight_decay"),
        (fresh, "needs the state"),
        (smaller.optimizer, "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            table.optimizer.load_state_dict(other.state_dict())
    assert_close(train(table, [2]), train_torch("adam", range(3)))


def use_state_dicts_across_ranks(rank, folder):
    world = dist.group.WORLD
    save_with_extra(rank, folder / "checkpoint", group=world)
    with make("adam", group=world) as table, make("sgd", group=world) as other:
        for state in states_of(table).values():
            for keep in (saved, copy.deepcopy):
                with pytest.raises(RuntimeError, match=r"embedding's save\(path"):
                    keep(state)
        with pytest.raises(RuntimeError, match="save the others first"):
            table.save(folder / "table", other.state_dict())
        other.save(folder / "other")
        table.save(folder / "table", other.state_dict())

        with make("adam", group=world, read_group_size=1, seed=1) as whole:
            train(whole, range(2), rank)
            restore(table, saved(states_of(whole)))
            assert_close(train(table, [4], rank), train(whole, [4], rank))


@pytest.mark.slow
def test_state_dicts_across_ranks(four_ranks, tmp_path):
    four_ranks.run(use_state_dicts_across_ranks, tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@everywhere
def test_lightning_clips_saves_and_resumes(tmp_path, cpu_cache):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.table = make("adam", seed=seed, cpu_cache=cpu_cache)

        def training_step(self, ids):
            return self.table(ids).sin().sum()

        def configure_optimizers(self):
            return self.table.optimizer

    def fit(model, epochs, **options):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, gradient_clip_val=1, **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.arange(60), 20), **options)
        return trainer

    fit(Model(0), 1).save_checkpoint(path := tmp_path / "model.ckpt")
    fit(resumed := Model(1), 2, ckpt_path=path)
    fit(straight := Model(0), 2)
    assert resumed.table.steps == 6
    assert torch.equal(rows_of(resumed.table), rows_of(straight.table))
