import os

import pytest
import torch

from featstore.runtime import pages
from featstore.runtime.devices import open_device
from featstore_kernels.aggregate import OUTPUTS, aggregate
from tests.support.layers import FLOATS, random_layer, random_numbers, reference, widened
from tests.support.tables import assert_same, random_ids

GUARD = 7.0


def run(device, segments, rows, layer=(None, None), reduce="sum", dtype=None):
    """The kernel's output, which has a guard row on each side."""
    device, last = open_device(torch.device(device)), segments[-1]
    count = len(rows) if layer[0] is None else len(layer[0]) - 1
    padded = torch.full((count + 2, *last.shape[1:]), GUARD, dtype=dtype or OUTPUTS[last.dtype][0])
    padded, rows, *layer = (t if t is None else device.upload(t) for t in (padded, rows, *layer))
    segments = [part if isinstance(part, int) else device.upload(part) for part in segments]
    table = device.segment_table(segments, last[0].nbytes)
    device.launch(aggregate, table, last.dtype, rows, padded[1:-1], *layer, reduce == "mean")
    device.wait()
    assert (padded[[0, -1]] == GUARD).all()
    return padded[1:-1].cpu()


def check(device, table, sizes, destinations, most=3, reduce="mean"):
    rows = random_ids(len(table), 2 * destinations + 1)
    layer = random_layer(destinations, len(rows), most)
    out = run(device, table.split(sizes), rows, layer, reduce)
    torch.testing.assert_close(out, reference(table[rows], *layer, reduce))


@pytest.mark.parametrize(
    ("width", "dtype"),
    list(zip([1, 3, 15, 16, 17, 33, 100, 128, 130, 257, 300, 520], FLOATS * 3, strict=True)),
    ids=str,
)
def test_widths(device, width, dtype):
    check(device, random_numbers((14, width), dtype), [5, 1, 8], 5)


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dtypes(device, dtype, reduce):
    check(device, random_numbers((9, 3, 7), dtype), [9], 6, reduce=reduce)


@pytest.mark.parametrize("destinations", [0, 1, 127, 128, 129])
def test_counts_around_a_tile(device, destinations):
    check(device, random_numbers((30, 4)), [0, 20, 0, 10], destinations, most=2)


def test_every_degree_up_to_several_passes(device):
    table, degrees = random_numbers((50, 5)), torch.arange(19) * 7 % 19
    rows, indptr = random_ids(50, 60), torch.cat([degrees[:1], degrees.cumsum(0)])
    layer = indptr, random_ids(60, int(indptr[-1]))
    out = run(device, table.split([20, 30]), rows, layer)
    torch.testing.assert_close(out, reference(table[rows], *layer, "sum"))


def test_a_layer_with_no_edges_gives_zeros(device):
    check(device, random_numbers((4, 20)), [4], 3, most=0)


def test_sums_are_not_narrow(device):
    table = torch.tensor([[60_000.0], [1.0]], dtype=torch.float16)
    layer = torch.tensor([0, 3]), torch.tensor([0, 0, 1])
    assert run(device, [table], torch.arange(2), layer).item() == 120_001


def test_a_row_that_is_not_finite_spoils_only_its_own_sums(device):
    table = torch.tensor([[torch.nan], [torch.inf], [2.0]])
    layer = torch.tensor([0, 2, 3, 3]), torch.tensor([1, 2, 2])
    assert run(device, [table], torch.arange(3), layer).tolist() == [[torch.inf], [2], [0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_narrow_value_is_widened_exactly(device, dtype):
    on_interpreter = device != "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    bits = torch.arange(-(2**15), 2**15).short().view(-1, 256)[:: 31 if on_interpreter else 1]
    table = bits.contiguous().view(dtype)
    rows = torch.arange(len(table)).flip(0)
    out, expected = run(device, [table], rows), widened(table[rows])
    assert torch.equal(out.isnan(), expected.isnan())
    assert_same(out[~out.isnan()], expected[~out.isnan()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # From the interpreter.
def test_values_are_rounded_as_torch_rounds_them(device, dtype):
    """Around every tie between two 16-bit values, which includes overflow and the subnormals."""
    on_interpreter = device != "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    narrow = torch.arange(-(2**15), 2**15).short().view(dtype).float().view(torch.int32)
    tie = 1 << (12 if dtype is torch.float16 else 15)
    bits = narrow[:, None] + torch.tensor([0, 1, tie - 1, tie, tie + 1, 2 * tie - 1]).int()
    subnormal_ties = (torch.arange(3 * 1024) / 2**25).view(-1, 192)
    table = torch.cat([bits.view(torch.float32).view(-1, 192), subnormal_ties])
    table = table[:: 127 if on_interpreter else 1].contiguous()
    out, expected = run(device, [table], torch.arange(len(table)), dtype=dtype), table.to(dtype)
    assert torch.equal(out.isnan(), expected.isnan())
    assert_same(out[~out.isnan()], expected[~out.isnan()])


@pytest.mark.parametrize(("width", "most"), [(21, 1500), (2100, 3)])
def test_a_16_bit_sum_is_rounded_only_once(width, most):
    table, rows = random_numbers((30, width), torch.float16), random_ids(30, 40)
    given = "cpu", [table], rows, random_layer(6, 40, most), "mean"
    assert_same(run(*given, torch.bfloat16), run(*given).bfloat16())


def test_ids_past_32_bits(device):
    table, layer = random_numbers((5, 16), torch.float16), random_layer(3, 5)
    out = run(device, [1 << 33, table], torch.arange(5) + (1 << 33), layer)
    torch.testing.assert_close(out, reference(table, *layer, "sum"))


def test_offsets_past_32_bits():
    table = torch.from_numpy(pages.zeros(((1 << 32) // 48 + 9, 12), "float32"))
    rows, layer = torch.tensor([len(table) - 1, 3, len(table) // 2 + 1]), random_layer(3, 3)
    table[rows] = random_numbers((3, 12))
    torch.testing.assert_close(
        run("cpu", [table], rows, layer), reference(table[rows], *layer, "sum")
    )


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("card", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(("destinations", "most"), [(5000, 10), (3, 2000)])
def test_large_layers_sum_in_one_order_on_any_number_of_threads(device, destinations, most):
    table, rows = random_numbers((3000, 100)), random_ids(3000, 6000)
    layer, threads = random_layer(destinations, len(rows), most), torch.get_num_threads()
    outputs = []
    try:
        for count in (1, 4):
            torch.set_num_threads(count)
            outputs.append(run(device, table.split([1000, 7, 1993]), rows, layer, "mean"))
    finally:
        torch.set_num_threads(threads)
    assert_same(*outputs)
    torch.testing.assert_close(outputs[0], reference(table[rows], *layer, "mean"))
