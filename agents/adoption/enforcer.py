"""An enforcer for both kinds of work: what `exec` started, and what the policy matches."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import trio

from rackbank.agents.adoption.settings import try_lock
from rackbank.agents.adoption.subtree import AdoptedSubtree, MeteredUnit
from rackbank.agents.cgroups.cgroup_enforcer import CgroupEnforcer, CpuRates
from rackbank.agents.cgroups.enforcer import CpuCounters
from rackbank.agents.logs import log
from rackbank.banking.adoption.measure import QUEUED_WAITING, TickSmoother, UnitLoad, class_reading
from rackbank.banking.adoption.planner import WritePlan
from rackbank.banking.measure import ClassReading, Measurement, combine_readings
from rackbank.banking.weights import Controls
from rackbank.common.errors import RackbankError
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.policy.cgroups import cgroup_name
from rackbank.policy.matching import has_match_rules

UNMANAGED_CPUS_MIN = 0.01
"""Unmanaged work that uses less isn't named."""
UNMANAGED_FRACTION_MIN = 0.1
"""While the policy adopts nothing, cgroups are read only once unmanaged work takes this much."""
WATCHED_PERIODS = 20
EXACT_PERIODS = 3
"""After a new policy or mode, for as long as its tickets take to arrive."""

_Returned = TypeVar("_Returned")


class AdoptingEnforcer:
    def __init__(self, own: CgroupEnforcer, subtree: AdoptedSubtree, shelf: DocumentStore) -> None:
        self._own, self._subtree, self._shelf = own, subtree, shelf
        self._root = os.open(subtree.scanner.root.cpu, os.O_RDONLY)
        self.cpus = own.cpus
        self._latest = Measurement(own.cpus, {})
        """Of rackbank's own cgroups."""
        self._orders = WritePlan()
        self._turns = TickSmoother()
        self._has_classes = self._is_steering = False
        self._chores: dict[str, Callable[[], object]] = {}
        self._has_chores = trio.Event()
        self._watched_periods = self._exact_periods = 0
        self._signed = self._stamps()
        self._told: set[str] = set()
        if has_match_rules(shelf.policy):
            self._attempt(self._refresh)  # So that the first report is already right.

    def measure(self) -> Measurement:
        is_watching = self._watched_periods > 0 or has_match_rules(self._shelf.policy)
        units = self._subtree.measure() if is_watching else {}
        loads = {name: [e.meter.load for e in each] for name, each in units.items() if name}
        own = self._latest = self._own.measure([_counts(each) for each in loads.values()])
        readings, orders = dict(own.readings), self._orders
        for name, each in loads.items():
            beside = readings.get(name, ClassReading(0.0, 0.0))
            reading = combine_readings(beside, class_reading(each, own.capacity), own.capacity)
            waiting = max(beside.waiting, *(load.waiting for load in each))
            readings[name] = replace(
                reading, dead_band_ratio=orders.dead_band_ratios.get(name, 1.0), waiting=waiting
            )
        queued = {n: sum(e.waiting > QUEUED_WAITING for e in each) for n, each in loads.items()}
        readings = self._turns.smooth(readings, orders.expected, queued, self._own.elapsed_s)
        self._has_classes = bool(loads)
        is_crowded = own.capacity < (1 - UNMANAGED_FRACTION_MIN) * self.cpus
        self._watched_periods = WATCHED_PERIODS if is_crowded else self._watched_periods - 1
        if is_watching or is_crowded:
            self._ask("refresh", self._refresh)
        return Measurement(own.capacity, readings, _unmanaged(units.get(None, [])))

    def counters(self) -> dict[str, CpuCounters]:
        counters, policy = self._own.counters(), self._shelf.policy
        return (
            counters | {"adopted": self._subtree.counters(policy)}
            if has_match_rules(policy)
            else counters
        )

    def enforce(self, controls: Controls | None) -> None:
        if self._signed != (signed := self._stamps()):
            self._signed, self._exact_periods = signed, EXACT_PERIODS
        self._is_steering = bool(controls and self._has_classes)
        if controls and self._is_steering:
            self._exact_periods -= 1
            self._ask("write", partial(self._steer, controls, exactly=self._exact_periods >= 0))
            return
        self._own.enforce(controls)
        self._orders = WritePlan()
        if self._subtree.may_have_written():
            self._ask("write", self._subtree.restore_originals)
        else:
            self._chores.pop("write", None)

    def prepare(self, name: str) -> None:
        self._own.prepare(name)

    async def add(self, name: str, pid: int) -> None:
        await self._own.add(name, pid)

    async def run(self) -> None:
        while True:
            await self._has_chores.wait()
            self._has_chores = trio.Event()
            while self._chores:
                chore = self._chores.pop(next(iter(self._chores)))
                controls = await trio.to_thread.run_sync(self._attempt, chore)
                if isinstance(controls, Controls) and self._is_steering:
                    self._own.enforce(controls)

    def close(self) -> None:
        os.close(self._root)
        self._own.close()

    def _ask(self, kind: str, chore: Callable[[], object]) -> None:
        """In place of one of its kind that is still waiting."""
        self._chores[kind] = chore
        self._has_chores.set()

    def _attempt(self, chore: Callable[[], _Returned]) -> _Returned | None:
        try:
            return chore()
        except (OSError, RackbankError) as error:
            log.warning("adopting_failed", reason=str(error))
            return None

    def _refresh(self) -> None:
        self._subtree.refresh(self._shelf.policy)
        conflicts = set(self._subtree.assignment.conflicts)
        for conflict in sorted(conflicts - self._told):
            log.warning("matched_twice", conflict=conflict)
        self._told = conflicts

    def _steer(self, controls: Controls, *, exactly: bool) -> Controls | None:
        """Returns the controls for rackbank's own cgroups."""
        if not try_lock(self._root):
            log.warning("adopting_failed", reason="another agent adopts here; use --no-adopt")
            return controls
        own = self._latest
        work = self._subtree.work({name: each.demand for name, each in own.readings.items()})
        if any(each.service_class and each.service_class not in controls.weights for each in work):
            return None  # The next measurement will have the new class.
        orders = self._attempt(
            lambda: self._subtree.steer(controls, own.capacity, work, exactly=exactly)
        )
        if orders is None:
            return controls
        self._orders = orders
        return orders.own if self._subtree.holds_own_work else controls

    def _stamps(self) -> object:
        return self._shelf.full_version_of("policy"), self._shelf.full_version_of("mode")


def _counts(loads: list[UnitLoad]) -> CpuRates:
    return CpuRates(
        sum(each.usage for each in loads),
        max(each.waiting for each in loads),
        sum(each.throttled for each in loads),
    )


def _unmanaged(units: list[MeteredUnit]) -> dict[str, float]:
    usage: defaultdict[str, float] = defaultdict(float)
    for metered in units:
        if metered.meter.load.usage >= UNMANAGED_CPUS_MIN:
            usage[cgroup_name(metered.unit.path)] += metered.meter.load.usage
    return dict(usage)
