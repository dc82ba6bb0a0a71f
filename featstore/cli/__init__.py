"""The `featstore` command."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "convert": "Turn a dataset, or files of edges, features and labels, into an OnDiskDataset.",
    "info": "Describe a dataset: its graph, features and tasks. Text is read, to count its rows.",
    "plan": "Sample a dataset, and show the hit rate and disk traffic of each cache budget.",
    "doctor": "Say which fast paths this machine has, and how to get the others.",
    "top": "Print the table of a running job's live page.",
}
"""Each is a module here. Only the one that is named is imported, as some need torch."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="featstore")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    argv = sys.argv[1:] if argv is None else argv
    named = next((word for word in argv if word in _COMMANDS), None)
    for name, text in _COMMANDS.items():
        options = commands.add_parser(name, help=text, description=text)
        if name == named:
            module = import_module(f"{__name__}.{name}")
            module.configure(options)
    args = parser.parse_args(argv)
    # A job that is told to stop should remove its unfinished output, as it does after Ctrl-C.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        module.run(args)
    except (ValueError, OSError) as error:
        print(f"featstore {args.command}: {_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines())
