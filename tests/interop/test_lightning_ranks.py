"""Loaders under Lightning's DDP, on two real ranks."""

import os
from collections import defaultdict

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.support.ranks import Team

lightning = pytest.importorskip("lightning")
pytest.importorskip("torch_geometric")
from torch_geometric.data import Data  # noqa: E402
from torch_geometric.loader import NodeLoader  # noqa: E402

from featstore.interop.pyg import NeighborLoader, NeighborSampler  # noqa: E402

pytestmark = pytest.mark.slow
SEEDS = list(range(17))  # Five batches of four, which two ranks cannot take in turn.


def data():
    edges = torch.from_numpy(np.random.default_rng(0).integers(20, size=(2, 200)))
    return Data(x=fs.Feature(world.rows(range(20))), edge_index=edges)


def neighbor_loader(seeds=SEEDS, **options):
    return NeighborLoader(data(), [2], seeds, batch_size=4, **options)


def pygs_loader(seeds=SEEDS, **options):
    given = data()
    return NodeLoader(given, NeighborSampler(given, [2]), seeds, batch_size=4, **options)


def pipe(seeds=SEEDS, start=fs.ItemSampler, **options):
    return start(fs.ItemSet(seeds), 4, **options).sample_neighbor(fs.Graph.from_pyg(data()), [2])


def data_loader(seeds=SEEDS, **options):
    return fs.DataLoader(pipe(seeds, **options))


class Yielding(fs.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def subclass(seeds=SEEDS, **options):
    return Yielding(pipe(seeds, **options))


def describe(batch):
    """A batch's seeds, and all its nodes."""
    if isinstance(batch, fs.MiniBatch):
        return batch.seeds.tolist(), batch.input_nodes.tolist()
    assert torch.equal(batch.x, world.rows(batch.n_id))
    return batch.n_id[: batch.batch_size].tolist(), batch.n_id.tolist()


def seeds_in(*ranks):
    return [seed for batches in ranks for seeds, _ in batches for seed in seeds]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.zeros(()))
        self.seen = defaultdict(list)

    def training_step(self, batch):
        self.seen[self.current_epoch].append(describe(batch))
        return self.scale * 1  # Its gradient is reduced, so ranks that are out of step hang.

    def validation_step(self, batch):
        self.seen["val", self.current_epoch].append(describe(batch))

    def predict_step(self, batch):
        return describe(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(devices=2, max_epochs=2, callbacks=(), **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=max_epochs,
        num_sanity_val_steps=0,
        logger=False,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def on_rank(rank, function, *args):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # The group exists already.
    torch.manual_seed(rank)  # So that each rank's loaders draw another seed.
    return function(rank, *args)


@pytest.fixture(scope="module")
def ranks():
    team = Team(2, timeout=180)
    yield lambda *call: team.run(on_rank, *call)
    team.stop()


def fit(rank, make, options):
    model, loaders = Model(), (make(shuffle=True), make())
    trainer(**options).fit(model, *loaders)
    return dict(model.seen), seeds_in(map(describe, loaders[1]))


@pytest.mark.parametrize("make", [neighbor_loader, data_loader, pipe, subclass])
def test_each_rank_trains_and_validates_on_its_share(ranks, make):
    (first, afterwards), (second, _) = ranks(fit, make, {})
    for epoch in (0, 1, ("val", 0), ("val", 1)):
        assert [len(seeds) for seeds, _ in first[epoch] + second[epoch]] == [4, 4, 1] * 2
        assert set(seeds_in(first[epoch], second[epoch])) == set(SEEDS)
    assert set(seeds_in(first[0])) != set(seeds_in(first[1]))
    assert afterwards == SEEDS


def evaluate(rank, make, options):
    model = Model()
    trainer().validate(model, make(**options), verbose=False)
    predicted = trainer().predict(model, make()) if not options else []
    return [[seeds for seeds, _ in batches] for batches in (model.seen["val", 0], predicted)]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"seeds": [5]}])
def test_the_shares_are_those_of_pygs_loader(ranks, options):
    assert ranks(evaluate, neighbor_loader, options) == ranks(evaluate, pygs_loader, options)


def test_use_distributed_sampler_false_splits_nothing(ranks):
    for seen, _ in ranks(fit, neighbor_loader, {"use_distributed_sampler": False}):
        assert sorted(seeds_in(seen[0])) == seeds_in(seen["val", 0]) == SEEDS


def own_half(**options):
    return neighbor_loader(SEEDS[:16][torch.distributed.get_rank() :: 2], **options)


def dealt(**options):
    return data_loader(SEEDS[:16], start=fs.DistributedItemSampler, **options)


@pytest.mark.parametrize("make", [own_half, dealt])
def test_seeds_that_are_split_already_are_not_split_again(ranks, make):
    (first, _), (second, _) = ranks(fit, make, {})
    assert sorted(seeds_in(first[0], second[0])) == SEEDS[:16]


def with_a_split_sampler(**options):
    return neighbor_loader(sampler=torch.utils.data.DistributedSampler(range(16)))


def with_a_batch_sampler(**options):
    return NeighborLoader(data(), [2], batch_sampler=torch.arange(16).view(4, 4).tolist())


@pytest.mark.parametrize("make", [with_a_split_sampler, with_a_batch_sampler])
def test_the_seeds_that_a_sampler_chooses_are_split_once(ranks, make):
    (first, _), (second, _) = ranks(fit, make, {})
    assert sorted(seeds_in(first[1], second[1])) == SEEDS[:16]


def fit_in_another_order(rank):
    with pytest.raises(ValueError, match="different orders"):
        trainer().fit(Model(), neighbor_loader(torch.randperm(17)))


def test_the_same_seeds_in_different_orders_are_refused(ranks):
    ranks(fit_in_another_order)


class Reloading(Model):
    def train_dataloader(self):
        return neighbor_loader(shuffle=True, seed=0)

    def on_train_epoch_end(self):
        if self.global_rank == 0:  # No other rank takes part, and it must get every seed.
            assert seeds_in(map(describe, neighbor_loader())) == SEEDS


class NamingEpochs(Reloading):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.set_epoch(self.current_epoch)


def three_ways_through_the_epochs(rank):
    models, later = [Reloading(), NamingEpochs(), Model()], neighbor_loader(shuffle=True, seed=0)
    trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(models[0])
    trainer(max_epochs=3).fit(models[1])
    later.set_epoch(2)
    trainer(max_epochs=1).fit(models[2], later)
    return [dict(model.seen) for model in models]


def test_reloading_and_set_epoch_give_each_epoch_its_own_order(ranks):
    for reloaded, named, later in ranks(three_ways_through_the_epochs):
        assert len({tuple(seeds_in(batches)) for batches in reloaded.values()}) == 3
        assert reloaded[0] == named[0] != named[1] != named[2] == later[0]


def train(rank, folder, step=None, devices=2, limit=1.0):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    model, loader = Model(), neighbor_loader(shuffle=True, seed=step)
    checkpoint = step and folder / f"step={step}.ckpt"
    fitting = trainer(devices, callbacks=[] if step else [saver], limit_train_batches=limit)
    fitting.fit(model, loader, ckpt_path=checkpoint)
    return [batch for batches in model.seen.values() for batch in batches]


def test_resuming(ranks, tmp_path):
    whole = ranks(train, tmp_path)
    for step in (1, 3, 5):
        assert ranks(train, tmp_path, step) == [batches[step:] for batches in whole]
    with pytest.raises(ValueError, match="from the end of an epoch"):
        train(0, tmp_path, 1, devices=1)


@pytest.mark.parametrize("limit", [2, 0.7])
def test_resuming_with_limit_train_batches(ranks, tmp_path, limit):
    whole = ranks(train, tmp_path, None, 2, limit)
    for step in (1, 2):
        assert ranks(train, tmp_path, step, 2, limit) == [batches[step:] for batches in whole]
    whole = train(0, tmp_path / "alone", None, 1, limit)
    step = len(whole) // 2
    assert train(0, tmp_path / "alone", step, 1, limit) == whole[step:]


def train_one_epoch_more(rank, folder, devices):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    saved, model = sorted(folder.glob("*.ckpt")), Model()
    fitting = trainer(devices, len(saved) + 1, [saver])
    fitting.fit(model, neighbor_loader(shuffle=True), ckpt_path=saved[-1] if saved else None)
    return model.seen[len(saved)]


def test_the_number_of_ranks_may_change_between_epochs(ranks, tmp_path):
    assert set(seeds_in(*ranks(train_one_epoch_more, tmp_path, 2))) == set(SEEDS)
    assert sorted(seeds_in(train_one_epoch_more(0, tmp_path, 1))) == SEEDS
    assert set(seeds_in(*ranks(train_one_epoch_more, tmp_path, 2))) == set(SEEDS)


@pytest.mark.parametrize("step", [2, 4, 5])
def test_a_checkpoint_from_before_loaders_were_split_resumes(ranks, tmp_path, step):
    train(0, tmp_path, devices=1)
    checkpoint = torch.load(path := tmp_path / f"step={step}.ckpt")
    (state,) = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    del state["checksum"], state["owner"], state["by_item"]
    torch.save(checkpoint, path)
    first, second = ranks(train, tmp_path, step)
    assert len(first) == len(second)
    assert set(seeds_in(first[-3:], second[-3:])) == set(SEEDS)


def iterate(rank):
    return seeds_in(map(describe, neighbor_loader()))


def test_without_lightning_nothing_is_split(ranks):
    assert ranks(iterate) == [SEEDS, SEEDS]


@pytest.mark.parametrize("make", [neighbor_loader, pipe])
def test_on_one_process_the_trainer_gets_the_epoch_that_was_next(make):
    first, second, model = make(shuffle=True), make(shuffle=True), Model()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    trainer(devices=1, max_epochs=1).fit(model, second)
    assert model.seen[0] == list(map(describe, batches))
