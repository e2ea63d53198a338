"""Reuses a `WritePlan` for a few periods, which saves CPU on a node with many adopted cgroups.

Planning takes time for every unit that has a weight, idle or not. Under steady load its result is
nearly always to write nothing, since the dead band allows about one write in four periods.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from rackbank.banking.adoption.dead_band import OWN_DUE_TOLERANCE, PRESSING, TOLERANCE
from rackbank.banking.adoption.planner import LIGHT_CPUS, WritePlan, WritePlanner
from rackbank.banking.adoption.units import CgroupState, UnitDemand, with_ancestors
from rackbank.banking.water_filling import clamp, water_fill
from rackbank.banking.weights import Controls

UNITS_MIN = 24
"""Fewer units are planned in every period, which costs little."""
REUSES_MAX = 3
LOAD_BAND = 0.15
"""The part by which the capacity, or a unit's demand or threads, may change under one plan."""


@dataclass(slots=True)
class _Basis:
    """A plan that may be reused, with the inputs from which it was made."""

    plan: WritePlan
    controls: Controls
    capacity: float
    work: Sequence[UnitDemand]
    shared: Collection[str]
    states: dict[str, CgroupState]
    """As they are once the plan's writes have been made."""
    reuses_left: int = REUSES_MAX


class ReusingPlanner(WritePlanner):
    """A `WritePlanner` that plans afresh only every few periods, or when something has changed.

    Binding quotas and pods are planned in every period, as both are corrected over time.
    """

    _basis: _Basis | None = None

    def plan(
        self,
        now: float,
        controls: Controls,
        capacity: float,
        work: Sequence[UnitDemand],
        states: Mapping[str, CgroupState],
        *,
        exactly: bool = False,
        shared: Collection[str] = (),
    ) -> WritePlan:
        basis = self._basis
        if (
            basis
            and basis.reuses_left
            and not (exactly or controls.quotas)
            and shared == basis.shared
            and _has_same_rules(basis.controls, controls)
            and _has_same_load(basis, capacity, work)
            and all(states.get(path) == each for path, each in basis.states.items())
            and (plan := _reused(basis, controls.weights))
        ):
            basis.reuses_left -= 1
            return plan
        self._basis = None
        plan = super().plan(now, controls, capacity, work, states, exactly=exactly, shared=shared)
        is_settled = not (exactly or controls.quotas or self._limiter.holds_pressing())
        if is_settled and len(work) >= UNITS_MIN and all(e.request is None for e in work):
            after = {p: _after(plan, p, states[p]) for p in with_ancestors(work) & states.keys()}
            self._basis = _Basis(plan, controls, capacity, work, shared, after)
        return plan


def _after(plan: WritePlan, path: str, state: CgroupState) -> CgroupState:
    weight, quota = plan.weights.get(path, state.weight), plan.quotas.get(path, state.quota)
    return CgroupState(state.original_weight, state.original_quota, weight, quota)


def _has_same_rules(before: Controls, now: Controls) -> bool:
    return (
        bool(before.threads) == bool(now.threads)
        and before.weights.keys() == now.weights.keys()
        and before.ceilings.keys() == now.ceilings.keys()
        and all(
            math.isclose(cpus, now.ceilings[name], rel_tol=OWN_DUE_TOLERANCE)
            for name, cpus in before.ceilings.items()
        )
    )


def _has_same_load(basis: _Basis, capacity: float, work: Sequence[UnitDemand]) -> bool:
    def is_close(one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=LOAD_BAND, abs_tol=LIGHT_CPUS)

    def is_same(before: UnitDemand, now: UnitDemand) -> bool:
        return (
            (before.path, before.service_class) == (now.path, now.service_class)
            and is_close(before.demand, now.demand)
            and not (now.is_instance and before.demand < LIGHT_CPUS <= now.demand)
            and is_close(max(1.0, before.runnable), max(1.0, now.runnable))
            and (now.service_class is not None or is_close(before.usage, now.usage))
        )

    return (
        len(work) == len(basis.work)
        and is_close(capacity, basis.capacity)
        and all(old is new or is_same(old, new) for old, new in zip(basis.work, work, strict=True))
    )


def _reused(basis: _Basis, weights: Mapping[str, float]) -> WritePlan | None:
    """The plan without its writes, unless these weights have moved a class's due too far."""
    plan, demands, instances = basis.plan, defaultdict[str | None, float](float), set()
    for each in basis.work:
        demands[each.service_class] += each.demand
        if each.is_instance:
            instances.add(each.service_class)
    dues = water_fill(sum(plan.due.values()), [(weights[n], 0.0, demands[n]) for n in plan.due])
    ratios = {}
    for (name, before), due in zip(plan.due.items(), dues, strict=True):
        own = PRESSING * OWN_DUE_TOLERANCE * before if name in instances else math.inf
        is_satisfied = min(before, due) >= demands[name] * 0.999
        if not is_satisfied and abs(due - before) > min(TOLERANCE * basis.capacity, own):
            return None
        if due:
            ratios[name] = clamp(plan.expected[name] / due, 0.25, 4.0)
    return replace(plan, weights={}, quotas={}, dead_band_ratios=ratios, is_reused=True)
