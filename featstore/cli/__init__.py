"""The `featstore` command."""

from __future__ import annotations

import argparse
import io
import signal
import sys
from collections.abc import Sequence

from featstore.cli import convert, doctor, info, pack, plan, top
from featstore.terminal import printable

_COMMANDS = {
    "convert": convert,
    "info": info,
    "plan": plan,
    "pack": pack,
    "doctor": doctor,
    "top": top,
}
"""Each module has `configure(parser)` and `run(args)`, and its docstring is its help."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, or the process's own, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="featstore")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack the letters of users' names.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A job that is told to stop should remove its unfinished output, as it does after Ctrl-C.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _COMMANDS[args.command].run(args)
    except (ValueError, OSError) as error:
        print(f"featstore {args.command}: {printable(_one_line(error))}", file=sys.stderr)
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
