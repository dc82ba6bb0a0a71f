"""The headline: epochs from disk with a tenth of the table's memory, beside 0.2.0 and the peers."""

from __future__ import annotations

import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from bench import disk, peers, release, workloads
from bench.harness import Run

SHARE = 0.1
LONG_RUN_EPOCHS = 20
PAPERS, PRODUCTS = workloads.RECIPES
DEVICES = (*disk.THROTTLES, "free")
OLD, PLAIN, PACKED, HALF, INT8 = "0.2.0", "as stored", "packed", "packed float16", "packed int8"
Epoch = dict[str, Any]


def main(run: Run) -> None:
    with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as scratch:
        release.export(release.RELEASE, Path(scratch, OLD))
        parts = [_papers, _products, _web_graph, _merge_distances, _long_run]
        for part in parts:
            with run.attempt(part.__name__.strip("_")):
                part(run, Path(scratch))


def _papers(run: Run, scratch: Path) -> None:
    epochs, packing = _compare(run, scratch, PAPERS, DEVICES, {HALF: "float16", INT8: "int8"})
    for device, layout, least in (("SSD", PACKED, 1.7), ("SSD", HALF, 3), ("cloud", PACKED, 1.6)):
        gain = epochs[device, layout]["times 0.2.0"]
        run.target(f"{PAPERS}, {device}, {layout}, times 0.2.0", gain, at_least=least)
    took = packing / epochs["SSD", OLD]["seconds"]
    run.target("packing, in throttled epochs of 0.2.0", took, at_most=5)
    throttled = epochs["SSD", PLAIN]["times the peer"]
    run.target("throttled, times the fastest peer", throttled, at_least=1.3)


def _products(run: Run, scratch: Path) -> None:
    epochs, _ = _compare(run, scratch, PRODUCTS, ("SSD", "free"), {})
    old, new = epochs["SSD", OLD], epochs["SSD", PLAIN]
    for device in ("SSD", "free"):
        run.target(f"{PRODUCTS}, {device}, GB read", epochs[device, PLAIN]["GB read"], at_most=13)
    run.target(f"{PRODUCTS}, SSD, times 0.2.0", new["times 0.2.0"], at_least=2.5)
    run.target(f"{PRODUCTS}, peak over 0.2.0's", new["peak MB"] / old["peak MB"], at_most=1)


def _web_graph(run: Run, scratch: Path) -> None:
    if not workloads.web_graph_file():
        run.note(f"{workloads.WEB_GRAPH} is skipped: FEATSTORE_TEST_DATA does not hold it")
        return
    epochs, _ = _compare(run, scratch, workloads.WEB_GRAPH, ("SSD", "free"), {})
    gain = epochs["SSD", PACKED]["times 0.2.0"]
    run.target(f"{workloads.WEB_GRAPH}, SSD, packed, times 0.2.0", gain, at_least=1.3)


def _compare(
    run: Run, scratch: Path, workload: str, devices: tuple[str, ...], dtypes: dict[str, str]
) -> tuple[dict[tuple[str, str], Epoch], float]:
    """Returns the second epoch by device and layout, and the seconds that packing took."""
    source = workloads.load(workload, run.scale).path("features")
    peer = peers.fastest(peers.time_peers(run, workload))
    run.table(f"The fastest peer from RAM, {workload}", [peer.row()])
    given = {"workload": workload, "scale": run.scale}
    epochs: dict[tuple[str, str], Epoch] = {}
    packings = []

    def time_on_each_device(layout: str, env: dict[str, str] | None = None, **more: str) -> None:
        for device in devices:
            options = {**given, **more, "share": SHARE, "epochs": 2, "device": device}
            first, second = run.measure(disk.time_epochs, env=env, **options)
            old = epochs.get((device, OLD), second)
            epochs[device, layout] = {
                "disk": device,
                "layout": layout,
                "first epoch": first["seconds"],
                **{name: second[name] for name in ("seconds", "GB read", "requests", "peak MB")},
                "times 0.2.0": old["seconds"] / second["seconds"],
                "times the peer": peer.epoch_seconds / second["seconds"],
            }

    time_on_each_device(OLD, {"NUMBA_CACHE_DIR": str(scratch / "numba")}, tree=str(scratch / OLD))
    time_on_each_device(PLAIN)
    for layout, dtype in {PACKED: None, **dtypes}.items():
        # The copy lies beside a path of its own, so that no other run finds it.
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            path = os.path.join(folder, source.name)
            if dtype:
                run.measure(disk.write_narrowed, source=str(source), path=path, dtype=dtype)
            else:
                os.link(source, path)
            packing = run.measure(disk.time_packing, **given, path=path, device="SSD")
            packings.append({"layout": layout, **packing})
            time_on_each_device(layout, path=path)

    rows = sorted(epochs.values(), key=lambda row: devices.index(row["disk"]))
    run.table(f"{workload}, the second epoch, cpu_cache at {SHARE:.0%} of the float32 table", rows)
    run.table(f"Packing {workload}", packings)
    for device in devices:
        gain = epochs[device, PACKED]["times 0.2.0"]
        run.target(f"{workload}, {device}, packed is never slower", gain, at_least=1)
    return epochs, packings[0]["seconds"]


def _merge_distances(run: Run, scratch: Path) -> None:
    for device in DEVICES:
        options = {"workload": PAPERS, "scale": run.scale, "share": SHARE, "device": device}
        rows = run.measure(disk.time_merge_distances, **options)
        names = "merge distance", "seconds", "GB read", "requests"
        run.table(f"Merge distances, {device}", [{n: row[n] for n in names} for row in rows])
        before, *fixed, after = (row["seconds"] for row in rows)
        ratio = (before + after) / 2 / min(fixed)
        run.target(f"{device}, automatic over the best fixed distance", ratio, at_most=1.1)


def _long_run(run: Run, scratch: Path) -> None:
    def peer_seconds(tuned: bool) -> float:
        best = peers.fastest(peers.time_peers(run, PAPERS, tuned=tuned))
        run.table(f"The fastest peer from RAM, {PAPERS}", [best.row()])
        return best.epoch_seconds

    default, tuned = peer_seconds(False), peer_seconds(True)
    options = {"workload": PAPERS, "scale": run.scale, "share": SHARE, "epochs": LONG_RUN_EPOCHS}
    rows = run.measure(disk.time_epochs, **options)
    run.table(f"{PAPERS} from the free disk, as stored", rows)
    first, second = rows[0]["seconds"], rows[1]["seconds"]
    run.target("second epoch, times the fastest peer from RAM", default / second, at_least=2.3)
    run.target("the same, with the peers' malloc tuned", tuned / second, at_least=1)
    run.target("first epoch over the second", first / second, at_most=1.5)
    run.note(
        f"median of the later epochs: {statistics.median(r['seconds'] for r in rows[1:]):.2f} s"
    )
    allowed = max(row["budget + extras, MB"] for row in rows)
    run.target("peak memory over budget and extras", rows[-1]["peak MB"] / allowed, at_most=1)
    growth = rows[-1]["peak MB"] / rows[LONG_RUN_EPOCHS // 4]["peak MB"]
    run.target("peak memory, last epoch over the sixth", growth, at_most=1.02)
