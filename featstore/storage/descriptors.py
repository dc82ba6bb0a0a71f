"""The limit on open files, which a thousand shards can reach."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
from collections.abc import Iterator


def keep_spares(any_open: int) -> None:
    """Raises the soft limit, as far as the hard one, once half of it is in use."""
    os.close(in_use := os.dup(any_open))  # The lowest that is free.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * in_use:
        wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
        with contextlib.suppress(OSError, ValueError):  # The system may have a limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def for_shard(path: str) -> Iterator[None]:
    """Explains running out of descriptors."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        cause = (
            f"{error.strerror}: each shard takes one, or two if it is writable, and this process "
            f"may have {most:,}. Raise `ulimit -n`, or use fewer shards"
        )
        raise OSError(error.errno, cause, path) from None
