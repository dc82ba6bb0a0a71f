"""Imports point down the first table of docs/architecture.md."""

import ast
import re

from tests.support.processes import ROOT

# `Feature(group=...)` and `FeatureStore.distribute` import it when they are called.
UPWARDS = {("feature", "distributed"), ("store", "distributed")}


def part(module):
    return module.removeprefix("featstore.").partition(".")[0]


def levels():
    table = re.search(r"(^\|.*\n)+", (ROOT / "docs" / "architecture.md").read_text(), re.M)[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()]
    return {name: level for level, names in enumerate(rows) for name in names}


def imports():
    """(importer, imported) for every absolute import, also inside functions."""
    for root, package in ((ROOT, "featstore"), (ROOT / "kernels", "featstore_kernels")):
        for file in (root / package).rglob("*.py"):
            importer = part(".".join(file.relative_to(root).with_suffix("").parts))
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    yield from ((importer, prefix + alias.name) for alias in node.names)


def test_imports_point_down_the_table():
    level, found = levels(), [pair for pair in imports() if not pair[0].startswith("__")]
    assert set(level) == {importer for importer, _ in found}
    ours = {(importer, part(name)) for importer, name in found if name.startswith("featstore")}
    assert {(a, b) for a, b in ours if a != b and level[a] >= level.get(b, -1)} == UPWARDS
