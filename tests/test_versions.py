"""The releases that the project claims to work with are the ones that it is tested on."""

import re

import pytest
from packaging.version import Version

import featstore as fs
from tests.support.processes import ROOT


def test_the_oldest_environment_has_the_oldest_release_of_each_dependency():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    del extras["dev"]
    pins = (ROOT / ".ci" / "oldest.yml").read_text().replace("pytorch=", "torch=")
    pinned = dict(re.findall(r"- ([\w-]+)=+(\d[\d.]*\d)", pins))
    python = "python" + project["requires-python"]
    for requirement in [python, *sum(extras.values(), project["dependencies"])]:
        name, oldest = requirement.split(">=")
        assert Version(pinned[name]) == Version(oldest), name


def test_the_changelog_has_this_release():
    assert f"\n## {fs.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
