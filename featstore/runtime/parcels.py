"""Packs the many small tensors of a batch into one buffer, which one copy takes to a GPU.

A kernel there moves each to a tensor of its own. Views of the buffer would need no kernel, but a
script that keeps every batch's labels would then keep all its edges too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

_WORD = 8
_HEADER_WORDS = 5
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_OTHERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, *_FLOATS
# Ids gain from packing at any usual size, as they shrink. Other values only save a call.
_MOST_BYTES = {torch.int64: 64 << 20} | dict.fromkeys(_OTHERS, 1 << 20)


def can_pack(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu
    if not is_plain or tensor.requires_grad or not tensor.data_ptr():
        return False
    return 0 < tensor.nbytes <= _MOST_BYTES.get(tensor.dtype, 0) and tensor.is_contiguous()


class Parcel:
    """Tensors on a GPU that are yet to be filled, and what with."""

    def __init__(self) -> None:
        self.uploads: list[tuple[Tensor, Tensor]] = []
        """Tensors that `can_pack`, each with its copy on the GPU."""
        self.cuts: list[tuple[Tensor, Sequence[Tensor]]] = []
        """int64 matrices on the GPU, each with the tensors that get the start of each row."""

    def pack(self, pinned: Allocate, on_gpu: Allocate) -> tuple[Tensor, Tensor, int, int]:
        """Returns the full buffer, an empty one to copy it to, and the sizes for `unpack`."""
        from featstore_kernels.unpack.triton_kernel import TILE  # Triton is optional.

        pieces = [
            (size // _WORD, _WORD, first + number * step, row.data_ptr())
            for matrix, rows in self.cuts
            for first, step in [(matrix.data_ptr(), matrix.shape[1] * _WORD)]
            for number, row in enumerate(rows)
            if (size := row.nbytes)
        ]
        sent = [_with_narrowest_dtype(tensor) for tensor, _ in self.uploads]
        starts = [(len(pieces) + len(sent)) * _HEADER_WORDS]
        for values, dtype in sent:
            starts.append(starts[-1] - values.size * dtype.itemsize // -_WORD)
        here, there = (allocate((starts[-1],), torch.int64) for allocate in (pinned, on_gpu))
        words, first = here.numpy(), there.data_ptr()
        for (values, dtype), start, (_, copy) in zip(sent, starts, self.uploads, strict=False):
            words[start:].view(dtype)[: values.size] = values
            pieces.append((values.size, dtype.itemsize, first + start * _WORD, copy.data_ptr()))
        header = words[: starts[0]].reshape(_HEADER_WORDS, len(pieces))
        header[1:] = np.array(pieces, np.int64).reshape(len(pieces), _HEADER_WORDS - 1).T
        tiles = -(header[1] // -TILE)
        header[0] = tiles.cumsum() - tiles
        return here, there, len(pieces), int(tiles.sum())

    def unpack(self, buffer: Tensor, pieces: int, tiles: int) -> None:
        """Launches the kernel. Until then the parcel keeps alive what `buffer` has addresses of."""
        from featstore_kernels.unpack.triton_kernel import unpack

        if tiles:
            unpack(buffer, pieces, tiles)


def _with_narrowest_dtype(tensor: Tensor) -> tuple[NDArray[Any], np.dtype[Any]]:
    """The tensor's flat values, and the dtype that they travel in. All but int64 go as bytes."""
    if tensor.dtype is not torch.int64:
        return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy(), np.dtype("u1")
    ids = tensor.numpy().ravel()
    bits = int(np.bitwise_or.reduce(ids))  # It is negative if any id is.
    return ids, np.dtype("u2" if 0 <= bits < 2**16 else "i4" if 0 <= bits < 2**31 else "i8")
