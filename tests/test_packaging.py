"""Installs the project away from its checkout, and trains with it there."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

import featstore as fs
from tests.datasets import files
from tests.support.processes import ROOT, run_python

pytestmark = pytest.mark.slow
# With no index, pip must find every dependency among those that are installed already.
OFFLINE = ["--quiet", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=variables, text=True, timeout=400)


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed to a repository of its own."""
    clone = tmp_path / "repository"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All of it"]):
        run("git", *command, cwd=clone)
    return clone


def new_environment(folder):
    """Borrows this one's libraries, which spares downloading torch. Returns its site-packages."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    (borrowed := folder / "borrowed").mkdir()
    for library in Path(site.getsitepackages()[0]).iterdir():
        if "featstore" not in library.name:
            (borrowed / library.name).symlink_to(library)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(str(borrowed))
    return packages


def names_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder) for path in found}


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_it_installs_whole_and_trains(tmp_path, repository, form):
    packages, commands = new_environment(tmp_path / "venv"), tmp_path / "venv" / "bin"
    pip = commands / "python", "-m", "pip"
    origin = f"git+{repository.as_uri()}"
    if form == "wheel":
        run(*pip, "wheel", *OFFLINE, "--no-deps", repository, cwd=tmp_path)
        origin = f"{next(tmp_path.glob('*-py3-none-any.whl'))}[examples]"
    run(*pip, "install", *OFFLINE, origin, cwd=tmp_path)

    for source in (repository / "featstore", repository / "kernels" / "featstore_kernels"):
        assert names_in(packages / source.name) == names_in(source) >= {Path("py.typed")}
    assert (packages / f"gnn_featstore-{fs.__version__}.dist-info/licenses/LICENSE").is_file()

    shutil.move(repository / "examples", tmp_path)
    shutil.rmtree(repository)
    files.write_ondisk(tmp_path / "toy", files.toy(nodes=600, edges=3000))
    assert "600" in run(commands / "featstore", "info", "toy", cwd=tmp_path)
    script = "examples/node_classification.py", "--dataset", "toy", "--cpu-cache", "4KiB"
    printed = run(commands / "python", *script, cwd=tmp_path)
    assert float(printed.split("test accuracy: ")[1].split()[0]) > 0.9


def test_it_works_where_no_folder_can_keep_the_compiled_kernels(tmp_path):
    for source in (ROOT / "featstore", ROOT / "kernels" / "featstore_kernels"):
        shutil.copytree(source, tmp_path / source.name, ignore=lambda *_: ["__pycache__"])
    for folder in list(tmp_path.glob("**/")):
        (folder / "__pycache__").touch()  # Permissions would not stop root.
    code = """
        import os, sys, torch
        os.chdir(sys.argv[1])
        import featstore as fs
        print(fs.__file__, int(fs.Feature(torch.arange(5)).read([3])))
    """
    unset = dict.fromkeys(["PYTHONPATH", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"])
    printed = run_python(code, tmp_path, HOME=os.devnull, **unset)
    assert printed.split() == [str(tmp_path / "featstore" / "__init__.py"), "3"]
