"""The peers' conda environments. `python -m bench.environments dgl` prints an interpreter's path.

Each peer needs its own release of torch, so none of them can share ours.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

_OURS = "numba", "psutil", "pyarrow", "pyyaml", "tqdm"  # featstore runs beside each peer.
PACKAGES = {
    "dgl": [
        *("dgl=2.3.0=py311*", "pytorch=2.3.1=cpu*", "torchdata=0.7.1", "numpy<2"),
        # The tests marked `dgl` run here too.
        *(*_OURS, "pytest", "hypothesis", "pandas", "pydantic"),
    ],
    "pyg": ["pyg-lib", "pytorch_geometric", "pytorch=2.7.1=cpu*", *_OURS],
}


class MissingEnvironmentError(RuntimeError):
    pass


def folder(name: str) -> Path:
    return Path.home() / ".cache" / "featstore" / "envs" / name


def interpreter(name: str) -> Path:
    """Return the Python of a peer's environment, which is created on first use."""
    python = folder(name) / "bin" / "python"
    if not python.exists():
        _create(folder(name), PACKAGES[name])
    return python


def _create(prefix: Path, packages: list[str]) -> None:
    micromamba = shutil.which("micromamba")
    if micromamba is None:
        raise MissingEnvironmentError(
            f"{prefix} does not exist, and creating it needs micromamba, which is not on the PATH: "
            "see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
        )
    command = [micromamba, "create", "--yes", "--prefix", str(prefix), "--channel", "conda-forge"]
    try:
        subprocess.run([*command, "python=3.11", *packages], stdout=sys.stderr, check=True)
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)  # Half an environment would pass for a whole one.
        raise


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.environments", description=__doc__)
    parser.add_argument("name", choices=PACKAGES)
    try:
        print(interpreter(parser.parse_args().name))
    except (MissingEnvironmentError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
