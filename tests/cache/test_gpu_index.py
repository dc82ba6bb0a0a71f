"""Ids that are on the GPU stay there, but for those that only the host can serve."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.cache.gpu_index import GpuIndex
from featstore.cache.slots import SlotIndex
from featstore.ids import ShardMask
from featstore.runtime import devices
from featstore.runtime.devices import open_device, open_gpu
from tests.pipeline import world
from tests.pipeline.world import NODES, ROW_BYTES, counting
from tests.support.layers import assert_aggregated, random_layer
from tests.support.triton_compile import ARCHITECTURES, compile_launches

HOT = torch.randperm(NODES, generator=torch.Generator().manual_seed(0))[:60]
COLD = torch.tensor([row for row in range(40) if row not in HOT][:25])


def on(gpu, ids):
    device = open_device(torch.device(gpu))
    ids = device.upload(ids)
    device.wait()
    return ids


def warmed(source, gpu, cpu_cache=world.TENTH, gpu_slots=40):
    """A feature whose GPU tier has room for so many rows, and has been shown `HOT`."""
    feature = fs.Feature(source, cpu_cache, gpu_slots * (ROW_BYTES + 50), device=gpu)
    start = world.sampler(np.tile(HOT, 2), len(HOT), shuffle=False)
    list(fs.DataLoader(start.fetch_feature(fs.FeatureStore({"x": feature}), ["x"])))
    return feature


@pytest.mark.parametrize("near", [[], [0], [1, 3], [0, 1, 2, 3], [2]], ids=str)
@pytest.mark.parametrize("with_hot", [False, True])
def test_ids_are_split_into_near_and_far(gpu, near, with_hot):
    shards = ShardMask(np.array([0, 10, 25, 25, 40]), np.isin(range(4), near))
    hot = [0, 9, 26, 39] if near else [7]
    device = open_device(torch.device(gpu))
    index = GpuIndex(device, shards, np.array(hot[::-1]))
    ids = np.random.default_rng(0).integers(40, size=1100)
    lookup = index.look_up(device, on(gpu, torch.from_numpy(ids)), with_hot, lists_far=True)
    device.wait()
    apart, far = lookup.set_apart(100)
    device.wait()

    is_hot = np.isin(ids, hot) & with_hot
    is_far = ~is_hot & ~shards.covers(ids)
    expected = np.where(is_hot, 40 + np.searchsorted(hot, ids), ids)
    assert (lookup.locations.tolist(), lookup.count_far()) == (expected.tolist(), is_far.sum())
    assert np.array_equal(lookup.far_rows(), [ids[is_far], np.flatnonzero(is_far)])
    assert apart.tolist() == np.where(is_far, 99 + is_far.cumsum(), expected).tolist()
    assert far.tolist() == ids[is_far].tolist()


@pytest.mark.parametrize("on_disk", [True, False])
def test_rows_and_counts_are_those_of_ids_on_the_host(gpu, tmp_path, on_disk):
    path = world.write_table(tmp_path / "feat.npy")
    feature = warmed(path if on_disk else np.load(path), gpu)
    ids, layer = torch.cat([HOT, COLD, HOT[:5]]), random_layer(20, 90)
    feature.read(ids)
    spent = []
    for given in (ids, on(gpu, ids)):
        with counting(feature) as counts:
            assert torch.equal(feature.read(given).cpu(), world.rows(ids))
            assert_aggregated(feature.aggregate(given, *layer), world.rows(ids), *layer)
        spent.append((counts.gpu, counts.cpu, counts.waited))
    assert spent[0] == spent[1]
    assert min(spent[0][:2]) > 0


@pytest.mark.parametrize("on_disk", [True, False])
def test_only_ids_that_need_the_host_go_there(cuda, tmp_path, monkeypatch, on_disk):
    path = world.write_table(tmp_path / "feat.npy")
    feature = warmed(path if on_disk else np.load(path), "cuda")
    ids, seen, find = on("cuda", torch.cat([HOT, COLD])), [], SlotIndex.find
    monkeypatch.setattr(SlotIndex, "find", lambda own, ids: seen.extend(ids) or find(own, ids))
    cuda.reset_counts()
    with counting(feature) as spent:
        feature.read(ids)
    assert spent.gpu >= 40
    assert (cuda.counts["downloads"], len(seen)) == (0, on_disk * (len(ids) - spent.gpu))
    assert on_disk or not cuda.counts["uploads"]


def test_slots_that_the_ranking_leaves_over_are_filled_too(cuda):
    table = world.rows(range(NODES))
    feature = warmed(table, "cuda", gpu_slots=100)
    ids = on("cuda", torch.cat([HOT, torch.arange(200)]))
    cuda.reset_counts()
    with counting(feature) as spent:
        rows = feature.read(ids)
    assert (spent.gpu >= 100, cuda.counts["waits"]) == (True, 1)
    assert torch.equal(rows.cpu(), table[ids.cpu()])


@pytest.mark.parametrize("gpu_cache", [0, 1000, "1MB"], ids=["pinned", "slots", "whole"])
def test_a_samplers_ids_are_checked_if_the_table_is_shorter_than_the_graph(gpu, gpu_cache):
    store = fs.FeatureStore({"feat": world.rows(range(50))}, gpu_cache=gpu_cache)
    pipe = world.sampler(np.array([3, 50])).copy_to(gpu).sample_neighbor(world.graph(), [0])
    with pytest.raises(IndexError, match=r"id 50 at position \d is out of range"):
        list(pipe.fetch_feature(store, ["feat"]))


def test_hot_rows_are_not_read_before_they_arrive_nor_stale_after_an_update(gpu):
    table = world.rows(range(NODES))
    feature = warmed(table, gpu)
    feature.update(-table[HOT], HOT)
    assert torch.equal(feature.read(on(gpu, HOT)).cpu(), -world.rows(HOT))
    feature._cache.tiers = None  # The next tiers know the hot rows, and have none of them.
    for _ in range(2):
        with counting(feature) as spent:
            assert torch.equal(feature.read(on(gpu, HOT)).cpu(), -world.rows(HOT))
    assert spent.gpu >= 40


@pytest.mark.parametrize("gpu_cache", [0, "1MB"], ids=["pinned", "whole"])
def test_ids_of_any_form_are_checked_on_the_gpu(gpu, gpu_cache):
    table = world.rows(range(50), 4).half()
    feature = fs.Feature(table, gpu_cache=gpu_cache, device=gpu)
    ids = on(gpu, torch.tensor([[49, 0, 3], [7, 7, 1]]))
    for given in (ids, ids.T, ids[0, ::2], ids[1, 2], ids[:0], on(gpu, ids.cpu().int())):
        assert torch.equal(feature.read(given).cpu(), table[given.cpu()])
    assert torch.equal(feature.read(ids, dtype=torch.float32).cpu(), table[ids.cpu()].float())
    assert feature.stats().hit_rates["gpu" if gpu_cache else "cpu"] == 1
    for bad in (50, -1):
        with pytest.raises(IndexError, match=f"id {bad} at position 1 is out of range"):
            feature.read(on(gpu, torch.tensor([2, bad])))
    with pytest.raises(TypeError, match="must be integers"):
        feature.read(on(gpu, torch.ones(2)))


@pytest.mark.parametrize("gpu_cache", [0, "1MB"], ids=["pinned", "whole"])
def test_the_first_read_finds_the_table_that_the_other_queue_uploaded(cuda, gpu_cache):
    feature = fs.Feature(torch.arange(9.0), gpu_cache=gpu_cache)
    device = open_device(torch.device("cuda"))
    device.launch(torch.cuda._sleep, 10**9)
    assert feature.read(torch.tensor([4]).cuda()).item() == 4


def test_a_users_ids_are_read_after_the_users_work(cuda):
    feature, ids = fs.Feature(torch.arange(9), device="cuda"), on("cuda", torch.tensor([1]))
    feature.read([0])
    torch.cuda._sleep(1)
    ids += 4
    assert feature.read(ids).tolist() == [5]


@pytest.mark.skipif("NUMBA_BOUNDSCHECK" in os.environ, reason="the checks read ids on the host")
@pytest.mark.parametrize("aggregate", [None, "mean"])
def test_a_batch_that_the_gpu_samples_and_holds_never_visits_the_host(cuda, monkeypatch, aggregate):
    store = fs.FeatureStore({"feat": world.rows(range(NODES), 2)}, gpu_cache="1MB")
    pipe = world.sampler(HOT[:10]).copy_to("cuda").sample_neighbor(world.graph(), [2])
    loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"], aggregate=aggregate))
    list(loader)
    cuda.reset_counts()
    seen, numpy = [], torch.Tensor.numpy
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "numpy", lambda t, **o: seen.append(t) or numpy(t, **o))
        (batch,) = loader
    assert not any(tensor.is_cuda for tensor in seen)
    # Up go the seeds and a key, and then the two columns of items with seven entries of a header.
    assert cuda.counts["uploaded bytes"] == 11 * 8 + 2 * 24 + 7 * 40
    assert cuda.counts["downloaded bytes"] == 2 * 8
    assert threading.current_thread() not in cuda.waiting_threads
    rows, csc = world.rows(batch.input_nodes, 2), batch.sampled_subgraphs[0].sampled_csc
    if aggregate:
        assert_aggregated(batch.aggregated_features["feat"], rows, csc.indptr, csc.indices)
    else:
        assert torch.equal(batch.node_features["feat"].cpu(), rows)


def test_only_background_reads_of_host_memory_are_capped(cuda, monkeypatch):
    monkeypatch.setattr(devices, "PROGRAMS_BESIDE_TRAINING", 2)
    feature, ids = fs.Feature(world.rows(range(200)), gpu_cache=0, device="cuda"), torch.arange(200)
    with ThreadPoolExecutor(1, initializer=open_gpu(0).adopt_thread) as background:
        assert torch.equal(background.submit(feature.read, ids).result().cpu(), world.rows(ids))
    assert torch.equal(feature.read(ids).cpu(), world.rows(ids))
    assert cuda.grids == [2, 7]


@pytest.mark.gpu
def test_on_a_card_a_capped_read_is_whole():
    table = world.rows(range(NODES))
    feature = fs.Feature(table, gpu_cache=0, device="cuda")
    assert torch.equal(next(feature.read_async(torch.arange(NODES))).wait().cpu(), table)


def launch(dtype, count=100):
    from featstore_kernels.slots.triton_kernel import NearRows, locate, set_apart

    ids, hot = torch.arange(count + 1)[count % 2 :], torch.arange(count).to(getattr(torch, dtype))
    near, out = NearRows(count, torch.arange(count), count, hot, count), ids.clone()
    locate(near, ids.to(hot.dtype), out, out, out, 24)
    set_apart(near, ids, out, count, out, out)


@pytest.mark.slow
def test_the_kernels_compile_once_for_all_sizes_and_spill_nothing():
    cases = [(sm, dtype) for sm in ARCHITECTURES for dtype in ("int32", "int64")]
    compiled = compile_launches(launch, [*cases, (90, "int32", 1), (90, "int32", 16)])
    for kernels in compiled.values():
        assert [(kernel.spilled_bytes, kernel.atomics) for kernel in kernels] == [(0, set())] * 2
    assert (
        len({k.key for case, own in compiled.items() if case[:2] == (90, "int32") for k in own})
        == 2
    )


def test_an_id_on_the_gpu_is_refused_by_a_table_with_no_rows(gpu):
    feature = fs.Feature(torch.empty(0, 4), device=gpu)
    feature.read(torch.empty(0, dtype=torch.int64))
    with pytest.raises(IndexError, match="id 0"):
        feature.read(torch.tensor([0]).to(gpu))
