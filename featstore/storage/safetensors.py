"""Finds a tensor in a safetensors file, so that its rows can be read in place.

The file is the length of a JSON header, that header, and each tensor's row-major bytes. The
format's own library does not tell where those bytes are.
"""

from __future__ import annotations

import json
from typing import Any, BinaryIO

from featstore.dtypes import stored_dtype, torch_dtype
from featstore.storage.npy import Layout

SUFFIX = ".safetensors"
_LONGEST_HEADER = 100_000_000
"""The format's own limit, in bytes."""
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def split_name(source: str) -> tuple[str, str | None]:
    """Splits `x.safetensors:name` into the path and the tensor's name, which may be None."""
    stem, found, name = source.rpartition(f"{SUFFIX}:")
    return (stem + SUFFIX, name) if found else (source, None)


def read_header(file: BinaryIO, path: str) -> dict[str, Any]:
    """Returns the description of each tensor, and leaves the file at the header's end."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length)) if length <= _LONGEST_HEADER else None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError(f"{path} is not a whole safetensors file")
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def read_layout(file: BinaryIO, path: str, name: str | None) -> Layout:
    """Returns the layout of the tensor `name`, or of the only one."""
    tensors = read_header(file, path)
    if name is None and len(tensors) == 1:
        (name,) = tensors
    if name not in tensors:
        raise ValueError(f"{path} holds {list(tensors)[:20]}; name one, as in {path}:NAME")
    try:
        entry = tensors[name]
        shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
        dtype = stored_dtype(torch_dtype(_DTYPES[entry["dtype"]]))
        layout = Layout(shape, dtype, file.tell() + start)
        are_sizes = all(type(size) is int and size >= 0 for size in (*shape, start))
        if shape and are_sizes and layout.file_size == file.tell() + stop:
            return layout
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{path}: {name!r} is not a table of rows, or is damaged: {entry!r:.200}")
