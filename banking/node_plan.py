"""A node's plan: what it asks for each class, and how it divides its CPUs once the grant has come.

A grant gives each class tickets and an offset. The node finds the *level*, in CPUs per ticket, at
which its CPUs are just used up when each class is planned

    offset + tickets × level

CPUs, within the class's floor and demand. Shares are right when no class could move to a node with
a higher level. The offsets make tickets count only for *changes*: a class that is short by two CPUs
gains those two on its nodes in proportion to its tickets there, whatever it uses there now. So the
node asks for many tickets where a class can move, and for few where it can't.

This is a step of the alternating direction method of multipliers (ADMM) for weighted max-min
fairness, with Nesterov's momentum. The constants were tuned on other seeds than the benchmarks'.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rackbank.banking.measure import ClassReading
from rackbank.banking.quotas import LEVEL_OF_NO_COST, QuotaLine, cost_of
from rackbank.banking.water_filling import clamp, water_level

ASK_MARGIN = 0.5
"""The paper's k: the part of a node that a class asks for beyond its usage, where it can move."""
BOUND_ASK = 0.18
"""The part of that ask that is left where the class is at a *bound*: its floor or its demand."""
BOUND_WITHIN = 0.02
"""A class that is within this part of a bound counts as being at it."""
GAP_DISCOUNT = 60.0
"""How fast the ask falls further with the class's `gap`."""
GAP_PER_COST = 1.5
"""Converts a difference of cost to a gap, for a class that its quota decides."""

MOMENTUM, QUOTA_MOMENTUM = 0.57, 0.35
"""The part of a class's step that carries into its next. A class with a quota swings sooner."""
PERSISTENT_MOMENTUM = 0.31
"""The further part, of the step and of the momentum before it, if steps don't shrink."""
PLAN_TRUST = 0.6
"""Under steady load, a step starts this far from the usage towards the last plan. The difference is
then noise, or the kernel's error, and to follow it would send classes wandering among nodes."""
PLAN_TOLERANCE = 0.1
"""If usage misses the plan by more than this part, the load has changed, and the plan is void."""
ROUNDING = 3e-4
"""The part of a node by which integer weights may miss the plan."""
WEIGHT_HEADROOM = 2.0
"""A class that can't use all of its weight keeps at most this multiple of what it can use. The
kernel's weights are integers, so a larger one would make the others coarser."""
_BISECTIONS = 14


class Ask(NamedTuple):
    """What a node reports for one class, beside its usage and demand."""

    start: float
    """The CPUs from which the next step starts: the usage, plus the momentum."""
    demand: float
    tickets: float
    momentum: float
    plan: "ClassPlan | None"
    """The last plan, if the measured usage matched it."""


@dataclass(slots=True)
class ClassPlan:
    """The node's plan for one class."""

    cpus: float
    weight: float
    """In CPUs. It exceeds `cpus` where its demand or its quota limits the class."""
    quota: float | None
    level: float
    """The level that would give the class `cpus` without its bounds. Otherwise the node's own."""
    cost: float
    """The same for its quota's cost."""
    gap: float
    """How far the level must change to move the class off its bound, from 0 to 1."""
    step: float
    """The CPUs by which this plan moved the class."""
    momentum: float
    """The CPUs to add to the class's usage for the next step."""
    steps: int
    """How many plans in a row the measured usage has matched."""


class Bid(NamedTuple):
    """The inputs to one class's plan: its ask, its part of the grant, and its bounds, in CPUs."""

    ask: Ask
    tickets: float
    offset: float
    floor: float
    demand: float
    quota: QuotaLine | None
    written_ratio: float = 1.0
    """As `ClassReading.dead_band_ratio`."""
    may_want_more: bool = False
    """Whether the demand may be too low, as when work began in the middle of the period."""


def ask_for(
    reading: ClassReading,
    plan: ClassPlan | None,
    floor: float,
    capacity: float,
    *,
    is_steady: bool = False,
) -> Ask:
    """A class's ask, given the plan under which it was measured, and whether the load is steady."""
    usage, demand, rounding = reading.usage, reading.demand, ROUNDING * capacity
    if plan:
        expected = plan.cpus * reading.dead_band_ratio
        tolerance = PLAN_TOLERANCE * max(usage, plan.cpus) + rounding
        if plan.quota is not None and reading.throttled:
            # Use under a small quota comes in lumps.
            usage = min(clamp(usage, plan.cpus, plan.quota), demand)
        elif is_steady and (reading.needy or abs(usage - expected) <= 2 * tolerance):
            usage += PLAN_TRUST * (expected - usage)
        plan = plan if abs(usage - expected) <= tolerance else None
    if not reading.needy:
        demand = usage  # It had all that it wanted, and usage is the more exact figure.
    start = clamp(usage + (plan.momentum if plan else 0.0), min(floor, usage), demand)
    tickets = start + ASK_MARGIN * capacity
    can_grow = start < (1 - BOUND_WITHIN) * demand
    if not (can_grow and start > (1 + BOUND_WITHIN) * floor + rounding):
        tickets *= BOUND_ASK / (1 + GAP_DISCOUNT * (plan.gap if plan else 0.0) ** 2)
    return Ask(start, demand, tickets, start - usage, plan)


def plan_node(bids: Mapping[str, Bid], capacity: float) -> dict[str, ClassPlan]:
    """Divides a node's CPUs among its active classes."""
    level = _node_level(list(bids.values()), capacity)
    plans = {name: _plan_class(bid, level) for name, bid in bids.items()}
    if level == math.inf:
        # No weight matters yet. If demand grows, the classes that are furthest behind come first.
        parts = {n: plan.cpus / plan.level if plan.level else 0.0 for n, plan in plans.items()}
        scale = capacity / (sum(parts.values()) or 1.0)
        for name, plan in plans.items():
            plan.weight = scale * parts[name]
    return plans


def plan_quota(bid: Bid) -> ClassPlan:
    """The plan of a class with a quota, on a node that keeps plain weights and so has no cost."""
    assert bid.quota
    quota, cost = bid.quota.cpus, bid.quota.mean_cost
    return ClassPlan(min(quota, bid.demand), 0.0, quota, 1.0, cost, 0.0, 0.0, 0.0, 1)


def _node_level(bids: list[Bid], capacity: float) -> float:
    """The level at which the classes take the whole node. Infinite if they leave some idle."""
    lines = []
    for bid in bids:
        most = min(bid.demand, bid.quota.at(0.0)) if bid.quota else bid.demand
        lines.append((bid.tickets, bid.floor - bid.offset, most - bid.offset))
    level = water_level(capacity - sum([bid.offset for bid in bids]), lines)
    if level is None:
        return math.inf
    if level >= LEVEL_OF_NO_COST or not any(bid.quota and bid.quota.slope for bid in bids):
        return level
    # Quotas fall as the cost rises, and not in a straight line, which leaves more for the others.
    # The more tickets there are, the lower the level can be: budgets have no upper bound.
    least = 1e-6 / max(1.0, *[bid.tickets / (capacity or 1.0) for bid in bids])
    low, high = math.log(max(level, least)), math.log(LEVEL_OF_NO_COST)
    for _ in range(_BISECTIONS):
        level = math.exp(middle := (low + high) / 2)
        cost = cost_of(level)
        is_full = sum([_planned_cpus(bid, level, cost) for bid in bids]) >= capacity
        low, high = (low, middle) if is_full else (middle, high)
    return level


def _planned_cpus(bid: Bid, level: float, cost: float) -> float:
    cpus = bid.offset + bid.tickets * level if bid.tickets else bid.offset
    cpus = min(max(cpus, bid.floor), bid.demand)
    return min(cpus, bid.quota.at(cost)) if bid.quota else cpus


def _plan_class(bid: Bid, level: float) -> ClassPlan:
    ask, cost = bid.ask, cost_of(level)
    cpus = weight = _planned_cpus(bid, level, cost)
    own_level, unbounded, step = 0.0, bid.offset, cpus * bid.written_ratio - ask.start
    if bid.tickets:
        unbounded += bid.tickets * level
        at_start = max(0.0, ask.start - bid.offset) / bid.tickets
        own_level = clamp((cpus - bid.offset) / bid.tickets, *sorted((at_start, level)))
    gap = 1.0 if level == math.inf else abs(level - own_level) / (level + own_level or 1.0)
    if unbounded > cpus:
        weight = cpus * min(level / own_level if own_level else math.inf, WEIGHT_HEADROOM)
        weight = max(weight, unbounded) if bid.may_want_more else weight

    quota, own_cost = None, cost
    if line := bid.quota:
        quota = line.at(cost)
        if cpus >= bid.demand or cpus <= bid.floor:
            own_cost = line.cost_for(cpus, cost)
        if line.unbounded_at(cost) < unbounded:  # The tickets don't decide.
            # A rise that the class can't use is no step back.
            step = cpus - min(line.cpus, bid.demand)
            gap = min(1.0, GAP_PER_COST * abs(cost - own_cost))
    momentum, steps = _momentum(ask, step, has_quota=bool(line)), ask.plan.steps if ask.plan else 0
    return ClassPlan(cpus, weight, quota, own_level, own_cost, gap, step, momentum, steps + 1)


def _momentum(ask: Ask, step: float, *, has_quota: bool) -> float:
    # The first step after a change of load is mostly a correction, which must not be repeated.
    if not (before := ask.plan):
        return 0.0
    momentum = (QUOTA_MOMENTUM if has_quota else MOMENTUM) * step
    if before.steps == 1:
        return momentum / 2
    persistence = clamp(step / before.step, 0.0, 1.0) if before.step else 0.0
    return momentum + PERSISTENT_MOMENTUM * persistence * (step + ask.momentum)
