"""Whether this process is the `featstore` command, which loads torch only if it needs tensors.

Any other program gets the public names as it imports their package. On first use would be too
late: that may come in a forked child, on several threads at once, or after the main thread's end.
"""

import os
import sys

_first, _second = [*sys.orig_argv[1:3], "", ""][:2]
IS_COMMAND = os.path.basename(_second if _first == "-m" else _first) == "featstore"
