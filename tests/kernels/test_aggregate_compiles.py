import pytest
import torch

from featstore_kernels.aggregate import OUTPUTS, aggregate
from featstore_kernels.gather import SegmentTable
from tests.support.triton_compile import ARCHITECTURES, compile_launches

NEWEST = ARCHITECTURES[-1]


def launch(operation, dtype, width, shift=0, count=100):
    dtype = getattr(torch, dtype)
    rows = torch.zeros(count * width + shift, dtype=dtype)[shift:].view(count, width)
    table = SegmentTable([rows] * 3, rows[0].nbytes, backend="triton")
    ids = torch.arange(count + 2)[count % 2 :]
    layer = () if operation == "widen" else (ids[: count + 1], ids[:count], operation == "mean")
    aggregate(table, dtype, ids[:count], rows.to(OUTPUTS[dtype][0], copy=True), *layer)


ALIGNED = [
    *((sm, "mean", "float32", 100) for sm in ARCHITECTURES),
    *((sm, "widen", "bfloat16", 128) for sm in ARCHITECTURES),
    (80, "sum", "float16", 128),
    (90, "mean", "bfloat16", 1024),
    (NEWEST, "mean", "float64", 2),
]
UNALIGNED = [(80, "mean", "float32", 1433), (90, "widen", "float16", 128, 1)]
OTHER_SIZE = (90, "mean", "float32", 100, 0, 1)


@pytest.fixture(scope="module")
def compiled():
    kernels = compile_launches(launch, [*ALIGNED, *UNALIGNED, OTHER_SIZE])
    return {case: kernel for case, (kernel,) in kernels.items()}


@pytest.mark.parametrize("case", ALIGNED, ids=str)
def test_aligned_rows_move_16_bytes_at_a_time(compiled, case):
    kernel = compiled[case]
    assert f".target sm_{case[0]}" in kernel.ptx
    assert set(kernel.access_bytes("st")) == {16}
    assert set(kernel.access_bytes("ld")) == {8, 16}  # The 8 are of ids and addresses.


@pytest.mark.parametrize("case", UNALIGNED, ids=str)
def test_no_load_is_wider_than_the_real_alignment(compiled, case):
    assert set(compiled[case].access_bytes("ld")) == {8, getattr(torch, case[2]).itemsize}


@pytest.mark.parametrize("case", [*ALIGNED, *UNALIGNED], ids=str)
def test_nothing_spills(compiled, case):
    assert compiled[case].spilled_bytes == 0


def test_a_new_batch_size_does_not_recompile(compiled):
    assert compiled[OTHER_SIZE].key == compiled[90, "mean", "float32", 100].key
