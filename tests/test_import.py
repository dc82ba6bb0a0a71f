from tests.support.processes import run_python

HEAVY = {"http", "matplotlib", "pyarrow", "pynvml", "tqdm", "triton"}


def test_importing_loads_no_library_before_it_is_needed():
    code = "import sys, numba, torch; had = {*sys.modules}; from featstore import *; "
    code += "print(*{*sys.modules} - had)"
    loaded = run_python(code).split()
    assert "featstore.monitor" in loaded
    assert not HEAVY & {name.partition(".")[0] for name in loaded}


def test_the_packages_names_and_parts_arrive_on_first_use():
    code = """if True:
        import sys, featstore as fs
        assert not hasattr(fs, "__wrapped__") and "torch" not in sys.modules
        assert issubclass(fs.datasets.DatasetError, ValueError)
        assert {*fs.__all__, "__version__"} <= {*dir(fs)}
        print(fs.Feature.__module__, hasattr(fs, "Featur"), hasattr(fs.monitor, "a.b"))
    """
    assert run_python(code).split() == ["featstore.feature", "False", "False"]
