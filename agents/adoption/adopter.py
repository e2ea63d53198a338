"""An enforcer for both kinds of work: what `exec` started, and what the policy matches."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import trio

from rackbank.agents.adoption.hold import take_lock
from rackbank.agents.adoption.subtree import MeteredUnit, Subtree
from rackbank.agents.daemon.logs import log
from rackbank.agents.work import Counters
from rackbank.agents.work.by_cgroups import CgroupEnforcer, Counts
from rackbank.banking.adoption.cgroups import name_of
from rackbank.banking.adoption.loads import Load, reading_of
from rackbank.banking.adoption.matching import adopts
from rackbank.banking.adoption.steering import Orders
from rackbank.banking.adoption.turns import QUEUED_WAITING, Turns
from rackbank.banking.node.measuring import Measurement, Reading, combined
from rackbank.banking.node.rule import Controls
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.topology.text.inputs import RackbankError

NOTICED_CPUS = 0.01
"""Unmanaged work that uses less isn't named."""
NOTICED_PART = 0.1
"""While the policy adopts nothing, cgroups are read only once unmanaged work takes this much."""
WATCHED_PERIODS = 20
EXACT_PERIODS = 3
"""After a new policy or mode, for as long as its tickets take to arrive."""

Outcome = TypeVar("Outcome")


class Adopter:
    def __init__(self, own: CgroupEnforcer, subtree: Subtree, shelf: Shelf) -> None:
        self._own, self._subtree, self._shelf = own, subtree, shelf
        self._root = os.open(subtree.surveyor.root.cpu, os.O_RDONLY)
        self.cpus = own.cpus
        self._latest = Measurement(own.cpus, {})
        """Of rackbank's own cgroups."""
        self._orders = Orders()
        self._turns = Turns()
        self._has_classes = self._is_steering = False
        self._chores: dict[str, Callable[[], object]] = {}
        self._has_chores = trio.Event()
        self._watched_periods = self._exact_periods = 0
        self._signed = self._stamps()
        self._told: set[str] = set()
        if adopts(shelf.policy):
            self._attempt(self._refresh)  # So that the first report is already right.

    def measure(self) -> Measurement:
        is_watching = self._watched_periods > 0 or adopts(self._shelf.policy)
        units = self._subtree.measure() if is_watching else {}
        loads = {name: [e.meter.load for e in each] for name, each in units.items() if name}
        own = self._latest = self._own.measure([_counts(each) for each in loads.values()])
        readings, orders = dict(own.readings), self._orders
        for name, each in loads.items():
            beside = readings.get(name, Reading(0.0, 0.0))
            reading = combined(beside, reading_of(each, own.capacity), own.capacity)
            waiting = max(beside.waiting, *(load.waiting for load in each))
            readings[name] = replace(reading, skew=orders.skew.get(name, 1.0), waiting=waiting)
        queued = {n: sum(e.waiting > QUEUED_WAITING for e in each) for n, each in loads.items()}
        readings = self._turns.evened(readings, orders.expected, queued, self._own.elapsed_s)
        self._has_classes = bool(loads)
        is_crowded = own.capacity < (1 - NOTICED_PART) * self.cpus
        self._watched_periods = WATCHED_PERIODS if is_crowded else self._watched_periods - 1
        if is_watching or is_crowded:
            self._ask("refresh", self._refresh)
        return Measurement(own.capacity, readings, _unmanaged(units.get(None, [])))

    def counters(self) -> dict[str, Counters]:
        counters, policy = self._own.counters(), self._shelf.policy
        return (
            counters | {"adopted": self._subtree.counters(policy)} if adopts(policy) else counters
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
        self._orders = Orders()
        if self._subtree.may_have_written():
            self._ask("write", self._subtree.let_go)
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

    def _attempt(self, chore: Callable[[], Outcome]) -> Outcome | None:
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
        if not take_lock(self._root):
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
        return self._shelf.stamp_of("policy"), self._shelf.stamp_of("mode")


def _counts(loads: list[Load]) -> Counts:
    return Counts(
        sum(each.usage for each in loads),
        max(each.waiting for each in loads),
        sum(each.throttled for each in loads),
    )


def _unmanaged(units: list[MeteredUnit]) -> dict[str, float]:
    usage: defaultdict[str, float] = defaultdict(float)
    for metered in units:
        if metered.meter.load.usage >= NOTICED_CPUS:
            usage[name_of(metered.unit.path)] += metered.meter.load.usage
    return dict(usage)
