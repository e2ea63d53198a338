"""The usual enforcer, which gives each leaf class that runs on the node a cgroup."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

import trio

from rackbank.agents.cgroups.cgroup import Cgroup, tightest_quota, write
from rackbank.agents.cgroups.class_quota import ClassQuota
from rackbank.agents.cgroups.counters import CgroupCounter, CpuCounters
from rackbank.agents.cgroups.cpus import NodeCpus
from rackbank.agents.cgroups.home import HomeCgroup, leave_home, open_home
from rackbank.agents.cgroups.meters import CapacityMeter, CgroupMeter, CounterRate, MeterContext
from rackbank.agents.cgroups.tethers import Tethers
from rackbank.agents.descriptors import is_emfile
from rackbank.agents.logs import log
from rackbank.banking.measure import (
    STARVED_WAITING,
    ClassReading,
    CpuRates,
    Measurement,
    NodeUse,
    reading_of,
)
from rackbank.banking.weights import Controls, scale_weights, worth_writing
from rackbank.common.errors import Failure

_PREFIX = "class-"
"""Keeps a class called `cpu.weight` or `tasks` apart from the kernel's files."""
_EMPTY_S = 60.0
"""An empty cgroup is removed after this long, so idle classes cost nothing."""
_RESIZE_S = 2.0
"""How often the node's CPUs, and the quotas above it, are looked at again."""


def class_cgroup_name(service_class: str) -> str:
    return _PREFIX + service_class.replace("/", ":")


def class_cgroups(home: HomeCgroup) -> dict[str, Cgroup]:
    return {
        folder.removeprefix(_PREFIX).replace(":", "/"): home.work.child(folder)
        for folder in home.work.children()
        if folder.startswith(_PREFIX)
    }


def _reachable_cpus(classes: Collection[CpuRates]) -> float:
    """The CPUs that classes used, and those that only a `max` kept from them.

    Unmanaged work takes what a quota leaves. If that counted as lost capacity, a `max` that is a
    percentage would shrink in every period.
    """
    used = sum(each.usage for each in classes)
    unthrottled = (each for each in classes if not each.throttled)
    if any(each.usage < (1 - STARVED_WAITING) * each.demand for each in unthrottled):
        return used  # A starved class took what the quotas left.
    return used + sum(min(each.throttled, each.demand - each.usage) for each in classes)


class MemoryAdmission(Protocol):
    """What the enforcer asks of the memory guard. `memory/service.py` implements it."""

    def prepare(self, name: str) -> None: ...

    async def before_move(self, name: str, pid: int) -> tuple[frozenset[Path], str | None]: ...


class _ClassCgroup(CgroupMeter):
    """One class's cgroup, and its counters."""

    def __init__(self, cgroup: Cgroup, context: MeterContext) -> None:
        super().__init__(cgroup, context)
        self.inode = cgroup.folders[0].stat().st_ino
        self.throttled = CounterRate(cgroup.throttled_s)
        self.quota = ClassQuota(cgroup)
        self.active_at = time.monotonic()


class CgroupEnforcer:
    """An `Enforcer` for the work that `exec` and jobs start, in the cgroups of `home.py`.

    The home exists only while the node enforces, or has such work.
    """

    def __init__(
        self,
        home: HomeCgroup,
        *,
        cpus: float | None,
        pinned: frozenset[int] | None,
        use_pressure: bool,
        stat_path: str = "/proc/stat",
        in_pod: bool = False,
        on_work: Callable[[bool], None] = lambda _: None,
    ) -> None:
        """An agent that is `in_pod` starts no work, and never makes its home.

        `on_work` is told whether any class has a cgroup, without waiting for a measurement.
        """
        self._in_pod, self._on_work = in_pod, on_work
        self.home, self._cpus_max, self._stat_path = home, cpus, stat_path
        self._node_cpus = NodeCpus(home.work, pinned)
        self.metering = MeterContext(frozenset(), use_pressure)
        self.memory: MemoryAdmission | None = None
        """Set while the policy has `node_memory_max`."""
        self._newest_inode = 0
        self._classes = {name: self._open_class(name) for name in class_cgroups(home)}
        self._found_weights: dict[str, float] = {
            name: e.cgroup.weight() for name, e in self._classes.items() if e.cgroup.has_weight()
        }
        self._tethers = Tethers(home, class_cgroups(home).values())
        self._has_home = home.work.exists()
        self._quota_above = math.inf
        on_work(bool(self._classes))
        self._resize()
        self._measured_at = time.monotonic()
        self.elapsed_s = 0.0
        """The length of the latest measurement."""
        self.use = NodeUse(self.cpus, 0.0)

    def measure(self, adopted: Collection[CpuRates] = ()) -> Measurement:
        """`adopted` has the rates of adopted classes, whose usage is part of the capacity too."""
        now = time.monotonic()
        elapsed_s = self.elapsed_s = max(now - self._measured_at, 1e-3)
        self._measured_at = now
        self._tethers.follow()
        try:
            measured = self._measure_classes(elapsed_s)
            every = [*measured.values(), *adopted]
            capacity = self._capacity.capacity(_reachable_cpus(every), elapsed_s)
            busy = math.inf if self._is_quota else self._capacity.busy
            if now >= self._resize_at:
                self._resize()
        except OSError as error:
            raise Failure(
                f"{self.home.work.cpu} can't be read ({error.strerror}), so something has removed "
                "it; start the agent again"
            ) from None
        used = sum(each.usage for each in every)
        self.use = NodeUse(capacity, used, busy, self.metering.node_paused)
        self.metering.is_busy = (used if self._is_quota else busy) > min(1.0, self.cpus) / 2
        readings = {}
        for name, rates in measured.items():
            group = self._classes[name]
            if rates.demand:
                group.active_at = now
            elif now - group.active_at > _EMPTY_S:
                group.active_at = now
                if self.home.remove_class(class_cgroup_name(name)):
                    del self._classes[name]
                    continue
            try:
                readings[name] = self._reading(group, rates)
            except OSError as error:
                self._drop_class(name, error)
        measurement = Measurement(capacity, readings, cpus=self.cpus, is_quota=self._is_quota)
        measurement.found_weights, self._found_weights = self._found_weights, {}
        return measurement

    def classes_by_pid(self) -> dict[int, tuple[str, bool]]:
        groups = self._classes.copy().items()
        return {tid: (name, True) for name, each in groups for tid in each.cgroup.all_thread_ids()}

    def counters(self) -> dict[str, CpuCounters]:
        work, totals, parent = self.home.work, {}, 0
        with contextlib.suppress(OSError):  # It has the last time of a class's cgroup that goes.
            parent = os.stat(work.cpu).st_ino  # noqa: PTH116
            totals[parent] = CgroupCounter(None, work.usage_s())
        for name, group in self._classes.items():
            totals[group.inode] = CgroupCounter(name, group.usage.last, parent)
        self._newest_inode = max([self._newest_inode, *totals])
        return {"own": CpuCounters(totals, self._newest_inode)}

    def class_meters(self) -> dict[str, tuple[int, float]]:
        """The inode of each class's cgroup, and the CPU time that it had when last measured."""
        return {name: (group.inode, group.usage.last) for name, group in self._classes.items()}

    def enforce(self, controls: Controls | None) -> None:
        self._on_work(bool(self._classes))
        self._set_has_home((controls is not None and not self._in_pod) or bool(self._classes))
        work = self.home.work
        weights = dict.fromkeys(self._classes, work.default_weight)
        if controls:
            weights = scale_weights(controls, *work.weight_range)
        caps = controls or Controls({}, {})
        for name in weights.keys() & self._classes.keys():
            group = self._classes[name]
            try:
                # Compared with the file, so a weight that something else changed is repaired.
                if worth_writing(group.cgroup.weight(), weights[name]):
                    group.cgroup.set_weight(weights[name])
                if not group.quota.is_set and (name in caps.quotas or name in caps.ceilings):
                    group.throttled = CounterRate(group.cgroup.throttled_s)
                group.quota.apply(caps.quotas.get(name), caps.ceilings.get(name), self.cpus)
            except OSError as error:
                log.warning("enforcing_failed", service_class=name, reason=str(error))

    def prepare(self, name: str) -> None:
        if self._in_pod:
            raise Failure("an agent in a pod governs only pods; run the command in one")
        self._has_home &= self.home.work.exists()  # An administrator may have stopped its scope.
        self._set_has_home(True)
        if name not in self._classes or not self._classes[name].cgroup.exists():
            self._classes[name] = self._open_class(name)
        self._classes[name].active_at = time.monotonic()
        self._on_work(True)
        if self.memory:
            self.memory.prepare(name)

    async def add(self, name: str, pid: int) -> None:
        cgroup, guard = self._classes[name].cgroup, self.memory
        shared, memory_v1 = await guard.before_move(name, pid) if guard else (frozenset(), None)
        await self._tethers.admit(pid, cgroup, shared)
        if memory_v1:
            await trio.to_thread.run_sync(write, f"{memory_v1}/cgroup.procs", pid)
        if self._node_cpus.pinned:
            os.sched_setaffinity(pid, self._node_cpus.affinity())

    async def run(self) -> None:
        """There is no background work, since the kernel applies the weights."""

    def close(self) -> None:
        if self._has_home:
            leave_home(self.home)

    def _set_has_home(self, is_needed: bool) -> None:
        if is_needed == self._has_home:
            return
        if is_needed:
            self.home = open_home(self.home)
        else:
            leave_home(self.home, with_children=True)
        self._has_home, self._quota_above = is_needed, math.nan  # So that `_resize` starts afresh.
        try:
            self._resize()
        except OSError as error:
            raise Failure(
                f"{self.home.work.cpu}: {error}; see that the agent may write there"
            ) from None

    def _open_class(self, name: str) -> _ClassCgroup:
        cgroup = self.home.work.child(class_cgroup_name(name))
        cgroup.create()
        return _ClassCgroup(cgroup, self.metering)

    def _resize(self) -> None:
        """Follows the machine's CPUs, and the quotas that others have set above the node."""
        self._resize_at = time.monotonic() + _RESIZE_S
        found = self._node_cpus.current(), tightest_quota(self.home.cgroup)[0]
        if found != (self.metering.cpu_ids, self._quota_above):
            self.metering.cpu_ids, self._quota_above = found
            self._limit_node(self._cpus_max)
            self._capacity = CapacityMeter(self.home.work, self.metering.cpu_ids, self._stat_path)
            self.cpus = self._capacity.cpus = min(self._capacity.cpus, self._cpus_max or math.inf)
            self._is_quota = len(self.metering.cpu_ids) > max(1.0, self.cpus)

    def _limit_node(self, cpus: float | None) -> None:
        """Applies `--cpus`, as a quota on all the work."""
        available = min(len(self.metering.cpu_ids), self._quota_above)
        wanted = cpus if cpus is not None and cpus < available else None
        if self._has_home and self.home.work.quota() != wanted:
            for group in self._classes.values():
                if wanted and (group.cgroup.quota() or 0) > wanted:
                    group.cgroup.set_quota(None)  # v1 refuses a quota below a child's.
            self.home.work.set_quota(wanted)

    def _measure_classes(self, elapsed_s: float) -> dict[str, CpuRates]:
        paused = self._capacity.paused(elapsed_s)
        # Where classes run side by side, they pause each other by using up the node's quota.
        self.metering.node_paused = 0.0 if self._is_quota else paused
        self.metering.budget.start_period(len(self.metering.cpu_ids))
        measured = {}
        for name, group in list(self._classes.items()):
            try:
                throttled = group.throttled.over(elapsed_s) if group.quota.is_set else 0.0
                measured[name] = group.rates(elapsed_s, throttled)
            except OSError as error:
                self._drop_class(name, error)
        return measured

    def _reading(self, group: _ClassCgroup, rates: CpuRates) -> ClassReading:
        may_be_held = rates.demand > rates.usage and not group.quota.is_set
        foreign_quota = group.cgroup.quota() if may_be_held else None
        return reading_of(rates, self.use, foreign_quota or math.inf)

    def _drop_class(self, name: str, error: OSError) -> None:
        if is_emfile(error):
            raise error
        log.warning("cgroup_vanished", service_class=name, reason=str(error))
        del self._classes[name]
