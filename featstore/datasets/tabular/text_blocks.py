"""Reads a text file as blocks of whole records in UTF-8, whatever its compression and encoding."""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path

import pyarrow as pa

from featstore.datasets.lazy_array import DatasetError
from featstore.datasets.tabular.options import ReadOptions

BLOCK_BYTES = 2 << 20
LONGEST_LINE = 16 << 20
QUOTED = rb'(?<![^,;|:\s])"[^"]*(?:""[^"]*)*"(?![^,;|:\s])'
"""A whole field in quotes, which may span lines."""
_RECORD = re.compile(rb'(?:[^\r\n"]+|%s|")*(?:\r\n|\r|\n|\Z)' % QUOTED)
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh9": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}


def read_blocks(path: Path, options: ReadOptions) -> Generator[bytes, None, None]:
    """Yields the text in blocks. The lines that `options` skips are left blank."""
    blocks, first = _blocks(path, options), 1
    for block in blocks:
        if first <= max(options.skip_lines, default=0):
            lines = block.splitlines(keepends=True)
            for number in options.skip_lines:
                if 0 <= number - first < len(lines):
                    lines[number - first] = b" \n"
            block, first = b"".join(lines), first + len(lines)
        yield block


def records(block: bytes) -> list[bytes]:
    """Splits a block into lines with their ends, except at line ends inside quotes."""
    if b'"' not in block:
        return block.splitlines(keepends=True)
    return [record for record in _RECORD.findall(block) if record]


def count_lines(text: bytes) -> int:
    """Counts line ends of any kind."""
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def decode(line: bytes, place: str, options: ReadOptions) -> str:
    if b"\0" in line:
        raise DatasetError(f"{place}: holds binary data, and is in no format that is read")
    try:
        return line.decode()
    except UnicodeDecodeError:
        choices = {"if Windows saved it in Western Europe": ["--encoding", "cp1252"]}
        shown = [[line[:80].decode(errors="backslashreplace")]]
        raise options.unclear(f"{place}: is not UTF-8 text", choices, shown) from None


def _blocks(path: Path, options: ReadOptions) -> Iterator[bytes]:
    try:
        with _open(path, options.encoding) as stream:
            rest = stream.read(3).removeprefix(b"\xef\xbb\xbf")
            while data := stream.read(BLOCK_BYTES):
                rest += data
                if len(data) == BLOCK_BYTES and (end := _last_record_end(rest)):
                    yield rest[:end]
                    rest = rest[end:]
                elif len(rest) > LONGEST_LINE:
                    raise DatasetError(f"{path}: has a line of over 16 MiB; is it text?")
    except UnicodeError as error:
        raise DatasetError(f"{path}: is in another encoding, or is not text ({error})") from None
    except OSError as error:
        raise DatasetError(f"{path}: cannot be read to its end ({error})") from None
    if rest:
        yield rest


def _open(path: Path, encoding: str | None) -> pa.NativeFile:
    with path.open("rb") as file:
        start = file.read(4)
    named = (name for magic, name in _COMPRESSIONS.items() if start.startswith(magic))
    compression = next(named, "detect")
    with pa.input_stream(str(path), compression) as stream:
        encoding = encoding or json.detect_encoding(stream.read(4)).removesuffix("-sig")
    return pa.transcoding_input_stream(pa.input_stream(str(path), compression), encoding, "utf-8")


def _last_record_end(text: bytes) -> int:
    """Returns the place after the last line end that is outside quotes, or 0."""
    end = last = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1
    quotes = text.count(b'"', 0, end) if b'"' in text else 0
    while quotes % 2:
        start = text.rfind(b"\n", 0, text.rfind(b'"', 0, end)) + 1
        quotes, end = quotes - text.count(b'"', start, end), start
    # A stray quote, as in 5" disk, is never closed, and must not make one block of the file.
    return end or (last if len(text) > LONGEST_LINE // 2 else 0)
