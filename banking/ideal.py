"""The ideal allocation, against which simulations and benchmarks measure error.

Nothing that enforces shares uses it. It is the weighted max-min fair allocation, with budgets as
weights, that placement and `node_min` allow. On each node a class has `reserved = min(demand,
node_min)`, so a set S of classes can have at most

    Σ over nodes of min(capacity − reserved for the others, demand of S)

A class's total is also at most its `max`. A class with a `min` first gets as much of the `min` as
it can, and progressive filling goes on from there.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from rackbank.banking.budgets import entitlements, node_shares
from rackbank.banking.water_filling import water_level
from rackbank.policy.classes import Policy, ancestry

NodeDemand = tuple[float, Mapping[str, float]]
"""A node's capacity, and each leaf's demand there."""

_Bound = tuple[list[str], float]
"""Some leaves, and the most CPUs that they may have together."""


@dataclass(frozen=True, slots=True)
class PlacementLimits:
    """The limits that placement sets on any allocation. Identical nodes form one group."""

    reserved: dict[str, float]
    """By class: the CPUs that `node_min` reserves for it, over the cluster."""
    room: list[float]
    """By group of nodes: the CPUs that are not reserved."""
    wanted: dict[str, list[float]]
    """By class and group of nodes: the demand beyond what is reserved."""

    def max_cpus(self, names: list[str]) -> float:
        """The most CPUs that these classes can have together."""
        wanted = map(sum, zip(*(self.wanted[name] for name in names), strict=True))
        return math.fsum([*map(min, self.room, wanted), *(self.reserved[name] for name in names)])


OverfullSetFinder = Callable[[Mapping[str, float]], list[str]]
"""Given an allocation, finds the set of classes that most exceeds its limit; empty if none does."""


def try_every_set(placement: PlacementLimits) -> OverfullSetFinder:
    """Finds overfull sets by brute force. The work doubles with each busy class, so beyond about
    ten classes use a minimum-cut solver."""
    names = list(placement.reserved)
    sets = [[*s] for size in range(len(names)) for s in itertools.combinations(names, size + 1)]
    bounds = [(each, placement.max_cpus(each)) for each in sets]

    def overfull(allocation: Mapping[str, float]) -> list[str]:
        excess, worst = max((sum(map(allocation.__getitem__, s)) - limit, s) for s, limit in bounds)
        return worst if excess > 0 else []

    return overfull


def ideal_allocation(
    policy: Policy,
    nodes: Iterable[NodeDemand],
    make_finder: Callable[[PlacementLimits], OverfullSetFinder] = try_every_set,
) -> dict[str, float]:
    """The CPUs that each leaf should have."""
    node_counts = Counter(
        (cpus, tuple([(name, min(want, cpus)) for name, want in demand.items() if want > 0]))
        for cpus, demand in nodes
        if cpus > 0
    )
    groups = [
        (count * cpus, {name: count * wanted for name, wanted in demand})
        for (cpus, demand), count in node_counts.items()
    ]
    capacity = math.fsum(cpus for cpus, _ in groups)
    demand = {leaf: math.fsum(each.get(leaf, 0.0) for _, each in groups) for leaf in policy.leaves}
    leaves_under: dict[str, list[str]] = {}
    for leaf in filter(demand.__getitem__, policy.leaves):
        for name in reversed([*ancestry(leaf)]):
            leaves_under.setdefault(name, []).append(leaf)
    caps = [
        (leaves, policy.classes[name].cap(capacity))
        for name, leaves in leaves_under.items()
        if policy.classes[name].max
    ]
    active = [name for name in leaves_under if name in policy.leaves]
    present = policy.written.with_instances(active).with_factors(policy.factors)
    placement = _placement_limits(
        present if policy.templates else policy, active, groups, caps, capacity
    )
    filling = _ProgressiveFilling(placement, make_finder(placement))

    entitled = entitlements(policy, capacity, demand)
    budgets = {leaf: entitled[leaf].budget for leaf in active}
    # Floors come first, the deepest first, as meeting a child's helps to meet its parent's.
    for depth in sorted({name.count("/") for name in leaves_under}, reverse=True):
        weights: dict[str, float] = {}
        floors = []
        for name, leaves in leaves_under.items():
            if name.count("/") == depth and (floor := entitled[name].floor) > 1e-12:
                total = sum(budgets[leaf] for leaf in leaves)
                weights |= {leaf: floor * budgets[leaf] / total for leaf in leaves}
                floors.append((leaves, floor))
        filling.rise(weights, caps + floors)
    filling.rise(budgets, caps)
    return {leaf: filling.allocation.get(leaf, 0.0) for leaf in policy.leaves}


def _placement_limits(
    policy: Policy,
    active: list[str],
    groups: list[tuple[float, dict[str, float]]],
    caps: list[_Bound],
    capacity: float,
) -> PlacementLimits:
    shares = node_shares(policy, capacity)
    reserved = {
        name: [min(demand.get(name, 0.0), shares[name].node_min * cpus) for cpus, demand in groups]
        for name in active
    }
    for leaves, cap in reversed(caps):
        # A quota holds against any weight.
        if (total := sum(sum(reserved[leaf]) for leaf in leaves)) > cap:
            reserved |= {leaf: [cpus * cap / total for cpus in reserved[leaf]] for leaf in leaves}
    room: list[float] = []
    wanted: dict[str, list[float]] = {name: [] for name in active}
    for index, (cpus, demand) in enumerate(groups):
        room.append(max(0.0, cpus - sum(reserved[name][index] for name in active)))
        for name in active:
            wanted[name].append(demand.get(name, 0.0) - reserved[name][index])
    return PlacementLimits({name: math.fsum(reserved[name]) for name in active}, room, wanted)


class _ProgressiveFilling:
    """An allocation under construction by progressive filling. It starts from what is reserved."""

    def __init__(self, placement: PlacementLimits, overfull: OverfullSetFinder) -> None:
        self._placement, self._overfull = placement, overfull
        self.allocation = dict(placement.reserved)

    def rise(self, weights: Mapping[str, float], bounds: list[_Bound]) -> None:
        """Raises the classes together by their weights, and stops each at its first bound."""
        rising, everyone = dict(weights), list(self.allocation)
        sets = [*([name] for name in rising), everyone] if rising else []
        bounds = [*bounds, *((names, self._placement.max_cpus(names)) for names in sets)]
        while rising:
            level, stopped = min(
                (self._level(rising, names, limit), names)
                for names, limit in bounds
                if not rising.keys().isdisjoint(names)
            )
            # Newton's method: each set that is overfull at this level gives a lower one.
            while not rising.keys().isdisjoint(names := self._overfull(self._at(rising, level))):
                lower = self._level(rising, names, self._placement.max_cpus(names))
                if lower >= level:
                    break
                level, stopped = lower, names
            self.allocation = self._at(rising, level)
            rising = {name: weight for name, weight in rising.items() if name not in stopped}

    def _level(self, rising: Mapping[str, float], names: list[str], limit: float) -> float:
        bids = [(rising.get(name, 0.0), self.allocation[name], math.inf) for name in names]
        return water_level(limit, bids) or 0.0

    def _at(self, rising: Mapping[str, float], level: float) -> dict[str, float]:
        return {n: max(cpus, rising.get(n, 0.0) * level) for n, cpus in self.allocation.items()}
