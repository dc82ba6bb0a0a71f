"""The stand-in for CUDA accepts and refuses what CUDA's and torch's documentation say."""

import contextlib
import os

import pytest
import torch

pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

import triton.language as tl

from featstore_kernels.gather import SegmentTable, gather
from featstore_kernels.triton_common import gpu_kernel
from tests.support.cuda import simulated_cuda
from tests.support.cuda.card import Fault


@gpu_kernel(do_not_specialize=["value"])
def fill(out, value, step):
    tl.store(out + tl.program_id(0) * step, value + tl.program_id(0))


@contextlib.contextmanager
def faults(message):
    with pytest.raises(Fault, match=message), simulated_cuda() as card:
        yield card


def busy_stream():
    """A stream that does nothing more until somebody waits for it."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1)
    return stream


def test_streams_and_programs_finish_in_an_order_that_the_seed_picks():
    def last_writer(seed):
        with simulated_cuda(seed):
            out = torch.zeros(1, dtype=torch.int32, device="cuda")
            torch.cuda.synchronize()
            for value in (10, 20):
                with torch.cuda.stream(torch.cuda.Stream()):
                    torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
                    fill[(2,)](out, value, 0)
            torch.cuda.synchronize()
            return int(out)

    writers = list(map(last_writer, range(30)))
    assert set(writers) == {10, 11, 20, 21}
    assert writers[:5] == list(map(last_writer, range(5)))


@pytest.mark.parametrize("waits", [False, True])
def test_only_an_event_orders_two_streams(cuda, waits):
    out, side = torch.zeros(1, device="cuda"), busy_stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        out += 1
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert out.item() == waits
    side.synchronize()


def test_a_wait_is_for_what_the_event_had_recorded_by_then(cuda):
    event, side = torch.cuda.Event(), torch.cuda.Stream()
    assert event.query()
    side.wait_event(event)
    event.record(busy_stream())
    side.synchronize()
    assert not event.query()


def test_a_page_locked_buffer_is_read_late_and_a_pageable_one_at_once(cuda):
    buffers = torch.ones(3).pin_memory(), torch.ones(3)
    with torch.cuda.stream(busy_stream()):
        copies = [buffer.to("cuda", non_blocking=True) for buffer in buffers]
        for buffer in buffers:
            buffer.zero_()
        assert cuda.counts == {"uploads": 2, "uploaded bytes": 24, "pageable copies": 1}
        assert [copy.sum().item() for copy in copies] == [0, 3]


def test_a_download_arrives_only_after_a_wait(cuda):
    with torch.cuda.stream(stream := busy_stream()):
        copy = torch.ones(3, device="cuda").to("cpu", non_blocking=True)
    assert copy.is_pinned()
    assert copy.tolist() != [1, 1, 1]
    stream.synchronize()
    assert copy.tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_block_that_another_stream_uses_needs_record_stream(is_recorded):
    with simulated_cuda() if is_recorded else faults("it was freed"):
        values, side = torch.ones(3, device="cuda"), busy_stream()
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(side):
            values.sum()
        if is_recorded:
            values.record_stream(side)
        del values
        torch.cuda.current_stream().synchronize()


def test_a_fresh_block_may_still_be_in_use_on_its_own_stream():
    with faults("its earlier owner"):
        with torch.cuda.stream(busy_stream()):
            fresh = torch.empty(3, device="cuda")
        fresh.zero_().cpu()


def test_a_kernel_keeps_no_page_locked_buffer_alive():
    with faults("illegal address"), torch.cuda.stream(busy_stream()):
        fill[(1,)](torch.zeros(1, dtype=torch.int32).pin_memory(), 1, 0)


def test_an_access_past_the_end_is_illegal():
    with faults("illegal address"):
        fill[(3,)](torch.zeros(2, dtype=torch.int32, device="cuda"), 1, 1)


def test_the_launcher_refuses_pageable_memory(cuda):
    with pytest.raises(ValueError, match="cpu tensor"):
        fill[(1,)](torch.zeros(1, dtype=torch.int32), 1, 0)


def test_a_registered_address_in_a_table_must_be_translated():
    table = torch.ones(4, 16, dtype=torch.uint8)
    with faults("illegal address"):
        torch.cuda.cudart().cudaHostRegister(table.data_ptr(), table.nbytes, 3)
        segments = SegmentTable([table], 16, "cuda")
        gather(segments, torch.arange(4, device="cuda"), torch.empty_like(table, device="cuda"))


def test_compiled_code_refuses_arguments_that_it_was_not_specialised_for(cuda):
    out = torch.zeros(8, dtype=torch.int32, device="cuda")
    fill[(1,)](out, 1, 1)
    launch = fill.launcher.kernel[(1,)](out, 1, 1)[1, 1, 1]
    wrong = {"16 divides": (out[1:], 1, 1), "step=1": (out, 1, 2), "as i32": (out, 2**40, 1)}
    for cause, arguments in wrong.items():
        with pytest.raises(Fault, match=cause):
            launch(*arguments)


def test_tensors_of_the_card_and_of_the_host_do_not_mix(cuda):
    there = torch.ones(3, device="cuda")
    assert (there.device, there.is_cuda, there.is_cpu) == (torch.device("cuda", 0), True, False)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(TypeError, match="to numpy"):
        there.numpy()


def test_the_cpus_kernel_may_not_touch_the_cards_memory(cuda):
    here, there = torch.ones(4, 4), torch.ones(4, 4, device="cuda")
    for segment, batch in [(there, here), (here, there)]:
        with pytest.raises(Fault, match="the CPU's kernel"):
            gather(SegmentTable([segment], 16), torch.arange(3), batch)


def test_a_kernel_needs_memory_to_be_locked_when_it_runs():
    out = torch.zeros(1, dtype=torch.int32)
    with faults("illegal address"), torch.cuda.stream(busy_stream()):
        runtime = torch.cuda.cudart()
        runtime.cudaHostRegister(out.data_ptr(), out.nbytes, 3)
        fill[(1,)](out, 1, 0)
        runtime.cudaHostUnregister(out.data_ptr())


def test_a_failed_registration_leaves_its_error_for_the_next_launch(cuda):
    assert torch.cuda.cudart().cudaHostRegister(4096, 0, 0)
    with pytest.raises(RuntimeError, match="left behind"):
        torch.ones(1, device="cuda")
    assert torch.ones(1, device="cuda").item() == 1


def test_python_calls_leave_out_the_stand_ins_own():
    with simulated_cuda(count_calls=True) as card:
        values = torch.ones(3, device="cuda")
        values.add(1).sum()  # Torch looks each operation up once.
        card.reset_counts()
        values.add(1).sum()
        assert card.python_calls == 2
        assert card.counts == {"torch ops": 2}
