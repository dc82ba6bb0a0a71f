"""Batches in `torch.compile` and in Lightning."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import featstore as fs
from tests.pipeline import world

pytestmark = pytest.mark.slow


def mean_of_neighbours(batch):
    x = batch.node_features["feat"]
    for layer in batch.sampled_subgraphs:
        (sources, own), (src, dst), _ = layer.to_pyg(x)
        x = own.index_add(0, dst, sources[src]) / 4
    return x.sum(1) + batch.labels


def test_a_compiled_step_takes_batches_of_any_size_without_compiling_again(tmp_path):
    counter = CompileCounter()
    step = torch.compile(mean_of_neighbours, backend=counter, fullgraph=True, dynamic=True)
    sizes = set()
    with world.make_store(tmp_path) as store:
        for batch in fs.DataLoader(world.fetched(store, batch_size=12)):
            torch.testing.assert_close(step(batch), mean_of_neighbours(batch))
            sizes.add(len(batch.input_nodes))
    assert len(sizes) > 10
    assert counter.frame_count <= 2  # Sizes that are equal by chance may be taken for one.


@pytest.mark.parametrize("stop", [15, 40, 55])
def test_lightning_trains_validates_and_resumes(tmp_path, stop):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            seen.append(world.contents(batch))
            return self.scale * mean_of_neighbours(batch).mean()

        def validation_step(self, batch):
            self.log("rows", float(world.check([batch])))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-9)

    def fit(store, seed, checkpoint=None, callbacks=()):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            logger=False,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loaders = [fs.DataLoader(world.fetched(store, seed=seed)) for _ in range(2)]
        trainer.fit(Model(), *loaders, ckpt_path=checkpoint)
        assert trainer.callback_metrics["rows"] == 1

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1
    )
    with world.make_store(tmp_path) as store:
        fit(store, 0, callbacks=[saver])
        assert len(seen) == 80
        fit(store, 1, tmp_path / f"step={stop}.ckpt")
    assert len(seen) == 160 - stop
    assert seen[80:] == seen[stop:80]
