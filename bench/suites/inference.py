"""GraphSAGE over the whole graph, and requests of one seed, beside PyG with pyg-lib."""

from __future__ import annotations

from bench import workloads
from bench.harness import Run
from bench.peers import TUNED_MALLOC

MODULE = "bench.contenders.inference"
SHARES = {"featstore, RAM": None, "featstore, disk with a tenth": 0.1}
PYG = {"PyG + pyg-lib, RAM": None, "PyG + pyg-lib, RAM, tuned malloc": TUNED_MALLOC}


def main(run: Run) -> None:
    workloads.load("papers-like", run.scale)  # The peer's environment cannot generate it.
    passes, requests = {}, {}
    for name, env in PYG.items():
        options = {"scale": run.scale, "seconds": run.peer_seconds / 2}
        measured = run.measure(f"{MODULE}:measure_pyg", peer="pyg", env=env, **options)
        setting, best = min(measured["inference"].items(), key=lambda pair: pair[1]["seconds"])
        passes[name], requests[name] = {**best, "best setting": setting}, measured["requests"]
    for name, share in SHARES.items():
        passes[name] = run.measure(f"{MODULE}:infer_ours", scale=run.scale, share=share)
        requests[name] = run.measure(f"{MODULE}:serve_ours", scale=run.scale, share=share)

    title = (
        "Two layers of GraphSAGE on papers-like. PyG is timed on a part of the nodes, and scaled"
    )
    run.table(title, [{"contender": name, **row} for name, row in passes.items()])
    peer = min(passes[name]["seconds"] for name in PYG)
    for name, speedup in zip(SHARES, (3, 1), strict=True):
        run.target(
            f"inference, {name}, times PyG", peer / passes[name]["seconds"], at_least=speedup
        )

    rows = [{"contender": name, **row} for name, row in requests.items()]
    run.table("A request of one seed, with fanouts 10, 10", rows)
    ratio = (
        min(requests[name]["median µs"] for name in PYG) / requests["featstore, RAM"]["median µs"]
    )
    run.target("a request from RAM, times PyG's loader(ids)", ratio, at_least=3)
