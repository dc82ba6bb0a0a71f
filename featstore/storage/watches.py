"""Notices that a file, a tensor or an array has changed behind the caches that hold its rows."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import operator
import os
import struct
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, MutableMapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featstore.runtime.pages import is_cut_short

SIGNATURES = range(1_000_000)
"""Ranks *sign* a write by setting the last six digits of the file's mtime to one of these."""
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which Python does not name. It ticks every 1 to 10 ms.
_LONGEST_TICK_NS = 20_000_000
_LONGEST_DIRTY_NS = 300 * 10**9  # Linux writes a changed page back after about 30 seconds.
_F_OFD_GETLK, _F_OFD_SETLKW = 36, 38  # Some builds of Python lack these names.
_LOCK = struct.Struct("hhqqi4x")
_LOCKED_BYTE = 1 << 62
_stamp_fields = operator.attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class Watch(ABC):
    """Tells whether a shard's rows are still those that were last seen."""

    @abstractmethod
    def has_changed(self) -> bool:
        """Whether someone else has changed the shard. Every read asks, so this must be quick.

        Raises:
            OSError: If it has changed in a way that no read can follow.
        """

    def catch_up(self) -> bool:
        """Accepts the shard as it is now. Returns False if it must be opened again instead."""
        return False

    def guard(self) -> object:
        """Call it before caching rows. While the result lives, a change is noticed or refused."""
        return None

    def can_sign(self) -> bool:
        """Whether our writes can be marked, so that other ranks know them from an outsider's."""
        return True

    def join_group(self, signature: int, accepted: Container[int]) -> None:  # noqa: B027
        """From now on our writes bear `signature`, and a write with an `accepted` one is no change.

        A group that only reads accepts none, and one that cannot sign accepts all.
        """


class _Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    mtime: int
    ctime: int

    @property
    def file(self) -> tuple[int, int]:
        return self.device, self.inode

    def is_same_file(self, other: _Stamp) -> bool:
        """Whether only the rows' values can differ."""
        return (self.file, self.size) == (other.file, other.size)


class OpenedFile(NamedTuple):
    path: str
    stream: io.FileIO
    status: os.stat_result
    """From before the header was read."""
    header: bytes
    """All that comes before the first row."""


class FileWatch(Watch):
    """Goes by what `stat` says of the path, or of the open file once nothing has that path.

    Args:
        fd: the open file, which the caller keeps open.
    """

    def __init__(self, file: OpenedFile, fd: int) -> None:
        self._path, self._header, self._writable = file.path, file.header, file.stream.writable()
        self._fd, self._stamp = fd, _Stamp._make(_stamp_fields(file.status))
        self._signature: int | None = None
        self._accepted: Container[int] | None = None
        """With a group, the signatures of writes that are not changes."""
        self._growing_in: int | None = None
        """The process whose append is under way. To a forked child, that append is a change."""

    @property
    def version(self) -> tuple[int, ...]:
        """Names the rows that were last seen, also after a restart, which may renumber devices."""
        return self._stamp[1:]

    def has_changed(self) -> bool:
        differs = self._differs() and not self._is_growing
        if differs and self._accepted:
            with self._file_lock():  # A rank that has written may not have signed yet.
                return self._differs()
        return differs

    def catch_up(self) -> bool:
        now = self._now()
        # On overlayfs, a file that is open only for reading may be a lower layer's old copy.
        is_ours = now.file == self._stamp.file and (self._writable or not self._has_path())
        if not (is_ours and self._has_same_layout(now)):
            return False
        self._stamp = now
        return True

    def guard(self) -> None:
        self._await_tick()
        # A write through a memory map changes the file's time only if the page was clean.
        if time.time_ns() - self._stamp.ctime < _LONGEST_DIRTY_NS:
            with contextlib.suppress(OSError), open(self._reopening_path, "rb") as file:
                os.fdatasync(file)

    def check_layout(self) -> None:
        """Raises `OSError` unless the open file still has its rows in the same places."""
        known, now = self._stamp, self._now()
        # Our own append may be under way, or may have ended between those two looks.
        if now.file != known.file or now == known or self._is_growing or self._stamp is not known:
            return
        if now.size < known.size:
            raise cut_short(self._path)
        if not self._has_same_layout(now):
            cause = "The file was saved anew while it was in use, or another feature appended to it"
            raise OSError(errno.ESTALE, cause, self._path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """For our own writes, which are not changes. Writers take turns, so that none hides one."""
        self._check_not_deleted()
        with self._file_lock():
            if was_changed := self._differs():
                if self._accepted is not None:
                    raise changed_under_ranks(self._path)
                self.check_layout()
            try:
                yield
            finally:
                self._sign()
                if not was_changed and (now := self._now()).is_same_file(self._stamp):
                    self._stamp = now

    @contextlib.contextmanager
    def growing(self, header: bytes | None = None) -> Iterator[None]:
        """For our own change of the file's length, or of its header. Reads go on meanwhile."""
        self._check_not_deleted()
        with self._file_lock():
            if self._differs():
                raise OSError(errno.ESTALE, "The file was changed during an append", self._path)
            try:
                self._growing_in = os.getpid()
                yield
                self._header = header or self._header
            finally:
                self._sign()
                if (now := self._now()).file == self._stamp.file:
                    self._stamp = now
                self._growing_in = None

    def can_sign(self) -> bool:
        # It takes a lock on the file, and the right to set its times to the nanosecond.
        with contextlib.suppress(OSError), self._file_lock() as is_locked:
            probe = time.time_ns() | 1
            os.utime(self._fd, ns=(probe, os.fstat(self._fd).st_mtime_ns))
            return is_locked and os.fstat(self._fd).st_atime_ns % 100 != 0
        return False

    def join_group(self, signature: int, accepted: Container[int]) -> None:
        self._signature, self._accepted = signature, accepted

    @property
    def _is_growing(self) -> bool:
        return self._growing_in == os.getpid()

    @property
    def _reopening_path(self) -> str:
        return f"/proc/self/fd/{self._fd}"

    def _has_path(self) -> bool:
        return os.access(self._path, os.F_OK)

    def _check_not_deleted(self) -> None:
        if not (self._has_path() or os.fstat(self._fd).st_nlink):
            cause = "The file has been deleted, so an update would be lost"
            raise FileNotFoundError(errno.ENOENT, cause, self._path)

    def _now(self) -> _Stamp:
        try:
            return _Stamp._make(_stamp_fields(os.stat(self._path)))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return _Stamp._make(_stamp_fields(os.fstat(self._fd)))

    def _differs(self) -> bool:
        now, known = self._now(), self._stamp
        if self._accepted is None:
            return now != known
        is_known = now.mtime == known.mtime or now.mtime % len(SIGNATURES) in self._accepted
        return not (now.is_same_file(known) and is_known)

    def _has_same_layout(self, now: _Stamp) -> bool:
        with open(self._reopening_path, "rb", buffering=0) as file:  # Ours needs aligned reads.
            return now.size == self._stamp.size and file.read(len(self._header)) == self._header

    def _sign(self) -> None:
        """Gives the file a time finer than the kernel's clock, which any later write replaces."""
        now = time.time_ns()
        if self._signature is not None:
            now += self._signature - now % len(SIGNATURES)
        try:
            os.utime(self._fd, ns=(now, now))
        except OSError:  # Only the file's owner may.
            self._await_tick()

    def _await_tick(self) -> None:
        """Before Linux 6.13, all writes within one tick give a file the same time."""
        changed = self._now().ctime
        while 0 <= changed - time.clock_gettime_ns(_FILE_CLOCK) < _LONGEST_TICK_NS:
            time.sleep(0.001)

    @contextlib.contextmanager
    def _file_lock(self) -> Iterator[bool]:
        """Keeps out the file's other features, in any process. Yields whether it could."""
        with contextlib.ExitStack() as held:
            is_locked = False
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                # Opened anew, as a forked child would share the locks of our own descriptor.
                fd = os.open(self._reopening_path, os.O_WRONLY)
                held.callback(os.close, fd)
                kind, start = _lock(fd, _F_OFD_GETLK, fcntl.F_WRLCK)
                # Any other lock is the user's own, and waiting for it could deadlock.
                if kind == fcntl.F_UNLCK or start == _LOCKED_BYTE:
                    _lock(fd, _F_OFD_SETLKW, fcntl.F_WRLCK)
                    held.callback(_lock, fd, _F_OFD_SETLKW, fcntl.F_UNLCK)
                    is_locked = True
            yield is_locked


def cut_short(path: str) -> OSError:
    return OSError(errno.EIO, "The file was cut short while it was open", path)


def changed_under_ranks(name: str) -> OSError:
    cause = (
        "The source was changed after ranks had taken their shares of it. Change it with update(), "
        "or build the feature again"
    )
    return OSError(errno.ESTALE, cause, name)


def _lock(fd: int, command: int, kind: int) -> tuple[int, int]:
    """Returns the kind and the start of the lock that the system reports."""
    reply = fcntl.fcntl(fd, command, _LOCK.pack(kind, os.SEEK_SET, _LOCKED_BYTE, 1, 0))
    found, _, start, *_ = _LOCK.unpack(reply)
    return found, start


class CountingWatch(Watch):
    """Goes by a count of writes, which all views of the same memory share."""

    @property
    def has_moved(self) -> bool:
        """Whether the rows have left the memory that the shard points to."""
        return False

    @abstractmethod
    def announce_write(self) -> None:
        """Counts one of our own writes, for the memory's other users to see."""


class TensorWatch(CountingWatch):
    """The count is the tensor's version, which autograd goes by too."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._has_version = tensor, not tensor.is_inference()
        self._seen = self._look()

    @property
    def sees_changes(self) -> bool:
        """Another process can write to shared memory, and has a version of its own."""
        is_shared = self._tensor.is_cpu and self._tensor.is_shared()
        return self._has_version and not (is_shared or self.is_trained)

    @property
    def is_trained(self) -> bool:
        """Fused optimizers leave the version as it is, so such a tensor may change at any time."""
        return self._tensor.requires_grad

    @property
    def has_moved(self) -> bool:
        """Sending a tensor to another process moves it, and frees its old memory."""
        return self._look()[1:] != self._seen[1:]

    def has_changed(self) -> bool:
        return self._look() != self._seen

    def catch_up(self) -> bool:
        if self.has_moved:
            return False
        self._seen = self._look()
        return True

    def _look(self) -> tuple[object, ...]:
        tensor = self._tensor
        version = self._has_version and tensor._version
        return version, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad

    def announce_write(self) -> None:
        if self._has_version:
            torch.autograd.graph.increment_version(self._tensor)


class ArrayWatch(CountingWatch):
    """NumPy counts no writes. We count ours, and make the array read-only while it is cached."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._arrays = [array]
        while isinstance(base := self._arrays[0].base, np.ndarray):
            self._arrays.insert(0, base)
        self._memory = _Memory.of(self._arrays[0])
        self._writes = self._memory.writes

    @property
    def sees_changes(self) -> bool:
        """Memory that is borrowed from a tensor or a file can be written through its owner."""
        return self._arrays[0].base is None

    def has_changed(self) -> bool:
        return self._memory.writes != self._writes

    def catch_up(self) -> bool:
        self._writes = self._memory.writes
        return True

    def announce_write(self) -> None:
        self._memory.writes += 1

    def guard(self) -> object:
        return self._memory.make_read_only(self._arrays) if self.sees_changes else None


class MemmapWatch(Watch):
    """The rows of an `np.memmap` are read where they are, unless ranks take shares of them."""

    def __init__(self, memmap: Any) -> None:
        self._memmap = memmap
        self._mtime_when_shared: int | None = None

    def has_changed(self) -> bool:
        if is_cut_short(self._memmap):
            raise cut_short(str(self._memmap.filename))
        return self._mtime_when_shared is not None and self._mtime() != self._mtime_when_shared

    def join_group(self, signature: int, accepted: Container[int]) -> None:
        if not accepted:  # A write through a map cannot be signed.
            self._memmap.flush()  # Only a write to a clean page changes the file's time.
            self._mtime_when_shared = self._mtime()

    def _mtime(self) -> int | None:
        try:
            return os.stat(self._memmap.filename).st_mtime_ns
        except (OSError, TypeError):  # It has no name, or no longer has.
            return self._mtime_when_shared


class _Memory:
    """What all the features on one array's memory know about it."""

    _by_owner: ClassVar[MutableMapping[int, _Memory]] = weakref.WeakValueDictionary()

    def __init__(self, owner: NDArray[Any]) -> None:
        self.writes = 0
        self._owner = owner  # Kept alive, so that no other array takes its id.
        self._guard: weakref.ref[_ReadOnly] | None = None

    @classmethod
    def of(cls, owner: NDArray[Any]) -> _Memory:
        return cls._by_owner.setdefault(id(owner), cls(owner))

    def make_read_only(self, arrays: list[NDArray[Any]]) -> object:
        """They are writable again once every result for this memory has died."""
        guard = (self._guard and self._guard()) or _ReadOnly()
        self._guard = weakref.ref(guard)
        for array in arrays:
            if array.flags.writeable:
                guard.arrays.append(array)
                array.flags.writeable = False
        return guard


class _ReadOnly:
    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        """The memory's owner comes first, as NumPy keeps a view of a read-only array read-only."""

    def __del__(self) -> None:
        for array in self.arrays:
            array.flags.writeable = True
