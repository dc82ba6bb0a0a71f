"""Reads what a loop in PTX must wait for."""

import re
from typing import NamedTuple

_REGISTER = r"%[a-z]+\d+"


class Loop(NamedTuple):
    """One pass through a loop's body."""

    dependent_loads: int
    """The longest chain of global loads in which each needs the result of the one before."""
    loads_before_rows: int
    """The same, for the chains that end in a 16-byte load, which itself is not counted."""
    barriers: int
    row_loads: int
    """Each thread's 16-byte loads."""


def row_loop(ptx):
    """The one loop that has 16-byte loads."""
    lines = [line.partition("//")[0].strip() for line in ptx.splitlines()]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    jumps = ((re.search(r"\bbra\S*\s+(\S+);", line), i) for i, line in enumerate(lines))
    loops = [_analysed(lines[labels[jump[1]] : i]) for jump, i in jumps if jump]
    (loop,) = (loop for loop in loops if loop.row_loads)
    return loop


def _analysed(body):
    depths, before_rows = {"shared": 0}, []
    for line in body:
        if not (parts := re.match(r"(@\S+\s+)?([a-z]\S*)\s+(\{.*?\}|[^,]*),(.*)", line)):
            continue
        guard, operation, first, others = parts.groups("")
        written, read = re.findall(_REGISTER, first), re.findall(_REGISTER, guard + others)
        if operation.startswith("st"):
            written = ["shared"]
        elif ".shared" in operation:
            read.append("shared")
        depth = max((depths.get(name, 0) for name in read), default=0)
        if re.match(r"ld\.global\S*(v4\.\w32|v2\.\w64)", operation):
            before_rows.append(depth)
        depth += operation.startswith("ld.global")
        depths |= {
            name: max(depth, depths[name]) if name == "shared" else depth for name in written
        }
    barriers = sum(line.startswith(("bar.sync", "barrier")) for line in body)
    return Loop(max(depths.values()), max(before_rows, default=0), barriers, len(before_rows))
