"""A thread's small uploads cross the bus together, and arrive as tensors of their own."""

import pytest
import torch

from featstore.runtime.devices import open_device
from tests.support.triton_compile import ARCHITECTURES, compile_launches

EXTREMES = [0, 2**16 - 1, 2**16, 2**31 - 1, 2**31, 2**63 - 1, -1, -(2**63)]


def test_every_kind_of_tensor_arrives_as_it_was(gpu):
    sent = [torch.tensor([1, value, 2]) for value in EXTREMES]
    sent += [torch.arange(5000).view(50, 100), torch.tensor(7), torch.empty(0, 3).long()]
    sent += [torch.arange(3).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int32)]
    sent += [torch.arange(6).view(2, 3).T, torch.arange(9.0)[1::20], torch.tensor([1j]).conj()]
    device = open_device(torch.device(gpu))
    copies = list(map(device.upload, sent))
    device.wait()
    for copy, tensor in zip(copies, sent, strict=True):
        assert device.holds(copy)
        assert (copy.dtype, copy.tolist()) == (tensor.dtype, tensor.tolist())
        assert copy.untyped_storage().nbytes() <= max(tensor.nbytes, 1)


def test_rows_are_cut_to_their_lengths(gpu):
    device, matrix = open_device(torch.device(gpu)), torch.arange(9000).view(3, 3000) << 30
    there = device.upload(matrix)
    for lengths in ([2049, 0, 3000], [0, 0, 0]):
        device.wait()
        rows = device.cut_rows(there, lengths)
        device.wait_for()
        assert [row.tolist() for row in rows] == [
            row[:length].tolist() for row, length in zip(matrix, lengths, strict=True)
        ]


def test_ids_travel_in_one_copy_and_as_few_bits_as_they_need(cuda):
    device = open_device(torch.device("cuda"))
    copies = [device.upload(torch.full((1000,), value)) for value in (2**16 - 1, 2**16, 2**31)]
    device.wait()
    assert (cuda.counts["uploads"], cuda.counts["kernels"]) == (1, 1)
    assert cuda.counts["uploaded bytes"] == 1000 * (2 + 4 + 8) + 3 * 40
    assert not cuda.counts["pageable copies"]
    assert [int(copy[-1]) for copy in copies] == [2**16 - 1, 2**16, 2**31]


def test_work_that_a_wait_has_covered_is_not_waited_for_again(cuda):
    device = open_device(torch.device("cuda"))
    device.upload(torch.ones(3))
    mark = device.mark()
    for _ in range(2):
        device.wait_for(mark)
    assert (cuda.counts["waits"], cuda.is_idle) == (1, True)
    device.upload(torch.ones(3))
    device.wait_for(mark)
    assert (cuda.counts["waits"], cuda.is_idle) == (2, True)


def test_a_block_leaves_the_thread_on_its_own_stream(cuda):
    device, own = open_device(torch.device("cuda")), torch.cuda.Stream()
    with torch.cuda.stream(own):
        with device.queueing(), device.for_ids.queueing():
            assert torch.cuda.current_stream() != own
            assert device._callers_stream() == own
        assert torch.cuda.current_stream() == own


def launch(pieces):
    from featstore_kernels.unpack.triton_kernel import unpack

    unpack(torch.zeros(5 * pieces, dtype=torch.int64), pieces, pieces)


@pytest.mark.slow
def test_the_kernel_compiles_once_for_all_sizes_and_spills_nothing():
    compiled = compile_launches(launch, [*((sm, 3) for sm in ARCHITECTURES), (90, 1), (90, 16)])
    assert {(kernel.spilled_bytes, *kernel.atomics) for (kernel,) in compiled.values()} == {(0,)}
    assert len({kernel.key for (kernel,) in compiled.values()}) == len(ARCHITECTURES)
