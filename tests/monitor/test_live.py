import contextlib
import http.client
import json
import os
import signal
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from featstore.cli import main
from featstore.cli.top import fetch_workers
from featstore.monitor import MemoryMonitor
from tests.monitor.doubles import eventually
from tests.support.ranks import run_ranks, start_ranks


@pytest.fixture
def url():
    with MemoryMonitor() as monitor:
        url = monitor.serve()
        eventually(lambda: fetch_workers(url))
        yield url


def get(url, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def server_of(pid):
    children = psutil.Process(pid).children()
    [server] = [child for child in children if "dashboard/server.py" in " ".join(child.cmdline())]
    return server


def listening(process):
    connections = getattr(process, "net_connections", None) or process.connections
    return [c.laddr for c in connections() if c.status == psutil.CONN_LISTEN]


def test_it_listens_on_loopback_and_answers_only_to_local_names(url):
    assert [address.ip for address in listening(server_of(os.getpid()))] == ["127.0.0.1"] * 2
    for host in ("localhost:9999", "127.0.0.1", "[::1]:80"):
        assert get(url, "/api/workers", Host=host)[0] == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", ""):
        assert get(url, "/api/workers", Host=host)[0] == get(url, "/", Host=host)[0] == 403


def test_the_server_is_small(url):
    assert server_of(os.getpid()).memory_info().rss < 50 * 10**6


def test_only_the_pages_own_files_are_served(url):
    assert get(url, "/")[1].startswith(b"<!doctype html>")
    assert get(url, "/server.py")[0] == get(url, "/../live.py")[0] == 404
    assert get(url, "/api/workers?since=soon")[0] == 400
    assert json.loads(get(url, "/api/workers?since=0")[1])["history"]["0"]


def test_a_record_without_the_jobs_token_is_ignored(url):
    [inbox] = [a for a in listening(server_of(os.getpid())) if a.port != urlsplit(url).port]
    [record] = json.loads(get(url, "/api/workers")[1])["workers"]
    with socket.create_connection(inbox) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(f"{'0' * 32}\n{json.dumps(record | {'rank': 7})}\n".encode())
        assert connection.recv(1) == b""
    assert [worker.rank for worker in fetch_workers(url)] == [0]


def test_the_terminal_prints_the_table_until_the_page_closes(capsys):
    with MemoryMonitor() as monitor:
        url = monitor.serve()
        with pytest.raises(RuntimeError, match="already serving"):
            monitor.serve()
        eventually(lambda: fetch_workers(url))
        assert main(["top", url]) == 0
        heading, row, *_ = capsys.readouterr().out.splitlines()
        assert heading.split() == monitor.report().splitlines()[0].split()
        assert str(os.getpid()) in row.split()
    assert main(["top", url]) == 1
    assert f"no live page at {url}" in capsys.readouterr().err


def test_training_goes_on_when_the_server_dies():
    with MemoryMonitor() as monitor:
        monitor.serve()
        server_of(os.getpid()).kill()
        assert monitor.step()["memory/current_host_mem"] > 0


def serve_on(rank, port):
    with pytest.raises(OSError, match=f"port {port}: Address already in use"):
        MemoryMonitor().serve(port)
    return "raised"


def test_a_taken_port_is_an_error_on_every_rank(url):
    assert run_ranks(serve_on, 2, urlsplit(url).port) == ["raised", "raised"]


def serve_and_sleep(rank, folder):
    url = MemoryMonitor().serve()
    if rank == 0:
        (folder / "draft").write_text(url)
        (folder / "draft").rename(folder / "url")
    signal.pause()


def test_a_killed_rank_is_lost_and_the_server_ends_with_the_first_rank(tmp_path):
    with start_ranks(serve_and_sleep, 2, tmp_path) as ranks:
        eventually((tmp_path / "url").exists)
        url, server = (tmp_path / "url").read_text(), server_of(ranks.pids[0])
        eventually(lambda: [worker.pid for worker in fetch_workers(url)] == ranks.pids)
        os.kill(ranks.pids[1], signal.SIGKILL)
        eventually(lambda: fetch_workers(url)[1].status == "lost")
        os.kill(ranks.pids[0], signal.SIGKILL)
        with contextlib.suppress(psutil.NoSuchProcess):
            eventually(lambda: server.status() == psutil.STATUS_ZOMBIE)
