"""What one training step of an embedding asks of a GPU, counted on the stand-in for CUDA."""

import pytest
import torch

import featstore as fs
from featstore.cache.row_cache import RowCache
from tests.support.tables import random_ids

ROWS, WIDTH, BATCH = 2000, 8, 40
HOMES = {
    "gpu": {},
    "host": {"gpu_cache": 0},
    "host behind a gpu cache": {"gpu_cache": 20_000},
    "disk behind both caches": {"gpu_cache": 20_000, "cpu_cache": 40_000},
}


def step(embedding, ids):
    rows = embedding(ids)
    rows.backward(rows.detach())
    embedding.optimizer.step()


@pytest.mark.parametrize(
    ("home", "ids_on", "most"),
    [
        ("gpu", "cuda", (4, 3, 2)),
        ("gpu", "cpu", (4, 2, 1)),
        ("host", "cuda", (2, 3, 3)),
        ("host behind a gpu cache", "cuda", (5, 6, 5)),
        ("disk behind both caches", "cuda", (6, 8, 7)),
    ],
    ids=str,
)
def test_launches_copies_and_waits_of_a_step(cuda, home, ids_on, most):
    with fs.Embedding(ROWS, WIDTH, fs.SparseAdam(), device="cuda", **HOMES[home]) as embedding:
        for seed in range(2):  # The second step has both hits and misses.
            ids = random_ids(300, BATCH, seed).to(ids_on)
            cuda.reset_counts()
            step(embedding, ids)
        counts = cuda.counts.copy()
    launches, copies = (
        counts["kernels"] + counts["torch ops"],
        counts["uploads"] + counts["downloads"],
    )
    seen = launches, copies, counts["waits"]
    assert all(count <= limit for count, limit in zip(seen, most, strict=True)), seen
    # Ids and gradients may come down, but no weights and no state.
    assert counts["downloaded bytes"] <= BATCH * (8 + 4 * WIDTH * (home != "gpu"))


def test_a_step_waits_for_nothing_and_every_later_use_sees_it(cuda):
    with fs.Embedding(ROWS, WIDTH, fs.SparseSGD(lr=0.5), device="cuda", seed=0) as embedding:
        ids, weight = torch.arange(BATCH), embedding.state_dict()["weight"]
        expected = weight[:BATCH].cpu()
        uses = [lambda: embedding(ids), lambda: embedding(ids.cuda()), lambda: weight[:BATCH]]
        for use in uses * 2:
            (rows := embedding(ids)).backward(rows.detach())
            cuda.reset_counts()
            embedding.optimizer.step()
            assert not cuda.counts["waits"]
            expected /= 2
            with torch.no_grad():
                assert torch.equal(use().cpu(), expected)


def test_a_step_that_fails_part_of_the_way_leaves_no_stale_row_on_the_gpu(cuda, monkeypatch):
    options = HOMES["host behind a gpu cache"]
    with fs.Embedding(ROWS, WIDTH, fs.SparseSGD(lr=0.5), device="cuda", **options) as embedding:
        before = embedding(ids := torch.arange(BATCH)).detach().cpu()

        def interrupt(*args):
            raise KeyboardInterrupt

        monkeypatch.setattr(RowCache, "write", interrupt)
        with pytest.raises(KeyboardInterrupt):
            step(embedding, ids)
        assert torch.equal(embedding(ids).cpu(), before / 2)
