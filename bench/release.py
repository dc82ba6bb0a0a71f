"""Runs a measurement on an earlier commit's source."""

from __future__ import annotations

import subprocess
from functools import partial
from pathlib import Path

from bench import ROOT

RELEASE = "a042298"
"""Version 0.2.0."""


def export(commit: str, folder: Path) -> None:
    """Writes the commit's two packages to a new folder."""
    folder.mkdir()
    run = partial(subprocess.run, check=True, capture_output=True)
    archive = run(["git", "archive", commit, "featstore", "kernels"], cwd=ROOT).stdout
    run(["tar", "-x"], input=archive, cwd=folder)
