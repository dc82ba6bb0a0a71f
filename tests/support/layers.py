"""Random layers, and the plain torch reference for aggregating over one."""

import numpy as np
import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def random_numbers(shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def random_layer(destinations, sources, most=4, seed=0):
    """`indptr` and `indices`. Some destinations have no neighbours."""
    rng = np.random.default_rng(seed)
    indptr = np.cumsum([0, *rng.integers(most + 1, size=destinations)])
    return torch.from_numpy(indptr), torch.from_numpy(rng.integers(sources, size=indptr[-1]))


def widened(rows):
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


def reference(rows, indptr, indices, reduce):
    rows, degrees = widened(rows.cpu()), indptr.cpu().diff()
    sums = rows.new_zeros(len(degrees), *rows.shape[1:])
    sums.index_add_(0, torch.repeat_interleave(degrees), rows[indices.cpu()])
    counts = degrees.clamp(min=1).view(-1, *[1] * (rows.dim() - 1))
    return sums / counts if reduce == "mean" else sums


def assert_aggregated(actual, rows, indptr, indices, reduce="mean"):
    """`actual` is what a fused read should give, where a plain one gives `rows`."""
    __tracebackhide__ = True
    own = widened(rows[: len(indptr) - 1]).cpu()
    torch.testing.assert_close(actual.own.cpu(), own, rtol=0, atol=0)
    torch.testing.assert_close(actual.neighbors.cpu(), reference(rows, indptr, indices, reduce))
