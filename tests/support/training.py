"""The same training steps for `fs.Embedding` and for torch's own sparse embedding."""

import numpy as np
import torch

import featstore as fs

ROWS, WIDTH = 500, 12
HAS_SCALER = hasattr(torch.amp, "GradScaler")
"""Before torch 2.3, it needs a card."""
OPTIMIZERS = {
    "sgd": (fs.SparseSGD, torch.optim.SGD, {"lr": 0.1}),
    "adagrad": (
        fs.SparseAdagrad,
        torch.optim.Adagrad,
        {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.2},
    ),
    "adam": (fs.SparseAdam, torch.optim.SparseAdam, {"lr": 0.05, "betas": (0.8, 0.99)}),
}


def scaler_for_the_cpu(enabled=True):
    if HAS_SCALER:
        return torch.amp.GradScaler("cpu", 1024.0, growth_interval=2, enabled=enabled)
    return torch.cuda.amp.GradScaler(enabled=False)


def make(rule, **options):
    kind, _, settings = OPTIMIZERS[rule]
    return fs.Embedding(ROWS, WIDTH, kind(**settings), **{"seed": 0, **options})


def rows_of(embedding):
    with torch.no_grad():
        return embedding(torch.arange(embedding.num_embeddings)).cpu().clone()


def loss_of(embedding, step, rank):
    """Two lookups with repeated ids. In step 2 rank 1 has no batch, and in step 3 nobody has."""
    if (step, rank) == (2, 1) or step == 3:
        return None
    generator = np.random.default_rng((step, rank))
    ids = torch.from_numpy((ROWS * generator.random((2, 20 + rank, 2)) ** 2).astype(np.int64))
    target = torch.from_numpy(generator.standard_normal((20 + rank, 2, WIDTH), np.float32))
    return (embedding(ids[0]).cpu() - target).square().sum() + embedding(ids[1]).cpu().sin().sum()


def train(embedding, steps, rank=0):
    for step in steps:
        embedding.optimizer.zero_grad()
        if (loss := loss_of(embedding, step, rank)) is not None:
            loss.backward()
        embedding.optimizer.step()
    return rows_of(embedding)


def train_torch(rule, steps, ranks=1):
    """With each rank's loss averaged, as DDP does."""
    with make(rule) as start:
        embedding = torch.nn.Embedding.from_pretrained(rows_of(start), freeze=False, sparse=True)
    _, kind, settings = OPTIMIZERS[rule]
    optimizer = kind(embedding.parameters(), **settings)
    for step in steps:
        optimizer.zero_grad()
        for rank in range(ranks):
            if (loss := loss_of(embedding, step, rank)) is not None:
                (loss / ranks).backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    return embedding.weight.detach()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
