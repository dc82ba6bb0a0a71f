"""File systems of a test's own, where this process may mount them."""

import contextlib
import subprocess

import pytest


@contextlib.contextmanager
def mounted(folder, kind, options):
    folder.mkdir()
    command = ["mount", "-t", kind, "-o", options, kind, folder]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"cannot mount {kind} here")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
