"""A budget of host and GPU memory, and its division among the caches that draw on it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from featstore.cache.auto_pool import AutoPool
from featstore.cache.placement import Profile, place
from featstore.cache.tiers import NOTHING, CacheBytes, TableSize, capacity_of
from featstore.runtime import limits
from featstore.runtime.devices import HOST, Device
from featstore.runtime.registry import Registry, reset_in_children
from featstore.storage.reader import DiskCost

Amount = int | float | str
_AUTO_CPU_SHARE = 0.5
_AUTO_GPU_SHARE = 0.2
_STEPS = 32
_budgets: Registry[Budget] = Registry()


def parse_amount(amount: Amount, name: str) -> int | None:
    """Bytes, or None for "auto"."""
    return None if amount == "auto" else limits.parse_bytes(amount, name)


@functools.cache
def auto_pool(device: Device) -> AutoPool:
    """What the "auto" budgets for this device's memory draw on."""
    if device.is_gpu:
        return AutoPool(_AUTO_GPU_SHARE, lambda: device.free_memory())
    return AutoPool(_AUTO_CPU_SHARE, _unpromised_memory)


def _unpromised_memory() -> float:
    """This rank's free memory, less what fixed-size budgets have granted but not yet filled."""
    caches = (c for budget in _budgets.alive() if budget.cpu for c in budget.members.alive())
    promised = sum(cache.granted.cpu - cache.filled.cpu for cache in caches)
    return limits.available_memory() / limits.local_ranks() - promised


class Demand(NamedTuple):
    """What a budget needs to know about one cache."""

    source: TableSize
    device: Device
    need: CacheBytes
    """The bytes that each tier would need to hold every row that it may cache."""
    most: tuple[int | None, int | None]
    """The cache's own limits on its CPU and GPU bytes."""
    reserved: int
    """CPU bytes that it has taken for good, for a rank's share of the rows."""
    profile: Profile | None
    disk_cost: DiskCost


class Member(Protocol):
    """A `RowCache`, as its budget sees it."""

    granted: CacheBytes

    @property
    def filled(self) -> CacheBytes: ...
    def demand(self) -> Demand | None: ...
    def serve_device(self, device: Device) -> bool: ...
    def learn(self, profile: Profile | None) -> None: ...
    def grant(self, size: CacheBytes) -> None: ...


class Budget:
    """Divides its bytes among the caches in use. Call nothing here with a cache's lock held.

    An amount of None is "auto": an allowance from the pool, which shrinks as others draw on it.
    """

    def __init__(self, cpu: Amount, gpu: Amount) -> None:
        self.cpu, self.gpu = parse_amount(cpu, "cpu_cache"), parse_amount(gpu, "gpu_cache")
        self.members: Registry[Member] = Registry()
        self._needs: dict[AutoPool, int] = {}
        """What it has asked of each pool."""
        self._allowances: dict[AutoPool, int] = {}
        self._lock = threading.RLock()
        _budgets.add(self)
        reset_in_children(self)

    @property
    def amounts(self) -> tuple[Amount, Amount]:
        """The arguments that would make this budget again."""
        return "auto" if self.cpu is None else self.cpu, "auto" if self.gpu is None else self.gpu

    def claim_bytes(self, cache: Member, device: Device) -> None:
        """Gives a cache its bytes, now that `device` wants its rows."""
        with self._changing():
            if cache.serve_device(device) or cache not in self.members.alive():
                self.members.add(cache)
                self._divide()
            else:
                self.refit()

    def learn(self, profiles: Mapping[Member, Profile]) -> None:
        """Divides anew, now that it is known which rows these caches are asked for."""
        with self._changing():
            for cache, profile in profiles.items():
                cache.learn(profile)
            self._divide()

    def resize(self, cpu: Amount | None, gpu: Amount | None) -> None:
        """Changes the amounts that are given. Every cache starts afresh at its next use."""
        with self._changing():
            self.cpu, self.gpu = (
                self.cpu if cpu is None else parse_amount(cpu, "cpu_cache"),
                self.gpu if gpu is None else parse_amount(gpu, "gpu_cache"),
            )
            self._take_back(self.members.alive())

    def divide_again(self) -> None:
        """Call it when a cache has come to need more."""
        with self._changing():
            self._divide()

    def release(self, cache: Member) -> None:
        """Gives a cache's bytes to the others. It starts afresh at its next use."""
        with self._changing():
            self._take_back([cache])

    def most(self, device: Device) -> int:
        """The most bytes of the device's memory that a rank's share or an embedding could take."""
        amount = self.gpu if device.is_gpu else self.cpu
        return auto_pool(device).unreserved() if amount is None else amount

    def reserve(self, owner: object, device: Device, size: int) -> None:
        """If this budget is "auto", sets `size` bytes of the pool aside for `owner`."""
        is_auto = (self.gpu if device.is_gpu else self.cpu) is None
        auto_pool(device).reserve(owner, size if is_auto else 0)

    def filled_bytes(self, pool: AutoPool) -> int:
        filled = [cache.filled for cache in self.members.alive()]
        return sum(size.cpu if pool is auto_pool(HOST) else size.gpu for size in filled)

    def refit(self) -> None:
        with self._lock:
            now = {pool: pool.request(self, need) for pool, need in self._needs.items()}
            if now != self._allowances:
                self._divide()

    def reset_after_fork(self) -> None:
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Holds the lock for a change, and then refits the other "auto" budgets to what is left."""
        with self._lock:
            before = self._needs
            yield
            pools = [] if self._needs == before else [*(before | self._needs)]
        for pool in pools:
            pool.refit_members()

    def _take_back(self, caches: Sequence[Member]) -> None:
        for cache in caches:
            self.members.discard(cache)
            cache.learn(None)
            cache.grant(NOTHING)
        self._divide()

    def _divide(self) -> None:
        demands = {cache: demand for cache in self.members.alive() if (demand := cache.demand())}
        card = next((d.device for d in demands.values() if d.device.is_gpu), HOST)
        needs: dict[AutoPool, int] = {}
        allowances: dict[AutoPool, int] = {}

        def parts(amount: int | None, device: Device, claims: list[Claim]) -> list[int]:
            if amount is None and (need := sum(claim.need for claim in claims)):
                pool = auto_pool(device)
                needs[pool], allowances[pool] = need, (amount := pool.request(self, need))
            return divide(amount or 0, claims)

        gpu = parts(self.gpu, card, list(map(_gpu_claim, demands.values())))
        room = self.cpu and max(self.cpu - sum(d.reserved for d in demands.values()), 0)
        cpu = parts(room, HOST, list(map(cpu_claim, demands.values(), gpu)))
        for pool in self._needs.keys() - needs.keys():
            pool.request(self, 0)
        self._needs, self._allowances = needs, allowances
        for cache, size in zip(demands, map(CacheBytes, cpu, gpu), strict=True):
            if size != cache.granted:
                cache.grant(size)


def _capped(need: int, limit: int | None) -> int:
    return need if limit is None else min(need, limit)


def _gpu_claim(demand: Demand) -> Claim:
    source, need, profile = demand.source, demand.need, demand.profile

    def bytes_over_the_bus(gpu: int) -> float:
        capacity = capacity_of(source, CacheBytes(0, gpu), need)
        if profile is None or capacity.whole_on_gpu:
            return 0.0
        return float(profile.misses(capacity.gpu_slots) * source.row_bytes)

    return Claim(_capped(need.gpu, demand.most[1]), bytes_over_the_bus if profile else None)


def cpu_claim(demand: Demand, gpu: int) -> Claim:
    source, need, profile = demand.source, demand.need, demand.profile

    def disk_seconds(cpu: int) -> float:
        capacity = capacity_of(source, CacheBytes(cpu, gpu), need)
        if profile is None or capacity.whole_on_cpu:
            return 0.0
        return place(profile, capacity, source.row_bytes, demand.disk_cost).disk_seconds

    most = 0 if 0 < need.gpu <= gpu else _capped(need.cpu, demand.most[0])
    return Claim(most, disk_seconds if profile else None)


class Claim(NamedTuple):
    need: int
    """Bytes beyond which the table gains nothing."""
    cost: Callable[[int], float] | None
    """What a batch costs with so many bytes, if that has been measured."""


def divide(total: int, claims: Sequence[Claim]) -> list[int]:
    """Each claim's bytes. Measured claims get the division with the least total cost."""
    shares = [claim.need for claim in claims]
    if sum(shares) <= total:
        return shares
    # Tiny tables are held whole: slots would cost more than they save.
    tiny = total // (_STEPS * len(claims))
    large = [i for i, claim in enumerate(claims) if claim.need > tiny]
    wanted = sum(shares[i] for i in large)
    left = total - (sum(shares) - wanted)
    for i in large:
        shares[i] = left * claims[i].need // wanted
    measured = [i for i in large if claims[i].cost is not None]
    if len(measured) > 1:
        pooled = sum(shares[i] for i in measured)
        for i, share in zip(
            measured, _cheapest(pooled, [claims[i] for i in measured]), strict=True
        ):
            shares[i] = share
    return shares


def _cheapest(total: int, claims: Sequence[Claim]) -> list[int]:
    """Divides `total` for the least cost, as a knapsack problem in `_STEPS` equal steps.

    A cost may stay flat until a whole table fits, so a greedy choice would stop too early.
    """
    best: list[tuple[float, list[int]]] = [(0.0, [])] * (_STEPS + 1)
    for claim in claims:
        assert claim.cost is not None
        sizes = [min(total * steps // _STEPS, claim.need) for steps in range(_STEPS + 1)]
        costs = [claim.cost(size) for size in sizes]
        best = [
            min(
                (best[steps - own][0] + costs[own], [*best[steps - own][1], sizes[own]])
                for own in range(steps + 1)
            )
            for steps in range(_STEPS + 1)
        ]
    shares = best[-1][1]
    for i in np.argsort([claim.need - share for claim, share in zip(claims, shares, strict=True)]):
        shares[i] = min(shares[i] + total - sum(shares), claims[i].need)  # Leave nothing unused.
    return shares
