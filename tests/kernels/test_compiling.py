"""Machine code from an earlier run is reused, but only for the types and sources that it had."""

import importlib
import shutil
import sys

import numba
import numpy as np
import pytest

from featstore_kernels.compiling import c_function, kernel
from tests.support.processes import ROOT, run_python


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path


def first(values):
    return values[0]


def do_nothing(value):
    pass


def run_on_two_types():
    """Compiles `first` as a new process would, and returns its results and its cache hits."""
    compiled = kernel(first)
    results = [compiled(np.array([7], dtype)) for dtype in (np.int32, np.float32)]
    return results, compiled.stats.cache_hits.total()


def test_a_later_run_compiles_nothing(cache):
    assert [run_on_two_types() for _ in range(2)] == [([7, 7], 0), ([7, 7], 2)]
    assert [c_function(do_nothing, numba.int64).cache_hits for _ in range(2)] == [0, 1]


def test_code_that_another_rank_saved_for_other_types_is_compiled_again(cache):
    run_on_two_types()
    # Two ranks that save at the same moment can both write the file of the same number.
    for_integers, for_floats = sorted(cache.rglob("*.nbc"))
    shutil.copy(for_floats, for_integers)
    assert [run_on_two_types() for _ in range(2)] == [([7, 7], 1), ([7, 7], 2)]


def test_code_without_bounds_checks_does_not_stand_in_for_code_with_them(cache, monkeypatch):
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 0)
    kernel(first)(np.ones(1))
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    with pytest.raises(IndexError):
        kernel(first)(np.ones(1)[:0])


def test_outdated_code_is_not_loaded_while_another_rank_replaces_it(cache, monkeypatch):
    def compile_and_call(value):
        (cache / "edited.py").write_text(f"VALUE = {value}\ndef call(): return VALUE")
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        return kernel(importlib.import_module("edited").call)()

    monkeypatch.syspath_prepend(cache)
    assert compile_and_call(1) == 1
    [file] = cache.rglob("*.nbc")
    outdated = file.read_bytes()
    assert compile_and_call(22) == 22
    file.write_bytes(outdated)  # Numba saves its index first, and the code a moment later.
    assert compile_and_call(22) == 22


def test_numbas_switch_for_debugging_leaves_the_function_as_it_is(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert kernel(first) is first


def test_a_kernel_follows_an_edit_to_a_function_in_another_file(cache):
    package = cache / "featstore_kernels"
    package.mkdir()
    shutil.copy(ROOT / "kernels" / "featstore_kernels" / "compiling.py", package)
    header = "from featstore_kernels.compiling import inlined, kernel\n"
    (package / "__init__.py").touch()
    (package / "caller.py").write_text(
        f"{header}from featstore_kernels.callee import value\n@kernel\ndef call(): return value()"
    )
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from featstore_kernels.caller import call
        print(call())
    """
    for value in (1, 22):
        (package / "callee.py").write_text(f"{header}@inlined\ndef value(): return {value}")
        assert int(run_python(script, cache)) == value
