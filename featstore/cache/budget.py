"""A pair of budgets, and the tables that share it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from featstore.cache.auto_pool import AutoPool
from featstore.cache.capacity import Share, capacity_of
from featstore.cache.division import Claim, divide
from featstore.cache.placement import Profile, place
from featstore.cache.residence import Residence
from featstore.cache.table import Table
from featstore.runtime import limits
from featstore.runtime.device import HOST, Device
from featstore.runtime.forks import reset_in_children
from featstore.runtime.registry import Registry

Amount = int | float | str
_AUTO_CPU_SHARE = 0.5
_AUTO_GPU_SHARE = 0.2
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
    """Caches fill slowly, so memory that looks free may be promised to a budget in bytes."""
    tables = (t for budget in _budgets.alive() if budget.cpu for t in budget._tables.alive())
    promised = sum(table.share.cpu - table.filled.cpu for table in tables)
    return limits.available_memory() / limits.local_ranks() - promised


class Budget:
    """Only tables that have been used take a share. Call nothing here with a table's lock held.

    An amount of None is "auto": an allowance from the pool, which shrinks as others draw on it.
    """

    def __init__(self, cpu: int | None, gpu: int | None) -> None:
        self.cpu, self.gpu = cpu, gpu
        self._needs: dict[AutoPool, int] = {}
        """What it has asked of each pool."""
        self._allowances: dict[AutoPool, int] = {}
        self._tables: Registry[Table] = Registry()
        self._lock = threading.RLock()
        _budgets.add(self)
        reset_in_children(self)

    def __contains__(self, table: Table) -> bool:
        return table in self._tables.alive()

    def admit(self, table: Table, device: Device) -> None:
        """Gives a table its share. One that has moved to a GPU stays there."""
        with self._changing():
            table.follow_source()
            residence = table.residence
            if residence is None or (device.is_gpu and not residence.device.is_gpu):
                with table.lock.alone():
                    table.settle_on(device)
            elif table in self:
                self.refit()
                return
            self._tables.add(table)
            self._divide()

    def learn(self, profiles: Mapping[Table, Profile]) -> None:
        """Divides anew. The tables' caches are rebuilt around their hot rows at their next use."""
        with self._changing():
            for table, profile in profiles.items():
                with table.lock.alone():
                    table.learn(profile)
            self._divide()

    def resize(self, cpu: Amount | None, gpu: Amount | None) -> tuple[int | None, int | None]:
        """Changes the amounts that are given, and returns both."""
        with self._changing():
            self.cpu, self.gpu = (
                self.cpu if cpu is None else parse_amount(cpu, "cpu_cache"),
                self.gpu if gpu is None else parse_amount(gpu, "gpu_cache"),
            )
            for table in self._tables.alive():
                self._take_back(table)
            self._divide()
            return self.cpu, self.gpu

    def release(self, table: Table) -> None:
        """Gives a table's share to the others. It starts afresh at its next use."""
        with self._changing():
            self._take_back(table)
            self._divide()

    def most(self, device: Device) -> int:
        """The bytes of the device's memory that something which cannot shrink could have now."""
        amount = self.gpu if device.is_gpu else self.cpu
        return auto_pool(device).unreserved() if amount is None else amount

    def reserve(self, owner: object, device: Device, size: int) -> None:
        """Keeps other "auto" budgets from counting on `size` bytes of this one, if it is one."""
        is_auto = (self.gpu if device.is_gpu else self.cpu) is None
        auto_pool(device).reserve(owner, size if is_auto else 0)

    def filled_bytes(self, pool: AutoPool) -> int:
        filled = [table.filled for table in self._tables.alive()]
        return sum(share.cpu if pool is auto_pool(HOST) else share.gpu for share in filled)

    def refit(self) -> None:
        with self._lock:
            now = {pool: pool.request(self, need) for pool, need in self._needs.items()}
            if now != self._allowances:
                self._divide()

    def reset_after_fork(self) -> None:
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Afterwards the other "auto" budgets make room, before any cache of this one is built."""
        with self._lock:
            before = self._needs
            yield
            pools = [] if self._needs == before else [*(before | self._needs)]
        for pool in pools:
            pool.refit_members()

    def _take_back(self, table: Table) -> None:
        with table.lock.alone():
            self._tables.discard(table)
            table.profile = None
            table.grant(Share(0, 0))

    def _divide(self) -> None:
        members = [(table, r) for table in self._tables.alive() if (r := table.residence)]
        gpu = next((r.device for _, r in members if r.device.is_gpu), HOST)
        needs: dict[AutoPool, int] = {}
        allowances: dict[AutoPool, int] = {}

        def shares(amount: int | None, device: Device, claims: list[Claim]) -> list[int]:
            if amount is None and (need := sum(claim.need for claim in claims)):
                pool = auto_pool(device)
                needs[pool], allowances[pool] = need, (amount := pool.request(self, need))
            return divide(amount or 0, claims)

        gpu_shares = shares(self.gpu, gpu, [_gpu_claim(*member) for member in members])
        cpu_claims = [_cpu_claim(*m, share) for m, share in zip(members, gpu_shares, strict=True)]
        room = self.cpu and max(self.cpu - sum(table.reserved for table, _ in members), 0)
        cpu_shares = shares(room, HOST, cpu_claims)
        for pool in self._needs.keys() - needs.keys():
            pool.request(self, 0)
        self._needs, self._allowances = needs, allowances
        for (table, _), share in zip(members, map(Share, cpu_shares, gpu_shares), strict=True):
            if share != table.share:
                with table.lock.alone():
                    table.grant(share)


def _capped(need: int, limit: int | None) -> int:
    return need if limit is None else min(need, limit)


def _gpu_claim(table: Table, residence: Residence) -> Claim:
    source, need, profile = residence.source, residence.need, table.profile

    def bytes_over_the_bus(gpu: int) -> float:
        capacity = capacity_of(source, Share(0, gpu), need)
        if profile is None or capacity.whole_on_gpu:
            return 0.0
        return float(profile.misses(capacity.gpu_slots) * source.row_bytes)

    return Claim(_capped(need.gpu, table.limit[1]), bytes_over_the_bus if profile else None)


def _cpu_claim(table: Table, residence: Residence, gpu: int) -> Claim:
    source, need, profile = residence.source, residence.need, table.profile

    def disk_seconds(cpu: int) -> float:
        capacity = capacity_of(source, Share(cpu, gpu), need)
        if profile is None or capacity.whole_on_cpu:
            return 0.0
        return place(profile, capacity, source.row_bytes, table.disk_cost).disk_seconds

    most = 0 if 0 < need.gpu <= gpu else _capped(need.cpu, table.limit[0])
    return Claim(most, disk_seconds if profile else None)


class Account(NamedTuple):
    """A table, the budget that pays for it, and the device that wants its rows."""

    table: Table
    budget: Budget
    device: Device

    def admit(self) -> None:
        self.budget.admit(self.table, self.device)

    def open(self) -> None:
        self.admit()
        if self.table.tiers is None:
            with self.table.lock.alone():
                if self.table in self.budget:  # Unless it has been released meanwhile.
                    self.table.build_tiers()
