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
_SOURCES_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("[!.]*.py")))
).digest()


def kernel(function: F) -> F:
    """Compiles `function` at its first call with each set of types, to run without the GIL.

    It cannot allocate: Numba's runtime is off, because its atomic reference counts can cost ten
    times the loop that they end up in.
    """
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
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
    """Wraps a function's files in Numba's cache, so that code is used only for what it was made.

    Numba alone can load the wrong code in two ways. It numbers the files without a lock, so ranks
    that compile a kernel for different types at once can both take the same number. And it notices
    changes to a kernel's own source file, but not to the functions that it calls in other files.
    So each file gets a label, and code with the wrong label is compiled again.
    """

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush

    def save(self, key: object, code: object) -> None:
        self._files.save(key, (self._label(key), code))

    def load(self, key: object) -> object:
        saved = self._files.load(key)
        return saved[1] if saved and saved[0] == self._label(key) else None

    def _label(self, key: object) -> object:
        """Numba's `key` names the types and the CPU, and its stamp the kernel's own source file."""
        compiler = numba.__version__, numba.config.BOUNDSCHECK
        return key, self._files._source_stamp, _SOURCES_DIGEST, compiler
