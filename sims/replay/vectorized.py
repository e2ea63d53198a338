"""A NumPy model of banking on steady demand, for many minutes and nodes at once.

`prediction` runs the members' own `NodeController`, at a third of a millisecond for each node and
round, which is hours for a day of a few hundred nodes. Here each minute still has the real
`BudgetController` and the real floors, but each node's work is restated on arrays: it asks, gets
its part of the tickets and quotas, and fills its CPUs. The integral correction and the latency
boost are left out, as they change no steady usage on a perfect kernel. Tests compare this model
with `NodeController`, and with the whole simulator.

Every minute starts from plain weights, so its result depends only on its demand and the policy.
Arrays are indexed by class, minute and node.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rackbank.banking.budgets import node_shares
from rackbank.banking.measure import IDLE_CPUS
from rackbank.banking.reports import UsageReport
from rackbank.banking.root import BudgetController
from rackbank.banking.weights import LIGHT_USAGE_PART, ORPHAN_WEIGHT, QUOTA_CPUS_MIN
from rackbank.policy.classes import Policy
from rackbank.sims.cluster.world import STARVED_BELOW, WEIGHT_RANGE
from rackbank.sims.replay.prediction import ROUNDS, ROUNDS_AVERAGED

CpuArray = NDArray[np.float32]

ASK_MARGIN = 0.001
MOMENTUM_GAIN, MOMENTUM_MAX, MOMENTUM_CARRY = 0.5, 1.3, 0.8
PERSISTENT_RATIO, OVERSHOOT_RATIO = 0.4, 0.1
CLAIM_MARGIN, HEADROOM, THROTTLED_HEADROOM = 0.05, 0.005, 0.002
MOVABLE_MIN, MOVE_GAIN = 0.03, 1.25
STEADY_PART, STEADY_ROUNDS = 1e-4, 3
"""A batch stops early once no class has moved by this part of the cluster for this many rounds."""
_TINY, _EPSILON = np.float32(1e-30), np.float32(1e-12)
"""Added to a divisor that may be 0, and to both sides of a ratio."""
_ROUNDING = 1e-5
"""As a part of a node: what is lost in a sum of 32-bit floats."""


def settled_usage(
    policy: Policy, names: Sequence[str], capacity: CpuArray, demand: CpuArray
) -> CpuArray:
    """The usage at which `demand` settles. A name that isn't a leaf is unmanaged work."""
    demand = np.minimum(demand, capacity)
    # Where every node has room and no class a quota, weights decide nothing.
    contended = (demand.sum(0) > capacity).any(1)
    contended |= demand[[name in policy.capped for name in names]].any((0, 2))
    if contended.any():
        batch = _Batch(policy, names, capacity[contended], demand.compress(contended, 1))
        demand[:, contended] = batch.settle()
    return demand


class _Batch:
    """Runs rounds of banking on several minutes at once, each of which is a separate cluster."""

    def __init__(
        self, policy: Policy, names: Sequence[str], capacity: CpuArray, demand: CpuArray
    ) -> None:
        self._policy, self._names, self._capacity, self._demand = policy, names, capacity, demand
        self._orphans = [row for row, name in enumerate(names) if name not in policy.leaves]
        self._capped = [row for row, name in enumerate(names) if name in policy.capped]
        self._roots = [BudgetController() for _ in capacity]
        self._boosts = [root.min_boosts() for root in self._roots]
        self._wanted = demand.sum(2).T.tolist()
        parts = np.full((2, len(names), len(capacity), 1), ORPHAN_WEIGHT, np.float32)
        for minute, cpus in enumerate(capacity.sum(1).tolist()):
            shares = node_shares(policy, cpus)
            for row, name in enumerate(names):
                if share := shares.get(name):
                    parts[:, row, minute, 0] = share.fraction, share.node_min
        self._fraction, self._reserved = parts[0], parts[1] * capacity
        self._reserved_if_light = parts.max(0) * capacity

    def settle(self) -> CpuArray:
        policy, capacity, demand = self._policy, self._capacity, self._demand
        plain_weights = self._fraction + np.zeros_like(demand)
        usage = water_fill_nodes(capacity, plain_weights, demand * 0, demand)
        caps = _Quotas(capacity, demand[self._capped], self._reserved[self._capped])
        # Without a max, an orphaned class or a min, the root grants the same in every round.
        root_adapts = self._capped or self._orphans or any(c.min for c in policy.classes.values())
        met, starved = demand * np.float32(1 - _ROUNDING), demand * np.float32(STARVED_BELOW)
        limit, total, momentum = demand.copy(), np.zeros_like(demand), _Momentum(demand)
        steady_rounds = 0
        for number in range(ROUNDS):
            needy = usage < met
            asks = usage + needy * (ASK_MARGIN * capacity)
            if root_adapts or not number:
                budgets, allowed = self._allocate(usage, caps.claim(usage[self._capped]))
            needy[self._orphans] = False
            rates = budgets / (asks.sum(2, keepdims=True) + IDLE_CPUS)
            if self._capped:
                needy[self._capped] &= ~caps.throttled
                limit[self._capped] = caps.apply_grant(allowed, needy * rates, usage)
            tickets = momentum.apply(asks * rates, usage, needy)
            light = (usage < LIGHT_USAGE_PART * capacity) & (usage >= starved)
            floors = np.maximum(self._reserved, light * self._reserved_if_light)
            usage, before = self._run(tickets, floors, limit), usage
            steady_rounds = steady_rounds + 1 if self._is_steady(before, usage) else 0
            if steady_rounds == STEADY_ROUNDS:
                return usage
            if number >= ROUNDS - ROUNDS_AVERAGED:
                total += usage
        return total / np.float32(ROUNDS_AVERAGED)

    def _is_steady(self, before: CpuArray, usage: CpuArray) -> bool:
        """Whether usage and min boosts are both steady. A boost can rise for a while unnoticed."""
        boosts, self._boosts = self._boosts, [root.min_boosts() for root in self._roots]
        moved = np.abs((usage - before).sum(2))
        return (moved <= STEADY_PART * self._capacity.sum(1)).all().item() and all(
            math.isclose(factor, old.get(name, 1.0), rel_tol=0.01)
            for old, new in zip(boosts, self._boosts, strict=True)
            for name, factor in new.items()
        )

    def _run(self, tickets: CpuArray, floors: CpuArray, limits: CpuArray) -> CpuArray:
        """The usage that one round's tickets, floors and limits lead to."""
        capacity = self._capacity
        if not self._orphans:
            return water_fill_nodes(capacity, tickets, floors, limits)
        # A node sets weights as though orphaned work weren't there, and the kernel fits it in.
        managed = limits.copy()
        managed[self._orphans] = tickets[self._orphans] = 0
        intended = water_fill_nodes(capacity, tickets, floors, managed)
        level = np.where(
            managed.sum(0) < capacity,
            capacity / (tickets.sum(0) + _TINY),
            ((intended > floors) * intended / (tickets + _TINY)).max(0),
        )
        weights = np.clip(level * tickets, np.maximum(floors, capacity / WEIGHT_RANGE[1]), capacity)
        weights[self._orphans] = ORPHAN_WEIGHT * capacity
        return water_fill_nodes(capacity, weights, floors * 0, limits)

    def _allocate(self, usage: CpuArray, claims: CpuArray) -> tuple[CpuArray, CpuArray]:
        """Runs each minute's root. Returns the tickets, and the quotas with their mean costs."""
        used, names = usage.sum(2), self._names
        capacity = np.maximum(self._capacity.sum(1) - used[self._orphans].sum(0), IDLE_CPUS)
        capped = [names[row] for row in self._capped]
        budgets, allowed = [], []
        minutes = capacity.tolist(), used.T.tolist(), self._wanted, claims.T.tolist()
        for root, cpus, uses, wants, claimed in zip(self._roots, *minutes, strict=True):
            report = UsageReport(
                cpus,
                {n: (use, want, use) for n, use, want in zip(names, uses, wants, strict=True)},
                {name: tuple(row) for name, row in zip(capped, claimed, strict=True) if row[0]},
            )
            allocation = root.allocate(self._policy, report)
            budgets.append([allocation.tickets.get(name, 0.0) for name in names])
            allowed.append([allocation.quotas.get(name, (0.0, 0.0)) for name in capped])
        tickets, grants = (np.array(each, np.float32).T[..., None] for each in (budgets, allowed))
        return tickets, grants


class _Momentum:
    """`weights.Momentum`, for every node at once."""

    def __init__(self, demand: CpuArray) -> None:
        self._step = self._push = np.zeros_like(demand)

    def apply(self, tickets: CpuArray, usage: CpuArray, needy: NDArray[np.bool_]) -> CpuArray:
        competing = needy.astype(np.float32)
        held, used = tickets * competing, usage * competing
        held = held / (held.sum(0) + _TINY) + _EPSILON
        used = used / (used.sum(0) + _TINY) + _EPSILON
        step = np.log(held / used)
        trend, square = step * self._step, self._step * self._step
        push = step * (trend >= -OVERSHOOT_RATIO * square) * MOMENTUM_GAIN
        push += self._push * (trend > PERSISTENT_RATIO * square) * MOMENTUM_CARRY
        limit = math.log(MOMENTUM_MAX)
        self._step, self._push = step, push.clip(-limit, limit)
        pushed: CpuArray = tickets * np.exp(self._push)
        return pushed


class _Quotas:
    """`QuotaController` for every node at once, with a manager's division by claims."""

    def __init__(self, capacity: CpuArray, demand: CpuArray, reserved: CpuArray) -> None:
        self._capacity, self._demand, self._reserved = capacity, demand, reserved
        self._limit = self._claims = demand
        self._cost = self._cpus_at_cost = self._mean_cost = np.zeros_like(capacity)
        self.throttled = np.zeros(demand.shape, np.bool_)
        """Where a class is throttled by its quota."""

    def claim(self, usage: CpuArray) -> CpuArray:
        """The four figures of a `QuotaClaim`, by class and minute."""
        capacity, demand, reserved = self._capacity, self._demand, self._reserved
        at_limit = usage >= self._limit * (1 - _ROUNDING)
        throttled = self.throttled = at_limit & (self._limit < demand)
        spare = np.maximum(usage - reserved, 0)
        movable = np.minimum(spare, self._cpus_at_cost) + MOVABLE_MIN * capacity
        spare = np.maximum(spare + MOVE_GAIN * (self._mean_cost - self._cost) * movable, 0)
        claims = np.where(
            throttled,
            (1 + CLAIM_MARGIN) * (reserved + spare) + THROTTLED_HEADROOM * capacity,
            (1 + CLAIM_MARGIN) * usage + HEADROOM * capacity,
        )
        self._claims = np.minimum(claims, demand)
        movable = np.where(throttled, movable, (demand > 0) * capacity * 1e-5)
        figures = self._claims, throttled * (demand - usage), movable, movable * self._cost
        return np.array([each.sum(2) for each in figures], np.float32)

    def apply_grant(self, allowed: CpuArray, competing: CpuArray, usage: CpuArray) -> CpuArray:
        """The most that each class may now use. `competing` has needy classes' tickets per CPU."""
        quota, self._mean_cost = allowed
        best = competing.max(0)
        self._cost = best / (best + 1)
        idle = np.maximum(self._capacity - usage.sum(0), IDLE_CPUS)
        self._cpus_at_cost = np.where(best > 0, (usage * (competing == best)).max(0), idle)
        parts = self._claims / (self._claims.sum(2, keepdims=True) + _TINY)
        limit: CpuArray = np.minimum(np.maximum(quota * parts, QUOTA_CPUS_MIN), self._demand)
        self._limit = limit
        return limit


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
