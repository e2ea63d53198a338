"""The Cluster Reserves baselines: an optimiser computes each node's allocation from all reports.

- reserves: one manager runs the optimiser for all the nodes.
- reserves-tree-1: every domain's manager runs it, and sees each child domain as one large node.
- reserves-tree-2: only the managers of nodes run it. Higher managers sum usage, and send each child
  adjusted shares that would bring the sums to the policy.

The optimiser has two stages. It finds the best totals that the nodes allow, and then divides those
totals among the nodes. The first stage is `solve_ideal`, which also judges every run, so the
central version's final error is near zero by construction.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from rackbank.banking.budgets import NodeShare, entitlements
from rackbank.banking.ideal import NodeDemand
from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.tree.manager import DEADLINE_PER_LEVEL, ROOT_DEADLINE_PERIODS
from rackbank.policy.classes import Policy, ServiceClass
from rackbank.sims.algorithm import ManagerChange
from rackbank.sims.baselines.static import NO_SHARE, Amounts, StaticBaseline
from rackbank.sims.cluster.world import SimHost, World
from rackbank.sims.ideal import solve_ideal
from rackbank.topology.location import ROOT, domains

EXAGGERATION = 1.6
"""The power to which tree-2 raises a shortfall. From `python -m benchmarks.simulated tuning`."""


ASK_MARGIN = 0.001
"""The part of a node that is added to each usage, so that a class without any can grow."""


@dataclass(frozen=True, slots=True)
class _Report:
    """What a node or domain reports to its manager, in CPUs by class."""

    capacity: float
    demand: Amounts
    usage: Amounts


@dataclass(slots=True, eq=False)
class _Vertex:
    """One vertex of the configured tree: a node, or the manager of a domain."""

    host: SimHost
    depth: int
    parent: "_Vertex | None"
    children: list["_Vertex"] = field(default_factory=list)
    reports: dict["_Vertex", _Report] = field(default_factory=dict)
    awaited: set["_Vertex"] = field(default_factory=set)
    """The children whose reports are still due in this round."""
    ended_round: int = 0
    granted: Amounts | None = None
    quota_factors: Amounts = field(default_factory=dict)
    """By capped class: the factor by which its quota may exceed its allocation."""

    def __post_init__(self) -> None:
        if self.parent:
            self.parent.children.append(self)


class ReservesBaseline(StaticBaseline):
    """Runs the named version on all hosts. A dead manager's nodes keep their last weights."""

    def __init__(
        self,
        world: World,
        policy: Policy,
        timing: Timing,
        algorithm: str,
        exaggeration: float = EXAGGERATION,
    ) -> None:
        super().__init__(world, policy, timing)
        self._exaggeration = exaggeration
        self._is_tree_1 = algorithm == "reserves-tree-1"
        self._is_tree_2 = algorithm == "reserves-tree-2"
        self._managers: dict[str, _Vertex] = {}
        self._nodes = []
        for host in sorted(world.hosts.values(), key=lambda host: not host.manager_only):
            parent, path = None, [ROOT] if algorithm == "reserves" else domains(host.location)
            for depth, domain in enumerate(path):
                if domain not in self._managers:
                    self._managers[domain] = _Vertex(host, depth, parent)
                    self.manager_changes.append(ManagerChange(0.0, domain, host.name, 1))
                parent = self._managers[domain]
            self._nodes.append(_Vertex(host, 0, parent))
        self._round = 0
        world.clock.at(timing.period_s, self._begin_round)

    def _begin_round(self) -> None:
        clock, period_s = self._world.clock, self._timing.period_s
        self._round += 1
        managers_report = self._managers_report()
        for manager in self._managers.values():
            manager.awaited = {c for c in manager.children if not c.children or managers_report}
            wait = ROOT_DEADLINE_PERIODS * DEADLINE_PER_LEVEL**manager.depth
            if len(self._managers) == 1:  # No parent is waiting, so slow links get longer.
                wait = 0.9
            if manager.awaited:
                clock.after(wait * period_s, self._end_round, manager)
        for node in self._nodes:
            if self._is_awake(node.host):
                measured = node.host.machine.measure(clock.now)
                active = {name: each for name, each in measured.readings.items() if each.demand}
                demand = {n: min(each.demand, measured.capacity) for n, each in active.items()}
                usage = {n: each.usage for n, each in active.items() if self._is_tree_2}
                self._report(node, _Report(measured.capacity, demand, usage))
        clock.after(period_s, self._begin_round)

    def _managers_report(self) -> bool:
        return (self._round - 1) % self._timing.manager_rounds == 0

    def _report(self, vertex: _Vertex, report: _Report) -> None:
        assert vertex.parent
        content = report.capacity, report.demand, [*report.usage.values()]
        deliver = partial(self._on_report, vertex.parent, vertex, report)
        self._send(vertex.host, vertex.parent.host, content, deliver)

    def _on_report(self, manager: _Vertex, child: _Vertex, report: _Report) -> None:
        manager.reports[child] = report
        manager.awaited.discard(child)
        if not manager.awaited:
            self._end_round(manager)

    def _end_round(self, manager: _Vertex) -> None:
        is_ready = manager.reports and self._is_awake(manager.host)
        if manager.ended_round == self._round or not is_ready:
            return
        manager.ended_round = self._round
        if manager.parent is None:
            self._allocate(manager)
        elif self._managers_report():
            self._report(manager, self._summary(manager))
        elif manager.granted is not None:
            self._divide(manager, manager.granted)

    def _summary(self, manager: _Vertex) -> _Report:
        demand: Amounts = {}
        usage: Amounts = {}
        for child, report in manager.reports.items():
            shares, cpus = self._shares_of(report.demand), report.capacity
            reserved = {n: min(d, shares[n].node_min * cpus) for n, d in report.demand.items()}
            # Tree-1 reports only what a node could give, or the level above would promise more.
            trims = self._is_tree_1 and not child.children
            room = cpus - sum(reserved.values()) if trims else math.inf
            for name, wanted in report.demand.items():
                demand[name] = demand.get(name, 0.0) + min(wanted, room + reserved[name])
                usage[name] = usage.get(name, 0.0) + report.usage.get(name, 0.0)
        capacity = sum(report.capacity for report in manager.reports.values())
        return _Report(capacity, demand, usage if self._is_tree_2 else {})

    def _allocate(self, root: _Vertex) -> None:
        summary = self._summary(root)
        policy = self._policy.with_instances(summary.demand)
        entitled = entitlements(policy, self._capacity, summary.demand)
        if self._adjusts_shares(root):
            totals = {name: entitled[name].budget for name in summary.demand}
            used = summary.usage
        else:
            nodes = [(each.capacity, each.demand) for each in root.reports.values()]
            used = totals = solve_ideal(policy, nodes)
        # How far a capped class may exceed its allocation: not at all, once the cap binds.
        capped = [name for name in summary.demand if name in policy.capped]
        root.quota_factors = {n: entitled[n].demand / max(used[n], 1e-9) for n in capped}
        if self._adjusts_shares(root):
            totals |= {name: min(totals[name], entitled[name].demand) for name in capped}
        self._divide(root, totals)

    def _adjusts_shares(self, manager: _Vertex) -> bool:
        """Whether a manager sends adjusted shares down, instead of running the optimiser."""
        return self._is_tree_2 and any(child.children for child in manager.children)

    def _divide(self, manager: _Vertex, wanted: Amounts) -> None:
        reports = manager.reports
        if self._adjusts_shares(manager):
            power = 1.0 if manager.parent else self._exaggeration
            parts = _adjusted_shares(wanted, list(reports.values()), power)
        else:
            nodes = [(report.capacity, report.demand) for report in reports.values()]
            shares = self._shares_of(name for _, demand in nodes for name in demand)
            totals = nearest_totals(wanted, shares, nodes) if manager.parent else wanted
            parts = divide_among_nodes(totals, shares, nodes)
        for (child, report), part in zip(reports.items(), parts, strict=True):
            content = part, manager.quota_factors
            deliver = partial(self._on_grant, child, report, *content)
            self._send(manager.host, child.host, content, deliver)

    def _on_grant(self, vertex: _Vertex, report: _Report, part: Amounts, factors: Amounts) -> None:
        if vertex.children:
            vertex.granted, vertex.quota_factors = part, factors
            self._divide(vertex, part)
        elif report.capacity:
            weights = {name: cpus / report.capacity for name, cpus in part.items()}
            for name, cpus in part.items():
                # A class that has all it wants is left room to grow.
                if cpus >= 0.999 * report.demand[name]:
                    weights[name] = max(weights[name], self._shares.get(name, NO_SHARE).fraction)
            is_adjusted = self._is_tree_2 and vertex.parent and vertex.parent.parent
            basis = report.usage if is_adjusted else part
            quotas = {n: (basis[n] + 1e-3) * factor for n, factor in factors.items() if n in part}
            self._enforce(vertex.host, weights, quotas)


def _adjusted_shares(wanted: Amounts, reports: list[_Report], power: float) -> list[Amounts]:
    """The shares that tree-2 sends down: each child's usage, scaled by the domain's shortfall."""
    asks = [
        {n: cpus + ASK_MARGIN * each.capacity for n, cpus in each.usage.items()} for each in reports
    ]
    totals = {name: sum(ask.get(name, 0.0) for ask in asks) for name in wanted}
    factors = {name: (wanted[name] / total) ** power for name, total in totals.items() if total}
    return [{name: cpus * factors.get(name, 1.0) for name, cpus in ask.items()} for ask in asks]


def nearest_totals(
    wanted: Mapping[str, float], shares: Mapping[str, NodeShare], nodes: Sequence[NodeDemand]
) -> dict[str, float]:
    """The totals that these nodes can deliver, as close to the wanted proportions as possible."""
    # Numbered, since a policy would read a slash in a leaf's name as a parent.
    number = {name: str(index) for index, name in enumerate(shares)}
    policy = Policy(
        ServiceClass(number[name], wanted.get(name, 0.0), node_min=share.node_min)
        for name, share in shares.items()
    )
    numbered = [(cpus, {number[n]: d for n, d in demand.items()}) for cpus, demand in nodes]
    return dict(zip(shares, solve_ideal(policy, numbered).values(), strict=True))


def divide_among_nodes(
    totals: Mapping[str, float], shares: Mapping[str, NodeShare], nodes: Sequence[NodeDemand]
) -> list[dict[str, float]]:
    """Divides each class's total among the nodes, and returns each node's CPUs by class.

    It solves a linear programme, by SciPy's HiGHS, that keeps the shares alike on all nodes.
    """
    if not (names := list(shares)):
        return [{} for _ in nodes]
    cpus = np.array([size for size, _ in nodes])
    demand = np.array([[wanted.get(name, 0.0) for name in names] for _, wanted in nodes])
    total = np.array([totals.get(name, 0.0) for name in names])
    reserved = np.minimum(demand, np.outer(cpus, [shares[name].node_min for name in names]))
    reserved *= np.minimum(1.0, total / np.maximum(reserved.sum(axis=0), 1e-12))
    even = np.clip(np.outer(cpus, total / max(total.sum(), 1e-12)), reserved, demand)

    # Two variables wherever a class wants more than is reserved: up to an even share, and beyond.
    node, column = np.nonzero(demand > reserved)
    if len(node):
        count = 2 * len(node)
        rows = np.concatenate([node, node, len(nodes) + column, len(nodes) + column])
        matrix = coo_array(
            (np.ones(2 * count), (rows, np.tile(np.arange(count), 2))),
            shape=(len(nodes) + len(names), count),
        )
        limits = np.concatenate([cpus - reserved.sum(axis=1), total - reserved.sum(axis=0)]).clip(0)
        upper = np.concatenate([(even - reserved)[node, column], (demand - even)[node, column]])
        # Evenness is worth too little for the solver ever to leave CPU idle for it.
        gains = np.repeat([1 + 0.5 / len(names), 1.0], len(node))
        bounds = np.column_stack([np.zeros(count), upper])
        # The stubs don't know that linprog takes a sparse matrix.
        result = linprog(-gains, matrix, limits, bounds=bounds, method="highs-ipm")  # type: ignore[call-overload]
        assert result.x is not None, "allocating nothing is always feasible"
        reserved[node, column] += result.x[: len(node)] + result.x[len(node) :]
    return [
        {name: amount for name, amount in zip(names, row, strict=True) if name in wanted}
        for row, (_, wanted) in zip(reserved.tolist(), nodes, strict=True)
    ]
