"""The GPU's sampling kernels: equal to the CPU's, and fit for real cards."""

import numpy as np
import pytest
import torch

from featstore.runtime.devices import open_device
from featstore_kernels.sample import numba_kernel as on_cpu
from tests.support.triton_compile import ARCHITECTURES, compile_launches

on_gpu = pytest.importorskip("featstore_kernels.sample.triton_kernel")


def run(gpu, kernel, *args):
    """Returns the tensors among `args`, as the kernel left them."""
    device = open_device(torch.device(gpu))
    args = [device.upload(arg.clone()) if torch.is_tensor(arg) else arg for arg in args]
    device.launch(kernel, *args)
    device.wait()
    return [arg.cpu() for arg in args if torch.is_tensor(arg)]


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
    key = 2**63 - 12345
    indptr = torch.tensor([0, *degrees]).cumsum(0)
    indices = torch.randint(2**31 - 1, (int(indptr[-1]),), dtype=torch.int32)
    nodes = torch.arange(len(degrees)).repeat(600 // sum(degrees) * 3 + 1).flip(0)
    spans, offsets = np.empty((len(nodes), 2), np.int64), np.empty(len(nodes) + 1, np.int64)
    on_cpu.find_spans(indptr.numpy(), nodes.numpy(), spans)
    edges = np.empty(on_cpu.count_picks(spans, fanout, replace, offsets), np.int64)
    on_cpu.pick_edges(spans, offsets, replace, key, np.empty(4 * len(edges), np.int64), edges)

    padded = torch.cat([nodes, torch.full((3,), -1)])
    *_, spans = run(gpu, on_gpu.find_spans, indptr, padded, junk(len(padded), 2))
    _, own_offsets = run(gpu, on_gpu.count_picks, spans, fanout, replace, junk(len(spans) + 1))
    assert own_offsets.tolist() == [*offsets, *[len(edges)] * 3]
    room = len(edges) + 5
    *_, own_edges = run(gpu, on_gpu.pick_edges, spans, own_offsets, replace, key, junk(room))
    assert own_edges.tolist() == edges.tolist() + [-1] * 5
    *_, sources = run(gpu, on_gpu.load_neighbors, indices, own_edges, junk(room))
    assert sources.tolist() == indices[edges].tolist() + [-1] * 5


@pytest.mark.parametrize("distinct", [1, 40, 1000])
def test_nodes_are_numbered_by_first_occurrence(gpu, distinct):
    generator = np.random.default_rng(distinct)
    candidates = on_gpu.MOST_NODES - 1 - generator.choice(2**32 - 1, distinct, replace=False)
    candidates[0] = on_gpu.MOST_NODES - 1
    known, ids = (generator.choice(candidates, count).tolist() for count in (20, 2500))
    nodes = known + [node for node in dict.fromkeys(ids) if node not in known]

    lists = torch.tensor([*known, -1, -1]), torch.tensor([*ids, -1])
    outputs = junk(len(nodes) + 2), junk(1)
    _, numbers, found, count = run(gpu, on_gpu.number_nodes, *lists, True, *outputs)
    assert (found.tolist(), count.item()) == ([*nodes, -1, -1], len(nodes))
    assert numbers.tolist() == [*map(nodes.index, ids), -1]


def launch(dtype, replace, count=100, fanout=10):
    graph = torch.zeros(9, dtype=getattr(torch, dtype))
    nodes, spans, offsets, ids = junk(count), junk(count, 2), junk(count + 1), junk(count * fanout)
    on_gpu.find_spans(graph, nodes, spans)
    on_gpu.pick_edges(spans, offsets, replace, 2**62 + count, ids)
    on_gpu.load_neighbors(graph, ids, ids)
    on_gpu.number_nodes(nodes, ids, True, junk(count + len(ids)), junk(1))


@pytest.mark.slow
def test_the_kernels_compile_once_for_all_sizes_and_spill_nothing():
    forms = [("int32", False), ("int64", True)]
    cases = [(sm, *form) for sm in ARCHITECTURES for form in forms]
    other_sizes = [(90, "int32", False, 1, 1), (90, "int32", False, 4096, 16)]
    compiled = compile_launches(launch, cases + other_sizes)
    for (architecture, *_), kernels in compiled.items():
        assert len(kernels) == 6
        for kernel in kernels:
            assert f".target sm_{architecture}" in kernel.ptx
            assert kernel.spilled_bytes == 0
        assert set().union(*(kernel.atomics for kernel in kernels)) == {"min"}
    keys = {tuple(k.key for k in compiled[case]) for case in [(90, "int32", False), *other_sizes]}
    assert len(keys) == 1
