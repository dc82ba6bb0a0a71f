import re

import pytest
import torch

from featstore_kernels.aggregate import SCALED, aggregate
from featstore_kernels.gather import SegmentTable
from tests.support.ptx import row_loop
from tests.support.triton_compile import ARCHITECTURES, compile_launches

NEWEST = ARCHITECTURES[-1]


def launch(operation, dtype, width, shift=0, count=100, wanted=None):
    dtype = SCALED if dtype == "int8" else getattr(torch, dtype)
    stored = width + 4 * (dtype is SCALED)
    rows = torch.zeros(count * stored + shift, dtype=dtype)[shift:].view(count, stored)
    table = SegmentTable([rows] * 3, rows[0].nbytes, backend="triton")
    ids = torch.arange(count + 2)[count % 2 :]
    wanted = getattr(torch, wanted) if wanted else torch.promote_types(dtype, torch.float32)
    own, out = (torch.empty(count, width, dtype=wanted) for _ in range(2))
    layer = (
        () if operation == "widen" else (ids[: count + 1], ids[:count], operation == "mean", own)
    )
    aggregate(table, dtype, ids[:count], out, *layer)


ALIGNED = [
    *((sm, "mean", "float32", 100) for sm in ARCHITECTURES),
    *((sm, "widen", "bfloat16", 128) for sm in ARCHITECTURES),
    (80, "sum", "float16", 128),
    (90, "mean", "bfloat16", 1024),
    (NEWEST, "mean", "float64", 2),
]
UNALIGNED = [(80, "mean", "float32", 1433), (90, "widen", "float16", 128, 1)]
SCALED_ROWS = [(80, "mean", "int8", 128, 0, 100, "bfloat16"), (90, "widen", "int8", 100)]
OTHER_SIZE = (90, "mean", "float32", 100, 0, 1)


@pytest.fixture(scope="module")
def compiled():
    kernels = compile_launches(launch, [*ALIGNED, *UNALIGNED, *SCALED_ROWS, OTHER_SIZE])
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


@pytest.mark.parametrize("case", SCALED_ROWS, ids=str)
def test_int8_is_loaded_four_values_at_a_time(compiled, case):
    assert set(compiled[case].access_bytes("ld")) == {4, 8}


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_loop_over_edges_is_pipelined(compiled, architecture):
    """A pass takes 4 edges. In 0.2.0 it took 1, whose values waited for a chain of 4 loads."""
    kernel = compiled[architecture, "mean", "float32", 100]
    loop = row_loop(kernel.ptx)
    assert loop.row_loads == 4 * 2  # A thread has 16 bytes of each of 2 destinations.
    assert loop.loads_before_rows == 0
    assert loop.dependent_loads <= 3  # This is the search among the segments.
    assert loop.barriers <= 2
    assert re.search(r"\.(req|max)ntid 32\b", kernel.ptx), "a barrier must not involve other warps"


@pytest.mark.parametrize("case", [*ALIGNED, *UNALIGNED, *SCALED_ROWS], ids=str)
def test_nothing_spills(compiled, case):
    assert compiled[case].spilled_bytes == 0


def test_a_new_batch_size_does_not_recompile(compiled):
    assert compiled[OTHER_SIZE].key == compiled[90, "mean", "float32", 100].key
