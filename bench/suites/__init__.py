"""Each module here is a suite of `python -m bench`: a docstring and `main(run: Run) -> None`.

A suite times things through `run.measure`, and reports through `run.table` and `run.target`.
Modules whose names start with an underscore are helpers. `SUITE.FUNCTION` runs only one part.
"""

import importlib
import pkgutil

from bench.harness import Run


def names() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def run_suite(run: Run, name: str) -> None:
    """Import the suite inside its own section, so that a broken one fails alone."""
    module, _, part = name.partition(".")

    def main(run: Run) -> None:
        getattr(importlib.import_module(f"{__name__}.{module}"), part or "main")(run)

    run.suite(name, main)
