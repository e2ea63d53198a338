"""The root's part in enforcing `max`: which caps bind, and what each capped leaf may use.

A class that is under its `max` gets no quota, so its work starts anywhere at full speed. It can
therefore overrun for a period, as when it starts on many nodes at once. The overrun is a debt, and
is paid back: by a deep cut for a few seconds, then by a slight one, and by whatever the class
leaves unused. The ledger keeps the debts.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rackbank.banking.budgets import Entitlement, capped_demand, divide_budget
from rackbank.banking.quotas import ceiling
from rackbank.banking.reports import UsageReport
from rackbank.banking.water_filling import clamp
from rackbank.policy.classes import TOP, Policy, ancestry

NEAR_PART = 0.8
"""A `max` binds if the class wants more, and has or is due at least this part of it."""
BINDS_S = 2.0
"""A `max` goes on binding for this long, since each change to a ceiling gives some CPU away."""

TOLERATED_S = 0.5
"""A debt of this many seconds at the `max` waits until the class uses less. Work that is cut for
every small error would swing, and so would its neighbours."""
TOLERATED_CPU_S = 0.05
"""The least debt that waits. The kernel hands out a tiny quota in whole ticks."""
URGENT_S = 2.5
"""At most this many seconds at the `max` are paid back at once."""
PAYBACK_GAIN = 0.6
"""The part of the urgent debt that a round pays. A higher gain oscillates when grants are late."""
CUT_MAX, SLOW_CUT = 0.75, 0.01
"""The parts of the `max` that are withheld for the urgent debt at most, and for the rest."""

GROWTH_MAX, HEADROOM = 0.5, 0.02
"""Under a parent's `max`: the parts by which a leaf's quota may grow in a round if it is being
throttled, and by which it exceeds the leaf's usage otherwise."""
GROWTH_MIN = 0.02
"""The part of the `max` by which it may always grow, so that it can grow from nothing."""


@dataclass(slots=True)
class _Debt:
    """The debt of one class that has a `max`, in CPU-seconds."""

    debt: float = 0.0
    deferred: float = 0.0
    """The part of the debt that is paid back slowly."""
    binds_s: float = 0.0
    age_s: float = 0.0

    def update(self, cap: float, debt: float, elapsed_s: float, urgent_max: float) -> None:
        self.debt = debt
        overdue = self.overdue(cap)
        self.deferred = clamp(self.deferred, max(0.0, overdue - urgent_max), overdue)
        self.binds_s -= elapsed_s
        self.age_s += elapsed_s

    def overdue(self, cap: float) -> float:
        return max(0.0, self.debt - max(TOLERATED_S * cap, TOLERATED_CPU_S))

    def allowed(self, cap: float, round_s: float) -> float:
        urgent = PAYBACK_GAIN * (self.overdue(cap) - self.deferred) / round_s if round_s else 0.0
        return cap - clamp(urgent, SLOW_CUT * cap * bool(self.deferred), CUT_MAX * cap)


class CapController:
    """Decides how debts are paid, and divides each `max` that binds among its active leaves."""

    def __init__(self, debt_s: Callable[[str], float]) -> None:
        """`debt_s` gives a class's present debt, in seconds at its `max`."""
        self._debt_s = debt_s
        self.at_max: set[str] = set()
        """The classes that nothing but their `max` held in the last round."""
        self._accounts: dict[str, _Debt] = {}

    def cluster_quotas(
        self,
        policy: Policy,
        report: UsageReport,
        entitled: Mapping[str, Entitlement],
        elapsed_s: float,
        lag: int = 1,
    ) -> dict[str, tuple[float, float]]:
        """For each active leaf under a `max` that binds: the CPUs that it may use, and the seconds
        in which its debt would be paid if it used none."""
        capacity, usage = report.capacity, policy.roll_up(enforced_usage(report))
        demand = {name: load[1] for name, load in report.loads.items()}
        requested, uncapped = policy.roll_up(report.requests), policy.roll_up(demand)
        wanted = capped_demand(policy, capacity, demand, requested)
        before, self._accounts, limits = self._accounts, {}, {}
        self.at_max = set()
        for name, each in policy.classes.items():
            if not each.max or not (uncapped[name] or name in before):
                continue
            cap, account = each.cap(capacity), before.get(name) or _Debt()
            urgent_max = URGENT_S * cap
            if each.max_over and account.age_s < BINDS_S + elapsed_s * (lag - 1):
                urgent_max = 0.0  # A burst ends at the `max`, and not with a dip below it.
            elif name not in before:  # What it owed already is paid slowly.
                urgent_max = min(urgent_max, max(0.0, usage[name] - cap) * elapsed_s)
            account.update(cap, self._debt_s(name) * cap, elapsed_s, urgent_max)
            beneath = sum([wanted[child] for child in policy.children.get(name, ())])
            is_near = max(usage[name], entitled[name].target) >= NEAR_PART * cap
            wants_more = max(beneath, demand.get(name, 0.0)) > cap
            if (is_near and wants_more) or account.overdue(cap):
                account.binds_s = BINDS_S + elapsed_s * (lag - 1)
            if wants_more and usage[name] >= NEAR_PART * cap and entitled[name].budget >= cap:
                self.at_max.add(name)
            # A member of an earlier release holds a class still unless it is granted a quota.
            if account.binds_s > 0 or not report.takes_offsets:
                in_debt_s = account.overdue(cap) / cap if cap else 0.0
                limits[name] = account.allowed(cap, elapsed_s * lag), in_debt_s
            if account.binds_s > 0 or account.debt:
                self._accounts[name] = account
        return _divide_caps(policy, report, limits, requested) if limits else {}


def enforced_usage(report: UsageReport) -> dict[str, float]:
    """What each leaf used on the nodes that enforce its `max`."""
    exempt, claims = report.unenforced_usage, report.quota_claims
    usage = {name: load[0] - exempt.get(name, 0.0) for name, load in report.loads.items()}
    if report.takes_offsets:
        return usage
    # A member of an earlier release doesn't say that it only observes, but then it claims nothing.
    return {name: min(usage[name], claims[name][0]) for name in claims if name in usage}


def requested_over_max(policy: Policy, report: UsageReport) -> dict[str, float]:
    """By leaf, the CPUs above a `max` that Kubernetes has promised, and that make no debt."""
    requested = policy.roll_up(report.requests) if report.requests else {}
    over = {}
    for leaf in report.requests.keys() & policy.capped & report.loads.keys():
        caps = ((policy.classes[n].cap(report.capacity), requested[n]) for n in ancestry(leaf))
        if (part := min([cap / cpus for cap, cpus in caps if cpus], default=1.0)) < 1:
            # Quotas leave a margin above the requests, and pods may use that too.
            over[leaf] = max(0.0, report.loads[leaf][0] - part * report.requests[leaf])
    return over


def _divide_caps(
    policy: Policy,
    report: UsageReport,
    limits: Mapping[str, tuple[float, float]],
    requested: Mapping[str, float],
) -> dict[str, tuple[float, float]]:
    """Divides each limit by shares, up to what each leaf can use. The rest is handed out too."""
    capacity, shares = report.capacity, policy.relative_share
    wanted, barred = {}, {}
    for name, (cpus, throttled, _, _) in report.quota_claims.items():
        most = ceiling(policy, name, capacity) if name in policy.capped else None
        if most == 0:
            barred[name] = requested[name], 0.0
        step = max(GROWTH_MAX * cpus, GROWTH_MIN * (most or 0.0))
        growth = max(min(throttled, step), HEADROOM * cpus)
        wanted[name] = min(cpus + growth, report.loads.get(name, (0.0, cpus))[1])
    claimed = capped_demand(policy, capacity, wanted, requested)
    allowed = {TOP: (math.inf, 0.0)}
    for parent in (TOP, *policy.classes):
        if parent not in allowed or parent not in policy.children:
            continue
        cpus, in_debt_s = allowed[parent]
        active = [name for name in policy.children[parent] if claimed[name] > 0]
        if cpus == math.inf:
            parts = dict.fromkeys(active, math.inf)
        else:
            entitled = divide_budget(policy, parent, cpus, capacity, claimed, requested)
            spare = max(0.0, cpus - math.fsum(each.target for each in entitled.values()))
            active_part = math.fsum(shares[name] for name in active)
            parts = {n: entitled[n].target + spare * shares[n] / active_part for n in active}
        for name, part in parts.items():
            own = math.inf if part == math.inf else policy.classes[name].cap(capacity)
            limit, own_debt_s = limits.get(name, (own, 0.0))
            allowed[name] = max(min(part, limit), requested[name]), max(in_debt_s, own_debt_s)
    return {n: each for n, each in allowed.items() if n in wanted and each[0] < math.inf} | barred
