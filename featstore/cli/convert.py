"""Turn a dataset, or files of edges, features and labels, into an OnDiskDataset."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from featstore.cli import info
from featstore.datasets.convert import Options, convert
from featstore.datasets.narrowing import DTYPES
from featstore.datasets.spec import SET_NAMES, TypeName
from featstore.datasets.tabular.input_file import InputFile
from featstore.datasets.tabular.raw_files import FileOptions
from featstore.runtime.limits import parse_bytes

T = TypeVar("T")
_SETS = dict(zip(("train", "valid", "test"), SET_NAMES, strict=True))


def configure(parser: argparse.ArgumentParser) -> None:
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument
    add("dataset", nargs="?", type=Path, help="an OnDiskDataset, or a download of OGB or IGB")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to create")
    add("--overwrite", action="store_true", help="replace a dataset that is at --out")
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
    add("--seed", type=int, default=0, help="for the split (default: %(default)s)")
    add("--memory-limit", metavar="SIZE", help="for the whole process, such as 2GB")

    files = parser.add_argument_group(
        "files, in place of a dataset",
        "FILE is CSV, TSV or other delimited text (compressed or not), Parquet, .npy, "
        "FILE.npz[:ARRAY], or raw as FILE:DTYPE[xWIDTH]. In a graph with types, repeat an option "
        "as SOURCE:RELATION:DESTINATION=FILE for edges, and TYPE=FILE for the others.",
    )
    for name, text in {
        "edges": "a source and a destination in each row; other numbers become edge features",
        "features": "a row for each node, perhaps with an id first and a label last",
        "labels": "a label for each node, or rows of an id and a label",
        "node-ids": "the id of each row of features that have none",
        **{name: f"the ids or the mask of the {name} set" for name in _SETS},
    }.items():
        files.add_argument(f"--{name}", action="append", default=[], metavar="FILE", help=text)
    add = files.add_argument
    add("--num-nodes", action="append", default=[], metavar="N", help="ids are 0 to N-1, as given")
    add("--edge-columns", nargs=2, metavar=("SRC", "DST"), help="names, or positions from 1")
    add("--label-column", metavar="COLUMN", help="a name, a position from 1, or -1 for the last")
    add("--regression", action="store_true", help="labels are quantities, even if they are whole")
    add("--id-column", action=switch, help="whether the features start with an id")
    add("--header", action=switch, help="whether a first line is a header, where that is unclear")
    add("--string-ids", action="store_true", help="ids are names, even if they look like numbers")


def run(args: argparse.Namespace) -> None:
    options = Options(
        undirected=args.undirected,
        self_loops=args.self_loops,
        dtype=args.dtype,
        split=args.split and tuple(args.split),
        seed=args.seed,
        memory_limit=args.memory_limit and parse_bytes(args.memory_limit, "--memory-limit"),
        overwrite=args.overwrite,
    )
    if bool(args.dataset) == bool(args.edges):
        raise ValueError("name either a dataset's folder or --edges FILE")
    if not 0 <= args.seed < 2**63:
        raise ValueError("--seed must be from 0 to 2**63 - 1")
    files = _files(args)
    if args.dataset and files != FileOptions({}):
        raise ValueError("the options that describe files go with --edges, not with a dataset")
    try:
        convert(args.dataset or files, args.out, options, print)
    except OSError as error:
        if error.errno and not error.filename:  # The error for a full disk names no file.
            error.filename = str(args.out)
        raise
    print(f"\n{info.describe(args.out)}")


def _files(args: argparse.Namespace) -> FileOptions:
    def by_type(option: str, parse: Callable[[str], T]) -> dict[TypeName, T]:
        values: dict[TypeName, T] = {}
        for text in getattr(args, option):
            name, _, value = text.partition("=")
            is_typed = value and "/" not in name and not os.path.exists(text)
            if (type_name := name if is_typed else None) in values:
                raise ValueError(f"--{option.replace('_', '-')} is given twice for the same type")
            values[type_name] = parse(value if is_typed else text)
        return values

    return FileOptions(
        edges=by_type("edges", InputFile.parse),
        features=by_type("features", InputFile.parse),
        labels=by_type("labels", InputFile.parse),
        node_ids=by_type("node_ids", InputFile.parse),
        num_nodes=by_type("num_nodes", _count),
        sets={
            name: by_type(key, InputFile.parse) for key, name in _SETS.items() if getattr(args, key)
        },
        edge_columns=args.edge_columns and tuple(args.edge_columns),
        label_column=args.label_column,
        regression=args.regression,
        id_column=args.id_column,
        header=args.header,
        string_ids=args.string_ids,
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"--num-nodes takes a whole number, not {text!r}")
    return int(text)
