"""The root's part in one banking period: it turns the sum of all reports into one allocation.

A class's tickets are its budget, so it gets `budget × level` CPUs from nodes of one level. Between
nodes of different levels, that alone moves a class of few nodes slowly. Such a class gets extra
tickets, and an offset that cancels them at the mean level of its nodes: they move it faster, and
add nothing to its total.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rackbank.banking.budgets import Entitlement, entitlements, node_shares
from rackbank.banking.caps import CapController, enforced_usage, requested_over_max
from rackbank.banking.class_states import ClassStates
from rackbank.banking.ledger import PastUseLedger
from rackbank.banking.past_use import PastUse, ShareFactor
from rackbank.banking.quotas import quota_gain
from rackbank.banking.reports import Allocation, UsageReport
from rackbank.banking.water_filling import clamp
from rackbank.policy.classes import ClassTree, Policy, ancestry

EXTRA_TICKETS = 2.5
"""The most extra tickets, as a multiple of the budget."""
FEW_NODES = 3.0
"""A class on more nodes than this needs less help, and would swing with all of it."""
OUTDATED_RATIO = 8.0
"""A class's budget times its mean level is its usage, to within much less than this factor."""
QUOTA_GAIN_ON_MANY = 0.45
"""As `quotas.quota_gain`, for a class of many nodes."""

BOOST_MAX = 100.0
"""The largest factor by which a min boost multiplies a budget."""
BOOST_GAIN, BOOST_GAIN_MAX = 0.5, 8.0
GAIN_RECOVERY = 1.2
STEADY_PART, STEADY_ROUNDS = 0.05, 3
"""For so many rounds after demand has changed by this part of the cluster, a boost isn't to blame
for an overshoot."""
MET_WITHIN = 0.005
STALLED_RATIO = 0.8
"""A boost has stalled if a round leaves more than this part of the shortfall."""

HELD_PART = 0.9
"""A class is held back if it gets less than this part of its demand, and past use leaves it less
than this part of what its share would give."""


@dataclass(frozen=True, slots=True)
class _MinBoost:
    """The factor that raises one class's budget until the class receives its `min`.

    On crowded nodes a budget alone doesn't deliver a `min`. A boost has no effect until it outbids
    the next class, which may be far ahead, so its gain doubles in each round in which it stalls.
    After an overshoot under steady load, the gain stays lower until the `min` has been met.
    """

    factor: float = 1.0
    gain: float = BOOST_GAIN
    shortfall: float = 1.0
    gain_max: float = BOOST_GAIN_MAX

    def after(self, shortfall: float, *, is_steady: bool) -> "_MinBoost":
        """The boost for the next round. `shortfall` is the CPUs owed over the CPUs used."""
        gap, gap_before, gain_max = shortfall - 1, self.shortfall - 1, self.gain_max
        if abs(gap) <= MET_WITHIN or self.factor == 1:
            gain_max = min(GAIN_RECOVERY * gain_max, BOOST_GAIN_MAX)
        if gap * gap_before <= 0:
            if self.gain > BOOST_GAIN and self.factor > 1 and is_steady:
                gain_max = max(BOOST_GAIN, self.gain / 4)
            # The gap is new. Tickets alone may close it, and a boost as well would overshoot.
            return _MinBoost(self.factor, BOOST_GAIN, shortfall, gain_max)
        stalled = abs(gap) > MET_WITHIN and gap / gap_before > STALLED_RATIO
        gain = min(2 * self.gain, gain_max) if stalled else BOOST_GAIN
        step = clamp(shortfall**gain, 0.5, 2.0)
        return _MinBoost(clamp(self.factor * step, 1.0, BOOST_MAX), gain, shortfall, gain_max)


_NO_BOOST = _MinBoost()
_PastUseFigures = tuple[dict[str, ShareFactor], dict[str, float]]


class _Round(NamedTuple):
    """The inputs and results of the root's last round. `tree` is without past use."""

    tree: Policy
    report: UsageReport
    demand: dict[str, float]
    granted: Allocation
    adjusted: Policy
    """The tree with past use."""


class BudgetController:
    """Computes each class's budget and quota at the root, once a period.

    Its only lasting state is the min boosts (see `_MinBoost`) and the ledger of past use. A new
    root that lacks the old root's boosts starts them at 1, and converges on them again.
    """

    def __init__(
        self, boosts: Mapping[str, float] | None = None, ledger: PastUseLedger | None = None
    ) -> None:
        factors = (boosts or {}).items()
        self._boosts = {name: _MinBoost(clamp(factor, 1.0, BOOST_MAX)) for name, factor in factors}
        self._calls_since_boost = self._steady_rounds = 0
        self._demand: dict[str, float] = {}
        """Each leaf's demand when the boosts were last stepped."""
        self._past, self._tree = PastUse(ledger), ClassTree()
        self._caps = CapController(self._past.debt_s)
        self._latest: _Round | None = None
        self._is_observing = False
        self._states = ClassStates()
        self._described: dict[frozenset[str], _PastUseFigures] = {}
        """What `past_use` has returned since the last round, by the idle classes asked about."""
        self._entitled_for: object = None
        """The inputs from which `_entitled` was computed. A replay repeats them for many rounds."""
        self._entitled: dict[str, Entitlement] = {}

    def min_boosts(self) -> dict[str, float]:
        """The factor on each class's budget, for the classes where it is above 1."""
        return {name: boost.factor for name, boost in self._boosts.items() if boost.factor > 1}

    def factors(self, waiting: Collection[str] = ()) -> Mapping[str, float]:
        """What past use multiplies shares by, if the `waiting` leaves were busy too."""
        if not self._latest:
            return {}
        tree, report, demand, *_ = self._latest
        demand = demand | dict.fromkeys(waiting, report.capacity)
        return self._past.factors(tree.with_instances(waiting), report.capacity, demand)

    def past_use(self, *also: str) -> _PastUseFigures:
        """The factors, and the CPU-seconds in the buckets, of the tree with `also` in it."""
        if not self._latest:
            return {}, {}
        tree, report, demand, *_ = self._latest
        if not (tree.written.has_half_life or tree.written.has_max_over):
            return {}, {}
        if (idle := frozenset(also).difference(tree.classes)) not in self._described:
            wider, capacity = tree.with_instances(idle), report.capacity
            factors = self._past.describe(wider, capacity, demand)
            self._described[idle] = factors, self._past.allowances(wider, capacity)
        return self._described[idle]

    def recent_use(self, now: float) -> dict[str, tuple[str, float, float]]:
        """The `RecentUse` of each class that has work."""
        if self._states.watch(now):
            self._judge(now)
        return self._states.recent()

    def update_states(self, now: float) -> None:
        """Takes the last round into the classes' states, if anyone has lately asked for them."""
        if self._states.is_due(now):
            self._judge(now)

    def _judge(self, now: float) -> None:
        if latest := self._latest:
            figures = latest.adjusted, latest.report, self._entitled
            self._states.judge(now, *figures, observing=self._is_observing)

    def held_back(self) -> dict[str, Literal["max", "past_use"]]:
        """The leaves that want more CPU and that a `max` or past use keeps from it, with which."""
        if not self._latest or self._is_observing:
            return {}
        tree, report, demand, granted, _ = self._latest
        factors = self._past.describe(tree, report.capacity, demand)
        held: dict[str, Literal["max", "past_use"]] = {}
        for name, (usage, wanted, _) in report.loads.items():
            if usage >= HELD_PART * wanted:
                continue
            if name in granted.quotas and report.quota_claims[name][1] > 0:
                held[name] = "max"
            elif math.prod([factors[n].effect for n in ancestry(name) if n in factors]) < HELD_PART:
                held[name] = "past_use"
        return held

    def allocate(
        self,
        policy: Policy,
        report: UsageReport,
        *,
        banking: bool = True,
        observing: bool = False,
        elapsed_s: float = 0.0,
        lag: int = 1,
        now: float | None = None,
    ) -> Allocation:
        """The whole cluster's tickets and quotas, given the sum of all reports.

        `banking` says whether any nodes follow their tickets, and `observing` that none enforces
        anything. `elapsed_s` is the time since the last call, for which overruns of a `max` become
        debts. `lag` is the number of calls after which the reports show the whole effect of an
        allocation; acting sooner would overshoot. `now` is the time by the ledger's clock, which
        otherwise moves on by `elapsed_s`.
        """
        demand = {name: cpus for name, (_, cpus, _) in report.loads.items()}
        tree = self._tree.update(policy, demand.keys())
        written = policy.written
        if tree.capped or written.has_half_life or written.has_max_over:
            self._book(tree, report, elapsed_s, now)
        policy = self._past.adjust(tree, report.capacity, demand)
        if (inputs := (policy, report.capacity, demand, report.requests)) != self._entitled_for:
            self._entitled_for, self._entitled = inputs, entitlements(*inputs)
        entitled = self._entitled
        self._calls_since_boost += 1
        if not banking:  # While nodes ignore their tickets, a boost would only wind up.
            self._boosts = {}
        elif self._calls_since_boost >= lag:
            self._boosts, self._calls_since_boost = self._next_boosts(policy, report, entitled), 0
        granted = Allocation(report.capacity)
        for name in report.loads:
            if name in policy.leaves:
                boost = max(self._boosts.get(each, _NO_BOOST).factor for each in ancestry(name))
                _grant_tickets(granted, report, name, entitled[name].budget * boost)
        if policy.fractions_vary:
            shares = node_shares(policy, report.capacity)
            granted.shares = {name: shares[name] for name in granted.tickets}
        if tree.capped:
            quotas = self._caps.cluster_quotas(policy, report, entitled, elapsed_s, lag)
            for name, (cpus, in_debt_s) in quotas.items():
                _grant_quota(granted, report, name, cpus, in_debt_s)
        self._latest, self._described = _Round(tree, report, demand, granted, policy), {}
        self._is_observing = observing
        return granted

    def _book(self, tree: Policy, report: UsageReport, seconds: float, now: float | None) -> None:
        usage = {name: cpus for name, (cpus, _, _) in report.loads.items()}
        enforced = enforced_usage(report)
        exempt = {name: cpus - enforced.get(name, 0.0) for name, cpus in usage.items()}
        for name, cpus in requested_over_max(tree, report).items():
            exempt[name] = min(usage[name], exempt[name] + cpus)
        at_max = self._caps.at_max
        self._past.book(
            tree, report.capacity, usage, seconds, now=now, exempt=exempt, at_max=at_max
        )

    def _next_boosts(
        self, policy: Policy, report: UsageReport, entitled: Mapping[str, Entitlement]
    ) -> dict[str, _MinBoost]:
        # Each node delivers its own pods' requests, so a floor that they set needs no boost.
        requested = policy.roll_up(report.requests) if report.requests else {}
        floors = ((n, each) for n, each in entitled.items() if each.floor > requested.get(n, 0.0))
        owed = {name: min(each.floor, each.demand) for name, each in floors}
        if not owed:
            return {}
        usage = policy.roll_up({name: cpus for name, (cpus, _, _) in report.loads.items()})
        before, self._demand = self._demand, {n: load[1] for n, load in report.loads.items()}
        changes = [abs(cpus - before.get(name, 0.0)) for name, cpus in self._demand.items()]
        has_shifted = sum(changes) > STEADY_PART * report.capacity
        self._steady_rounds = 0 if has_shifted else self._steady_rounds + 1
        is_steady, boosts = self._steady_rounds >= STEADY_ROUNDS, {}
        for name, cpus in owed.items():
            if cpus > 0:
                shortfall = clamp(cpus / usage[name], 0.25, 4.0) if usage[name] else 4.0
                boosts[name] = self._boosts.get(name, _NO_BOOST).after(
                    shortfall, is_steady=is_steady
                )
        return boosts


def _grant_tickets(granted: Allocation, report: UsageReport, name: str, budget: float) -> None:
    granted.tickets[name] = budget
    if report.takes_offsets:
        concentration, settled, mean_level = _spread(report, name)
        if _is_outdated(mean_level * budget, report.steps.get(name, (0.0,))[0]):
            settled = 0.0
        few = min(1.0, FEW_NODES * concentration)
        extra = budget * EXTRA_TICKETS * few * (1 - concentration) * settled
        granted.tickets[name] += extra
        granted.offsets[name] = -extra * mean_level


def _is_outdated(expected: float, used: float) -> bool:
    """Whether a class's levels belong to a very different budget, as when a class with a tiny share
    has started or stopped. Extra tickets would carry such levels on for many rounds."""
    return expected > OUTDATED_RATIO * used or used > OUTDATED_RATIO * expected


def _grant_quota(
    granted: Allocation, report: UsageReport, name: str, cpus: float, in_debt_s: float
) -> None:
    _, _, ask, cost = report.quota_claims[name]
    granted.quotas[name] = cpus, cost / ask if ask else 0.0
    if report.takes_offsets:
        concentration, _, _ = _spread(report, name)
        few = min(1.0, FEW_NODES * concentration)
        # A node's ask for quota is its ask for tickets times its quota_gain.
        on_few = min(ask / (report.loads[name][2] or math.inf), quota_gain(0))
        slope = cpus * (on_few * few + QUOTA_GAIN_ON_MANY * (1 - few)) * (1 - concentration)
        granted.quota_terms[name] = slope, cpus, in_debt_s


def _spread(report: UsageReport, name: str) -> tuple[float, float, float]:
    """How a class is spread over its nodes, each weighted by its ask.

    Returns the Herfindahl index, which is 1/n for n equal nodes; the part of the nodes whose usage
    matched their last plan; and the mean level of those.
    """
    _, squares, settled, levels = report.steps.get(name, (0.0, 0.0, 0.0, 0.0))
    if not (asked := report.loads.get(name, (0.0, 0.0, 0.0))[2]):
        return 1.0, 0.0, 0.0
    mean_level = levels / settled if settled else 0.0
    return min(1.0, squares / asked / asked), min(1.0, settled / asked), mean_level
