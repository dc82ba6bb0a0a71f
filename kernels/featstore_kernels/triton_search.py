"""Binary search, for Triton kernels."""

import triton
import triton.language as tl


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
