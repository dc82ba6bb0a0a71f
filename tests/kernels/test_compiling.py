"""Machine code from an earlier run is reused, but only for the types and sources that it had."""

import shutil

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
