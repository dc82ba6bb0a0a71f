"""A counter-based generator: a draw depends on its key and its counter, and on nothing else."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from featstore_kernels.intrinsics import inlined, scale

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def derive_key(*parts: int | str) -> int:
    """A 63-bit key that differs for every tuple of parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@inlined
def random_bits(key: Any, counter: Any) -> Any:
    """Output number `counter` of SplitMix64 seeded with `key`."""
    bits = np.uint64(key) + np.uint64(counter) * GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def random_below(key: Any, counter: Any, bound: Any) -> Any:
    return scale(random_bits(key, counter), bound)
