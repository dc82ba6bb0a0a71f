"""Page locks, against the stand-in's driver."""

import multiprocessing.reduction
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import featstore as fs
from featstore.runtime import page_locks
from featstore.runtime.devices import PinnedRows, open_gpu
from tests.support.processes import run_child
from tests.support.tables import assert_same, random_table
from tests.support.threads import forks_beside_threads

TABLE = random_table((50, 100))


@pytest.fixture
def page_lock(cuda):
    yield open_gpu(0).page_lock
    assert torch.ones(3, device="cuda").sum() == 3, "a refusal left an error for the next launch"


@pytest.fixture
def memory():
    return torch.zeros(1 << 14, dtype=torch.uint8)


def register(memory):
    assert not torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)


def test_views_share_a_registration_until_the_last_is_gone(cuda, page_lock, memory):
    whole, part = page_lock(memory), page_lock(memory[100:200])
    assert list(cuda.registered) == [memory.data_ptr()]
    del whole
    assert cuda.locked_bytes == memory.nbytes
    del part
    assert not cuda.registered


def test_zero_bytes_need_no_registration(cuda, page_lock, memory):
    assert page_lock(memory[:0]) is not None
    assert not cuda.registered


def test_a_range_that_is_locked_only_in_part_is_refused(page_lock, memory):
    first = page_lock(memory[:9000])
    assert first is not None
    assert page_lock(memory[8000:]) is None


def test_memory_that_the_user_pinned_stays_pinned(page_lock, memory):
    register(memory)
    assert page_lock(memory) is not None
    assert memory.is_pinned()


@pytest.mark.parametrize("start", [0, 4096])
def test_memory_that_the_user_pinned_in_part_is_refused_cleanly(page_lock, memory, start):
    register(memory[start : start + 4096])
    assert page_lock(memory) is None


def test_a_registration_that_is_ending_is_not_relied_on(page_lock, memory, monkeypatch):
    lock, meanwhile, runtime = page_lock(memory), [], torch.cuda.cudart()

    def unregister_late(start, unregister=runtime.cudaHostUnregister):
        meanwhile.append(page_lock(memory))
        return unregister(start)

    monkeypatch.setattr(runtime, "cudaHostUnregister", unregister_late)
    del lock
    assert meanwhile == [None]


MOVES = {
    "shared": torch.Tensor.share_memory_,
    "shared through a view": lambda tensor: tensor[3:].share_memory_(),
    "sent to a process": multiprocessing.reduction.ForkingPickler.dumps,
}


@pytest.mark.skipif(torch.__version__ < "2.2", reason="a storage keeps no attributes before 2.2")
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_registration_ends_before_its_memory_is_freed(cuda, move):
    source = TABLE.clone()
    feature = fs.Feature(source, 0, 0, "cuda")
    feature.read([0])
    assert list(cuda.registered) == [source.data_ptr()]
    move(source)
    assert not cuda.registered
    assert_same(feature.read([7]), TABLE[[7]])


def test_memory_that_moved_without_warning_loses_its_registration(cuda, page_lock, memory):
    lock, old = page_lock(memory), memory.untyped_storage()
    successor = torch.empty(0, dtype=torch.uint8).set_(old)  # A new tensor at the old address.
    stale = cuda.registered[memory.data_ptr()]
    memory.set_(memory.clone())
    new_lock = page_lock(successor)
    assert new_lock not in (None, lock)
    assert cuda.registered[successor.data_ptr()] is not stale


def test_a_huge_table_is_registered_in_pieces(cuda, monkeypatch):
    assert page_locks._MOST_BYTES < 512 << 30
    monkeypatch.setattr(page_locks, "_MOST_BYTES", 8192)
    cuda.can_lock = lambda size: size <= 8192
    with fs.Feature(TABLE.clone(), 0, 0, "cuda") as feature:
        assert_same(feature.read(), TABLE)
        assert cuda.locked_bytes == TABLE.nbytes
    assert not cuda.registered


def test_a_refused_piece_unlocks_the_others(cuda, page_lock, memory, monkeypatch):
    monkeypatch.setattr(page_locks, "_MOST_BYTES", 10_000)
    cuda.can_lock = lambda size: not cuda.registered
    assert page_lock(memory) is None
    assert not cuda.registered


def test_a_lock_ends_on_its_own_card_and_disturbs_no_capture(cuda, memory):
    locks = [open_gpu(1).page_lock(memory)]
    cuda.is_capturing = True
    thread = threading.Thread(target=locks.clear)
    thread.start()
    thread.join()
    assert not cuda.registered
    assert [entry.name for entry in cuda.log if entry.kind == "unregistrations"] == ["on device 1"]


def test_a_new_thread_finds_where_kernels_see_locked_memory(cuda, page_lock, memory):
    _lock = page_lock(memory)
    with ThreadPoolExecutor(1) as new:
        table = new.submit(open_gpu(0).segment_table, [memory.view(-1, 16)], 16).result()
    open_gpu(0).wait()
    assert table.entries[1].item() == memory.data_ptr() + cuda.host_offset


@forks_beside_threads
def test_a_forked_child_gets_no_copy_of_page_locked_buffers(cuda):
    rows = PinnedRows(100, 64, open_gpu(0)).tensor.fill_(1).numpy()

    def finds_zeros():
        assert not rows.any()

    run_child("fork", finds_zeros)
    assert rows.all()
