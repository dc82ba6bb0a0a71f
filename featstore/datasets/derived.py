"""The cache of files that are computed from a dataset's own, once for all ranks."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from featstore.datasets.lazy_array import DatasetError
from featstore.storage.atomic import drafting
from featstore.storage.cache_folder import cache_folder, digest

FORMAT_VERSION = 1
"""Every entry's name has this. Raise it whenever the same files would give a different entry."""
BUNDLED = "derived"
"""The folder of entries that `featstore convert` leaves inside its output."""


def entry_name(dataset: Path, what: str, files: Iterable[Path]) -> str:
    """Returns a name that changes with a file's size or time, but not if the dataset moves."""
    stamps = [(os.path.relpath(f, dataset), (s := f.stat()).st_size, s.st_mtime_ns) for f in files]
    return f"{what}.v{FORMAT_VERSION}.{digest(stamps)}"


class DerivedCache:
    def __init__(self, dataset: Path, root: str | os.PathLike[str] | None = None) -> None:
        self._dataset = dataset
        real = dataset.resolve()
        self.folder = cache_folder(root, "datasets") / f"{real.name}-{digest(str(real))}"

    def get(self, what: str, files: Iterable[Path], build: Callable[[Path, Path], object]) -> Path:
        """Returns the folder of the entry `what`, which is made from `files`.

        Unless the entry is up to date, `build(folder, scratch)` is called to fill it.
        """
        files = list(files)
        name = entry_name(self._dataset, what, files)
        entry = self.folder / name
        for ready in (self._dataset / BUNDLED / name, entry):
            if ready.is_dir():
                return ready
        try:
            with drafting(entry) as draft:
                if not entry.is_dir():  # Otherwise another rank built it while this one waited.
                    for stale in self.folder.glob(f"{what}.v{FORMAT_VERSION}.*"):
                        shutil.rmtree(stale, ignore_errors=True)
                    build(draft.folder, draft.scratch)
                    if entry_name(self._dataset, what, files) != name:
                        raise DatasetError(f"{files[0]}: changed while it was being read")
                    draft.publish()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise
            advice = f"{error.strerror}; set FEATSTORE_CACHE_DIR to a folder with room"
            raise OSError(error.errno, advice, str(self.folder)) from None
        return entry
