"""Imports point one way, and an epoch stays within a few files."""

import ast
import graphlib
import re

from tests.support.processes import ROOT, run_python


def part(module):
    return module.removeprefix("featstore.").partition(".")[0]


def levels():
    table = re.search(r"(^\|.*\n)+", (ROOT / "docs" / "architecture.md").read_text(), re.M)[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()]
    return {name: level for level, names in enumerate(rows) for name in names}


def imports():
    """For each of our modules, those of ours that it imports: in functions and for types too."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for root, package in ((ROOT, "featstore"), (ROOT / "kernels", "featstore_kernels"))
        for file in (root / package).rglob("*.py")
    }
    found = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                names = {f"{node.module}.{alias.name}" for alias in node.names}
                found[module] |= {name if name in files else node.module for name in names}
    return {module: imported & files.keys() for module, imported in found.items()}


def test_imports_point_down_the_table_of_the_architecture_page():
    level, found = levels(), imports()
    del found["featstore"], found["featstore.__main__"]  # They only name what the others define.
    assert set(level) == set(map(part, found))
    pairs = {(part(module), part(other)) for module in found for other in found[module]}
    assert not {(a, b) for a, b in pairs if a != b and level[a] >= level.get(b, -1)}


def test_no_modules_import_each_other_in_a_circle():
    found = imports()
    assert len([*graphlib.TopologicalSorter(found).static_order()]) == len(found)


def test_a_second_epoch_from_disk_enters_at_most_35_files(tmp_path):
    script = f"""
        import pathlib, sys, threading
        import featstore as fs
        from tests.pipeline import world

        files = set()
        def note(frame, event, argument):
            if event == "call":
                files.add(frame.f_code.co_filename)

        threading.setprofile(note)
        sys.setprofile(note)
        store = world.make_store(pathlib.Path({str(tmp_path)!r}))
        loader = fs.DataLoader(world.fetched(store, world.OUTSIDERS[:2000], 20))
        list(loader)
        read_before = store.stats().disk_bytes_read
        files.clear()
        list(loader)
        sys.setprofile(None)
        assert store.stats().disk_bytes_read > read_before
        print(*files, sep="\\n")
    """
    ours = str(ROOT / "featstore"), str(ROOT / "kernels")
    entered = [name for name in run_python(script).splitlines() if name.startswith(ours)]
    assert 10 < len(entered) <= 35, sorted(entered)
