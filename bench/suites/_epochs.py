"""What the `sampling` and `loader` suites share: our epoch beside each peer's."""

from __future__ import annotations

from bench import peers, workloads
from bench.harness import Run


def compare(run: Run, work: str, *, fetch: bool, speedup: float) -> None:
    """On the generated workloads, we should be `speedup` times the fastest peer as it installs."""
    for workload in workloads.RECIPES:
        with run.attempt(workload):
            ratio = _speedup(run, work, workload, fetch, with_tuned=True)
            run.target(f"{work}, {workload}, times the fastest peer", ratio, at_least=speedup)
    if workloads.web_graph_file():
        # A real graph that nothing was tuned on. It has no target.
        _speedup(run, work, workloads.WEB_GRAPH, fetch, with_tuned=False)
    else:
        run.note(f"{workloads.WEB_GRAPH} is skipped: FEATSTORE_TEST_DATA does not hold it")


def _speedup(run: Run, work: str, workload: str, fetch: bool, with_tuned: bool) -> float:
    workloads.load(workload, run.scale)
    measured = run.measure(
        "bench.contenders.ours:measure",
        workload=workload,
        scale=run.scale,
        fetch=fetch,
        seconds=run.peer_seconds,
    )
    ours = peers.Timing.best("featstore", False, measured)
    default = peers.time_peers(run, workload, fetch=fetch)
    tuned = peers.time_peers(run, workload, fetch=fetch, tuned=True) if with_tuned else []
    rows = [
        {**timing.row(), "our speedup": timing.epoch_seconds / ours.epoch_seconds}
        for timing in (ours, *default, *tuned)
    ]
    run.table(f"{work.capitalize()}, {workload}", rows)
    return peers.fastest(default).epoch_seconds / ours.epoch_seconds
