"""Applies `half_life` and `max_over`: changes classes' shares and caps by what they have used.

Under a parent with `half_life`, a busy child's share is multiplied by `2 ** (1 - U / S)`, within
1/4 and 2. U is its part of all its siblings' decayed usage, and S its part of the busy siblings'
shares. A class with `max_over` has no `max` for as long as its token bucket holds anything.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from rackbank.banking.ledger import ACCOUNTS_MAX, GAP_S_MAX, PastUseLedger, UsageAccount
from rackbank.banking.water_filling import clamp, water_level
from rackbank.policy.classes import Policy, ServiceClass, parent_of
from rackbank.policy.templates import INSTANCES_MAX

EXPONENT_MIN, EXPONENT_MAX = -2.0, 1.0
"""These bounds keep a hog from being starved, and a newcomer from starving the others."""
DEAD_BAND = 0.005
"""The tree is built again only when a factor has changed by this part."""
NEAR_ONE = 0.14
"""A factor whose exponent is smaller than this is within a tenth of 1."""
BUSY_CPUS = 1.0
"""Siblings are taken to compete for at least this much, so that idle shells never count as busy."""
BUSY_PART_MAX = 0.25
"""The limit on `BUSY_CPUS`, as a part of the cluster. Otherwise nobody is busy in a tiny one."""
REFILLED_S = 2.0
"""A bucket that has run empty must hold this many seconds at the `max` before it lifts the `max`
again. Otherwise each small error in a quota would let the class loose for a period."""


class ShareFactor(NamedTuple):
    """What past use does to one class's share while the class is busy."""

    factor: float
    seconds: float
    """About how long until the factor is near 1, if the class and its busy siblings stay busy."""
    effect: float
    """The factor over the busy siblings' mean: how the class's part of its parent changes."""


class PastUse:
    """The root's accounting of past use. In each period, call `book` and then `adjust`.

    `book` records usage in the ledger, and `adjust` applies the ledger to the class tree.
    """

    def __init__(self, ledger: PastUseLedger | None = None) -> None:
        self.ledger = ledger or PastUseLedger()
        self._now = 0.0
        self._totals: dict[str, UsageAccount] = {}
        """For each parent with a `half_life`, the sum of its children's accounts."""
        self._counted: tuple[Policy | None, int] = None, 0
        """The policy, and the ledger's count of merges, with which the totals were made."""
        self._busy: list[str] = []
        self._lifted: frozenset[str] = frozenset()
        self._plain: Policy | None = None
        self._adjusted: Policy | None = None

    def book(
        self,
        tree: Policy,
        capacity: float,
        usage: Mapping[str, float],
        seconds: float,
        *,
        now: float | None = None,
        exempt: Mapping[str, float] | None = None,
        at_max: Collection[str] = (),
    ) -> None:
        """Books the CPUs that each leaf has used in the `seconds` up to `now`.

        `exempt` is the usage that makes no debt. The classes `at_max` would use all their `max` if
        quotas were exact, so what they fall short of it doesn't refill their buckets.
        """
        now = self._now = self._now + seconds if now is None else now
        self._recount(tree.written)
        accounts, cpus, free = self.ledger.accounts, tree.roll_up(usage), tree.roll_up(exempt or {})
        was_busy, self._busy = self._busy, []
        for parent, children in tree.children.items():
            half_life = tree.half_life(parent) or 0.0
            for name in filter(cpus.__getitem__, children):
                each, account = tree.classes[name], accounts.get(name)
                cap = each.cap(capacity) if each.max else 0.0
                if not (half_life or (cap and (account or cpus[name] > cap))):
                    continue
                account = account or UsageAccount(now - seconds)
                account.half_life = half_life or account.half_life
                account.cap, account.max_over = cap, each.max_over or 0.0
                used_before, spent_s = _used(account, now), account.spent_s
                account.catch_up(now - seconds, cpus[name])
                booked_s = max(0.0, now - account.at)
                account.run(booked_s, cpus[name], free[name], self.ledger.root)
                if each.max and not each.max.relative:  # A partition divides a `max` in percent.
                    account.note_drawn(self.ledger.root, cpus[name] * booked_s)
                account.cpus = cpus[name]
                if name in at_max:
                    account.spent_s = max(account.spent_s, spent_s)
                if half_life:
                    total = self._total(parent, half_life)
                    total.used += account.used - used_before
                    total.cpus += account.cpus
                self.ledger.put(name, account)
                self._busy.append(name)
        for name in was_busy:
            if not cpus.get(name) and (account := accounts.get(name)):
                account.cpus = 0.0
                self.ledger.put(name, account)

    def adjust(self, tree: Policy, capacity: float, demand: Mapping[str, float]) -> Policy:
        """The tree with the busy classes' factors, and without each `max` that is lifted."""
        if not (tree.written.has_half_life or tree.written.has_max_over):
            return tree
        self._recount(tree.written)
        lifted = frozenset(n for n, each in tree.classes.items() if self._is_lifted(each))
        is_same_tree = tree is self._plain and lifted == self._lifted
        self._plain, self._lifted = tree, lifted
        factors = self.factors(tree, capacity, demand)
        if not (self._adjusted and is_same_tree and _are_close(factors, self._adjusted.factors)):
            self._adjusted = with_past_use(tree, factors, lifted)
        return self._adjusted

    def factors(
        self, tree: Policy, capacity: float, demand: Mapping[str, float]
    ) -> dict[str, float]:
        """The factor on the share of each class that has demand, under a `half_life`."""
        return {
            name: _factor(excess)
            for _, siblings in self._compare(tree, capacity, demand)
            for name, (excess, busy_share) in siblings.items()
            if busy_share
        }

    def describe(
        self, tree: Policy, capacity: float, demand: Mapping[str, float]
    ) -> dict[str, ShareFactor]:
        """The figures of each class under a `half_life`. An idle class's are as if it were busy."""
        described, shares = {}, tree.relative_share
        for total, siblings in self._compare(tree, capacity, demand):
            busy = math.fsum([share for _, share in siblings.values()])
            weighted = math.fsum([_factor(excess) * share for excess, share in siblings.values()])
            for name, (excess, busy_share) in siblings.items():
                factor, more = _factor(excess), shares[name] - busy_share
                effect = factor * (busy + more) / (weighted + factor * more)
                # Where idle siblings have used much, a factor near 1 may still lose to the others.
                distance = max(abs(excess), min(abs(math.log2(effect)), EXPONENT_MAX))
                seconds = _seconds_to_ease(distance, total)
                described[name] = ShareFactor(factor, seconds, effect)
        return described

    def allowances(self, tree: Policy, capacity: float) -> dict[str, float]:
        """The CPU-seconds in each bucket. One that doesn't lift its `max` counts as empty."""
        return {
            name: self._left_s(each) * each.cap(capacity) if self._is_lifted(each) else 0.0
            for name, each in tree.classes.items()
            if each.max and each.max_over
        }

    def debt_s(self, name: str) -> float:
        """What a class owes for overrunning its `max`, in seconds at that `max`."""
        account = self.ledger.accounts.get(name)
        return account.as_of(self._now).debt_s if account else 0.0

    def _left_s(self, each: ServiceClass) -> float:
        account = self.ledger.accounts.get(each.name)
        return (each.max_over or 0.0) - (account.as_of(self._now).spent_s if account else 0.0)

    def _is_lifted(self, each: ServiceClass) -> bool:
        if not (each.max_over and each.max and each.max.value):
            return False
        least_s = 1e-6 if each.name in self._lifted else min(REFILLED_S, each.max_over / 2)
        return self._left_s(each) >= least_s

    def _compare(
        self, tree: Policy, capacity: float, demand: Mapping[str, float]
    ) -> Iterator[tuple[UsageAccount, dict[str, tuple[float, float]]]]:
        """For each parent with a `half_life`: its children's total, and for each child `U / S - 1`
        and the share with which it counts as busy.

        A child that wants less than its share would give it counts in proportion. Hundreds of
        shells would otherwise make every busy user's S tiny, and all their factors the least.
        """
        if not tree.written.has_half_life:
            return
        self._recount(tree.written)
        wanted, shares, accounts = tree.roll_up(demand), tree.relative_share, self.ledger.accounts
        busy_cpus = min(BUSY_CPUS, BUSY_PART_MAX * capacity) or BUSY_CPUS
        for parent, children in tree.children.items():
            half_life = tree.half_life(parent)
            if not (children and half_life) or (total := self._total(parent, half_life)).used <= 0:
                continue
            bids = []
            for name in children:
                cap = capacity if name in self._lifted else tree.classes[name].cap(capacity)
                bids.append((shares[name], 0.0, min(wanted[name], cap)))
            level = water_level(max(total.cpus, busy_cpus), bids) or max(
                busy_cpus / max([share for share, _, _ in bids]),
                *[cpus / share for share, _, cpus in bids],
            )
            busy = [min(share, cpus / level) for share, _, cpus in bids]
            all_busy, siblings = math.fsum(busy), {}
            for name, busy_share in zip(children, busy, strict=True):
                used = _used(accounts[name], self._now) if name in accounts else 0.0
                due_part = shares[name] / (all_busy - busy_share + shares[name])
                siblings[name] = used / total.used / due_part - 1, busy_share
            yield total, siblings

    def _total(self, parent: str, half_life: float) -> UsageAccount:
        total = self._totals.setdefault(parent, UsageAccount(self._now, half_life=half_life))
        total.catch_up(self._now)
        return total

    def _recount(self, policy: Policy) -> None:
        """After a new policy or a merge, updates every account's settings and the totals.

        An account whose key has gone keeps its amounts, in case the key comes back.
        """
        is_counted = policy is self._counted[0] and self.ledger.merges == self._counted[1]
        if is_counted and len(self._totals) <= 2 * ACCOUNTS_MAX:
            return
        self._counted, self._totals = (policy, self.ledger.merges), {}
        half_lives: dict[str, float | None] = {}
        for name, account in [*self.ledger.accounts.items()]:
            if (parent := parent_of(name)) not in half_lives:
                half_lives[parent] = policy.half_life(parent)
            if half_life := half_lives[parent]:
                if half_life != account.half_life:
                    # Time that has already passed decays at the old half-life.
                    account.catch_up(self._now - GAP_S_MAX)
                    account.half_life = half_life
                    self.ledger.put(name, account)
                self._total(parent, half_life).used += _used(account, self._now)
            each = policy.find(name) if account.spent_s else None
            if each and each.max_over and account.spent_s > each.max_over:
                account.spent_s = each.max_over


def with_past_use(tree: Policy, factors: Mapping[str, float], lifted: Collection[str]) -> Policy:
    """A tree with factors on its shares, in which the `lifted` classes have no `max`."""
    if not (factors or lifted):
        return tree
    classes = (_without_max(each) if n in lifted else each for n, each in tree.classes.items())
    return tree.with_classes(classes, factors)


@lru_cache(maxsize=INSTANCES_MAX)
def _without_max(each: ServiceClass) -> ServiceClass:
    return replace(each, max=None)


def _used(account: UsageAccount, now: float) -> float:
    if not account.half_life:
        return 0.0
    return account.used * math.pow(0.5, max(0.0, now - account.at) / account.half_life)


def _factor(excess: float) -> float:
    return math.pow(2.0, clamp(-excess, EXPONENT_MIN, EXPONENT_MAX))


def _are_close(one: Mapping[str, float], other: Mapping[str, float]) -> bool:
    return one.keys() == other.keys() and all(
        abs(factor - other[name]) <= DEAD_BAND * factor for name, factor in one.items()
    )


def _seconds_to_ease(excess: float, total: UsageAccount) -> float:
    """About how long `U / S - 1` takes to fall from `excess` to `NEAR_ONE`.

    New usage dilutes the old, so the excess falls as a power of the growth of the siblings' total,
    counted without decay. The factor itself adds to that power, by less when it is at its bound.
    """
    if excess <= NEAR_ONE:
        return 0.0
    midway = math.sqrt(excess * NEAR_ONE)
    growth = math.pow(excess / NEAR_ONE, 1 / (1 + (1 - _factor(midway)) / midway))
    rate = math.log(2) / total.half_life
    return math.log1p((growth - 1) * total.used * rate / max(total.cpus, BUSY_CPUS)) / rate
