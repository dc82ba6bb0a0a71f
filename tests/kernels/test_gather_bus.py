"""How a GPU's gather treats rows in host memory: few programs read them, in sorted order."""

from unittest import mock

import pytest
import torch

import featstore as fs
from featstore.runtime.devices import open_device
from featstore_kernels import gather as launcher
from featstore_kernels.gather import gather, scatter
from tests.support.tables import assert_same, random_table
from tests.support.threads import programs_limited

ROWS, ABSENT = 1200, 50


@pytest.fixture(params=["simulated", pytest.param("card", marks=pytest.mark.gpu)])
def card(request):
    if request.param == "simulated":
        request.getfixturevalue("cuda")
    return open_device(torch.device("cuda"))


def move(card, kernel, width, on_host, count, with_positions=False):
    """Moves rows of a table whose last `on_host` rows are pinned, and checks every byte."""
    table, batch = (random_table((n, width), torch.uint8, seed=n) for n in (ROWS, count))
    shuffled = torch.Generator().manual_seed(0)
    rows = torch.randperm(ROWS, generator=shuffled)[:count]
    positions = torch.randperm(count, generator=shuffled) if with_positions else torch.arange(count)
    near, far = table[ABSENT : ROWS - on_host].cuda(), table[ROWS - on_host :].pin_memory()
    given = rows.cuda(), batch.cuda(), positions.cuda() if with_positions else None
    card.follow_caller()
    card.launch(kernel, card.segment_table([ABSENT, near, far], width), *given)
    card.wait()

    rows, positions = rows[rows >= ABSENT], positions[rows >= ABSENT]
    if kernel is gather:
        batch[positions] = table[rows]
    else:
        table[rows] = batch[positions]
    assert_same(given[1], batch)
    assert_same(torch.cat([near.cpu(), far]), table[ABSENT:])


@pytest.mark.parametrize(
    ("kernel", "width", "on_host", "count"),
    [(gather, 3, 500, 530), (gather, 2100, 30, 70), (scatter, 132, 1100, 257)],
)
def test_a_capped_launch_moves_rows_of_both_kinds(card, kernel, width, on_host, count):
    with programs_limited(2):
        move(card, kernel, width, on_host, count, with_positions=kernel is scatter)


def test_only_the_capped_programs_touch_the_host_and_none_of_them_the_gpus_rows(cuda):
    from triton.runtime.interpreter import interpreter_builder as builder

    load, words = builder.create_masked_load, {}

    def note(pointers, mask, *args):
        if pointers.data.ndim == 2 and mask.data.any():
            places = {cuda.range_at(int(at)).device for at in pointers.data[:, 0][mask.data[:, 0]]}
            words.setdefault(builder.grid_idx[0], []).append((places, mask.data[:, 0].sum()))
        return load(pointers, mask, *args)

    with programs_limited(1), mock.patch.object(builder, "create_masked_load", note):
        move(open_device(torch.device("cuda")), gather, 64, on_host=60, count=768)
    assert cuda.grids == [1 + 6]
    assert [places for places, _ in words[0]] == [{None}] * len(words[0])
    assert all(places == {0} for program in range(1, 7) for places, _ in words[program])
    # The host's rows are strewn over 48 tiles, but are read in a few well-filled ones.
    assert len(words[0]) <= 6 + sum(rows for _, rows in words[0]) // 16


@pytest.mark.parametrize(("kernel", "with_positions"), [(gather, False), (scatter, True)])
def test_many_rows_of_a_large_pinned_table_are_sorted(card, monkeypatch, kernel, with_positions):
    from featstore_kernels.gather import triton_kernel

    monkeypatch.setattr(launcher, "SMALLEST_SORTED_TABLE", 1000 * 16)
    monkeypatch.setattr(launcher, "FEWEST_SORTED", 40)
    real, seen = triton_kernel.move_rows, []

    class Spy:
        def __getitem__(self, grid):
            def launch(entries, num_segments, rows, *others, **constants):
                seen.append(rows)
                real[grid](entries, num_segments, rows, *others, **constants)

            return launch

    monkeypatch.setattr(triton_kernel, "move_rows", Spy())
    for width, on_host, count in [(16, 1000, 40), (16, 999, 40), (16, 1000, 39), (516, 1000, 40)]:
        move(card, kernel, width, on_host, count, with_positions)
    assert [bool((rows.cpu().diff() > 0).all()) for rows in seen] == [True, False, False, False]


def test_ids_on_the_host_are_put_in_order_there(cuda, monkeypatch):
    monkeypatch.setattr(launcher, "SMALLEST_SORTED_TABLE", 0)
    monkeypatch.setattr(launcher, "FEWEST_SORTED", 0)
    table, ids = torch.arange(8192.0), torch.tensor([8191, 0, 4096, 5, 8191, 4095, 100])
    feature = fs.Feature(table, gpu_cache=0, device="cuda")
    feature.read(ids)
    cuda.reset_counts()
    rows = feature.read(ids)
    assert (cuda.counts["kernels"], cuda.counts["torch ops"]) == (1, 0)
    assert torch.equal(rows.cpu(), table[ids])
    ordered, _ = launcher.roughly_sorted(launcher.SegmentTable([table], 4), ids.numpy())
    assert ordered.tolist() == sorted(ids.tolist())
