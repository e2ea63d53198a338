"""A node's part in enforcing `max`: the ceiling or quota that it sets for each capped class.

A class that is under its `max` has only a ceiling, which is the whole `max`. Once the `max` binds,
the root divides it among the nodes (see `caps`). That alone would leave a capped class wherever it
began, even on the one node that another class depends on. So each node has a *cost*, which says how
much other classes want its CPU. The quota grows on nodes that cost less than the class's mean, and
shrinks on those that cost more.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from rackbank.banking.reports import Allocation
from rackbank.banking.water_filling import clamp
from rackbank.policy.classes import CpuAmount, Policy

COST_POWER = 2.0
"""How fast the cost falls to 0 above a level of 1, where every class has its budget. The step from
a full node to an idle one must be small, or quotas would swing between them."""
LEVEL_OF_NO_COST = 30.0
QUOTA_GAIN, FRESH_GAIN, FRESH_DECAY = 0.75, 1.3, 0.6
"""A quota moves by this part of itself for each unit of cost, plus a part that decays with each
plan after a change of load. Large steps get there sooner, and small ones more exactly."""
OVERRUN_MAX = 0.2
"""The most by which a class's quotas together exceed its `max`, in a period in which costs fall."""
SLIGHT_CUT, FURTHER_CUT_MAX = 0.15, 0.2
"""The most of a class's quota that is cut by the asks, and the most that this costs on one node."""


def cost_of(level: float) -> float:
    """The cost of a node's CPU at a level of `node_plan`. It is 0 on a node with idle CPU."""
    if level <= 1:
        return 1 / COST_POWER + 1 - level
    return float(level**-COST_POWER) / COST_POWER if level < LEVEL_OF_NO_COST else 0.0


def quota_gain(steps: int) -> float:
    """How readily a quota moves, once usage has matched so many plans in a row."""
    return QUOTA_GAIN + FRESH_GAIN * FRESH_DECAY ** max(0, steps - 1)


class QuotaLine(NamedTuple):
    """A class's quota on one node, as a function of the node's cost."""

    cpus: float
    """The quota at the mean cost. Over all nodes, these add up to what the class may use."""
    slope: float
    mean_cost: float
    least: float
    most: float

    def unbounded_at(self, cost: float) -> float:
        return min(self.cpus + self.slope * (self.mean_cost - cost), self.most)

    def at(self, cost: float) -> float:
        return clamp(self.cpus + self.slope * (self.mean_cost - cost), self.least, self.most)

    def cost_for(self, cpus: float, cost: float) -> float:
        """The cost at which the quota would be `cpus`, between the node's `cost` and the mean."""
        exact = self.mean_cost - (cpus - self.cpus) / self.slope if self.slope else cost
        return clamp(exact, *sorted((cost, self.mean_cost)))


def ceiling(policy: Policy, leaf: str, cluster_capacity: float) -> float | None:
    """The lowest `max` on or above a leaf. One in percent is unknown until the capacity is."""
    return _lowest([each.max for each in policy.lineage(leaf)], cluster_capacity)


def _constant_ceiling(policy: Policy, leaf: str, cluster_capacity: float) -> float | None:
    """As `ceiling`, without any `max` that is an average. Only the root knows when that binds."""
    constant = (e.max for e in policy.lineage(leaf) if e.max and not (e.max_over and e.max.value))
    return _lowest([*constant], cluster_capacity)


def _lowest(amounts: list[CpuAmount | None], cluster_capacity: float) -> float | None:
    known = [each for each in amounts if each and (cluster_capacity or not each.relative)]
    return min([each.cpus(cluster_capacity) for each in known], default=None)


def quota_line(
    policy: Policy,
    allocation: Allocation,
    name: str,
    floor: float,
    claim: float,
    reported_cost: float,
) -> QuotaLine | None:
    """What a grant says of the quota of a class whose `max` binds."""
    if name not in policy.capped:
        return None
    cpus, mean_cost = allocation.quotas[name]
    slope, part, _ = allocation.quota_terms.get(name, (0.0, 0.0, 0.0))
    least = min(floor, cpus)
    if part and floor < cpus < claim:
        # Managers cut every claim by the same part, which would unsettle the class on nodes where
        # it can't move. So the nodes take a slight cut in proportion to their asks instead.
        slight = min(claim / cpus - 1, SLIGHT_CUT)
        cpus = max(cpus + slight * (cpus - part), (1 - FURTHER_CUT_MAX) * cpus, floor)
    # At the costs that were reported, the quotas add up to what the class may use.
    most = max(least, cpus + slope * (mean_cost - reported_cost)) + OVERRUN_MAX * part
    whole = max(cpus, ceiling(policy, name, allocation.cluster_capacity) or 0.0)
    return QuotaLine(cpus, slope, mean_cost, least, min(most, whole))


class QuotaController:
    """Keeps one node's quotas.

    Work of a class in debt could overrun again on every node where it starts. So where such a class
    has gone idle, it keeps a small quota for as long as the debt would take to pay.
    """

    __slots__ = ("_in_debt_s", "_quotas")

    def __init__(self) -> None:
        self._quotas: Mapping[str, float] = {}
        self._in_debt_s: dict[str, float] = {}

    def pass_time(self, elapsed_s: float) -> None:
        if self._in_debt_s:
            left = self._in_debt_s.items()
            self._in_debt_s = {name: s - elapsed_s for name, s in left if s > elapsed_s}

    def apply_grant(
        self, allocation: Allocation, quotas: Mapping[str, float], active: Collection[str]
    ) -> None:
        """Takes the `quotas` that follow from a grant, which covers the `active` classes."""
        self._quotas = quotas
        self._in_debt_s = {name: s for name, s in self._in_debt_s.items() if name not in active}
        self._in_debt_s |= {name: s for name, (*_, s) in allocation.quota_terms.items() if s}

    def caps(
        self, policy: Policy, names: Collection[str], capacity: float, cluster_capacity: float
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The quotas and the ceilings of those classes that are capped."""
        quotas, ceilings = {}, {}
        for name in filter(policy.capped.__contains__, names):
            most = ceiling(policy, name, cluster_capacity)
            if name in self._quotas:
                quotas[name] = self._quotas[name]
            elif most is not None and name in self._in_debt_s:
                quotas[name] = most * capacity / max(cluster_capacity, capacity)
            elif (most := _constant_ceiling(policy, name, cluster_capacity)) is not None:
                ceilings[name] = most
        return quotas, ceilings
