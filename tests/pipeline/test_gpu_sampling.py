"""With `copy_to` first, the GPU samples, and its batches are the CPU's."""

import gc
import pickle
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.cache.tiers import Capacity
from featstore.pipeline.groups import KeptSamples
from featstore.pipeline.stages import Job
from featstore.runtime.devices import PROGRAMS_BESIDE_TRAINING, open_device
from featstore.runtime.registry import Registry
from featstore.sampling.minibatch import map_tensors
from featstore.sampling.neighbor import Picker
from featstore_kernels.threads import program_limit
from tests.pipeline import world
from tests.pipeline.world import COMMUNITY, FANOUTS

COUNTS = {"a": 30, "b": 20, "c": 0}
RELATIONS = ["a:x:a", "b:y:a", "a:z:b", "c:w:b"]
SEEDS = [3, 7, 3, 0, 29]


def small_graph():
    src, dst = np.random.default_rng(0).integers(40, size=(2, 200))
    return fs.Graph.from_edges(src, np.maximum(dst, 1), 40)


def typed_graph():
    rng, edges = np.random.default_rng(0), {}
    for kind in RELATIONS:
        sources, targets = (COUNTS[end] for end in kind.split(":")[::2])
        edges[kind] = [rng.integers(max(n, 1), size=4 * sources) for n in (sources, targets)]
    return fs.Graph.from_edges(edges, num_nodes=COUNTS)


def waits_for_the_default_stream(cuda):
    return sum(entry[:2] == ("stream waits", "for stream 0") for entry in cuda.log)


def tensors_of(batch):
    found = []
    map_tensors(batch, lambda tensor: found.append(tensor) or tensor)
    return found


def contents(batch):
    """All of a batch, in a form that `==` compares."""
    parts = [batch.seeds, batch.compacted_seeds, batch.input_nodes, batch.edge_features]
    for layer in batch.sampled_subgraphs:
        csc = layer.sampled_csc
        parts += [{k: vars(v) for k, v in csc.items()} if isinstance(csc, dict) else vars(csc)]
        parts += [layer.original_row_node_ids, layer.original_column_node_ids]
        parts += [layer.original_edge_ids]
    return map_tensors(parts, lambda tensor: (tensor.dtype, tensor.tolist()))


@pytest.fixture
def cpu_picks(monkeypatch):
    """Grows by one for every layer that the CPU samples."""
    calls, pick = [], Picker.pick
    monkeypatch.setattr(Picker, "pick", lambda *args: calls.append(1) or pick(*args))
    return calls


@pytest.fixture
def sampled_on_gpu(gpu, cpu_picks):
    """Checks that `sample(pipe)` is the same after `copy_to`, and says whether the GPU ran it."""

    def check(sample, items=None):
        def start():
            return fs.ItemSampler(items or fs.ItemSet(torch.tensor(SEEDS)), 8, seed=5)

        expected = [contents(batch) for batch in sample(start())]
        cpu_picks.clear()
        batches = list(sample(start().copy_to(gpu)))
        assert all(map(open_device(torch.device(gpu)).holds, tensors_of(batches[0])))
        assert [contents(batch) for batch in batches] == expected
        return not cpu_picks

    return check


@pytest.mark.parametrize(
    ("memory", "fanouts", "options"),
    [
        ("cuda", [3, 2, 4], {}),
        ("pinned", [2, 7], {"replace": True}),
        ("cpu", [2, -1], {"replace": True}),
        ("cuda", [2**31 - 1, 0], {}),
        ("cpu", [2, 3], {"deduplicate": False}),
    ],
    ids=str,
)
def test_batches_are_the_cpus(sampled_on_gpu, memory, fanouts, options):
    graph = small_graph().to(memory)
    assert sampled_on_gpu(lambda pipe: pipe.sample_neighbor(graph, fanouts, **options))


@pytest.mark.parametrize("fanouts", [[[2, -1, 1, 2], [3, 2, 0, 1]], [-1, 3], [4, 0]], ids=str)
def test_typed_batches_are_the_cpus(sampled_on_gpu, fanouts):
    graph = typed_graph()
    items = fs.HeteroItemSet({"a": fs.ItemSet(torch.tensor(SEEDS))})
    assert sampled_on_gpu(lambda pipe: pipe.sample_neighbor(graph, fanouts), items)


def test_masks_pairs_and_edge_features(sampled_on_gpu):
    graph = small_graph().add_edge_weights("mask", torch.arange(200) % 3 > 0)
    store = fs.FeatureStore({("edge", None, "id"): torch.arange(200)})

    def sample(pipe):
        pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, [2], prob_name="mask")
        return pipe.fetch_feature(store, edge_feature_keys=["id"])

    assert sampled_on_gpu(sample, fs.ItemSet(torch.arange(8).view(4, 2)))


@pytest.mark.parametrize(
    "sample",
    [
        lambda pipe, graph: pipe.sample_neighbor(graph, [2], prob_name="weight"),
        lambda pipe, graph: pipe.sample_layer_neighbor(graph, [2]),
        lambda pipe, graph: pipe.transform(lambda b: b).sample_layer_neighbor(graph, [2]),
        lambda pipe, graph: pipe.sample_neighbor(graph, [2]).exclude_seed_edges(),
    ],
    ids=["weights", "labor", "after a transform", "excluded edges"],
)
def test_what_has_no_kernel_runs_on_the_cpu_and_feeds_the_gpu(sampled_on_gpu, sample):
    graph = small_graph().add_edge_weights("weight", torch.arange(200.0))
    pairs = fs.ItemSet(torch.arange(8).view(4, 2))
    assert not sampled_on_gpu(lambda pipe: sample(pipe, graph), pairs)


def test_a_mapped_graph_stays_on_disk_until_it_is_moved(sampled_on_gpu, tmp_path):
    edges, mapped = small_graph().relations[None], []
    for name, dtype in [("indptr", np.uint32), ("indices", np.uint8)]:
        np.save(tmp_path / name, getattr(edges, name).astype(dtype))
        mapped.append(np.load(tmp_path / f"{name}.npy", mmap_mode="r"))
    graph = fs.Graph.from_csc(*mapped)
    assert not sampled_on_gpu(lambda pipe: pipe.sample_neighbor(graph, [2]))
    graph = pickle.loads(pickle.dumps(graph.pin_memory_()))
    assert sampled_on_gpu(lambda pipe: pipe.sample_neighbor(graph, [2]))


def test_a_graph_is_placed_once_and_let_go(cuda, cpu_picks):
    graph, start = small_graph(), fs.ItemSampler(fs.ItemSet(4), 4).copy_to("cuda")
    size = sum(array.nbytes for array in graph.relations[None].arrays)
    list(start.sample_neighbor(graph, [1]))
    assert cuda.locked_bytes == size > cuda.counts["uploaded bytes"]
    for _ in range(2):
        list(start.sample_neighbor(graph.to("cuda"), [1]))
    gc.collect()
    assert (cuda.locked_bytes, cuda.counts["uploaded bytes"] // size) == (0, 1)

    cuda.can_lock = lambda size: False
    assert not cpu_picks
    list(start.sample_neighbor(graph.to("cpu"), [1]))
    assert cpu_picks
    with pytest.raises(ValueError, match="not to meta"):
        graph.to("meta")


def test_a_bad_seed_never_reaches_a_kernel(gpu):
    pipe = fs.ItemSampler(fs.ItemSet(torch.tensor([1, 40])), 2).copy_to(gpu)
    with pytest.raises(IndexError, match="id 40 at position 1"):
        list(pipe.sample_neighbor(small_graph(), [2]))


def test_the_host_waits_once_for_all_layers(cuda):
    pipe = fs.ItemSampler(fs.ItemSet(4), 4).copy_to("cuda").sample_neighbor(small_graph(), [2] * 3)
    (_,) = pipe
    assert cuda.counts["waits"] == 2  # The other is for the cutting, and the copy of the items.
    assert cuda.counts["downloaded bytes"] == 3 * 2 * 8


@pytest.mark.slow
@pytest.mark.parametrize("is_typed", [False, True])
def test_a_loaders_groups_of_batches_are_the_cpus(gpu, cpu_picks, is_typed):
    graph, seeds = typed_graph() if is_typed else small_graph(), torch.arange(37) % 20
    parts = {"a": fs.ItemSet(seeds[:9]), "b": fs.ItemSet(seeds[9:19])}
    items = fs.HeteroItemSet(parts) if is_typed else fs.ItemSet((seeds, seeds.float()))
    starts = [fs.ItemSampler(items, 2, shuffle=True, seed=5) for _ in range(2)]
    expected = starts[0].sample_neighbor(graph, [3, 2])
    loader = fs.DataLoader(starts[1].copy_to(gpu).sample_neighbor(graph, [3, 2]))
    batches = list(loader)
    assert not cpu_picks
    assert list(map(contents, batches)) == list(map(contents, expected))
    # A tensor that a script keeps must not keep its group's memory.
    assert all(t.untyped_storage().nbytes() <= max(t.nbytes, 1) for t in tensors_of(batches))


@pytest.mark.slow
def test_stats_has_the_scratch_on_the_gpu(cuda):
    def gpu_scratch(device, batches, epochs=1):
        items = fs.ItemSampler(fs.ItemSet(4 * batches), 4).copy_to(device)
        loader = fs.DataLoader(items.sample_neighbor(small_graph(), [3]))
        assert loader.stats().gpu_scratch_bytes == 0
        assert sum(1 for _ in range(epochs) for _ in loader) == epochs * batches
        return loader.stats().gpu_scratch_bytes

    # A batch has 4 seeds, room for 12 edges and so for 16 nodes, and a hash table of 33 cells.
    per_seed, per_edge, per_node, sizes = 1 + 3 + 2, 3, 1, 2 + 2
    lists = 8 * (4 * per_seed + 12 * per_edge + 16 * per_node + sizes)
    numbering = 4 * (16 + 17) + 8 * 33
    assert gpu_scratch("cuda", 1, epochs=2) == lists + numbering
    assert gpu_scratch("cuda", 3) == 3 * (lists + numbering)
    assert gpu_scratch("cpu", 3) == 0


def test_a_bad_seed_in_a_group_is_raised_in_its_turn(gpu):
    pipe = fs.ItemSampler(fs.ItemSet(torch.tensor([1, 2, 40, 3])), 1).copy_to(gpu)
    batches = iter(fs.DataLoader(pipe.sample_neighbor(small_graph(), [2])))
    assert [next(batches).seeds.item() for _ in range(2)] == [1, 2]
    with pytest.raises(IndexError, match="id 40 at position 0"):
        next(batches)


@pytest.mark.slow
def test_leaving_an_epoch_leaves_no_kernel_reading_the_graph(cuda):
    pipe = fs.ItemSampler(fs.ItemSet(40), 1).copy_to("cuda").sample_neighbor(small_graph(), [2])
    next(iter(fs.DataLoader(pipe)))
    assert cuda.is_idle


def test_edge_ids_are_loaded_only_for_a_batch_that_is_asked_for_them(cuda, monkeypatch):
    from featstore_kernels.sample import triton_kernel

    loads = mock.Mock(wraps=triton_kernel.load_edge_ids)
    monkeypatch.setattr(triton_kernel, "load_edge_ids", loads)
    pipe = fs.ItemSampler(fs.ItemSet(4), 4).copy_to("cuda").sample_neighbor(small_graph(), [2, 2])
    (batch,) = pipe
    cuda.reset_counts()
    assert not loads.called
    stream = torch.cuda.current_stream()
    assert all(cuda.is_kept_for(batch.edge_ids(layer), stream) for layer in range(2))
    assert (loads.call_count, cuda.counts["waits"]) == (2, 1)


@pytest.mark.slow
def test_the_lookahead_reads_ahead_of_the_gpus_samples(gpu, store, cpu_picks):
    def start():
        return world.sampler(COMMUNITY[:20])

    expected = list(map(world.contents, start().sample_neighbor(world.graph(), FANOUTS)))
    cpu_picks.clear()
    pipe = start().copy_to(gpu).sample_neighbor(world.graph(), FANOUTS)
    batches = list(fs.DataLoader(pipe.fetch_feature(store, ["feat"])))
    assert world.check(batches) == 2
    for batch in batches:
        batch.node_features = None
    assert list(map(world.contents, batches)) == expected
    assert not cpu_picks
    assert store.stats().disk.hits == 0 < store.stats().prefetched_rows


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_cache", "samplings"), [("400kB", 1), ("2kB", 2)])
def test_early_samples_are_kept_if_the_budget_has_room(
    cuda, tmp_path, monkeypatch, gpu_cache, samplings
):
    from featstore.sampling.gpu_neighbor import GpuNeighborSampler

    drawn, queue = Counter(), GpuNeighborSampler.queue
    monkeypatch.setattr(
        GpuNeighborSampler, "queue", lambda *args: drawn.update(args[2]) or queue(*args)
    )
    starts = [world.sampler(COMMUNITY[:12], 4, shuffle=False) for _ in range(2)]
    expected = starts[0].sample_neighbor(world.graph(), [2])
    with world.make_store(tmp_path, gpu_cache=gpu_cache) as store:
        pipe = starts[1].copy_to("cuda").sample_neighbor(world.graph(), [2])
        loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]), lookahead=8)
        for _ in range(2):  # The first epoch also samples to learn the hot rows.
            drawn.clear()
            batches = list(loader)
            assert list(map(contents, batches)) == list(map(contents, expected))
            assert world.check(batches) == 3
        assert list(drawn.values()) == [samplings] * 3
        gpu, capacity = store.stats().gpu, store["feat"]._cache.tiers.capacity
        held = capacity.gpu_slots * capacity.slot_bytes + capacity.lent_bytes
        assert held <= gpu.memory_bytes <= gpu.budget_bytes
        loader._kept.keep(Job(9, 0, None), {}, SimpleNamespace(tensors=[]))
        assert loader._kept.has(9)
        store.resize(gpu_cache=0)
        assert not loader._kept.has(9)


def test_kept_samples_share_their_room_and_serve_only_their_own_seeds():
    lender = mock.Mock(borrowers=Registry(), capacity=Capacity(lent_bytes=100))
    ours, others = KeptSamples(lender), KeptSamples(lender)
    jobs, seeds = [Job(number, 7, None) for number in range(2)], {None: np.arange(3)}
    sample = SimpleNamespace(tensors=[torch.empty(15)])
    ours.keep(jobs[0], seeds, sample)
    others.keep(jobs[1], seeds, sample)
    assert (ours.find(jobs[0], seeds), others.find(jobs[1], seeds)) == (sample, None)
    assert not ours.find(jobs[0], {None: np.arange(1, 4)})
    assert not ours.find(Job(0, 8, None), seeds)
    ours.clear(1)
    others.keep(jobs[1], seeds, sample)
    assert (ours.has(0), others.has(1)) == (False, True)


def test_edge_features_are_read_ahead_too(gpu, tmp_path):
    np.save(tmp_path / "edges.npy", world.rows(range(200), 1024).numpy())
    store = fs.FeatureStore({("edge", None, "x"): tmp_path / "edges.npy"}, "200kB", 0)
    pipe = fs.ItemSampler(fs.ItemSet(4), 4).copy_to(gpu).sample_neighbor(small_graph(), [2])
    (batch,) = fs.DataLoader(pipe.fetch_feature(store, edge_feature_keys=["x"]))
    assert torch.equal(batch.edge_features[0]["x"].cpu(), world.rows(batch.edge_ids(0), 1024))
    assert store.stats().disk.hits == 0 < store.stats().prefetched_rows


def test_a_batch_that_went_stale_is_gathered_again(gpu):
    table = torch.zeros(40, 2)
    store = fs.FeatureStore({"x": table})
    pipe = fs.ItemSampler(fs.ItemSet(6), 2).copy_to(gpu).sample_neighbor(small_graph(), [2])
    for step, batch in enumerate(fs.DataLoader(pipe.fetch_feature(store, ["x"]))):
        assert (batch.node_features["x"] == step).all()
        store["x"].update(table + 1, torch.arange(40))


def loader_of(store, samples_on_gpu, count):
    pipe = world.sampler(COMMUNITY[: 10 * count])
    pipe = (pipe.copy_to("cuda") if samples_on_gpu else pipe).sample_neighbor(world.graph(), [2])
    return fs.DataLoader(pipe.fetch_feature(store, ["feat"]).copy_to("cuda"))


@pytest.mark.parametrize("samples_on_gpu", [False, True])
def test_neither_training_nor_the_loader_waits_for_the_other(cuda, store, samples_on_gpu):
    limits, note = set(), cuda.note

    def note_limit(kind, *details):
        if kind == "kernels":
            limits.add(program_limit())
        note(kind, *details)

    cuda.note = note_limit
    batches = list(loader_of(store, samples_on_gpu, 3))
    assert cuda.waiting_threads
    assert threading.current_thread() not in cuda.waiting_threads
    assert not waits_for_the_default_stream(cuda)
    assert limits == {PROGRAMS_BESIDE_TRAINING}
    assert world.check(batches) == 3


def test_training_is_ordered_after_a_background_transform(cuda):
    pipe = world.sampler(COMMUNITY[:30]).copy_to("cuda")
    assert len(list(fs.DataLoader(pipe))) == 3
    assert waits_for_the_default_stream(cuda) == 0
    list(fs.DataLoader(pipe.transform(lambda batch: batch)))
    assert waits_for_the_default_stream(cuda) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("samples_on_gpu", [False, True])
def test_on_a_card_an_epoch_is_delivered_while_training_is_busy(store, samples_on_gpu):
    loader = loader_of(store, samples_on_gpu, 20)
    for _ in range(2):  # Compiling, and first allocations, may wait for the whole card.
        warm = [(batch, batch.edge_ids(0)) for batch in loader]
    del warm
    torch.cuda._sleep(10_000_000_000)
    batches = list(loader)
    for batch in batches:
        layer = batch.sampled_subgraphs[0]
        assert layer.to_pyg(batch.node_features["feat"]).edge_index.is_cuda
        assert layer.original_edge_ids.is_cuda
    assert not torch.cuda.current_stream().query()
    assert world.check(batches) == 20


def test_two_fetches_of_one_feature_from_disk(tmp_path, gpu):
    with world.make_store(tmp_path, gpu_cache=world.TENTH // 10) as store:
        pipe = (
            world.sampler(world.COMMUNITY[:6], 2).copy_to(gpu).sample_neighbor(world.graph(), [2])
        )
        pipe = pipe.fetch_feature(store, ["feat"]).fetch_feature(store, ["feat"], aggregate="mean")
        assert world.check(fs.DataLoader(pipe)) == 3
