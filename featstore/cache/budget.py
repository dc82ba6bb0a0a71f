"""A pair of budgets, and the tables that share it."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import NamedTuple

from featstore.cache.capacity import Share, capacity_of
from featstore.cache.division import Claim, divide
from featstore.cache.placement import Profile, place
from featstore.cache.residence import Residence
from featstore.cache.table import Table
from featstore.device import Device
from featstore.forking import reset_in_children
from featstore.memory import limits
from featstore.registry import Registry

Amount = int | float | str
_AUTO_CPU_SHARE = 0.5
_AUTO_GPU_SHARE = 0.2
_budgets: Registry[Budget] = Registry()


def parse_amount(amount: Amount, name: str) -> int | None:
    """Bytes, or None for "auto"."""
    return None if amount == "auto" else limits.parse_bytes(amount, name)


class Budget:
    """Only tables that have been used take a share. Call nothing here with a table's lock held."""

    def __init__(self, cpu: int | None, gpu: int | None) -> None:
        self.cpu, self.gpu = cpu, gpu
        self._auto: dict[str, int] = {}
        self._tables: Registry[Table] = Registry()
        self._lock = threading.RLock()
        _budgets.add(self)
        reset_in_children(self)

    def __contains__(self, table: Table) -> bool:
        return table in self._tables.alive()

    def admit(self, table: Table, device: Device) -> None:
        """Gives a table its share. One that has moved to a GPU stays there."""
        with self._lock:
            table.follow_source()
            residence = table.residence
            if residence is None or (device.is_gpu and not residence.device.is_gpu):
                with table.lock.alone():
                    table.settle_on(device)
            elif table in self:
                return
            self._tables.add(table)
            self._divide()

    def learn(self, profiles: Mapping[Table, Profile]) -> None:
        """Divides anew. The tables' caches are rebuilt around their hot rows at their next use."""
        with self._lock:
            for table, profile in profiles.items():
                with table.lock.alone():
                    table.learn(profile)
            self._divide()

    def resize(self, cpu: Amount | None, gpu: Amount | None) -> tuple[int | None, int | None]:
        """Changes the amounts that are given, and returns both."""
        with self._lock:
            self.cpu, self.gpu = (
                self.cpu if cpu is None else parse_amount(cpu, "cpu_cache"),
                self.gpu if gpu is None else parse_amount(gpu, "gpu_cache"),
            )
            self._auto = {}
            for table in self._tables.alive():
                self._take_back(table)
            return self.cpu, self.gpu

    def release(self, table: Table) -> None:
        """Gives a table's share to the others. It starts afresh at its next use."""
        with self._lock:
            self._take_back(table)
            if self._tables.alive():
                self._divide()

    def reset_after_fork(self) -> None:
        self._lock = threading.RLock()

    def _take_back(self, table: Table) -> None:
        with table.lock.alone():
            self._tables.discard(table)
            table.profile = None
            table.grant(Share(0, 0))

    def _divide(self) -> None:
        members = [(table, r) for table in self._tables.alive() if (r := table.residence)]
        gpus = [residence.device for _, residence in members if residence.device.is_gpu]
        gpu_claims = [_gpu_claim(*member) for member in members]
        gpu_shares = divide(self.gpu_total(gpus[0]) if gpus else 0, gpu_claims)
        cpu_claims = [_cpu_claim(*m, gpu) for m, gpu in zip(members, gpu_shares, strict=True)]
        reserved = 0 if self.cpu is None else sum(table.reserved for table, _ in members)
        # Finding what is free reads several files, for nothing if all tables are in memory.
        room = self.cpu_total() - reserved if any(claim.need for claim in cpu_claims) else 0
        shares = map(Share, divide(max(room, 0), cpu_claims), gpu_shares)
        for (table, _), share in zip(members, shares, strict=True):
            if share != table.share:
                with table.lock.alone():
                    table.grant(share)

    def cpu_total(self) -> int:
        if self.cpu is None and "cpu" not in self._auto:
            # Caches fill slowly, so memory that looks free may be promised already.
            promised = sum(t.share.cpu for b in _budgets.alive() for t in b._tables.alive())
            free = max(limits.available_memory() / limits.local_ranks() - promised, 0)
            self._auto["cpu"] = int(_AUTO_CPU_SHARE * free)
        return self._auto["cpu"] if self.cpu is None else self.cpu

    def gpu_total(self, device: Device) -> int:
        if self.gpu is None and "gpu" not in self._auto:
            self._auto["gpu"] = int(_AUTO_GPU_SHARE * device.free_memory())
        return self._auto["gpu"] if self.gpu is None else self.gpu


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
