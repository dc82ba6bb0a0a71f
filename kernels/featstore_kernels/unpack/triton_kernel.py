"""Fills many tensors in one launch, and widens ids that travelled in fewer bits."""

import triton
import triton.language as tl
from torch import Tensor

from featstore_kernels.triton_common import gpu_kernel, last_at_most

TILE = 2048


def unpack(header: Tensor, pieces: int, tiles: int) -> None:
    """Copies each piece to its own tensor. No two of those may overlap.

    Args:
        header: int64. It starts with `[5, pieces]`: for each piece its first tile, its number of
            values, their width in bytes, their address, and the address that they go to. Values of
            one byte are copied, and the others (uint16, int32 or int64) are stored as int64.
        tiles: The total of all pieces. A piece has one for each `TILE` values, and is not empty.
    """
    _unpack[(tiles,)](header, pieces, TILE=TILE)


@gpu_kernel(do_not_specialize=["pieces"])
def _unpack(header, pieces, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    tile = tl.program_id(0).to(tl.int64)
    entry = header + last_at_most(header, pieces, tile, tile >= 0)
    place = (tile - tl.load(entry)) * TILE + tl.arange(0, TILE)
    wanted, width = place < tl.load(entry + pieces), tl.load(entry + 2 * pieces)
    source, target = tl.load(entry + 3 * pieces), tl.load(entry + 4 * pieces)
    ids = target.to(tl.pointer_type(tl.int64))
    if width == 1:
        as_bytes = target.to(tl.pointer_type(tl.uint8))
        _copy(source.to(tl.pointer_type(tl.uint8)), as_bytes, place, wanted)
    elif width == 2:
        _copy(source.to(tl.pointer_type(tl.uint16)), ids, place, wanted)
    elif width == 4:
        _copy(source.to(tl.pointer_type(tl.int32)), ids, place, wanted)
    else:
        _copy(source.to(tl.pointer_type(tl.int64)), ids, place, wanted)


@triton.jit
def _copy(source, target, place, wanted):  # type: ignore[no-untyped-def]
    values = tl.load(source + place, mask=wanted)
    tl.store(target + place, values.to(target.dtype.element_ty), mask=wanted)
