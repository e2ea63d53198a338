"""The root's decision: the cluster's tally becomes each class's budget and quota."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rackbank.banking.budgets import Entitlement, cut_demand, divide, entitlements
from rackbank.banking.levels import clip
from rackbank.banking.manager import Allotment, Quota, Tally
from rackbank.banking.policy.tree import TOP, Policy, ancestry

LIFT_MAX = 100.0
"""The largest factor by which a min boost multiplies a budget."""
BOOST_GAIN = 0.5
BOOST_GAIN_MAX = 8.0
STALLED = 0.8
"""A boost has stalled if a round leaves more than this part of the shortfall."""


@dataclass(frozen=True, slots=True)
class _Lift:
    """The factor that raises one class's budget until the class receives its `min`.

    On crowded nodes a budget alone doesn't deliver a `min`. A boost has no effect until it outbids
    the next class, which may be far ahead, so its gain doubles in each round in which it stalls.
    """

    factor: float = 1.0
    gain: float = BOOST_GAIN
    shortfall: float = 1.0

    def after(self, shortfall: float) -> "_Lift":
        """The boost for the next round. `shortfall` is the CPUs owed over the CPUs used."""
        gap, gap_before = shortfall - 1, self.shortfall - 1
        if gap * gap_before <= 0:
            # The gap is new. Tickets alone may close it, and a boost as well would overshoot.
            return _Lift(self.factor, BOOST_GAIN, shortfall)
        stalled = abs(gap) > 0.02 and gap / gap_before > STALLED
        gain = min(2 * self.gain, BOOST_GAIN_MAX) if stalled else BOOST_GAIN
        step = clip(shortfall**gain, 0.5, 2.0)
        return _Lift(clip(self.factor * step, 1.0, LIFT_MAX), gain, shortfall)


_NO_LIFT = _Lift()


class Treasury:
    """Computes each class's budget and quota at the root, once a period.

    Its only lasting state is the min boosts. A new root that lacks the old root's boosts starts
    them at 1, and finds them again.
    """

    def __init__(self, boosts: Mapping[str, float] | None = None) -> None:
        self._boosts = {
            name: _Lift(clip(factor, 1.0, LIFT_MAX)) for name, factor in (boosts or {}).items()
        }
        self._entitled_for: object = None
        self._entitled: dict[str, Entitlement] = {}

    def lifts(self) -> dict[str, float]:
        """The factor on each class's budget, for the classes where it is above 1."""
        return {name: boost.factor for name, boost in self._boosts.items() if boost.factor > 1}

    def issue(self, policy: Policy, report: Tally, *, steering: bool = True) -> Allotment:
        """The whole cluster's tickets and quotas, given the sum of all reports.

        `banking` says whether the nodes follow their tickets.
        """
        demand = {name: load[1] for name, load in report.loads.items()}
        # Cached, because a replay runs many rounds on the same demand.
        if (inputs := (policy, report.capacity, demand)) != self._entitled_for:
            self._entitled_for, self._entitled = inputs, entitlements(*inputs)
        entitled = self._entitled
        # While nodes ignore their tickets, a boost would only wind up.
        self._boosts = self._next_boosts(policy, report, entitled) if steering else {}
        tickets = {
            name: entitled[name].budget
            * max(self._boosts.get(each, _NO_LIFT).factor for each in ancestry(name))
            for name in report.loads
            if name in policy.leaves
        }
        return Allotment(report.capacity, tickets, _quotas(policy, report))

    def _next_boosts(
        self, policy: Policy, report: Tally, entitled: Mapping[str, Entitlement]
    ) -> dict[str, _Lift]:
        owed = {name: min(each.floor, each.demand) for name, each in entitled.items() if each.floor}
        if not owed:
            return {}
        usage = policy.roll_up({name: load[0] for name, load in report.loads.items()})
        boosts = {}
        for name, cpus in owed.items():
            if cpus > 0:
                shortfall = clip(cpus / usage[name], 0.25, 4.0) if usage[name] else 4.0
                boosts[name] = self._boosts.get(name, _NO_LIFT).after(shortfall)
        return boosts


def _quotas(policy: Policy, report: Tally) -> dict[str, Quota]:
    """Divides each `max` among the active leaves beneath it.

    A `max` that binds is divided by shares, up to each leaf's claim. The unclaimed rest is handed
    out too, so that a cap that doesn't bind leaves room to grow.
    """
    if not policy.capped:
        return {}
    capacity = report.capacity
    # A leaf that is being throttled could use more than it claims, and may grow by half in a round.
    wanted = {name: row[0] + min(row[1], row[0] / 2) for name, row in report.capped.items()}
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
        for name, (_, _, movable, cost) in report.capped.items()
        if name in policy.capped
    }
