"""Each module here times the public calls of one area, beside what a user would otherwise call.

A case is one feature through one interface, at a small and a large size that real jobs have.
A module lists its cases with `@case`. `python -m bench.calls AREA [WORDS]` times some of them.
"""

import pkgutil


def areas() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))
