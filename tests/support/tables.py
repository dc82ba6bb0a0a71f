"""Tables of random bits, every way to store one, and exact comparison."""

import errno
import math
import uuid

import numpy as np
import torch

import featstore as fs
from featstore.dtypes import carrier_dtype, stored_dtype
from featstore.storage.reader import DiskReader

FILE_KINDS = ("npy", "raw", "fortran", "big-endian")
MEMORY_KINDS = ("tensor", "array", "strided", "unaligned")


def random_table(shape, dtype=torch.float32, seed=0):
    """Any bit pattern may occur, so that a conversion on the way (of a NaN, say) shows."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    top = 2 if dtype == torch.bool else 256
    values = np.random.default_rng(seed).integers(top, size=size, dtype=np.uint8)
    return torch.from_numpy(values).clone().view(dtype).view(shape)


def random_ids(stop, count, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(stop, size=count))


def to_numpy(table):
    """A copy with the same bits."""
    flat = table.detach().cpu().flatten()
    flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    raw = flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
    return raw.view(carrier_dtype(table.dtype)).reshape(tuple(table.shape))


def assert_same(actual, expected):
    __tracebackhide__ = True
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_same_bytes(to_numpy(actual), to_numpy(expected))


def assert_same_bytes(actual, expected):
    actual, expected = (array.reshape(-1).view(np.uint8) for array in (actual, expected))
    wrong = np.flatnonzero(actual != expected)
    assert not len(wrong), f"{len(wrong)} of {len(actual)} bytes differ, the first at {wrong[0]}"


def stored(table, folder, kind="npy"):
    """A copy of `table` as a source of the given kind."""
    array, path = to_numpy(table), folder / f"{uuid.uuid4().hex[:8]}.npy"
    if kind == "tensor":
        return table.clone()
    if kind == "array":
        return array.view(stored_dtype(table.dtype))
    if kind == "strided":
        return torch.stack([table, table], dim=-1)[..., 1]
    if kind == "unaligned":
        shifted = np.concatenate([np.zeros(1, np.uint8), array.reshape(-1).view(np.uint8)])
        return shifted[1:].view(stored_dtype(table.dtype)).reshape(array.shape)
    if kind == "raw" and math.prod(table.shape[1:]):
        array.tofile(path)
        return fs.RawFile(path, table.dtype, table.shape[1:])
    array = array.view(stored_dtype(table.dtype))
    if kind == "big-endian":
        array = array.byteswap().view(array.dtype.newbyteorder(">"))
    np.save(path, np.asfortranarray(array) if kind == "fortran" else array)
    return path


def sparse_file(path, num_rows, rows):
    """A raw file that takes no disk space but for `rows`, a dict of uint8 tensors by id."""
    width = len(next(iter(rows.values())))
    with open(path, "wb") as file:
        file.truncate(num_rows * width)
        for row, values in rows.items():
            file.seek(row * width)
            file.write(values.numpy().tobytes())
    return fs.RawFile(path, torch.uint8, width)


def break_rows_from(first, monkeypatch):
    """The disk fails to read these rows of any table, though no file changes."""
    fetch = DiskReader.fetch

    def failing(reader, rows, *others):
        if len(rows) and rows[-1] >= first:
            raise OSError(errno.EIO, "bad sector")
        fetch(reader, rows, *others)

    monkeypatch.setattr(DiskReader, "fetch", failing)


def hits_of(feature, ids):
    """How many of `ids` each tier serves."""
    before = feature.stats().tiers
    feature.read(ids)
    return {name: tier.hits - before[name].hits for name, tier in feature.stats().tiers.items()}
