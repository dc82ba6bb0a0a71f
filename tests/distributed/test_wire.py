"""Connections between ranks, with both ends in this process."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from featstore.distributed.wire import Listener


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with contextlib.closing(Listener(rank=0)) as listener:
        yield listener


@contextlib.contextmanager
def connected(listener, seconds):
    with (
        contextlib.closing(listener.address.dial(1, seconds)) as near,
        contextlib.closing(listener.accept({1}, seconds)[1]) as far,
        ThreadPoolExecutor(1) as thread,
    ):
        yield near, far, thread


def test_messages_larger_than_the_kernels_buffers_arrive_whole(listener):
    parts = np.arange(3), np.empty((0, 4)), np.random.default_rng(0).random((3000, 1000))
    received = [np.empty_like(part) for part in parts]
    with connected(listener, 30) as (near, far, thread):
        thread.submit(near.send, *parts)
        far.receive(*received)
    assert all(map(np.array_equal, received, parts))


def test_only_the_start_of_a_message_is_awaited_without_limit(listener):
    with connected(listener, 0.05) as (near, far, _):
        with pytest.raises(BlockingIOError):
            far.receive(bytearray(1))
        threading.Timer(0.2, near.send, [b"late"]).start()
        far.await_message(header := bytearray(4))
        assert header == b"late"
        near.send(b"ha")
        with pytest.raises(BlockingIOError):
            far.await_message(header)


@pytest.mark.parametrize("end", [0, 1])
def test_cutting_either_end_stops_a_wait(listener, end):
    with connected(listener, 30) as (*ends, thread):
        waiting = thread.submit(ends[0].await_message, bytearray(4))
        ends[end].cut()
        assert isinstance(waiting.exception(10), ConnectionError)


def test_a_caller_without_the_token_is_not_taken_for_a_rank(listener):
    stranger = listener.address._replace(token=bytes(16)).dial(1, 30)
    with contextlib.closing(stranger), connected(listener, 30) as (near, far, _):
        near.send(b"rank")
        far.receive(message := bytearray(4))
        assert message == b"rank"
        with pytest.raises(ConnectionError):
            stranger.receive(message)


def test_rows_are_not_sent_in_the_clear_where_tls_is_asked_for(monkeypatch):
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "TCP_TLS")
    with pytest.raises(RuntimeError, match="unencrypted"):
        Listener(rank=0)
