"""Starts the server, with nothing but this folder and the standard library.

Importing `featstore` would bring torch's memory and start-up time with it, so empty packages stand
in for the two above this one.
"""

import sys
import types
from pathlib import Path

if __name__ == "__main__":
    for name, levels_up in {"featstore": 2, "featstore.monitor": 1}.items():
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(Path(__file__).parents[levels_up])]

    from featstore.monitor.dashboard.server import main

    main()
