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
HELD_ASK = 0.25
"""The part of that ask that is left where the class is at its floor or its demand."""
HELD_FIRMNESS = 30.0
"""How fast that part falls with the change of level that it would take to move the class."""
HELD_WITHIN = 0.02
"""A class that is within this part of its floor or its demand counts as being there."""

MOMENTUM_GAIN, MOMENTUM_CARRY = 0.9, 0.5
"""The parts of a class's last step, and of its last push, that make up its next push."""
QUOTA_HELD, QUOTA_MOMENTUM = 0.75, 0.3
SURPRISE = 0.2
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
    """The CPUs from which the next step starts: the usage, plus the push."""
    tickets: float
    push: float = 0.0
    level: float | None = None
    """As in `ClassPlan`. None if the last plan no longer holds."""
    cost: float | None = None
    steps: int = 0


@dataclass(slots=True)
class ClassPlan:
    """The node's plan for one class."""

    cpus: float
    weight: float
    """In CPUs. It exceeds `cpus` where demand or a quota holds the class, and not its weight."""
    quota: float | None
    level: float
    """The level that would give the class `cpus` if nothing held it. Otherwise the node's own."""
    cost: float
    """The same for its quota's cost."""
    held: float
    """How firmly its floor or demand holds the class, from 0 to 1."""
    push: float
    steps: int
    """How many plans in a row have held."""


class Bid(NamedTuple):
    """All that decides one class's plan. Amounts are CPUs."""

    ask: Ask
    tickets: float
    offset: float
    floor: float
    demand: float
    quota: QuotaLine | None
    written_ratio: float = 1.0
    """As `ClassReading.dead_band_ratio`."""


def ask_for(reading: ClassReading, plan: ClassPlan | None, floor: float, capacity: float) -> Ask:
    """A class's ask, given the plan under which it was measured."""
    usage = reading.usage
    if plan and plan.quota is not None and reading.throttled:
        usage = min(plan.quota, reading.demand)  # Use under a small quota comes in lumps.
    rounding = ROUNDING * capacity
    if plan:
        missed = abs(usage - plan.cpus * reading.dead_band_ratio)
        plan = plan if missed <= SURPRISE * max(usage, plan.cpus) + rounding else None
    start = clamp(usage + (plan.push if plan else 0.0), min(floor, usage), reading.demand)
    tickets = start + ASK_MARGIN * capacity
    can_grow = start < (1 - HELD_WITHIN) * reading.demand and (reading.needy or start < usage)
    if not (can_grow and start > (1 + HELD_WITHIN) * floor + rounding):
        tickets *= HELD_ASK / (1 + HELD_FIRMNESS * (plan.held if plan else 0.0) ** 2)
    if plan is None:
        return Ask(start, tickets)
    return Ask(start, tickets, start - usage, plan.level, plan.cost, plan.steps)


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
    return ClassPlan(min(quota, bid.demand), 0.0, quota, 1.0, cost, 0.0, 0.0, 0)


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
    low, high = math.log(max(level, 1e-6)), math.log(LEVEL_OF_NO_COST)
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
    held = 1.0 if level == math.inf else abs(level - own_level) / (level + own_level or 1.0)
    if unbounded > cpus:
        weight = cpus * min(level / own_level if own_level else math.inf, WEIGHT_HEADROOM)

    quota, own_cost = None, cost
    if line := bid.quota:
        quota = line.at(cost)
        if cpus >= bid.demand or cpus <= bid.floor:
            own_cost = line.cost_for(cpus, cost)
        if line.unbounded_at(cost) < unbounded:  # The quota decides, and the tickets don't.
            step, held = cpus - line.cpus, min(1.0, QUOTA_HELD * abs(cost - own_cost))

    # The first step after a change of load is mostly a correction, which must not be repeated.
    push = (MOMENTUM_GAIN * step + MOMENTUM_CARRY * ask.push) * min(ask.steps / 2, 1.0)
    push *= QUOTA_MOMENTUM if line else 1.0
    return ClassPlan(cpus, weight, quota, own_level, own_cost, held, push, ask.steps + 1)
