"""Works out what keeps a class from the CPU that it could have. `explanation` puts that in words.

It needs only the cluster's summed reports. It starts from what the class *could have*: what the
policy would give it if it wanted everything and no unmanaged work ran. The gap between that and its
usage is attributed to causes, and the cause that takes most is the class's *limit*. What the class
is *due* is only its target, which never exceeds its demand. "Floors" are other classes' `node_min`.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from rackbank.banking.budgets import Entitlement, entitlements, node_shares
from rackbank.banking.class_states import (
    AT_LIMIT_PART,
    SHORT_PART,
    WANTING_RATIO,
    RecentUse,
    is_at_cap,
)
from rackbank.banking.past_use import ShareFactor
from rackbank.banking.reports import Contention
from rackbank.policy.classes import Policy, ancestry

Limit = Literal[
    "none", "demand", "placement", "max", "node_min", "unmanaged", "past_use", "requests"
]
Cause = Limit | Literal["mode"]

SIGNIFICANT_LOSS = 0.08
"""The part of what it could have that a class must lose to a cause for the cause to be reported.
One period's figures vary by less."""
SIGNIFICANT_UNMANAGED_LOSS = 0.15
"""The same threshold for unmanaged work. There is always some, such as the kernel's own."""
STARVED_PART = 0.25
"""A class that lacks this part of its demand is really short. Light work that only waits its turn
seems to lack less."""
_NO_ROW: Contention = 0.0, 0.0, 0.0, 0.0


@dataclass(frozen=True)
class ClusterTotals:
    """The cluster's summed reports, as an explanation needs them. Amounts are CPUs, by leaf."""

    capacity: float
    usage: Mapping[str, float]
    demand: Mapping[str, float]
    contention: Mapping[str, Contention]
    unmanaged: Mapping[str, float]
    throttled: Mapping[str, float]
    past_use: Mapping[str, ShareFactor] = field(default_factory=dict)
    allowances: Mapping[str, float] = field(default_factory=dict)
    """The CPU-seconds that are left under each `max_over`."""
    is_one_machine: bool = False
    """Whether there is no cluster, so that placement can be neither a cause nor a remedy."""
    nodes: int = 0
    """How many the cluster has, or 0 if that isn't known."""
    work: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """How many tasks, leases and VMs run, and how many wait."""
    requests: Mapping[str, float] = field(default_factory=dict)
    """The CPUs that pods request, up to their demand."""


class LossAnalysis:
    """The CPUs that one class could have, is due and gets, and the causes of the gap."""

    def __init__(
        self, policy: Policy, name: str, totals: ClusterTotals, mode: str, recent: RecentUse | None
    ) -> None:
        self.policy, self.name, self.totals, self.mode = policy, name, totals, mode
        self.recent = recent
        self.leaves = leaves = dict.fromkeys(policy.leaves_of(name))
        self.capacity = capacity = max(totals.capacity, 1e-9)
        self.usage = sum(totals.usage.get(leaf, 0.0) for leaf in leaves)
        self.demand = min(capacity, sum(totals.demand.get(leaf, 0.0) for leaf in leaves))
        rows = [totals.contention.get(leaf, _NO_ROW) for leaf in leaves]
        self.nodes = round(max(row[0] for row in rows))
        """On how many nodes the class wants more CPU."""
        self.is_node_count_exact = sum(row[0] > 0 for row in rows) == 1
        """Whether `nodes` is exact. The sums don't say which nodes several leaves share."""
        self.may_be_everywhere = 0 < totals.nodes <= round(sum(row[0] for row in rows))
        work = [totals.work[leaf] for leaf in leaves if leaf in totals.work]
        self.running, self.waiting = sum(each[0] for each in work), sum(each[1] for each in work)
        # The other three figures of a `Contention`, in CPUs.
        self.filling_demand = sum(row[1] for row in rows)
        self.unmanaged = max(row[2] for row in rows)
        is_parent = name not in leaves
        _, excess, _, overlap = totals.contention.get(name, _NO_ROW) if is_parent else _NO_ROW
        demand = sum(totals.demand.get(leaf, 0.0) for leaf in leaves)
        self.usable = min(capacity, demand - excess)
        """The demand that the class's nodes could meet, if no other class had a `node_min`."""
        within_reach = demand - sum(row[3] for row in rows) - overlap
        self.denied_by_floors = max(0.0, self.usable - within_reach)
        busy = [leaf for leaf in leaves if totals.demand.get(leaf)] or [*leaves]
        greedy = {**totals.demand, **dict.fromkeys(busy, math.inf)}
        self.could_have = entitlements(policy, capacity, greedy, totals.requests)[name].target
        self.entitled = self._entitlements(policy)
        self.due = self.entitled[name].target
        self.requested = sum(totals.requests.get(leaf, 0.0) for leaf in leaves)
        self.moved_by_requests = 0.0
        """The CPUs by which pods' requests raise the class's target, or if negative, lower it."""
        if totals.requests:
            by_policy = entitlements(policy, capacity, totals.demand)[name].target
            self.moved_by_requests = self.due - by_policy

    def is_short(self) -> bool:
        """Whether the class is marked as short, and this period bears that out."""
        is_marked = self.recent is not None and self.recent.state == "short"
        return is_marked and self.usage < SHORT_PART[True] * self.due

    def is_significant(self, cause: Cause, loss: float) -> bool:
        part = SIGNIFICANT_UNMANAGED_LOSS if cause == "unmanaged" else SIGNIFICANT_LOSS
        return loss > self.could_have * part + 1e-9

    def lost_to_past(self) -> float:
        """The CPUs by which past use lowers the class's target."""
        if not self.policy.factors:
            return 0.0
        plain = self._entitlements(self.policy.with_factors({}))
        return plain[self.name].target - self.due

    def is_held_by_floors(self, loss: float) -> bool:
        """Whether other classes' `node_min` denies the class much of what it wants."""
        is_denied_much = min(loss, self.denied_by_floors) > STARVED_PART * self.usable
        return is_denied_much and self.usage >= AT_LIMIT_PART * (
            self.usable - self.denied_by_floors
        )

    def losses(self) -> dict[Cause, float]:
        """Attributes the gap between what the class could have and its usage to causes, in CPUs."""
        # "At best" means with no unmanaged work.
        most_at_best = self.could_have * (1 + self.unmanaged / self.capacity)
        wanted_at_best = min(most_at_best, self.demand + self.unmanaged)
        wanted = min(self.could_have, self.demand)
        short = max(0.0, wanted - self.usage)
        floors = min(
            short, max(0.0, min(wanted, self.usable) - (self.usable - self.denied_by_floors))
        )
        losses: dict[Cause, float] = {"demand": 0.0, "placement": 0.0, "node_min": floors}
        losses["unmanaged"] = wanted_at_best - wanted
        fills_its_nodes = self.filling_demand > self.demand / 2
        losses["placement" if fills_its_nodes else "demand"] += most_at_best - wanted_at_best
        if self.mode == "observe":  # No floor is enforced, and nothing corrects for placement.
            losses |= {"node_min": 0.0, "mode": short}
        elif self.mode == "static":
            losses |= {"node_min": 0.0, "placement": losses["placement"] + short}
        else:  # The other classes on its nodes have nowhere else to go, or have floors.
            taken = min(short - floors, self._taken_by_floors())
            losses["node_min"] += taken
            losses["placement"] += short - floors - taken
        return losses

    def binding_cap(self) -> str | None:
        """The class whose `max` holds this one: itself, an ancestor or a descendant, if any."""
        is_wanting = self.demand > self.usage * WANTING_RATIO
        if self.mode == "observe" or not (is_wanting and self.policy.capped):
            return None
        usage, demand = map(self.policy.roll_up, (self.totals.usage, self.totals.demand))
        throttled = self.policy.roll_up(self.totals.throttled)

        def is_held(each: str) -> bool:
            cap, target = self.policy.classes[each].cap(self.capacity), self.entitled[each].target
            return is_at_cap(cap, target, usage[each], demand[each], throttled[each])

        if own := next(filter(is_held, ancestry(self.name)), None):
            return own
        # A cap on one child limits the parent only while no other child takes up the slack.
        held = [each for each in self.descendants() if is_held(each)]
        gain = self.target_without_caps({*held}) - self.due if held else 0.0
        if gain > max(SIGNIFICANT_LOSS * self.due, self.due - self.usage):
            return max(held, key=lambda each: demand[each] - usage[each])
        return None

    def descendants(self) -> list[str]:
        return [each for each in self.policy.classes if each.startswith(f"{self.name}/")]

    def target_without_caps(self, names: Collection[str]) -> float:
        classes = self.policy.classes.items()
        uncapped = self.policy.with_classes(
            replace(e, max=None) if n in names else e for n, e in classes
        )
        return self._entitlements(uncapped)[self.name].target

    def _entitlements(self, policy: Policy) -> dict[str, Entitlement]:
        return entitlements(policy, self.capacity, self.totals.demand, self.totals.requests)

    def _taken_by_floors(self) -> float:
        """The CPUs beyond their targets that other classes may owe to their `node_min`."""
        return sum(
            max(0.0, self.totals.usage.get(leaf, 0.0) - self.entitled[leaf].target)
            for leaf, share in node_shares(self.policy, self.capacity).items()
            if leaf not in self.leaves and share.node_min > share.fraction
        )
