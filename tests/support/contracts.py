"""Bounds checks for the kernels that work on raw addresses, where NUMBA_BOUNDSCHECK sees nothing.

Each holds a call to what the kernel's launcher says of its arguments.
"""

import functools
import sys

import numpy as np
import torch

from featstore.storage.files import FileShard
from featstore.storage.source import RowSource
from featstore_kernels import aggregate, gather, optimize
from tests.support.cuda.card import unlogged


def enforce(patch):
    for owner, name, check in [
        (gather, "_move", _check_move),
        (RowSource, "fetch", _check_fetch),
        (FileShard, "write", _check_write),
    ]:
        patch.setattr(owner, name, _after(check, getattr(owner, name)))
    for launcher, check in [
        (gather.assign, _check_assign),
        (aggregate.aggregate, _check_aggregate),
        (optimize.optimize, _check_optimize),
    ]:
        _wrap_wherever_imported(patch, launcher, check)


def _wrap_wherever_imported(patch, function, check):
    checked = _after(check, function)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(function.__name__) is function:
            patch.setattr(module, function.__name__, checked)


def _after(check, function):
    @functools.wraps(function)
    def checked(*args, **options):
        check(*args, **options)
        return function(*args, **options)

    return checked


def _ids(values, stop):
    ids = values if torch.is_tensor(values) else torch.from_numpy(values)
    assert (ids.dtype, ids.dim(), ids.is_contiguous()) == (torch.int64, 1, True)
    with unlogged():
        ids = ids.cpu().numpy()
    assert ((ids >= 0) & (ids < stop)).all(), f"an index is outside range({stop})"
    return ids


def _flat(rows):
    assert rows.is_contiguous()
    return rows.view(-1)


def _rows_in(batch, row_bytes):
    assert batch.is_contiguous()
    return batch.nbytes // row_bytes


def _check_move(table, rows, batch, positions, into_table):
    if not (rows.numel() and table.row_bytes):
        return
    rows = _flat(rows)
    room = _rows_in(batch, table.row_bytes)
    in_table = _ids(rows, table.num_rows)
    in_batch = _ids(np.arange(len(rows)) if positions is None else positions, room)
    assert len(in_table) == len(in_batch)
    written = np.sort(in_table if into_table else in_batch)
    assert (written[1:] > written[:-1]).all(), "a row is written twice"


def _check_assign(table, rows, values):
    assert len(_ids(rows, table.num_rows)) * table.row_bytes == _flat(values).nbytes


def _check_aggregate(table, dtype, rows, out, indptr=None, indices=None, mean=False, own=None):
    if table.backend != "numba" or not out.numel():
        return
    rows = _flat(rows)
    starts, addresses, _ = table.entries.numpy()
    segments = starts.searchsorted(_ids(rows, table.num_rows), side="right") - 1
    assert addresses[segments].all(), "a row is in an absent segment"
    count = len(rows)
    if indptr is not None:
        steps = np.diff(_ids(indptr, len(_ids(indices, len(rows))) + 1))
        assert (steps >= 0).all()
        count = len(steps)
    assert own is None or (count <= len(rows) and _flat(own).nbytes == out.nbytes)
    width, rest = divmod(len(_flat(out)), count)
    size = (width + 7) // 4 * 4 if dtype is aggregate.SCALED else width * dtype.itemsize
    assert (size, rest) == (table.row_bytes, 0)


def _check_optimize(weights, state, rows, starts, order, gradients, coefficients, backend):
    if backend != "numba" or not (rows.numel() and weights.numel()):
        return
    state, moments = (weights, 0) if state is None else (state, state.shape[1])
    row_bytes = 4 * weights.shape[1]
    assert {weights.dtype, state.dtype, gradients.dtype} == {torch.float32}
    assert _rows_in(state, row_bytes) >= moments * _rows_in(weights, row_bytes)
    assert len(np.unique(_ids(rows, len(weights)))) == len(rows) == len(starts) - 1
    assert (np.diff(_ids(starts, len(_ids(order, _rows_in(gradients, row_bytes))) + 1)) > 0).all()


def _check_fetch(source, rows, out, positions, reader):
    assert (np.diff(_ids(rows, source.num_rows)) >= 0).all()
    assert len(_ids(positions, _rows_in(out, source.row_bytes))) == len(rows)


def _check_write(shard, rows, values):
    assert (np.diff(_ids(rows, shard.num_rows)) > 0).all()
    assert _rows_in(values, shard.row_bytes) == len(rows)
