from tests.support.processes import run_python

HEAVY = {"http", "matplotlib", "pyarrow", "pynvml", "tqdm", "triton"}


def test_importing_loads_no_library_before_it_is_needed():
    code = "import sys, numba, torch; had = {*sys.modules}; import featstore; "
    code += "print(*{*sys.modules} - had)"
    loaded = run_python(code).split()
    assert "featstore.monitor" in loaded
    assert not HEAVY & {name.partition(".")[0] for name in loaded}
