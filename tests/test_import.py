import subprocess
import sys

HEAVY = {"http", "matplotlib", "pyarrow", "pynvml", "tqdm", "triton"}


def test_importing_loads_no_library_before_it_is_needed():
    code = "import sys, numba, torch; had = {*sys.modules}; import featstore; "
    code += "print(*{*sys.modules} - had)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "featstore.monitor" in loaded
    assert not HEAVY & {name.partition(".")[0] for name in loaded}
