"""The enforcer of an agent that adopts existing work."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import trio

from rackbank.agents.adoption.accounting import CpuAccounting
from rackbank.agents.adoption.meters import MeteredUnit
from rackbank.agents.adoption.settings import try_lock
from rackbank.agents.adoption.subtree import AdoptedSubtree
from rackbank.agents.adoption.watcher import FileWatcher
from rackbank.agents.adoption.workloads import pod_watch
from rackbank.agents.cgroups.cgroup_enforcer import CgroupEnforcer
from rackbank.agents.cgroups.counters import CpuCounters
from rackbank.agents.logs import log
from rackbank.banking.adoption.measure import QUEUED_WAITING, TickSmoother, UnitLoad, total_rates
from rackbank.banking.adoption.planner import WritePlan
from rackbank.banking.measure import ClassReading, Measurement, combine_readings, reading_of
from rackbank.banking.weights import Controls
from rackbank.common.errors import RackbankError
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.policy.matching import cgroup_name, has_match_rules
from rackbank.policy.workloads import SlurmJob

UNMANAGED_CPUS_MIN = 0.01
"""Unmanaged work that uses less isn't listed in reports."""
UNMANAGED_FRACTION_MIN = 0.1
SCAN_PERIODS = 20
"""If the policy adopts nothing, cgroups are scanned only to name unmanaged work: while that takes
over `UNMANAGED_FRACTION_MIN` of the node, and for this many periods afterwards."""
EXACT_PERIODS = 3
"""Weights skip the dead band for this long after a new policy or mode, while its tickets arrive."""
SETTLING_S = 0.02
"""An extra scan waits this long for a new cgroup's process to move in and become its user."""
EXTRA_SCANS_CPUS_MAX = 0.05
"""The CPU budget for extra scans, as cgroups come and go. More would tell briefer units apart."""
RESET_PAUSE_S = 0.05
"""The least time between two repairs of the QoS cgroups' weights, which the kubelet resets."""
CORES_READ_S = 5.0
"""The interval between checks of which Slurm jobs have exclusive cores."""
COMPETING_CPUS_MIN = 0.25
"""Logins and services that use less than this don't compete for jobs' exclusive cores."""

_Returned = TypeVar("_Returned")


class AdoptingEnforcer:
    """An `Enforcer` that adds adopted cgroups to the rackbank-started work of a `CgroupEnforcer`.

    Scans and writes can block, on systemd for example, so `run` does them in a thread. A lock on
    the subtree's root keeps two agents from adopting the same cgroups.
    """

    def __init__(self, own: CgroupEnforcer, subtree: AdoptedSubtree, store: DocumentStore) -> None:
        self._own, self._subtree, self._documents = own, subtree, store
        self._root = os.open(subtree.scanner.root.cpu, os.O_RDONLY)
        self.cpus = own.cpus
        self._own_measurement = Measurement(own.cpus, {})
        self._plan, self._smoother = WritePlan(), TickSmoother()
        self._by_rule: dict[str, tuple[float, float]] = {}
        self._has_classes = self._is_steering = False
        self._is_first_period = True
        self._pending: dict[str, Callable[[], object]] = {}
        self._has_pending, self._has_acted = trio.Event(), trio.Event()
        self._scan_periods = self._exact_periods = 0
        self._seen_versions = self._versions()
        self._logged_conflicts: set[str] = set()
        self._exclusive_jobs: set[str] = set()
        self._cores_due_at = 0.0
        self._accounting, self._qos_watcher = CpuAccounting(subtree.scanner), FileWatcher()
        self._unmetered_s = self._accounting.unmetered_s
        self._scan_pause_s, self._has_stopped = 0.0, False
        self._call_logging_errors(self._refresh)  # So that the first report is already right.

    def measure(self) -> Measurement:
        is_scanning = self._scan_periods > 0 or has_match_rules(self._documents.policy)
        idle, units = self._subtree.idle, {}
        if is_scanning or idle.has_classes:  # Until a measurement sees that they have lost them.
            units = self._subtree.measure()
        else:
            idle.close()
        loads = {name: [e.meter.load for e in each] for name, each in units.items() if name}
        self._has_classes = bool(loads) or idle.has_classes
        for name, load in self._brief_loads().items():
            loads.setdefault(name, []).append(load)
        cpu_count = len(self._own.metering.cpu_ids)
        adopted = {name: total_rates(each, cpu_count) for name, each in loads.items()}
        own = self._own_measurement = self._own.measure(adopted.values())
        if own.cpus != self.cpus:
            self.cpus = own.cpus
            self._subtree.resize(own.cpus)
        readings, plan = dict(own.readings), self._plan
        for name, rates in adopted.items():
            own_reading = readings.get(name, ClassReading(0.0, 0.0))
            reading = combine_readings(own_reading, reading_of(rates, self._own.use), own.capacity)
            reading.dead_band_ratio = plan.dead_band_ratios.get(name, 1.0)
            reading.runnable = min(reading.runnable, cpu_count)
            pods = [each for each in units.get(name, ()) if each.unit.workload]
            reading.requested = sum(map(self._subtree.floor_of, pods))
            readings[name] = reading
        queued = {n: sum(e.waiting > QUEUED_WAITING for e in each) for n, each in loads.items()}
        readings = self._smoother.smooth(readings, plan.expected, queued, self._own.elapsed_s)
        is_crowded = own.capacity < (1 - UNMANAGED_FRACTION_MIN) * self.cpus
        self._scan_periods = SCAN_PERIODS if is_crowded else self._scan_periods - 1
        if is_scanning or is_crowded or self._accounting.counters.totals:
            self._schedule("refresh", self._refresh)
        found, by_rule, self._by_rule = own.found_weights, self._by_rule, {}
        if self._has_classes and (self._is_first_period or any(e.needy for e in readings.values())):
            if not (by_rule and plan.is_reused):
                throttled = {name for name, each in readings.items() if each.throttled}
                by_rule = self._subtree.cpus_by_rule(own, plan.own, throttled)
            self._by_rule = by_rule
            for name, each in readings.items():
                each.by_rule = by_rule.get(name)
            if self._is_first_period:
                found = {name: per_cgroup for name, (per_cgroup, _) in by_rule.items()}
        self._is_first_period = False
        unmanaged = _unmanaged_usage(units.get(None, []))
        exclusive = _exclusive_usage(units, self._exclusive_jobs)
        return replace(
            own, readings=readings, unmanaged=unmanaged, found_weights=found, own_cores=exclusive
        )

    def classes_by_pid(self) -> dict[int, tuple[str, bool]]:
        adopted = {
            tid: (name, False)
            for each in self._subtree.units.values()
            if (name := each.unit.service_class)
            for tid in each.handle.cgroup.all_thread_ids()
        }
        return adopted | self._own.classes_by_pid()

    @property
    def own(self) -> CgroupEnforcer:
        return self._own

    @property
    def subtree(self) -> AdoptedSubtree:
        return self._subtree

    async def wait_for_new_units(self) -> None:
        """Returns once a scan has found a unit that isn't there now."""
        known = self._subtree.units
        while self._subtree.units is known or self._subtree.units.keys() <= known.keys():
            await self._has_acted.wait()

    def counters(self) -> dict[str, CpuCounters]:
        if self._has_stopped:  # The machine may be shutting down, and the counts are a period old.
            self._call_logging_errors(self._count_usage)
            self._accounting.bill_pending()
        return self._own.counters() | {"adopted": self._accounting.counters}

    def enforce(self, controls: Controls | None) -> None:
        if self._seen_versions != (versions := self._versions()):
            self._seen_versions, self._exact_periods = versions, EXACT_PERIODS
            self._subtree.idle.wake_capped()
        self._is_steering = bool(controls and self._has_classes)
        if controls and self._is_steering:
            self._exact_periods -= 1
            # A new class's first process starts before the thread has planned for it.
            known = self._own_measurement.readings
            new = {name: weight for name, weight in controls.weights.items() if name not in known}
            self._own.enforce(replace(controls, weights=new))
            self._schedule("write", partial(self._steer, controls, self._exact_periods >= 0))
            return
        self._own.enforce(controls)
        self._plan = WritePlan()
        if self._subtree.may_have_written():
            self._schedule("write", self._subtree.restore_originals)
        else:
            self._pending.pop("write", None)

    def prepare(self, name: str) -> None:
        self._own.prepare(name)

    async def add(self, name: str, pid: int) -> None:
        await self._own.add(name, pid)

    async def run(self) -> None:
        self._has_stopped = False
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._follow_changes)
                nursery.start_soon(self._follow_resets)
                await self._run_pending()
        finally:
            self._has_stopped = True

    def close(self) -> None:
        self._accounting.watcher.close()
        self._qos_watcher.close()
        self._subtree.idle.close()
        pod_watch.stop()
        os.close(self._root)
        self._own.close()

    async def _run_pending(self) -> None:
        while True:
            await self._has_pending.wait()
            self._has_pending = trio.Event()
            while self._pending:
                controls = await trio.to_thread.run_sync(self._run_actions)
                self._has_acted.set()
                self._has_acted = trio.Event()
                if controls and self._is_steering:
                    self._own.enforce(controls)

    def _run_actions(self) -> Controls | None:
        """Runs the queued actions, until one returns controls or changes the set of units."""
        units = self._subtree.units
        for kind in list(self._pending):
            if action := self._pending.pop(kind, None):
                if isinstance(result := self._call_logging_errors(action), Controls):
                    return result
                if self._subtree.units is not units:
                    break
        return None

    async def _follow_changes(self) -> None:
        """Scans soon after a cgroup comes or goes, to learn whose a brief one is, and its usage."""
        while self._accounting.watcher.descriptor >= 0:
            await trio.lowlevel.wait_readable(self._accounting.watcher.descriptor)
            await trio.sleep(SETTLING_S)
            self._schedule("count", self._count_usage)
            await trio.sleep(self._scan_pause_s)

    async def _follow_resets(self) -> None:
        """Undoes the kubelet's resets at once, since BestEffort pods starve until then."""
        while self._qos_watcher.descriptor >= 0:
            await trio.lowlevel.wait_readable(self._qos_watcher.descriptor)
            self._qos_watcher.take_events()
            self._schedule("undo", self._subtree.undo_resets)
            await trio.sleep(RESET_PAUSE_S)

    def _count_usage(self) -> None:
        began_s = time.thread_time()
        self._subtree.count_usage(self._accounting)
        self._scan_pause_s = (time.thread_time() - began_s) / EXTRA_SCANS_CPUS_MAX

    def _brief_loads(self) -> dict[str, UnitLoad]:
        """What each class used, since the last call, in units that ended before a meter saw it."""
        before, self._unmetered_s = self._unmetered_s, self._accounting.unmetered_s
        loads, elapsed_s = {}, self._own.elapsed_s
        for name, total_s in self._unmetered_s.items() if before is not self._unmetered_s else ():
            gained_s = total_s - before.get(name, 0.0)
            if gained_s and elapsed_s and self._documents.policy.is_leaf(name):
                cpus = min(gained_s / elapsed_s, self.cpus)
                loads[name] = UnitLoad(usage=cpus, demand=cpus, runnable=cpus)
        return loads

    def _schedule(self, kind: str, action: Callable[[], object]) -> None:
        """Queues an action for `run`, in place of any waiting action of the same kind."""
        self._pending[kind] = action
        self._has_pending.set()

    def _call_logging_errors(self, action: Callable[[], _Returned]) -> _Returned | None:
        try:
            return action()
        except (OSError, RackbankError) as error:
            log.warning("adopting_failed", reason=str(error))
            return None

    def _refresh(self) -> None:
        self._subtree.refresh(self._documents.policy, self._accounting)
        conflicts = set(self._subtree.assignment.conflicts)
        for conflict in sorted(conflicts - self._logged_conflicts):
            log.warning("matched_twice", conflict=conflict)
        self._logged_conflicts = conflicts
        if time.monotonic() >= self._cores_due_at:
            self._cores_due_at = time.monotonic() + CORES_READ_S
            self._exclusive_jobs = _find_exclusive_jobs(self._subtree.units)

    def _steer(self, controls: Controls, exactly: bool) -> Controls | None:
        """Writes the adopted cgroups. Returns the controls for rackbank's own cgroups."""
        if not try_lock(self._root):
            log.warning("adopting_failed", reason="another agent adopts here; use --no-adopt")
            return controls
        own = self._own_measurement
        # A unit that has only just woken has its original weight, and can keep it for a period.
        work, known = self._subtree.work(own.readings), {None, *controls.weights}
        work = [e for e in work if not e.may_idle or e.service_class in known]
        if any(each.service_class and each.service_class not in controls.weights for each in work):
            return None  # The next measurement will have the new class.
        steer = partial(self._subtree.steer, controls, own.capacity, work, exactly=exactly)
        if (plan := self._call_logging_errors(steer)) is None:
            return controls
        self._plan = plan
        self._qos_watcher.watch({e.inode: e.cgroup.weight_file for e in self._subtree.qos_cgroups})
        return plan.own if self._subtree.node.own_work is not None else controls

    def _versions(self) -> object:
        return self._documents.full_version_of("policy"), self._documents.full_version_of("mode")


def _find_exclusive_jobs(units: dict[str, MeteredUnit]) -> set[str]:
    """Returns the Slurm jobs that have exclusive cores. Also logs any new error from `squeue`."""
    if not (jobs := [each for each in units.values() if isinstance(each.unit.workload, SlurmJob)]):
        return set()
    from rackbank.agents.slurm.controller import controller
    from rackbank.agents.slurm.cores import cores_by_job, exclusive_jobs

    if problem := controller.new_problem():
        log.warning("adopting_failed", reason=problem)
    handles = {each.unit.path: each.handle for each in jobs}
    return exclusive_jobs(cores_by_job([each.unit for each in jobs], handles))


def _exclusive_usage(
    units: dict[str | None, list[MeteredUnit]], jobs: set[str]
) -> dict[str, float]:
    """By class, the usage of jobs on exclusive cores. Empty if logins or services compete."""
    usage: defaultdict[str, float] = defaultdict(float)
    for name, members in units.items() if jobs else ():
        for each in members:
            if name and each.unit.path in jobs:
                usage[name] += each.meter.load.usage
    others = (e for n, each in units.items() if n and usage for e in each if not e.unit.workload)
    return {} if sum(e.meter.load.usage for e in others) > COMPETING_CPUS_MIN else dict(usage)


def _unmanaged_usage(units: list[MeteredUnit]) -> dict[str, float]:
    usage: defaultdict[str, float] = defaultdict(float)
    for metered in units:
        if metered.meter.load.usage >= UNMANAGED_CPUS_MIN:
            usage[str(metered.unit.workload or cgroup_name(metered.unit.path))] += (
                metered.meter.load.usage
            )
    return dict(usage)
