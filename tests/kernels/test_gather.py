import numpy as np
import pytest
import torch

from featstore.ids import first_outside
from featstore.runtime import pages
from featstore.runtime.devices import open_device
from featstore_kernels.gather import gather, scatter
from tests.support.tables import assert_same, random_ids, random_table

WIDTHS = [1, 2, 3, 4, 7, 8, 12, 16, 17, 31, 32, 33, 63, 64, 65, 128, 400, 513, 2048, 2052, 8200]
GUARD = 64


class Bench:
    """Runs a kernel on guarded copies of host tensors, and holds it to plain indexing."""

    def __init__(self, device):
        self.device = open_device(torch.device(device))
        self._guards = []

    def place(self, rows, shift=0):
        padded = torch.full((rows.numel() + 2 * GUARD + shift,), 7, dtype=torch.uint8)
        padded[GUARD + shift : -GUARD] = rows.flatten()
        padded = self.upload(padded)
        self._guards += [padded[: GUARD + shift], padded[-GUARD:]]
        return padded[GUARD + shift : -GUARD].view(rows.shape)

    def upload(self, tensor):
        tensor = self.device.upload(tensor)
        self.device.wait()
        return tensor

    def run(self, kernel, segments, rows, batch, positions=None):
        device = self.device
        table = device.segment_table(segments, batch[0].nbytes)
        positions = None if positions is None else self.upload(positions)
        device.launch(kernel, table, self.upload(rows), batch, positions)
        device.wait()
        assert all((guard == 7).all() for guard in self._guards)

    def check(self, kernel, sizes, width, count, scattered=False, shifts=(0, 0)):
        """A negative size is an absent segment."""
        lengths = [abs(size) for size in sizes]
        table = random_table((sum(lengths), width), torch.uint8)
        present = torch.tensor([size > 0 for size in sizes]).repeat_interleave(
            torch.tensor(lengths)
        )
        batch = random_table((count + 5, width), torch.uint8, seed=1)
        shuffle = np.random.default_rng(2).permutation
        rows = torch.from_numpy(shuffle(max(len(table), count)) % len(table))[:count].contiguous()
        positions = torch.from_numpy(shuffle(len(batch))[:count]) if scattered else None
        segments = [
            -size if size < 0 else self.place(part, shifts[0])
            for size, part in zip(sizes, table.split(lengths), strict=True)
        ]
        placed = self.place(batch, shifts[1])

        self.run(kernel, segments, rows, placed, positions)

        moved = present[rows]
        rows, positions = rows[moved], (positions if scattered else torch.arange(count))[moved]
        if kernel is gather:
            batch[positions] = table[rows]
        else:
            table[rows] = batch[positions]
        assert_same(placed, batch)
        for segment, part in zip(segments, table.split(lengths), strict=True):
            if not isinstance(segment, int):
                assert_same(segment, part)


@pytest.fixture
def bench(device):
    return Bench(device)


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


both_ways = pytest.mark.parametrize("kernel", [gather, scatter])


@both_ways
@pytest.mark.parametrize("width", WIDTHS)
def test_widths(bench, kernel, width):
    bench.check(kernel, [5, 1, 8], width, 11, scattered=width % 3 == 0)


@both_ways
@pytest.mark.parametrize("shifts", [(1, 0), (0, 1), (2, 4), (4, 0), (8, 16), (0, 8)], ids=str)
def test_alignments(bench, kernel, shifts):
    bench.check(kernel, [9, 20], 400, 29, shifts=shifts)


@both_ways
@pytest.mark.parametrize(
    "sizes",
    [[7], [0, 5, 0], [-4, 3], [3, -4], [2, 0, -3, 0, 0, 1, -1, 6], [-6], [1] * 16, [1, -2] * 17],
    ids=str,
)
def test_absent_and_empty_segments(bench, kernel, sizes):
    bench.check(kernel, sizes, 24, sum(map(abs, sizes)), scattered=len(sizes) > 2)


@both_ways
@pytest.mark.parametrize("count", [0, 1, 255, 256, 257, 511, 513, 1030])
def test_counts_around_a_tile(bench, kernel, count):
    bench.check(kernel, [600, 500], 8, count, scattered=count > 256)


def test_repeated_rows(bench):
    bench.check(gather, [2, 1], 48, 100)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex64])
def test_a_batch_may_have_any_dtype_and_rank(bench, dtype):
    table, rows = random_table((9, 3, 2), dtype), random_ids(9, 20)
    out = bench.device.empty((20, 3, 2), dtype)
    bench.run(gather, [bench.upload(table)], rows, out)
    assert_same(out, table[rows])


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("card", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("kernel", "width", "scattered", "shifts"),
    [
        (gather, 64, False, (0, 0)),
        (gather, 80, False, (0, 16)),
        (gather, 400, False, (3, 48)),
        (gather, 400, True, (0, 0)),
        (gather, 512, True, (1, 32)),
        (gather, 512, False, (0, 4)),
        (gather, 132, False, (0, 0)),
        (gather, 200_000, False, (0, 0)),
        (scatter, 512, True, (0, 0)),
    ],
)
def test_batches_large_enough_for_threads_and_streaming(bench, kernel, width, scattered, shifts):
    count = (9 << 20) // width
    bench.check(kernel, [count // 3, -10, count - count // 3], width, count, scattered, shifts)


def test_offsets_past_32_bits(bench):
    def untouched(shape):
        if bench.device.torch_device.type == "cuda":
            return bench.device.empty(shape, torch.uint8)
        memory = torch.from_numpy(pages.zeros(shape))
        locks.append(bench.device.page_lock(memory))
        return memory

    locks, count = [], (1 << 32) // 48 + 9
    places = torch.tensor([count - 1, 3, count // 2 + 1])
    table, batch = untouched((count, 48)), untouched((count, 48))
    values, skipped = random_table((3, 48), torch.uint8), 1 << 33
    bench.run(scatter, [skipped, table], places + skipped, bench.place(values))
    bench.run(gather, [skipped, table], places + skipped, batch, places.flip(0))
    assert_same(table[places], values)
    assert_same(batch[places.flip(0)], values)


@pytest.mark.parametrize(
    ("ids", "stop", "position"),
    [([], 0, -1), ([0], 0, 0), ([0, 4], 5, -1), ([4, 5, -1], 5, 1), ([0, -(2**63)], 2**62, 1)],
)
def test_first_outside(ids, stop, position):
    assert first_outside(np.array(ids, np.int64), stop) == position
