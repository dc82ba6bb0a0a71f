"""The GPU's sampling kernels: equal to the CPU's, and fit for real cards."""

import numpy as np
import pytest
import torch

from featstore.runtime.devices import open_device
from featstore.sampling.minibatch import map_tensors
from featstore_kernels.sample import numba_kernel as on_cpu
from tests.support.triton_compile import ARCHITECTURES, compile_launches

on_gpu = pytest.importorskip("featstore_kernels.sample.triton_kernel")


def run(gpu, kernel, *args):
    """Returns `args`, with their tensors as the kernel left them."""
    device = open_device(torch.device(gpu))
    args = map_tensors(args, lambda tensor: device.upload(tensor.clone()))
    device.launch(kernel, *args)
    device.wait()
    return map_tensors(args, torch.Tensor.cpu)


def padded(rows, length):
    return torch.tensor([[*row, *[-1] * (length - len(row))] for row in rows])


def junk(*shape):
    return torch.full(shape, 77)


@pytest.mark.parametrize(
    ("degrees", "fanout", "replace"),
    [
        (range(12), 5, False),
        (range(12), 3, True),
        ([0, 1, 700, 2], -1, False),
        ([41, 42, 65, 200], 40, False),  # Long chains of taken draws.
        ([61, 60, 3000], 60, False),
    ],
    ids=str,
)
def test_picks_are_the_cpus(gpu, degrees, fanout, replace):
    keys = [2**63 - 12345, 5]
    indptr = torch.tensor([0, *degrees]).cumsum(0)
    indices = torch.randint(2**31 - 1, (int(indptr[-1]),), dtype=torch.int32)
    nodes = torch.arange(len(degrees)).repeat(600 // sum(degrees) * 3 + 1).flip(0)
    batches, expected = [nodes, nodes[1:]], []
    for own, key in zip(batches, keys, strict=True):
        spans, offsets = np.empty((len(own), 2), np.int64), np.empty(len(own) + 1, np.int64)
        on_cpu.find_spans(indptr.numpy(), own.numpy(), spans)
        edges = np.empty(on_cpu.count_picks(spans, fanout, replace, offsets), np.int64)
        on_cpu.pick_edges(spans, offsets, replace, key, np.empty(4 * len(edges), np.int64), edges)
        expected.append((offsets.tolist(), edges.tolist()))

    count, room = len(nodes) + 3, len(expected[0][1]) + 5
    counting = [indptr], padded(batches, count), fanout, replace, [junk(2, count, 3)]
    *_, spans, offsets = run(gpu, on_gpu.count_picks, *counting, junk(2, count + 1))
    picks = [on_gpu.Picks(junk(2, count + 1), junk(2, room), junk(2, room))]
    picking = [indices], spans, offsets, replace, torch.tensor(keys), picks, junk(1, 2)
    *_, (picks,), counts = run(gpu, on_gpu.pick_edges, *picking)
    assert counts.tolist() == [[len(edges) for _, edges in expected]]
    for (offsets, edges), *own in zip(expected, *picks, strict=True):
        assert own[0].tolist() == offsets + [len(edges)] * (count + 1 - len(offsets))
        assert torch.equal(torch.stack(own[1:]), padded([edges, indices[edges].tolist()], room))


@pytest.mark.parametrize("distinct", [1, 40, 1000])
def test_nodes_are_numbered_by_first_occurrence(gpu, distinct):
    generator = np.random.default_rng(distinct)
    candidates = on_gpu.MOST_NODES - 1 - generator.choice(2**32 - 1, distinct, replace=False)
    candidates[0] = on_gpu.MOST_NODES - 1
    known, ids = (generator.choice(candidates, count).tolist() for count in (20, 1500))
    batches = [(known, ids), ([], []), (known[5:], ids[:700])]
    nodes = [old + [node for node in dict.fromkeys(new) if node not in old] for old, new in batches]
    room = max(map(len, nodes)) + 2

    lists = padded([old for old, _ in batches], 22), padded([new for _, new in batches], 1501)
    outputs = junk(3, room), junk(3, 1501), junk(3)
    *_, found, numbers, counts = run(gpu, on_gpu.number_nodes, *lists, True, *outputs)
    assert (found.tolist(), counts.tolist()) == (padded(nodes, room).tolist(), [*map(len, nodes)])
    for own, (_, new), row in zip(nodes, batches, numbers, strict=True):
        assert row[: len(new)].tolist() == [*map(own.index, new)]


def launch(dtype, replace, relations, batches=3, count=100, fanout=10):
    graphs, room = [torch.zeros(9, dtype=getattr(torch, dtype))] * relations, count * fanout
    nodes, spans = junk(batches, count), [junk(batches, count, 3)] * relations
    offsets, ids, counts = junk(batches, count + 1), junk(batches, room), junk(3, batches)[1:]
    on_gpu.count_picks(graphs, nodes, fanout, replace, spans, offsets)
    picks = [on_gpu.Picks(offsets, ids, ids)] * relations
    on_gpu.pick_edges(graphs, spans, offsets, replace, counts[0], picks, counts)
    on_gpu.load_edge_ids(graphs[0], ids, ids)
    on_gpu.number_nodes(nodes, ids, not replace, junk(batches, count + room), ids, counts[0])


@pytest.mark.slow
def test_the_kernels_compile_once_for_all_sizes_and_spill_nothing():
    forms = {("int32", False, 1): 6, ("int64", True, 2): 9}
    cases = [(sm, *form) for sm in ARCHITECTURES for form in forms]
    sizes = [(90, "int32", False, 1, *own) for own in [(), (1, 1, 1), (8, 4096, 16)]]
    compiled = compile_launches(launch, cases + sizes[1:])
    for (architecture, *form), kernels in compiled.items():
        assert len(kernels) == forms[tuple(form[:3])]
        for kernel in kernels:
            assert f".target sm_{architecture}" in kernel.ptx
            assert kernel.spilled_bytes == 0
            assert kernel.atomics <= {"min"}
    assert len({tuple(kernel.key for kernel in compiled[case]) for case in sizes}) == 1
