"""Weights, masks, LABOR, links, times and types, and featstore inside PyG and GraphBolt."""

from __future__ import annotations

from bench import workloads
from bench.contenders.samplers import WORKLOAD
from bench.harness import Run
from bench.peers import Timing

SHARE = 0.25
"""Of the workload's size. The peers need several copies of the graph, each built in its turn."""
CACHED = 0.1
OURS = "featstore"
# Name, module of bench.contenders.samplers, environment, arguments.
CONTENDERS = [
    (OURS, "graphbolt", None, {"is_peer": False}),
    (OURS, "pyg", None, {"is_peer": False}),
    ("DGL GraphBolt", "graphbolt", "dgl", {"is_peer": True}),
    ("DGL classic", "dgl_classic", "dgl", {}),
    ("PyG + pyg-lib", "pyg", "pyg", {"is_peer": True}),
]
SPEEDUPS = dict.fromkeys(["weights", "mask", "LABOR", "links", "typed", "disjoint"], 3)
SPEEDUPS["PyG-style loader"] = 4


def main(run: Run) -> None:
    scale, seconds = SHARE * run.scale, run.peer_seconds / 2
    workloads.load(WORKLOAD, scale)
    cases: dict[str, list[Timing]] = {}
    for name, module, peer, arguments in CONTENDERS:
        function = f"bench.contenders.samplers.{module}:measure"
        measured = run.measure(function, peer=peer, scale=scale, seconds=seconds, **arguments)
        for case, timings in measured.items():
            cases.setdefault(case, []).append(Timing.best(name, False, timings))
    rows = [{"case": case, **own.row()} for case, timings in cases.items() for own in timings]
    run.table(f"{WORKLOAD}, at {scale:g} of its size", rows)

    for case, speedup in SPEEDUPS.items():
        ours, *peers = (timing.epoch_seconds for timing in cases[case])
        run.target(f"{case}, times the fastest peer", min(peers) / ours, at_least=speedup)
    (its,), (our,) = cases["its store"], cases["our store"]
    ratio = its.epoch_seconds / our.epoch_seconds
    run.target("DGL's GraphBolt on our store, times on its own", ratio, at_least=1)
    links_and_times(run)


def links_and_times(run: Run) -> None:
    """`python -m bench samplers.links_and_times` runs only this part."""
    scale, module = SHARE * run.scale, "bench.contenders.samplers.pyg_times"
    workloads.load(WORKLOAD, scale)
    options = {"scale": scale, "seconds": run.peer_seconds / 2}
    ours = run.measure(f"{module}:measure", is_peer=False, **options)
    theirs = run.measure(f"{module}:measure", peer="pyg", is_peer=True, **options)
    pairs = {
        case: (Timing.best(OURS, False, own), Timing.best("PyG + pyg-lib", False, theirs[case]))
        for case, own in ours.items()
    }
    rows = [{"case": case, **own.row()} for case, timings in pairs.items() for own in timings]
    run.table(f"Links and times on {WORKLOAD}, at {scale:g} of its size", rows)
    for case, (our, its) in pairs.items():
        run.target(f"{case}, times PyG", its.epoch_seconds / our.epoch_seconds, at_least=4)

    rows = run.measure(f"{module}:measure_from_disk", scale=scale, share=CACHED)
    for row in rows:
        row["times PyG from RAM"] = pairs[row["case"]][1].epoch_seconds / row["seconds"]
    run.table(f"The same from disk, cpu_cache at {CACHED:.0%}", rows)
