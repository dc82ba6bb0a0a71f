"""Keeps a forked child from waiting for its parent's threads, or sharing their state."""

from __future__ import annotations

import functools
import os
from typing import Protocol

from numba.core.compiler_lock import global_compiler_lock

from featstore.runtime.registry import Registry
from featstore_kernels.threads import spare_forked_children


class ForkAware(Protocol):
    def reset_after_fork(self) -> None: ...


@functools.cache
def _members() -> Registry[ForkAware]:
    members: Registry[ForkAware] = Registry()

    def reset() -> None:
        for member in members.alive():
            member.reset_after_fork()

    os.register_at_fork(after_in_child=reset)
    # A kernel that another thread is compiling must be finished, or the child could compile none.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
    spare_forked_children()
    return members


def reset_in_children(member: ForkAware) -> None:
    _members().add(member)
