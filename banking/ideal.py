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
from collections import Counter, defaultdict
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
    wanted: dict[str, dict[int, float]]
    """By class, and by each group where it runs: its demand beyond what is reserved."""

    def max_cpus(self, names: list[str]) -> float:
        """The most CPUs that these classes can have together."""
        wanted: defaultdict[int, float] = defaultdict(float)
        for name in names:
            for group, cpus in self.wanted[name].items():
                wanted[group] += cpus
        fitting = (min(self.room[group], cpus) for group, cpus in wanted.items())
        return math.fsum([*fitting, *(self.reserved[name] for name in names)])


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
    """The CPUs that each leaf should have, including each instance that has demand."""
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
    demand: defaultdict[str, float] = defaultdict(float)
    for _, each in groups:
        for name, cpus in each.items():
            demand[name] += cpus
    listed = policy.leaves
    if policy.templates:  # A default `node_min` follows the instances that have work.
        present = policy.written.with_instances(demand).classes
        policy = policy.with_classes(filter(None, map(policy.find, present)))
    idle = dict.fromkeys(listed | policy.leaves, 0.0)
    leaves_under: dict[str, list[str]] = {}
    for leaf in filter(demand.__contains__, policy.leaves):
        for name in reversed([*ancestry(leaf)]):
            leaves_under.setdefault(name, []).append(leaf)
    caps = [
        (leaves, policy.classes[name].cap(capacity))
        for name, leaves in leaves_under.items()
        if policy.classes[name].max
    ]
    active = [name for name in leaves_under if name in policy.leaves]
    placement = _placement_limits(policy, active, groups, caps, capacity)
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
    return idle | filling.allocation


def _placement_limits(
    policy: Policy,
    active: list[str],
    groups: list[tuple[float, dict[str, float]]],
    caps: list[_Bound],
    capacity: float,
) -> PlacementLimits:
    shares = node_shares(policy, capacity)
    reserved: dict[str, dict[int, float]] = {name: {} for name in active}
    for group, (cpus, demand) in enumerate(groups):
        for name in filter(reserved.__contains__, demand):
            reserved[name][group] = min(demand[name], shares[name].node_min * cpus)
    for leaves, cap in reversed(caps):
        # A quota holds against any weight.
        if (total := sum(sum(reserved[leaf].values()) for leaf in leaves)) > cap:
            for leaf in leaves:
                reserved[leaf] = {n: cpus * cap / total for n, cpus in reserved[leaf].items()}
    room = [
        max(0.0, cpus - sum(reserved[name][group] for name in demand if name in reserved))
        for group, (cpus, demand) in enumerate(groups)
    ]
    wanted = {
        name: {group: groups[group][1][name] - cpus for group, cpus in each.items()}
        for name, each in reserved.items()
    }
    return PlacementLimits({n: math.fsum(reserved[n].values()) for n in active}, room, wanted)


class _ProgressiveFilling:
    """An allocation under construction by progressive filling. It starts from what is reserved."""

    def __init__(self, placement: PlacementLimits, overfull: OverfullSetFinder) -> None:
        self._placement, self._overfull = placement, overfull
        self.allocation = dict(placement.reserved)
        self._limits: dict[str, float] = {}
        """The most that each class can have alone."""

    def rise(self, weights: Mapping[str, float], bounds: list[_Bound]) -> None:
        """Raises the classes together by their weights, and stops each at its first bound."""
        if not (rising := dict(weights)):
            return
        # A class stops at its own limit without a round of its own, or rounds would be very many.
        self._limits = {name: self._placement.max_cpus([name]) for name in self.allocation}
        for (name, *others), limit in bounds:
            if not others:
                self._limits[name] = min(self._limits[name], limit)
        everyone = list(self.allocation)
        shared = [bound for bound in bounds if len(bound[0]) > 1]
        shared.append((everyone, self._placement.max_cpus(everyone)))
        while rising:
            level, stopped = min(
                (self._level(rising, names, limit), names)
                for names, limit in shared
                if not rising.keys().isdisjoint(names)
            )
            # Newton's method: each set that is overfull at this level gives a lower one.
            while not rising.keys().isdisjoint(names := self._overfull(self._at(rising, level))):
                lower = self._level(rising, names, self._placement.max_cpus(names))
                if lower >= level:
                    break
                level, stopped = lower, names
            self.allocation = self._at(rising, level)
            for name in [*stopped, *(n for n in rising if self.allocation[n] >= self._limits[n])]:
                rising.pop(name, None)

    def _level(self, rising: Mapping[str, float], names: list[str], limit: float) -> float:
        """The level at which some classes have `limit` together. Infinite if they never do."""
        cpus, limits = self.allocation, self._limits
        bids = [(rising.get(n, 0.0), cpus[n], max(cpus[n], limits[n])) for n in names]
        level = water_level(limit, bids)
        return math.inf if level is None else level

    def _at(self, rising: Mapping[str, float], level: float) -> dict[str, float]:
        cpus, limits = self.allocation, self._limits
        return cpus | {n: max(cpus[n], min(w * level, limits[n])) for n, w in rising.items() if w}
