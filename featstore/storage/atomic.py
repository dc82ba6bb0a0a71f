"""Folders that appear whole or not at all, whatever happens to the process that writes them."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Draft:
    """A hidden folder beside `target`, in which one process at a time prepares its new contents.

    The result is written to `folder`, and temporary files to `scratch`.
    """

    def __init__(self, target: Path) -> None:
        self.target = target
        self.root = target.with_name(f".{target.name}.partial")
        self.folder, self.scratch, self._old = (self.root / n for n in ("new", "scratch", "old"))

    def publish(self) -> None:
        """Puts `folder` in the target's place, once all of it is on the disk."""
        for path in [*self.folder.rglob("*"), self.folder]:
            sync_path(path)
        if self.target.exists():
            self.target.rename(self._old)
        self.folder.rename(self.target)
        sync_path(self.target.parent)

    def clear(self) -> None:
        """Removes the draft's files. If `publish` was interrupted, it puts the old target back."""
        if self._old.exists() and not self.target.exists() and self.folder.exists():
            self._old.rename(self.target)  # The writer stopped between the two renames.
        for folder in (self.folder, self.scratch, self._old):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def drafting(target: Path) -> Iterator[Draft]:
    """Yields an empty draft, once other writers of `target` are done, and removes it afterwards."""
    draft = Draft(target)
    with _locked(draft.root):
        draft.clear()
        try:
            draft.folder.mkdir()
            draft.scratch.mkdir()
            yield draft
        finally:
            draft.clear()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks `folder`, and removes it afterwards. The kernel drops the lock if its holder dies."""
    path = folder / "lock"
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = path.open("w")
        except (FileNotFoundError, FileExistsError):
            if folder.parent.is_dir() and not folder.is_file() and not folder.is_symlink():
                continue  # The last holder has just removed it.
            raise
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not _still_named(file.fileno(), path):
                continue
            try:
                yield
            finally:
                path.unlink()
                with suppress(OSError):
                    folder.rmdir()
            return


def _still_named(descriptor: int, path: Path) -> bool:
    """Whether `path` still names this open file, which the lock's last holder may have removed."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def sync_path(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
