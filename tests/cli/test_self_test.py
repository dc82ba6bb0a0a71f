"""`featstore doctor`: what a GPU needs, and the self-test."""

import re
import sysconfig
from pathlib import Path

import pytest

import featstore_kernels
from featstore.cache import row_cache
from featstore.cli import main, self_test
from featstore_kernels import gather


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


def test_doctor_names_what_tritons_launcher_lacks(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    main(["doctor"])
    assert re.search(r"C compiler +no +no-such-compiler is not found", capsys.readouterr().out)
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: "nowhere")
    main(["doctor"])
    assert re.search(r"Python.h is missing\n.*python3-dev", capsys.readouterr().out)


@pytest.mark.slow
def test_the_cpu_passes(capsys):
    assert main(["doctor", "--self-test", "--device", "cpu"]) == 0
    assert len(re.findall(r"ok +[\d.]+ s", capsys.readouterr().out)) == len(self_test.CHECKS)


@pytest.mark.slow
def test_on_a_gpu_it_launches_every_kernel_in_a_form_that_compiles(cuda, monkeypatch):
    from tests.support.triton_compile import compile_forms

    monkeypatch.setattr(self_test, "ROWS", 400)
    monkeypatch.setattr(gather, "SMALLEST_SORTED_TABLE", 1 << 20)
    monkeypatch.setattr(gather, "FEWEST_SORTED", 100)
    assert main(["doctor", "--self-test"]) == 0
    sources = Path(featstore_kernels.__file__).parent.rglob("triton_kernel.py")
    kernels = re.findall(r"@gpu_kernel[^@]*?def (\w+)", "".join(map(Path.read_text, sources)))
    assert {entry.name for entry in cuda.log if entry.kind == "kernels"} == set(kernels)
    compiled = compile_forms(cuda.forms.values(), 90)
    assert all("ld.global" in kernel.ptx for kernel in compiled)
    assert len(compiled) <= 45, "a first self-test on a card would spend too long compiling"


@pytest.mark.slow
def test_on_a_gpu_it_sorts_ids_on_the_host_and_on_the_device(cuda, monkeypatch):
    from featstore_kernels.gather import triton_kernel

    kernel, launches = triton_kernel.move_rows, []

    class Spy:
        def __getitem__(self, grid):
            def launch(entries, num_segments, rows, *others, **constants):
                launches.append((rows, constants["HAS_POSITIONS"]))
                kernel[grid](entries, num_segments, rows, *others, **constants)

            return launch

    monkeypatch.setattr(triton_kernel, "move_rows", Spy())
    monkeypatch.setattr(self_test, "CHECKS", [self_test.sorted_reads_of_a_large_table])
    assert main(["doctor", "--self-test"]) == 0
    assert [(len(rows), is_moved) for rows, is_moved in launches] == [(1 << 14, True)] * 2
    assert (launches[1][0].cpu().diff() >= 0).all()


def test_a_wrong_row_fails_it(monkeypatch, capsys):
    def read_one_wrong(cache, *args, read=row_cache.RowCache.read, **options):
        rows = read(cache, *args, **options)
        rows[-1, -1] += 1
        return rows

    monkeypatch.setattr(self_test, "CHECKS", self_test.CHECKS[:2])
    monkeypatch.setattr(row_cache.RowCache, "read", read_one_wrong)
    assert main(["doctor", "--self-test", "--device", "cpu"]) == 1
    printed = capsys.readouterr()
    assert re.search(r"reads from each tier +FAILED(.|\n)*Mismatched elements: 1 ", printed.out)
    assert "2 of 2 checks failed on cpu" in printed.err


def test_a_device_that_does_not_exist_is_named(capsys):
    assert main(["doctor", "--self-test", "--device", "gpu"]) == 1
    assert "--device gpu:" in capsys.readouterr().err
