"""Measures this checkout beside an earlier commit: `python -m bench.against COMMIT [SUITE ...]`."""
