"""The live page and its server.

This package runs in a small process of its own. It may import only the standard library and, by
relative imports, itself. So it handles `WorkerStats` as the JSON that they arrive in.
"""

LOOPBACK = "127.0.0.1"
REPORT_SECONDS = 1.0
"""How often each rank sends its record."""
