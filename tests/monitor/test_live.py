import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest
import torch.distributed as dist

from featstore.cli import main
from featstore.cli.top import fetch_workers
from featstore.monitor import MemoryMonitor
from featstore.monitor.dashboard.document import ReportFile
from featstore.monitor.dashboard.job import JobState
from featstore.monitor.dashboard.server import is_wanted
from tests.monitor.doubles import eventually
from tests.monitor.job import (
    ENVIRONMENT,
    has_ended,
    listening,
    publish,
    published,
    saved_run,
    server_of,
    stopping,
)
from tests.support.ranks import run_ranks, start_ranks


@pytest.fixture
def url():
    with MemoryMonitor() as monitor:
        url = monitor.serve()
        eventually(lambda: fetch_workers(url))
        with stopping(server_of(url)):
            yield url


def get(url, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def test_it_listens_on_loopback_and_answers_only_to_local_names(url):
    assert [address.ip for address in listening(server_of(url))] == ["127.0.0.1"] * 2
    for host in ("localhost:9999", "127.0.0.1", "[::1]:80"):
        assert get(url, "/api/workers", Host=host)[0] == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", ""):
        assert get(url, "/api/workers", Host=host)[0] == get(url, "/", Host=host)[0] == 403


def test_the_server_is_small(url):
    assert server_of(url).memory_info().rss < 50 * 10**6


def test_only_the_pages_own_files_are_served(url):
    assert get(url, "/")[1].startswith(b"<!doctype html>")
    assert get(url, "/server.py")[0] == get(url, "/../live.py")[0] == 404
    assert get(url, "/api/workers?since=soon")[0] == 400
    assert json.loads(get(url, "/api/workers?since=0")[1])["history"]["0"]


def test_a_record_without_the_jobs_token_is_ignored(url):
    [inbox] = [a for a in listening(server_of(url)) if a.port != urlsplit(url).port]
    [record] = json.loads(get(url, "/api/workers")[1])["workers"]
    with socket.create_connection(inbox) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(f"{'0' * 32}\n{json.dumps(record | {'rank': 7})}\n".encode())
        assert connection.recv(1) == b""
    assert [worker.rank for worker in fetch_workers(url)] == [0]


def test_the_terminal_prints_the_table_until_the_page_closes(capsys):
    with MemoryMonitor() as monitor:
        url = monitor.serve()
        server = server_of(url)
        with pytest.raises(RuntimeError, match="already serving"):
            monitor.serve()
        eventually(lambda: fetch_workers(url))
        assert main(["top", url]) == 0
        _, heading, row, *_ = capsys.readouterr().out.splitlines()
        assert heading.split() == monitor.report().splitlines()[1].split()
        assert str(os.getpid()) in row.split()
    eventually(lambda: has_ended(server))
    assert main(["top", url]) == 1
    assert f"no live page at {url}" in capsys.readouterr().err


def test_training_goes_on_when_the_server_dies():
    with MemoryMonitor() as monitor:
        url = monitor.serve()
        server_of(url).kill()
        assert monitor.step()["memory/current_host_mem"] > 0


def serve_on(rank, port):
    with pytest.raises(OSError, match=f"port {port}: Address already in use"):
        MemoryMonitor().serve(port)
    return "raised"


def test_a_taken_port_is_an_error_on_every_rank(url):
    assert run_ranks(serve_on, 2, urlsplit(url).port) == ["raised", "raised"]


def test_a_report_that_cannot_be_written_is_an_error_at_once(tmp_path):
    with pytest.raises(OSError, match=f"cannot write the report {tmp_path}: Is a directory"):
        MemoryMonitor().serve(report=tmp_path)


def test_a_report_replaces_no_pipe_or_device(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, cause in {pipe: "Not a regular file", pipe / "run.html": "Not a directory"}.items():
        with pytest.raises(OSError, match=f"cannot write the report {path}: {cause}"):
            MemoryMonitor().serve(report=path)
    assert pipe.is_fifo()


def test_an_ended_jobs_server_leaves_the_next_jobs_report_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("featstore.monitor.dashboard.document._SAVE_SECONDS", 0)
    monkeypatch.setattr("featstore.monitor.dashboard.document._SAVE_TIME_SHARE", float("inf"))
    path, record = tmp_path / "run.html", asdict(MemoryMonitor().workers()[0])
    state = JobState(stall_seconds=600)
    report = ReportFile(path, state)
    for news in ({"steps": 1}, {"steps": 2}, {"steps": 3, "status": "failed"}):
        state.post(record | news)
        report.update()
        assert saved_run(path)["workers"][0]["steps"] == news["steps"]
    ReportFile(path, JobState(stall_seconds=600))
    report.update()
    assert saved_run(path)["workers"] == []


def test_a_restarted_job_gets_the_port_and_keeps_the_report_of_the_crash(tmp_path):
    handlers = [signal.getsignal(number) for number in signal.Signals]
    crashed = MemoryMonitor()
    url = crashed.serve(report=tmp_path / "run.html")
    with stopping(server_of(url)) as server:
        with contextlib.suppress(KeyError), crashed:
            assert [signal.getsignal(number) for number in signal.Signals] == handlers
            raise KeyError("labels")
        assert [worker.error for worker in fetch_workers(url)] == ["KeyError: 'labels'"]
        with MemoryMonitor() as restarted:
            assert restarted.serve(urlsplit(url).port, report=tmp_path / "run.html") == url
            eventually(lambda: has_ended(server))
    reports = [saved_run(tmp_path / name) for name in ("run.1.html", "run.html")]
    assert [run["workers"][0]["status"] for run in reports] == ["failed", "finished"]


@pytest.mark.parametrize(
    ("status", "seconds_since_page", "seconds_since_end", "stays"),
    [
        ("running", 9999, 9999, True),
        ("finished", 9999, 0, False),
        ("finished", 10, 600, True),
        ("failed", 9999, 10, True),
        ("failed", 9999, 600, False),
        ("failed", 10, 9999, False),
    ],
)
def test_the_server_stays_for_a_crash_or_an_open_page_but_not_for_good(
    status, seconds_since_page, seconds_since_end, stays
):
    state = JobState(stall_seconds=10, clock=lambda: 0.0)
    state.post(asdict(MemoryMonitor().workers()[0]) | {"status": status})
    assert is_wanted(state.view()["workers"], seconds_since_page, seconds_since_end) == stays


def serve_and_sleep(rank, folder):
    url = MemoryMonitor().serve()
    if os.fork() == 0:  # Like a worker of torch's loader, it inherits its rank's sockets.
        eventually((folder / "done").exists)
        os._exit(0)
    dist.barrier()
    if rank == 0:
        publish(folder / "url", url)
    signal.pause()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_server_that_was_held_up_still_tells_which_rank_died_first(tmp_path, victim):
    with start_ranks(serve_and_sleep, 2, tmp_path) as ranks:
        url = published(tmp_path / "url")
        with stopping(server_of(url)) as server:
            eventually(lambda: len(fetch_workers(url)) == 2)
            server.suspend()
            for rank in (victim, 1 - victim):
                process = psutil.Process(ranks.pids[rank])
                process.kill()
                eventually(partial(has_ended, process))
                time.sleep(0.5)  # A longer pause would only make the order plainer.
            server.resume()
            expected = ["lost" if rank == victim else "terminated" for rank in range(2)]
            eventually(lambda: [worker.status for worker in fetch_workers(url)] == expected)
        (tmp_path / "done").touch()


ENDINGS = """
import sys, torch, featstore as fs
from tests.monitor.job import publish

def train(rank, folder, fails):
    publish(f"{folder}/url", fs.MemoryMonitor().serve(report=f"{folder}/run.html"))
    if fails:
        raise ValueError("bad batch")

if __name__ == "__main__":
    method, *args = sys.argv[1], sys.argv[2], sys.argv[3] == "failed"
    if method == "script":
        train(0, *args)
    else:
        torch.multiprocessing.start_processes(train, args, start_method=method)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "status"),
    [("script", "failed"), ("spawn", "failed"), ("fork", "failed"), ("fork", "finished")],
)
def test_a_process_that_never_closes_its_monitor_tells_how_it_ended(tmp_path, method, status):
    (tmp_path / "train.py").write_text(ENDINGS)
    command = [sys.executable, tmp_path / "train.py", method, tmp_path, status]
    # This reads the job's pipes to their end, which a server that held them would put off.
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    [worker] = saved_run(tmp_path / "run.html")["workers"]
    assert worker["status"] == status, done.stderr
    if status == "failed":
        with stopping(server_of(published(tmp_path / "url"))):
            assert worker["error"] == "ValueError: bad batch"
            assert worker["location"] == "train.py:8 in train"
