"""Lets objects replace the locks and kernel state that a forked child must not share."""

from __future__ import annotations

import functools
import os
from typing import Protocol

from featstore.registry import Registry


class ForkAware(Protocol):
    def reset_after_fork(self) -> None: ...


@functools.cache
def _members() -> Registry[ForkAware]:
    members: Registry[ForkAware] = Registry()

    def reset() -> None:
        for member in members.alive():
            member.reset_after_fork()

    os.register_at_fork(after_in_child=reset)
    return members


def reset_in_children(member: ForkAware) -> None:
    _members().add(member)
