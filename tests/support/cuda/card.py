"""A card's streams, events and memory, by the rules of CUDA's and torch's documentation.

Streams run their own work in order, and are ordered among themselves only by events. That includes
the default stream, since torch creates the others as non-blocking.

Torch's allocator hands a freed block straight to the next tensor of the stream that allocated it.
So a block is valid from its allocation to its release *as that stream sees them*, unless
`record_stream` names other streams. Outside that time it holds poison, and using it is a fault.
"""

import bisect
import contextlib
import os
import random
import threading
import weakref
from collections import Counter, deque
from typing import NamedTuple

import numpy as np
import torch

from featstore.runtime.pages import Borrowed
from tests.support.cuda.calls import uncounted

POISON = 0xA5
_MOST_POISON = 16 << 20  # Tests of huge offsets touch little of their huge blocks.
_ALIGNMENT = 512  # Of torch's blocks.
_CHANCE_OF_PROGRESS = 0.3
_inserted = []


def current():
    """The `Card` of the innermost `simulated_cuda`, or None."""
    return _inserted[-1] if _inserted else None


@contextlib.contextmanager
def inserted(card):
    _inserted.append(card)
    try:
        yield
    finally:
        _inserted.pop()


_thread = threading.local()


@contextlib.contextmanager
def unlogged():
    """For a test's own look at the card's memory, which is no work of the product's."""
    _thread.is_unlogged = True
    try:
        yield
    finally:
        _thread.is_unlogged = False


class Fault(RuntimeError):
    """A mistake that a card would punish with an illegal address, or with wrong values."""


class Entry(NamedTuple):
    kind: str
    name: str
    thread: threading.Thread
    stream: "Queue"
    nbytes: int


class Queue:
    """The work of one stream."""

    def __init__(self, number, device):
        self.number, self.device = number, device
        self.pending = deque()
        self.queued = self.done = 0

    def __repr__(self):
        return f"stream {self.number}"

    def mark(self):
        return Mark(self, self.queued)


class Mark(NamedTuple):
    """What an event records: all that a stream had been given at some moment."""

    queue: Queue
    position: int

    @property
    def is_reached(self):
        return self.queue.done >= self.position


class _Work(NamedTuple):
    run: object
    after: tuple
    is_slow: bool
    is_bookkeeping: bool


class Range:
    """Memory that the card can address. `device` is None for page-locked host memory."""

    def __init__(self, start, size, device=None, offset=0):
        self.start, self.stop, self.device = start, start + size, device
        self.offset = offset
        """From the host's address to the one that kernels must use."""
        self.problem = None
        """Why it may not be used now, if it may not."""


class Block(Range):
    """An allocation of torch's, on the card or from `pin_memory`."""

    def __init__(self, size, device, queue):
        # The spare bytes keep blocks apart, so that an overrun lands outside all of them.
        self.memory = np.empty(size + 2 * _ALIGNMENT, np.uint8)
        self.poison()
        address = self.memory.ctypes.data
        super().__init__(address + -address % _ALIGNMENT, max(size, 1), device)
        self.queue, self.other_users = queue, set()

    def poison(self):
        self.memory[:_MOST_POISON] = POISON


class _Loan:
    """Lives for as long as a block's storage does."""

    def __init__(self, card, block):
        self.block, self.released = block, card.released

    def __del__(self):
        self.released.append(self.block)  # This can run anywhere, so it takes no lock.


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.queues = 0, {}
        self.last_error, self.capture_mode = 0, 0
        self.has_context = False
        """The runtime gives it one at its first call. A cached allocation is no such call."""


class Card:
    """The state of the simulated driver.

    Args:
        seed: Picks the order of streams and of a kernel's programs.
        devices: The number of cards.
        free_memory: What `mem_get_info` reports.
        host_offset: How far from its own address kernels find registered memory. On most systems
            that is 0, but not under WSL2.
    """

    def __init__(self, seed, devices=2, free_memory=1 << 30, host_offset=1 << 50):
        self.random = random.Random(seed)
        self.devices, self.free_memory, self.host_offset = devices, free_memory, host_offset
        self.can_lock = lambda size: True
        """Whether the driver registers a range of this size."""
        self.is_capturing = False
        """Set it to act as if another thread captured a graph, in torch's default mode."""
        self.lock, self.thread, self.pid = threading.RLock(), _ThreadState(), os.getpid()
        self.queues = [Queue(index, index) for index in range(devices)]
        self.released, self.registered = deque(), {}
        self.fault, self.is_initialized = None, False
        self._starts, self._ranges = [], {}
        self._blocks = weakref.WeakValueDictionary()
        self.forms = {}
        """How each kernel that has run was specialised."""
        self.reset_counts()

    def reset_counts(self):
        self.log, self.grids, self.calls = [], [], Counter()

    @property
    def counts(self):
        counts = Counter(entry.kind for entry in self.log)
        for entry in self.log:
            if entry.kind in ("uploads", "downloads"):
                counts[f"{entry.kind[:-1]}ed bytes"] += entry.nbytes
        return counts

    @property
    def waiting_threads(self):
        return {entry.thread for entry in self.log if entry.kind == "waits"}

    @property
    def python_calls(self):
        return self.calls.total()

    @property
    def is_idle(self):
        """Whether all queued work is done, other than the allocator's own."""
        return all(work.is_bookkeeping for queue in self.queues for work in queue.pending)

    @property
    def locked_bytes(self):
        """Of host memory that is registered."""
        return sum(span.stop - span.start for span in self.registered.copy().values())

    def is_kept_for(self, tensor, stream):
        """Whether the allocator will let `stream` finish before it reuses a tensor's memory."""
        block = self.block_at(tensor.untyped_storage().data_ptr())
        return stream.queue in (block.queue, *block.other_users)

    def note(self, kind, name, queue, nbytes=0):
        if not getattr(_thread, "is_unlogged", False):
            self.log.append(Entry(kind, name, threading.current_thread(), queue, nbytes))

    def call_runtime(self):
        self.initialize()
        self.thread.has_context = True

    def initialize(self):
        if os.getpid() != self.pid:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        self.is_initialized = True

    def check_capture(self, call):
        """For the calls that CUDA calls "potentially unsafe" during a capture."""
        if self.is_capturing and self.thread.capture_mode == 0:
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing: {call}"
            )

    def current_queue(self, device=None):
        device = self.thread.device if device is None else device
        return self.thread.queues.get(device) or self.queues[device]

    def new_queue(self, device):
        with self.lock:
            self.queues.append(Queue(len(self.queues), device))
            return self.queues[-1]

    def submit(self, queue, run=None, after=(), is_slow=False):
        """Queues `run`, to start once the marks `after` are reached. Slow work waits for a wait."""
        self.call_runtime()
        with self.lock:
            self._take_back_blocks()
            self._append(queue, run, after, is_slow, is_bookkeeping=run is None)
            self.make_progress()

    def make_progress(self):
        with self.lock:
            while self.random.random() < _CHANCE_OF_PROGRESS and self._step(self.queues, False):
                pass

    def wait(self, mark, name):
        """Blocks the host."""
        self.call_runtime()
        self.check_capture(name)
        self.note("waits", name, mark.queue)
        self.reach(mark)

    def reach(self, mark):
        with self.lock:
            self._take_back_blocks()
            while not mark.is_reached:
                self._step(self._needed_for(mark), True)
                self.make_progress()
        if self.fault:  # As on a card, every later call fails too.
            raise Fault(f"CUDA error: {self.fault}") from self.fault

    def finish(self):
        with self.lock:
            self._take_back_blocks()
            while self._step(self.queues, True):
                pass
        self.reach(self.queues[0].mark())

    def _append(self, queue, run, after=(), is_slow=False, is_bookkeeping=True):
        queue.pending.append(_Work(run, tuple(after), is_slow, is_bookkeeping))
        queue.queued += 1

    def _needed_for(self, mark):
        """The one stream that must move next for `mark` to be reached."""
        awaited = [other for other in mark.queue.pending[0].after if not other.is_reached]
        return self._needed_for(self.random.choice(awaited)) if awaited else [mark.queue]

    def _step(self, queues, is_forced):
        ready = [
            queue
            for queue in queues
            if queue.pending
            and (is_forced or not queue.pending[0].is_slow)
            and all(mark.is_reached for mark in queue.pending[0].after)
        ]
        if not ready:
            return False
        queue = self.random.choice(ready)
        work = queue.pending.popleft()
        try:
            if work.run and not self.fault:
                with uncounted(), torch._C._DisableTorchDispatch(), torch.no_grad():
                    work.run()
        except Exception as error:
            self.fault = error
        finally:
            queue.done += 1
        return True

    def allocate(self, size, device):
        """A storage on `device`, or from torch's page-locked pool if that is None."""
        self.initialize()
        self.check_capture("cudaMalloc")
        queue = None if device is None else self.current_queue(device)
        block = Block(size, device, queue)
        with self.lock:
            self._take_back_blocks()
            self._blocks[block.start] = block
            self.map(block)
            if queue and queue.pending:
                block.problem = f"its earlier owner on {queue} may still be using it"
                self._append(queue, lambda: setattr(block, "problem", None))
        return storage_at(block.start, block.stop - block.start, _Loan(self, block))

    def block_at(self, address):
        return self._blocks.get(address)

    def _take_back_blocks(self):
        while self.released:
            block = self.released.popleft()
            marks = [queue.mark() for queue in block.other_users if queue.pending]
            marks += [block.queue.mark()] if block.queue and block.queue.pending else []
            if marks:
                self._retire_after(block, marks)
            else:
                self._retire(block)

    def _retire_after(self, block, marks):
        left = set(marks)

        def arrive(mark):
            left.remove(mark)
            if not left:
                self._retire(block)

        for mark in list(left):
            self._append(mark.queue, lambda mark=mark: arrive(mark))

    def _retire(self, block):
        block.poison()
        block.problem = "it was freed, and another tensor may have it now"
        self.unmap(block)

    def map(self, span):
        with self.lock:
            bisect.insort(self._starts, span.start)
            self._ranges[span.start] = span

    def unmap(self, span):
        with self.lock:
            self._starts.remove(span.start)
            del self._ranges[span.start]

    def range_at(self, address):
        """The `Range` that has this address of the host's, or None."""
        with self.lock:
            index = bisect.bisect_right(self._starts, address)
            span = self._ranges[self._starts[index - 1]] if index else None
        return span if span and address < span.stop else None

    def overlaps(self, start, stop):
        with self.lock:
            return any(s.start < stop and start < s.stop for s in self._ranges.values())


def storage_at(address, size, owner=None):
    with torch._C._DisableTorchDispatch():
        return torch.from_numpy(
            np.asarray(Borrowed(owner, address, (size,), "|u1"))
        ).untyped_storage()
