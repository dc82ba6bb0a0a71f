"""Reads what `MemoryMonitor.report()` and `featstore top` print."""

import re


def table(output, title):
    """Returns the rows of the table whose title starts with `title`, without the empty cells."""
    text = re.search(rf"^{title}.*\n.*\n((?:.+\n?)+)", output, re.MULTILINE)[1]
    return [re.split(" {2,}", line.strip()) for line in text.splitlines()]


def assert_fits(output):
    assert [line for line in output.splitlines() if len(line) > 100] == []


def assert_fits_and_ends_with_a_report(output):
    assert_fits(output)
    assert table(output, "Memory")[0][0] == "host (resident)"
    assert output.endswith("counting shared pages once.\n")
