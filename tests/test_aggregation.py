"""`Feature.aggregate` and `read(dtype=)` over every tier."""

from unittest import mock

import pytest
import torch

import featstore as fs
from featstore.cache import row_cache
from tests.support.layers import assert_aggregated, random_layer, random_numbers
from tests.support.tables import assert_same, break_rows_from, random_ids, stored

TABLE = random_numbers((300, 24), torch.float16)
SLOT = TABLE[0].nbytes + 50
IDS, LAYER = random_ids(300, 40), random_layer(12, 40, most=2)


def shards(folder, kinds, table=TABLE):
    sizes = [[300], [30, 270], [100, 0, 200]][len(kinds) - 1]
    return [
        stored(part, folder, kind) for part, kind in zip(table.split(sizes), kinds, strict=True)
    ]


def assert_nothing_is_leased(feature):
    slots = feature._cache.tiers.slot_index
    assert slots is None or not slots.clock.leased


@pytest.mark.parametrize(
    ("kinds", "cpu_slots", "gpu_slots"),
    [
        (["npy"], 0, 0),
        (["npy"], 20, 10),
        (["npy"], 1000, 10),
        (["npy"], 0, 1000),
        (["tensor"], 0, 0),
        (["unaligned", "tensor"], 0, 10),
        (["tensor", "npy", "raw"], 20, 10),
        (["strided", "big-endian"], 10, 0),
    ],
    ids=str,
)
def test_rows_and_hits_are_those_of_a_plain_read(tmp_path, device, kinds, cpu_slots, gpu_slots):
    source, budgets = shards(tmp_path, kinds), (cpu_slots * SLOT, gpu_slots * SLOT, device)
    feature, plain = fs.Feature(source, *budgets), fs.Feature(source, *budgets)
    assert_same(feature.read(IDS[:25], dtype=torch.float32), plain.read(IDS[:25]).float())
    assert_aggregated(feature.aggregate(IDS, *LAYER), plain.read(IDS), *LAYER)
    assert_same(feature.read(IDS), plain.read(IDS))
    assert_same(feature.read(IDS), TABLE[IDS])
    plain.read(IDS)
    assert feature.stats().hit_rates == plain.stats().hit_rates
    assert_nothing_is_leased(feature)


@pytest.mark.parametrize("shape", [(300,), (300, 2, 3), (300, 0)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_any_row_shape(tmp_path, shape, dtype):
    table = random_numbers(shape, dtype)
    feature = fs.Feature(stored(table, tmp_path), 0)
    assert_aggregated(feature.aggregate(IDS, *LAYER, "sum"), table[IDS], *LAYER, "sum")
    wide = torch.promote_types(dtype, torch.float32)
    for ids in (IDS.view(4, 10), IDS[0], IDS[:0]):
        assert_same(feature.read(ids, dtype=wide), table[ids].to(wide))


def test_an_empty_layer(device):
    own, neighbors = fs.Feature(TABLE, device=device).aggregate([], [0], [])
    assert own.shape == neighbors.shape == (0, 24)


def test_ids_and_a_layer_that_are_on_the_gpu_already(gpu):
    card = fs.runtime.devices.open_device(torch.device(gpu))
    uploaded = [card.upload(tensor) for tensor in (IDS, LAYER[0].int(), LAYER[1])]
    card.wait()
    assert_aggregated(fs.Feature(TABLE, device=gpu).aggregate(*uploaded), TABLE[IDS], *LAYER)


def test_a_host_row_crosses_the_bus_once(tmp_path, cuda):
    feature = fs.Feature(shards(tmp_path, ["tensor", "npy"]), 20 * SLOT, 10 * SLOT, "cuda")
    ids, layer = torch.arange(20, 70), random_layer(8, 50, most=6)
    feature.read(ids[15:45])
    on_gpu = feature.stats().gpu.hits
    with (
        mock.patch.object(row_cache, "gather", wraps=row_cache.gather) as gather,
        mock.patch.object(row_cache, "aggregate", wraps=row_cache.aggregate) as aggregate,
    ):
        assert_aggregated(feature.aggregate(ids, *layer), TABLE[ids], *layer)
    on_gpu = feature.stats().gpu.hits - on_gpu
    assert on_gpu > 0
    assert [len(call.args[1]) for call in gather.call_args_list] == [len(ids) - on_gpu]
    summed = [part for call in aggregate.call_args_list for part in call.args[0].segments]
    assert summed
    assert all(isinstance(part, int) or part.is_cuda for part in summed)


def test_more_ids_than_one_plan_takes(tmp_path, device, monkeypatch):
    monkeypatch.setattr(row_cache, "_ROWS_PER_PLAN", 32)
    feature = fs.Feature(stored(TABLE, tmp_path), 10 * SLOT, 0, device)
    assert_aggregated(feature.aggregate(IDS, *LAYER), TABLE[IDS], *LAYER)
    assert_same(feature.read(IDS.view(2, -1)), TABLE[IDS.view(2, -1)])
    assert_same(feature.read(IDS, dtype=torch.float32), TABLE[IDS].float())


def test_a_failed_read_leaves_no_lease(tmp_path, device, monkeypatch):
    path = stored(TABLE, tmp_path)
    feature = fs.Feature(path, 20 * SLOT, 0, device)
    feature.read(IDS[:10])
    break_rows_from(1, monkeypatch)
    with pytest.raises(OSError, match="bad sector"):
        feature.aggregate(IDS, *LAYER)
    assert_nothing_is_leased(feature)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 300], [0, 1], [1]), IndexError, "id 300 at position 1"),
        (([0, 1], [0, 1], [2]), IndexError, "edge 0 comes from source 2"),
        (([0, 1], [0, 1], [-1]), IndexError, "source -1"),
        (([0, 1], [0, 2], [1]), ValueError, "rise from 0 to 1"),
        (([0, 1], [0, 5, 1], [1]), ValueError, "rise from 0 to 1"),
        (([0, 1], [-1, 1], [1]), ValueError, "rise from 0 to 1"),
        (([0], [0, 0, 0], []), ValueError, "from 1 to 2 entries, not 3"),
        (([0], [], []), ValueError, "entries, not 0"),
        (([[0]], [0, 0], []), ValueError, "one dimension"),
        (([0, 1], [0, 2], [[1], [0]]), ValueError, r"shapes \(2,\) and \(2, 1\)"),
        (([0], [0.0, 1.0], [0]), TypeError, "indptr must be integers"),
        (([0], [0, 0], [], "max"), ValueError, "not by 'max'"),
    ],
)
def test_bad_layers_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        fs.Feature(TABLE).aggregate(*arguments)


def test_only_floats_are_converted_and_only_to_floats():
    counts = fs.Feature(torch.arange(5))
    assert counts.read([3], dtype=torch.int64).tolist() == [3]
    with pytest.raises(TypeError, match=r"holds torch\.int64"):
        counts.read([3], dtype=torch.float32)
    with pytest.raises(TypeError, match=r"holds torch\.int64"):
        counts.aggregate([3], [0, 1], [0])
    with pytest.raises(TypeError, match=r"not to torch\.int32"):
        fs.Feature(torch.ones(5)).read([3], dtype=torch.int32)
    with pytest.raises(TypeError, match=r"not to torch\.float16"):
        fs.Feature(TABLE.double()).aggregate([3], [0, 1], [0], dtype=torch.float16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_results_are_the_wide_ones_rounded(device, dtype):
    feature = fs.Feature(TABLE, device=device)
    assert_same(feature.read(IDS, dtype=dtype), TABLE[IDS].to(dtype))
    narrow, wide = feature.aggregate(IDS, *LAYER, dtype=dtype), feature.aggregate(IDS, *LAYER)
    for actual, expected in zip(narrow, wide.to(dtype), strict=True):
        assert_same(actual, expected)
