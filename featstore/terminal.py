"""Text for a terminal."""

from __future__ import annotations

from collections.abc import Container, Sequence


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Returns a line for each row. Columns numbered in `right` align right, and others left."""
    columns = []
    for number, column in enumerate(zip(*rows, strict=True)):
        cells = list(map(printable, column))
        pad, width = str.rjust if number in right else str.ljust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def printable(text: str) -> str:
    """Escapes control characters, which names from users' files may have and a terminal obeys."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
