"""What several Triton kernels share: a binary search, and the tiling of sums."""

import triton
import triton.language as tl

_WARPS = 4
_TILE_VALUES = 8 * 32 * _WARPS
_WIDEST_TILE = 256
_TALLEST_TILE = 32 * _WARPS


def tiles_for_sums(count: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and options that give each program one tile of `[count, width]`, in registers."""
    columns = min(triton.next_power_of_2(width), _WIDEST_TILE)
    rows = min(_TILE_VALUES // columns, _TALLEST_TILE)
    programs = triton.cdiv(count, rows) * triton.cdiv(width, columns)
    return (programs,), {"TILE_ROWS": rows, "TILE_COLUMNS": columns, "num_warps": _WARPS}


@triton.jit
def last_at_most(ascending, length, values, wanted):  # type: ignore[no-untyped-def]
    """For each wanted value, the last place in `ascending[:length]` that is no larger, or 0."""
    place = tl.full(values.shape, 0, tl.int64)
    while length > 1:
        half = length >> 1
        is_later = tl.load(ascending + place + half, mask=wanted, other=0) <= values
        place = tl.where(wanted & is_later, place + half, place)
        length -= half
    return place
