"""Finds the usage at which banking settles on steady demand, for many minutes and nodes at once.

`prediction` runs the members' own code, which would take hours for a day of a few hundred nodes.
Only the result matters here: the weighted max-min fair division that floors and placement allow.
It is found by proportional response. In each round, every node is divided in proportion to what
each class used there, times the class's budget over its total usage. A `min` or `max` that is
missed scales the budget until it is met. Tests compare the result with `NodeController`'s, and
with the whole simulator's.

Every minute starts from plain weights, so its result depends only on its demand and its tree.
Arrays are indexed by class, minute and node.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rackbank.banking.budgets import Entitlement, NodeShare, entitlements, node_shares
from rackbank.banking.measure import IDLE_CPUS
from rackbank.banking.root import BOOST_MAX
from rackbank.banking.weights import ORPHAN_WEIGHT
from rackbank.policy.classes import ClassTree, Policy, ServiceClass, ancestry

CpuArray = NDArray[np.float32]

ROUNDS_MAX = 48
STEADY_PART, STEADY_ROUNDS = 5e-4, 3
"""A batch stops early once no class's total has moved by this part of itself for so many rounds."""
MOMENTUM = 0.5
"""The part of each class's step that is repeated in the next round."""
BOUND_GAIN = 0.7
"""The power of its miss by which a `min` or `max` scales a budget for good, in each round."""
CUT_MAX = 1e4
"""The largest factor by which a `max` divides a budget."""
REVIEW_ROUNDS = 8
"""Budgets that depend on usage are computed again after this many rounds."""
GROWTH = 1.02
"""A leaf that can't get its part of a parent's `max` leaves its siblings all but this multiple of
its usage."""
_UNMANAGED = Entitlement(math.inf, 0.0, 0.0)
_SEED = 1e-5
"""The part of a node that is added to each usage, so that a class can return where it has none."""
_LOG_MAX = 30.0
"""Keeps weights within the range of 32-bit floats."""
_TINY = np.float32(1e-30)
"""Added to a divisor that may be 0."""
_ROUNDING = 1e-5
"""As a part of a node: what is lost in a sum of 32-bit floats."""


def settled_usage(
    policy: Policy,
    names: Sequence[str],
    capacity: CpuArray,
    demand: CpuArray,
    trees: Sequence[Policy] = (),
) -> CpuArray:
    """The usage at which `demand` settles. A name that isn't a leaf is unmanaged work.

    `trees` has each minute's tree, with past use applied. By default that is the policy with the
    minute's busy instances.
    """
    demand, every = np.minimum(demand, capacity), policy.with_instances(names)
    # Where every node has room and no class a quota, weights decide nothing.
    contended = (demand.sum(0) > capacity).any(1)
    contended |= _may_meet_a_max(every, names, capacity.sum(1), demand.sum(2))
    if minutes := np.flatnonzero(contended).tolist():
        kept = demand.compress(contended, 1)
        trees = [trees[minute] for minute in minutes] if trees else busy_trees(policy, names, kept)
        demand[:, contended] = _Batch(every, trees, names, capacity[contended], kept).settle()
    return demand


def busy_trees(policy: Policy, names: Sequence[str], demand: CpuArray) -> list[Policy]:
    """For each minute, the policy with the instances that have work in it."""
    tree = ClassTree()
    busy = (np.flatnonzero(column).tolist() for column in (demand.sum(2) > IDLE_CPUS).T)
    return [tree.update(policy, {names[row] for row in rows}) for rows in busy]


def _may_meet_a_max(
    policy: Policy, names: Sequence[str], capacity: CpuArray, wanted: CpuArray
) -> NDArray[np.bool_]:
    """For each minute, whether any class wants more than its `max`."""
    rows: defaultdict[ServiceClass, list[int]] = defaultdict(list)
    for row, name in enumerate(names):
        for each in policy.lineage(name) if name in policy.capped else ():
            rows[each].append(row)
    meets = np.zeros(len(capacity), bool)
    for each, beneath in rows.items():
        if each.max:
            meets |= wanted[beneath].sum(0) > each.max.value * (
                capacity if each.max.relative else 1
            )
    return meets


class _Batch:
    """Several minutes, each of which is a separate cluster. Totals have a node axis of length 1."""

    def __init__(
        self,
        policy: Policy,
        trees: Sequence[Policy],
        names: Sequence[str],
        capacity: CpuArray,
        demand: CpuArray,
    ) -> None:
        """`policy` has every instance that is in any of the minutes' `trees`."""
        self._trees = trees
        self._policy, self._names, self._capacity, self._demand = policy, names, capacity, demand
        self._orphans = np.array([name not in policy.leaves for name in names])
        self._capped = np.array([name in policy.capped for name in names])
        self._with_min = [name for name, each in policy.classes.items() if each.min]
        beneath = [[above in ancestry(name) for name in names] for above in self._with_min]
        self._beneath = np.array(beneath, np.float32).reshape(-1, len(names)) * ~self._orphans
        """For each class with a `min`: 1 for each leaf beneath it, and 0 for the others."""
        absent = NodeShare(ORPHAN_WEIGHT, ORPHAN_WEIGHT)
        shares = map(node_shares, trees, capacity.sum(1).tolist())
        by_minute = [[each.get(name, absent) for name in names] for each in shares]
        parts = np.array(by_minute, np.float32).T[..., None]
        self._fraction, self._reserved = parts[0], np.minimum(parts[1] * capacity, demand)

    def settle(self) -> CpuArray:
        capacity, demand, policy = self._capacity, self._demand, self._policy
        usage = water_fill_nodes(capacity, self._fraction + 0 * demand, 0 * demand, demand)
        total, seed = _total(usage), _SEED * capacity
        budgets, caps, mins = self._entitled(usage, _total(demand))
        floors = self._reserved_within(caps)
        has_reviews = self._orphans.any() or any(
            each.max and name not in policy.leaves for name, each in policy.classes.items()
        )
        cuts, boosts = _Correction(caps, 1 / CUT_MAX, 1.0), _Correction(mins, 1.0, BOOST_MAX)
        step, steady_rounds = np.zeros_like(total), 0
        for number in range(1, ROUNDS_MAX + 1):
            step = MOMENTUM * step + _log_ratio(budgets, total) + cuts.log_factor
            step += np.tensordot(self._beneath.T, boosts.log_factor, 1)
            step[self._orphans] = -_LOG_MAX
            weights = (usage + seed) * np.exp(step.clip(-_LOG_MAX, _LOG_MAX))
            usage = water_fill_nodes(capacity, weights, floors, demand)
            before, total = total, _total(usage)
            moved = max(
                float((np.abs(total - before) / (total + _total(seed[None]))).max()),
                cuts.update(caps, total),
                boosts.update(mins, np.tensordot(self._beneath, np.minimum(total, caps), 1)),
            )
            steady_rounds = steady_rounds + 1 if moved < STEADY_PART else 0
            if steady_rounds >= STEADY_ROUNDS + REVIEW_ROUNDS * has_reviews:
                break
            if has_reviews and number % REVIEW_ROUNDS == 0 and number < ROUNDS_MAX:
                kept, wanted = self._within_caps(usage, weights, floors), _total(demand)
                budgets, _, mins = self._entitled(kept, wanted)
                can_get = np.where(
                    GROWTH * total < caps, np.minimum(GROWTH * total, wanted), wanted
                )
                _, caps, _ = self._entitled(kept, can_get)
                floors = self._reserved_within(caps)
        return self._within_caps(usage, weights, floors)

    def _entitled(self, usage: CpuArray, wanted: CpuArray) -> tuple[CpuArray, CpuArray, CpuArray]:
        """Each leaf's budget, the most that it may use, and what each `min` is owed."""
        capacity = self._capacity.sum(1) - usage[self._orphans].sum((0, 2))
        minutes = [
            entitlements(tree, max(cpus, IDLE_CPUS), dict(zip(self._names, row, strict=True)))
            for tree, cpus, row in zip(
                self._trees, capacity.tolist(), wanted[..., 0].T.tolist(), strict=True
            )
        ]
        leaves = [[each.get(n, _UNMANAGED) for each in minutes] for n in self._names]
        budgets = np.array([[e.budget for e in row] for row in leaves], np.float32)[..., None]
        most = np.array([[e.demand for e in row] for row in leaves], np.float32)[..., None]
        floors = ([each.get(n, _UNMANAGED) for each in minutes] for n in self._with_min)
        owed = [[min(e.floor, e.demand) for e in row] for row in floors]
        caps = np.where(most < wanted * (1 - _ROUNDING), most, 2 * _total(self._demand) + 1)
        return budgets, caps, np.array(owed, np.float32).reshape(-1, len(minutes), 1)

    def _reserved_within(self, caps: CpuArray) -> CpuArray:
        """What `node_min` reserves. A `max` holds against it."""
        reserved: CpuArray = self._reserved * np.minimum(caps / (_total(self._reserved) + _TINY), 1)
        return reserved

    def _within_caps(self, usage: CpuArray, weights: CpuArray, floors: CpuArray) -> CpuArray:
        """Takes back what capped classes have beyond their `max`, such as CPU that was idle."""
        if not self._capped.any():
            return usage
        caps = self._entitled(usage, _total(usage))[1]
        kept = np.minimum(self._reserved_within(caps), usage)
        part = (caps - _total(kept)) / (_total(usage - kept) + IDLE_CPUS)
        limits = np.where(
            self._capped[:, None, None], kept + (usage - kept) * part.clip(0, 1), self._demand
        )
        return water_fill_nodes(self._capacity, weights, floors, limits)


class _Correction:
    """A factor on budgets, between two limits, that brings some totals to their `min` or `max`."""

    def __init__(self, bounds: CpuArray, least: float, most: float) -> None:
        self._limits = math.log(least), math.log(most)
        self._lasting = self.log_factor = np.zeros_like(bounds)

    def update(self, bounds: CpuArray, totals: CpuArray) -> float:
        """Learns from a round, and returns the largest change of the factor's logarithm."""
        miss, before = _log_ratio(bounds, totals), self.log_factor
        self._lasting = (self._lasting + BOUND_GAIN * miss).clip(*self._limits)
        # Totals lag behind budgets, so the lasting part alone would make them swing.
        self.log_factor = (self._lasting + miss).clip(*self._limits)
        return float(np.abs(self.log_factor - before).max(initial=0.0))


def _total(amounts: CpuArray) -> CpuArray:
    total: CpuArray = amounts.sum(2, keepdims=True)
    return total


def _log_ratio(above: CpuArray, below: CpuArray) -> CpuArray:
    ratio: CpuArray = np.log(above + _TINY) - np.log(below + _TINY)
    return ratio


def water_fill_nodes(
    capacity: CpuArray, weights: CpuArray, floors: CpuArray, limits: CpuArray
) -> CpuArray:
    """`water_fill` for every node at once. Floors that exceed a node shrink in proportion."""
    floors = np.minimum(floors, limits)
    floors *= np.minimum(capacity / (floors.sum(0) + IDLE_CPUS), 1)
    rows = (each.reshape(len(weights), -1) for each in (weights, floors, limits))
    return _fill(capacity.ravel(), *rows).reshape(weights.shape)


def _fill(capacity: CpuArray, weights: CpuArray, floors: CpuArray, limits: CpuArray) -> CpuArray:
    """Tries the level that ignores floors and limits, fixes the classes at a bound, and repeats.

    If the trial takes too much, the classes under their floors will stay there. If it takes too
    little, the classes over their limits will stay there.
    """
    fixed = np.zeros_like(weights)
    for _ in range(len(weights) + 1):
        room = np.maximum(capacity - fixed.sum(0), 0)
        free = weights.sum(0)
        bids = weights / (free + _TINY) * room + fixed
        taken: CpuArray = np.minimum(np.maximum(bids, floors), limits)
        excess = taken.sum(0) - capacity
        unsolved = (np.abs(excess) > _ROUNDING * capacity) & (free > 0)
        if not (count := np.count_nonzero(unsolved)):
            break
        stay = (taken - bids) * excess > 0
        fixed += stay * taken
        weights = weights * ~stay
        if count < len(capacity) / 2:
            (nodes,) = unsolved.nonzero()
            arrays = weights, fixed, floors, limits
            weights, fixed, floors, limits = (each.take(nodes, 1) for each in arrays)
            loose = weights > 0
            rest = _fill(capacity[nodes] - fixed.sum(0), weights, floors * loose, limits * loose)
            taken[:, nodes] = rest + fixed
            break
    return taken
