import contextlib
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from featstore.runtime.threads import Replay, ThreadGroup, Workers, thread_groups
from tests.pipeline.world import background_threads as workers


def ordered_map(*args, **options):
    with ThreadGroup(Workers()) as threads:
        yield from threads.map("worker", *args, **options)


def test_only_the_thread_that_collects_garbage_is_in_a_hurry():
    groups, seen = thread_groups(), []

    class Cycle:
        def __del__(self):
            seen.extend([groups.is_collecting, other.submit(lambda: groups.is_collecting).result()])

    with ThreadPoolExecutor(1) as other:
        other.submit(gc.collect).result()
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        gc.collect()
    assert seen == [True, False]
    assert not groups.is_collecting


def fail_at(bad, error):
    def work(number):
        if number == bad:
            raise error
        return number

    return work


@pytest.mark.parametrize(
    ("threads", "depth", "count"), [(1, 1, 9), (4, 2, 200), (3, 8, 2), (2, 3, 0)]
)
def test_it_is_map(threads, depth, count):
    assert list(ordered_map(str, iter(range(count)), threads, depth)) == [*map(str, range(count))]
    assert not workers()


def test_results_keep_their_order_when_the_work_ends_in_reverse():
    done = [threading.Event() for _ in range(4)]

    def work(number):
        assert number == 3 or done[number + 1].wait(10)
        done[number].set()
        return number

    assert list(ordered_map(work, iter(range(4)), threads=4, depth=4)) == [0, 1, 2, 3]


def test_it_runs_depth_ahead_and_no_further():
    items, reached = itertools.count(), threading.Event()
    results = ordered_map(lambda number: number == 3 and reached.set(), items, threads=2, depth=3)
    next(results)
    assert reached.wait(10)
    results.close()
    assert next(items) == 4
    assert not workers()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("in_items", [False, True])
def test_an_error_is_raised_in_its_turn(error, in_items):
    failing = fail_at(5, error)
    work, items = (int, map(failing, range(20))) if in_items else (failing, iter(range(20)))
    results = ordered_map(work, items, threads=3, depth=8)
    assert list(itertools.islice(results, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(error):
        next(results)
    assert not workers()


def test_an_error_does_not_wait_for_the_work_behind_it():
    started, release = threading.Event(), threading.Event()

    def work(number):
        if number == 0 and started.wait(10):
            raise ZeroDivisionError
        started.set()
        release.wait(10)

    with ThreadGroup(Workers()) as threads:
        with pytest.raises(ZeroDivisionError):
            list(threads.map("worker", work, iter(range(2)), 2, 2))
        assert workers()
        release.set()


def test_stop_iteration_in_the_work_is_not_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ordered_map(fail_at(2, StopIteration), iter(range(5)), 2, 2))


def test_results_are_freed_without_the_collector():
    class Result:
        def __init__(self, number):
            alive.add(self)

    alive = weakref.WeakSet()
    gc.disable()
    try:
        results = ordered_map(Result, itertools.count(), threads=2, depth=3)
        for _ in range(20):
            next(results)
            assert len(alive) <= 3
        del results
        assert not alive
    finally:
        gc.enable()


def test_errors_that_nobody_takes_are_freed_without_the_collector():
    class Failure(Exception):
        def __init__(self):
            alive.add(self)

    def fail(_):
        both_began.wait()
        raise Failure

    alive, both_began = weakref.WeakSet(), threading.Barrier(2)
    gc.disable()
    try:
        with contextlib.suppress(Failure):
            next(ordered_map(fail, iter(range(2)), threads=2, depth=2))
        assert not alive  # Its frames may hold a cache that has been replaced.
    finally:
        gc.enable()


def test_replay_runs_its_iterator_once_for_all_readers():
    pulled = []
    replay = Replay((pulled.append(number) or number for number in range(7, 500)), first=7)
    with ThreadPoolExecutor(4) as pool:
        peeked = list(pool.map(lambda first: list(replay.peek_from(first)), [7, 7, 100, 600]))
    assert peeked == [pulled, pulled, pulled[93:], []]
    assert list(replay.take_from(7, wait_for=int)) == pulled == [*range(7, 500)]


def test_replay_raises_an_error_only_for_the_reader_that_takes():
    replay = Replay(map(fail_at(2, OSError), range(5)))
    assert list(replay.peek_from(0)) == [0, 1]
    taken = replay.take_from(0, wait_for=int)
    assert [next(taken), next(taken)] == [0, 1]
    with pytest.raises(OSError):  # noqa: PT011
        next(taken)
