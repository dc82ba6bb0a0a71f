"""Where featstore keeps the files that it can make again."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path


def cache_folder(chosen: str | os.PathLike[str] | None, default_subfolder: str = "") -> Path:
    """Returns the folder that an argument or the environment chooses, or else the default."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    chosen = chosen or os.environ.get("FEATSTORE_CACHE_DIR")
    return Path(chosen or Path(home, "featstore", default_subfolder)).expanduser().absolute()


def digest(value: object) -> str:
    """Returns a short name for `value`. Stored files are found by it, so it must never change."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
