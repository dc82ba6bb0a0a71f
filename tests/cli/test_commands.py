import errno
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import featstore as fs
from featstore.cli import doctor, main
from featstore.datasets import open_dataset
from featstore.runtime.limits import parse_bytes
from featstore_kernels.disk import uring
from tests.datasets import files
from tests.datasets.files import edges_of, toy, write
from tests.support.processes import ROOT, run_python


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEATSTORE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def featstore(capsys):
    def run(command, status=0):
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == status
        return re.sub(" +", " ", err or out)

    return run


def test_convert_then_info(tmp_path, featstore):
    files.write_ogb_text(tmp_path / "products", toy())
    assert "edges 300, which open as 600" in featstore("info products")
    printed = featstore("convert products --out data --dtype float16 --memory-limit 64GB")
    assert printed.endswith(featstore("info data"))
    for line in ("nodes 60", "edges 600", "feat 60 x 4 float16, 480 B", "num_classes 3", "set 30"):
        assert line in printed


def test_convert_files_with_types(tmp_path, featstore):
    write(tmp_path / "rated.csv", "user,film,stars\nann,10,4\nbob,30,5\nann,30,1\n")
    write(tmp_path / "films.csv", "id,length,genre\n30,1.5,comedy\n10,2.5,drama\n")
    printed = featstore(
        "convert --edges user:rated:film=rated.csv --features film=films.csv --out data"
        " --label-column genre --split 1 0 0"
    )
    assert "films.csv: ids in column 'id'; labels in column 'genre'" in printed
    data = open_dataset("data")
    assert edges_of(data.graph, "user:rated:film") == [[0, 0], [0, 1], [1, 0]]
    assert data.feature.read("edge", "user:rated:film", "stars").tolist() == [[4], [5], [1]]
    assert data.tasks[0].train_set[:]["film"][1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert --out o", "either a dataset's folder or --edges"),
        ("convert --out o --edges none.csv", "none.csv does not exist"),
        ("convert --out o --edges e.csv --edges e.csv", "given twice"),
        ("convert --out o --edges a:b=e.csv", "SOURCE:RELATION:DESTINATION"),
        ("convert --out o --edges e.csv --labels paper=e.csv", "no edge file has the type 'paper'"),
        ("convert --out o --edges e.csv --num-nodes 1 --split .8 .2 .1", "add up to at most 1"),
        ("convert --out o --edges e.csv --num-nodes 1", "e.csv, line 1: 1 is not among"),
        ("convert --out o --edges e.csv --memory-limit 1MB", "--memory-limit of at least"),
        ("convert --out o --edges e.csv --memory-limit lots", "--memory-limit must be"),
        ("convert --out e.csv/o --edges e.csv", "Not a directory"),
        ("convert toy --out o --labels e.csv", "go with --edges"),
        ("info e.csv", "not a folder with"),
        ("plan toy --fanouts ten", "whole numbers"),
        ("plan toy --fanouts 5 --task 1", "no task 1"),
        ("plan toy --fanouts 5 --batch-size 0", "batch_size"),
        ("doctor nowhere", "nowhere: No such file"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, featstore, command, message):
    write(tmp_path / "e.csv", "0,1\n")
    files.write_ondisk(tmp_path / "toy", toy())
    assert message in featstore(command, status=1)
    assert not (tmp_path / "o").exists()


def test_info_prints_no_control_characters(tmp_path, featstore):
    metadata = files.write_ondisk(tmp_path / "toy", toy()) / "metadata.yaml"
    write(metadata, metadata.read_text() + 'dataset_name: "a\\e[2Jb"\n')
    assert "dataset a\\x1b[2Jb" in featstore("info toy")


def test_plan_predicts_what_a_loader_then_does(tmp_path, featstore):
    graph, rng = toy(nodes=30_000, edges=300_000, width=64), np.random.default_rng(0)
    graph.edges[:, 0] = graph.nodes * rng.random(len(graph.edges)) ** 8
    files.write_ondisk(tmp_path / "toy", graph)
    printed = featstore("plan toy --fanouts 5,5 --batch-size 64 --budgets 0 2MB 8MB --plot p.png")
    none, some, whole = (
        float(rate) / 100 for rate in re.findall(r"([\d.]+)% [\d.]+ \w*B", printed)
    )
    assert (none, whole) == (0, 1)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    data = open_dataset("toy", cpu_cache="2MB")
    pipe = fs.ItemSampler(data.tasks[0].train_set, batch_size=64, shuffle=True, seed=1)
    pipe = pipe.sample_neighbor(data.graph, [5, 5])
    loader = fs.DataLoader(pipe.fetch_feature(data.feature, ["feat"]))
    assert sum(1 for _ in loader) == 235
    stats = data.feature.stats()
    from_disk = (stats.disk.hits + stats.prefetched_rows) / stats.rows_requested
    assert some == pytest.approx(1 - from_disk, abs=0.07)
    traffic = re.findall(r"% ([\d.]+ \w*B)", printed)[1]
    assert parse_bytes(traffic, "") == pytest.approx(stats.disk_bytes_read, rel=0.2)


def test_plan_sees_that_a_budget_holds_all_that_is_ever_sampled(tmp_path, featstore):
    graph = toy(nodes=30_000, edges=300_000, width=64)
    graph.edges[:, 0] %= 9_000
    graph.splits[0] = np.arange(9_000)
    files.write_ondisk(tmp_path / "toy", graph)
    assert "% 100.0% 0 B" in featstore("plan toy --fanouts 3 --batch-size 64 --budgets 5MB")


def test_plan_on_a_typed_graph(tmp_path, featstore):
    files.write_ogb_typed(tmp_path / "mag", toy())
    assert "100% 100.0% 0 B" in featstore("plan mag --fanouts -1 3 --undirected")


def test_doctor_says_how_to_get_what_is_missing(tmp_path, monkeypatch, featstore):
    def refuse():
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(uring, "IoUring", refuse)
    monkeypatch.setattr(doctor, "HUGE_PAGE_SETTING", write(tmp_path / "thp", "always [never]"))
    printed = featstore("doctor")
    assert re.search(r"io_uring no Operation not permitted.*\n .*seccomp", printed)
    assert re.search(r"huge pages no .*never\n .*echo madvise", printed)
    assert [path.name for path in tmp_path.iterdir()] == ["thp"]
    write(tmp_path / "thp", "[madvise] never")
    assert "huge pages ok" in featstore("doctor thp")


def run_interpreter(*arguments):
    variables = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"}
    return subprocess.check_output([sys.executable, *arguments], env=variables, text=True)


def test_the_command_runs_as_a_module_and_as_a_script(tmp_path):
    write(tmp_path / "e.csv", "0,1,0.5\n")
    write(tmp_path / "x.csv", "id,x,label\n0,1.5,a\n1,2.5,b\n")
    write(tmp_path / "bin/featstore", "from featstore.cli import main; raise SystemExit(main())")
    for words in (
        "-m featstore convert --edges e.csv --features x.csv --undirected --out o",
        "bin/featstore info o",
    ):
        assert "node feature feat" in run_interpreter(*words.split())


def test_a_users_script_named_featstore_gets_the_public_names(tmp_path):
    code = "import featstore as fs; print(fs.Feature.__name__, fs.datasets.Task.__name__)"
    script = write(tmp_path / "bin/featstore", code)
    assert run_interpreter(script).split() == ["Feature", "Task"]


@pytest.mark.slow
def test_a_conversion_stays_within_the_least_limit_that_it_accepts(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))  # Compiling counts too.
    edges = np.random.default_rng(0).integers(1_000_000, size=(30_000_000, 2))
    write(tmp_path / "e.npy", edges)
    code = """
        import contextlib, io, re
        from featstore.cli import main
        command = "convert --edges e.npy --num-nodes 1000000 --undirected --out o --memory-limit"
        with contextlib.redirect_stderr(io.StringIO()) as refusal:
            main([*command.split(), "1MiB"])
        limit = int(re.search(r"(\\d+)MiB", refusal.getvalue())[1]) + 8  # For a bit an edge.
        assert main([*command.split(), f"{limit}MiB"]) == 0
        print(limit * 1024, re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    """
    limit, peak = map(int, run_python(code).split()[-2:])
    assert peak <= limit


@pytest.mark.slow
def test_python_dash_m():
    usage = subprocess.check_output([sys.executable, "-m", "featstore", "convert", "-h"], text=True)
    assert "--memory-limit" in usage
