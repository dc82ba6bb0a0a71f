"""Packages whose names arrive on first use, so that a command with no tensors loads no torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def export_on_first_use(
    package: str, source: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` that stand for `from source import *` in `package`."""
    own = vars(sys.modules[package])

    def load() -> list[str]:
        module = import_module(source)
        own.update({name: getattr(module, name) for name in ("__all__", *module.__all__)})
        return sorted(own)

    def get(name: str) -> Any:
        # Tools probe every module for private names, which must not start an import.
        is_public = name == "__all__" or (name.isidentifier() and not name.startswith("_"))
        if is_public and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        if not (is_public and name in load()):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return own[name]

    return get, load
