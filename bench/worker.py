"""The child side of `Run.measure`: calls one function and saves what it returns as JSON."""

import importlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    function, arguments, result_file = sys.argv[1:]
    module, name = function.split(":")
    result = getattr(importlib.import_module(module), name)(**json.loads(arguments))
    Path(result_file).write_text(json.dumps(result))
