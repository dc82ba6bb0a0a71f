"""The page and the report in headless Chromium, against real ranks."""

import contextlib
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.cli.top import fetch_workers
from featstore.monitor.dashboard.document import ReportFile
from featstore.monitor.dashboard.job import JobState
from tests.monitor.browser import CHROMIUM, open_page
from tests.monitor.doubles import eventually, fake_cuda
from tests.monitor.job import (
    ENVIRONMENT,
    MARKUP,
    NODES,
    published,
    saved_run,
    server_of,
    stopping,
    train,
)
from tests.support.hosts import run_on_two_hosts
from tests.support.ranks import start_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]

SIZE = r"[\d.]+ [kMGT]B"
CLOCK = r"(\w+ \d+, )?\d\d:\d\d:\d\d"
LAST_MEMORY = rf"It last held {SIZE} of the {SIZE} limit on .* peak was {SIZE}, at {CLOCK}, step \d"


@pytest.fixture(scope="module")
def page():
    with open_page("about:blank") as page:
        yield page


@pytest.fixture(autouse=True)
def _no_errors_in_the_page(page):
    yield
    page.visit("about:blank")
    page.resize(1280)
    assert page.take_events("Runtime.exceptionThrown") == []
    entries = [event["entry"] for event in page.take_events("Log.entryAdded")]
    assert [entry for entry in entries if entry["source"] != "network"] == []


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "feat.npy", np.ones((NODES, 128), np.float32))
    return tmp_path


def expect(page, *statuses):
    eventually(lambda: page.texts("article .status") == list(statuses))


def expect_text(page, selector, pattern):
    return eventually(lambda: re.search(pattern, "\n".join(page.texts(selector))))


@contextlib.contextmanager
def watching(page, folder):
    """Opens the page of a job of two ranks, and yields once both have trained for a while."""
    url = published(folder / "url")
    with stopping(server_of(url)) as server:
        page.visit(url)
        eventually(lambda: [worker.steps > 0 for worker in fetch_workers(url)] == [True, True])
        expect(page, "running", "running")
        yield url, server


@contextlib.contextmanager
def torchrun(folder):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "tests.monitor.job", folder]
    with subprocess.Popen(command, env=ENVIRONMENT) as launcher:
        try:
            yield launcher
        finally:
            launcher.terminate()


def open_report(page, folder):
    page.take_events("Network.requestWillBeSent")
    page.visit((folder / "run.html").as_uri())
    expect_text(page, "#connection", "saved report")
    events = page.take_events("Network.requestWillBeSent")
    requests = [e["request"]["url"] for e in events if e["documentURL"].startswith("file:")]
    assert [url for url in requests if not url.startswith("data:")] == [f"file://{folder}/run.html"]


def assert_nothing_looks_alive(page):
    assert page.texts(".good") == []
    assert set(page.texts("article .now")) == {"\N{EN DASH}"}
    assert set(page.texts("article dt")) <= {"Steps", "Last heard", "Ended"}
    assert len(page.texts("#host-chart .line")) >= 4


def test_the_page_follows_a_run_through_stuck_ranks_to_its_end(page, folder):
    with start_ranks(train, 2, folder, timeout=600) as ranks, watching(page, folder) as (url, _):
        eventually(lambda: page.texts("#wait-chart .area") and page.texts("#hit-chart .area"))
        for text, pid in zip(page.texts("article .title"), ranks.pids, strict=True):
            assert f"pid {pid}" in text
        expect_text(page, "article dl", r"Periodlast \d+ s")
        assert re.fullmatch(rf"{CLOCK}, step \d+", page.texts("article .when")[1])
        assert page.texts("#wait-chart text")[:5] == ["0%", "25%", "50%", "75%", "100%"]
        assert "%" not in "".join(page.texts("#wait-chart text")[5:])
        assert page.texts("#features td:first-child") == [MARKUP]
        assert page.texts("img, #features b") == []

        (folder / "sleep-1").touch()
        stalled = r"Rank 1 has made no progress .* It is at job.py:\d+ in obey. Rank 0 is waiting."
        expect_text(page, ".alert", stalled)
        select = "getSelection().selectAllChildren(document.querySelector('.alert code'))"

        def selection_outlasts_a_redraw():
            before = page.evaluate(f"{select}, document.querySelector('.alert').textContent")
            eventually(lambda: page.texts(".alert") != [before])
            return page.evaluate("String(getSelection())").endswith("in obey")

        eventually(selection_outlasts_a_redraw)
        (folder / "sleep-1").unlink()
        expect(page, "running", "running")

        for rank, statuses in enumerate([("unresponsive", "waiting"), ("waiting", "unresponsive")]):
            os.kill(ranks.pids[rank], signal.SIGSTOP)
            expect(page, *statuses)
            os.kill(ranks.pids[rank], signal.SIGCONT)
            expect(page, "running", "running")

        requests = [e["request"]["url"] for e in page.take_events("Network.requestWillBeSent")]
        assert [other for other in requests if not other.startswith((url, "data:"))] == []

        (folder / "done").touch()
        assert "CPU tier" in ranks.results()[0]
        page.reload()
        expect(page, "finished", "finished")
        assert page.texts("#connection, .alert") == ["run finished"]
        assert_nothing_looks_alive(page)


@pytest.mark.parametrize("victim", [1, 0])
def test_a_rank_that_is_killed_under_torchrun_is_named(page, folder, victim):
    with torchrun(folder) as launcher, watching(page, folder) as (url, server):
        # Inside a collective, the other rank might raise before the launcher stops it.
        (folder / f"sleep-{1 - victim}").touch()
        eventually(lambda: (fetch_workers(url)[1 - victim].location or "").endswith("in obey"))
        os.kill(fetch_workers(url)[victim].pid, signal.SIGKILL)
        assert launcher.wait() != 0

        def expect_the_crash(connection):
            expect(page, *("lost" if rank == victim else "terminated" for rank in range(2)))
            expect_text(page, "#connection", connection)
            first, second = page.texts(".alert")
            assert re.match(rf"Rank {victim} was lost at {CLOCK}, after step [1-9]", first)
            assert re.search(LAST_MEMORY, first)
            assert second.startswith(f"Rank {1 - victim} was terminated")
            assert_nothing_looks_alive(page)

        expect_the_crash("^run crashed$")
        page.reload()
        expect_the_crash("^run crashed$")
        page.evaluate("navigator.serviceWorker.ready.then(() => true)")
        server.kill()
        page.reload()
        expect_the_crash("server gone")
        open_report(page, folder)
        expect_the_crash("run crashed")


def test_a_rank_that_raises_under_torchrun_shows_its_exception_and_line(page, folder):
    with torchrun(folder) as launcher, watching(page, folder):
        (folder / "raise-1").touch()
        assert launcher.wait() != 0
        expect_text(page, "#connection", "run crashed")
        live = page.texts(".alert")
        open_report(page, folder)
        assert page.texts(".alert")[0] == live[0]
        assert re.match(rf"Rank 1 failed at {CLOCK}, .* It was at job.py:\d+ in obey", live[0])
        assert page.texts(".alert .error")[0] == f"ValueError: {MARKUP}"
        assert page.texts("article .status")[1] == "failed"
        assert page.texts("#features td:first-child") == [MARKUP]
        assert page.texts("img, #features b") == []


def test_a_rank_that_left_before_the_crash_is_named_too(page, folder):
    with torchrun(folder) as launcher, watching(page, folder):
        (folder / "leave-1").touch()
        assert launcher.wait() != 0
        expect_text(page, ".alert b", r"^Rank 0 .*\nRank 1 had finished before that\.$")


def test_a_job_that_is_killed_whole_leaves_a_report_and_no_green_page(page, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: MARKUP)
    with fs.MemoryMonitor() as monitor:
        url = monitor.serve(stall_seconds=600, report=tmp_path / "run.html")
        with stopping(server_of(url)):
            page.visit(url)
            expect(page, "running")
            monitor.step()
            eventually(
                lambda: [w["steps"] for w in saved_run(tmp_path / "run.html")["workers"]] == [1]
            )
    for shown in ("server gone", "saved report"):
        expect_text(page, "#connection", shown)
        [alert], [status] = page.texts(".alert"), page.texts("article .status")
        assert "killed as a whole" in alert
        assert re.search(LAST_MEMORY, alert)
        assert MARKUP in alert
        assert status.startswith("was ")
        assert page.texts(".good, img") == []
        open_report(page, tmp_path)


def test_small_features_and_a_card_read_well_in_a_narrow_window(page, folder, monkeypatch):
    features = [fs.Feature(torch.ones(10, 8)) for _ in range(2)]
    store = fs.FeatureStore({"paper_abstract_embedding": folder / "feat.npy"}, cpu_cache="800kB")
    for feature in [*features, store["paper_abstract_embedding"]]:
        feature.read([1, 2])
    # No card was at hand. These are readings that others have published, of two different cards:
    # the allocator's in github.com/pytorch/pytorch/issues/35901, and NVML's, as nvidia-smi prints
    # them, in github.com/CompVis/stable-diffusion/issues/485.
    mib = 2**20
    allocator = {"allocated": (1062, 4877), "active": (1062, 4877), "reserved": (12420, 12420)}
    allocator = {kind: (now * mib, peak * mib) for kind, (now, peak) in allocator.items()}
    card = {"name": "Quadro RTX 4000", "used": 159 * mib, "total": 8192 * mib, "busy": 0}
    with store, fake_cuda(monkeypatch, allocator, **card), fs.MemoryMonitor() as monitor:
        url = monitor.serve(stall_seconds=600)
        with stopping(server_of(url)):
            page.resize(640)
            page.visit(url)
            expect_text(page, ".gauges", "CUDA allocated1.11 GB5.11 GB.*CUDA reserved13 GB13 GB")
            expect_text(page, ".gauges", "Quadro RTX 40000% busy · 167 MB of 8.59 GB used")
            expect_text(page, "#features tbody", r" of \d+ kB")
            assert len(set(page.texts("#features td:first-child"))) == 3
            assert page.evaluate(MOST_LINES_OF_A_NAME) <= 2
            assert page.evaluate("document.documentElement.scrollWidth") <= 640

            def tooltips():
                page.hover("#cuda-chart .line:not(.dashed)")
                return page.texts("#cuda-chart .tooltip")

            [tooltip] = eventually(tooltips)
            assert re.fullmatch(f"{CLOCK}Rank 0 1.11 GB step 0, peak so far 5.11 GB", tooltip)


MOST_LINES_OF_A_NAME = """
Math.max(...[...document.querySelectorAll("#features td:first-child")].map((cell) => {
  const range = new Range();
  range.selectNodeContents(cell);
  return range.getClientRects().length;
}))
"""
PILL_COLORS = """
for (const tone of ["", "good", "busy", "warn", "bad"])
  document.body.appendChild(document.createElement("b")).className = `status ${tone}`;
[...document.querySelectorAll(".status")].map((pill) => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  return ["color", "backgroundColor"].map((property) => {
    pen.reset();
    pen.fillStyle = getComputedStyle(pill)[property];
    pen.fillRect(0, 0, 1, 1);
    return [...pen.getImageData(0, 0, 1, 1).data];
  });
})
"""


def luminance(pixel):
    """Relative luminance, as WCAG 2 defines it."""
    assert pixel[3] == 255
    channels = np.array(pixel[:3]) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_status_pill_meets_wcag_aa(page, scheme):
    with fs.MemoryMonitor() as monitor:
        url = monitor.serve()
        with stopping(server_of(url)):
            media = [{"name": "prefers-color-scheme", "value": scheme}]
            page.call("Emulation.setEmulatedMedia", features=media)
            page.visit(url)
            pills = page.evaluate(PILL_COLORS)
    assert len({tuple(text) for text, _ in pills}) == 5
    for colors in pills:
        darker, lighter = sorted(map(luminance, colors))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_a_rank_that_compiles_is_shown_as_compiling(page, monkeypatch):
    monkeypatch.setattr("featstore.monitor.stacks.busy_compiler", lambda: "Triton")
    with fs.MemoryMonitor() as monitor:
        url = monitor.serve(stall_seconds=0.01)
        with stopping(server_of(url)):
            page.visit(url)
            expect_text(page, "article .title", "in Tritoncompiling")


def test_the_report_of_a_long_run_shows_an_early_spike_under_the_pointer(page, tmp_path):
    record, now = asdict(fs.MemoryMonitor().workers()[0]), [0]
    state = JobState(stall_seconds=10, clock=lambda: now[0])
    for now[0] in range(1, 7201):
        size = 9 * 10**9 if now[0] == 3600 else 10**9
        host = record["memory"]["host"] | {"current_bytes": size, "peak_bytes": size}
        state.post(record | {"steps": now[0], "memory": {"host": host}})
    ReportFile(tmp_path / "run.html", state)
    open_report(page, tmp_path)
    page.hover("#host-chart .line")
    span = r"steps ([\d,]+).([\d,]+)"
    steps = expect_text(page, "#host-chart .tooltip", f"{CLOCK} to .*Rank 0 9 GB {span}").groups()[
        1:
    ]
    assert int(steps[0].replace(",", "")) <= 3600 <= int(steps[1].replace(",", ""))


def test_a_rank_on_another_host_is_followed_when_cut_off_and_when_killed(folder):
    assert "followed" in run_on_two_hosts("tests.monitor.test_page", folder)


def join_and_train(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    train(rank, folder)


def run_host(rank, folder):
    """Runs one rank. The near host also runs the browser, and the far host kills on request."""
    process = multiprocessing.get_context("fork").Process(
        target=join_and_train, args=(rank, folder), daemon=True
    )
    process.start()
    if rank == 1:
        eventually((folder / "kill").exists, 300)
        process.kill()
        eventually((folder / "done").exists)
        return
    with open_page("about:blank") as page, watching(page, folder):
        expect_text(page, "#summary", "2 ranks on 2 hosts")
        expect_text(page, "article .title", "Rank 0near .*\nRank 1far ")
        subprocess.run(["ip", "link", "set", "near", "down"], check=True)
        expect_text(page, ".alert", f"Rank 1 has not reported since {CLOCK}")
        subprocess.run(["ip", "link", "set", "near", "up"], check=True)
        expect(page, "running", "running")
        (folder / "kill").touch()
        expect_text(page, ".alert", r"^Rank 1 was lost .* limit on far\. ")
        (folder / "done").touch()
    print("followed")


if __name__ == "__main__":
    run_host(int(sys.argv[1]), Path(sys.argv[2]))
