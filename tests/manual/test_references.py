"""The manual's links, and its list of public names."""

import importlib
import inspect
import re

import pytest

from tests.manual.pages import PAGES
from tests.support.processes import ROOT

PUBLIC = ["", ".datasets", ".monitor", ".interop.pyg", ".graphbolt"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def parameters(public):
    is_class = inspect.isclass(public)  # Its `__new__` may say less than its `__init__`.
    bare = list(inspect.signature(public.__init__ if is_class else public).parameters.values())
    bare = bare[1:] if is_class else bare
    signature = inspect.Signature([one.replace(annotation=one.empty) for one in bare])
    return str(signature).replace("'", '"')


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES[1:]} <= set(re.findall(r"\w+\.md", PAGES[0].read_text()))


@pytest.mark.parametrize("package", [f"featstore{name}" for name in PUBLIC])
def test_the_api_page_has_every_public_name_as_it_is(package):
    if package.endswith("pyg"):
        pytest.importorskip("torch_geometric")
    module = importlib.import_module(package)
    section = (ROOT / "docs" / "api.md").read_text().split(f"## `{package}`\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    listed = dict(re.findall(r"`(\w+)(\(.*?\))?`", first_cells))
    assert sorted(listed) == sorted(module.__all__)
    written = {name: text for name, text in listed.items() if text}
    assert written == {name: parameters(getattr(module, name)) for name in written}
