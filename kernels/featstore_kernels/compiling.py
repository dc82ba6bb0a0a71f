"""Compiles functions with Numba, and keeps their machine code on disk for later runs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc

F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_SOURCES = sorted(path for path in Path(__file__).parent.rglob("*.py") if path.is_file())
_SOURCES_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).digest()


def kernel(function: F) -> F:
    """Compiles `function` at its first call with each set of types, to run without the GIL.

    It cannot allocate: Numba's runtime is off, because its atomic reference counts can cost ten
    times the loop that they end up in.
    """
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    if not numba.config.DISABLE_JIT:
        _cache_on_disk(dispatcher)
    return cast(F, dispatcher)


def inlined(function: F) -> F:
    """Compiles `function` into its callers."""
    return cast(F, numba.njit(function, inline="always", error_model="numpy"))


def c_function(function: Callable[..., None], *argument_types: Any) -> Any:
    """Compiles `function` now, for C to call. The result is like that of `numba.cfunc`."""
    compiled = CFunc(function, (argument_types, numba.void), locals={}, options=dict(_OPTIONS))
    _cache_on_disk(compiled)
    compiled.compile()
    return compiled


def _cache_on_disk(compiled: Any) -> None:
    try:
        compiled.enable_caching()
    except RuntimeError:  # No folder can keep the machine code, as in a read-only container.
        return
    compiled._cache._cache_file = _LabelledFiles(compiled._cache._cache_file)


class _LabelledFiles:
    """Wraps a function's files in Numba's cache, so that the wrong code is never loaded from them.

    Numba keeps a numbered file for each set of argument types, and picks the numbers without a
    lock. So two ranks that compile a kernel for different types at once can write the same file.
    Numba also misses changes to the functions that a kernel calls in other source files. Here the
    code is saved with a label, and is compiled again if that label does not match.
    """

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush

    def save(self, key: object, code: object) -> None:
        # Under Numba's own key, a checkout of another release would take the pair for plain code.
        self._files.save(("labelled", key), (self._label(key), code))

    def load(self, key: object) -> object:
        label, code = self._files.load(("labelled", key)) or (None, None)
        return code if label == self._label(key) else None

    def _label(self, key: object) -> object:
        """Returns all that the code depends on. Numba's `key` holds the types and the CPU."""
        sources = self._files._source_stamp, _SOURCES_DIGEST  # Its own file, and this package.
        return key, sources, numba.__version__, numba.config.BOUNDSCHECK
