"""Sample a dataset, and show what each cache budget, packing and each dtype would give."""

from __future__ import annotations

import argparse
import bisect
import math
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featstore.cache.budget import Demand, cpu_claim, divide
from featstore.cache.placement import (
    MOST_BATCHES_AHEAD,
    MOST_PROFILED_BATCHES,
    FrequencyCounter,
    Profile,
    ZonePasses,
    place,
)
from featstore.cache.row_cache import RowCache
from featstore.cache.tiers import CacheBytes, capacity_of
from featstore.cli import pack
from featstore.datasets.lazy_array import progress
from featstore.datasets.pack import choose_zones
from featstore.dtypes import scaled_dtype
from featstore.ids import ShardMask
from featstore.pipeline.loader import DataLoader
from featstore.pipeline.pipe import Pipe
from featstore.pipeline.stages import Schedule, wanted_ids
from featstore.runtime.devices import HOST
from featstore.runtime.limits import format_bytes, parse_bytes
from featstore.storage.reader import DiskCost
from featstore.terminal import aligned

_BUDGET_FRACTIONS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1)
_LONGEST_STAY_IN_BATCHES = 1 << 30
_AS_STORED, _HALF, _INT8 = "as stored", "16 bits", "int8"


class Forecast(NamedTuple):
    """What one budget is expected to give. The disk's bytes and seconds are for one batch."""

    budget: int
    hit_rate: float
    disk_bytes: float
    disk_seconds: float


class PlannedTable(NamedTuple):
    """A feature as it would be, in some dtype, with or without a packed copy."""

    num_rows: int
    row_bytes: int
    packed: bool
    profile: Profile
    cost: DiskCost
    padding: int
    """The bytes that rounding a request out to whole sectors adds, on average."""
    need: CacheBytes


def configure(parser: argparse.ArgumentParser) -> None:
    pack.configure(parser)
    add = parser.add_argument
    add("--budgets", nargs="+", metavar="SIZE", help="default: 1%% to 100%% of the node features")
    add("--plot", type=Path, metavar="FILE", help="also draw the table, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    budgets = sorted(parse_bytes(text, "--budgets") for text in args.budgets or ())
    if args.plot and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    dataset, pipe = pack.open_training(args)
    with dataset.feature:
        layouts = _layouts(pipe)
    tables, batches = layouts[_AS_STORED], len(pipe.epochs)
    total = sum(table.num_rows * table.row_bytes for table in tables)
    budgets = budgets or [math.ceil(share * total) for share in _BUDGET_FRACTIONS]
    sharing = DataLoader(pipe).num_workers + 1
    forecasts = {
        name: [_forecast(layout, budget, batches, sharing) for budget in budgets]
        for name, layout in layouts.items()
    }

    relations = dataset.graph.relations.values()
    arrays = (array for edges in relations for array in edges.arrays)
    rows = sum(table.profile.misses(0) for table in tables)
    print(f"Batches per epoch: {batches:,}. A batch reads about {rows:,.0f} feature rows.")
    print(f"The node features take {format_bytes(total)}.", end=" ")
    print(f"The graph takes {format_bytes(sum(a.nbytes for a in arrays))}, outside the budget.\n")
    print(_table(forecasts[_AS_STORED], total, batches))
    print("\nDisk time per epoch after `featstore pack`, and after `featstore convert --dtype`:\n")
    print(_comparison(forecasts, batches))
    if args.plot:
        _plot(forecasts[_AS_STORED], batches, args.plot)


def _layouts(pipe: Pipe) -> dict[str, list[PlannedTable]]:
    """The pipe's features in each layout that differs from the others, by its name."""
    caches = {key: cache for key, (cache, _) in Schedule(pipe.stages).caches().items()}
    counters = {key: FrequencyCounter(_all_rows(c.source.num_rows)) for key, c in caches.items()}
    sampling = Pipe(pipe.epochs, pipe.stages[:-1])
    epochs = (batch for _ in range(MOST_PROFILED_BATCHES) for batch in sampling)
    for batch in progress(islice(epochs, MOST_PROFILED_BATCHES), "sampling", rows=lambda _: 1):
        for key, counter in counters.items():
            counter.add(wanted_ids(batch, key))
    zones = choose_zones(pipe) if any(cache.source.files for cache in caches.values()) else {}
    profiles = {}
    for key, cache in caches.items():
        cache.claim_bytes(HOST)
        cache.measure_disk()
        profiles[cache] = [counters[key].profile(True, own) for own in (None, zones.get(cache))]

    layouts: dict[str, list[PlannedTable]] = {}
    for dtype in (_AS_STORED, _HALF, _INT8):
        if dtype == _AS_STORED or any(_row_bytes(c, dtype) < c.source.row_bytes for c in profiles):
            layouts[dtype] = [_planned(c, dtype, own[0]) for c, own in profiles.items()]
            name = "packed" if dtype == _AS_STORED else f"{dtype}, packed"
            layouts[name] = [_planned(c, dtype, own[1]) for c, own in profiles.items()]
    return layouts


def _all_rows(count: int) -> ShardMask:
    return ShardMask(np.array([0, count]), np.array([True]))


def _row_bytes(cache: RowCache, dtype: str) -> int:
    source, shape = cache.source, cache.source.row_type.shape
    if dtype == _AS_STORED or not source.row_type.dtype.is_floating_point:
        return source.row_bytes
    narrow = 2 * shape.numel() if dtype == _HALF else scaled_dtype(tuple(shape)).itemsize
    return min(narrow, source.row_bytes)


def _planned(cache: RowCache, dtype: str, profile: Profile) -> PlannedTable:
    source, row_bytes = cache.source, _row_bytes(cache, dtype)
    on_disk = sum(shard.num_rows for shard in source.shards if shard.segment is None)
    paddings = [f.sector - math.gcd(f.sector, row_bytes, f.data_offset) for _, f in source.files]
    return PlannedTable(
        source.num_rows,
        row_bytes,
        len(profile.zone_sizes) > 1,
        profile,
        cache.disk_cost,
        max(paddings, default=0),
        CacheBytes(on_disk * row_bytes, 0),
    )


def _forecast(tables: list[PlannedTable], budget: int, batches: int, sharing: int) -> Forecast:
    """Divides the budget and places the rows as a store would.

    Args:
        sharing: How many batches share a pass over a table that has no room to read ahead.
    """
    demands = [Demand(t, HOST, t.need, (None, None), 0, t.profile, t.cost) for t in tables]
    shares = divide(budget, [cpu_claim(demand, gpu=0) for demand in demands])
    requested = missed = size = seconds = 0.0
    for table, share in zip(tables, shares, strict=True):
        profile, capacity = table.profile, capacity_of(table, CacheBytes(share, 0), table.need)
        requested += profile.misses(0)
        if capacity.whole_on_cpu:
            continue
        placement = place(profile, capacity, table.row_bytes, table.cost)
        hot, cold = placement.hot_rows, placement.misses
        profile = profile.unpacked() if placement.holds_a_run else profile
        misses, reuse = _estimate_misses(profile, hot, int(capacity.slots_with(hot)) - hot)
        passes, part = ZonePasses(profile, table.row_bytes, table.cost), 1.0
        if placement.holds_a_run:
            misses, reuse, part = cold.sum(), 1, 1 - hot / table.num_rows
        windows = np.maximum(placement.batches_per_sweep * reuse, sharing)
        windows = np.minimum(windows, min(batches, MOST_BATCHES_AHEAD))
        rows = passes.rows(cold * misses / cold.sum() / part, windows)
        one_pass = rows, table.row_bytes, passes.spans
        missed += misses
        size += part * np.sum(table.cost.pass_bytes(*one_pass, table.padding) / windows)
        seconds += part * np.sum(table.cost.pass_seconds(*one_pass) / windows)
    return Forecast(budget, max(1 - missed / max(requested, 1), 0), size, seconds)


def _estimate_misses(profile: Profile, hot: int, clock: int) -> tuple[float, float]:
    """Estimates a batch's rows that are not cached, and how many batches use a cached cold row.

    `hot` slots keep their rows for good, and `clock` slots evict theirs.
    """
    bounds = np.append(hot, profile.hot_counts[profile.hot_counts > hot])
    rows = np.append(np.diff(bounds), max(_unseen_rows(profile), 1))
    uses = -np.diff(profile.misses(bounds), append=0)
    # Che's approximation: a row stays until as many others as fill the clock have been asked for.
    rates = uses / rows
    stay = bisect.bisect(
        range(1, _LONGEST_STAY_IN_BATCHES), clock, key=lambda n: rows @ -np.expm1(-rates * n)
    )
    return float(uses @ np.exp(-rates * stay)), max(float(uses.sum()) * stay / max(clock, 1), 1)


def _unseen_rows(profile: Profile) -> float:
    """Estimates how many rows only later batches will ask for.

    This is Chao's estimator, which takes them to be as rare as the rarest rows that were seen.
    """
    hot, misses = profile.hot_counts, profile.miss_counts.sum(1)
    others = profile.num_rows - hot[-1]
    if len(hot) < 2 or misses[-2] <= misses[-1]:
        return float(others)
    return float(min(others, misses[-1] * (hot[-1] - hot[-2]) / (misses[-2] - misses[-1])))


def _table(forecasts: list[Forecast], total: int, batches: int) -> str:
    heads = ("cpu_cache", "of features", "hit rate", "disk reads per epoch", "disk time per epoch")
    rows = [
        (
            format_bytes(forecast.budget),
            f"{forecast.budget / max(total, 1):.0%}",
            f"{forecast.hit_rate:.1%}",
            format_bytes(round(forecast.disk_bytes * batches)),
            f"{forecast.disk_seconds * batches:,.2f} s",
        )
        for forecast in forecasts
    ]
    return aligned([heads, *rows], right=range(len(heads)))


def _comparison(forecasts: dict[str, list[Forecast]], batches: int) -> str:
    rows = [
        (format_bytes(row[0].budget), *(f"{own.disk_seconds * batches:,.2f} s" for own in row))
        for row in zip(*forecasts.values(), strict=True)
    ]
    return aligned([("cpu_cache", *forecasts), *rows], right=range(len(forecasts) + 1))


def _plot(forecasts: list[Forecast], batches: int, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    budgets, hit_rates, sizes, seconds = np.array(forecasts).T
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    curves = {
        "Hit rate": (hit_rates, PercentFormatter(1)),
        "Disk reads per epoch": (sizes * batches, EngFormatter("B")),
        "Disk time per epoch": (seconds * batches, EngFormatter("s")),
    }
    for i, (title, (values, unit)) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), i, title=title, xlabel="cpu_cache")
        axes.plot(budgets, values, marker="o")
        axes.set(xlim=0, ylim=0)
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.yaxis.set_major_formatter(unit)
        axes.locator_params("x", nbins=4)
        axes.grid(alpha=0.3)
    figure.savefig(path)
