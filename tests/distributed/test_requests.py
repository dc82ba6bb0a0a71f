"""The communicator's messages and the row requests, with no table behind them."""

import contextlib
import datetime
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.distributed.communicator import Communicator
from featstore.distributed.requests import Request, RowRequests
from tests.support.ranks import run_ranks, start_ranks

ROW_BYTES = 8
ECHO, STORE, FAIL, TOO_MANY = range(4)


def ask(requests, owner, request):
    return requests.ask_many({owner: request})[0]


def as_rows(numbers):
    return torch.from_numpy(numbers.view(np.uint8).reshape(len(numbers), ROW_BYTES))


@contextlib.contextmanager
def serving(answer, group=None, row_bytes=ROW_BYTES):
    communicator = Communicator(group or dist.group.WORLD)
    others = set(range(communicator.size)) - {communicator.rank}
    with contextlib.closing(RowRequests(communicator, others, others, row_bytes, answer)) as asking:
        yield asking
        communicator.leave()


def send_every_size(rank):
    def answer(kind, rows, values):
        assert kind == ECHO or torch.equal(values, as_rows(-rows))
        return as_rows(rows + rank)

    with serving(answer) as requests:
        # 8,188 ids and 4,094 ids with values just fill the first part of a message.
        for count in [0, 1, 4093, 4094, 4095, 8187, 8188, 8189, 1_000_000, 2]:
            rows, owner = np.arange(2 * count)[::2], (rank + 1) % 4
            reply = ask(requests, owner, Request(ECHO, rows, expects_rows=True))
            assert torch.equal(reply, as_rows(rows + owner))
            assert not len(ask(requests, owner, Request(STORE, rows, as_rows(-rows))))


def test_requests_of_every_size_arrive_whole(four_ranks):
    four_ranks.run(send_every_size)


def gather_every_size(rank):
    communicator = Communicator(dist.group.WORLD)
    for size in [0, 30_000, 3_000_000]:
        expected = [bytes([other]) * size * other for other in range(4)]
        assert communicator.gather("test", expected[rank]) == expected
    communicator.leave()


def test_gathered_values_may_differ_in_size(four_ranks):
    four_ranks.run(gather_every_size)


def scheduling_after_connecting(rank):
    Communicator(dist.group.WORLD).leave()
    return os.sched_getscheduler(0)


def test_connecting_leaves_the_callers_scheduling_as_it_was(four_ranks):
    assert four_ranks.run(scheduling_after_connecting) == [os.sched_getscheduler(0)] * 4


def ask_owners_that_wait_for_each_other(rank):
    def answer(kind, rows, values):
        dist.barrier()
        return as_rows(rows + rank)

    with serving(answer) as requests:
        if rank == 1:
            request = Request(ECHO, np.array([10]), expects_rows=True)
            replies = requests.ask_many(dict.fromkeys([3, 1, 0, 2], request))
            assert [reply.view(torch.int64).item() for reply in replies] == [13, 11, 10, 12]


def test_several_owners_are_asked_at_once(four_ranks):
    four_ranks.run(ask_owners_that_wait_for_each_other)


def fail_in_turns(rank):
    def answer(kind, rows, values):
        if kind == FAIL and rank == 2:
            raise KeyError("x" * rows[0])
        return as_rows(np.tile(rows, 2) if kind == TOO_MANY else rows)

    with serving(answer) as requests:
        for length in [1, 200_000, 2] * 5:
            rows = np.array([length])
            with pytest.raises(KeyError) as raised:
                requests.ask_many(dict.fromkeys(range(4), Request(FAIL, rows, expects_rows=True)))
            assert raised.value.args == ("x" * length,)
            reply = ask(requests, 2, Request(ECHO, rows, expects_rows=True))
            assert torch.equal(reply, as_rows(rows))
        with pytest.raises(RuntimeError, match="shape"):
            ask(requests, (rank + 1) % 4, Request(TOO_MANY, rows, expects_rows=True))


def test_an_owners_error_belongs_to_its_own_request(four_ranks):
    four_ranks.run(fail_in_turns)


def count_before_and_after(rank):
    def counts():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    before = counts()
    with serving(lambda kind, rows, values: as_rows(rows)) as requests:
        requests.ask_many(dict.fromkeys(range(4), Request(ECHO, np.arange(3), expects_rows=True)))
    return before, counts()


def test_closing_frees_the_descriptors_and_threads_that_requests_used(four_ranks):
    for before, after in four_ranks.run(count_before_and_after):
        assert after == before


def ask_after_a_long_silence(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    with serving(lambda kind, rows, values: as_rows(rows), group) as requests:
        time.sleep(3)
        dist.barrier()
        assert len(ask(requests, 1 - rank, Request(ECHO, np.arange(3), expects_rows=True))) == 3


@pytest.mark.slow
def test_an_idle_owner_does_not_time_out():
    run_ranks(ask_after_a_long_silence, 2)


def die_in_mid_reply(rank, report):
    def answer(kind, rows, values):
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGKILL]).start()
        return torch.empty(len(rows), 1 << 20, dtype=torch.uint8)

    with serving(answer, row_bytes=1 << 20) as requests:
        if rank == 0:
            with pytest.raises(fs.RankLostError) as raised:
                ask(requests, 1, Request(ECHO, np.arange(1000), expects_rows=True))
    report.write_text(str(raised.value))


@pytest.mark.slow
def test_a_death_in_mid_message_is_noticed_before_the_timeout(tmp_path):
    report, deadline = tmp_path / "report", time.monotonic() + 40
    with start_ranks(die_in_mid_reply, 2, report, timeout=600):
        while not (report.exists() and report.read_text()):
            assert time.monotonic() < deadline, "rank 0 never noticed"
            time.sleep(0.05)
    assert "lost contact with rank 1" in report.read_text()
