import itertools

import numpy as np
import pytest
import torch

from featstore.runtime.devices import open_device
from featstore_kernels.optimize import Coefficients, optimize
from featstore_kernels.optimize.grouping import group
from tests.support.triton_compile import ARCHITECTURES, compile_launches

RULE = Coefficients(step_size=0.3, eps=1e-3, first_rate=0.1, second_rate=0.02)


def reference(weights, state, ids, gradients):
    rows = ids.unique()
    total = torch.zeros_like(weights).index_add_(0, ids, gradients)[rows]
    if state.shape[1] == 1:
        state[rows, 0] += total**2
    if state.shape[1] == 2:
        state[rows, 0] = state[rows, 0].lerp(total, RULE.first_rate)
        state[rows, 1] = state[rows, 1].lerp(total**2, RULE.second_rate)
        total = state[rows, 0]
    if state.shape[1]:
        total = total / (state[rows, -1].sqrt() + RULE.eps)
    weights[rows] -= RULE.step_size * total


def problem(moments, width, count, num_rows=40):
    generator = torch.Generator().manual_seed(width)
    weights, state, gradients = (
        torch.rand(shape, generator=generator)
        for shape in [(num_rows, width), (num_rows, moments, width), (count, width)]
    )
    ids = (num_rows * torch.rand(count, generator=generator) ** 2).long()
    rows, counts = ids.unique(return_counts=True)
    starts = torch.from_numpy(np.cumsum([0, *counts.tolist()]))
    return ids, [weights, state, rows, starts, ids.argsort(stable=True), gradients - 0.5]


def step(tensors, backend):
    weights, state, *rest = tensors
    optimize(weights, state if state.shape[1] else None, *rest, RULE, backend)


def check(device, *size):
    device, (ids, tensors) = open_device(torch.device(device)), problem(*size)
    placed = [device.upload(tensor.clone()) for tensor in tensors]
    device.launch(step, placed, device.backend)
    device.wait()
    weights, state, rows = tensors[:3]
    reference(weights, state, ids, tensors[-1])
    torch.testing.assert_close([placed[0].cpu(), placed[1].cpu()], [weights, state])
    untouched = ~torch.isin(torch.arange(len(weights)), rows)
    assert torch.equal(placed[0].cpu()[untouched], weights[untouched])


@pytest.mark.parametrize(("width", "count"), [(1, 60), (33, 60), (128, 1), (300, 20), (8, 0)])
@pytest.mark.parametrize("moments", range(3), ids=["sgd", "adagrad", "adam"])
def test_a_step_matches_plain_torch(device, moments, width, count):
    check(device, moments, width, count)


def test_threads_share_a_large_step():
    check("cpu", 2, 128, 20_000, 10_000)


def test_a_very_wide_row_is_updated_in_parts():
    check("cpu", 2, 2500, 60)


@pytest.mark.parametrize(("count", "stop"), [(0, 1), (1, 1), (50, 1), (999, 300), (999, 2**39)])
def test_grouping_lists_each_rows_gradients_in_order(count, stop):
    ids, expected = np.random.default_rng(count).integers(stop, size=count), {}
    for position, row in enumerate(ids):
        expected.setdefault(row, []).append(position)
    rows, starts, order = group(ids)
    assert rows.tolist() == list(expected)
    assert [order[a:b].tolist() for a, b in itertools.pairwise(starts)] == [*expected.values()]


def launch(moments, width, count=60):
    step(problem(moments, width, count)[1], "triton")


CASES = [(80, 0, 128), (90, 1, 100), *((sm, 2, 128) for sm in ARCHITECTURES), (90, 2, 33)]


@pytest.mark.slow
def test_it_compiles_to_wide_stores_without_spills_or_atomics():
    pytest.importorskip("triton")
    other_sizes = [(90, 2, 128, 1), (90, 2, 128, 16)]
    compiled = compile_launches(launch, CASES + other_sizes)
    for (_, _, width, *_), (kernel,) in compiled.items():
        assert set(kernel.access_bytes("st")) == {4 if width % 4 else 16}
        assert kernel.spilled_bytes == 0
        assert "atom." not in kernel.ptx
    assert {compiled[case][0].key for case in other_sizes} == {compiled[90, 2, 128][0].key}
