"""Governs work by cgroup weights: one cgroup for each leaf class that runs here."""

import os
import time
from collections.abc import Collection
from typing import NamedTuple

import trio

from rackbank.agents.cgroups.cgroup import DEFAULT_PERIOD_USEC, Cgroup, tightest_quota
from rackbank.agents.cgroups.enforcer import CpuCounters
from rackbank.agents.cgroups.home import HomeCgroup, leave_home
from rackbank.agents.cgroups.meters import CapacityMeter, CounterRate, WaitingSampler, allowed_cpus
from rackbank.agents.logs import log
from rackbank.banking.measure import (
    NEEDY_WAITING,
    STARVED_WAITING,
    ClassReading,
    Measurement,
    estimate_reading,
)
from rackbank.banking.weights import QUOTA_CPUS_MIN, Controls, scale_weights, worth_writing
from rackbank.common.errors import Failure

_PREFIX = "class-"
"""Keeps a class called `cpu.weight` or `tasks` apart from the kernel's files."""
_SHORT_PERIOD_USEC = 25_000
"""Each write of a quota refills it, so a short period gives less away; it also stalls less."""
_SHORT_PERIOD_CPUS_MIN = 0.1
_EMPTY_S = 60.0
"""An empty cgroup is removed after this long, so idle classes cost nothing."""


class CpuRates(NamedTuple):
    usage: float
    waiting: float
    throttled: float


def class_cgroup_name(service_class: str) -> str:
    return _PREFIX + service_class.replace("/", ":")


def class_cgroups(home: HomeCgroup) -> dict[str, Cgroup]:
    return {
        folder.removeprefix(_PREFIX).replace(":", "/"): home.work.child(folder)
        for folder in home.work.children()
        if folder.startswith(_PREFIX)
    }


def _reachable_cpus(classes: Collection[CpuRates], paused: float) -> float:
    """The CPUs that classes used, and those that only a `max` kept from them.

    Unmanaged work takes what a quota leaves. Were that counted as lost capacity, a `max` that is
    a percentage would shrink itself round after round.
    """
    used = sum(each.usage for each in classes)
    if any(each.waiting - paused > STARVED_WAITING and not each.throttled for each in classes):
        return used  # Another class was there to take it.
    return used + sum(each.throttled for each in classes)


class _ClassCgroup:
    """One class's cgroup, and its counters."""

    def __init__(self, cgroup: Cgroup, use_pressure: bool) -> None:
        self.cgroup = cgroup
        self.inode = cgroup.folders[0].stat().st_ino
        self.usage = CounterRate(cgroup.usage_s)
        self.throttled = CounterRate(cgroup.throttled_s)
        has_pressure = use_pressure and cgroup.waiting_s() is not None
        self._pressure = CounterRate(lambda: cgroup.waiting_s() or 0.0) if has_pressure else None
        self._sampler = WaitingSampler()
        self.capped = cgroup.quota() is not None
        """Whether its quota is rackbank's. One that it had before this start is taken to be."""
        self.active_at = time.monotonic()

    def waiting(self, elapsed_s: float) -> float:
        if self._pressure:
            return self._pressure.over(elapsed_s)
        return self._sampler.waiting(self.cgroup.thread_ids(), elapsed_s)


class CgroupEnforcer:
    def __init__(
        self,
        home: HomeCgroup,
        *,
        cpus: float | None,
        pinned: frozenset[int] | None,
        use_pressure: bool,
        stat_path: str = "/proc/stat",
    ) -> None:
        self._home = home
        self._pinned = pinned
        self._cpu_ids = pinned or frozenset(os.sched_getaffinity(0))
        self._use_pressure = use_pressure
        self._newest = 0
        self._leaves = {name: self._open(name) for name in class_cgroups(home)}
        self._limit_node(cpus)
        self._gauge = CapacityMeter(home.work, self._cpu_ids, stat_path)
        self.cpus = self._gauge.cpus
        self._measured_at = time.monotonic()
        self.elapsed_s = 0.0
        """What the latest measurement spans."""

    def measure(self, adopted: Collection[CpuRates] = ()) -> Measurement:
        """What `adopted` classes used is part of the capacity too."""
        now = time.monotonic()
        elapsed_s, self._measured_at = max(now - self._measured_at, 1e-3), now
        self.elapsed_s = elapsed_s
        counted = {}
        for name, leaf in list(self._leaves.items()):
            try:
                throttled = leaf.throttled.over(elapsed_s) if leaf.capped else 0.0
                counted[name] = CpuRates(
                    leaf.usage.over(elapsed_s), leaf.waiting(elapsed_s), throttled
                )
            except OSError as error:
                self._lose(name, error)
        try:
            paused = self._gauge.paused(elapsed_s)
            used = _reachable_cpus([*counted.values(), *adopted], paused)
            capacity = self._gauge.capacity(used, elapsed_s)
        except OSError as error:
            raise Failure(
                f"{self._home.work.cpu} can't be read ({error.strerror}), so something has removed "
                "it; start the agent again"
            ) from None
        readings = {}
        for name, counts in counted.items():
            leaf = self._leaves[name]
            if counts.usage or counts.waiting:
                leaf.active_at = now
            elif now - leaf.active_at > _EMPTY_S:
                leaf.active_at = now
                if leaf.cgroup.remove_class():
                    del self._leaves[name]
                    continue
            try:
                readings[name] = self._read(leaf, counts, capacity, paused)
            except OSError as error:
                self._lose(name, error)
        return Measurement(capacity, readings)

    def counters(self) -> dict[str, CpuCounters]:
        totals = {leaf.inode: (name, leaf.usage.last) for name, leaf in self._leaves.items()}
        self._newest = max([self._newest, *totals])
        return {"own": CpuCounters(totals, self._newest)}

    def enforce(self, controls: Controls | None) -> None:
        work = self._home.work
        weights, quotas = dict.fromkeys(self._leaves, work.default_weight), {}
        if controls:
            weights, quotas = scale_weights(controls.weights, *work.weight_range), controls.quotas
        for name in weights.keys() & self._leaves.keys():
            leaf = self._leaves[name]
            try:
                # Compared with the file, so a weight that something else changed is repaired.
                if worth_writing(leaf.cgroup.weight(), weights[name]):
                    leaf.cgroup.set_weight(weights[name])
                self._cap(leaf, quotas.get(name))
            except OSError as error:
                log.warning("enforcing_failed", service_class=name, reason=str(error))

    def prepare(self, name: str) -> None:
        if name not in self._leaves or not self._leaves[name].cgroup.exists():
            self._leaves[name] = self._open(name)
        self._leaves[name].active_at = time.monotonic()

    async def add(self, name: str, pid: int) -> None:
        # A move waits for every CPU to pass a quiet point, which can take tens of milliseconds.
        await trio.to_thread.run_sync(self._leaves[name].cgroup.exec_cgroup().add, pid)
        if self._pinned:
            os.sched_setaffinity(pid, self._pinned)

    async def run(self) -> None:
        """The kernel does it all."""

    def close(self) -> None:
        leave_home(self._home)

    def _open(self, name: str) -> _ClassCgroup:
        cgroup = self._home.work.child(class_cgroup_name(name))
        cgroup.create()
        return _ClassCgroup(cgroup, self._use_pressure)

    def _limit_node(self, cpus: float | None) -> None:
        available = min(len(self._cpu_ids), tightest_quota(self._home.cgroup)[0])
        wanted = cpus if cpus is not None and cpus < available else None
        if self._home.work.quota() != wanted:
            for leaf in self._leaves.values():
                if wanted and (leaf.cgroup.quota() or 0) > wanted:
                    leaf.cgroup.set_quota(None)  # v1 refuses a quota below a child's.
            self._home.work.set_quota(wanted)

    def _read(
        self, leaf: _ClassCgroup, counts: CpuRates, limit: float, paused: float
    ) -> ClassReading:
        usage, waiting, throttled = counts
        if waiting > NEEDY_WAITING:
            if not leaf.capped and (foreign_quota := leaf.cgroup.quota()):
                limit = min(limit, foreign_quota)
            if len(self._cpu_ids) > 1:
                limit = min(limit, allowed_cpus(leaf.cgroup.thread_ids(), self._cpu_ids))
        # Time under our own quota is waiting, whether or not this kernel's pressure counts it.
        waiting = max(waiting, min(1.0, throttled))
        return estimate_reading(usage, waiting, limit, node_paused=paused, throttled=throttled)

    def _cap(self, leaf: _ClassCgroup, quota: float | None) -> None:
        if quota is not None and quota < self.cpus:
            wanted = max(quota, QUOTA_CPUS_MIN)
            if worth_writing(leaf.cgroup.quota(), wanted):
                # Beneath another quota, short periods would pass unused while that one is spent.
                short = wanted >= _SHORT_PERIOD_CPUS_MIN and not self._gauge.is_under_quota
                leaf.cgroup.set_quota(wanted, _SHORT_PERIOD_USEC if short else DEFAULT_PERIOD_USEC)
            if not leaf.capped:
                leaf.capped, leaf.throttled = True, CounterRate(leaf.cgroup.throttled_s)
        elif leaf.capped:
            leaf.cgroup.set_quota(None)
            leaf.capped = False

    def _lose(self, name: str, error: OSError) -> None:
        log.warning("cgroup_vanished", service_class=name, reason=str(error))
        del self._leaves[name]
