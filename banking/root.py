"""The root's decision: the cluster's tally becomes each class's budget and quota."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rackbank.banking.budgets import Entitlement, cut_demand, divide, entitlements
from rackbank.banking.levels import clip
from rackbank.banking.manager import Allotment, Quota, Tally
from rackbank.banking.policy.tree import TOP, Policy, ancestry

LIFT_MAX = 100.0
BOOST_GAIN = 0.5
BOOST_GAIN_MAX = 8.0
STALLED = 0.8
"""A round that leaves this much of the shortfall has changed nothing to speak of."""


@dataclass(frozen=True, slots=True)
class _Lift:
    """On crowded nodes a budget alone doesn't deliver a `min`, so it is lifted until it does.

    A lift does nothing until it outbids the next class, which may be far ahead; so while it does
    nothing, it moves ever faster.
    """

    factor: float = 1.0
    gain: float = BOOST_GAIN
    shortfall: float = 1.0

    def after(self, shortfall: float) -> "_Lift":
        """`shortfall` is what the class is owed over what it used."""
        gap, gap_before = shortfall - 1, self.shortfall - 1
        if gap * gap_before <= 0:
            # Tickets alone may mend it, and the two together would overshoot.
            return _Lift(self.factor, BOOST_GAIN, shortfall)
        stalled = abs(gap) > 0.02 and gap / gap_before > STALLED
        gain = min(2 * self.gain, BOOST_GAIN_MAX) if stalled else BOOST_GAIN
        step = clip(shortfall**gain, 0.5, 2.0)
        return _Lift(clip(self.factor * step, 1.0, LIFT_MAX), gain, shortfall)


_NO_LIFT = _Lift()


class Treasury:
    """Issues the cluster's tickets. Without the last root's lifts, it finds them again."""

    def __init__(self, lifts: Mapping[str, float] | None = None) -> None:
        self._lifts = {name: _Lift(clip(by, 1.0, LIFT_MAX)) for name, by in (lifts or {}).items()}
        self._entitled_for: object = None
        self._entitled: dict[str, Entitlement] = {}

    def lifts(self) -> dict[str, float]:
        """By how much each class's budget is multiplied, where it is."""
        return {name: lift.factor for name, lift in self._lifts.items() if lift.factor > 1}

    def issue(self, policy: Policy, tally: Tally, *, steering: bool = True) -> Allotment:
        demand = {name: load[1] for name, load in tally.loads.items()}
        # A replay issues many rounds on one demand.
        if (inputs := (policy, tally.capacity, demand)) != self._entitled_for:
            self._entitled_for, self._entitled = inputs, entitlements(*inputs)
        entitled = self._entitled
        # While nodes ignore their tickets, a lift would only wind up.
        self._lifts = self._next_lifts(policy, tally, entitled) if steering else {}
        tickets = {
            name: entitled[name].budget
            * max(self._lifts.get(each, _NO_LIFT).factor for each in ancestry(name))
            for name in tally.loads
            if name in policy.leaves
        }
        return Allotment(tally.capacity, tickets, _quotas(policy, tally))

    def _next_lifts(
        self, policy: Policy, tally: Tally, entitled: Mapping[str, Entitlement]
    ) -> dict[str, _Lift]:
        owed = {name: min(each.floor, each.demand) for name, each in entitled.items() if each.floor}
        if not owed:
            return {}
        usage = policy.roll_up({name: load[0] for name, load in tally.loads.items()})
        lifts = {}
        for name, cpus in owed.items():
            if cpus > 0:
                shortfall = clip(cpus / usage[name], 0.25, 4.0) if usage[name] else 4.0
                lifts[name] = self._lifts.get(name, _NO_LIFT).after(shortfall)
        return lifts


def _quotas(policy: Policy, tally: Tally) -> dict[str, Quota]:
    """Divides each `max` among the active leaves beneath it.

    A binding `max` goes by shares, as far as each leaf claims it. What nobody claims is handed
    out too, so that a cap that doesn't bind leaves room to grow.
    """
    if not policy.capped:
        return {}
    capacity = tally.capacity
    # A leaf that is being throttled could use more than it claims, and may grow by half a round.
    wanted = {name: row[0] + min(row[1], row[0] / 2) for name, row in tally.capped.items()}
    claimed = cut_demand(policy, capacity, wanted)
    allowed = {TOP: math.inf}
    for parent in (TOP, *policy.classes):
        if parent not in allowed or parent not in policy.children:
            continue
        active = [name for name in policy.children[parent] if claimed[name] > 0]
        if allowed[parent] == math.inf:
            parts = dict.fromkeys(active, math.inf)
        else:
            entitled = divide(policy, parent, allowed[parent], capacity, claimed)
            spare = max(0.0, allowed[parent] - math.fsum(e.target for e in entitled.values()))
            active_part = math.fsum(policy.part[name] for name in active)
            parts = {n: entitled[n].target + spare * policy.part[n] / active_part for n in active}
        allowed |= {n: min(part, policy.classes[n].cap(capacity)) for n, part in parts.items()}
    return {
        name: (allowed.get(name, 0.0), cost / movable if movable else 0.0)
        for name, (_, _, movable, cost) in tally.capped.items()
        if name in policy.capped
    }
