from tests.support.processes import run_python

HEAVY = {"http", "matplotlib", "pyarrow", "pynvml", "tqdm", "triton"}


def test_importing_loads_no_library_before_it_is_needed():
    code = "import sys, numba, torch; had = {*sys.modules}; import featstore; "
    code += "print(*{*sys.modules} - had)"
    loaded = run_python(code).split()
    assert "featstore.monitor" in loaded
    assert not HEAVY & {name.partition(".")[0] for name in loaded}


def test_a_child_can_be_the_first_to_use_what_its_parent_imported():
    code = """
        import os, signal, featstore as fs, numpy as np, torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()  # The child loses the team of threads that this starts.
        if (child := os.fork()) == 0:
            signal.alarm(60)
            fs.Feature(np.ones((50_000, 64))).read(np.arange(50_000))
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code).split() == ["0"]
