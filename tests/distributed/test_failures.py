"""Ranks that die, stall or leave. Each test needs processes of its own."""

import contextlib
import datetime
import gc
import io
import multiprocessing
import os
import resource
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from tests.support.groups import hosts_of, shared_memory_in_use
from tests.support.processes import run_python
from tests.support.ranks import start_ranks
from tests.support.tables import random_table, stored

pytestmark = pytest.mark.slow


def reports(folder, ranks):
    """What the ranks wrote. They cannot return it, as their last barrier has lost a member."""
    paths, deadline = [folder / f"report-{rank}" for rank in ranks], time.monotonic() + 40
    while not all(path.exists() and path.read_text() for path in paths):
        assert time.monotonic() < deadline, "some ranks never noticed"
        time.sleep(0.05)
    return [path.read_text() for path in paths]


def lose_rank_2(rank, path, cpu_cache, timeout, fate):
    group = dist.new_group(timeout=datetime.timedelta(seconds=timeout))
    store = fs.FeatureStore({"x": fs.Feature(path, cpu_cache, group=group)})
    pipe = fs.DistributedItemSampler(fs.ItemSet(4000), 10, shuffle=True)
    (path.parent / f"memory-{rank}").write_text(" ".join(shared_memory_in_use()))
    try:
        for epoch in range(1 if cpu_cache == "auto" else 10**6):
            for step, _ in enumerate(fs.DataLoader(pipe.fetch_feature(store, ["x"]))):
                if (rank, epoch, step) == (2, 0, 20):
                    os.kill(os.getpid(), fate)
        store.sync()
    except fs.RankLostError as error:
        store.close()
        report = str(error)
    gc.collect()  # The traceback's frames were using the rows.
    (path.parent / f"report-{rank}").write_text(report)
    time.sleep(60)


@pytest.mark.parametrize("cpu_cache", [0, 200_000, "auto"], ids=["asked", "pooled", "mapped"])
def test_a_killed_rank_fails_the_others_and_leaves_no_shared_memory(tmp_path, cpu_cache):
    path, names = stored(random_table((4000, 64)), tmp_path), set(os.listdir("/dev/shm"))
    # The timeout is far beyond the test's patience, so it is the death that they notice.
    with start_ranks(lose_rank_2, 3, path, cpu_cache, 600, signal.SIGKILL) as ranks:
        assert all("lost contact with rank 2" in text for text in reports(tmp_path, [0, 1]))
        assert len((tmp_path / "memory-0").read_text().split()) == (3 if cpu_cache else 0)
        # Nameless memory lasts only as long as a mapping or a descriptor of it.
        for pid in ranks.pids[:2]:
            links = [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
            assert not shared_memory_in_use(pid)
            assert not [link for link in links if "memfd:featstore" in link]
    assert not [name for name in set(os.listdir("/dev/shm")) - names if "featstore" in name]


def test_a_stalled_rank_fails_the_others_at_the_timeout(tmp_path):
    path = stored(random_table((4000, 64)), tmp_path)
    with start_ranks(lose_rank_2, 3, path, 0, 8, signal.SIGSTOP) as ranks:
        texts = reports(tmp_path, [0, 1])
        assert psutil.Process(ranks.pids[2]).status() == psutil.STATUS_STOPPED
    assert "rank 2 did not answer within the group's timeout of 0:00:08" in texts


def wait_under_signals(rank, folder, call):
    group = dist.new_group(timeout=datetime.timedelta(seconds=4))
    with hosts_of(1):
        feature = fs.Feature(torch.ones(9, 2), cpu_cache=0, group=group)
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    signals = []
    signal.signal(signal.SIGALRM, lambda *_: signals.append(None))
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    time.sleep(0.5 + rank)  # Rank 0 gives up first, and rank 1 must not blame it.
    calls = {
        "request": lambda: feature.read([8]),
        "collective": feature.sync,
        "set-up": lambda: fs.Feature(torch.ones(9, 2), group=group),
    }
    with pytest.raises(fs.RankLostError) as raised:
        calls[call]()
    assert len(signals) > 20
    if call != "set-up":
        feature.close()
    (folder / f"report-{rank}").write_text(str(raised.value))
    time.sleep(60)


@pytest.mark.parametrize("call", ["request", "collective", "set-up"])
def test_a_stopped_rank_times_out_under_periodic_signals(tmp_path, call):
    with start_ranks(wait_under_signals, 3, tmp_path, call):
        texts = reports(tmp_path, [0, 1])
    assert texts == ["rank 2 did not answer within the group's timeout of 0:00:04"] * 2


def interrupt_a_wait(rank):
    feature = fs.Feature(torch.ones(10, 2), group=dist.group.WORLD)
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            feature.sync()
    dist.barrier()
    if rank:
        with pytest.raises(fs.RankLostError, match="lost contact with rank 0"):
            feature.sync()
    feature.close()


def test_ctrl_c_ends_a_wait_for_other_ranks(four_ranks):
    four_ranks.run(interrupt_a_wait)


def leave_a_child_behind(rank):
    feature = fs.Feature(torch.ones(10, 2), group=dist.group.WORLD)
    if rank == 0:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        child.start()
        with contextlib.suppress(KeyError), feature:
            raise KeyError("a bug")
        dist.barrier()
        assert child.is_alive()
        child.kill()
        child.join()
    else:
        with pytest.raises(fs.RankLostError, match="lost contact with rank 0"), feature:
            feature.sync()
        dist.barrier()


def test_a_forked_child_does_not_hide_that_its_parent_has_left(four_ranks):
    four_ranks.run(leave_a_child_behind)


def run_short_of_descriptors(rank):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if rank == 2:
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 4, limits[1]))
    with pytest.raises(OSError, match="Too many open files") as raised:
        fs.DistributedItemSampler(fs.ItemSet(9), 4)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    return raised.type, len(fs.DistributedItemSampler(fs.ItemSet(16), 4))


def test_running_out_of_descriptors_blames_no_live_rank(four_ranks):
    assert four_ranks.run(run_short_of_descriptors) == [(OSError, 1)] * 4


def raise_on(rank, failing):
    try:
        with fs.Feature(torch.ones(10, 2), group=dist.group.WORLD) as feature:
            if rank == failing:
                raise KeyError("a bug")
            feature.sync()
    except (KeyError, fs.RankLostError) as error:
        return str(error)


@pytest.mark.parametrize("failing", [0, 1, 3])
def test_a_rank_that_raises_does_not_wait_in_close(four_ranks, failing):
    texts = four_ranks.run(raise_on, failing)
    assert texts.pop(failing) == "'a bug'"
    assert all(f"lost contact with rank {failing}" in text for text in texts)


def train_below_an_except_block(rank):
    world = dist.group.WORLD
    store = fs.FeatureStore({"x": fs.Feature(torch.ones(10, 2), cpu_cache=0, group=world)})
    try:
        raise FileNotFoundError("no checkpoint yet")
    except FileNotFoundError:
        with fs.Embedding(10, 2, None, std=0, cpu_cache=0, group=world) as embedding:
            time.sleep(0.2 * rank)
            total = embedding(torch.arange(10)).sum()
        time.sleep(0.2 * rank)
        total += store["x"].read().sum()
        store.close()
    return total.item()


def test_closing_below_an_except_block_waits_for_the_other_ranks(four_ranks):
    assert four_ranks.run(train_below_an_except_block) == [20] * 4


def close_long_before_the_others(rank):
    feature = fs.Feature(torch.ones(10, 2), group=dist.group.WORLD)
    impatient = mock.patch("featstore.distributed.communicator._QUIET_SECONDS", 0.1)
    with impatient, contextlib.redirect_stderr(io.StringIO()) as output:
        try:
            time.sleep(bool(rank))
            raise KeyError("a bug")
        except KeyError:
            feature.close()
    return output.getvalue()


def test_a_long_wait_in_close_shows_the_exception_that_is_being_handled(four_ranks):
    assert "KeyError: 'a bug'" in four_ranks.run(close_long_before_the_others)[0]


def run_on_two_ranks(script):
    code = "from torch.distributed.run import main; main()"
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return run_python(code, *options, "--local-addr=127.0.0.1", script, GLOO_SOCKET_IFNAME="lo")


def test_a_script_that_never_closes_exits_cleanly(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist, featstore as fs\n"
        "dist.init_process_group('gloo')\n"
        "feature = fs.Feature(torch.ones(10, 2), cpu_cache=0, group=dist.group.WORLD)\n"
        "print('sum', int(feature.read().sum()))\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    assert run_on_two_ranks(script).count("20") == 2


EXIT_WHILE_READING = """
import os, sys, time, torch, torch.distributed as dist, featstore as fs
from featstore.runtime import shared_memory
shared_memory.attach = lambda handle: None
dist.init_process_group("gloo")
feature = fs.Feature(torch.ones(20_000, 128), cpu_cache=0, group=dist.group.WORLD)
feature.read()
dist.barrier()
rank = dist.get_rank()
dist.destroy_process_group()
if rank == 0:
    if not (child := os.fork()):
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    feature.read()
    time.sleep(0.3)
else:
    try:
        while True:
            feature.read()
    except fs.RankLostError as error:
        print(error)
"""


def test_a_rank_and_its_forked_child_exit_cleanly_while_it_is_being_read(tmp_path):
    (script := tmp_path / "train.py").write_text(EXIT_WHILE_READING)
    assert "lost contact with rank 0" in run_on_two_ranks(script)


def name_a_missing_interface(rank):
    with pytest.MonkeyPatch.context() as patch:
        if rank == 0:
            patch.setenv("GLOO_SOCKET_IFNAME", "missing0")
        with pytest.raises(ValueError, match="names 'missing0'"):
            fs.DistributedItemSampler(fs.ItemSet(9), 4)
    return len(fs.DistributedItemSampler(fs.ItemSet(16), 4))


def test_a_first_rank_that_cannot_listen_tells_the_others(four_ranks):
    assert four_ranks.run(name_a_missing_interface) == [1] * 4


def refuse_connections(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    refusal = mock.patch.object(dist, "ProcessGroupGloo", side_effect=RuntimeError("refused"))
    with refusal, pytest.raises(fs.RankLostError) as raised:
        fs.DistributedItemSampler(fs.ItemSet(9), 4, group=group)
    return str(raised.value)


def test_a_rank_out_of_reach_is_not_said_to_have_died(four_ranks):
    for text in four_ranks.run(refuse_connections):
        assert "cannot connect to the other ranks: refused" in text
        assert "GLOO_SOCKET_IFNAME" in text
