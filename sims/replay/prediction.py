"""Predicts where banking would settle on steady demand, for `rackbank policy plan`.

It runs the members' own controllers on simulated machines, without the network or the tree: sums
nest, so one manager gives what a deep tree would. Similar nodes are merged and many nodes are
sampled, so that a prediction takes seconds at any size of cluster.
"""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rackbank.banking.node import NodeController
from rackbank.banking.reports import Allocation, sum_reports
from rackbank.banking.root import BudgetController
from rackbank.banking.tickets import divide_allocation
from rackbank.policy.classes import NO_TOP_LEVEL_KEYS, Policy
from rackbank.policy.templates import Templates
from rackbank.sims.cluster.world import MachineErrors, SimMachine

ROUNDS = 40
"""Shares and caps settle within sixteen rounds, but a crowded `min` may need all of these."""
ROUNDS_AVERAGED = 8
"""The result is the mean of the last few rounds, as min boosts and quotas never quite rest."""

LOADS_MAX = 2500
"""A prediction samples if nodes and their busy classes number more. Each costs about 1 ms."""
SIMILARITY_STEPS = 50
"""Nodes are similar if each class wants the same part of them, to one part in this many."""


@dataclass(frozen=True, slots=True)
class NodeLoad:
    """The capacity and steady demand of one node, or of several similar nodes added up, in CPUs."""

    capacity: float
    demand: Mapping[str, float]
    """By leaf. Any other name is work that no class inherits."""
    static: bool = False
    """Whether the node is in static mode, and so keeps plain weights."""


def predict_usage(policy: Policy, nodes: Sequence[NodeLoad]) -> dict[str, float]:
    """The cluster-wide usage at which banking settles, for each name that has demand."""
    policy = _in_the_long_run(policy)
    rng, root = random.Random(0), BudgetController()
    members = [
        (node, SimMachine(node.capacity, MachineErrors(), rng), NodeController(node.capacity))
        for node in nodes
    ]
    # A grant that tells only the cluster's capacity starts every node on plain weights.
    empty_grant = Allocation(sum(node.capacity for node in nodes))
    for node, machine, controller in members:
        for name, cpus in node.demand.items():
            machine.set_demand(0.0, name, cpus)
        _, basis = controller.report(policy, machine.measure(0.0))
        controller.apply_grant(policy, empty_grant, basis, banking=False)
        machine.enforce(0.0, controller.leaf_controls(policy))

    banking = not all(node.static for node in nodes)
    usage: defaultdict[str, float] = defaultdict(float)
    for now in range(1, ROUNDS + 1):
        sent = []
        for node, machine, controller in members:
            measured, asks = machine.measure(now), not (banking and node.static)
            sent.append(
                controller.report(policy, measured, wants_tickets=asks, with_contention=False)
            )
            if now > ROUNDS - ROUNDS_AVERAGED:
                for name, reading in measured.readings.items():
                    usage[name] += reading.usage / ROUNDS_AVERAGED
        reports = [report for report, _ in sent]
        total = root.allocate(policy, sum_reports(reports), banking=banking)
        replies = zip(members, sent, divide_allocation(total, reports), strict=True)
        for (node, machine, controller), (_, basis), grant in replies:
            controller.apply_grant(policy, grant, basis, banking=not node.static)
            machine.enforce(now, controller.leaf_controls(policy))
    return dict(usage)


def _in_the_long_run(policy: Policy) -> Policy:
    """The policy as it acts once steady demand has outlasted every `half_life` and `max_over`."""
    if not policy.templates:
        classes = policy.classes.values()
        return Policy(replace(each, half_life=None, max_over=None) for each in classes)
    tables = policy.templates.tables.items()
    lasting = {name: {**keys, "half_life": None, "max_over": None} for name, keys in tables}
    return Policy.from_templates(Templates(lasting), policy.jobs, NO_TOP_LEVEL_KEYS)


def merge_similar_nodes(policy: Policy, nodes: Iterable[NodeLoad]) -> list[NodeLoad]:
    """Merges similar nodes into one large node, and likewise all the nodes with room to spare."""
    kinds: defaultdict[Hashable, list[NodeLoad]] = defaultdict(list)
    for node in nodes:
        has_room = sum(node.demand.values()) <= node.capacity
        if has_room and policy.capped.isdisjoint(node.demand):
            kinds[node.static].append(node)
        else:
            parts = ((name, cpus / node.capacity) for name, cpus in node.demand.items())
            steps = frozenset((name, round(part * SIMILARITY_STEPS)) for name, part in parts)
            kinds[node.static, steps].append(node)
    return [
        NodeLoad(math.fsum(node.capacity for node in kind), _total_demand(kind), kind[0].static)
        for kind in kinds.values()
    ]


def needs_sampling(nodes: Sequence[NodeLoad]) -> bool:
    return _loads(nodes) > LOADS_MAX


def sample_nodes(nodes: Sequence[NodeLoad]) -> list[NodeLoad]:
    """A stratified sample of the nodes, scaled to the cluster's capacity and each class's demand.

    Nodes are stratified by their rarest class, so that a class that runs on few nodes isn't missed.
    """
    total = _total_demand(nodes)
    strata: defaultdict[Hashable, list[NodeLoad]] = defaultdict(list)
    for node in nodes:
        strata[node.static, min(node.demand, key=total.__getitem__, default="")].append(node)
    picks_per_cpu = LOADS_MAX / _loads(nodes) * len(nodes) / sum(n.capacity for n in nodes)
    picked = [node for stratum in strata.values() for node in _pick(stratum, picks_per_cpu)]
    # A user on a few nodes may be the rarest class on none of them.
    if missed := total.keys() - _total_demand(picked).keys():
        needed = [node for node in nodes if not missed.isdisjoint(node.demand)]
        rest = [node for node in nodes if missed.isdisjoint(node.demand)]
        return needed + (sample_nodes(rest) if needs_sampling(rest) else rest)
    for _ in range(3):  # What a full node can't take is left for the next pass.
        found = _total_demand(picked)
        for index, node in enumerate(picked):
            demand = {
                n: min(node.capacity, d * total[n] / found[n]) for n, d in node.demand.items()
            }
            picked[index] = replace(node, demand=demand)
    return picked


def _pick(nodes: list[NodeLoad], picks_per_cpu: float) -> list[NodeLoad]:
    """Systematic sampling: cuts the nodes into equal lots of CPUs, and picks each lot's middle."""
    capacity = sum(node.capacity for node in nodes)
    lot = capacity / max(1, round(capacity * picks_per_cpu))
    picked, passed = [], 0.0
    for node in sorted(nodes, key=_shape):
        lots = int((passed + node.capacity) / lot + 0.5) - int(passed / lot + 0.5)
        passed += node.capacity
        if scale := lots * lot / node.capacity:
            demand = {name: cpus * scale for name, cpus in node.demand.items()}
            picked.append(NodeLoad(lots * lot, demand, node.static))
    return picked


def _shape(node: NodeLoad) -> tuple[list[str], float]:
    """A key that sorts similar nodes together: by their heavy classes, and then by load."""
    heavy = sorted(name for name, cpus in node.demand.items() if cpus > node.capacity / 4)
    return heavy, sum(node.demand.values()) / node.capacity


def _loads(nodes: Sequence[NodeLoad]) -> int:
    return sum(len(node.demand) + 1 for node in nodes)


def _total_demand(nodes: Iterable[NodeLoad]) -> dict[str, float]:
    total: defaultdict[str, float] = defaultdict(float)
    for node in nodes:
        for name, cpus in node.demand.items():
            total[name] += cpus
    return dict(total)
