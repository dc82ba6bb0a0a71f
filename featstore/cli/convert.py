"""Turn a dataset, or files of edges, features and labels, into an OnDiskDataset."""

from __future__ import annotations

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from featstore.cli import info
from featstore.datasets.append import append
from featstore.datasets.convert import Options, convert
from featstore.datasets.formats import read_spec
from featstore.datasets.narrowing import DTYPES
from featstore.datasets.spec import SET_NAMES, TypeName
from featstore.datasets.tabular.input_file import InputFile, names_files
from featstore.datasets.tabular.options import UnclearError
from featstore.datasets.tabular.raw_files import FileOptions, InputsByType
from featstore.runtime.limits import parse_bytes
from featstore.terminal import aligned, printable

_WIDEST_CELL = 40
_NO_TASK = """
No labels were found, so the dataset has no task to train on. To get one, convert again with
--overwrite and either --label-column COLUMN, --labels FILE or, to predict links, --split."""
_SETS = dict(zip(("train", "valid", "test"), SET_NAMES, strict=True))


def configure(parser: argparse.ArgumentParser) -> None:
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument
    add("dataset", nargs="?", type=Path, help="an OnDiskDataset, or a download of OGB or IGB")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to create")
    add("--overwrite", action="store_true", help="replace a dataset that is at --out")
    add("--append", action="store_true", help="add new nodes and edges to the dataset at --out")
    add("--undirected", action=switch, help="give every edge a reverse, unless it has one")
    add("--self-loops", action="store_true", help="give every node a loop, unless it has one")
    add("--dtype", choices=DTYPES, help="for the node features")
    add(
        "--split",
        nargs=3,
        type=float,
        metavar=("TRAIN", "VALID", "TEST"),
        help="random shares of the labelled nodes (default: 0.6 0.2 0.2), or else of the edges",
    )
    add(
        "--split-by-time",
        nargs="*",
        metavar="TIME",
        help="split in the order of time: by the shares, or where validation and test begin",
    )
    add("--seed", type=int, help="for the split (default: 0)")
    add("--memory-limit", metavar="SIZE", help="for the whole process, such as 2GB")

    files = parser.add_argument_group(
        "files, in place of a dataset",
        "FILE is CSV or other text, JSON Lines, Parquet, Arrow, .mtx, .npy, FILE.npz[:ARRAY], "
        "FILE.safetensors[:NAME], or raw as FILE:DTYPE[xWIDTH]. A table may be several files, a "
        "pattern or a folder. In a graph with types, repeat an option as "
        "SOURCE:RELATION:DESTINATION=FILE for edges, and TYPE=FILE for the others.",
    )
    for name, text in {
        "edges": "a source and a destination in each row; other columns become edge features",
        "features": "a row for each node, perhaps with an id and a label",
        "labels": "a label for each node, or rows of an id and a label",
        "node-ids": "the id of each row of features that have none",
        **{name: f"the ids or the masks of the {name} set" for name in _SETS},
    }.items():
        files.add_argument(
            f"--{name}", action="append", nargs="+", default=[], metavar="FILE", help=text
        )
    add = files.add_argument
    add("--num-nodes", action="append", nargs=1, default=[], metavar="N", help="ids are 0 to N-1")
    add(
        "--first-id", type=int, choices=[0, 1], help="the id of the first row, where rows have none"
    )
    add("--regression", action="store_true", help="labels are quantities, even if they are whole")
    add("--drop-unknown", action="store_true", help="drop edges whose ends are not among the nodes")
    add("--allow-disconnected", action="store_true", help="accept files whose ids hardly meet")
    _add_read_options(parser)


def _add_read_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "how to read the files",
        "These apply to every file or, after --for FILE, to that one. A COLUMN is a name, a "
        "position from 1, or -1 for the last.",
    )
    parser.set_defaults(reading=None)
    group.add_argument("--for", dest="scope", type=Path, metavar="FILE")
    add = partial(group.add_argument, action=_ReadOption)
    columns = partial(add, nargs="+", metavar="COLUMN")
    add("--header", nargs=0, const=True, help="the first line names the columns")
    add("--no-header", dest="header", nargs=0, const=False, help="the first line is data")
    add("--no-footer", nargs=0, const=True, help="the last line is data, though it says Total")
    add("--skip-lines", nargs="+", type=int, metavar="N", help="lines to leave out, from 1")
    add("--delimiter", type=_delimiter, help="what is between columns, such as ';' or '\\t'")
    add("--comma", choices=["decimal", "thousands", "list"], help="what a comma in a cell means")
    add("--encoding", type=_encoding, help="such as cp1252 (default: UTF-8, or as marked)")
    add("--missing", nargs="+", metavar="CELL", help="cells that mean no value, beside NA and such")
    add("--fill", type=float, metavar="NUMBER", help="the value of a feature that has none")
    add("--allow-rounding", nargs=0, const=True, help="let floats round large whole numbers")
    add("--string-ids", nargs=0, const=True, help="ids are names, even if they look like numbers")
    add("--transposed", nargs=0, const=True, help="the edges are a row of sources and one of ends")
    add("--edge-columns", nargs=2, metavar=("SRC", "DST"), help="the ends of an edge")
    add("--relation-column", metavar="COLUMN", help="makes a type of edge of each value")
    add("--id-column", nargs="?", const=True, metavar="COLUMN", help="the node that a row is about")
    add("--no-id-column", dest="id_column", nargs=0, const=False, help="rows are nodes in order")
    columns("--label-column", help="the labels")
    add("--time-column", metavar="COLUMN", help="the time of each edge or node, for sampling")
    columns("--feature-columns", help="the only features, in this order")
    columns("--categorical", help="to be numbered, with a vocabulary")
    columns("--ignore-columns", help="to be left out")


class _ReadOption(argparse.Action):
    """Files a value in `reading`, under the file of the last `--for`, or under None."""

    def __call__(self, parser: object, args: Any, values: Any, option: object = None) -> None:
        args.reading = args.reading or {}
        own = args.reading.setdefault(args.scope, {})
        if self.nargs == "+":
            values = [*own.get(self.dest, ()), *values]
        own[self.dest] = self.const if self.nargs == 0 else values


def run(args: argparse.Namespace) -> None:
    options = Options(
        undirected=args.undirected,
        self_loops=args.self_loops,
        dtype=args.dtype,
        split=args.split and tuple(args.split),
        split_by_time=args.split_by_time,
        seed=args.seed,
        memory_limit=args.memory_limit and parse_bytes(args.memory_limit, "--memory-limit"),
        overwrite=args.overwrite,
    )
    if args.dataset and args.append:
        raise ValueError("--append takes files, and not a dataset")
    if bool(args.dataset) == bool(args.edges) and not args.append:
        raise ValueError("name either a dataset's folder or --edges FILE")
    if not 0 <= (args.seed or 0) < 2**63:
        raise ValueError("--seed must be from 0 to 2**63 - 1")
    files = _files(args)
    if args.dataset and files != FileOptions({}):
        raise ValueError("the options that describe files go with --edges, not with a dataset")
    try:
        write = append if args.append else convert
        write(args.dataset or files, args.out, options, lambda line: print(printable(line)))
    except UnclearError as error:
        print(_first_rows(error), end="", flush=True)
        raise
    except OSError as error:
        if error.errno and not error.filename:  # The error for a full disk names no file.
            error.filename = str(args.out)
        raise
    print(f"\n{info.describe(args.out)}")
    if args.edges and not args.append and not read_spec(args.out).tasks:
        print(_NO_TASK)


def _first_rows(error: UnclearError) -> str:
    width = max(map(len, error.first_rows), default=0)
    cut = ([cell[:_WIDEST_CELL] for cell in row] for row in error.first_rows)
    rows = [["", *row, *[""] * (width - len(row))] for row in cut]
    return f"The first rows, as they were read:\n{aligned(rows)}\n" if rows else ""


def _files(args: argparse.Namespace) -> FileOptions:
    def by_type(option: str) -> dict[TypeName, list[str]]:
        values: dict[TypeName, list[str]] = {}
        for texts in getattr(args, option):
            type_name = None
            for text in texts:
                name, _, value = text.partition("=")
                if value and "/" not in name and not names_files(text):
                    type_name, text = name, value
                values.setdefault(type_name, []).append(text)
        return values

    def inputs(option: str) -> InputsByType:
        parsed = {
            name: list(map(InputFile.parse, texts)) for name, texts in by_type(option).items()
        }
        return {name: replace(first, others=tuple(more)) for name, (first, *more) in parsed.items()}

    counts = by_type("num_nodes")
    if any(len(texts) > 1 for texts in counts.values()):
        raise ValueError("--num-nodes is given twice for the same type")
    for_file = dict(args.reading or {})
    return FileOptions(
        **for_file.pop(None, {}),
        for_file=for_file,
        edges=inputs("edges"),
        features=inputs("features"),
        labels=inputs("labels"),
        node_ids=inputs("node_ids"),
        num_nodes={name: _count(text) for name, (text,) in counts.items()},
        sets={name: inputs(key) for key, name in _SETS.items() if getattr(args, key)},
        first_id=args.first_id,
        regression=args.regression,
        drop_unknown=args.drop_unknown,
        allow_disconnected=args.allow_disconnected,
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"--num-nodes takes a whole number, not {text!r}")
    return int(text)


def _delimiter(text: str) -> str:
    if not text or any(char in text for char in '"\r\n'):
        raise argparse.ArgumentTypeError(f"{text!r} cannot separate columns")
    return text.replace("\\t", "\t")


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name
