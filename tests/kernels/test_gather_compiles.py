from unittest import mock

import pytest
import torch

from featstore_kernels.gather import SegmentTable, gather, scatter
from tests.support.threads import programs_limited
from tests.support.triton_compile import ARCHITECTURES, compile_launches

NEWEST = ARCHITECTURES[-1]


def launch(operation, row_bytes, table_shift=0, batch_shift=0, segments=3, count=100):
    def rows(shift):
        return torch.zeros(count * row_bytes + shift, dtype=torch.uint8)[shift:].view(count, -1)

    table = SegmentTable([rows(table_shift)] * segments, row_bytes, backend="triton")
    ids = torch.arange(count + 1)[count % 2 :][:count]
    if operation == "divided":
        table.has_gpu_rows = True
        with programs_limited(80), mock.patch.object(torch.Tensor, "is_cuda", True):
            gather(table, ids, rows(batch_shift), ids)
    elif operation == "gather":
        gather(table, ids, rows(batch_shift))
    else:
        scatter(table, ids, rows(batch_shift), ids)


ALIGNED = [
    *((sm, op, 400) for sm in ARCHITECTURES for op in ("gather", "scatter")),
    *((sm, "gather", 512) for sm in ARCHITECTURES),
    (80, "divided", 512),
    (90, "divided", 400),
    (90, "divided", 4096),
    (80, "gather", 16, 0, 0, 1),
    (90, "gather", 4096, 0, 0, 100),
    (NEWEST, "scatter", 3072),
]
UNALIGNED = {
    (80, "gather", 33): 1,
    (90, "gather", 1): 1,
    (90, "divided", 132): 4,
    (NEWEST, "gather", 5732): 4,
    (90, "scatter", 400, 8): 8,
    (NEWEST, "scatter", 512, 4): 4,
    (90, "gather", 400, 0, 4): 4,
    (80, "scatter", 400, 2): 2,
}
OTHER_SIZES = [(90, "gather", 400, 0, 0, n, count) for n, count in [(3, 1), (4, 16), (3, 4097)]]


@pytest.fixture(scope="module")
def compiled():
    kernels = compile_launches(launch, [*ALIGNED, *UNALIGNED, *OTHER_SIZES])
    return {case: kernel for case, (kernel,) in kernels.items()}


@pytest.mark.parametrize("case", ALIGNED, ids=str)
def test_aligned_rows_move_16_bytes_at_a_time(compiled, case):
    kernel = compiled[case]
    assert f".target sm_{case[0]}" in kernel.ptx
    stores = kernel.access_bytes("st")
    assert set(stores) == {16}
    # The other loads are of ids and addresses.
    assert kernel.access_bytes("ld").count(16) >= len(stores)
    assert min(kernel.access_bytes("ld")) >= 8


@pytest.mark.parametrize(("case", "alignment"), UNALIGNED.items(), ids=str)
def test_no_access_is_wider_than_the_real_alignment(compiled, case, alignment):
    assert max(compiled[case].access_bytes("st")) <= alignment


@pytest.mark.parametrize("case", [*ALIGNED, *UNALIGNED], ids=str)
def test_nothing_spills(compiled, case):
    assert compiled[case].spilled_bytes == 0


def test_a_new_batch_size_does_not_recompile(compiled):
    assert {compiled[case].key for case in OTHER_SIZES} == {compiled[90, "gather", 400].key}
