"""Plans the quotas and ceilings by which a class's units (adopted cgroups) follow its `max`.

A ceiling goes on every unit undivided. A quota is water-filled among the units, and set only on
those that want more than their part. The others keep a ceiling, so that a login starts at full
speed, and nothing is set aside for units that may never use it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rackbank.banking import bandwidth
from rackbank.banking.adoption import dead_band
from rackbank.banking.adoption.dead_band import CgroupSetting, Urgency, WriteLimiter
from rackbank.banking.adoption.units import REQUEST_MARGIN, CgroupState, UnitDemand
from rackbank.banking.bandwidth import CEILING_BAND, Bandwidth, QuotaDrift
from rackbank.banking.water_filling import water_level
from rackbank.banking.weights import QUOTA_CPUS_MIN, Controls

QUOTA_TOLERANCE = 0.01
"""The part of a class's quota that it may be off by, where that is less than `TOLERANCE`."""
LIGHT_PART = 0.25
HOLD_S = 10.0
"""A unit keeps its quota until it has wanted under `LIGHT_PART` of it for this long. Otherwise work
that comes in bursts would start each one under a ceiling."""
LIGHT_CEILING_BAND = 0.5, 2.0
"""Like `CEILING_BAND`, for the light units of a class whose `max` binds. They may be hundreds."""
_STEP_CPUS = 1e-5
_STEPS = round(QUOTA_CPUS_MIN / _STEP_CPUS), 10**10


@dataclass(slots=True)
class CapPlan:
    """One round's quotas and ceilings."""

    writes: dict[str, Bandwidth] = field(default_factory=dict)
    capped: set[str] = field(default_factory=set)
    """The adopted cgroups that have a quota or a ceiling after the writes."""
    quotas: dict[str, float] = field(default_factory=dict)
    """By path, the CPUs of each unit that is held to its part of a quota."""
    ceilings: dict[str, float] = field(default_factory=dict)
    """By path, the CPUs of the capped classes' other units."""


@dataclass(slots=True)
class _ClassCap:
    """The state that `CapPlanner` keeps for one capped class between rounds."""

    ceiling: float = 0.0
    """The class's whole `max`, when it last had a ceiling."""
    busy_at: dict[str, float] = field(default_factory=dict)
    """For each unit that has a quota, when it last wasn't light."""
    drift: QuotaDrift = field(default_factory=QuotaDrift)


class CapPlanner:
    """Turns a node's quotas and ceilings, which are by class, into a `CapPlan` for its units."""

    def __init__(self, cpus: float, limiter: WriteLimiter) -> None:
        self._cpus, self._limiter = cpus, limiter
        self._classes: dict[str, _ClassCap] = {}

    def plan(
        self,
        now: float,
        controls: Controls,
        work: Sequence[UnitDemand],
        states: Mapping[str, CgroupState],
        originals: Mapping[str, float],
        *,
        exactly: bool,
    ) -> CapPlan:
        """`originals` are the units' weights before adoption. A unit that isn't in `states` is one
        of rackbank's own cgroups, for which no write is planned."""
        by_class = defaultdict(list)
        for each in work:
            by_class[each.service_class].append(each)
        binding = {name: self._classes.get(name) or _ClassCap() for name in controls.quotas}
        self._classes = {n: _ClassCap(cpus) for n, cpus in controls.ceilings.items()} | binding
        plan = CapPlan()
        for name, cap in self._classes.items():
            units, quota = by_class[name], controls.quotas.get(name)
            if exactly and quota is not None:
                cap.ceiling = 0.0  # The `max` may have changed.
            quotas = {}
            if units and quota is not None and quota < self._cpus:
                parts = divide_quota(max(quota, QUOTA_CPUS_MIN), units, originals)
                parts = list(map(max, parts, map(_least, units)))
                quotas = _held(now, cap, units, parts)
                held = [each for each in units if each.path in quotas]
                plan.quotas |= quotas
                adopted = [each for each in held if self._is_lower(quotas[each.path], each, states)]
                plan.capped.update(each.path for each in adopted)
                plan.writes |= self._adjust(now, name, adopted, quotas, states, exactly)
            band = CEILING_BAND if quota is None or exactly else LIGHT_CEILING_BAND
            for unit in (each for each in units if each.path not in quotas):
                ceiling = plan.ceilings[unit.path] = max(cap.ceiling, quota or 0.0, _least(unit))
                if self._is_lower(ceiling, unit, states):
                    plan.capped.add(unit.path)
                    written = states[unit.path].quota
                    is_too_low = written and written.cpus < (unit.request or 0.0)
                    if is_too_low or not bandwidth.keeps_ceiling(written, ceiling, band):
                        plan.writes[unit.path] = Bandwidth.of_ceiling(ceiling)
        return plan

    def _is_lower(self, cpus: float, unit: UnitDemand, states: Mapping[str, CgroupState]) -> bool:
        """Whether the unit is adopted, and neither its owner nor the node holds it to as little."""
        state = states.get(unit.path)
        return state is not None and cpus < min(state.original_quota or math.inf, self._cpus)

    def _adjust(
        self,
        now: float,
        name: str,
        units: list[UnitDemand],
        quotas: Mapping[str, float],
        states: Mapping[str, CgroupState],
        exactly: bool,
    ) -> dict[str, Bandwidth]:
        """The few writes that keep the total of these units' quotas right."""
        settings, refills_s, short_cpus = [], {}, 0.0
        for unit in units:
            written, wanted = states[unit.path].quota, Bandwidth.of_quota(quotas[unit.path])
            steps = None
            if written and not bandwidth.replaces_ceiling(written, wanted):
                is_enough = written.cpus >= (unit.request or 0.0)
                steps = round(written.cpus / _STEP_CPUS) if is_enough else None
                short_cpus += min(unit.demand, wanted.cpus) - min(unit.demand, written.cpus)
            refills_s[unit.path] = (written or wanted).refill_s(min(unit.demand, self._cpus))
            wanted_steps = wanted.cpus / _STEP_CPUS
            settings.append(CgroupSetting(unit.path, "", unit.demand, wanted_steps, steps))
        tolerance = min(dead_band.TOLERANCE * self._cpus, QUOTA_TOLERANCE * sum(quotas.values()))
        adjustment = dead_band.adjustment_for(
            settings, lambda _: _STEP_CPUS, _STEPS, tolerance, exactly
        )
        drift = self._classes[name].drift
        refill_s = sum(refills_s[path] for path in adjustment.values or refills_s)
        is_forced = exactly or any(each.value is None for each in settings)
        is_due = drift.is_worth_writing(now, short_cpus, refill_s)
        if not (is_forced or is_due or adjustment.urgency == Urgency.OPTIONAL):
            return {}
        if values := self._limiter.allow(name, adjustment):
            drift.reset()
        least = {unit.path: _least(unit) for unit in units}
        return {p: Bandwidth.of_quota(max(n * _STEP_CPUS, least[p])) for p, n in values.items()}


def _least(unit: UnitDemand) -> float:
    """The lowest quota under which a pod still gets its request."""
    return REQUEST_MARGIN * (unit.request or 0.0)


def divide_quota(
    cpus: float, units: Sequence[UnitDemand], originals: Mapping[str, float]
) -> list[float]:
    """The most that each unit may use, so that the class uses `cpus` if it wants that much.

    The parts follow the units' original weights. They add up to more than `cpus`, since a unit that
    wants less than its part counts only for what it uses.
    """
    bids = [(originals[each.path], each.floor, each.demand) for each in units]
    if (level := water_level(cpus, bids)) is not None:
        # Demand is estimated from waiting, and so is too high for a unit that has all it wants.
        bids = [
            (weight, floor, cpus if cpus > max(level * weight, floor) else min(cpus, each.usage))
            for (weight, floor, cpus), each in zip(bids, units, strict=True)
        ]
        level = water_level(cpus, bids)
    if level is not None:
        return [min(cpus, level * weight) for weight, _, _ in bids]
    spare = cpus - sum(demand for _, _, demand in bids)
    level = max(demand / weight for weight, _, demand in bids)
    return [min(cpus, level * weight + spare) for weight, _, _ in bids]


def _held(
    now: float, cap: _ClassCap, units: Sequence[UnitDemand], parts: Sequence[float]
) -> dict[str, float]:
    """The parts of the units that are to have a quota, by path. Updates `cap.busy_at`."""
    before, cap.busy_at, quotas = cap.busy_at, {}, {}
    for unit, cpus in zip(units, parts, strict=True):
        busy_at = before.get(unit.path, -math.inf)
        if unit.demand > cpus * (LIGHT_PART if unit.path in before else 1.0):
            busy_at = now
        if now - busy_at < HOLD_S:
            cap.busy_at[unit.path], quotas[unit.path] = busy_at, cpus
    return quotas
