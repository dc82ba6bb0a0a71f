"""Sample a dataset, and show the hit rate and disk traffic of each cache budget."""

from __future__ import annotations

import argparse
import bisect
import math
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featstore.cache.placement import (
    MOST_BATCHES_AHEAD,
    MOST_PROFILED_BATCHES,
    FrequencyCounter,
    Profile,
    place,
)
from featstore.cache.row_cache import RowCache
from featstore.datasets.dataset import Dataset, open_dataset
from featstore.datasets.lazy_array import progress
from featstore.ids import ShardMask
from featstore.pipeline.pipe import ItemSampler
from featstore.runtime.devices import HOST
from featstore.runtime.limits import format_bytes, parse_bytes
from featstore.sampling.types import by_type
from featstore.storage.files import FileShard
from featstore.storage.source import RowSource
from featstore.store import FeatureKey, FeatureStore
from featstore.terminal import aligned

_BUDGET_FRACTIONS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1)
_LONGEST_STAY_IN_BATCHES = 1 << 30


class Forecast(NamedTuple):
    """What one budget is expected to give. The disk's bytes and seconds are for one batch."""

    budget: int
    hit_rate: float
    disk_bytes: float
    disk_seconds: float


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, help="an OnDiskDataset, or a download of OGB or IGB")
    add("--fanouts", nargs="+", required=True, metavar="N", help="as `sample_neighbor` takes them")
    add("--batch-size", type=int, default=1024, metavar="N", help="default: %(default)s")
    add("--budgets", nargs="+", metavar="SIZE", help="default: 1%% to 100%% of the node features")
    add("--task", type=int, default=0, metavar="INDEX", help="whose training set gives the seeds")
    add("--undirected", action=argparse.BooleanOptionalAction, help="as `open_dataset` takes it")
    add("--plot", type=Path, metavar="FILE", help="also draw the table, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    words = " ".join(args.fanouts).replace(",", " ").split()
    if not all(word.removeprefix("-").isdecimal() for word in words):
        raise ValueError(f"--fanouts takes whole numbers, such as 15 10 5, not {words}")
    budgets = sorted(parse_bytes(text, "--budgets") for text in args.budgets or ())
    if args.plot and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    dataset = open_dataset(args.path, undirected=args.undirected)
    with dataset.feature as store:
        profiles, batches = _sample(dataset, args.task, list(map(int, words)), args.batch_size)
        total = sum(store[key].shape.numel() * store[key].dtype.itemsize for key in profiles)
        budgets = budgets or [math.ceil(share * total) for share in _BUDGET_FRACTIONS]
        forecasts = [_forecast(store, profiles, budget, batches) for budget in budgets]

    relations = dataset.graph.relations.values()
    arrays = (array for edges in relations for array in edges.arrays)
    rows = sum(profile.misses(0) for profile in profiles.values())
    print(f"An epoch is {batches:,} batches of about {rows:,.0f} feature rows each.")
    print(f"The node features take {format_bytes(total)}.", end=" ")
    print(f"The graph takes {format_bytes(sum(a.nbytes for a in arrays))}, outside the budget.\n")
    print(_table(forecasts, total, batches))
    if args.plot:
        _plot(forecasts, batches, args.plot)


def _sample(
    dataset: Dataset, task: int, fanouts: list[int], batch_size: int
) -> tuple[dict[FeatureKey, Profile], int]:
    """Returns how often batches ask for each row, and the number of batches in an epoch."""
    store = dataset.feature
    keys = [key for key in store if key.domain == "node"]
    if not keys:
        raise ValueError(f"{dataset.dataset_name} has no node features to cache")
    if not 0 <= task < max(len(dataset.tasks), 1):
        raise ValueError(f"there is no task {task}, as the dataset has {len(dataset.tasks)}")
    items = (dataset.tasks[task].train_set if dataset.tasks else None) or dataset.all_nodes_set
    sampler = ItemSampler(items, batch_size=batch_size, shuffle=True, seed=0)
    pipe = sampler.sample_neighbor(dataset.graph, fanouts)
    counters = {key.type: FrequencyCounter(_all_rows(len(store[key]))) for key in keys}
    epochs = (batch for _ in range(MOST_PROFILED_BATCHES) for batch in pipe)
    for batch in progress(islice(epochs, MOST_PROFILED_BATCHES), "sampling", rows=lambda _: 1):
        nodes = by_type(batch.input_nodes)
        for node_type, counter in counters.items():
            counter.add(np.asarray(nodes.get(node_type, ()), np.int64))
    profiles = {key: counters[key.type].profile(is_training=True) for key in keys}
    return profiles, math.ceil(len(items) / batch_size)


def _all_rows(count: int) -> ShardMask:
    return ShardMask(np.array([0, count]), np.array([True]))


def _forecast(
    store: FeatureStore, profiles: dict[FeatureKey, Profile], budget: int, batches: int
) -> Forecast:
    """Has the store divide the budget and place the rows, but stops before it fills any cache."""
    store.resize(cpu_cache=budget)
    tables: dict[RowCache, Profile] = {}
    for key, profile in profiles.items():
        (cache := store[key]._cache).claim_bytes(HOST)
        tables[cache] = profile
    cache.budget.learn(dict(tables.items()))
    requested = missed = size = seconds = 0.0
    for table, profile in tables.items():
        requested += profile.misses(0)
        if not table.capacity.whole_on_cpu:
            source, cost = table.source, table.disk_cost
            placement = place(profile, table.capacity, source.row_bytes, cost)
            clock = int(table.capacity.slots_with(hot := placement.hot_rows)) - hot
            misses, sharing = _estimate_misses(profile, hot, clock)
            sweep = min(placement.batches_per_sweep[0] * sharing, batches, MOST_BATCHES_AHEAD)
            one_pass = misses * sweep, source.row_bytes, source.num_rows * source.row_bytes
            missed += misses
            size += cost.pass_bytes(*one_pass, _padding(source)) / sweep
            seconds += cost.pass_seconds(*one_pass) / sweep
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


def _padding(source: RowSource) -> int:
    """Returns the bytes that rounding a request out to whole sectors adds, on average."""
    files = [shard for shard in source.shards if isinstance(shard, FileShard)]
    paddings = (f.sector - math.gcd(f.sector, f.row_bytes, f.data_offset) for f in files)
    return max(paddings, default=0)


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
