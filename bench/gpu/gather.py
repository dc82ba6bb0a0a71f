"""Gathers from GPU memory and from pinned memory, each beside a plain copy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench.gpu import card
from bench.harness import Run
from bench.shards import uneven_shards

if TYPE_CHECKING:
    from featstore.runtime.devices import Device

TABLE_BYTES, BATCH_BYTES = 4 << 30, 512 << 20
TOY_TABLE_BYTES, TOY_BATCH_BYTES = 1 << 20, 32 << 10
ROW_BYTES = (512, 4096)
SHARDS = (1, 8)
OURS = ("kernel", "Feature.read")
Read = Callable[[Tensor], Tensor]


def from_gpu_memory(run: Run) -> None:
    for row_bytes, rates in _tabulate(run, pinned=False).items():
        for way in OURS:
            where = f"{way}, {row_bytes} B rows"
            slowest = min(rates[f"{way}, shards={count}"] for count in SHARDS)
            card.target(run, f"{where}, share of a device copy", slowest / rates["copy"], 0.85)
            card.target(run, f"{where}, times index_select", slowest / rates["index_select"], 1)
            ratio = rates[f"{way}, shards=8"] / rates["torch per shard, shards=8"]
            card.target(run, f"{where}, times a per-shard torch gather", ratio, 2)


def from_pinned_memory(run: Run) -> None:
    for row_bytes, rates in _tabulate(run, pinned=True).items():
        for way in OURS:
            slowest = min(rates[f"{way}, shards={count}"] for count in SHARDS)
            name = f"{way}, {row_bytes} B rows, share of a pinned copy"
            card.target(run, name, slowest / rates["copy"], 0.9)


def _tabulate(run: Run, pinned: bool) -> dict[int, dict[str, float]]:
    measured = card.measure(run, measure_rates, pinned=pinned)
    rates = dict(zip(ROW_BYTES, measured, strict=True))
    rows = [
        {"contender": name} | {f"{size} B rows": rates[size][name] for size in ROW_BYTES}
        for name in measured[0]
    ]
    run.table(f"GB/s of rows delivered from {'pinned' if pinned else 'GPU'} memory", rows)
    return rates


def measure_rates(toy: bool, pinned: bool) -> list[dict[str, float]]:
    """For each of `ROW_BYTES`, each contender's GB/s, after a check of its rows."""
    table_bytes = TOY_TABLE_BYTES if toy else TABLE_BYTES
    batch_bytes = TOY_BATCH_BYTES if toy else BATCH_BYTES
    with card.open_card(toy) as device:
        reference = torch.randn(table_bytes // 4, device="cuda")
        memory = reference
        if pinned:
            memory = torch.empty(len(reference), pin_memory=True).copy_(reference)

        rates: list[dict[str, float]] = []
        for row_bytes in ROW_BYTES:
            table, expected = (flat.view(-1, row_bytes // 4) for flat in (memory, reference))
            out = torch.empty(batch_bytes // row_bytes, table.shape[1], device="cuda")
            id_sets = [
                torch.randint(len(table), (len(out),), device="cuda")
                for _ in range(1 if toy else 8)
            ]
            rates.append({})
            for name, read in _contenders(device, table, out, pinned).items():
                out.zero_()
                torch.cuda.synchronize()
                rows = read(id_sets[0])
                torch.cuda.synchronize()
                if name != "copy" and not torch.equal(rows, expected[id_sets[0]]):
                    raise AssertionError(f"{name} returned wrong rows of {row_bytes} B")
                rates[-1][name] = rate = batch_bytes / _seconds_per_call(read, id_sets) / 1e9
                print(f"{name}, {row_bytes} B rows: {rate:.3g} GB/s")
    return rates


def _contenders(device: Device, table: Tensor, out: Tensor, pinned: bool) -> dict[str, Read]:
    import featstore as fs
    from featstore.runtime.devices import PROGRAMS_BESIDE_TRAINING
    from featstore_kernels.gather import gather
    from featstore_kernels.threads import limit_programs

    def kernel(shards: list[Tensor], most_programs: int | None = None) -> Read:
        row_bytes = table[0].nbytes
        segments = device.segment_table(shards, row_bytes)

        def read(ids: Tensor) -> Tensor:
            limit_programs(most_programs)
            device.launch(gather, segments, ids, out)
            limit_programs(None)
            return out

        return read

    def per_shard(ids: Tensor) -> Tensor:
        start = 0
        for shard in uneven_shards(table, 8):
            (here,) = torch.where((ids >= start) & (ids < start + len(shard)))
            out.index_copy_(0, here, shard.index_select(0, ids[here] - start))
            start += len(shard)
        return out

    contenders: dict[str, Read] = {"copy": lambda _: out.copy_(table[: len(out)], True)}
    if pinned:
        contenders["kernel, capped as in a loader"] = kernel([table], PROGRAMS_BESIDE_TRAINING)
    else:
        contenders["index_select"] = lambda ids: torch.index_select(table, 0, ids, out=out)
        contenders["torch per shard, shards=8"] = per_shard
    for count in SHARDS:
        shards = uneven_shards(table, count)
        contenders[f"kernel, shards={count}"] = kernel(shards)
        feature = fs.Feature(shards, cpu_cache=0, gpu_cache=0, device="cuda")
        contenders[f"Feature.read, shards={count}"] = feature.read
    return contenders


def _seconds_per_call(read: Read, id_sets: list[Tensor]) -> float:
    """By the wall clock, so that launches and waits on the host count."""
    rounds = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for ids in id_sets:
            read(ids)
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / len(id_sets))
    return statistics.median(rounds)
