"""Budgets: what the policy gives each class, given the cluster's capacity and the classes' demand.

Among siblings, budget = share × level, raised to `min`. The level is the one at which the siblings'
demands just absorb their parent's budget, so what a class can't use goes to its siblings first. A
`max` limits a class's demand and never its budget; otherwise a cap that doesn't bind would cost the
class CPU. What a class's pods request is a floor that comes before any `min`, and lifts any `max`.

Once a period, the root turns these budgets into tickets (see `root`). Each node uses the same
arithmetic, through `node_shares`, for its plain weights and floors.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from rackbank.banking.water_filling import water_level
from rackbank.policy.classes import TOP, Policy, ServiceClass, parent_of

BUDGET_MIN = 1e-20
"""Nested shares of 0 multiply, and a ticket must stay above 0 as a 32-bit float."""
NO_REQUESTS: Mapping[str, float] = {}


@dataclass(frozen=True, slots=True)
class Entitlement:
    """What the policy gives one class at the present capacity and demand, in CPUs."""

    demand: float
    """The class's demand, limited by its own `max` and by every `max` beneath and above it."""
    floor: float
    """The class's `min`, scaled down if the siblings' floors exceed their parent's budget."""
    budget: float
    """The class's claim on the cluster. It exceeds the capacity when others leave much unused."""

    @property
    def target(self) -> float:
        return min(self.demand, self.budget)


def entitlements(
    policy: Policy,
    capacity: float,
    demand: Mapping[str, float],
    requests: Mapping[str, float] = NO_REQUESTS,
) -> dict[str, Entitlement]:
    """Every class's entitlement. The tables are by leaf, and a leaf without `demand` is idle."""
    requested = policy.roll_up(requests) if requests else NO_REQUESTS
    wanted = capped_demand(policy, capacity, demand, requested)
    result = {TOP: Entitlement(math.inf, 0.0, capacity)}
    for parent in (TOP, *policy.classes):
        if children := policy.children.get(parent):
            if sum(wanted[name] for name in children) > (limit := result[parent].demand):
                within = divide_budget(policy, parent, limit, capacity, wanted, requested)
                wanted |= {name: each.target for name, each in within.items()}
            budget = result[parent].budget
            result |= divide_budget(policy, parent, budget, capacity, wanted, requested)
    return {name: result[name] for name in policy.classes}


def capped_demand(
    policy: Policy,
    capacity: float,
    demand: Mapping[str, float],
    requested: Mapping[str, float] = NO_REQUESTS,
) -> dict[str, float]:
    """Every class's demand: the sum of its children's, limited to its `max` and to the capacity."""
    wanted = dict.fromkeys((TOP, *policy.classes), 0.0)
    for name, each in reversed(policy.classes.items()):
        own = demand.get(name, 0.0) if name in policy.leaves else wanted[name]
        wanted[name] = min(own, max(each.cap(capacity), requested.get(name, 0.0)), capacity)
        wanted[parent_of(name)] += wanted[name]
    return wanted


def divide_budget(
    policy: Policy,
    parent: str,
    budget: float,
    capacity: float,
    wanted: Mapping[str, float],
    requested: Mapping[str, float] = NO_REQUESTS,
) -> dict[str, Entitlement]:
    """Divides a parent's budget among its children."""
    names, shares = policy.children[parent], policy.relative_share
    least = {name: requested.get(name, 0.0) for name in names}
    floors = {name: max(policy.classes[name].floor(capacity), least[name]) for name in names}
    if sum(min(floors[name], wanted[name]) for name in names) > budget:
        shrink = water_level(budget, [(floors[n], least[n], wanted[n]) for n in names])
        floors = {name: max(cpus * (shrink or 0.0), least[name]) for name, cpus in floors.items()}
    level = water_level(budget, [(shares[name], floors[name], wanted[name]) for name in names])
    if level is None:  # There is enough for all, so take a level that meets every demand.
        level = max([budget, *(wanted[n] / shares[n] for n in names if wanted[n] > floors[n])])
    budgets = {name: max(shares[name] * level, floors[name], BUDGET_MIN) for name in names}
    return {name: Entitlement(wanted[name], floors[name], budgets[name]) for name in names}


class NodeShare(NamedTuple):
    """What a leaf class may count on at any node, as parts of that node."""

    fraction: float
    """The class's part of the cluster when every class is busy, which is its plain weight."""
    node_min: float
    """The part that the class keeps under any weights. By default, half of its fraction."""


def node_shares(policy: Policy, capacity: float) -> dict[str, NodeShare]:
    """Each leaf's fraction and `node_min`, in a cluster of this capacity.

    Pass 0 while the capacity is unknown. Any `min` or `max` that is stated in CPUs is then ignored.
    """
    # Every node calls this each period, and the capacity varies a little. Rounding it to three
    # digits keeps the cache useful.
    return _node_shares(policy, float(f"{capacity:.3g}"))


def with_requests(
    shares: Mapping[str, NodeShare],
    requests: Mapping[str, float],
    capacity: float,
    active: Iterable[str],
) -> Mapping[str, NodeShare]:
    """One node's shares, with each `node_min` raised to what the class's pods request there.

    The other `active` classes' shrink if they no longer fit.
    """
    if not (requests and capacity):
        return shares
    mins = {name: shares[name].node_min for name in active if name in shares}
    least = {name: requests.get(name, 0.0) / capacity for name in mins}
    shrink = water_level(1.0, [(part, least[n], max(part, least[n])) for n, part in mins.items()])
    kept = {
        n: max(part * (1.0 if shrink is None else shrink), least[n]) for n, part in mins.items()
    }
    return {**shares, **{n: NodeShare(shares[n].fraction, part) for n, part in kept.items()}}


@lru_cache(maxsize=16)
def _node_shares(policy: Policy, capacity: float) -> dict[str, NodeShare]:
    if capacity and not any(map(_states_cpus, policy.classes.values())):
        return _node_shares(policy, 0.0)  # The same at any capacity, and likelier to be cached.
    if capacity < 1e-6:
        capacity, policy = 1.0, policy.with_classes(map(_without_cpus, policy.classes.values()))
    busy = entitlements(policy, capacity, dict.fromkeys(policy.leaves, math.inf))
    fraction = {name: each.target / capacity for name, each in busy.items()}
    promised, shares = policy.node_mins(), policy.relative_share
    # A parent's node_min, beyond what its children state, goes to them by their shares.
    stated: dict[str, float | None] = {TOP: None}
    for parent in (TOP, *policy.classes):
        children = policy.children.get(parent, [])
        spare = max(0.0, (stated[parent] or 0.0) - sum(promised[name] for name in children))
        inheriting = {name for name in children if policy.classes[name].node_min is None}
        inheriting_part = math.fsum(shares[name] for name in inheriting)
        for name in children:
            if name not in inheriting:
                stated[name] = promised[name]
            elif stated[parent] is None:
                stated[name] = None
            else:
                stated[name] = promised[name] + spare * shares[name] / inheriting_part
    defaults = {leaf: fraction[leaf] / 2 for leaf in policy.leaves if stated[leaf] is None}
    room = max(0.0, 1 - sum(stated[leaf] or 0.0 for leaf in policy.leaves))
    shrink = min(1.0, room / (sum(defaults.values()) or 1.0))
    return {
        leaf: NodeShare(fraction[leaf], stated[leaf] or defaults.get(leaf, 0.0) * shrink)
        for leaf in policy.leaves
    }


def _states_cpus(each: ServiceClass) -> bool:
    return any(amount and not amount.relative for amount in (each.min, each.max))


def _without_cpus(each: ServiceClass) -> ServiceClass:
    """The class without any `min` or `max` that is stated in CPUs."""
    low, high = (amount if amount and amount.relative else None for amount in (each.min, each.max))
    return replace(each, min=low, max=high)
